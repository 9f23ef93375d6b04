"""The perturbations, their names and their random draws, checked against direct computations and other libraries."""

import zlib
from contextlib import nullcontext
from itertools import permutations

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import shuffletruffle
from shuffletruffle.analysis.perturbations import PERTURBATION_KINDS, Perturbation, describe_perturbation, expand_tests
from shuffletruffle.data.patches import as_tensors, cut, sort_patches
from shuffletruffle.errors import UserError
from tests.support import create_noise_images

IMAGES = create_noise_images(40)
EXAMPLE_PERTURBATIONS = [*(kind.example for kind in PERTURBATION_KINDS), "g4+grey"]
FIXED_PERTURBATIONS = ["grey", "blur2", "bilateral8", "contrast50", "jpeg50"]


def perturb_images(name, seed=0):
    return Perturbation.parse(name).apply(IMAGES.data, seed)


def to_channels_first(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def extract_patches(images, patch_size):
    """Return N x patches x size x size x 3."""
    return cut(to_channels_first(images), patch_size).numpy()


def assert_same_patches(first, second, patch_size):
    assert torch.equal(*(sort_patches(to_channels_first(images), patch_size) for images in (first, second)))


@pytest.mark.parametrize("name", EXAMPLE_PERTURBATIONS)
def test_perturbation_returns_a_changed_copy(name):
    originals = IMAGES.data.copy()
    perturbed = perturb_images(name)
    assert (perturbed.dtype, perturbed.shape) == (originals.dtype, originals.shape)
    assert (perturbed != originals).any(axis=(1, 2, 3)).mean() >= (0.7 if name == "channels" else 1)
    assert np.array_equal(IMAGES.data, originals)


@pytest.mark.parametrize("name", EXAMPLE_PERTURBATIONS)
def test_perturbed_image_does_not_depend_on_its_batch(name):
    assert np.array_equal(Perturbation.parse(name).apply(IMAGES.data[:20:-1], 0), perturb_images(name)[:20:-1])


@pytest.mark.parametrize("name", EXAMPLE_PERTURBATIONS)
def test_only_random_perturbations_depend_on_the_seed(name):
    assert np.array_equal(perturb_images(name, seed=0), perturb_images(name, seed=1)) == (name in FIXED_PERTURBATIONS)


def test_grid_shuffle_equals_the_patch_shuffle_of_the_same_layout():
    assert np.array_equal(perturb_images("g4"), perturb_images("p8"))


def test_patch_shuffle_preserves_the_patches():
    assert_same_patches(perturb_images("p8"), IMAGES.data, 8)


def test_rotation_samples_each_multiple_of_90_degrees():
    originals = extract_patches(IMAGES.data, 8)
    rotated = extract_patches(perturb_images("rotate8"), 8)
    matches_by_angle = [(rotated == np.rot90(originals, k, (2, 3))).all((2, 3, 4)) for k in range(4)]
    assert (sum(matches_by_angle) == 1).all()
    assert min(matches.mean() for matches in matches_by_angle) > 0.18


@pytest.mark.parametrize(("name", "dropped_count"), [("drop8", 8), ("drop8_25", 4)])
def test_drop_fills_the_requested_fraction_of_patches_with_gray(name, dropped_count):
    patches = extract_patches(perturb_images(name), 8)
    assert ((patches == 128).all((2, 3, 4)).sum(1) == dropped_count).all()
    assert ((patches == extract_patches(IMAGES.data, 8)).all((2, 3, 4)).sum(1) == 16 - dropped_count).all()


def test_pixel_shuffle_preserves_the_colors_of_each_patch():
    def sort_colors(images):
        return np.sort(extract_patches(images, 8).reshape(40, 16, 64, 3) @ [1, 256, 65536])

    assert np.array_equal(sort_colors(perturb_images("pixels8")), sort_colors(IMAGES.data))


def test_grayscale_matches_pillow():
    expected = [Image.fromarray(image).convert("L").convert("RGB") for image in IMAGES.data]
    assert np.array_equal(perturb_images("grey"), expected)


@pytest.mark.parametrize(("alias", "name"), [("gray", "grey"), ("drop8", "drop8_50"), ("bilateral", "bilateral12")])
def test_alias_equals_its_perturbation(alias, name):
    assert np.array_equal(perturb_images(alias), perturb_images(name))


@pytest.mark.parametrize("sigma", [0.5, 1.25, 2, 40])
def test_blur_matches_scipy(sigma):
    expected = gaussian_filter(IMAGES.data.astype(float), (0, sigma, sigma, 0), mode="nearest")
    assert np.abs(perturb_images(f"blur{sigma}") - expected).max() <= 0.501


def test_noise_has_the_requested_standard_deviation():
    images = IMAGES.data // 8 + np.uint8(112)  # Far from 0 and 255, so that nothing is clipped.
    noise = Perturbation.parse("noise10").apply(images, 0).astype(float) - images
    assert (noise.mean(), noise.std()) == pytest.approx((0, 10), abs=0.1)


def test_noise_is_clipped_and_does_not_wrap_around():
    assert Perturbation.parse("noise10").apply(np.full((1, 32, 32, 3), 255, np.uint8), 0).min() > 200


def test_contrast_scales_the_difference_from_the_mean_luma():
    means = (IMAGES.data @ [0.299, 0.587, 0.114]).mean((1, 2))[:, None, None, None]
    assert np.abs(perturb_images("contrast30") - (means + 0.3 * (IMAGES.data - means))).max() <= 0.52


def test_jpeg_matches_imagecodecs():
    expected = imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(IMAGES.data[0], 50, subsampling="420"))
    assert np.abs(perturb_images("jpeg50")[0].astype(int) - expected).mean() < 0.5


def test_bilateral_filter_matches_its_definition():
    padded = np.pad(IMAGES.data[0].astype(float), ((6, 6), (6, 6), (0, 0)), "reflect")
    squared_distances = np.square(np.mgrid[-6:7, -6:7]).sum(0)
    filtered = perturb_images("bilateral")[0]
    for row, column in [(0, 0), (3, 30), (16, 16), (31, 5)]:
        window = padded[row : row + 13, column : column + 13]
        color_distances = np.abs(window - window[6, 6]).sum(2)
        weights = np.exp(-squared_distances / (2 * 75**2) - color_distances**2 / (2 * 170**2)) * (
            squared_distances <= 36
        )
        assert filtered[row, column] == pytest.approx(np.tensordot(weights, window, 2) / weights.sum(), abs=0.501)


def test_channel_shuffle_samples_every_order():
    shuffled = perturb_images("channels")
    matches = np.array([(shuffled == IMAGES.data[..., order]).all((1, 2, 3)) for order in permutations(range(3))])
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


def test_unequal_grid_permutes_rectangles_by_the_draw_of_the_image():
    image = IMAGES.data[0]
    rectangles = [tile for strip in np.split(image, 2) for tile in np.split(strip, 4, axis=1)]
    order = np.random.default_rng([5, zlib.crc32(image.tobytes())]).permutation(8)
    expected = np.vstack([np.hstack([rectangles[index] for index in row]) for row in order.reshape(2, 4)])
    assert np.array_equal(perturb_images("g2x4", seed=5)[0], expected)


@pytest.mark.parametrize("name", ["g4+grey", "grey+g4"])
def test_composition_keeps_the_draw_of_its_random_step(name):
    assert np.array_equal(perturb_images(name), Perturbation.parse("grey").apply(perturb_images("g4"), 0))


def test_composition_applies_its_steps_in_order():
    assert np.array_equal(perturb_images("g4+blur2"), Perturbation.parse("blur2").apply(perturb_images("g4"), 0))
    assert not np.array_equal(perturb_images("g4+blur2"), perturb_images("blur2+g4"))


def create_numbered_grid(size):
    """Return 40 equal images of `size`, whose 4×4 patches have the values 0, 10, 20 and so on."""
    image = np.kron(10 * np.arange(16, dtype=np.uint8).reshape(4, 4), np.ones((size // 4,) * 2, np.uint8))
    return np.tile(image[None, :, :, None], (40, 1, 1, 3))


def test_random_steps_of_a_composition_are_independent():
    perturbed = Perturbation.parse("g4+drop8").apply(create_numbered_grid(32), 0, range(40))
    assert set(np.unique(perturbed)) == {*range(0, 160, 10), 128}  # With one shared draw, the same half is dropped.


@pytest.mark.parametrize("name", ["g4", "noise0.01+g4"])
def test_permutation_does_not_depend_on_the_image_size(name):
    small, large = (Perturbation.parse(name).apply(create_numbered_grid(size), 0, range(40)) for size in (8, 32))
    assert np.array_equal(small, large[:, ::4, ::4])


@pytest.mark.parametrize("name", EXAMPLE_PERTURBATIONS)
def test_perturbation_is_unaffected_by_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        perturbed = perturb_images(name)
    assert np.array_equal(perturbed, perturb_images(name))


@pytest.mark.parametrize("name", sorted(set(EXAMPLE_PERTURBATIONS) - {"jpeg50"}))
def test_perturbation_never_copies_images_off_their_device(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It rejects the meta device.
    images = torch.empty(3, 32, 32, 3, dtype=torch.uint8, device="meta")  # Reading a meta tensor raises.
    perturbed = Perturbation.parse(name).apply_to_tensor(images, 0, range(3))
    assert (perturbed.device, perturbed.shape, perturbed.dtype) == (images.device, images.shape, images.dtype)


@pytest.mark.parametrize("name", ["blur0", "blur0.0", "blur.5", "blur1e3", "g2.5", "g4+", "noise-1", "g4+reliance"])
def test_malformed_name_is_refused(name):
    with pytest.raises(ValueError, match="unknown test"):
        Perturbation.parse(name)


@pytest.mark.parametrize("name", ["jpeg101", "drop8_101", "blur101", "bilateral33", "g1x1", "g2x33", "grey+p32"])
def test_strength_beyond_its_limit_is_refused(name):
    with pytest.raises(ValueError, match=r"at most|does not fit"):
        Perturbation.parse(name).validate_size(32)


def test_reliance_expands_to_its_tests_without_duplicates():
    expected = ["grey", "g3", "g6", "rotate_g6", "bilateral", "blur2", "channels"]
    assert expand_tests(["clean", "grey", "reliance"]) == expected


@pytest.mark.parametrize(
    "function",
    [lambda image: 255 - image, lambda image, rng: 255 - image, lambda image, white=255: white - image.astype(float)],
)
def test_user_function_may_take_a_generator_or_not(function):
    assert np.array_equal(Perturbation.from_function("invert", function).apply(IMAGES.data, 0), 255 - IMAGES.data)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: image / 255, "scale of 0 to 255, but returned 0 to 1"),
        (lambda image: image + 10.0, "scale of 0 to 255, but returned 10 to 265"),
        (lambda image: image * np.nan, "returned nan"),
        (lambda image: image.transpose(2, 0, 1), r"shape \(32, 32, 3\), but returned \(3, 32, 32\)"),
        (lambda image: None, "shape"),
    ],
)
def test_invalid_result_of_a_user_function_is_refused(function, message):
    with pytest.raises(UserError, match=message):
        Perturbation.from_function("mine", function).apply(IMAGES.data, 0)


def test_grid_that_does_not_divide_the_image_preserves_the_border():
    perturbed = perturb_images("g3")
    assert np.array_equal(perturbed[:, [0, -1]], IMAGES.data[:, [0, -1]])
    assert np.array_equal(perturbed[:, :, [0, -1]], IMAGES.data[:, :, [0, -1]])
    assert_same_patches(perturbed[:, 1:-1, 1:-1], IMAGES.data[:, 1:-1, 1:-1], 10)
    assert not np.array_equal(perturbed, IMAGES.data)


def test_descriptions_distinguish_a_patch_size_from_a_grid():
    assert describe_perturbation("p4") == "4-pixel patches shuffled"
    assert describe_perturbation("g4") == "4×4 grid shuffled"


def test_shuffle_accepts_one_channels_last_array():
    assert np.array_equal(shuffletruffle.shuffle(IMAGES.data[0], "g4", seed=3), perturb_images("p8", seed=3)[0])


def test_shuffle_accepts_a_channels_first_tensor():
    tensor, _ = as_tensors(IMAGES)
    assert np.array_equal(shuffletruffle.shuffle(tensor, 8, seed=3).permute(0, 2, 3, 1), perturb_images("p8", seed=3))


@pytest.mark.parametrize("name", EXAMPLE_PERTURBATIONS)
def test_shuffle_of_floats_matches_shuffle_of_uint8(name):
    tensor, _ = as_tensors(IMAGES)
    expected = shuffletruffle.shuffle(tensor, name) / 255
    assert torch.allclose(shuffletruffle.shuffle(tensor / 255, name), expected, atol=0.003)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float16, np.float64])
def test_shuffle_moves_values_of_any_range_exactly(dtype):
    images = IMAGES.data.astype(dtype) * 4
    shuffled = shuffletruffle.shuffle(images, "g3")
    assert shuffled.dtype == dtype
    assert not np.array_equal(shuffled, images)
    assert np.array_equal(np.sort(shuffled.reshape(40, -1)), np.sort(images.reshape(40, -1)))
