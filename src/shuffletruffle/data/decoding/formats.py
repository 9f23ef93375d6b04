"""Decoding the stored pixels of an image file: with Pillow, except where it would lose or reject the bit depth."""

import io
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "JPEG2000": ".jp2 .j2k",
    "QOI": ".qoi",
    "TGA": ".tga",
}
IMAGE_SUFFIXES = {suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes.split()}
SCALABLE_FORMATS = {"JPEG", "MPO", "HEIF"}  # These can be decoded at a reduced size.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Grayscale Netpbm, and JPEG 2000.
OTHER_HIGH_BIT_DEPTH_SIGNATURES = (b"P2", b"P5", b"Pf", b"\0\0\0\x0cjP", b"\xff\x4f")
PNG_BIT_DEPTH_OFFSET = 24

MAX_PIXELS = 256_000_000
TOO_LARGE_MESSAGE = f"it has more than {MAX_PIXELS // 10**6} megapixels, which is the limit"
LARGE_IMAGE_PIXELS = 16_000_000
LARGE_IMAGE_SEMAPHORE = threading.Semaphore(2)

EncodedImage = Path | bytes
ImageSource = EncodedImage | Image.Image | np.ndarray  # An array is height x width x channels.

register_heif_opener()


class PixelLimitOverride:
    """Raises Pillow's global pixel limit, which is below a phone camera's size, while any thread decodes."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread_count = 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.thread_count:
                self.previous_limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
            self.thread_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.thread_count -= 1
            if not self.thread_count:
                Image.MAX_IMAGE_PIXELS = self.previous_limit


PIXEL_LIMIT_OVERRIDE = PixelLimitOverride()


@dataclass(frozen=True)
class DecodedImage:
    pixels: Image.Image | np.ndarray  # An array, height x width x channels, may hold more than 8 bits.
    orientation: object = None  # The EXIF tag, which may have any type in a malformed file.
    icc_profile: bytes | None = None
    full_size: tuple[int, int] | None = None  # The stored width and height. Set only for `SCALABLE_FORMATS`.


@contextmanager
def decode_image(source: ImageSource, min_side_length: int | None = None) -> Iterator[DecodedImage]:
    """Yield the first frame of `source`. `SCALABLE_FORMATS` are reduced to no less than `min_side_length` pixels."""
    if isinstance(source, np.ndarray):
        yield DecodedImage(source)
        return
    if isinstance(source, Image.Image):
        yield wrap_pillow_image(source)
        return
    header = read_header(source)
    if header.startswith(TIFF_SIGNATURES):
        with open_binary(source) as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            is_gray_or_rgb = page.photometric <= tifffile.PHOTOMETRIC.RGB
            if page.bitspersample > 8 and is_gray_or_rgb:
                with reserve_memory(page.imagewidth * page.imagelength):
                    yield DecodedImage(read_tiff_pixels(page), page.tags.valueof("Orientation"), page.iccprofile)
                return
    with decode_with_pillow(source, header, min_side_length) as decoded:
        yield decoded


@contextmanager
def decode_with_pillow(source: EncodedImage, header: bytes, min_side_length: int | None) -> Iterator[DecodedImage]:
    with PIXEL_LIMIT_OVERRIDE, open_binary(source) as file, Image.open(file, formats=list(SUFFIXES_BY_FORMAT)) as image:
        full_size = image.size
        pixel_count = image.width * image.height
        if min_side_length:
            image.draft(None, (min_side_length, min_side_length))
        # A progressive JPEG needs memory for its full size, even when it is decoded at a reduced one.
        buffered_pixel_count = pixel_count if image.info.get("progressive") else image.width * image.height
        with reserve_memory(pixel_count, buffered_pixel_count):
            image.load()
            decoded = wrap_pillow_image(image)
            if is_16_bit_png(header) and decoded.pixels is image:  # Pillow truncated its color channels to 8 bits.
                import imagecodecs

                file.seek(0)
                decoded = replace(decoded, pixels=imagecodecs.png_decode(file.read()))
            yield replace(decoded, full_size=full_size) if image.format in SCALABLE_FORMATS else decoded


def wrap_pillow_image(image: Image.Image) -> DecodedImage:
    pixels = np.atleast_3d(np.asarray(image)) if image.mode.startswith(("I", "F")) else image
    return DecodedImage(pixels, read_orientation(image), image.info.get("icc_profile"))


def can_have_high_bit_depth(source: ImageSource) -> bool:
    """Return whether `source` may exceed 8 bits. Only the header of a file is read, to avoid decoding it."""
    if isinstance(source, np.ndarray):
        return bool(source.dtype != np.uint8)
    if isinstance(source, Image.Image):
        return source.mode.startswith(("I", "F"))
    try:
        header = read_header(source)
    except OSError:
        return False
    return header.startswith((*TIFF_SIGNATURES, *OTHER_HIGH_BIT_DEPTH_SIGNATURES)) or is_16_bit_png(header)


def open_binary(source: EncodedImage) -> BinaryIO:
    """Open `source`, a path or the content of a file, for binary reading."""
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def read_header(source: EncodedImage) -> bytes:
    with open_binary(source) as file:
        return file.read(PNG_BIT_DEPTH_OFFSET + 1)


def is_16_bit_png(header: bytes) -> bool:
    return header.startswith(b"\x89PNG") and header[PNG_BIT_DEPTH_OFFSET:] == bytes([16])


def reserve_memory(pixel_count: int, buffered_pixel_count: int | None = None) -> AbstractContextManager[object]:
    """Limit concurrent decoding of large images, so that peak memory does not grow with the number of cores."""
    if pixel_count > MAX_PIXELS:
        raise ValueError(TOO_LARGE_MESSAGE)
    return LARGE_IMAGE_SEMAPHORE if (buffered_pixel_count or pixel_count) > LARGE_IMAGE_PIXELS else nullcontext()


def read_tiff_pixels(page: tifffile.TiffPage) -> np.ndarray:
    """Return `page` as height x width x channels, with 0 as black and alpha not premultiplied."""
    color_count = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB else 1
    has_alpha = any(page.extrasamples)  # Unspecified extra samples are 0.
    if page.imagedepth > 1 or page.samplesperpixel not in (color_count, color_count + has_alpha, 3):
        raise ValueError(f"it is a volume or has {page.samplesperpixel} bands. Save it as grayscale or RGB")
    values = page.asarray(maxworkers=1)
    values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
    if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        values = unpremultiply_alpha(values)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
        return 2**page.bitspersample - 1 - values
    return values


def unpremultiply_alpha(values: np.ndarray) -> np.ndarray:
    """Divide the color channels of `values` (height x width x channels) by the last channel, alpha."""
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    color, alpha = values[..., :-1].astype(np.float32), values[..., -1:]
    np.divide(color * opaque, alpha, out=color, where=alpha > 0)
    if values.dtype.kind != "f":
        color = color.round().clip(max=opaque)
    return np.dstack([color, alpha]).astype(values.dtype)


def read_orientation(image: Image.Image) -> object:
    with suppress(Exception):  # Viewers ignore corrupt metadata too.
        return image.getexif().get(ExifTags.Base.Orientation)
    return None
