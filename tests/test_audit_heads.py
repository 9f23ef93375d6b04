"""Auditing each kind of model output: a single logit, probabilities, masked logits and embeddings."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import tifffile
import timm
import torch
from onnx.reference import ReferenceEvaluator
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from typer.testing import CliRunner

import shuffletruffle
from shuffletruffle.commands.cli import app
from shuffletruffle.errors import UserError
from tests.oracle import Oracle, write_image
from tests.support import create_noise_images

pytestmark = pytest.mark.usefixtures("outside_project")

IMAGES = create_noise_images(40, size=8).data
LABELS = np.arange(40) % 2
FLAT_INPUTS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2).flatten(1) / 255 - 0.5
WEIGHTS = torch.randn(3 * 8 * 8, 5, generator=torch.Generator().manual_seed(0)) / 3
PREPROCESSING = {"size": 8, "mean": 0.5, "std": 1}
SCORE_COLUMNS = ["accuracy", "loss", "changed"]


class Linear(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, images):
        return self.activation(images.flatten(1) @ WEIGHTS)


def run_audit(model, data=(IMAGES, LABELS), **options):
    return shuffletruffle.audit(model, data, ["g4"], **PREPROCESSING | options)


def run_predict(*arguments):
    return json.loads(
        CliRunner().invoke(app, ["predict", *map(str, arguments), "--json"], catch_exceptions=False).stdout
    )


@pytest.mark.parametrize(
    "activation",
    [
        lambda z: z[:, 1:2] - z[:, :1],
        lambda z: (z[:, 1] - z[:, 0]).squeeze(),
        lambda z: (z[:, 1:2] - z[:, :1]).sigmoid(),
        lambda z: z[:, :2].softmax(1),
        lambda z: z[:, :2].log_softmax(1),
        lambda z: z.masked_fill(torch.arange(5) > 1, -torch.inf),
        lambda z: z.masked_fill(torch.arange(5) > 1, torch.finfo().min),
    ],
)
def test_binary_head_scores_the_same_as_two_logits(activation):
    expected = run_audit(Linear(lambda z: z[:, :2]))
    actual = run_audit(Linear(activation))
    assert expected.loss[0] == pytest.approx(
        nn.functional.cross_entropy(FLAT_INPUTS @ WEIGHTS[:, :2], torch.tensor(LABELS))
    )
    pd.testing.assert_frame_equal(actual[SCORE_COLUMNS], expected[SCORE_COLUMNS], rtol=1e-4)
    assert actual.changed[1] > 20
    assert 0.3 < actual.embedding_shift[1] < 2


def test_ambiguous_single_output_needs_the_outputs_option():
    def predict_probability(images):
        return 1 / (1 + np.exp(-(images.flatten(1) @ WEIGHTS[:, :1]).clamp(-50, 50).numpy()))

    with pytest.raises(UserError, match="--outputs"):
        run_audit(predict_probability)
    assert run_audit(predict_probability, outputs="probabilities").loss[0] == pytest.approx(
        run_audit(Linear(lambda z: z[:, 0])).loss[0]
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Linear(nn.Identity()), {"outputs": "probabilities"}, "not probabilities"),
        (lambda images: images.flatten(1).argmax(1), {}, "must return scores"),
    ],
)
def test_outputs_that_are_not_scores_are_rejected(model, options, message):
    with pytest.raises(UserError, match=message):
        run_audit(model, **options)


def test_saved_model_keeps_its_output_kind(tmp_path):
    shuffletruffle.save(Linear(lambda z: z[:, :1].sigmoid()), tmp_path, **PREPROCESSING)
    with torch.no_grad():
        probabilities = shuffletruffle.load(tmp_path)(IMAGES).softmax(1)
    assert torch.allclose(probabilities[:, 1], (FLAT_INPUTS @ WEIGHTS[:, 0]).sigmoid(), atol=1e-5)


def test_onnx_runtime_matches_the_torch_module():
    graph = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> model (float[N, 3, 8, 8] images, float[192, 5] weights)'
        "=> (float[N, 5] logits) { rows = Flatten(images) logits = MatMul(rows, weights) }"
    )
    session = ReferenceEvaluator(graph)
    actual = run_audit(
        {"Linear": lambda images: session.run(None, {"images": images.numpy(), "weights": WEIGHTS.numpy()})}
    )
    pd.testing.assert_frame_equal(actual, run_audit(Linear(nn.Identity())), rtol=1e-4)


def test_feature_extractor_gets_embedding_metrics_only(tmp_path):
    table = run_audit(Linear(nn.ReLU()), outputs="embeddings", out=tmp_path)
    assert table[SCORE_COLUMNS].isna().all(axis=None)
    shuffled = torch.from_numpy(shuffletruffle.shuffle(IMAGES, "g4")).permute(0, 3, 1, 2).flatten(1) / 255 - 0.5
    expected = torch.cosine_similarity((FLAT_INPUTS @ WEIGHTS).relu(), (shuffled @ WEIGHTS).relu()).mean().item()
    assert table.embedding_cosine[1] == pytest.approx(expected, abs=1e-5)
    assert pd.read_csv(tmp_path / "predictions.csv").empty
    assert f"cosine {expected:.3f}" in (tmp_path / "report.html").read_text()


def test_knn_probe_matches_scikit_learn(tmp_path):
    labels = np.arange(40) % 3
    np.savez(tmp_path / "a.npz", x_train=IMAGES[:28], y_train=labels[:28], x_test=IMAGES[28:], y_test=labels[28:])
    embeddings = (FLAT_INPUTS @ WEIGHTS).numpy()
    reference = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp(-distances / 0.07))
    reference.fit(embeddings[:28], labels[:28])
    run_audit(Linear(nn.Identity()), tmp_path / "a.npz", probe="knn", out=tmp_path / "audit")
    rows = pd.read_csv(tmp_path / "audit/predictions.csv").query("test == 'clean'")
    assert list(rows.predicted) == list(reference.predict(embeddings[28:]))
    assert np.allclose(rows.confidence, reference.predict_proba(embeddings[28:]).max(1), atol=1e-3)


def test_knn_probe_needs_a_training_split():
    with pytest.raises(UserError, match="needs data with a labelled training split"):
        run_audit(Linear(nn.Identity()), probe="knn")


def test_predict_rejects_nan_outputs(tmp_path):
    shuffletruffle.save(Linear(lambda z: z * torch.nan), tmp_path / "model", **PREPROCESSING)
    write_image(tmp_path / "a.png", 0)
    with pytest.raises(UserError, match="NaN"):
        run_predict(tmp_path / "model", tmp_path / "a.png")


def test_audit_rejects_nan_outputs():
    with pytest.raises(UserError, match="NaN"):
        run_audit(Linear(lambda z: z * torch.nan))


def test_predict_disambiguates_duplicate_class_names(tmp_path):
    shuffletruffle.save(Oracle(3, ["crane", "hen", "crane"]), tmp_path / "model")
    write_image(tmp_path / "a.png", 0)
    (entry,) = run_predict(tmp_path / "model", tmp_path / "a.png")
    assert list(entry["probabilities"]) == [entry["class"], "hen", "crane (2)"]
    assert sum(entry["probabilities"].values()) == pytest.approx(1, abs=1e-5)


def test_prediction_for_a_16_bit_image_does_not_depend_on_other_inputs(tmp_path):
    shuffletruffle.save(Linear(nn.Identity()), tmp_path / "model", **PREPROCESSING)
    for name, factor in {"a.tif": 16, "b.tif": 257}.items():
        tifffile.imwrite(tmp_path / name, IMAGES[0].astype(np.uint16) * factor)
    (single_result,) = run_predict(tmp_path / "model", tmp_path / "a.tif")
    batch_result, _ = run_predict(tmp_path / "model", tmp_path / "a.tif", tmp_path / "b.tif")
    assert batch_result["probabilities"] == pytest.approx(single_result["probabilities"], abs=1e-5)


def test_timm_module_with_a_replaced_nested_head_is_scored():
    module = timm.create_model("test_convnext")
    module.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(module.num_features, 3))
    table = shuffletruffle.audit(module, (IMAGES, np.arange(len(IMAGES)) % 3), ["g2"], size=32)
    assert table.attrs["decisions"]["models"]["ConvNeXt"]["output_count"] == 3
