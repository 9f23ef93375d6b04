"""Splitting off a validation set, sampling by class, and computing normalization statistics."""

__lazy_modules__ = ["torch"]

import numpy as np
import torch
from numpy.typing import NDArray

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.images import Images
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import Split
from shuffletruffle.params.inputs import Inputs

CHUNK_PIXEL_COUNT = 2**20


def split_dataset(dataset: Dataset, settings: Split) -> tuple[Images, Images]:
    """Return the training and validation images of `dataset`. The latter do not depend on `settings.train`."""
    try:
        return split_stratified(dataset, settings) if dataset.is_user_data else split_randomly(dataset.train, settings)
    except ValueError as error:
        raise UserError(f"params.yaml: split: {error}") from error


def split_randomly(images: Images, settings: Split) -> tuple[Images, Images]:
    """Split `images` by torch's seeded permutation, which reproduces the study's split."""
    train_count, validation_count = settings.get_sizes(len(images))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(settings.seed)).numpy()
    return images[order[:train_count]], images[order[-validation_count:]]


def split_stratified(dataset: Dataset, settings: Split) -> tuple[Images, Images]:
    """As far as the sizes allow, every class is in training, and every class of two or more images in validation."""
    images, validation = dataset.train, dataset.validation
    remaining_indices = np.arange(len(images))
    if validation is None:
        class_sizes = np.bincount(images.labels)
        validation_count = settings.get_validation_size(
            len(images),
            min_size=int((class_sizes > 1).sum()),
            max_size=len(images) - int(np.count_nonzero(class_sizes)),
        )
        order = sample_stratified_order(images.labels, settings.seed, reserve_one_per_class=True)
        validation_indices, remaining_indices = np.split(order, [validation_count])
        validation = images[validation_indices]
    train_count = settings.get_train_size(len(images), remaining_count=len(remaining_indices))
    order = sample_stratified_order(images.labels[remaining_indices], settings.seed)
    return images[remaining_indices[order[:train_count]]], validation


def sample_stratified_order(
    labels: NDArray[np.int64], seed: int, *, reserve_one_per_class: bool = False
) -> NDArray[np.int64]:
    """Return a permutation that starts with one image of each class, and then keeps the proportions of `labels`.

    With `reserve_one_per_class`, it also ends with one image of each class.
    """
    permutation = np.random.default_rng(seed).permutation(len(labels))
    ranks = rank_in_class(labels[permutation])
    class_sizes = np.bincount(labels)[labels[permutation]]
    sort_keys = np.where(ranks == 0, 0, (ranks + 0.5) / class_sizes)
    if reserve_one_per_class:
        sort_keys[ranks == class_sizes - 1] = 1
    return permutation[np.argsort(sort_keys, kind="stable")]


def select_class_balanced(labels: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Return `count` sorted indices into `labels`: the first image of each class, then the second, and so on."""
    return np.sort(np.argsort(rank_in_class(labels), kind="stable")[:count])


def rank_in_class(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each of `labels`, the number of equal labels before it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def compute_inputs(train: Images, dataset: Dataset) -> Inputs:
    """Return the preprocessing and classes of a model that is trained on `train`, a subset of `dataset`."""
    mean, std = compute_channel_statistics(train)
    return Inputs(framing=dataset.framing, mean=mean, std=std, classes=dataset.classes)


def compute_channel_statistics(images: Images) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation, for values in [0, 1]. Histograms avoid a float copy."""
    pixels = images.data.reshape(-1, 3)
    histograms = np.zeros((3, 256), np.int64)
    for start in range(0, len(pixels), CHUNK_PIXEL_COUNT):
        chunk = pixels[start : start + CHUNK_PIXEL_COUNT]
        histograms += [np.bincount(channel, minlength=256) for channel in chunk.T]
    frequencies = histograms / len(pixels)
    values = np.arange(256) / 255
    mean = (frequencies * values).sum(1)
    std = np.sqrt((frequencies * (values - mean[:, None]) ** 2).sum(1))
    std = std.clip(min=1 / 255)  # A constant channel would cause a division by zero.
    return mean.round(8).tolist(), std.round(8).tolist()
