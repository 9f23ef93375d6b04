"""Resizing and center-cropping an image exactly as torchvision or transformers does."""

__lazy_modules__ = ["torchvision.transforms.v2"]

import numpy as np
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode, functional

from shuffletruffle.params.inputs import Framing

MAX_ASPECT_RATIO = 16  # Above this ratio, only the cropped region is resized.


def resize_and_crop(image: Image.Image, framing: Framing) -> Image.Image:
    """Resize `image` to `framing.resize`, and return its central square of `framing.size` pixels."""
    size = framing.size
    resample = Image.Resampling[framing.interpolation.upper()]
    if framing.squash:
        width = height = framing.resize
    else:
        width, height = (framing.resize * side // min(image.size) for side in image.size)
    left, top = get_crop_offset(width, framing), get_crop_offset(height, framing)
    if max(width, height) > MAX_ASPECT_RATIO * framing.resize and size <= framing.resize:
        source_left, source_right = (x * image.width / width for x in (left, left + size))
        source_top, source_bottom = (y * image.height / height for y in (top, top + size))
        box = source_left, source_top, source_right, source_bottom
        return image.resize((size, size), resample, box)  # It differs from a full resize only by rounding.
    if framing.library == "transformers":
        resized = resize_as_tensor(image, width, height, framing)
    else:
        resized = image.resize((width, height), resample)
    return resized.crop((left, top, left + size, top + size))


def get_crop_offset(length: int, framing: Framing) -> int:
    """Return where the crop starts in a side of `length` pixels. A negative offset pads with black."""
    margin = (length - framing.size) / 2
    return int(margin) if margin < 0 or framing.library == "transformers" else round(margin)


def resize_as_tensor(image: Image.Image, width: int, height: int, framing: Framing) -> Image.Image:
    """Resize as transformers' image processors do. Pixel values differ from Pillow's by 1 or 2."""
    mode = InterpolationMode("nearest-exact" if framing.interpolation == "nearest" else framing.interpolation)
    resized = functional.resize(functional.pil_to_tensor(image).contiguous(), [height, width], mode, antialias=True)
    return Image.fromarray(np.asarray(resized.permute(1, 2, 0)))
