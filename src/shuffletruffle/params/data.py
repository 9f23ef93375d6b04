"""The settings of the data: how to read a user's files, the split sizes and the patch sizes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shuffletruffle.params.base import Count, Positive, Seed, Settings, require

ClassOrder = Literal["text", "numeric"]
FROM_DIRECTORIES = "directories"  # The value of `labels` that disables all tables.
ROUNDING_TOLERANCE = 1e-6  # So that 0.29 * 100, which is 28.999..., truncates to 29.


class DataOptions(Settings):
    """Overrides for what the readers otherwise detect. A column is a header, or a position that starts at 1."""

    labels: str | None = None
    image_column: str | int | None = None
    label_column: str | int | None = None
    split_column: str | int | None = None
    encoding: str | None = None
    class_order: ClassOrder | None = None


class Folder(DataOptions):
    """The `path` of a user's data. Without a test split, the fraction `test_share` is sampled by `seed`."""

    path: str
    test_share: Annotated[float, Field(gt=0, lt=1)]
    seed: Seed


class Split(Settings):
    """The sizes of the training and validation sets: numbers of images or, if below 1, fractions."""

    train: Positive
    validation: Positive
    seed: Seed

    @model_validator(mode="after")
    def check_integer_sizes(self) -> Self:
        for size in (self.train, self.validation):
            require(size < 1 or size == int(size), f"sizes of 1 or more must be whole numbers, not {size}")
        return self

    def get_sizes(self, image_count: int) -> tuple[int, int]:
        """Return the numbers of training and validation images, out of `image_count`."""
        train = count_images(self.train, image_count)
        validation = count_images(self.validation, image_count)
        require(
            train >= 2 and validation >= 1 and train + validation <= image_count,
            f"`train` ({train}, at least 2) and `validation` ({validation}, at least 1) "
            f"must fit in {image_count} images",
        )
        return train, validation

    def get_validation_size(self, image_count: int, min_size: int, max_size: int) -> int:
        """Return the validation size for `image_count` images. A fraction is clamped to [`min_size`, `max_size`]."""
        size = count_images(self.validation, image_count)
        if self.validation < 1:
            size = min(max(size, min_size), max_size)
        require(max_size >= 1, "every class has one training image, which leaves none for `validation`. Add images")
        require(
            size <= max_size,
            f"`validation` ({size}) must fit in {max_size} images, so that one of each class can train",
        )
        return size

    def get_train_size(self, image_count: int, remaining_count: int) -> int:
        """Return how many of a user's `image_count` images train, of the `remaining_count` outside validation.

        If `train` and `validation` are fractions that add up to 1, all the remaining images train.
        """
        if max(self.train, self.validation) < 1:
            require(
                self.train + self.validation <= 1 + 1e-9,
                f"`train` ({self.train}) and `validation` ({self.validation}) add up to more than 1",
            )
            size = int(remaining_count * self.train / (1 - self.validation) + ROUNDING_TOLERANCE)
        else:
            size = count_images(self.train, image_count)
        require(2 <= size <= remaining_count, f"`train` ({size}, at least 2) must fit in {remaining_count} images")
        return size


class PatchSizes(Settings):
    """The patch sizes, in pixels, to whose shuffling the variants `d` and `n` are invariant."""

    d: Count
    n: Count

    @property
    def sizes(self) -> list[int]:
        return [self.d, self.n]

    def check_divisibility(self, image_size: int) -> None:
        """Raise a `ValueError` unless `d` is a proper divisor of `image_size`, and `n` is one of `d`."""
        require(
            self.d < image_size and image_size % self.d == 0,
            f"`d` must divide the image size, {image_size}, and be smaller, but is {self.d}",
        )
        require(
            self.n < self.d and self.d % self.n == 0, f"`n` must divide `d`, {self.d}, and be smaller, but is {self.n}"
        )


def count_images(size: float, image_count: int) -> int:
    """Return `size` as a number of images. Below 1, it is a fraction of `image_count`."""
    return int(size * image_count + ROUNDING_TOLERANCE if size < 1 else size)
