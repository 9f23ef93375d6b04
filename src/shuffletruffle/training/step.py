"""One optimizer step. It never synchronizes with the host, so that it can be captured as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from shuffletruffle.training.device import get_training_dtype, use_autocast

# Maps B inputs and their (B, classes) target probabilities to the scalar loss, and to named metrics of shape (B,).
Objective = Callable[[Tensor, Tensor], tuple[Tensor, dict[str, Tensor]]]


class TrainingStep:
    """Accumulates the gradient of `objective` over `micro_batch_count` slices of a batch, then steps `optimizers`."""

    def __init__(
        self, objective: Objective, optimizers: list[Optimizer], device: torch.device, micro_batch_count: int
    ) -> None:
        self.objective = objective
        self.optimizers = optimizers
        self.micro_batch_count = micro_batch_count
        # Without loss scaling, small gradients would underflow in fp16.
        self.scaler = torch.GradScaler(device.type, enabled=get_training_dtype(device) == torch.float16)
        self.batch_metrics: dict[str, Tensor] = {}  # Per image, for the latest batch.
        self.metric_sums: dict[str, Tensor] = {}  # Sums of batch means, which stay on the device for a whole epoch.

    def __call__(self, inputs: Tensor, targets: Tensor) -> None:
        input_slices = inputs.tensor_split(self.micro_batch_count)
        target_slices = targets.tensor_split(self.micro_batch_count)
        micro_batch_metrics = []
        for input_slice, target_slice in zip(input_slices, target_slices, strict=True):
            with use_autocast(inputs.device):
                loss, metrics = self.objective(input_slice, target_slice)
            self.scaler.scale(loss * (len(input_slice) / len(inputs))).backward()
            micro_batch_metrics.append(metrics)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.accumulate_metrics(micro_batch_metrics)

    def accumulate_metrics(self, micro_batch_metrics: list[dict[str, Tensor]]) -> None:
        names = micro_batch_metrics[0].keys()
        self.batch_metrics = {name: torch.cat([metrics[name] for metrics in micro_batch_metrics]) for name in names}
        for name, values in self.batch_metrics.items():
            if name not in self.metric_sums:
                self.metric_sums[name] = values.new_zeros(())
            self.metric_sums[name].add_(values.mean())

    def pop_metric_sums(self) -> dict[str, float]:
        """Return the sums and reset them, in place because a captured graph keeps writing to the same tensors."""
        sums = {name: total.item() for name, total in self.metric_sums.items()}
        for total in self.metric_sums.values():
            total.zero_()
        return sums
