"""The peak memory of `audit` on 200 and on 20,000 images, for each source that it streams."""

import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import timm
from PIL import Image, ImageOps
from pyarrow.parquet import write_table
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import shuffletruffle
from benchmarks.foodvision_data import list_test_images
from benchmarks.timing import Row, measure_in_subprocess

IMAGE_COUNTS = (200, 20_000)
IMAGE_SIZE = 128
CLASS_COUNT = 10
ROWS_PER_GROUP = 100  # The row group size of image data sets on the Hugging Face Hub.


def measure_sources() -> Iterator[Row]:
    """Yield a row for each of `SOURCES`. The ratio is 1 if memory does not grow with the number of images."""
    jpegs = list(map(encode_square_jpeg, list_test_images()))
    for source, (write_source, _) in SOURCES.items():
        row: Row = {"source": source}
        for image_count in IMAGE_COUNTS:
            with TemporaryDirectory() as directory:
                write_source(Path(directory), [jpegs[index % len(jpegs)] for index in range(image_count)])
                measurement = measure_in_subprocess(audit_source, source, Path(directory), image_count)
            row[f"GB, {image_count:,} images"] = measurement.peak_gigabytes
        row["ratio"] = round(row["GB, 20,000 images"] / row["GB, 200 images"], 2)
        row["seconds, 20,000 images"] = round(measurement.seconds, 1)
        yield row


def audit_source(source: str, directory: Path, expected_count: int) -> None:
    _, open_source = SOURCES[source]
    model = timm.create_model("test_resnet", num_classes=CLASS_COUNT)
    assert shuffletruffle.audit(model, open_source(directory), ["g4"], size=64).images[0] == expected_count


def encode_square_jpeg(path: Path) -> bytes:
    image = ImageOps.fit(Image.open(path).convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=100, subsampling=0)
    return buffer.getvalue()


def write_directory(directory: Path, jpegs: list[bytes]) -> None:
    for index, content in enumerate(jpegs):
        (directory / str(index % CLASS_COUNT)).mkdir(exist_ok=True)
        (directory / f"{index % CLASS_COUNT}/{index}.jpg").write_bytes(content)


def write_npz(directory: Path, jpegs: list[bytes]) -> None:
    decoded = {content: np.asarray(Image.open(io.BytesIO(content))) for content in set(jpegs)}
    np.savez(
        directory / "data.npz", images=[decoded[jpeg] for jpeg in jpegs], labels=np.arange(len(jpegs)) % CLASS_COUNT
    )


def write_parquet(directory: Path, jpegs: list[bytes]) -> None:
    # A random suffix makes every value distinct, so that parquet's dictionary encoding cannot deduplicate them.
    images = [{"bytes": content + os.urandom(8), "path": None} for content in jpegs]
    features = {"image": {"_type": "Image"}, "label": {"_type": "Value", "dtype": "int64"}}
    columns = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()}
    schema = pa.schema(columns, {"huggingface": json.dumps({"info": {"features": features}})})
    table = pa.table({"image": images, "label": np.arange(len(jpegs)) % CLASS_COUNT}, schema)
    write_table(table, directory / "test.parquet", ROWS_PER_GROUP)


def write_tar(directory: Path, jpegs: list[bytes]) -> None:
    with tarfile.open(directory / "shard.tar", "w") as tar:
        for index, image in enumerate(jpegs):
            for extension, content in {"cls": str(index % CLASS_COUNT).encode(), "jpg": image}.items():
                member = tarfile.TarInfo(f"{index}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


# For each source, a function that writes it to a directory, and one that returns the `data` argument of `audit`.
SOURCES: dict[str, tuple[Callable[[Path, list[bytes]], None], Callable[[Path], Any]]] = {
    "directory": (write_directory, Path),
    "npz": (write_npz, Path),
    "parquet": (write_parquet, Path),
    "WebDataset": (write_tar, Path),
    "hf:": (write_parquet, lambda directory: f"hf:{directory}"),
    "Dataset": (write_directory, ImageFolder),
    "DataLoader": (write_directory, lambda directory: DataLoader(ImageFolder(directory, ToTensor()), 64)),
}
