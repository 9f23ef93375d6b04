"""The readers' common result type: splits that are read on demand, with the origin of their labels."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shuffletruffle.data.loading import Label, Sample
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

UNSPLIT = "all"  # The only split of data that defines none.
EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class DataSplit:
    """The functions that read one split. Both return its images in the same order."""

    read_labels: Callable[[], list[Label]]  # One for each image, without decoding any where the format allows that.
    read_samples: Callable[[], Iterator[Sample]]

    @cached_property
    def labels(self) -> list[Label]:
        return self.read_labels()


class Exclusion(NamedTuple):
    """Items that were skipped for one `reason`. Their `names` are relative paths, since reports are shared."""

    noun: str  # What the items are, in the singular, such as "image".
    reason: str
    names: list[str]

    def describe(self) -> str:
        """Return a line such as "2 images: no class (a.png, b.png)"."""
        count = len(self.names)
        return f"{count:,} {self.noun}{'' if count == 1 else 's'}: {self.reason} ({format_examples(self.names)})"


@dataclass(frozen=True)
class ImageData:
    """A data set that is opened, but whose images are not decoded yet."""

    name: str
    format: str
    splits: dict[str, DataSplit]
    label_source: str | None = None  # Such as a table's name and column.
    class_names: list[str] | None = None  # By index, for integer labels.
    class_ids: dict[str, str] = field(default_factory=dict)  # By name, where a table also numbers the classes.
    exclusions: list[Exclusion] = field(default_factory=list)
    unused_tables: list[str] = field(default_factory=list)  # They name images, but gave no labels.
    empty_classes: list[str] = field(default_factory=list)  # Class directories without an image.

    def get_class_name(self, label: str | int) -> str:
        """Return the name of `label`. An integer is looked up in `class_names`, if there are any."""
        if isinstance(label, str) or self.class_names is None:
            return str(label)
        if not 0 <= label < len(self.class_names):
            raise UserError(f"{self.name} has the label {label}, but names only {len(self.class_names)} classes")
        return self.class_names[label]


def format_examples(names: Iterable[str]) -> str:
    """Join the first `EXAMPLE_COUNT` of `names`, followed by the number of the others."""
    items = list(names)
    remainder = f" and {len(items) - EXAMPLE_COUNT:,} more" if len(items) > EXAMPLE_COUNT else ""
    return ", ".join(items[:EXAMPLE_COUNT]) + remainder


def reject_unsupported_options(options: DataOptions, data_format: str, *supported_names: str) -> None:
    """Raise a `UserError` if `options` sets a field that is not among the `supported_names` of `data_format`."""
    for name in DataOptions.model_fields.keys() - {"class_order", "encoding", *supported_names}:
        if getattr(options, name) is not None:
            raise UserError(f"`--{name.replace('_', '-')}` does not apply to {data_format}")
