"""Data that a Python caller passes: arrays or tensors, a torch Dataset, or a DataLoader."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from shuffletruffle.data.loading import Label, Sample
from shuffletruffle.data.readers.arrays import convert_label, create_array_split, move_channels_last
from shuffletruffle.data.readers.columns import LABEL_HEADER, choose_column, match_header
from shuffletruffle.data.readers.image_data import UNSPLIT, DataSplit, ImageData, reject_unsupported_options
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

IMAGE_KEYS = "x|images?|imgs?|pixelvalues|jpg|png"


def read_arrays(images: Any, labels: Any, options: DataOptions) -> ImageData:
    """Open `images` and `labels`, which are arrays or tensors with one row per image. `labels` may be None."""
    reject_unsupported_options(options, "arrays")
    label_array = None if labels is None else convert_to_array(labels)
    split = create_array_split("the array", tuple(images.shape), lambda: map(convert_to_array, images), label_array)
    return ImageData("arrays", "arrays", {UNSPLIT: split}, None if labels is None else "the second array")


def convert_to_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def read_torch_data(data: Any, options: DataOptions, with_labels: bool) -> ImageData:
    """Open `data`: a Dataset, DataLoader or list whose items are images, `(image, label)` or dictionaries."""
    name = type(data).__name__
    reject_unsupported_options(options, f"a {name}", "image_column", "label_column")
    if isinstance(data, DataLoader) and data.drop_last:
        raise UserError("the DataLoader would skip images. Create it with `drop_last=False`")

    def read_samples() -> Iterator[Sample]:
        for index, (image, label) in enumerate(read_pairs(data, options, with_labels)):
            source = image if isinstance(image, Image.Image) else move_channels_last(convert_to_array(image), name)
            yield Sample(str(index), source, None if label is None else convert_label(convert_to_array(label)))

    def read_labels() -> list[Label]:
        return [sample.label for sample in read_samples()]

    splits = {UNSPLIT: DataSplit(read_labels, read_samples)}
    return ImageData(name, "torch", splits, "each item" if with_labels else None, find_class_names(data))


def read_pairs(data: Any, options: DataOptions, with_labels: bool) -> Iterator[tuple[Any, Any]]:
    """Yield `(image, label)` for each image of `data`, unbatching those of a DataLoader."""
    is_iterable = isinstance(data, DataLoader | IterableDataset)
    for item in data if is_iterable else (data[index] for index in range(len(data))):
        image, label = select_fields(item, options, with_labels)
        if isinstance(data, DataLoader) and data.batch_sampler is not None:
            yield from zip(image, [None] * len(image) if label is None else label, strict=True)
        else:
            yield image, label


def select_fields(item: Any, options: DataOptions, with_labels: bool) -> tuple[Any, Any]:
    """Return the image and the label in `item`, which is a mapping, a sequence or only an image."""
    if isinstance(item, Mapping):
        keys = list(map(str, item))
        values = list(item.values())
        image_candidates = [index for index, key in enumerate(keys) if match_header(key, IMAGE_KEYS)]
        label_candidates = [index for index, key in enumerate(keys) if match_header(key, LABEL_HEADER)]
    else:
        values = list(item) if isinstance(item, tuple | list) else [item]
        keys = [""] * len(values)
        image_candidates = [0]
        label_candidates = list(range(1, len(values)))
    origin = "an item of the data"
    image_index = choose_column("image", options.image_column, image_candidates or range(len(keys)), keys, origin)
    label_candidates = label_candidates or [index for index in range(len(keys)) if index != image_index]
    label_index = choose_column("label", options.label_column, label_candidates, keys, origin) if with_labels else None
    return values[image_index or 0], None if label_index is None else values[label_index]


def find_class_names(data: Any) -> list[str] | None:
    """Return torchvision's `classes` of `data`, or None if a `target_transform` may have changed the labels."""
    if isinstance(data, DataLoader | Subset):
        return find_class_names(data.dataset)
    if isinstance(data, ConcatDataset):
        first_names, *other_names = map(find_class_names, data.datasets)
        if any(names != first_names for names in other_names):
            raise UserError("the data sets in the ConcatDataset have different `classes`. Audit them one at a time")
        return first_names
    classes = getattr(data, "classes", None)
    if classes is None or getattr(data, "target_transform", None):
        return None
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]
