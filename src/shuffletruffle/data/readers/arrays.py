"""Validating and converting images and labels that are NumPy arrays."""

from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from shuffletruffle.data.loading import Label, Sample
from shuffletruffle.data.readers.image_data import DataSplit
from shuffletruffle.errors import UserError

CHANNEL_COUNTS = (1, 3, 4)


def create_array_split(
    name: str, shape: tuple[int, ...], read_images: Callable[[], Iterable[np.ndarray]], labels: np.ndarray | None
) -> DataSplit:
    """Return the split of the array `name` of this `shape`, whose rows `read_images` yields, with its `labels`."""
    if len(shape) < 3:
        raise UserError(f"{name} has the shape {shape}. Reshape it to N × height × width, with or without channels")
    if len(shape) == 3 and (shape[2] in (3, 4) or (shape[0] == 3 and labels is None)):
        raise UserError(f"{name} has the shape {shape}, like one image. Give a batch, with images on the first axis")
    move_channels_last(np.broadcast_to(0, shape[1:]), name)  # Validates the shape without reading an image.
    label_list: list[Label] = [None] * shape[0] if labels is None else convert_labels(labels, name)
    if len(label_list) != shape[0]:
        raise UserError(f"{name} has {shape[0]:,} images for {len(label_list):,} labels. Put images on axis 0")

    def read_samples() -> Iterator[Sample]:
        for index, (image, label) in enumerate(zip(read_images(), label_list, strict=True)):
            yield Sample(str(index), move_channels_last(image, name), label)

    return DataSplit(lambda: label_list, read_samples)


def move_channels_last(image: np.ndarray, name: str) -> np.ndarray:
    """Return `image` as height x width x channels. Errors refer to the data as `name`."""
    if image.dtype.kind not in "buif" or not image.size:
        raise UserError(f"{name} must hold images of numbers, not of {image.dtype} {image.shape}")
    if image.ndim == 2:
        return image[..., None]
    if image.ndim == 3 and image.shape[-1] in CHANNEL_COUNTS:
        return image
    if image.ndim == 3 and image.shape[0] in CHANNEL_COUNTS:
        return np.moveaxis(image, 0, -1)
    raise UserError(f"{name} has images of shape {image.shape}: 3-D volumes, or other than 1, 3 or 4 channels")


def convert_labels(labels: np.ndarray, name: str) -> list[Label]:
    if labels.ndim not in (1, 2):
        raise UserError(f"the labels of {name} have the shape {labels.shape}, but each image needs one")
    return list(map(convert_label, labels))


def convert_label(value: Any) -> Label:
    """Convert `value`, which is a whole number, a string or a one-hot vector, to a label."""
    values = np.asarray(value).ravel()
    if len(values) != 1:
        is_one_hot = values.dtype.kind in "buif" and np.isin(values, (0, 1)).all() and values.sum() == 1
        if not is_one_hot:
            raise UserError(f"the data is multi-label, with {len(values)} values for an image. Give each one class")
        return int(values.argmax())
    match label := values.item():
        case None | "":
            return None
        case str():
            return label
        case bytes():
            return label.decode(errors="backslashreplace")
        case Real() if float(label).is_integer():
            return int(float(label))
    raise UserError(f"labels must be whole numbers or text, one for each image, not {label!r}")
