"""The training loop. `Trainer.fit` runs the epochs of a `TrainingTask`, and can resume them from a checkpoint.

Batches come from batches.py, optimizers and the learning rate from optimizers.py, and one update is step.py.
"""

import logging
import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shuffletruffle.errors import UserError
from shuffletruffle.params.recipe import Recipe
from shuffletruffle.progress import ProgressBar
from shuffletruffle.training.acceleration import CudaGraphStep
from shuffletruffle.training.batches import EpochSampler
from shuffletruffle.training.checkpoint import Checkpoint
from shuffletruffle.training.device import use_autocast
from shuffletruffle.training.optimizers import build_optimizers, compute_learning_rate, set_learning_rate
from shuffletruffle.training.step import Objective, TrainingStep

logger = logging.getLogger(__name__)

EpochMetrics = dict[str, float]  # Its "epoch" counts from 1, whereas every `epoch_index` counts from 0.
History = list[EpochMetrics]


@dataclass(frozen=True)
class TrainingTask:
    """A module, its objective and its training data."""

    name: str  # For the progress bar and messages.
    module: nn.Module
    objective: Objective
    inputs: Tensor  # (N, 3, H, W) uint8 images or (N, D) features, on the training device.
    labels: Tensor  # (N,) class indices.
    class_count: int
    validate: Callable[[], EpochMetrics] = dict  # Returns the validation metrics, by default none.
    micro_batch_count: int = 1  # Above 1, gradients are accumulated, for a batch that does not fit in memory.


class Trainer:
    """Trains `task.module` in place with the hyperparameters in `recipe`. `seed` determines every random draw."""

    def __init__(self, task: TrainingTask, recipe: Recipe, seed: int) -> None:
        self.task = task
        self.recipe = recipe
        self.seed = seed
        self.device = task.inputs.device
        self.sampler = EpochSampler(task.inputs, task.labels, task.class_count, recipe)
        self.optimizers = build_optimizers(task.module, recipe, self.sampler.batch_size, self.device)
        self.eager_step = TrainingStep(task.objective, self.optimizers, self.device, task.micro_batch_count)
        self.run_step = CudaGraphStep(self.eager_step) if self.device.type == "cuda" else self.eager_step
        self.history: History = []
        self.best_weights: dict[str, Tensor] = {}

    def fit(
        self,
        checkpoint: Checkpoint | None = None,
        on_save: Callable[[History], None] = lambda _: None,
        on_epoch: Callable[[History], None] = lambda _: None,
    ) -> History:
        """Run the remaining epochs, and return the metrics of all epochs.

        The module ends with the weights of the epoch with the highest `val_acc`, or without that metric, of the last.

        Args:
            checkpoint: Training resumes from it if its file exists, and saves to it periodically and at the end.
            on_save: Receives the history at the start and after each save, so it never sees an epoch that a crash
                could lose.
            on_epoch: Receives the history after each epoch, before any save. It may raise to stop the training.
        """
        if checkpoint and (state := checkpoint.load()):
            self.load_state_dict(state)
            logger.info("%s: resuming after epoch %d", self.task.name, len(self.history))
        on_save(self.history)

        epoch_count = self.recipe.epochs
        total_cost = self.sampler.compute_cost_before(epoch_count)
        completed_cost = self.sampler.compute_cost_before(len(self.history))
        with ProgressBar(self.task.name, total_cost, completed_cost) as progress:
            while len(self.history) < epoch_count:
                metrics = self.run_epoch(on_step=progress.update)
                progress.show_epoch_metrics(metrics, epoch_count)
                on_epoch(self.history)
                if checkpoint and (checkpoint.is_due or len(self.history) == epoch_count):
                    checkpoint.save(self.state_dict())
                    on_save(self.history)

        if self.best_weights:
            self.task.module.load_state_dict(self.best_weights)
        return self.history

    def run_epoch(self, on_step: Callable[[int], object] = lambda _: None) -> EpochMetrics:
        """Train, validate and record the next epoch, and return its metrics. `on_step` receives each step's cost."""
        start_time = time.perf_counter()
        epoch_index = len(self.history)
        try:
            metrics = self.train_epoch(epoch_index, on_step)
            if self.should_validate(epoch_index):
                with torch.no_grad(), use_autocast(self.device):
                    metrics |= self.task.validate()
            metrics["seconds"] = time.perf_counter() - start_time
            metrics["images_per_second"] = self.sampler.count_images(epoch_index) / metrics["seconds"]
            self.record_epoch(metrics)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{self.task.name} ran out of memory. "
                f"Stop other processes that use {self.device}, or lower `batch_size` from {self.sampler.batch_size}"
            ) from error
        return metrics

    def train_epoch(self, epoch_index: int, on_step: Callable[[int], object]) -> EpochMetrics:
        """Run one optimizer step per batch, and return the training metrics. The module ends in eval mode."""
        # With one seed per epoch, a resumed run repeats an interrupted epoch exactly.
        torch.manual_seed(hash((self.seed, epoch_index)))
        first_step = self.sampler.count_steps_before(epoch_index)
        total_steps = self.sampler.count_steps_before(self.recipe.epochs)
        step_cost = self.sampler.compute_step_cost(epoch_index)

        self.task.module.train()
        for step_index, batch in enumerate(self.sampler.iterate_batches(epoch_index), start=first_step):
            learning_rate = compute_learning_rate(self.recipe, step_index / total_steps)
            set_learning_rate(self.optimizers, learning_rate)
            self.run_step(batch.inputs, batch.targets)
            if self.sampler.curriculum.skip_easy:
                self.sampler.losses[batch.indices] = self.eager_step.batch_metrics["train_loss"]
            on_step(step_cost)
        self.task.module.eval()

        step_count = self.sampler.count_steps(epoch_index)
        means = {name: total / step_count for name, total in self.eager_step.pop_metric_sums().items()}
        return {"epoch": epoch_index + 1, "learning_rate": learning_rate} | means

    def should_validate(self, epoch_index: int) -> bool:
        """Count `validate_every` back from the last epoch, so that the last is always validated."""
        remaining_epochs = self.recipe.epochs - (epoch_index + 1)
        return remaining_epochs % self.recipe.validate_every == 0

    def record_epoch(self, metrics: EpochMetrics) -> None:
        """Append `metrics` to the history, and copy the weights if this epoch is the best so far."""
        if not all(map(math.isfinite, metrics.values())):
            raise UserError(
                f"{self.task.name} diverged in epoch {metrics['epoch']}: its loss is not finite. "
                f"Try an `lr` below {self.recipe.lr:g}, or a longer warm-up"
            )
        self.history.append(metrics)
        if "val_acc" in metrics and find_best_epoch(self.history) is metrics:
            self.best_weights = deepcopy(self.task.module.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume after the last finished epoch."""
        return {
            "weights": self.task.module.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "best_weights": self.best_weights,
            "history": self.history,
            "losses": self.sampler.losses,
            "scaler": self.eager_step.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned, possibly on another device."""
        self.task.module.load_state_dict(state["weights"])
        self.best_weights = state["best_weights"]
        self.history = state["history"]
        self.sampler.losses.copy_(state["losses"])
        if state["scaler"]:  # Empty unless it was trained in fp16.
            self.eager_step.scaler.load_state_dict(state["scaler"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})


def find_best_epoch(history: History) -> EpochMetrics:
    """Return the entry of `history` with the highest `val_acc`. Ties go to the latest epoch."""
    return max(history, key=lambda metrics: (metrics.get("val_acc", 0), metrics["epoch"]))
