"""`audit`'s repeats, metrics, saved outputs and user functions, checked against direct computations."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from sklearn.calibration import calibration_curve
from sklearn.metrics import top_k_accuracy_score
from torch import nn

import shuffletruffle
from shuffletruffle.errors import UserError
from shuffletruffle.files import read_json, write_text
from shuffletruffle.models.storage import save_model
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore
from tests.support import INPUTS, create_noise_images, get_training_config

pytestmark = pytest.mark.usefixtures("outside_project")
IMAGES = create_noise_images(120, size=8).data
OPTIONS = {"size": 8, "mean": (0, 0, 0), "std": (1, 1, 1)}


def build_network(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.Tanh(), nn.Linear(16, 10))
    network[-1].weight.data *= 20  # So that the confidences fill many bins.
    return network.requires_grad_(False)


def compute_outputs(network, images):
    return network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).numpy()


NETWORK = build_network()
LABELS = (compute_outputs(NETWORK, IMAGES) + np.random.default_rng(0).normal(0, 2, (120, 10))).argmax(1)


def run_audit(tests, model=NETWORK, **options):
    return shuffletruffle.audit(model, (IMAGES, LABELS), tests, **OPTIONS, **options).set_index("test")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("measures")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        models = {"a/b": NETWORK, "c": build_network(1)}
        run_audit(["g2", "grey"], models, repeats=4, save_logits=True, save_embeddings=True, out="audit")
    return directory / "audit"


@pytest.fixture(scope="module")
def rows(output_directory):
    return pd.read_csv(output_directory / "audit.csv").set_index(["model", "test"]).loc["a/b"]


@pytest.fixture(scope="module")
def shuffled_logits(output_directory):
    with np.load(output_directory / "logits.npz") as arrays:
        return [arrays[key] for key in ("a/b/g2", "a/b/g2/1", "a/b/g2/2", "a/b/g2/3")]


def test_saved_logits_are_those_of_the_model(shuffled_logits):
    expected = compute_outputs(NETWORK, shuffletruffle.shuffle(IMAGES, "g2"))
    np.testing.assert_allclose(shuffled_logits[0], expected, atol=1e-4)


def test_saved_embeddings_are_the_inputs_of_the_head(output_directory):
    with np.load(output_directory / "embeddings.npz") as arrays:
        np.testing.assert_allclose(arrays["a/b/clean"], compute_outputs(NETWORK[:-1], IMAGES), atol=1e-5)


def test_embeddings_of_a_model_without_a_linear_head_are_refused():
    with pytest.raises(UserError, match="Save its logits instead"):
        run_audit(["g2"], lambda images: images.flatten(1)[:, :10], save_embeddings=True, out="audit")


def test_saving_outputs_without_a_directory_is_refused():
    with pytest.raises(UserError, match="need `out`"):
        run_audit(["g2"], save_logits=True)


def test_accuracy_is_the_mean_and_spread_of_the_draws(rows, shuffled_logits):
    accuracies = [100 * np.mean(logits.argmax(1) == LABELS) for logits in shuffled_logits]
    assert len(set(accuracies)) > 1
    expected = np.mean(accuracies), np.std(accuracies, ddof=1), 4, 120
    assert tuple(rows.loc["g2", ["accuracy", "accuracy_std", "draws", "images"]]) == pytest.approx(expected)


def test_fixed_perturbation_has_one_draw_and_no_spread(rows):
    assert tuple(rows.loc["grey", ["accuracy_std", "draws"]]) == (0, 1)


def test_one_draw_has_no_estimate_of_the_spread():
    assert run_audit(["g2"]).accuracy_std.isna().all()


def test_predictions_csv_has_every_draw(output_directory, shuffled_logits):
    predictions = pd.read_csv(output_directory / "predictions.csv").query("model == 'a/b' and test == 'g2'")
    assert [list(draw.predicted) for _, draw in predictions.groupby("draw")] == np.argmax(shuffled_logits, 2).tolist()


def test_top5_matches_scikit_learn(rows, shuffled_logits):
    expected = np.mean([top_k_accuracy_score(LABELS, logits, k=5, labels=range(10)) for logits in shuffled_logits])
    assert rows.top5["g2"] == pytest.approx(100 * expected)


def test_top5_gives_no_credit_for_ties():
    table = run_audit([], lambda images: torch.eye(10)[:1].repeat(len(images), 1), outputs="logits")
    assert table.top5["clean"] == table.accuracy["clean"] == pytest.approx(100 * np.mean(LABELS == 0))


def test_calibration_error_matches_scikit_learns_reliability_curve(rows):
    confidence, predicted = torch.from_numpy(compute_outputs(NETWORK, IMAGES)).softmax(1).max(1)
    accuracies, confidences = calibration_curve(predicted.numpy() == LABELS, confidence, n_bins=15, strategy="uniform")
    counts, _ = np.histogram(confidence, 15, (0, 1))
    expected = np.average(np.abs(accuracies - confidences), weights=counts[counts > 0])
    assert rows.ece["clean"] == pytest.approx(100 * expected, abs=1e-4)


def test_relative_accuracy_is_the_ratio_to_the_clean_accuracy(rows):
    assert list(rows.relative_accuracy) == pytest.approx(list(rows.accuracy / rows.accuracy["clean"]), abs=1e-6)


def test_metrics_that_need_labels_are_empty_without_them():
    table = run_audit(["g2"], no_labels=True, repeats=2)
    assert table[["top5", "ece", "relative_accuracy", "accuracy_std"]].isna().all(axis=None)


@pytest.mark.parametrize("repeats", [0, 101, 2.5])
def test_invalid_repeats_are_refused(repeats):
    with pytest.raises(UserError, match="from 1 to 100"):
        run_audit(["g2"], repeats=repeats)


def flip_image(image):
    return image[::-1]


@pytest.mark.parametrize("tests", [["g2", flip_image], {"flip_image": lambda image, rng: image[::-1]}])
def test_user_function_is_scored_under_its_name(tests):
    expected = np.mean(compute_outputs(NETWORK, IMAGES[:, ::-1].copy()).argmax(1) == LABELS)
    assert run_audit(tests).accuracy["flip_image"] == pytest.approx(100 * expected)


def test_two_functions_of_one_name_are_refused():
    with pytest.raises(UserError, match="two tests are called '<lambda>'"):
        run_audit([lambda image: image, lambda image: image[::-1]])


def test_any_test_name_reaches_the_report_and_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/runs.db")
    write_text(tmp_path / "audit/private_name.pdf", "")
    table = run_audit(["g2+grey", "blur0.5", {"=<b>{x}/../": flip_image}], out="audit")
    assert "=&lt;b&gt;{x}" in (tmp_path / "audit/report.html").read_text()
    assert "'=<b>" in (tmp_path / "audit/predictions.csv").read_text()
    (run,) = RunRepository(TrackingStore.for_project(tmp_path), "audit").search_runs("")
    assert run.data.metrics["acc_g2_then_grey"] == pytest.approx(table.accuracy["g2+grey"], abs=0.01)
    (shared_page,) = (page for page in tmp_path.rglob("report.html") if run.info.run_id in page.parts)
    assert "private_name" not in shared_page.read_text()


def test_loaded_model_is_named_after_its_directory(tmp_path):
    save_model(get_training_config("n_fc").build(INPUTS), tmp_path / "my_model")
    assert set(shuffletruffle.audit(shuffletruffle.load("my_model"), IMAGES, ["g2"]).model) == {"my_model"}


def test_report_has_attention_maps_only_for_the_transformer(tmp_path):
    vit = timm.models.VisionTransformer(8, 2, num_classes=10, embed_dim=8, depth=1, num_heads=2)
    run_audit(["g2"], {"my/vit": vit, "mlp": NETWORK}, out="audit")
    assert {file.name for file in (tmp_path / "audit/attention").iterdir()} == {"my_vit.png", "my_vit.pdf"}
    assert 'alt="Attention maps of my/vit"' in (tmp_path / "audit/report.html").read_text()


def test_numpy_integers_are_recorded_as_numbers(tmp_path):
    run_audit(["g2"], repeats=np.int64(2), seed=np.int64(1), out="audit")
    assert read_json(tmp_path / "audit/audit.json")["settings"]["repeats"] == 2


def test_embedding_shift_of_one_image_is_undefined():
    assert shuffletruffle.audit(NETWORK, IMAGES[:1], ["grey"], **OPTIONS).embedding_shift.isna().tolist() == [
        False,
        True,
    ]
