import struct
import threading
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps
from torchvision import transforms

from shuffletruffle.data import loading
from shuffletruffle.data.loading import create_samples, list_image_files, load_images, open_image
from shuffletruffle.data.resizing import resize_and_crop
from shuffletruffle.errors import UserError
from shuffletruffle.params.inputs import Framing, Levels
from tests.directories import read_dataset
from tests.support import create_noise_images

FRAMING = Framing(size=32, resize=32)
GRAY_PIXELS = np.kron([[40, 100], [160, 255]], np.ones((16, 16))).astype(np.uint8)
COLOR_PIXELS = np.dstack([GRAY_PIXELS, GRAY_PIXELS.T, GRAY_PIXELS[::-1]])
UPRIGHT_IMAGE = Image.fromarray(GRAY_PIXELS).convert("RGB")


def load_files(paths, framing):
    return load_images(create_samples(paths), len(paths), framing)


def open_file(path, framing):
    return open_image(*create_samples([path]), framing)


def compute_max_error(path, expected, framing=FRAMING):
    return np.abs(load_files([path], framing)[0].astype(int) - np.atleast_3d(expected)).max()


def create_exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags[ExifTags.Base.XResolution] = 72.0
    return tags


def create_transparent_pixels():
    """Return `GRAY_PIXELS` as RGBA, with the white quadrant replaced by transparent black."""
    is_opaque = (GRAY_PIXELS < 255).astype(np.uint8)
    return np.dstack([GRAY_PIXELS * is_opaque] * 3 + [255 * is_opaque])


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("upper.JPG", UPRIGHT_IMAGE, {"quality": 98}),
        ("photo.webp", UPRIGHT_IMAGE, {"lossless": True}),
        ("phone.heic", UPRIGHT_IMAGE, {"quality": 95}),
        ("phone.heif", UPRIGHT_IMAGE.rotate(90), {"quality": 95, "exif": create_exif(6).tobytes()}),
        ("heic.jpg", UPRIGHT_IMAGE, {"quality": 95, "format": "HEIF"}),
        ("web.avif", UPRIGHT_IMAGE.rotate(90), {"quality": 100, "exif": create_exif(6)}),
        ("scan.tif", UPRIGHT_IMAGE.rotate(90), {"exif": create_exif(6)}),
        ("scan.jp2", UPRIGHT_IMAGE, {}),
        ("gray.png", UPRIGHT_IMAGE.convert("L"), {}),
        ("16_bit.png", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257), {}),
        ("16_bit.pgm", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257), {}),
        ("palette.gif", UPRIGHT_IMAGE.quantize(), {}),
        ("print.jpeg", UPRIGHT_IMAGE.convert("CMYK"), {"quality": 98}),
        ("alpha.png", Image.fromarray(create_transparent_pixels()), {}),
        ("keyed.png", Image.fromarray(create_transparent_pixels()[..., 0]), {"transparency": 0}),
        ("bad_profile.png", UPRIGHT_IMAGE, {"icc_profile": b"nonsense"}),
        ("bad_exif.png", UPRIGHT_IMAGE, {"exif": b"nonsense"}),
        # The XResolution tag has the type ASCII instead of RATIONAL.
        (
            "bad_tag.jpg",
            UPRIGHT_IMAGE.rotate(90),
            {"exif": create_exif(6).tobytes().replace(b"\1\x1a\0\5", b"\1\x1a\0\2")},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_common_formats_decode_to_the_same_upright_image(tmp_path, name, image, options):
    image.save(tmp_path / name, **options)
    assert compute_max_error(*list_image_files([tmp_path]), GRAY_PIXELS) <= 3


@pytest.mark.parametrize("orientation", range(9))
def test_exif_orientation_matches_pillows_exif_transpose(tmp_path, orientation):
    UPRIGHT_IMAGE.save(tmp_path / "a.png", exif=create_exif(orientation))
    tifffile.imwrite(
        tmp_path / "a.tif", GRAY_PIXELS / 255, extratags=[(ExifTags.Base.Orientation, "H", 1, orientation)]
    )
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    assert compute_max_error(tmp_path / "a.png", expected) == compute_max_error(tmp_path / "a.tif", expected) == 0


@pytest.fixture
def bgr_profile_path(tmp_path):
    """`COLOR_PIXELS`, with an ICC profile that swaps red and blue."""
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = srgb_profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped_profile = swapped_profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.fromarray(COLOR_PIXELS).save(tmp_path / "a.png", icc_profile=swapped_profile)
    return tmp_path / "a.png"


def test_embedded_icc_profile_is_applied(bgr_profile_path):
    assert compute_max_error(bgr_profile_path, COLOR_PIXELS[..., ::-1]) <= 1


def test_embedded_icc_profile_can_be_ignored(bgr_profile_path):
    assert np.array_equal(open_file(bgr_profile_path, Framing(size=32, resize=32, colour_profile=False)), COLOR_PIXELS)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (GRAY_PIXELS.astype("f4") / 255, {}, GRAY_PIXELS),
        (GRAY_PIXELS.astype("f8"), {"compression": "zlib"}, GRAY_PIXELS),
        (GRAY_PIXELS.astype("i4"), {}, GRAY_PIXELS),
        (GRAY_PIXELS.astype("u2") * 4, {"byteorder": ">"}, GRAY_PIXELS),
        (GRAY_PIXELS.astype("u2") * 16, {"bitspersample": 12}, GRAY_PIXELS),
        (~(GRAY_PIXELS.astype("u2") * 257), {"photometric": "miniswhite"}, GRAY_PIXELS),
        (COLOR_PIXELS.astype("u2") * 16, {"compression": "lzw"}, COLOR_PIXELS),
        (
            np.moveaxis(COLOR_PIXELS, -1, 0).astype("f2") / 255,
            {"photometric": "rgb", "planarconfig": "separate"},
            COLOR_PIXELS,
        ),
        (create_transparent_pixels().astype("u2") * 257, {}, GRAY_PIXELS),
        (GRAY_PIXELS.astype("i2") * 10 - 1000, {}, (GRAY_PIXELS - 40) / 215 * 255),
        (np.where(GRAY_PIXELS == 40, np.nan, GRAY_PIXELS / 255), {}, np.where(GRAY_PIXELS == 40, 0, GRAY_PIXELS)),
    ],
)
def test_high_bit_depth_tiff_is_scaled_to_8_bits(tmp_path, values, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert compute_max_error(tmp_path / "a.tif", expected) <= 1


def test_12_bit_values_in_a_color_png_keep_their_brightness(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(COLOR_PIXELS.astype("u2") * 16))
    assert compute_max_error(tmp_path / "a.png", COLOR_PIXELS) <= 1


def test_levels_are_shared_by_a_data_set_and_ignore_a_hot_pixel(tmp_path):
    for name, value in {"bright": 3200, "dark": 160}.items():
        (tmp_path / name).mkdir()
        values = np.full((64, 96), value, "u2")
        values[0, 0] = 65535
        for number in range(2):
            tifffile.imwrite(tmp_path / f"{name}/{number}.tif", values)
    dataset = read_dataset(tmp_path)
    assert dataset.train.data.mean((1, 2, 3)).tolist() == [199, 10]
    saved_framing = Framing.parse(dataset.framing.model_dump())
    assert saved_framing.levels == Levels(black=0, white=4095)
    assert compute_max_error(tmp_path / "dark/0.tif", 10, saved_framing) == 0


@pytest.mark.parametrize("shape", [(101, 67), (60, 143), (108, 199), (37, 37), (20, 31)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [37, 29, 27])  # A side below the crop's is padded.
def test_framing_matches_torchvision_resize_and_center_crop(tmp_path, shape, interpolation, side):
    Image.fromarray(create_noise_images(1, size=200).data[0]).crop((0, 0, *shape)).save(tmp_path / "a.jpg")
    resize = transforms.Resize(side, transforms.InterpolationMode(interpolation))
    expected = transforms.CenterCrop(32)(resize(Image.open(tmp_path / "a.jpg")))
    assert (
        compute_max_error(tmp_path / "a.jpg", expected, Framing(size=32, resize=side, interpolation=interpolation)) == 0
    )


def test_extreme_aspect_ratio_gives_the_center_crop():
    strip = Image.new("RGB", (3200, 32))
    strip.paste(UPRIGHT_IMAGE, (1584, 0))
    assert np.array_equal(resize_and_crop(strip, FRAMING), UPRIGHT_IMAGE)


def test_200_megapixel_jpeg_is_decoded_at_a_reduced_size(tmp_path):
    Image.new("L", (16320, 12240), 128).save(tmp_path / "a.jpg")
    image = open_file(tmp_path / "a.jpg", FRAMING)
    assert image.height < 256
    assert image.getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 60_000])
def test_image_above_the_pixel_limit_is_rejected_from_its_header(tmp_path, side):
    UPRIGHT_IMAGE.save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(UserError, match="more than 256 megapixels"):
        load_files([tmp_path / "a.png"], FRAMING)


def test_map_in_threads_is_parallel_and_ordered_with_bounded_prefetch(monkeypatch):
    monkeypatch.setattr(loading, "cpu_count", lambda: 3)
    barrier = threading.Barrier(3)
    started_numbers = []

    def compute_square(number):
        started_numbers.append(number)
        if number < 3:
            barrier.wait(timeout=60)
        return number**2

    for number, result in enumerate(loading.map_in_threads(compute_square, range(99))):
        assert result == number**2
        assert max(started_numbers) <= number + 3 * loading.PREFETCH_PER_CORE
    assert len(started_numbers) == 99


@pytest.mark.parametrize(("count", "is_shown"), [(3, False), (120, True)])
def test_only_many_files_get_a_progress_bar(tmp_path, capsys, count, is_shown):
    UPRIGHT_IMAGE.save(tmp_path / "a.png")
    load_files([tmp_path / "a.png"] * count, FRAMING)
    assert ("100%" in capsys.readouterr().err) == is_shown


def test_premultiplied_16_bit_tiff_is_not_darkened(tmp_path):
    pixels = np.full((8, 8, 4), 32768, np.uint16)  # White, at half opacity.
    pixels[0, 0] = 65535
    tifffile.imwrite(tmp_path / "image.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert np.asarray(open_file(tmp_path / "image.tif", Framing(size=8, resize=8))).min() == 255
