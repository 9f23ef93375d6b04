"""Evaluation, metrics and PCA, checked against direct computations."""

from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics import balanced_accuracy_score, log_loss

import shuffletruffle
from shuffletruffle.analysis import evaluation
from shuffletruffle.analysis.evaluation import evaluate_model
from shuffletruffle.analysis.metrics import compute_metrics
from shuffletruffle.analysis.pca import draw_projections, project_embeddings
from shuffletruffle.analysis.predictions import Predictions
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.shuffled_test_sets import shuffle_test_set
from tests.support import INPUTS, create_noise_images, create_synthetic_predictions, get_training_config

IMAGES = create_noise_images(40)
INVARIANCES = {"plain_cnn": [], "d_cnn": ["p16"], "n_cnn": ["p16", "p8"]}


@cache
def build_model(name):
    model = get_training_config(name).build(INPUTS).requires_grad_(False)
    for _ in range(30):  # BatchNorm's running statistics must converge, or all images get the same prediction.
        model(IMAGES.data)
    return model.eval()


@pytest.mark.parametrize("name", INVARIANCES)
def test_metrics_match_a_direct_computation(name, monkeypatch, tmp_path):
    monkeypatch.setattr(evaluation, "BATCH_PIXELS", 7 * 32 * 32)
    model = build_model(name)
    evaluate_model(model, {"clean": IMAGES}, Protocol.parse(["p16", "p8", "p4"])).save(tmp_path / "saved.npz")
    metrics = compute_metrics(Predictions.load(tmp_path / "saved.npz"))
    clean_embeddings = model.embed(IMAGES.data).numpy()
    rms_distance = np.sqrt(np.mean(pdist(clean_embeddings) ** 2))
    for test in ("p16", "p8", "p4"):
        perturbed = shuffletruffle.shuffle(IMAGES.data, test)
        logits = model(perturbed).double()
        is_correct = logits.argmax(1).numpy() == IMAGES.labels
        is_moved = (perturbed != IMAGES.data).any((1, 2, 3))
        shift = np.linalg.norm(model.embed(perturbed).numpy() - clean_embeddings, axis=1).mean()
        row = metrics[test]
        assert row["accuracy"] == pytest.approx(100 * is_correct.mean())
        assert row["accuracy_moved"] == pytest.approx(100 * is_correct[is_moved].mean())
        assert row["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(IMAGES.labels, logits.argmax(1)))
        assert row["loss"] == pytest.approx(log_loss(IMAGES.labels, logits.softmax(1), labels=range(10)), abs=1e-5)
        assert row["embedding_shift"] == pytest.approx(shift / rms_distance, rel=0.02, abs=1e-4)
        assert (row["embedding_shift"] == 0) == (test in INVARIANCES[name])


def test_stored_test_set_is_the_first_draw_and_the_others_are_generated():
    model = build_model("plain_cnn")
    stored = shuffle_test_set(IMAGES, 8, 0)
    draws = evaluate_model(model, {"clean": IMAGES, "p8": stored}, Protocol.parse(["p8"], repeats=3)).draws["p8"]
    assert draws[0].confidence == pytest.approx(model(stored.data).softmax(1).amax(1).numpy())
    assert len({arrays.confidence.tobytes() for arrays in draws}) == 3


def test_saved_predictions_keep_every_draw(tmp_path):
    predictions = create_synthetic_predictions(0, 0.9, tests=["g4+grey", "blur0.5"], repeats=3)
    predictions.save(tmp_path / "saved.npz")
    assert compute_metrics(Predictions.load(tmp_path / "saved.npz")) == compute_metrics(predictions)


@cache
def compute_projection(name):
    images = create_noise_images(25)
    samples = {"clean": images, "p16": shuffle_test_set(images, 16, 0), "p8": shuffle_test_set(images, 8, 0)}
    return project_embeddings(build_model(name), samples)


@pytest.mark.parametrize("name", INVARIANCES)
def test_pca_points_coincide_only_under_shuffles_that_the_model_is_invariant_to(name):
    points = compute_projection(name).points
    assert [test for test in ("p16", "p8") if np.allclose(points["clean"], points[test], atol=1e-9)] == INVARIANCES[
        name
    ]


@pytest.mark.parametrize("name", INVARIANCES)
def test_pca_components_are_sorted_by_explained_variance(name):
    first, second = compute_projection(name).explained_variance
    assert 0 < second <= first < 1


@pytest.mark.parametrize("name", INVARIANCES)
def test_pca_panel_has_a_marker_for_each_image_and_shuffle(name):
    (panel,) = draw_projections({name: compute_projection(name)}, INPUTS.classes).axes
    assert sum(len(markers.get_offsets()) for markers in panel.collections) == 25 * 3
