"""Training one model in this process, without DVC, MLflow or the model store."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.images import Images, hash_images
from shuffletruffle.data.split import compute_inputs
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.params.base import read_yaml
from shuffletruffle.params.data import PatchSizes
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.training.components import create_trainer_factories
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.cuda_devices import list_usable_gpus
from shuffletruffle.training.device import use_device
from shuffletruffle.training.loop import History


def read_config(path: Path, model_name: str, profile: str, seed: int | None) -> PipelineConfig:
    """Parse the params file `path` with `model_name` as the lineup, under `profile`, and with `seed` unless None."""
    changes = {"lineup": [model_name], "profile": profile} | ({} if seed is None else {"seed": seed})
    return PipelineConfig.parse(read_yaml(path) | changes)


def set_image_size(config: PipelineConfig, image_size: int) -> PipelineConfig:
    """Return `config` with `image_size` in its current profile. The number of patches per side does not change."""
    profile = config.current_profile
    d_count, n_count = (profile.data.image_size // size for size in profile.patch_sizes.sizes)
    if not isinstance(image_size, int) or image_size <= 0 or image_size % d_count or image_size % n_count:
        raise UserError(f"`size` must be a positive multiple of {n_count}, the patches per side, not {image_size!r}")
    changes = {
        "data": profile.data.model_copy(update={"image_size": image_size}),
        "patch_sizes": PatchSizes(d=image_size // d_count, n=image_size // n_count),
    }
    return config.model_copy(
        update={"profiles": config.profiles | {config.profile: profile.model_copy(update=changes)}}
    )


@contextmanager
def use_isolated_torch_state() -> Iterator[torch.device]:
    """Yield the training device, with gradients enabled. torch's settings and random states are restored on exit."""
    with (
        use_device() as device,
        torch.random.fork_rng(devices=list_usable_gpus()),  # `torch.manual_seed` also seeds every GPU.
        torch._dynamo.config.patch(suppress_errors=True),  # `compile_function` sets it.
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield device


def fit_model(
    config: TrainingConfig, dataset: Dataset, train_set: Images, validation_set: Images, device: torch.device, name: str
) -> tuple[Classifier, History]:
    """Train the model of `config` on `device`, and return it, frozen and on the CPU, with its classifier's history.

    `train_set` and `validation_set` are the splits of `dataset`, and `name` appears in messages.
    """
    model = config.build(compute_inputs(train_set, dataset)).to(device)
    if dataset.is_user_data:
        model.training_image_hashes = hash_images(chain(train_set.data, validation_set.data))
    factories = create_trainer_factories(config, train_set, validation_set, name)
    histories = {component: create_trainer(model).fit() for component, create_trainer in factories.items()}
    model.zero_grad()
    return model.cpu().eval().requires_grad_(False), histories["classifier"]
