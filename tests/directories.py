"""Writing directories of small images, and reading them back."""

import zlib

from PIL import Image

from shuffletruffle.data.folder import read_folder
from shuffletruffle.data.readers.registry import open_path
from shuffletruffle.params.data import DataOptions
from shuffletruffle.params.inputs import Framing
from tests.support import create_noise_images

FRAMING = Framing(size=16, resize=16)


def write_images(root, *names):
    """Write a distinct image to each of the relative paths `names` below `root`."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_noise_images(1, zlib.crc32(name.encode())).data[0]).save(root / name)
    return root


def read_dataset(root, seed=0):
    return read_folder(root, FRAMING, test_share=0.25, seed=seed)


def open_directory(root, **options):
    return open_path(root, DataOptions(**options))


def read_labels(root, **options):
    """Return the labels in `root` by split. Data without splits counts as training data."""
    splits = open_directory(root, **options).splits
    return {name.replace("all", "train"): split.labels for name, split in splits.items()}
