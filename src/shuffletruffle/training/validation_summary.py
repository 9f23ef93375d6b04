"""The validation metrics of a trained model, which `experiments` lists and `tune` optimizes."""

from typing import Any


def summarize_validation(params: dict[str, Any], epoch: dict[str, float], accuracy: float) -> dict[str, float]:
    """Return `acc_val`, and where they are known, `loss_val` and the shuffled accuracies `acc_val_p<size>`.

    Args:
        params: The model's settings under dotted keys, as in its training record.
        epoch: The metrics of the selected epoch. They are measured without the solver and `mirror`, so they do not
            describe a model with either.
        accuracy: The validation accuracy of the whole model.
    """
    is_described = not (params.get("mirror") or any(key.startswith("solver.") for key in params))
    metrics = {"acc_val": accuracy}
    if is_described and "val_loss" in epoch:
        metrics["loss_val"] = epoch["val_loss"]
    for size in params.get("patch_sizes", []):
        if is_invariant(params, size):
            metrics[f"acc_val_p{size}"] = accuracy
        elif is_described and f"val_gap_p{size}" in epoch:
            metrics[f"acc_val_p{size}"] = round(accuracy - epoch[f"val_gap_p{size}"], 2)
    return metrics


def is_invariant(params: dict[str, Any], shuffle_size: int) -> bool:
    """Return whether the model with `params` is invariant to shuffling patches of `shuffle_size`."""
    variant = params["variant"]
    if variant == "plain":
        return False
    named_sizes = dict(zip(("d", "n"), params["patch_sizes"], strict=True))
    return shuffle_size % (named_sizes.get(variant) or int(variant.removeprefix("p"))) == 0
