"""The served model: in-process through its loader, and through `mlflow models serve` as docs/serving.md shows."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
import requests
import tifffile
import torch
from mlflow.exceptions import MlflowException
from PIL import ExifTags, Image
from typer.testing import CliRunner

from shuffletruffle.commands.cli import app
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.storage import save_model
from shuffletruffle.params.inputs import Framing
from shuffletruffle.tracking.served import ServedModel
from tests.support import (
    INPUTS,
    NEEDS_HISTORY,
    RELEASES,
    ROOT,
    Project,
    create_noise_images,
    find_free_port,
    read_documented_example,
)
from tests.test_tracking import run_server

pytestmark = pytest.mark.usefixtures("outside_project")

MODEL_PATH = "data/models/quick/n_cnn"  # As in the docs.
PREVIOUS_RELEASE_SCRIPT = """
from pathlib import Path
import numpy as np, shuffletruffle
from shuffletruffle.tracking.export import export_model
from tests.support import INPUTS, plan_of

shuffletruffle.save(plan_of("n_cnn").build(INPUTS).eval(), "model")
np.save("expected", shuffletruffle.load("model")(np.load("pixels.npy")).softmax(1))
print(export_model(Path("model")))
"""
PHOTO = Image.open(ROOT / "docs/restored-food.jpg").resize((400, 300))


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def create_rotated_jpeg():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_image(PHOTO, "JPEG", exif=exif)


def create_png_with_declared_size(side_length):
    """Return a PNG file whose header declares `side_length` × `side_length` pixels, although it has only one."""
    content = encode_image(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side_length, side_length) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def create_oversized_tiff():
    file = io.BytesIO()
    tifffile.imwrite(file, np.zeros((1, 1), np.float64))
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[tag].overwrite(8001)
    return file.getvalue()


def encode_base64(content):
    return base64.b64encode(content).decode()


IMAGE_FILES = {
    "cat.jpg": create_rotated_jpeg(),
    "transparent.png": encode_image(PHOTO.convert("RGBA").rotate(30), "PNG"),
    "tiny.bmp": encode_image(Image.new("RGB", (1, 3)), "BMP"),
    "gray.tif": encode_image(Image.fromarray(np.asarray(PHOTO.convert("L")) * np.uint16(200)), "TIFF"),
}
JPEG = encode_base64(IMAGE_FILES["cat.jpg"])
# By name, a function that returns the second image of a request, and the start of the error message for it.
BAD_IMAGES = {
    "empty": (lambda: "", "it is empty, corrupt"),
    "not an image": (lambda: encode_base64(b"some text"), "it is empty, corrupt"),
    "truncated": (lambda: JPEG[:2000], "image file is truncated"),
    "path": (lambda: "cat.jpg", "it is not valid base64"),
    "URL": (lambda: "file:cat.jpg", "it is not valid base64"),
    "null": (lambda: None, "expected a base64 string or bytes"),
    "too many bytes": (lambda: encode_base64(bytes(32_000_001)), "it is larger than 32 MB"),
    "too many pixels": (lambda: encode_base64(create_png_with_declared_size(8001)), "it has more than 64 megapixels"),
    "gigapixels": (lambda: encode_base64(create_png_with_declared_size(10**5)), "it has more than 64 megapixels"),
    "oversized TIFF": (lambda: encode_base64(create_oversized_tiff()), "it has more than 64 megapixels"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project with `IMAGE_FILES`, and a small model that crops its input and has a duplicate class name."""
    project = Project(tmp_path_factory.mktemp("serving"))
    (project / ".dvc").mkdir()
    (project / ".dvc/config").write_text("")
    for name, content in IMAGE_FILES.items():
        (project / name).write_bytes(content)
    changes = {"classes": ["crane", "café", "crane"], "framing": Framing(size=32, resize=36, interpolation="bilinear")}
    network = {"kind": "dense", "widths": [8], "dropouts": [0]}
    torch.manual_seed(0)
    save_model(Classifier(Blueprint(inputs=INPUTS.model_copy(update=changes), network=network)), project / MODEL_PATH)
    return project


@pytest.fixture(scope="module")
def model(project):
    return ServedModel(str(project / MODEL_PATH))


def assert_matches_predict(project, predictions, file_names):
    arguments = ["predict", str(project / MODEL_PATH), *(str(project / name) for name in file_names), "--json"]
    for actual, expected in zip(predictions, json.loads(CliRunner().invoke(app, arguments).stdout), strict=True):
        assert actual["class"] == expected["class"]
        assert list(actual["probabilities"]) == list(expected["probabilities"])
        assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-6)


@pytest.mark.parametrize("encode", [bytes, encode_base64, lambda content: base64.encodebytes(content).decode()])
def test_encoded_images_get_the_result_of_predict(project, model, encode):
    predictions = model.predict(np.array(list(map(encode, IMAGE_FILES.values())), dtype=object))
    assert_matches_predict(project, predictions, IMAGE_FILES)


@pytest.mark.parametrize("name", BAD_IMAGES)
def test_bad_image_is_refused_with_its_index_and_the_cause(project, model, monkeypatch, name):
    monkeypatch.chdir(project.directory)
    create_image, message = BAD_IMAGES[name]
    with pytest.raises(MlflowException, match=f"^image 1: {message}"):
        model.predict(np.array([JPEG, create_image()], dtype=object))


def test_limits_are_checked_before_any_image_is_decoded(model):
    with pytest.raises(MlflowException, match=r"^image 1: it has more than"):
        model.predict(np.array([b"corrupt", create_png_with_declared_size(8001)], dtype=object))


def test_too_many_images_are_refused(model):
    with pytest.raises(MlflowException, match="257 images, and the limit is 256"):
        model.predict(np.array([JPEG] * 257, dtype=object))


@pytest.fixture(scope="module")
def server_port(project):
    """The port of the server, after the documented commands have registered the model and served it."""
    project.run(f"set -e\n{read_documented_example('serving', 'register_model')}")
    port = find_free_port()
    command = read_documented_example("serving", "models serve").removesuffix(" --port 5001")
    with run_server(project.directory, command, port, MLFLOW_TRACKING_URI="sqlite:///mlflow.db"):
        yield port


def send_request(port, inputs):
    return requests.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": inputs}, timeout=60)


@pytest.mark.soak
def test_documented_curl_command_gets_the_result_of_predict(project, server_port):
    output = project.run(read_documented_example("serving", "curl").replace("5001", str(server_port)))
    assert_matches_predict(project, json.loads(output)["predictions"], ["cat.jpg"])


@pytest.mark.soak
def test_documented_python_example_prints_the_served_class(project, server_port):
    (project / "example.py").write_text(read_documented_example("serving", "pyfunc.load_model"))
    output = project.run("python example.py", MLFLOW_TRACKING_URI="sqlite:///mlflow.db")
    assert output.splitlines()[-1] == send_request(server_port, [JPEG]).json()["predictions"][0]["class"]


@pytest.mark.soak
@pytest.mark.parametrize("name", BAD_IMAGES)
def test_bad_image_gets_a_400_that_does_not_repeat_the_request(server_port, name):
    create_image, message = BAD_IMAGES[name]
    response = send_request(server_port, [JPEG, create_image()])
    assert response.status_code == 400
    assert response.json()["message"].startswith(f"image 1: {message}")
    assert len(response.content) < 300


@pytest.mark.soak
@NEEDS_HISTORY
def test_model_that_the_previous_release_exported_loads_with_this_release(tmp_path):
    project = Project(tmp_path)
    project.run(f"git -C {ROOT} archive {RELEASES['0.2.0']} | tar x")
    np.save("pixels.npy", create_noise_images(2).data.transpose(0, 3, 1, 2))
    (project / "export.py").write_text(PREVIOUS_RELEASE_SCRIPT)
    variables = {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    uri = project.run("python export.py", PYTHONPATH="src", **variables).splitlines()[-1]
    prediction = f"mlflow.pyfunc.load_model('{uri}').predict(np.load('pixels.npy'))"
    script = f"import mlflow, numpy as np, shuffletruffle.tracking.served; np.save('actual', {prediction})"
    project.run(f'python -c "{script}"', **variables)
    np.testing.assert_allclose(np.load("actual.npy"), np.load("expected.npy"), atol=1e-6)
