"""The validation metrics that a search can optimize."""

__lazy_modules__ = ["shuffletruffle.params.base", "shuffletruffle.params.data", "shuffletruffle.training.config"]

from enum import StrEnum
from typing import Literal

from shuffletruffle.errors import UserError
from shuffletruffle.params.base import flatten_keys
from shuffletruffle.params.data import PatchSizes
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.validation_summary import summarize_validation


class Metric(StrEnum):
    ACCURACY = "accuracy"
    SHUFFLED = "shuffled"
    LOSS = "loss"

    @property
    def direction(self) -> Literal["minimize", "maximize"]:
        return "minimize" if self is Metric.LOSS else "maximize"


def get_metric_name(metric: Metric, patch_sizes: PatchSizes) -> str:
    """Return the key of `metric` in `summarize_epoch`. Shuffling uses the smaller of `patch_sizes`."""
    names = {Metric.ACCURACY: "acc_val", Metric.SHUFFLED: f"acc_val_p{patch_sizes.n}", Metric.LOSS: "loss_val"}
    return names[metric]


def summarize_epoch(config: TrainingConfig, epoch: dict[str, float], accuracy: float) -> dict[str, float]:
    """Return the validation metrics of the model of `config`, which has `accuracy` with the weights of `epoch`."""
    return summarize_validation(flatten_keys(config.to_params()), epoch, accuracy)


def require_measured(metric: Metric, config: TrainingConfig) -> None:
    """Raise `UserError` unless training measures `metric` for the model of `config`."""
    dummy_epoch = {"val_loss": 0.0} | {f"val_gap_p{size}": 0.0 for size in config.patch_sizes.sizes}
    name = get_metric_name(metric, config.patch_sizes)
    if name not in summarize_epoch(config, dummy_epoch, accuracy=0):
        raise UserError(
            f"--metric {metric}: {name} is measured without the model's `solver` and `mirror`, so it would not "
            "describe this model. Use --metric accuracy"
        )
