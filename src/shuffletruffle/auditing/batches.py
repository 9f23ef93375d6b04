"""Streaming samples as batches of pixels, so that memory use does not grow with the size of the data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np

from shuffletruffle.analysis.perturbations import Pixels
from shuffletruffle.auditing.pixel_scale import PixelScale
from shuffletruffle.data.images import hash_images
from shuffletruffle.data.loading import Label, Sample, load_image_and_key, map_samples
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.params.inputs import Framing


class LoadedSample(NamedTuple):
    name: str
    label: Label
    key: int
    pixels: dict[Framing, Pixels]


class Batch(NamedTuple):
    names: list[str]
    labels: list[Label]
    keys: list[int]  # Each image's seed for the perturbations.
    images: dict[Framing, Pixels]  # N x H x W x 3.


@dataclass
class BatchLoader:
    """Loads each sample once for each distinct `Framing` (resize and crop settings) among `models`."""

    models: list[Classifier]
    batch_size: int
    scale: PixelScale | None = None
    resizes_all_arrays: bool = False  # Otherwise, an array of a model's input size is not resized or cropped.
    preprocessed_sizes: set[int] = field(default_factory=set)  # The input sizes of the arrays that were not.

    @cached_property
    def framings(self) -> list[Framing]:
        return list(dict.fromkeys(map(get_framing, self.models)))

    @cached_property
    def training_hashes(self) -> dict[Framing, set[int]]:
        """By framing, the hashes of the images that the models were trained or validated on."""
        hashes: dict[Framing, set[int]] = {}
        for model in self.models:
            if model.training_image_hashes is not None:
                hashes.setdefault(get_framing(model), set()).update(model.training_image_hashes.tolist())
        return hashes

    def load_batches(self, samples: Iterable[Sample]) -> Iterator[Batch]:
        """Decode, resize and crop `samples`, and yield them in batches of `batch_size`."""
        for batch in batched(map_samples(self.load_sample, samples), self.batch_size):
            yield Batch(
                names=[sample.name for sample in batch],
                labels=[sample.label for sample in batch],
                keys=[sample.key for sample in batch],
                images={framing: np.stack([sample.pixels[framing] for sample in batch]) for framing in self.framings},
            )

    def load_sample(self, sample: Sample) -> LoadedSample:
        pixels = {}
        for framing in self.framings:
            pixels[framing], key = load_image_and_key(*self.adapt_array(sample, framing))
        return LoadedSample(sample.name, sample.label, key, pixels)

    def adapt_array(self, sample: Sample, framing: Framing) -> tuple[Sample, Framing]:
        """If `sample` holds an array, convert it to uint8, and disable resizing if it already has the input size."""
        if not isinstance(image := sample.image, np.ndarray):
            return sample, framing
        if self.scale and not framing.levels:
            sample = sample._replace(image=self.scale.require_pixels(image, sample.name))
        if image.shape[:2] == (framing.size, framing.size) and not self.resizes_all_arrays:
            self.preprocessed_sizes.add(framing.size)
            framing = framing.model_copy(update={"resize": framing.size})
        return sample, framing

    def find_training_images(self, batch: Batch) -> np.ndarray:
        """Return, for each image in `batch`, whether one of the models was trained or validated on it."""
        flags = np.zeros(len(batch.names), bool)
        for framing, hashes in self.training_hashes.items():
            flags |= [value in hashes for value in hash_images(batch.images[framing]).tolist()]
        return flags


def get_framing(model: Classifier) -> Framing:
    """Return the resize and crop settings of `model`."""
    return model.blueprint.inputs.framing


def select_rows(batch: Batch, indices: np.ndarray) -> Batch:
    """Return the samples of `batch` at `indices`."""
    return Batch(
        names=[batch.names[index] for index in indices],
        labels=[batch.labels[index] for index in indices],
        keys=[batch.keys[index] for index in indices],
        images={framing: images[indices] for framing, images in batch.images.items()},
    )
