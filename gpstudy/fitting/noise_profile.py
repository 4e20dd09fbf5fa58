"""The dependence of the size of held-out errors on the prediction."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, subsample_indices

_MAX_ROWS = 2000
_MAX_SLOPE = 4.0
# The standard deviation of |z| over its mean, for normal z.
_RELATIVE_SCORE_SD = 0.76
# The prior sd of the slope. At a slope of 1, the noise grows by a factor e over the predictions.
_PRIOR_SLOPE_SD = 2.0


class NoiseProfile(NamedTuple):
    """A factor exp(slope · u) on the sd, where u is a prediction's quantile minus one half."""

    predictions: Array
    quantiles: Array
    slope: float

    def compute_factors(self, predictions: Array) -> Array:
        return np.asarray(
            np.exp(self.slope * np.interp(predictions, self.predictions, self.quantiles))
        )


def estimate_effective_count(values: Array, units: Indices) -> float:
    """Return the number of independent rows that would estimate the mean of `values` as well.

    It is between the number of `units` and the number of rows, by the cluster-robust variance.
    """
    unit_labels, unit_of_row = np.unique(units, return_inverse=True)
    unit_count, deviations = len(unit_labels), values - values.mean()
    cluster_squares = np.sum(np.bincount(unit_of_row, deviations) ** 2)
    if not cluster_squares:
        return unit_count
    # For m units, (m − 3)/m makes the reciprocal of `cluster_squares` unbiased.
    count = len(units) * (deviations @ deviations) / cluster_squares * (1 - 3 / unit_count)
    return float(np.clip(count, unit_count, len(units)))


def estimate_noise_profile(
    predictions: Array, scores: Array, units: Indices, max_count: int
) -> NoiseProfile:
    """Regress the absolute standardised errors `scores` on the quantile of `predictions`.

    The slope maximises a Laplace likelihood, and is shrunk by its standard error, which depends on
    the effective number of rows: at least that of `units`, unless `max_count` is smaller.
    """
    used = subsample_indices(len(scores), _MAX_ROWS)
    predictions, scores, units = predictions[used], scores[used], units[used]
    quantiles = (stats.rankdata(predictions) - 0.5) / len(predictions) - 0.5
    slope = 0.0
    if scores.any() and quantiles.any():
        result = optimize.minimize_scalar(
            lambda value: np.log(scores @ np.exp(-value * quantiles)),
            bounds=(-_MAX_SLOPE, _MAX_SLOPE),
        )
        adjusted = scores * np.exp(-result.x * quantiles)
        gradients = (adjusted / adjusted.mean() - 1) * quantiles
        sample_count = min(estimate_effective_count(gradients, units), max_count)
        variance = _RELATIVE_SCORE_SD**2 / (sample_count * quantiles.var())
        # A slope within one standard error of zero becomes zero.
        signal = min(max(result.x**2 - variance, 0), _PRIOR_SLOPE_SD**2)
        slope = float(result.x * signal / (signal + variance))
    distinct, indices = np.unique(predictions, return_index=True)
    return NoiseProfile(distinct, quantiles[indices], slope)
