"""Reading a user's labelled files, in any supported format, into a `Dataset` for training."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from tabulate import tabulate

from shuffletruffle.data.dataset import Dataset, check_dataset_size
from shuffletruffle.data.images import Images
from shuffletruffle.data.loading import Sample, load_images, measure_levels
from shuffletruffle.data.readers.image_data import UNSPLIT, DataSplit, Exclusion, ImageData
from shuffletruffle.data.readers.registry import FILE_FORMS, UnknownDataError, open_path
from shuffletruffle.data.readers.split_names import SPLIT_PATTERNS
from shuffletruffle.data.split_assignment import assign_splits, sort_classes
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import ClassOrder, DataOptions
from shuffletruffle.params.inputs import Framing

EXTREME_CLASS_COUNT = 8  # A long class table shows this many of the largest classes, and of the smallest.
MAX_NAME_LENGTH = 40


def read_folder(
    root: Path, framing: Framing, test_share: float, seed: int, options: DataOptions | None = None
) -> Dataset:
    """Read the labelled images at `root`, resize and crop them by `framing`, and print a summary.

    Without a test or validation split, the fraction `test_share` of each class is sampled by `seed` as the test set.
    `options` resolves whatever the files leave ambiguous.
    """
    options = options or DataOptions()
    try:
        data = open_path(root, options)
    except UnknownDataError as error:
        raise UserError(f"{error}. The data must be {FILE_FORMS}") from error
    all_splits = {"train" if name == UNSPLIT else name: split for name, split in data.splits.items()}
    splits = {name: all_splits[name] for name in SPLIT_PATTERNS if name in all_splits}
    labels_by_split = {name: [label for label in split.labels if label is not None] for name, split in splits.items()}
    labels = list(chain(*labels_by_split.values()))
    check_dataset_size(len(labels), framing.size)
    require_training_classes(root, data, labels_by_split)
    targets, class_names = encode_labels(root, data, labels, options.class_order)
    split_names = np.repeat(list(splits), list(map(len, labels_by_split.values())))
    assignment = assign_splits(split_names, targets, class_names, test_share, seed)

    levels = framing.levels or measure_levels(read_labelled_samples(splits, []))
    framing = framing.model_copy(update={"levels": levels})
    unlabelled_names: list[str] = []
    images = Images(load_images(read_labelled_samples(splits, unlabelled_names), len(labels), framing), targets)
    exclusions = [
        Exclusion("image", "no class", unlabelled_names),
        Exclusion("split", "not train, validation or test", [name for name in all_splits if name not in splits]),
        *data.exclusions,
    ]
    dataset = Dataset(
        train=select_images(images, assignment.train),
        test=select_images(images, assignment.test),
        classes=class_names,
        framing=framing,
        validation=select_images(images, assignment.validation) if len(assignment.validation) else None,
        is_user_data=True,
        left_out=[exclusion.describe() for exclusion in exclusions if exclusion.names],
        notes=[f"labels come from {data.label_source}", *assignment.notes],
    )
    print(describe_dataset(dataset), flush=True)
    return dataset


def require_training_classes(root: Path, data: ImageData, labels_by_split: dict[str, list[str | int]]) -> None:
    exclusion_lines = "".join(f"\n  Left out {exclusion.describe()}" for exclusion in data.exclusions)
    if "train" not in labels_by_split:
        raise UserError(f"{root} has no training split, only {' and '.join(data.splits)}{exclusion_lines}")
    if len(set(labels_by_split["train"])) < 2:
        raise UserError(
            f"{root} needs training images of two or more classes: a directory for each class, or a CSV or TSV table "
            f"with a column of file names and a column headed `label`{exclusion_lines}"
        )
    if data.empty_classes:
        raise UserError(f"the class directory {root / data.empty_classes[0]} has no images. Add some, or remove it")


def encode_labels(
    root: Path, data: ImageData, labels: list[str | int], class_order: ClassOrder | None
) -> tuple[np.ndarray, list[str]]:
    """Return the class index of each of `labels`, and the class names in `class_order`."""
    classes = sort_classes(set(labels), class_order)
    class_names = list(map(data.get_class_name, classes))
    if duplicate_names := [name for name, count in Counter(class_names).items() if count > 1]:
        raise UserError(f"{root} gives one name to two classes: {duplicate_names[0]!r}. Name each class once")
    class_indices = {label: index for index, label in enumerate(classes)}
    return np.array([class_indices[label] for label in labels], np.int64), class_names


def read_labelled_samples(splits: dict[str, DataSplit], unlabelled_names: list[str]) -> Iterator[Sample]:
    """Yield the samples of `splits` that have a label, and append the names of the others to `unlabelled_names`."""
    for split in splits.values():
        for sample in split.read_samples():
            if sample.label is None:
                unlabelled_names.append(sample.name)
            else:
                yield sample


def select_images(images: Images, indices: np.ndarray) -> Images:
    """Return `images[indices]`, as a view instead of a copy if `indices` are consecutive."""
    return images[indices[0] : indices[-1] + 1] if (np.diff(indices) == 1).all() else images[indices]


def describe_dataset(dataset: Dataset) -> str:
    lines = [format_class_table(dataset), *(f"Note: {note}." for note in dataset.notes)]
    if levels := dataset.framing.levels:
        lines.append(f"Note: in images of more than 8 bits, {levels.black:g} is black and {levels.white:g} is white.")
    lines += [f"Left out {line}." for line in dataset.left_out]
    lines.append(f"Test images identical to a training or validation image: {dataset.duplicate_count:,}.")
    return "\n".join(lines)


def format_class_table(dataset: Dataset) -> str:
    """Tabulate the image counts by class and split. Of many classes, only the largest and smallest get a row."""
    counts, names = dataset.counts, dataset.classes

    def format_row(title: str, class_names: list[str]) -> list[str]:
        totals = (sum(split_counts[name] for name in class_names) for split_counts in counts.values())
        return [title[:MAX_NAME_LENGTH], *(f"{total:,}" for total in totals)]

    is_abridged = len(names) > 3 * EXTREME_CLASS_COUNT
    if is_abridged:
        names = sorted(names, key=lambda name: -counts["train"][name])
    rows = [format_row(name, [name]) for name in names]
    if is_abridged:
        middle = slice(EXTREME_CLASS_COUNT, -EXTREME_CLASS_COUNT)
        rows[middle] = [format_row(f"({len(names[middle]):,} more)", names[middle])]
    rows.append(format_row(f"all {len(names):,} classes", names))
    return tabulate(rows, ["class", *counts], disable_numparse=True, colalign=["left", *["right"] * len(counts)])
