"""Model evaluation for the pipelines and for `audit`. It streams batches, and stores only per-image results."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shuffletruffle.analysis.embedding import Embedder, EmbeddingBatch, find_equal_images
from shuffletruffle.analysis.perturbations import CLEAN, Pixels
from shuffletruffle.analysis.predictions import PredictionArrays, Predictions
from shuffletruffle.analysis.protocol import PerturbedBatch, Protocol
from shuffletruffle.analysis.saved_outputs import OutputRecorder
from shuffletruffle.data.images import Images
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import MIN_CHUNK_SIZE, MIN_GPU_CHUNK_SIZE, Classifier

MAX_FLIP_EXAMPLES = 4
MASKED_LOGIT = -1e4  # Models mask a logit with minus infinity, or with a constant at or below this.
IGNORED_OUTPUT = -1
BATCH_PIXELS = 1000 * 32 * 32


class FlipExample(NamedTuple):
    """An image whose prediction a perturbation flips from correct to incorrect."""

    image_index: int
    images: Pixels  # 2 x H x W x 3: the original and the perturbed image.


class CleanResults(NamedTuple):
    """The results for a batch's original images, which its perturbed copies are compared with."""

    images: Tensor
    embeddings: Tensor
    predicted: Tensor
    expected: Tensor


class Evaluator:
    """Accumulates one model's per-image results over batches.

    Args:
        model: The classifier to evaluate.
        classes: The class names that labels index. By default the model's own.
        output_classes: For each output of `model`, its index in `classes`, or `IGNORED_OUTPUT` to mask it.
        recorder: Gets the logits and embeddings of every image.
    """

    clean: CleanResults

    def __init__(
        self,
        model: Classifier,
        classes: list[str] | None = None,
        output_classes: list[int] | None = None,
        recorder: OutputRecorder | None = None,
    ) -> None:
        self.model = model
        self.classes = classes or model.classes
        self.output_classes = torch.tensor(output_classes or range(len(model.classes) or 1), device=model.mean.device)
        self.recorder = recorder
        self.embedder = Embedder(model, keeps_head_inputs=bool(recorder and recorder.store.saves_embeddings))
        # Growing buffers, by draw and column. A small array per batch would fragment the heap, and keep the memory of
        # the freed images around it from being released.
        self.buffers: dict[tuple[str, int], dict[str, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        self.dtypes: dict[str, np.dtype] = {}
        self.flips: dict[tuple[str, int], dict[int, FlipExample]] = defaultdict(dict)  # By draw and class.
        self.image_count = 0
        self.has_labels = True
        self.moment_sums: Tensor | float = 0.0  # 2 x width: the sums of the clean embeddings and of their squares.

    @torch.no_grad()
    def add_batch(self, batch: PerturbedBatch, labels: np.ndarray | None, cached: EmbeddingBatch | None = None) -> None:
        """Score `batch` against `labels`, or else against the clean predictions. `cached` skips the forward pass.

        Batches must come in the order of `Protocol.perturb_batch`: the originals, and then their perturbed copies.
        """
        embedded = cached or self.embedder.embed(batch)
        logits = self.compute_logits(embedded.features)
        embeddings = self.get_comparable_embeddings(embedded.features)
        log_probabilities = logits.masked_fill(self.output_classes == IGNORED_OUTPUT, -torch.inf)
        require_valid_outputs(log_probabilities)
        log_probabilities = log_probabilities.log_softmax(1)
        predicted = self.output_classes[log_probabilities.argmax(1)]
        if batch.test == CLEAN:
            expected = predicted if labels is None else torch.from_numpy(labels).to(predicted.device)
            self.start_batch(CleanResults(batch.images, embeddings, predicted, expected), has_labels=labels is not None)
        clean = self.clean
        is_unchanged = find_equal_images(batch.images, clean.images)
        columns = {
            "predicted": predicted.int(),
            "confidence": self.select_class_outputs(log_probabilities, predicted).logsumexp(1).exp(),
            "expected": clean.expected.int(),
            "loss": -self.select_class_outputs(log_probabilities, clean.expected).logsumexp(1),
            "rank": self.compute_ranks(log_probabilities, clean.expected) * (predicted != clean.expected),
            "changed": predicted != clean.predicted,
            "moved": ~is_unchanged,
            "shift": (embeddings - clean.embeddings).norm(dim=1),
            "cosine": torch.cosine_similarity(embeddings, clean.embeddings),
            "restored": is_unchanged if embedded.restored is None else embedded.restored,
        }
        self.append_columns(batch, columns)
        if batch.repeat == 0:
            self.record_flips(batch, (clean.predicted == clean.expected) & (predicted != clean.expected))
        if self.recorder:
            self.recorder.add_batch(batch, logits if self.model.classes else None, embedded.head_inputs)

    def start_batch(self, clean: CleanResults, *, has_labels: bool) -> None:
        self.clean = clean
        self.has_labels = has_labels
        self.image_count += len(clean.images)
        embeddings = clean.embeddings.cpu().double()
        self.moment_sums = self.moment_sums + torch.stack([embeddings.sum(0), embeddings.square().sum(0)])

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return N x outputs. A model without classes gets one dummy class, so that it fills the same columns."""
        if not self.model.classes:
            require_valid_outputs(features.abs())
            return features.new_zeros(len(features), 1)
        return self.model.head(features).float()

    def get_comparable_embeddings(self, features: Tensor) -> Tensor:
        """Return `features`, with any masked logits zeroed if the model exposes only its logits."""
        config = self.model.blueprint
        return zero_masked_logits(features) if config.own_head and config.outputs == "logits" else features

    def select_class_outputs(self, log_probabilities: Tensor, classes: Tensor) -> Tensor:
        """Return `log_probabilities` with all outputs masked but those of each row's entry in `classes`."""
        return log_probabilities.masked_fill(self.output_classes != classes[:, None], -torch.inf)

    def compute_ranks(self, log_probabilities: Tensor, expected: Tensor) -> Tensor:
        """Count the outputs of other classes that score at least as high as the `expected` class. A tie counts."""
        expected_scores = self.select_class_outputs(log_probabilities, expected).amax(1, keepdim=True)
        is_competitor = (self.output_classes != expected[:, None]) & (self.output_classes != IGNORED_OUTPUT)
        return ((log_probabilities >= expected_scores) & is_competitor).sum(1, dtype=torch.int32)

    def append_columns(self, batch: PerturbedBatch, columns: dict[str, Tensor]) -> None:
        for name, values in columns.items():
            array = values.cpu().numpy()
            self.buffers[batch.test, batch.repeat][name] += array.tobytes()
            self.dtypes[name] = array.dtype

    def record_flips(self, batch: PerturbedBatch, is_flipped: Tensor) -> None:
        """Store the first flipped image of each class, for up to `MAX_FLIP_EXAMPLES` classes."""
        examples = self.flips[batch.test, batch.repeat]
        labels = self.clean.expected.tolist()
        for index in is_flipped.nonzero().flatten().tolist():
            if len(examples) < MAX_FLIP_EXAMPLES and labels[index] not in examples:
                images = torch.stack([self.clean.images[index], batch.images[index]]).cpu().numpy()
                examples[labels[index]] = FlipExample(self.image_count - len(labels) + index, images)

    def compute_predictions(self) -> Predictions:
        """Return the results of all batches."""
        mean, mean_square = torch.as_tensor(self.moment_sums) / self.image_count
        # The mean squared distance between two images' embeddings is twice their total variance.
        rms_distance = float(2 * (mean_square - mean.square()).sum().clamp(min=0)) ** 0.5
        draws = defaultdict(list)
        for (test, repeat), buffers in self.buffers.items():
            arrays = {name: np.frombuffer(buffer, self.dtypes[name]) for name, buffer in buffers.items()}
            arrays["shift"] = np.where(arrays["shift"] == 0, 0, arrays["shift"] / (rms_distance or np.nan))
            examples = self.flips[test, repeat].values()
            arrays["flips"] = np.array([example.image_index for example in examples], int)
            arrays["flip_images"] = np.array([example.images for example in examples], np.uint8)
            draws[test].append(PredictionArrays(**arrays))
        return Predictions(self.classes, self.model.image_size, self.has_labels, dict(draws))


def zero_masked_logits(logits: Tensor) -> Tensor:
    """Set masked `logits` to 0, so that they do not dominate distances where logits serve as embeddings."""
    return logits.masked_fill(logits <= MASKED_LOGIT, 0)


def require_valid_outputs(outputs: Tensor) -> None:
    """Raise `UserError` unless each row of `outputs` has a finite maximum. Masked logits may be minus infinity."""
    if not outputs.amax(1).isfinite().all():
        raise UserError("the model's outputs are NaN or infinite. If its training diverged, try a lower `lr`")


def get_batch_size(model: Classifier) -> int:
    """Return the multiple of the device's minimum chunk that gives about `BATCH_PIXELS` pixels for `model`."""
    chunk_size = MIN_CHUNK_SIZE if model.mean.is_cpu else MIN_GPU_CHUNK_SIZE
    return max(BATCH_PIXELS // model.image_size**2 // chunk_size, 1) * chunk_size


def evaluate_model(
    model: Classifier, test_sets: Mapping[str, Images], protocol: Protocol, recorder: OutputRecorder | None = None
) -> Predictions:
    """Evaluate `model` on `test_sets[CLEAN]` under `protocol`. Each other test set is its perturbation's first draw."""
    evaluator = Evaluator(model, recorder=recorder)
    batch_size = get_batch_size(model)
    for start in range(0, len(test_sets[CLEAN]), batch_size):
        rows = slice(start, start + batch_size)
        images = {test: test_set.data[rows] for test, test_set in test_sets.items()}
        for batch in protocol.perturb_batch(images[CLEAN], model.mean.device, stored_draws=images):
            evaluator.add_batch(batch, test_sets[CLEAN].labels[rows])
    return evaluator.compute_predictions()
