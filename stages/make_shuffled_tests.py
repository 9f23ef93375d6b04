"""Shuffle the patches of every test image, at both patch sizes."""

from pathlib import Path

from shuffletruffle.analysis.shuffled_test_sets import save_shuffled_tests
from shuffletruffle.data.images import Images
from shuffletruffle.pipeline.stage import run, write_output


def main(split_directory: Path, output_directory: Path, *, patch_sizes: list[int], seed: int) -> None:
    with write_output(output_directory) as staging:
        save_shuffled_tests(Images.load(split_directory / "test.npz"), patch_sizes, seed, staging)


if __name__ == "__main__":
    run(main)
