"""A model's per-image predictions under each perturbation, and their storage."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.files import open_atomic

PREDICTIONS_FILE = "predictions.npz"


@dataclass(frozen=True)
class PredictionArrays:
    """The results under one draw of a perturbation. Apart from the last two, each array has one entry per image."""

    predicted: np.ndarray  # The predicted class index.
    confidence: np.ndarray  # The probability of the predicted class.
    expected: np.ndarray  # The label or, without labels, the prediction for the original image.
    loss: np.ndarray  # The cross-entropy against `expected`.
    rank: np.ndarray  # The number of other classes' outputs that outrank `expected`: 0 for a correct prediction.
    changed: np.ndarray  # Whether the prediction differs from that for the original image.
    moved: np.ndarray  # Whether the perturbation changed any pixel. A random permutation can be the identity.
    shift: np.ndarray  # The distance from the original's embedding, over the RMS distance between images' embeddings.
    cosine: np.ndarray  # The cosine similarity to the original's embedding.
    restored: np.ndarray  # Whether the network's input was exactly the original image.
    flips: np.ndarray  # The indices of a few images whose prediction flips from correct to incorrect.
    flip_images: np.ndarray  # len(flips) x 2 x H x W x 3: the original and the perturbed image.

    @property
    def correct(self) -> np.ndarray:
        return np.asarray(self.predicted == self.expected)


@dataclass(frozen=True)
class Predictions:
    classes: list[str]  # Empty for a model that outputs only embeddings.
    image_size: int
    labelled: bool
    draws: dict[str, list[PredictionArrays]]  # By perturbation name. `CLEAN` is first, and has one draw.

    @property
    def clean(self) -> PredictionArrays:
        return self.draws[CLEAN][0]

    @property
    def repeats(self) -> int:
        """The number of draws of each random perturbation."""
        return max(map(len, self.draws.values()))

    def get_correct_flags(self, test: str) -> np.ndarray:
        """Return whether each prediction under `test` is correct, as draws x images."""
        return np.stack([arrays.correct for arrays in self.draws[test]])

    def compute_scores(self, test: str) -> np.ndarray:
        """Return, for each image, the fraction of its draws under `test` that are classified correctly."""
        return self.get_correct_flags(test).mean(0)

    def compute_drops(self, tests: Sequence[str]) -> np.ndarray:
        """Return, for each image, its clean score minus its mean score under `tests`."""
        return self.compute_scores(CLEAN) - np.mean([self.compute_scores(test) for test in tests], axis=0)

    def save(self, path: Path) -> None:
        """Write the .npz file `path`. An array's key is `<perturbation>.<field>`, plus `.<index>` for a later draw."""
        content: dict[str, Any] = {
            "classes": self.classes,
            "image_size": self.image_size,
            "labelled": self.labelled,
            "tests": list(self.draws),
            "draw_counts": list(map(len, self.draws.values())),
        }
        for test, draws in self.draws.items():
            for repeat, arrays in enumerate(draws):
                content |= {get_array_key(test, name, repeat): array for name, array in vars(arrays).items()}
        with open_atomic(path) as file:
            np.savez_compressed(file, allow_pickle=False, **content)

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        """Read the file that `save` wrote to `path`."""
        names = [field.name for field in fields(PredictionArrays)]
        with np.load(path) as stored:
            draws = {
                test: [
                    PredictionArrays(**{name: stored[get_array_key(test, name, repeat)] for name in names})
                    for repeat in range(draw_count)
                ]
                for test, draw_count in zip(stored["tests"].tolist(), stored["draw_counts"], strict=True)
            }
            return cls(stored["classes"].tolist(), int(stored["image_size"]), bool(stored["labelled"]), draws)


def get_array_key(test: str, field_name: str, repeat: int) -> str:
    return f"{test}.{field_name}.{repeat}" if repeat else f"{test}.{field_name}"


def compute_confusion_matrix(draws: Sequence[PredictionArrays], class_count: int) -> np.ndarray:
    """Return `class_count` x `class_count` counts over `draws`, by true class (rows) and prediction (columns)."""
    cells = np.concatenate([arrays.expected * class_count + arrays.predicted for arrays in draws])
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)
