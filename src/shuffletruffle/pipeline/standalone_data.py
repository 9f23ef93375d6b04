"""Reading the training and validation images of `shuffletruffle.train`, from any data that `audit` accepts."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shuffletruffle.auditing.pixel_scale import detect_pixel_scale
from shuffletruffle.auditing.selection import NAMED_SOURCES, has_labels
from shuffletruffle.data.dataset import Dataset, check_dataset_size
from shuffletruffle.data.folder import encode_labels, read_labelled_samples, require_training_classes
from shuffletruffle.data.images import Images
from shuffletruffle.data.loading import Sample, load_images, measure_levels
from shuffletruffle.data.readers.image_data import UNSPLIT, DataSplit, Exclusion, ImageData, format_examples
from shuffletruffle.data.split import split_randomly, split_stratified
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import ClassOrder, Split
from shuffletruffle.params.inputs import Framing

logger = logging.getLogger(__name__)


def read_training_data(data: ImageData, image_size: int, class_order: ClassOrder | None) -> Dataset:
    """Load the training and validation splits of `data` at `image_size`, with their classes in `class_order`.

    The result has no test images. As in the pipeline, a validation split is the test split if there is no other.
    """
    splits = select_training_splits(data)
    labels_by_split = {name: [label for label in split.labels if label is not None] for name, split in splits.items()}
    if labels_by_split.get("train") == []:
        raise UserError(f"{data.name} has no labelled training images. For arrays, pass `(images, labels)` as `data`")
    require_training_classes(Path(data.name), data, labels_by_split)
    train_labels = set(labels_by_split["train"])
    if unseen_labels := {label for label in labels_by_split.get("validation", []) if label not in train_labels}:
        class_names = format_examples(sorted(repr(data.get_class_name(label)) for label in unseen_labels))
        raise UserError(f"the class {class_names} is in the validation split but not in the training split")
    image_count = sum(map(len, labels_by_split.values()))
    check_dataset_size(image_count, image_size)

    pixels, labels, framing = load_labelled_images(data, splits, image_count, image_size)
    targets, classes = encode_labels(Path(data.name), data, labels, class_order)
    images = Images(pixels, targets)
    train_count = len(labels_by_split["train"])
    validation = images[train_count:] if train_count < image_count else None
    is_user_data = data.format not in NAMED_SOURCES
    return Dataset(images[:train_count], images[:0], classes, framing, validation, is_user_data=is_user_data)


def select_training_splits(data: ImageData) -> dict[str, DataSplit]:
    splits = {"train" if name == UNSPLIT else name: split for name, split in data.splits.items()}
    has_test_split = "test" in splits and has_labels(splits["test"])
    return {name: splits[name] for name in (["train", "validation"] if has_test_split else ["train"]) if name in splits}


def load_labelled_images(
    data: ImageData, splits: dict[str, DataSplit], image_count: int, image_size: int
) -> tuple[np.ndarray, list[str | int], Framing]:
    """Return the pixels and labels of the `image_count` labelled images in `splits`, and the framing of the pixels."""
    scale = detect_pixel_scale(splits["train"], all_inputs=[])
    is_8_bit_scale = scale and not scale.clips
    levels = None if is_8_bit_scale else measure_levels(read_labelled_samples(splits, []))
    framing = Framing(size=image_size, resize=image_size, levels=levels)
    labels: list[str | int] = []
    unlabelled_names: list[str] = []

    def read_samples() -> Iterator[Sample]:
        for sample in read_labelled_samples(splits, unlabelled_names):
            assert sample.label is not None
            labels.append(sample.label)  # From this pass, since a DataLoader may have another order in each.
            if scale and is_8_bit_scale and isinstance(sample.image, np.ndarray):
                sample = sample._replace(image=scale.require_pixels(sample.image, sample.name))
            yield sample

    pixels = load_images(read_samples(), image_count, framing)
    for exclusion in [Exclusion("image", "no class", unlabelled_names), *data.exclusions]:
        if exclusion.names:
            logger.warning("left out %s", exclusion.describe())
    return pixels, labels, framing


def split_training_data(dataset: Dataset, validation_share: float, seed: int) -> tuple[Images, Images]:
    """Return the training and validation images of `dataset`.

    If it has no validation split, the fraction `validation_share` of its training images is sampled by `seed`.
    """
    settings = Split(train=1 - validation_share, validation=validation_share, seed=seed)
    try:
        return split_stratified(dataset, settings) if dataset.is_user_data else split_randomly(dataset.train, settings)
    except ValueError as error:
        raise UserError(f"cannot split off a validation set: {error}") from error
