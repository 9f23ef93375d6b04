"""The classification loss and metrics."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.training.step import Objective


def create_classification_objective(classify: Callable[[Tensor], Tensor], label_smoothing: float) -> Objective:
    """Return the cross-entropy, with `label_smoothing`, of the logits that `classify` computes."""

    def compute_loss(inputs: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        log_probabilities = classify(inputs).float().log_softmax(1)
        cross_entropies = -(targets * log_probabilities).sum(1)
        smoothed_loss = (1 - label_smoothing) * cross_entropies.mean() - label_smoothing * log_probabilities.mean()
        is_correct = log_probabilities.argmax(1) == targets.argmax(1)
        # The reported loss is not smoothed, so that it is comparable across recipes and with the validation loss.
        return smoothed_loss, {"train_loss": cross_entropies.detach(), "train_acc": 100 * is_correct.float()}

    return compute_loss


def compute_accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the top-1 accuracy of `logits` against `labels`, in percent."""
    return 100 * (logits.argmax(1) == labels).float().mean()


def score_logits(logits: Tensor, labels: Tensor, prefix: str = "") -> dict[str, float]:
    """Return `acc` in percent and the mean cross-entropy `loss` of `logits`, with `prefix` before both keys."""
    accuracy = compute_accuracy(logits, labels).item()
    loss = F.cross_entropy(logits.float(), labels).item()
    return {f"{prefix}acc": round(accuracy, 2), f"{prefix}loss": round(loss, 4)}
