from dataclasses import replace

import numpy as np
import pytest

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.images import Images
from shuffletruffle.data.split import compute_inputs, select_class_balanced, split_dataset
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import Split
from shuffletruffle.params.inputs import Framing, Levels
from tests.support import create_noise_images

FRAMING = Framing(size=32, resize=36, levels=Levels(black=0, white=4095))
FRACTION_SPLIT = Split(train=0.8, validation=0.2, seed=0)


def create_dataset(train, **fields):
    return Dataset(train, create_noise_images(1), list("0123456789"), FRAMING, **fields)


def create_user_dataset(*class_sizes):
    """Each image is a single value, its index."""
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    return create_dataset(Images(np.arange(len(labels), dtype=np.uint8), labels), is_user_data=True)


def test_random_split_reproduces_the_study():
    images = Images(np.zeros((50_000, 1, 1, 3), np.uint8), np.arange(50_000))
    train, validation = split_dataset(create_dataset(images), Split(train=40_000, validation=10_000, seed=0))
    assert train.labels[:4].tolist() == [36044, 49165, 37807, 11341]
    assert sorted([*train.labels, *validation.labels]) == list(range(50_000))


@pytest.mark.parametrize("is_user_data", [False, True])
def test_split_sizes_are_fractions_or_counts(is_user_data):
    dataset = create_dataset(create_noise_images(50), is_user_data=is_user_data)
    assert list(map(len, split_dataset(dataset, FRACTION_SPLIT))) == [40, 10]
    assert list(map(len, split_dataset(dataset, Split(train=20, validation=3, seed=0)))) == [20, 3]


@pytest.mark.parametrize("is_user_data", [False, True])
def test_split_sizes_cannot_exceed_the_data(is_user_data):
    dataset = create_dataset(create_noise_images(50), is_user_data=is_user_data)
    with pytest.raises(UserError, match=r"`train` \(45.*must fit in"):
        split_dataset(dataset, Split(train=45, validation=6, seed=0))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("class_sizes", "expected_counts"), [((60, 9, 4), [11, 2, 1]), ((100, 2, 1), [19, 1, 0]), ((2, 2, 2), [1, 1, 1])]
)
def test_user_data_is_partitioned_with_stratification(seed, class_sizes, expected_counts):
    train, validation = split_dataset(
        create_user_dataset(*class_sizes), FRACTION_SPLIT.model_copy(update={"seed": seed})
    )
    assert np.bincount(validation.labels, minlength=3).tolist() == expected_counts
    assert sorted([*train.data, *validation.data]) == list(range(sum(class_sizes)))


def test_validation_set_depends_on_the_seed_but_not_on_the_training_size():
    def get_validation_indices(train, seed):
        _, validation = split_dataset(create_user_dataset(60, 9, 4), Split(train=train, validation=0.2, seed=seed))
        return validation.data.tolist()

    assert get_validation_indices(train=3, seed=0) == get_validation_indices(train=0.8, seed=0)
    assert get_validation_indices(train=3, seed=0) != get_validation_indices(train=3, seed=1)


def test_smallest_training_set_has_every_class():
    train, _ = split_dataset(create_user_dataset(60, 9, 4), Split(train=3, validation=0.2, seed=0))
    assert sorted(train.labels) == [0, 1, 2]


def test_existing_validation_split_is_used_unchanged():
    dataset = replace(create_user_dataset(6, 6), validation=create_noise_images(7))
    train, validation = split_dataset(dataset, FRACTION_SPLIT)
    assert validation is dataset.validation
    assert len(train) == 12


def test_one_image_per_class_cannot_be_split():
    with pytest.raises(UserError, match="Add images"):
        split_dataset(create_user_dataset(1, 1), FRACTION_SPLIT)


def test_inputs_have_the_framing_and_numpys_channel_statistics():
    images = create_noise_images(1100)
    inputs = compute_inputs(images, create_dataset(images))
    assert inputs.framing == FRAMING
    assert inputs.mean == pytest.approx((images.data / 255).mean((0, 1, 2)), abs=1e-7)
    assert inputs.std == pytest.approx((images.data / 255).std((0, 1, 2)), abs=1e-7)


def test_class_balanced_selection_covers_all_classes_of_sorted_labels():
    labels = np.repeat([2, 0, 1], [30, 1, 30])
    assert select_class_balanced(labels, 5).tolist() == [0, 1, 30, 31, 32]
    assert select_class_balanced(labels, 99).tolist() == list(range(61))
