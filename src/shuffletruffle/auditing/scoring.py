"""The evaluation loop of an audit."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from shuffletruffle.analysis.attention_examples import list_example_indices
from shuffletruffle.analysis.evaluation import Evaluator
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.auditing.batches import Batch, BatchLoader, get_framing, select_rows
from shuffletruffle.data.loading import Sample
from shuffletruffle.data.readers.image_data import DataSplit
from shuffletruffle.errors import UserError
from shuffletruffle.progress import ProgressBar


@dataclass
class ScoredImages:
    """The names of the images that were scored, and of those that were skipped or need a warning."""

    names: list[str] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)
    excluded_training_images: list[str] = field(default_factory=list)
    scored_training_images: list[str] = field(default_factory=list)
    examples: list[Batch] = field(default_factory=list)  # A few scored images, for the attention maps.


def score_split(
    evaluators: list[Evaluator],
    loader: BatchLoader,
    split: DataSplit,
    labels: list[str | int] | None,
    protocol: Protocol,
    excludes_training_images: bool,
) -> ScoredImages:
    """Add the images of `split`, under `protocol`, to each of `evaluators`.

    Args:
        labels: The label of each class index, or None to score without labels. With it, unlabelled images are skipped.
        excludes_training_images: Skip the images that one of `loader.models` was trained or validated on.
    """
    scored = ScoredImages()
    class_indices = {label: index for index, label in enumerate(labels or [])}
    total_count = len(split.labels) - (split.labels.count(None) if labels else 0)
    example_indices = np.array(list_example_indices(total_count))
    with ProgressBar("audit", total_count) as progress:
        for batch in loader.load_batches(read_scored_samples(split, labels, scored.unlabelled)):
            image_count = len(batch.names)
            is_training_image = loader.find_training_images(batch)
            training_names = [batch.names[index] for index in np.flatnonzero(is_training_image)]
            if excludes_training_images and training_names:
                scored.excluded_training_images += training_names
                batch = select_rows(batch, np.flatnonzero(~is_training_image))
            else:
                scored.scored_training_images += training_names
            if batch.names:
                score_batch(evaluators, batch, class_indices, protocol)
            rows = np.intersect1d(example_indices - len(scored.names), range(len(batch.names)))
            if len(rows):
                scored.examples.append(select_rows(batch, rows))
            scored.names += batch.names
            progress.update(image_count)
    if not scored.names:
        raise UserError("a model was trained or validated on every one of these images. `--split all` scores them")
    return scored


def score_batch(
    evaluators: list[Evaluator], batch: Batch, class_indices: dict[str | int, int], protocol: Protocol
) -> None:
    """Perturb `batch` once per framing, and add it to `evaluators`. Empty `class_indices` means no labels."""
    targets = np.array([class_indices[label] for label in batch.labels if label is not None]) if class_indices else None
    for framing, images in batch.images.items():
        group = [evaluator for evaluator in evaluators if get_framing(evaluator.model) == framing]
        for perturbed in protocol.perturb_batch(images, group[0].model.mean.device, batch.keys):
            for evaluator in group:
                evaluator.add_batch(perturbed, targets if evaluator.model.classes else None)


def read_scored_samples(split: DataSplit, labels: list[str | int] | None, unlabelled: list[str]) -> Iterator[Sample]:
    """Yield the samples of `split`. With `labels`, skip unlabelled ones, and append their names to `unlabelled`."""
    known_labels = set(split.labels)
    sentinel = Sample("", b"")
    for expected_label, sample in zip_longest(split.labels, split.read_samples(), fillvalue=sentinel):
        if sample is sentinel or expected_label is sentinel or sample.label not in known_labels:
            raise UserError(
                "the data yielded different images or labels when it was read again. Every pass must yield the same"
            )
        if labels and sample.label is None:
            unlabelled.append(sample.name)
        else:
            yield sample
