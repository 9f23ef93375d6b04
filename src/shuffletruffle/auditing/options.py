"""The options of an audit, shared by the command and the Python function."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike, fspath
from typing import Any

from shuffletruffle.analysis.protocol import MAX_REPEATS
from shuffletruffle.auditing.requested_tests import Tests
from shuffletruffle.errors import UserError
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.params.data import DataOptions


@dataclass(frozen=True)
class AuditOptions:
    """`shuffletruffle.audit` documents each field."""

    tests: Tests | None = None
    seed: int = 0
    repeats: int = 1
    class_map: str | PathLike[str] | Mapping[Any, Any] | None = None
    solver: str | PathLike[str] | JigsawSolver | None = None
    bf16: bool = False
    trust: bool = False
    subset: bool = False
    probe: str | None = None
    split: str | None = None
    no_labels: bool = False
    draws_attention: bool = False  # Set when a report is written.
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UserError(f"`--seed` must be from 0 to {2**32 - 1}, not {self.seed}")
        if not (isinstance(self.repeats, Integral) and 1 <= self.repeats <= MAX_REPEATS):
            raise UserError(f"`--repeats` must be an integer from 1 to {MAX_REPEATS}, not {self.repeats}")
        if self.probe not in (None, "knn"):
            raise UserError(f"unknown `--probe` {self.probe!r}; the only choice is knn")
        if self.model.checkpoint_key and not self.model.checkpoint:
            raise UserError("`--checkpoint-key` needs `--checkpoint`")
        if self.probe and self.class_map:
            raise UserError("`--probe` learns the data's own classes, so `--classes` does not apply")

    def list_label_options(self) -> list[str]:
        """Return the command-line names of the options that are set and need labels."""
        values = {
            "--classes": self.class_map,
            "--subset": self.subset,
            "--probe": self.probe,
            "--labels": self.data.labels and not self.no_labels,  # With `--no-labels`, it supplies only the splits.
            "--label-column": self.data.label_column,
            "--class-order": self.data.class_order,
        }
        return [name for name, value in values.items() if value]


def parse_data_options(
    labels: str | PathLike[str] | None,
    image_column: str | int | None,
    label_column: str | int | None,
    split_column: str | int | None,
    encoding: str | None,
    class_order: str | None,
) -> DataOptions:
    """Validate the arguments of `shuffletruffle.audit` that have these names, and return them as `DataOptions`."""
    if not isinstance(labels, str | PathLike | None):
        raise TypeError(
            f"`labels` must be the path of a table, not {type(labels).__name__}. "
            "For arrays, pass `(images, labels)` as `data`"
        )
    if class_order not in (None, "text", "numeric"):
        raise UserError(f"`--class-order` must be text or numeric, not {class_order!r}")
    columns = {"image_column": image_column, "label_column": label_column, "split_column": split_column}
    return DataOptions.parse(
        columns | {"labels": labels and fspath(labels), "encoding": encoding, "class_order": class_order}
    )
