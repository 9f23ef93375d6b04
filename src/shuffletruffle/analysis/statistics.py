"""Confidence intervals and paired tests. The unit is always an image, whose score is its mean over the random draws.

They cover the sampling of test images, but not the training seed.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import binom, norm

Z_95 = 1.959964  # The 97.5th percentile of the standard normal distribution.


class Estimate(NamedTuple):
    """A value and the bounds of its interval."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def estimate_accuracy(is_correct: np.ndarray) -> Estimate:
    """Return the mean of `is_correct` (draws x images) and its 95% Wilson interval, in percent.

    An image's draws are correlated, so the sample size is the effective one: the number of independent trials that
    would give the observed variance. It lies between the number of images and the number of entries.
    """
    scores = is_correct.mean(0)
    mean = float(scores.mean())
    bernoulli_variance = mean * (1 - mean)
    sample_size: float = len(scores)
    if bernoulli_variance:
        sample_size *= bernoulli_variance / max(float(scores.var()), bernoulli_variance / len(is_correct))
    center = mean * sample_size + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(bernoulli_variance * sample_size + Z_95**2 / 4)
    low, high = (100 * bound / (sample_size + Z_95**2) for bound in (center - half_width, center + half_width))
    return Estimate(100 * mean, min(max(low, 0), 100 * mean), max(min(high, 100), 100 * mean))


def estimate_difference(differences: np.ndarray, limit: float = 1) -> Estimate:
    """Return the mean of the per-image `differences`, which lie within ±`limit`, and its 95% interval, in points.

    This is Agresti and Min's interval, which adds two pseudo-images: it adds 0.5 to each cell of a paired 2×2 table.
    """
    total = len(differences) + 2
    difference_sum = float(differences.sum())
    center = difference_sum / total
    half_width = Z_95 * math.sqrt(np.square(differences).sum() + 1 - difference_sum**2 / total) / total
    bounds = max(center - half_width, -limit), min(center + half_width, limit)
    return Estimate(100 * difference_sum / len(differences), 100 * bounds[0], 100 * bounds[1])


def estimate_ratio(scores: np.ndarray, reference_scores: np.ndarray) -> Estimate:
    """Return the ratio of the mean `scores` to the mean `reference_scores` of the same images, with a 95% interval.

    The interval is by the delta method, with the pseudo-images of `estimate_difference`.
    """
    if not (reference_mean := float(reference_scores.mean())):
        return Estimate(math.nan, math.nan, math.nan)
    ratio = float(scores.mean()) / reference_mean
    half_width = estimate_difference(scores - ratio * reference_scores, math.inf).high / 100 / reference_mean
    return Estimate(ratio, max(ratio - half_width, 0), ratio + half_width)


def compute_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value for the hypothesis that the per-image `differences` have a mean of 0.

    If they have one magnitude, as with one draw, this is McNemar's exact test. Otherwise it is Durkalski et al.'s
    extension of that test to clustered pairs.
    """
    nonzero = differences[differences != 0]
    if not len(nonzero):
        return 1.0
    if np.allclose(np.abs(nonzero), abs(nonzero[0])):
        return min(2 * float(binom.cdf(min((nonzero > 0).sum(), (nonzero < 0).sum()), len(nonzero), 0.5)), 1)
    p_value = 2 * float(norm.sf(abs(nonzero.sum()) / np.linalg.norm(nonzero)))
    return max(p_value, 0.5 ** (len(nonzero) - 1))  # No exact test of so few images can give less.


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted for their number by Holm's method."""
    order = p_values.argsort()
    corrected = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(corrected, 1)[order.argsort()]
