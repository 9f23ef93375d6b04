"""A labelled data set in memory, and its directory of .npz and JSON files."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from shuffletruffle.data.images import Images, hash_images
from shuffletruffle.errors import UserError
from shuffletruffle.files import read_json, write_json
from shuffletruffle.params.inputs import Framing

MAX_DATASET_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Dataset:
    """The splits that a source provides. Their labels are indices into `classes`."""

    train: Images
    test: Images
    classes: list[str]
    framing: Framing
    validation: Images | None = None  # Only if the user's data has a validation split.
    is_user_data: bool = False
    left_out: list[str] = field(default_factory=list)  # One description for each group of excluded items.
    notes: list[str] = field(default_factory=list)
    is_public: bool = False  # Whether the images may be shared.

    @property
    def splits(self) -> dict[str, Images]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: images for name, images in splits.items() if images is not None}

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        """The number of images, by split and class name."""
        counts = {}
        for split, images in self.splits.items():
            class_sizes = np.bincount(images.labels, minlength=len(self.classes)).tolist()
            counts[split] = dict(zip(self.classes, class_sizes, strict=True))
        return counts

    @cached_property
    def duplicate_count(self) -> int:
        """The number of test images whose pixels equal those of a training or validation image."""
        *other_hashes, test_hashes = (hash_images(images.data) for images in self.splits.values())
        return int(np.isin(test_hashes, np.concatenate(other_hashes)).sum())

    def save(self, directory: Path) -> None:
        """Write one .npz file for each split, classes.json and summary.json to `directory`."""
        for split, images in self.splits.items():
            images.save(directory / f"{split}.npz")
        write_json(directory / "classes.json", self.classes)
        summary = {
            "own": self.is_user_data,
            "public": self.is_public,
            "framing": self.framing.model_dump(),
            "counts": self.counts,
            "left_out": self.left_out,
            "notes": self.notes,
            "duplicates": self.duplicate_count,
        }
        write_json(directory / "summary.json", summary)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the data set that `save` wrote to `directory`."""
        summary = read_json(directory / "summary.json")
        splits = {split: Images.load(directory / f"{split}.npz") for split in summary["counts"]}
        return cls(
            train=splits["train"],
            test=splits["test"],
            classes=read_json(directory / "classes.json"),
            framing=Framing.parse(summary["framing"], directory / "summary.json"),
            validation=splits.get("validation"),
            is_user_data=summary["own"],
            left_out=summary["left_out"],
            notes=summary["notes"],
            is_public=summary["public"],
        )


def check_dataset_size(image_count: int, image_size: int) -> None:
    """Raise a `UserError` if `image_count` RGB images of `image_size` pixels exceed `MAX_DATASET_BYTES`."""
    byte_count = image_count * image_size * image_size * 3
    if byte_count > MAX_DATASET_BYTES:
        raise UserError(
            f"{image_count:,} images of {image_size} pixels need {byte_count / 2**30:.1f} GiB, and the limit is "
            f"{MAX_DATASET_BYTES // 2**30} GiB because they stay on the device. Lower `image_size` or use fewer images"
        )
