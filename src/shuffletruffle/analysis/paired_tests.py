"""Comparisons of two models on the same images and the same random draws."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shuffletruffle.analysis.predictions import Predictions
from shuffletruffle.analysis.statistics import apply_holm_correction, compute_p_value, estimate_difference


class PairedComparison(NamedTuple):
    """A row of pairs.csv: `model` against `other` on the same images, under the perturbation `test`."""

    test: str
    model: str
    other: str
    difference: float  # The accuracy of `model` minus that of `other`, in percentage points.
    p: float
    p_corrected: float  # By Holm's method, over all pairs and perturbations.
    low: float  # `low` and `high` bound the 95% confidence interval of `difference`.
    high: float
    only_model: float  # The number of images that only `model` classifies correctly, as a mean over the draws.
    only_other: float
    error_consistency: float
    drop_difference: float  # The accuracy that `test` costs `model`, minus the accuracy that it costs `other`.
    drop_low: float
    drop_high: float

    def swap_models(self) -> "PairedComparison":
        """Return the same comparison with `model` and `other` exchanged."""
        return self._replace(
            model=self.other,
            other=self.model,
            difference=-self.difference,
            low=-self.high,
            high=-self.low,
            only_model=self.only_other,
            only_other=self.only_model,
            drop_difference=-self.drop_difference,
            drop_low=-self.drop_high,
            drop_high=-self.drop_low,
        )


def compare_models(models: dict[str, Predictions]) -> list[PairedComparison]:
    """Compare every pair of `models` under every perturbation. All must have been evaluated by the same protocol."""
    tests = next(iter(models.values())).draws
    comparisons = [compare_pair(models, test, *pair) for test in tests for pair in combinations(models, 2)]
    corrected = apply_holm_correction(np.array([comparison.p for comparison in comparisons]))
    return [row._replace(p_corrected=p) for row, p in zip(comparisons, corrected.tolist(), strict=True)]


def compare_pair(models: dict[str, Predictions], test: str, model: str, other: str) -> PairedComparison:
    is_correct, is_other_correct = (models[name].get_correct_flags(test) for name in (model, other))
    draw_count = len(is_correct)
    differences = (is_correct.sum(0) - is_other_correct.sum(0)) / draw_count
    estimate = estimate_difference(differences)
    drop = estimate_difference(models[model].compute_drops([test]) - models[other].compute_drops([test]), limit=2)
    only_model, only_other = (
        int(flags.sum()) if draw_count == 1 else float(flags.sum() / draw_count)
        for flags in (is_correct & ~is_other_correct, is_other_correct & ~is_correct)
    )
    return PairedComparison(
        test,
        model,
        other,
        difference=estimate.value,
        p=compute_p_value(differences),
        p_corrected=math.nan,
        low=estimate.low,
        high=estimate.high,
        only_model=only_model,
        only_other=only_other,
        error_consistency=compute_error_consistency(is_correct, is_other_correct),
        drop_difference=drop.value,
        drop_low=drop.low,
        drop_high=drop.high,
    )


def compute_error_consistency(is_correct: np.ndarray, is_other_correct: np.ndarray) -> float:
    """Return Geirhos et al.'s error consistency: Cohen's kappa of which trials two models get right.

    It is NaN if both models are always right, or both always wrong.
    """
    accuracy, other_accuracy = float(is_correct.mean()), float(is_other_correct.mean())
    expected_disagreement = accuracy * (1 - other_accuracy) + other_accuracy * (1 - accuracy)
    disagreement = float(np.mean(is_correct != is_other_correct))
    return 1 - disagreement / expected_disagreement if expected_disagreement else math.nan
