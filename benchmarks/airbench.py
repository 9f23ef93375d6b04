"""Our reimplementation of Keller Jordan's airbench94 against a faster recipe for the same kind of network.

Both are scored on the validation split after their last epoch, without test-time augmentation.
"""

from collections.abc import Iterator
from typing import Any

from benchmarks.alone import Splits, load_splits
from benchmarks.timing import Row
from shuffletruffle.models.winograd import WinogradConv2d
from shuffletruffle.params.base import PARAMS_FILE, read_yaml
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.training.classifier import create_classifier_trainer
from shuffletruffle.training.device import set_up_device

MODEL = "tuned_plain_cnn"
SHARED_SETTINGS = {"crop_padding": 2, "cutout": 0, "validate_every": 100, "mirror": False}
BASELINE_SETTINGS = {"channels": [64, 256, 256], "convolutions": 2, "epochs": 10, "batch_size": 2000, "lr": 0.24}
BASELINE_SETTINGS |= {"small": 0, "skip_easy": 0}
OUR_SETTINGS = {"channels": [64, 192, 256], "convolutions": 3, "epochs": 16, "batch_size": 500, "lr": 0.2}
OUR_SETTINGS |= {"small": 0.5, "skip_easy": 0.3}
STOCK_EPOCH_INDEX = 1  # The epoch that runs on torch's own convolutions: the second, when caches are warm.


def compare_recipes() -> Iterator[Row]:
    """Yield the validation accuracy and training time of each recipe.

    Every baseline epoch does the same work. So one epoch on torch's convolutions gives the baseline's total time,
    and the other epochs run on the faster Winograd convolutions.
    """
    splits = load_splits(create_pipeline_config({}))
    epoch_seconds, accuracy = train_model(BASELINE_SETTINGS, splits, STOCK_EPOCH_INDEX)
    epoch_count = len(epoch_seconds)
    baseline_seconds = epoch_seconds.pop(STOCK_EPOCH_INDEX) * epoch_count
    winograd_seconds = sum(epoch_seconds) * epoch_count / len(epoch_seconds)

    def build_row(recipe: str, seconds: float, accuracy: float) -> Row:
        relative_time = round(seconds / baseline_seconds, 2)
        return {"recipe": recipe, "accuracy": accuracy, "seconds": round(seconds), "relative time": relative_time}

    yield build_row("airbench94, torch's convolutions", baseline_seconds, accuracy)
    yield build_row("airbench94, Winograd convolutions", winograd_seconds, accuracy)
    epoch_seconds, accuracy = train_model(OUR_SETTINGS, splits)
    yield build_row("ours", sum(epoch_seconds), accuracy)


def create_pipeline_config(settings: dict[str, Any]) -> PipelineConfig:
    params = read_yaml(PARAMS_FILE) | {"profile": "sprint", "lineup": [MODEL]}
    params["profiles"]["sprint"]["models"][MODEL] |= SHARED_SETTINGS | settings
    return PipelineConfig.parse(params)


def train_model(
    settings: dict[str, Any], splits: Splits, stock_epoch_index: int | None = None
) -> tuple[list[float], float]:
    """Return the seconds of each epoch, and the validation accuracy after the last one."""
    config = create_pipeline_config(settings).get_training_config(MODEL)
    model = config.build(splits.inputs).to(set_up_device())
    trainer = create_classifier_trainer(config, model, splits.train, splits.validation, MODEL)
    size_limits = {layer: layer.max_input_size for layer in model.modules() if isinstance(layer, WinogradConv2d)}
    for epoch_index in range(config.model.epochs):
        for layer, size_limit in size_limits.items():
            layer.max_input_size = 0 if epoch_index == stock_epoch_index else size_limit  # 0 disables Winograd.
        print(trainer.run_epoch(), flush=True)
    return [metrics["seconds"] for metrics in trainer.history], trainer.history[-1]["val_acc"]
