"""The study's two shuffled test sets. They are stored as files, so that every model and user gets the same images."""

from pathlib import Path

from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.data.images import Images
from shuffletruffle.data.patches import as_tensors, shuffle_patches


def shuffle_test_set(images: Images, patch_size: int, seed: int) -> Images:
    """Return `images` with their patches of `patch_size` pixels shuffled, by permutations sampled from `seed`."""
    pixels, _ = as_tensors(images)
    return Images(shuffle_patches(pixels, patch_size, seed).permute(0, 2, 3, 1).numpy(), images.labels)


def save_shuffled_tests(test_set: Images, patch_sizes: list[int], seed: int, output_directory: Path) -> None:
    """Write a shuffled copy of `test_set` for each of `patch_sizes` to `output_directory`."""
    for size in patch_sizes:
        shuffle_test_set(test_set, size, seed).save(output_directory / f"test_patch_{size}.npz")


def load_test_sets(split_directory: Path, shuffled_directory: Path, patch_sizes: list[int]) -> dict[str, Images]:
    """Return the original test set and its shuffle at each of `patch_sizes`, keyed like `clean`, `p16`, `p8`."""
    shuffled_sets = {f"p{size}": Images.load(shuffled_directory / f"test_patch_{size}.npz") for size in patch_sizes}
    return {CLEAN: Images.load(split_directory / "test.npz"), **shuffled_sets}
