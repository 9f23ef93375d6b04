"""Muon (Jordan et al.). Unlike torch's, it accepts convolution filters and batches the weights of each shape."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.optim import Optimizer

from shuffletruffle.params.recipe import MuonSettings
from shuffletruffle.training.device import get_training_dtype

ADAMW_UPDATE_RMS = 0.2
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(Optimizer):
    """Updates `weights`, each flattened to a matrix, along their orthogonalized Nesterov momentum."""

    # With this, a GradScaler sets `found_inf` and `grad_scale` on the optimizer instead of synchronizing with the host.
    _step_supports_amp_scaling = True

    def __init__(self, weights: list[Tensor], lr: Tensor, weight_decay: float, settings: MuonSettings) -> None:
        self.settings = settings
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape].append(weight)
        groups = [{"params": group} for group in weights_by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, lr = group["params"], group["lr"]
            gradient_fraction = 1 - self.settings.momentum
            gradients = torch.stack([flatten_gradient(weight) for weight in weights])  # (len(weights), rows, columns)
            if hasattr(self, "found_inf"):  # If the gradients overflowed, neither the weights nor the momentum change.
                gradients = gradients.nan_to_num(0, 0, 0) / self.grad_scale  # type: ignore[attr-defined]
                is_finite = self.found_inf == 0
                lr = lr * is_finite
                gradient_fraction = gradient_fraction * is_finite
            state = self.state[weights[0]]  # The first weight's state holds the whole group's momentum.
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, gradient_fraction)
            gradients.lerp_(state["momentum"], self.settings.momentum)
            directions = orthogonalize_matrices(gradients, self.settings.steps).float()
            for weight, direction in zip(weights, directions, strict=True):
                if weight.grad is not None:  # As in torch's optimizers, an unused weight is not updated.
                    self.update_weight(weight, direction, lr)

    def update_weight(self, weight: Tensor, direction: Tensor, lr: Tensor) -> None:
        # The update has the same RMS as AdamW's, so that the two can share a learning rate.
        step_size = lr * ADAMW_UPDATE_RMS * math.sqrt(max(direction.shape))
        weight.mul_(1 - lr * self.defaults["weight_decay"]).addcmul_(direction.reshape(weight.shape), -step_size)


class RescalingMuon(Muon):
    """Rescales filters to a mean squared norm of 1 instead of decaying them, which makes `lr` a relative step size."""

    def update_weight(self, weight: Tensor, direction: Tensor, lr: Tensor) -> None:
        weight.mul_(math.sqrt(len(weight)) / weight.norm()).addcmul_(direction.reshape(weight.shape), -lr)


def flatten_gradient(weight: Tensor) -> Tensor:
    """Return the gradient of `weight` as a matrix, or zeros if it has none."""
    return (0 * weight if weight.grad is None else weight.grad).flatten(1)


def orthogonalize_matrices(matrices: Tensor, step_count: int) -> Tensor:
    """Bring the singular values of the (N, rows, columns) `matrices` close to 1 in `step_count` Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, step_count).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(get_training_dtype(matrices.device))
    for _ in range(step_count):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)  # a x + (b G + c G G) x
    return x
