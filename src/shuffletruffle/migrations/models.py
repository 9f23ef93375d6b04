"""Converting the JSON files of models that earlier releases saved. The files themselves are never rewritten."""

from typing import Any

PUBLIC_SOURCES = ("cifar10", "cifar100", "digits")


def migrate_blueprint(blueprint: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return `blueprint`, from a model.json of `format_version`, in the current format."""
    if format_version > 1:
        return blueprint
    blueprint["inputs"]["framing"]["colour_profile"] = False  # Release 0.1.0 ignored color profiles.
    solver = blueprint["solver"] and {key: blueprint["solver"][key] for key in ("width", "beam")}
    return blueprint | {"solver": solver}


def migrate_training_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record`, the content of a training.json, with the keys that its release did not write."""
    if "parts" not in record:  # Release 0.1.0.
        best_epoch = record["histories"]["classifier"][record["kept_epoch"] - 1]
        experiment = "foodvision" if {"weights", "framing"} & set(record["params"]) else "shuffletruffle"
        record = record | {"experiment": experiment, "parts": {}, "acc_val": best_epoch.get("val_acc")}
    if "key" not in record:  # Releases up to 0.2.0, whose cache keys match none of the current ones.
        record = record | {"key": None, "public_data": record["tags"].get("data") in PUBLIC_SOURCES}
    return record
