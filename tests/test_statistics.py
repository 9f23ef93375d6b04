"""Intervals, paired tests and error consistency, checked against other libraries and by simulation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest, permutation_test
from sklearn.metrics import cohen_kappa_score

from shuffletruffle.analysis.paired_tests import compare_models
from shuffletruffle.analysis.statistics import (
    apply_holm_correction,
    compute_p_value,
    estimate_accuracy,
    estimate_difference,
    estimate_ratio,
)
from tests.support import create_synthetic_predictions


@pytest.mark.parametrize(("correct_count", "image_count"), [(0, 10), (74, 75), (75, 75), (7680, 10_000)])
@pytest.mark.parametrize("copy_count", [1, 20])
def test_interval_of_identical_draws_is_scipys_wilson_interval(correct_count, image_count, copy_count):
    expected = 100 * np.array(binomtest(correct_count, image_count).proportion_ci(method="wilson"))
    is_correct = np.tile(np.arange(image_count) < correct_count, (copy_count, 1))
    assert estimate_accuracy(is_correct)[1:] == pytest.approx(expected, abs=1e-4)


def sample_correlated_draws(rng, mean):
    """Return 10 x 150 flags with the expected value `mean`. Most images are nearly always right or always wrong."""
    return rng.random((10, 150)) < rng.beta(mean, 1 - mean, 150)


def measure_coverage(sample_estimate, true_value):
    """Return the fraction of the intervals from `sample_estimate(rng)` that contain `true_value`."""
    rng = np.random.default_rng(0)
    return np.mean([low <= true_value <= high for _, low, high in (sample_estimate(rng) for _ in range(1000))])


def test_accuracy_interval_has_95_percent_coverage_with_correlated_draws():
    assert 0.93 < measure_coverage(lambda rng: estimate_accuracy(sample_correlated_draws(rng, 0.3)), 30) < 0.97


def test_difference_interval_has_95_percent_coverage_with_correlated_draws():
    def sample_estimate(rng):
        return estimate_difference(
            sample_correlated_draws(rng, 0.5).mean(0) - sample_correlated_draws(rng, 0.3).mean(0)
        )

    assert 0.93 < measure_coverage(sample_estimate, 20) < 0.97


def test_ratio_interval_has_95_percent_coverage():
    def sample_estimate(rng):
        is_correct = rng.random(150) < 0.8
        return estimate_ratio(is_correct * sample_correlated_draws(rng, 0.6).mean(0), is_correct)

    assert 0.93 < measure_coverage(sample_estimate, 0.6) < 0.98


def test_p_value_of_repeated_draws_matches_a_sign_flip_test_of_the_images():
    rng = np.random.default_rng(1)
    differences = sample_correlated_draws(rng, 0.4).mean(0) - sample_correlated_draws(rng, 0.3).mean(0)
    expected = permutation_test((differences,), np.mean, permutation_type="samples", rng=rng).pvalue
    assert compute_p_value(differences) == pytest.approx(expected, abs=0.025)


def test_four_images_are_never_significant():
    assert compute_p_value(np.array([1, 1, 1, 0.9])) == 2 / 2**4


@pytest.fixture(scope="module")
def predictions_by_model():
    better = create_synthetic_predictions(0, 0.9)
    return {"better": better, "worse": create_synthetic_predictions(1, 0.8), "duplicate": better}


def get_correct_flags(predictions_by_model, comparison):
    return [
        predictions_by_model[name].draws[comparison.test][0].correct for name in (comparison.model, comparison.other)
    ]


def test_p_values_match_scipys_exact_binomial_test(predictions_by_model):
    comparisons = compare_models(predictions_by_model)
    assert len(comparisons) == 9
    for comparison in comparisons:
        first, second = get_correct_flags(predictions_by_model, comparison)
        wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
        assert comparison.p == pytest.approx(binomtest(wins, wins + losses).pvalue if wins + losses else 1)


def test_accuracy_difference_is_inside_its_interval(predictions_by_model):
    for comparison in compare_models(predictions_by_model):
        first, second = get_correct_flags(predictions_by_model, comparison)
        assert comparison.difference == pytest.approx(100 * (first.mean() - second.mean()))
        assert comparison.low < comparison.difference < comparison.high


def test_swapping_models_equals_comparing_them_in_reverse_order(predictions_by_model):
    forward = compare_models({name: predictions_by_model[name] for name in ("better", "worse")})
    backward = compare_models({name: predictions_by_model[name] for name in ("worse", "better")})
    assert [comparison.swap_models() for comparison in forward] == backward


def test_p_values_are_corrected_for_all_comparisons(predictions_by_model):
    comparisons = compare_models(predictions_by_model)
    most_significant = min(comparisons, key=lambda comparison: comparison.p)
    assert most_significant.p_corrected == pytest.approx(most_significant.p * len(comparisons))


def test_holm_correction_matches_a_worked_example():
    assert apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.9])) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_difference_interval_has_95_percent_coverage():
    models = {str(seed): create_synthetic_predictions(seed, 0.8, images=200, tests=[]) for seed in range(40)}
    assert 0.91 < np.mean([comparison.low <= 0 <= comparison.high for comparison in compare_models(models)]) < 0.99


def test_repeating_a_draw_adds_no_evidence(predictions_by_model):
    repeated = {
        name: replace(predictions, draws=predictions.draws | {"p8": predictions.draws["p8"] * 7})
        for name, predictions in predictions_by_model.items()
    }
    for actual, expected in zip(compare_models(repeated), compare_models(predictions_by_model), strict=True):
        assert actual[3:] == pytest.approx(expected[3:])


def test_error_consistency_is_cohens_kappa(predictions_by_model):
    for comparison in compare_models(predictions_by_model):
        expected = cohen_kappa_score(*get_correct_flags(predictions_by_model, comparison))
        assert comparison.error_consistency == pytest.approx(expected)


def test_drop_difference_has_the_interval_of_its_per_image_values(predictions_by_model):
    comparison = compare_models({name: predictions_by_model[name] for name in ("better", "worse")})[-1]
    first, second = (
        1.0 * predictions_by_model[name].clean.correct - predictions_by_model[name].draws["p8"][0].correct
        for name in ("better", "worse")
    )
    differences = 100 * (first - second)
    half_width = 1.96 * differences.std() / len(differences) ** 0.5
    assert comparison.drop_difference == pytest.approx(differences.mean())
    expected = differences.mean() - half_width, differences.mean() + half_width
    assert (comparison.drop_low, comparison.drop_high) == pytest.approx(expected, abs=0.15)
