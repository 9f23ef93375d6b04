"""The original report's names for models and hyperparameters."""

from typing import Any

from shuffletruffle.errors import UserError

STUDY_PROFILE = "full"
VARIANT_NAMES = {"Plain-Old-CIFAR10": "plain", "D-shuffletruffle": "d", "N-shuffletruffle": "n"}
# Maps each value of the report's `--model_class` to its entry of `models` in params.yaml.
MODEL_CLASSES = {
    f"{prefix}-{family}": f"{variant}_{family.lower()}"
    for family in ("FC", "CNN", "Attention")
    for prefix, variant in VARIANT_NAMES.items()
}


def resolve_model_class(name: str, profile: str | None) -> tuple[str, str | None]:
    """Return the entry of `models` for `name`, and `profile`. For a name in the report, that defaults to `full`."""
    return (MODEL_CLASSES[name], profile or STUDY_PROFILE) if name in MODEL_CLASSES else (name, profile)


def combine_settings(
    settings: dict[str, Any],
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    l2_regularization: float | None,
) -> dict[str, Any]:
    """Return `settings` with the report's four hyperparameters added under their keys in params.yaml, unless None."""
    values = {"epochs": epochs, "batch_size": batch_size, "lr": learning_rate, "weight_decay": l2_regularization}
    values = {key: value for key, value in values.items() if value is not None}
    for key, value in values.items():
        if key in settings:
            raise UserError(f"`{key}` is set twice, to {value} and to {settings[key]}")
    return values | settings
