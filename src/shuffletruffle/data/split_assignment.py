"""Assigning a user's labelled images to training, validation and test sets, before any is decoded."""

import random
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shuffletruffle.data.readers.image_data import format_examples
from shuffletruffle.data.readers.split_names import SPLIT_PATTERNS
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import ClassOrder


@dataclass(frozen=True)
class SplitAssignment:
    """The image indices of each split, and notes that tell the user how the test set was obtained."""

    train: NDArray[np.int64]
    validation: NDArray[np.int64]
    test: NDArray[np.int64]
    notes: list[str]


def sort_classes(labels: Collection[str | int], order: ClassOrder | None) -> list[str | int]:
    """Sort `labels` in `order`. By default integers sort numerically, and strings as text ("10" before "2")."""
    if order == "text" or (order is None and any(isinstance(label, str) for label in labels)):
        return sorted(labels, key=str)
    for label in labels:
        if not str(label).removeprefix("-").isdecimal():
            raise UserError(f"`--class-order numeric` needs classes that are whole numbers, not {label!r}")
    return sorted(labels, key=lambda label: (int(label), str(label)))


def assign_splits(
    split_names: np.ndarray, labels: np.ndarray, classes: list[str], test_fraction: float, seed: int
) -> SplitAssignment:
    """Keep the data's own splits, and create a test set if it has none.

    Args:
        split_names: The split of each image in the data.
        labels: The index in `classes` of each image.
        test_fraction: The fraction of each class to sample by `seed`, if there is no test or validation split.
    """
    train, validation, test = (np.flatnonzero(split_names == name) for name in SPLIT_PATTERNS)
    for name, indices in (("validation", validation), ("test", test)):
        if unseen_classes := [repr(classes[label]) for label in np.setdiff1d(labels[indices], labels[train])]:
            raise UserError(
                f"the class {format_examples(unseen_classes)} is in the {name} split but not in the training split. "
                "Spell it the same in both, add training images, or remove it"
            )
    if len(test):
        return SplitAssignment(train, validation, test, [])
    if len(validation):
        note = "the validation split is the test set, since there is no labelled test split"
        return SplitAssignment(train, validation=np.empty(0, np.int64), test=validation, notes=[note])
    train, test = split_off_test_set(labels, classes, test_fraction, seed)
    note = f"{100 * test_fraction:g}% of each class is the test set, since there is no labelled test split"
    return SplitAssignment(train, validation, test, [note])


def split_off_test_set(
    labels: np.ndarray, classes: list[str], fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and test indices, with `fraction` of each class in the test set and at least one in each."""
    if singleton_classes := [repr(classes[label]) for label in np.flatnonzero(np.bincount(labels) < 2)]:
        raise UserError(
            f"the class {format_examples(singleton_classes)} has one image. With no test split, each needs two or more"
        )
    rng = random.Random(seed)
    train, test = [], []
    for label in range(len(classes)):
        indices = np.flatnonzero(labels == label).tolist()
        test_count = min(max(round(fraction * len(indices)), 1), len(indices) - 1)
        shuffled = rng.sample(indices, len(indices))
        train += shuffled[test_count:]
        test += shuffled[:test_count]
    return np.array(train), np.array(test)
