"""The exponent of the error in n: fitted to a sweep, and predicted from the spectrum."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from gpstudy.core.validation import Array
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.maths.theory import source_capacity_rates
from gpstudy.study.settings.setting import Setting

LEVEL = 0.95
_RESAMPLE_COUNT = 1000
# A resample that repeats one design has a standard error of 0, up to rounding.
_MIN_STANDARD_ERROR = 1e-12


class Slope(NamedTuple):
    """The slope of log mean error in log n, with a confidence interval over designs."""

    value: float
    low: float
    high: float


class Prediction(NamedTuple):
    """The limiting slope as n grows, or NaN. `basis` is the reason for either."""

    exponent: float
    basis: str


def fit_slope(sizes: list[int], errors: Array) -> Slope:
    """Fit the log of the mean of `errors`, which has a row per design, against log `sizes`.

    A design's errors are correlated across sizes, so whole rows are resampled. The errors are
    skewed, so Student's interval is widened to contain the studentised bootstrap interval.
    """
    design_count, tails = len(errors), [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    value, standard_error = _estimate_slope(sizes, errors)
    row_indices = np.random.default_rng(0).integers(
        design_count, size=(_RESAMPLE_COUNT, design_count)
    )
    resampled = [_estimate_slope(sizes, errors[rows]) for rows in np.array_split(row_indices, 10)]
    values, standard_errors = np.concatenate(resampled, axis=1)
    is_varied = standard_errors > _MIN_STANDARD_ERROR
    scores = list(stats.t.ppf(tails, design_count - 1))
    if is_varied.any():
        scores += list(np.quantile((values[is_varied] - value) / standard_errors[is_varied], tails))
    return Slope(
        float(value),
        float(value - max(scores) * standard_error),
        float(value - min(scores) * standard_error),
    )


def _estimate_slope(sizes: list[int], errors: Array) -> tuple[Array, Array]:
    """Return the slope and its delta-method standard error. `errors` is (..., design, size)."""
    log_n = np.log(sizes) - np.log(sizes).mean()
    weights = log_n / (log_n @ log_n)
    mean = errors.mean(axis=-2)
    influence = (errors / mean[..., None, :]) @ weights
    return np.log(mean) @ weights, influence.std(axis=-1, ddof=1) / np.sqrt(errors.shape[-2])


def predict_exponent(setting: Setting, is_table: bool) -> Prediction:
    """Return the limiting exponent of the test error at any fixed ridge above zero."""
    if setting.is_shifted:
        return Prediction(math.nan, "the test and training inputs have different distributions")
    is_noiseless = (setting.sigma if setting.truth_sigma is None else setting.truth_sigma) == 0
    # The truth's ρ and σ scale the bias and the variance, and leave their exponents unchanged.
    setting = replace(setting, truth_rho=None, truth_sigma=None)
    if not setting.is_matched:
        return _predict_for_other_truth(setting, is_noiseless)
    if setting.kernel not in KERNELS:
        return Prediction(math.nan, "the kernel is user-defined")
    definition = KERNELS[setting.kernel]
    values = setting.kernel_values
    if definition.has_finite_rank(values):
        if is_noiseless:
            return Prediction(math.nan, "finite rank without noise")
        return Prediction(-1.0, "finite rank")
    if is_table:
        return Prediction(math.nan, "the inputs come from a table")
    decay = definition.predict_decay(values, setting.inputs, setting.dimensions)
    if decay is None:
        return Prediction(math.nan, "no power law is known for these eigenvalues")
    if math.isinf(decay.exponent):
        return Prediction(math.nan, "the eigenvalues decay faster than any power")
    return Prediction(1 / decay.exponent - 1, f"{decay.formula} = {decay.exponent:.3g}")


def _predict_for_other_truth(setting: Setting, is_noiseless: bool) -> Prediction:
    """Return the fixed-ridge exponent if the model and the truth are both power laws."""
    kernels = {setting.kernel, setting.truth_kernel or setting.kernel}
    has_full_spectrum = setting.features is None and setting.inputs in ("grid", "uniform")
    if kernels != {"power-law"} or setting.truth_f or not has_full_spectrum:
        return Prediction(math.nan, "f is not drawn from the model's kernel")
    alpha, beta = setting.alpha, setting.truth_alpha or setting.alpha
    basis = f"α = {alpha:g}, β = {beta:g}, at a fixed ridge"
    if not is_noiseless:
        return Prediction(source_capacity_rates(alpha, beta).fixed, basis)
    if beta > 2 * alpha + 1:  # The limit then depends on the estimator and on the design.
        return Prediction(math.nan, "f is smoother than the saturation of ridge, without noise")
    return Prediction(source_capacity_rates(alpha, beta).bias2, f"{basis} without noise")
