"""One model's errors: per-class accuracy, confusions, and example images."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shuffletruffle.analysis.metrics import compute_mean_class_accuracies
from shuffletruffle.analysis.predictions import Predictions, compute_confusion_matrix
from shuffletruffle.report.formatting import format_class_name

MAX_CLASS_ROWS = 20
MAX_MATRIX_CLASSES = 12  # With more, a list of the most frequent confusions is more informative than a matrix.
MAX_CONFUSIONS = 8


class ClassRow(NamedTuple):
    label: int
    image_count: int
    scores: list[float]  # By test, with the clean score first.
    drop: float  # The clean score minus the mean of the others.


class PredictionFlip(NamedTuple):
    original_image: np.ndarray
    perturbed_image: np.ndarray
    original_class: str
    perturbed_class: str


@dataclass(frozen=True)
class ErrorAnalysis:
    """The data of templates/model.html."""

    predictions: Predictions

    def get_class_name(self, label: int) -> str:
        return format_class_name(self.predictions.classes[label])

    @cached_property
    def class_rows(self) -> list[ClassRow]:
        """A row for each class that has images, from the largest drop to the smallest."""
        by_test = list(map(compute_mean_class_accuracies, self.predictions.draws.values()))
        image_counts = np.bincount(self.predictions.clean.expected).tolist()
        rows = []
        for label in by_test[0]:
            scores = [accuracies[label] for accuracies in by_test]
            drop = round(scores[0] - float(np.mean(scores[1:] or scores)), 6)  # Rounded, so that equal drops tie.
            rows.append(ClassRow(label, image_counts[label], scores, drop))
        return sorted(rows, key=lambda row: -row.drop)

    @cached_property
    def listed_rows(self) -> list[ClassRow]:
        """All rows or, if there are too many, those whose drop is positive and larger than that of every other."""
        if len(self.class_rows) <= MAX_CLASS_ROWS:
            return self.class_rows
        return [row for row in self.class_rows if row.drop > max(self.class_rows[MAX_CLASS_ROWS].drop, 0)]

    @property
    def next_rows(self) -> list[ClassRow]:
        """The rows that tie for the largest positive drop outside `listed_rows`."""
        omitted = self.class_rows[len(self.listed_rows) :]
        return [row for row in omitted if row.drop == omitted[0].drop > 0]

    def compute_confusion_matrix(self, test: str) -> np.ndarray | None:
        """Return the confusion matrix over the draws of `test`, or None for more than `MAX_MATRIX_CLASSES` classes."""
        class_count = len(self.predictions.classes)
        if class_count > MAX_MATRIX_CLASSES:
            return None
        return compute_confusion_matrix(self.predictions.draws[test], class_count)

    def list_top_confusions(self, test: str) -> list[tuple[str, str, int]]:
        """Return the most frequent errors under `test`, as expected class, predicted class and count."""
        counts: Counter[tuple[int, int]] = Counter()
        for arrays in self.predictions.draws[test]:
            is_error = ~arrays.correct
            counts.update(zip(arrays.expected[is_error].tolist(), arrays.predicted[is_error].tolist(), strict=True))
        return [
            (self.get_class_name(expected), self.get_class_name(predicted), count)
            for (expected, predicted), count in counts.most_common(MAX_CONFUSIONS)
        ]

    def list_flips(self, test: str) -> list[PredictionFlip]:
        """Return the example images whose prediction the first draw of `test` flips."""
        arrays = self.predictions.draws[test][0]
        return [
            PredictionFlip(
                original,
                perturbed,
                self.get_class_name(arrays.expected[index]),
                self.get_class_name(arrays.predicted[index]),
            )
            for index, (original, perturbed) in zip(arrays.flips, arrays.flip_images, strict=True)
        ]
