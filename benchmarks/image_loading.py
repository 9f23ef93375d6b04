"""Loading a directory of JPEG files, against a single-threaded Pillow loop.

A few distinct files are generated and hard-linked under many names, so both sides read from the page cache.
"""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from benchmarks.timing import Row, measure_in_subprocess
from shuffletruffle.data.folder import read_folder
from shuffletruffle.params.inputs import Framing

FRAMING = Framing(size=64, resize=64)
CLASS_COUNT = 10


class Workload(NamedTuple):
    width: int
    height: int
    file_count: int
    distinct_count: int
    baseline_count: int  # The files that the baseline reads. Its time is extrapolated to `file_count`.


WORKLOADS = [Workload(640, 480, 30_000, 200, 3000), Workload(4000, 3000, 500, 10, 50)]


def measure_image_loading() -> Iterator[Row]:
    """Yield a row for each of `WORKLOADS`."""
    for workload in WORKLOADS:
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            write_images(directory, workload)
            ours = measure_in_subprocess(load_with_library, directory, workload.file_count)
            baseline = measure_in_subprocess(load_with_pillow, directory, workload.baseline_count)
        baseline_seconds = baseline.seconds * workload.file_count / workload.baseline_count
        yield {
            "images": workload.file_count,
            "pixels": f"{workload.width}×{workload.height}",
            "seconds": round(ours.seconds, 1),
            "baseline seconds": round(baseline_seconds, 1),
            "baseline images": workload.baseline_count,
            "speedup": round(baseline_seconds / ours.seconds, 1),
            "GB": ours.peak_gigabytes,
            "baseline GB": baseline.peak_gigabytes,
        }


def write_images(directory: Path, workload: Workload) -> None:
    paths = [directory / f"class_{index % CLASS_COUNT}/{index}.jpg" for index in range(workload.file_count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        if index < workload.distinct_count:
            generate_image(workload.width, workload.height, seed=index).save(path, quality=90)
        else:
            os.link(paths[index % workload.distinct_count], path)


def generate_image(width: int, height: int, seed: int) -> Image.Image:
    """Return smooth color gradients plus noise, which compress about as well as a camera's images."""
    rng = np.random.default_rng(seed)
    gradients = Image.fromarray(rng.integers(240, size=(24, 32, 3), dtype=np.uint8)).resize((width, height))
    noise = rng.integers(16, size=(height, width, 1), dtype=np.uint8)
    return Image.fromarray(np.asarray(gradients).clip(max=240) + noise)


def load_with_library(directory: Path, expected_count: int) -> None:
    with redirect_stdout(io.StringIO()):
        dataset = read_folder(directory, FRAMING, test_share=0.2, seed=0)
    assert len(dataset.train) + len(dataset.test) == expected_count


def load_with_pillow(directory: Path, image_count: int) -> None:
    pixels = np.empty((image_count, FRAMING.size, FRAMING.size, 3), np.uint8)
    for index, path in enumerate(sorted(directory.glob("*/*.jpg"))[:image_count]):
        with Image.open(path) as image:
            pixels[index] = np.asarray(ImageOps.fit(image.convert("RGB"), (FRAMING.size, FRAMING.size)))
