"""Parsing and validating the images in a request to a served model."""

import base64
from contextlib import suppress

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from shuffletruffle.data.decoding.formats import PIXEL_LIMIT_OVERRIDE, SUFFIXES_BY_FORMAT, TIFF_SIGNATURES, open_binary
from shuffletruffle.data.loading import Sample, load_image
from shuffletruffle.params.base import require
from shuffletruffle.params.inputs import Framing

MAX_IMAGE_COUNT = 256
MAX_MEGABYTES = 32
MAX_MEGAPIXELS = 64  # Lower than the limit for local files, because a small file can decompress to gigabytes.


def has_encoded_images(values: np.ndarray) -> bool:
    """Return whether the request's `values` start with an encoded image, and not with a pixel value."""
    return values.size > 0 and isinstance(values.flat[0], str | bytes)


def load_encoded_images(values: np.ndarray, framing: Framing) -> NDArray[np.uint8]:
    """Return the pixels of `values`, image files as bytes or base64 strings, resized and cropped by `framing`."""
    require(values.ndim == 1, f"expected a flat list of encoded images, got shape {list(values.shape)}")
    require(len(values) <= MAX_IMAGE_COUNT, f"the request has {len(values)} images, and the limit is {MAX_IMAGE_COUNT}")
    samples = [parse_sample(f"image {index}", value) for index, value in enumerate(values.tolist())]
    return np.stack([load_image(sample, framing) for sample in samples])


def parse_sample(name: str, value: object) -> Sample:
    """Return the encoded image `value` as a sample called `name`, if it is within the limits. No pixel is decoded."""
    content = decode_base64(name, value) if isinstance(value, str) else value
    if not isinstance(content, bytes):
        raise ValueError(f"{name}: expected a base64 string or bytes, got {type(value).__name__}")
    require(len(content) <= MAX_MEGABYTES * 10**6, f"{name}: it is larger than {MAX_MEGABYTES} MB, which is the limit")
    require(
        not is_over_pixel_limit(content), f"{name}: it has more than {MAX_MEGAPIXELS} megapixels, which is the limit"
    )
    return Sample(name, content)


def decode_base64(name: str, text: str) -> bytes:
    try:
        return base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError as error:
        raise ValueError(f"{name}: it is not valid base64. Send the file's content, not a path or a URL") from error


def is_over_pixel_limit(content: bytes) -> bool:
    """Return whether the header of the image file `content` declares more than `MAX_MEGAPIXELS`."""
    with suppress(Exception):  # `load_image` reports a corrupt header.
        try:
            return count_pixels(content) > MAX_MEGAPIXELS * 10**6
        except Image.DecompressionBombError:
            return True
    return False


def count_pixels(content: bytes) -> int:
    with open_binary(content) as file:
        if content.startswith(TIFF_SIGNATURES):  # Pillow rejects some high-bit-depth TIFF files.
            with tifffile.TiffFile(file) as tiff:
                return tiff.pages.first.imagewidth * tiff.pages.first.imagelength
        with PIXEL_LIMIT_OVERRIDE, Image.open(file, formats=list(SUFFIXES_BY_FORMAT)) as image:
            return image.width * image.height


def parse_pixel_arrays(values: np.ndarray) -> np.ndarray:
    """Return `values` as floats in 0–1 or as uint8. The server passes Python numbers, so ints and floats differ."""
    images = np.array(values.tolist()) if values.dtype == object else values
    require(images.dtype.kind in "uif", f"expected images with a numeric dtype, got {images.dtype}")
    if images.dtype.kind == "f" and images.min(initial=0) >= 0 and images.max(initial=0) <= 1:
        return images
    require(
        ((images >= 0) & (images <= 255) & (images % 1 == 0)).all(),
        "expected whole numbers from 0 to 255, or floats from 0 to 1. Do not normalize the images",
    )
    return images.astype(np.uint8)
