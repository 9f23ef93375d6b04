"""Checking that this machine can train the whole lineup, before any training starts."""

from shuffletruffle.errors import UserError
from shuffletruffle.pipeline.config import PipelineConfig, build_meta_model
from shuffletruffle.training.acceleration import count_flops_per_image
from shuffletruffle.training.cuda_devices import describe_unusable_gpu
from shuffletruffle.training.device import select_device
from shuffletruffle.training.memory import count_micro_batches

# Per training image, over all epochs and models. With tens of thousands of images, more takes hours on a CPU.
MAX_CPU_FLOPS = 1e11
ASSUMED_IMAGE_COUNT = 1024  # For a user's data, which has not been read yet. Each training checks its memory again.


def run_preflight_checks(config: PipelineConfig) -> None:
    """Raise `UserError` if the lineup of `config` would exceed memory, or fall back to the CPU for hours."""
    device = select_device()
    if reason := describe_unusable_gpu():
        total_flops = sum(count_training_flops(config, name) for name in config.lineup)
        if total_flops > MAX_CPU_FLOPS:
            raise UserError(f"this would train on the CPU for hours or days, because {reason}")
    profile = config.current_profile
    pool_size = profile.data.pool_size
    train_count = profile.split.get_sizes(pool_size)[0] if pool_size else ASSUMED_IMAGE_COUNT
    for name in config.lineup:
        training = config.get_training_config(name).get_classifier_config()
        batch_size = min(training.model.batch_size, train_count)
        count_micro_batches(name, build_meta_model(training, profile), batch_size, device)  # Raises if it cannot fit.


def count_training_flops(config: PipelineConfig, name: str) -> int:
    """Return the FLOPs per training image of the model `name` of `config`, summed over all epochs."""
    training = config.get_training_config(name)
    return training.model.epochs * count_flops_per_image(build_meta_model(training, config.current_profile))
