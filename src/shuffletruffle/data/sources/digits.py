"""scikit-learn's bundled digits (Alpaydin and Kaynak), enlarged to RGB images. Nothing is downloaded."""

from pathlib import Path

import numpy as np
from PIL import Image

from shuffletruffle.data.dataset import Dataset, check_dataset_size
from shuffletruffle.data.images import Images
from shuffletruffle.data.source import Source
from shuffletruffle.params.data import Folder
from shuffletruffle.params.inputs import Framing

WHITE_LEVEL = 16


class Digits(Source):
    pool_size = 1_437
    is_public = True

    def load(self, folder_settings: Folder, project: Path) -> Dataset:
        return read_digits(self.image_size)


def read_digits(size: int) -> Dataset:
    """Return the digits as images of `size` pixels. Every fifth one is a test image."""
    # Reading params.yaml imports this module, which must not need scikit-learn on Python 3.12 either.
    from sklearn.datasets import load_digits

    digits = load_digits()
    check_dataset_size(len(digits.target), size)
    originals = map(Image.fromarray, (digits.images * 255 / WHITE_LEVEL).round().astype(np.uint8))
    pixels = np.array([image.resize((size, size), Image.Resampling.BICUBIC).convert("RGB") for image in originals])
    images = Images(pixels, digits.target.astype(np.int64))
    indices = np.arange(len(images))
    classes = [str(digit) for digit in range(10)]
    return Dataset(images[indices[indices % 5 > 0]], images[indices[::5]], classes, Framing(size=size, resize=size))
