"""Power laws fitted to a table's eigenvalues, and to its labels' power along the eigenvectors."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from gpstudy.core.validation import Array

_MIN_FITTED_MODES = 5
# A sample's eigenvalues fall below the population's as the index approaches the row count.
_ROWS_PER_FITTED_MODE = 4
_MAX_BETA = 20.0
_INITIAL_BETAS = (1.0, 2.0, 4.0, 8.0)
# The significance level at which a decaying power is preferred to a constant one.
_SIGNAL_LEVEL = 1e-3


class DecayFit(NamedTuple):
    """An exponent, and the fitted value at each mode. Both are NaN where there is no fit."""

    exponent: float
    values: Array


def select_modes(mode_count: int, max_count: int = 60) -> NDArray[np.intp]:
    """Return up to `max_count` indices from 1 to `mode_count`, evenly spaced on a log scale."""
    return np.unique(np.geomspace(1, mode_count, max_count).round().astype(int))


def fit_eigenvalue_decay(eigenvalues: Array) -> DecayFit:
    """Fit μⱼ ∝ j^−α by least squares on a log-log scale, at log-spaced j in the first quarter."""
    mode_count = min(int(np.count_nonzero(eigenvalues)), len(eigenvalues) // _ROWS_PER_FITTED_MODE)
    values = np.full(len(eigenvalues), np.nan)
    if mode_count < _MIN_FITTED_MODES:
        return DecayFit(math.nan, values)
    modes = select_modes(mode_count)
    slope, intercept = np.polyfit(np.log(modes), np.log(eigenvalues[modes - 1]), 1)
    values[:mode_count] = np.exp(intercept + slope * np.log(np.arange(1, mode_count + 1)))
    return DecayFit(-float(slope), values)


def fit_label_decay(power: Array) -> DecayFit:
    """Fit E powerⱼ = A j^−β + B by maximum likelihood, for squares of normal coefficients.

    White noise in y adds the same B to every mode, and would otherwise bias β towards 0. The
    first mode is omitted, because it is nearly constant and centring y removes its power. There
    is no fit if a likelihood-ratio test does not reject A = 0.
    """
    no_fit = DecayFit(math.nan, np.full(len(power), np.nan))
    fitted_power, log_modes = power[1:], np.log(np.arange(2, len(power) + 1))
    if len(fitted_power) < _MIN_FITTED_MODES or not fitted_power.any():
        return no_fit
    relative_power = fitted_power / fitted_power.mean()

    def compute_log_variances(parameters: Array) -> Array:
        log_amplitude, beta, log_noise = parameters
        return np.asarray(np.logaddexp(log_amplitude - beta * log_modes, log_noise))

    def compute_deviance(parameters: Array) -> tuple[float, Array]:
        log_variances = compute_log_variances(parameters)
        ratios = relative_power * np.exp(-log_variances)
        signal_share = special.expit(parameters[0] - parameters[1] * log_modes - parameters[2])
        jacobian = np.array([signal_share, -signal_share * log_modes, 1 - signal_share])
        return float((log_variances + ratios).sum()), jacobian @ (1 - ratios)

    bounds = [(-50, 50), (0, _MAX_BETA), (-70, 5)]
    starts = ([log_modes[-1], beta, -1] for beta in _INITIAL_BETAS)
    fits = [optimize.minimize(compute_deviance, x, jac=True, bounds=bounds) for x in starts]
    best = min(fits, key=lambda fit: fit.fun)
    # A constant power has the deviance len(fitted_power).
    if len(fitted_power) - best.fun < stats.chi2.isf(_SIGNAL_LEVEL, 2):
        return no_fit
    variances = fitted_power.mean() * np.exp(compute_log_variances(best.x))
    return DecayFit(float(best.x[1]), np.append(np.nan, variances))
