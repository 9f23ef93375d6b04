"""Converting stored pixels to what a viewer shows: upright, in sRGB, and composited on white."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from shuffletruffle.data.decoding.bit_depth import Extent, compute_extent, infer_levels, scale_to_uint8
from shuffletruffle.params.inputs import Levels

# By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, and fails on malformed ones.
ORIENTATION_TRANSPOSES: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def apply_orientation(image: Image.Image, orientation: object) -> Image.Image:
    """Return `image` upright, by its EXIF `orientation`. An unknown value is ignored."""
    return image.transpose(ORIENTATION_TRANSPOSES[orientation]) if orientation in ORIENTATION_TRANSPOSES else image


def split_color_and_alpha(values: np.ndarray) -> list[np.ndarray]:
    """Split the last axis of `values`. With one or three channels, the alpha array is empty."""
    return np.split(values, [1 if values.shape[-1] < 3 else 3], axis=-1)


def measure_color_extent(values: np.ndarray) -> Extent:
    """Return the range of the color channels of `values` (height x width x channels)."""
    return compute_extent(split_color_and_alpha(values)[0])


def create_8_bit_image(values: np.ndarray, levels: Levels | None) -> Image.Image:
    """Convert `values` (height x width x channels) to an 8-bit image, by `levels` or else by their own range."""
    if values.dtype != np.uint8:
        color, alpha = split_color_and_alpha(values)
        max_alpha = float(alpha.max(initial=0))
        alpha_levels = infer_levels([(max_alpha, max_alpha)])  # Alpha is scaled independently of color.
        color_levels = levels or infer_levels([compute_extent(color)])
        values = np.dstack([scale_to_uint8(color, color_levels), scale_to_uint8(alpha, alpha_levels)])
    return Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)


def convert_to_rgb(image: Image.Image, icc_profile: bytes | None = None) -> Image.Image:
    """Convert `image` to RGB, from `icc_profile` to sRGB if there is one, and composite any alpha on white."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != mode:
        image = image.convert("RGBA" if alpha else mode).convert(mode)
    if icc_profile and (transform := create_srgb_transform(icc_profile, mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


@lru_cache(maxsize=16)
def create_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is sRGB, or is corrupt or incompatible with `mode`, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
