"""Optimizers and the learning rate schedule.

Each `lr` is a tensor on the device and is updated in place, so that a captured CUDA graph reads its current value.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from shuffletruffle.params.recipe import Recipe
from shuffletruffle.training.muon import Muon, RescalingMuon

# airbench's published hyperparameters. A recipe's `lr` replaces the filters', and the other two scale with it.
AIRBENCH_BATCH_SIZE = 2000
AIRBENCH_FILTER_LR = 0.24
AIRBENCH_BIAS_LR = 0.053
AIRBENCH_HEAD_LR = 0.67


def compute_learning_rate(recipe: Recipe, progress: float) -> float:
    """Return the learning rate of `recipe` after the fraction `progress` of all steps."""
    schedule = recipe.schedule
    if schedule is None:
        return recipe.lr
    if progress < schedule.warmup:
        return recipe.lr * (schedule.start + (1 - schedule.start) * progress / schedule.warmup)
    decay_progress = (progress - schedule.warmup) / (1 - schedule.warmup)
    decay_factor = (1 + math.cos(math.pi * decay_progress)) / 2 if schedule.decay == "cosine" else 1 - decay_progress
    return schedule.end + (recipe.lr - schedule.end) * decay_factor


def set_learning_rate(optimizers: list[Optimizer], learning_rate: float) -> None:
    """Set the `lr` of each parameter group of `optimizers` to `learning_rate` times the group's `lr_scale`."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"].fill_(learning_rate * group.get("lr_scale", 1))


def build_optimizers(module: nn.Module, recipe: Recipe, batch_size: int, device: torch.device) -> list[Optimizer]:
    """Return the optimizers that `recipe` names, which together cover the trainable parameters of `module`."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    lr = torch.tensor(recipe.lr, device=device)
    if recipe.optimizer == "airbench":
        return build_airbench_optimizers(parameters, recipe, batch_size, lr)
    betas = (recipe.adam.beta1, recipe.adam.beta2)
    adam_options: dict[str, Any] = {"lr": lr, "betas": betas, "fused": True, "capturable": lr.is_cuda}
    if recipe.optimizer != "muon":
        optimizer_class = AdamW if recipe.optimizer == "adamw" else Adam
        return [optimizer_class(parameters, weight_decay=recipe.weight_decay, **adam_options)]
    hidden_weights = find_hidden_weights(module)
    muon_parameters: list[Tensor] = [parameter for parameter in parameters if parameter in hidden_weights]
    adam_parameters = [parameter for parameter in parameters if parameter not in hidden_weights]
    adam = AdamW(adam_parameters, weight_decay=0, **adam_options)
    return [Muon(muon_parameters, lr, recipe.weight_decay, recipe.muon), adam] if muon_parameters else [adam]


def find_hidden_weights(module: nn.Module) -> set[Tensor]:
    """Return the linear and convolution weights with several outputs, except the first layer's and the last's."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return {layer.weight for layer in layers[1:-1] if len(layer.weight) > 1}


def build_airbench_optimizers(
    parameters: list[nn.Parameter], recipe: Recipe, batch_size: int, lr: Tensor
) -> list[Optimizer]:
    """Keller Jordan's airbench: Muon for the filters, and Nesterov SGD for BatchNorm's biases and the head."""
    *body, head_weight, head_bias = parameters
    muon = RescalingMuon([weight for weight in body if weight.ndim > 1], lr, 0, recipe.muon)
    for group in muon.param_groups:
        group["lr_scale"] = math.sqrt(batch_size / AIRBENCH_BATCH_SIZE)

    def create_sgd_group(weights: list[nn.Parameter], published_lr: float) -> dict[str, Any]:
        # `published_lr` is for a loss that is summed over the batch. `recipe.weight_decay` is the decay per image.
        return {
            "params": weights,
            "lr": lr.clone(),
            "lr_scale": batch_size * published_lr / AIRBENCH_FILTER_LR,
            "weight_decay": recipe.weight_decay / published_lr,
        }

    biases = [weight for weight in body if weight.ndim == 1]
    # airbench divides the logits by the head's input width. Here that factor is folded into the head's weights.
    head_lr = AIRBENCH_HEAD_LR / head_weight.shape[1] ** 2
    groups = [create_sgd_group(biases, AIRBENCH_BIAS_LR), create_sgd_group([head_weight, head_bias], head_lr)]
    sgd = SGD(groups, momentum=0.85, nesterov=True, fused=True)
    # torch would leave the momentum uninitialized if the first step overflowed.
    for weight in (*biases, head_weight, head_bias):
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return [muon, sgd]
