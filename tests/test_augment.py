import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import InterpolationMode, RandAugment
from torchvision.transforms.autoaugment import _apply_op

from shuffletruffle.data.augment import apply_cutout, augment_batch, crop_randomly, mix_batch
from shuffletruffle.data.patches import as_tensors, sort_patches
from shuffletruffle.data.randaugment import SIGNED_OPERATIONS, UNSIGNED_OPERATIONS, apply_randaugment
from shuffletruffle.params.recipe import Augmentation
from tests.support import create_noise_images

OPERATIONS = SIGNED_OPERATIONS | UNSIGNED_OPERATIONS


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_varied_images(count, size=32):
    """Each image has its own range, which exposes statistics taken over the batch. The first is constant."""
    images, _ = as_tensors(create_noise_images(count, size=size))
    return (images * torch.linspace(0, 0.9, count).view(-1, 1, 1, 1) + 12).to(torch.uint8)


@pytest.mark.parametrize(("magnitude", "size"), [(9, 32), (30, 32), (14, 48)])
@pytest.mark.parametrize("name", RandAugment()._augmentation_space(31, (32, 32)))
def test_operation_matches_torchvision(name, magnitude, size):
    images = create_varied_images(6, size)
    magnitudes, is_signed = RandAugment()._augmentation_space(31, (size, size))[name]
    assert is_signed == (name in SIGNED_OPERATIONS)
    for sign in (1, -1) if is_signed else (1,):
        amount = sign * float(magnitudes[magnitude]) if magnitudes.ndim else 0.0
        expected = torch.stack([_apply_op(image, name, amount, InterpolationMode.NEAREST, None) for image in images])
        difference = (OPERATIONS[name](images.clone(), sign * magnitude / 30).int() - expected).abs()
        assert (difference > 1).float().mean() < 0.005  # Nearest-neighbor ties may round differently.


def test_operations_are_sampled_per_image_with_equal_probability():
    image = create_varied_images(2)[1:]
    augmented = apply_randaugment(image.repeat(2800, 1, 1, 1), 1, 9)
    for name, operation in OPERATIONS.items():
        strengths = [0.3, -0.3] if name in SIGNED_OPERATIONS else [0.3]
        match_count = sum((augmented == operation(image, strength)).flatten(1).all(1).sum() for strength in strengths)
        assert 150 < match_count < 250, name


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_crops_cover_all_windows_of_the_padded_image(mode):
    image = create_varied_images(2)[1:]
    padded = F.pad(image, [2] * 4, mode=mode)[0]
    windows = {padded[:, y : y + 32, x : x + 32].numpy().tobytes() for y in range(5) for x in range(5)}
    crops = crop_randomly(image.repeat(400, 1, 1, 1), 2, reflect=mode == "reflect")
    assert {crop.numpy().tobytes() for crop in crops} == windows


def get_flip_mask(flip, flip_counters):
    """Augment 400 images, and return which of them were flipped."""
    images, _ = as_tensors(create_noise_images(400))
    augmented, _ = augment_batch(images, torch.ones(400, 1), Augmentation(flip=flip), flip_counters)
    is_flipped = (augmented == images.flip(-1)).flatten(1).all(1)
    is_unchanged = (augmented == images).flatten(1).all(1)
    assert (is_flipped ^ is_unchanged).all()
    return is_flipped


def test_random_flip_affects_about_half_of_the_images():
    assert 160 < get_flip_mask(True, torch.arange(400)).sum() < 240


def test_alternating_flip_affects_the_other_half_in_the_next_epoch():
    flip_counters = torch.arange(400)
    flip_mask = get_flip_mask("alternate", flip_counters)
    assert flip_mask.sum() == 200
    assert torch.equal(get_flip_mask("alternate", flip_counters + 1), ~flip_mask)


def test_cutout_fills_one_random_square_per_image():
    cutout_masks = apply_cutout(torch.zeros(50, 3, 32, 32, dtype=torch.uint8), 12) > 0
    assert cutout_masks.sum((1, 2, 3)).tolist() == [3 * 12 * 12] * 50
    assert len(cutout_masks.unique(dim=0)) > 40


def test_mixed_targets_match_the_mixed_pixels():
    is_white = torch.arange(400) % 2
    images = (255 * is_white).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    mixed, targets = mix_batch(images, F.one_hot(is_white).float(), 0.5, 0.2)
    assert torch.allclose(mixed.float().mean((1, 2, 3)) / 255, targets[:, 1], atol=0.003)
    assert 150 < (targets.max(1).values < 1).sum() < 240


def test_shuffle_permutes_the_patches_of_the_requested_fraction():
    images, _ = as_tensors(create_noise_images(400))
    settings = Augmentation(shuffle=0.25, shuffle_size=8)
    augmented, _ = augment_batch(images, torch.ones(400, 1), settings, torch.arange(400))
    assert 70 < (augmented != images).flatten(1).any(1).sum() < 130
    assert torch.equal(sort_patches(augmented, 8), sort_patches(images, 8))


def test_augment_batch_does_not_modify_its_input():
    images = create_varied_images(40)
    originals = images.clone()
    augmented, _ = augment_batch(
        images, torch.ones(40, 1), Augmentation(flip=True, randaugment_ops=2, cutout=4, mix=1), torch.arange(40)
    )
    assert torch.equal(images, originals)
    assert augmented.dtype == torch.uint8
    assert not torch.equal(augmented, originals)
