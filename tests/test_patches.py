from collections import Counter

import numpy as np
import pytest
import torch

from shuffletruffle.analysis.shuffled_test_sets import shuffle_test_set
from shuffletruffle.data.patches import as_tensors, cut, join_patches, shuffle_patches, sort_patches
from tests.support import create_noise_images


def test_patches_are_cut_in_raster_order():
    images, _ = as_tensors(create_noise_images(3))
    patches = cut(images, 8)
    assert torch.equal(patches[1, 6].permute(2, 0, 1), images[1, :, 8:16, 16:24])


def test_join_patches_inverts_cut():
    images, _ = as_tensors(create_noise_images(3))
    assert torch.equal(join_patches(cut(images, 8)), images)


def test_every_image_gets_its_own_uniform_permutation():
    index_images = torch.arange(4, dtype=torch.uint8).view(1, 1, 2, 2).expand(4800, 3, 2, 2)
    counts = Counter(map(tuple, shuffle_patches(index_images, 1, seed=0)[:, 0].flatten(1).tolist()))
    assert len(counts) == 24
    assert all(150 < count < 250 for count in counts.values())


def test_shuffled_test_set_depends_only_on_the_seed():
    images = create_noise_images(5)
    shuffled_pixels = shuffle_test_set(images, 8, 0).data
    assert np.array_equal(shuffled_pixels, shuffle_test_set(images, 8, 0).data)
    assert not np.array_equal(shuffled_pixels, shuffle_test_set(images, 8, 1).data)


def test_shuffled_test_set_keeps_the_labels():
    images = create_noise_images(5)
    assert np.array_equal(shuffle_test_set(images, 8, 0).labels, images.labels)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_sort_distinguishes_patches_that_differ_only_in_the_last_byte(size):
    patches = torch.zeros(8, 9, size, size, 3, dtype=torch.uint8)
    patches[:, :, -1, -1, -1] = torch.arange(9) * 30
    images = join_patches(patches)
    assert torch.equal(sort_patches(shuffle_patches(images, size, 0), size), sort_patches(images, size))
