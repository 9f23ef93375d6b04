"""Loading images of any format and size as RGB squares of one size, in parallel."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import cpu_count
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from shuffletruffle.data.decoding.bit_depth import Extent, infer_levels
from shuffletruffle.data.decoding.formats import (
    IMAGE_SUFFIXES,
    TOO_LARGE_MESSAGE,
    DecodedImage,
    ImageSource,
    can_have_high_bit_depth,
    decode_image,
    open_binary,
)
from shuffletruffle.data.decoding.rendering import (
    apply_orientation,
    convert_to_rgb,
    create_8_bit_image,
    measure_color_extent,
)
from shuffletruffle.data.directory_walk import walk_directory
from shuffletruffle.data.resizing import resize_and_crop
from shuffletruffle.errors import UserError
from shuffletruffle.params.inputs import Framing, Levels
from shuffletruffle.progress import track_progress

MAX_EXACT_SCALE = 4  # For speed, an image above this multiple of `resize` is first reduced by an integer factor.
MAX_HASHED_PIXELS = 2**21  # A larger JPEG or HEIC is identified by its file's bytes, to avoid decoding it in full.
PREFETCH_PER_CORE = 4
MIN_PROGRESS_COUNT = 100  # Fewer images get no progress bar.

Label = str | int | None  # A class name, a class index, or no label.


class Sample(NamedTuple):
    name: str
    image: ImageSource
    label: Label = None


class UnreadableImageError(UserError):
    """One image cannot be decoded. The message names it and the cause."""


def is_image_name(name: str) -> bool:
    """Return whether the file `name` has the suffix of a supported image format."""
    return f".{name.rpartition('.')[2].lower()}" in IMAGE_SUFFIXES and "." in name


def list_image_files(paths: list[Path]) -> list[Path]:
    """Return the files among `paths`, and the images below the directories among them."""
    files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
            continue
        images = [file for file, is_directory in walk_directory(path) if not is_directory and is_image_name(file.name)]
        if not images:
            raise UserError(f"{path} holds no images")
        files += images
    return files


def create_samples(files: list[Path]) -> list[Sample]:
    """Return an unlabelled sample for each of `files`, named by its path."""
    return [Sample(str(file), file) for file in files]


def load_images(samples: Iterable[Sample], count: int, framing: Framing) -> NDArray[np.uint8]:
    """Load the `count` `samples` in parallel, as an array of `count` x `framing.size` x `framing.size` x 3."""
    loaded_images = map_samples(lambda sample: load_image(sample, framing), samples, "Reading images", count)
    images = np.empty((count, framing.size, framing.size, 3), np.uint8)
    for index, image in zip(range(count), loaded_images, strict=True):
        images[index] = image
    return images


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, with bounded prefetching. Decoders release the GIL."""
    core_count = cpu_count()  # It respects the affinity mask and a container's quota.
    with ThreadPoolExecutor(core_count) as pool:
        yield from pool.map(function, items, buffersize=PREFETCH_PER_CORE * core_count)


def map_samples[Result](
    function: Callable[[Sample], Result], samples: Iterable[Sample], label: str | None = None, count: int = 0
) -> Iterator[Result]:
    """Yield `function` of each of `samples` in order, using all cores. `label` and `count` are for a progress bar.

    After an unreadable image nothing more is yielded, and a `UserError` at the end lists all the unreadable ones.
    """

    def call_or_return_error(sample: Sample) -> Result | UnreadableImageError:
        try:
            return function(sample)
        except UnreadableImageError as error:
            return UnreadableImageError(str(error))  # A copy, since the traceback references the pixels.

    error_lines = []
    results = map_in_threads(call_or_return_error, samples)
    if label and count >= MIN_PROGRESS_COUNT:
        results = track_progress(label, results, count)
    for result in results:
        if isinstance(result, UnreadableImageError):
            error_lines.append(f"\n  {result}")
        elif not error_lines:
            yield result
    if error_lines:
        raise UserError(f"cannot read {len(error_lines):,} of the images. Replace or remove:{''.join(error_lines)}")


def load_image(sample: Sample, framing: Framing) -> NDArray[np.uint8]:
    """Return the pixels of `sample` (height x width x 3), resized and cropped by `framing`."""
    return np.asarray(resize_and_crop(open_image(sample, framing), framing))


def open_image(sample: Sample, framing: Framing) -> Image.Image:
    """Return `sample` as the RGB image that a viewer shows, at a resolution that suffices for `framing`."""
    with decode_sample(sample, framing) as decoded:
        return render_image(decoded, framing)


def load_image_and_key(sample: Sample, framing: Framing) -> tuple[NDArray[np.uint8], int]:
    """Return the pixels of `sample` and the seed of its perturbations: a content hash, independent of `framing`."""
    with decode_sample(sample, framing) as decoded:
        pixels = np.asarray(resize_and_crop(render_image(decoded, framing), framing))
        if not (decoded.full_size and isinstance(decoded.pixels, Image.Image)):
            return pixels, hash_pixels(decoded)
        if decoded.full_size[0] * decoded.full_size[1] > MAX_HASHED_PIXELS:
            assert isinstance(sample.image, Path | bytes)
            with open_binary(sample.image) as file:
                return pixels, zlib.crc32(file.read())
        if decoded.pixels.size == decoded.full_size:
            return pixels, hash_pixels(decoded)
    with decode_image(sample.image) as decoded:  # The first decoding was at a reduced size.
        return pixels, hash_pixels(decoded)


def hash_pixels(decoded: DecodedImage) -> int:
    return zlib.crc32(convert_to_rgb(convert_to_8_bits(decoded, None)).tobytes())


@contextmanager
def decode_sample(sample: Sample, framing: Framing) -> Iterator[DecodedImage]:
    try:
        with decode_image(sample.image, min_side_length=MAX_EXACT_SCALE * framing.resize // 2 + 1) as decoded:
            yield decoded
    except Exception as error:  # Each decoder has its own exceptions for a corrupt file.
        location = sample.image if isinstance(sample.image, Path) else sample.name
        raise UnreadableImageError(f"{location}: {describe_error(error)}") from error


def render_image(decoded: DecodedImage, framing: Framing) -> Image.Image:
    icc_profile = decoded.icc_profile if framing.colour_profile else None
    image = convert_to_rgb(convert_to_8_bits(decoded, framing.levels), icc_profile)
    reduction_factor = max(min(image.size) // (MAX_EXACT_SCALE * framing.resize), 1)
    return apply_orientation(image.reduce(reduction_factor), decoded.orientation)


def convert_to_8_bits(decoded: DecodedImage, levels: Levels | None) -> Image.Image:
    return create_8_bit_image(decoded.pixels, levels) if isinstance(decoded.pixels, np.ndarray) else decoded.pixels


def describe_error(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, corrupt or not in a known image format"
    if isinstance(error, Image.DecompressionBombError):
        return TOO_LARGE_MESSAGE
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


def measure_levels(samples: Iterable[Sample]) -> Levels | None:
    """Return common black and white levels for the high-bit-depth images among `samples`, or None without any."""
    candidates = (sample.image for sample in samples if can_have_high_bit_depth(sample.image))
    extents = [extent for extent in map_in_threads(measure_source_extent, candidates) if extent]
    return infer_levels(extents) if extents else None


def measure_source_extent(source: ImageSource) -> Extent | None:
    with suppress(Exception), decode_image(source, min_side_length=1) as decoded:  # Errors are reported on loading.
        if isinstance(decoded.pixels, np.ndarray):
            return measure_color_extent(decoded.pixels)
    return None
