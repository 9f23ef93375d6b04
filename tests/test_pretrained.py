"""Published weights, downloaded by name, against their own libraries' predictions."""

import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import shuffletruffle

pytestmark = [pytest.mark.pretrained, pytest.mark.usefixtures("outside_project")]


@pytest.fixture
def image_directory(tmp_path):
    """Crops of scikit-learn's two sample images: a pagoda and a flower."""
    for name, pixels in zip(["pagoda", "flower"], load_sample_images().images, strict=True):
        for index, split in enumerate(["train", "train", "test", "test"]):
            class_directory = tmp_path / "images" / split / name
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[9 * index :, 31 * index :]).save(class_directory / f"{index}.jpg")
    return tmp_path / "images"


def load_reference(name):
    """Return a function from PIL images to the logits of the model `name`, using only its own library."""
    library, _, name = name.partition(":")
    if library == "hf":
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return lambda images: model(**processor(images=images, return_tensors="pt")).logits
    module = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return lambda images: module(torch.stack(list(map(transform, images))))


@pytest.mark.parametrize(
    "name",
    [
        "timm:resnet18.a1_in1k",
        "timm:hf-hub:timm/resnet18.a1_in1k",
        "hf:microsoft/resnet-50",
        "hf:google/vit-base-patch16-224",
    ],
)
def test_classifier_predicts_as_its_library_does(image_directory, tmp_path, name):
    shuffletruffle.audit(name, image_directory, [], no_labels=True, out=tmp_path / "audit")
    rows = pd.read_csv(tmp_path / "audit/predictions.csv")
    compute_logits = load_reference(name)
    with torch.no_grad():
        expected = compute_logits([Image.open(image_directory / image) for image in rows.image]).softmax(1).amax(1)
    assert list(rows.confidence) == pytest.approx(expected.tolist(), abs=2e-4)


def test_dinov2_is_scored_by_the_knn_probe(image_directory):
    assert shuffletruffle.audit("hf:facebook/dinov2-small", image_directory, [], probe="knn").accuracy[0] == 100


def test_siglip_is_scored_zero_shot(image_directory):
    assert shuffletruffle.audit("hf:google/siglip-base-patch16-224", image_directory, []).accuracy[0] == 100
