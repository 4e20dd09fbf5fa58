"""The error at new settings of the inputs, for a designed experiment with replicates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpstudy.core.threads import limit_threads_if_small
from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, Rows, subsample_indices
from gpstudy.fitting.model.posterior import Posterior
from gpstudy.fitting.tuning.fit import Fit
from gpstudy.fitting.tuning.model_selection import Tuning
from gpstudy.fitting.validation import make_folds, needs_retuning, tune_fold

_FOLD_COUNT = 10
_MAX_ROWS = 1000
# A fold is tuned on this many rows per setting, and on at least this many rows.
_TUNING_ROWS_PER_SETTING = 4
_MIN_TUNING_ROWS = 150
_INTERIOR_POINTS = 500


class NewSettings(NamedTuple):
    """The RMSE in the target's units, and the factor by which the variance of f is too small.

    With `is_grid`, the RMSE is for points between the settings, and the tuning was not repeated.
    """

    rmse: float
    variance_factor: float
    is_grid: bool = False


def assess_new_settings(fit: Fit, settings: Indices) -> NewSettings:
    """Validate `fit` with the replicates of each of `settings` held out together.

    On a grid, holding a setting out doubles the gap around it, or turns interpolation into
    extrapolation. So there the errors only calibrate the posterior variance between the settings.
    """
    indices = subsample_indices(len(settings), _MAX_ROWS)
    rows = replace(fit.rows, units=settings).take(indices)
    distinct = fit.rows.X[np.unique(settings, return_index=True)[1]]
    is_grid = _is_grid(distinct)
    residual, variance, noise_variance = np.empty((3, len(rows)))
    with limit_threads_if_small(len(rows)):
        for test, (model, params) in _tune_folds(fit, rows, indices, is_grid):
            errors = Posterior(model, rows, params).cross_validate_units(test)
            residual[test], variance[test] = errors.residual, params.rho**2 * errors.variance
            noise_variance[test] = params.rho**2 * params.row_noise
    if rows.noise is not None:
        noise_variance += rows.noise**2

    # The mean residual of a setting has the variance of f, plus that of the mean of its noise.
    _, units, counts = np.unique(rows.units, return_inverse=True, return_counts=True)
    mean_variance = np.bincount(units, variance - noise_variance * (1 - 1 / counts[units])) / counts
    factor = max(float(np.mean((np.bincount(units, residual) / counts) ** 2 / mean_variance)), 1.0)
    mse = float(np.mean(rows.scale.convert_residuals(rows.y, residual) ** 2))
    if is_grid:
        mse = min(mse, _compute_interior_mse(fit, distinct, factor))
    return NewSettings(float(np.sqrt(mse)), factor, is_grid)


def _is_grid(distinct: Array) -> bool:
    """Return whether the `distinct` settings cover half of all combinations of their levels."""
    level_counts = [len(np.unique(column)) for column in distinct.T]
    return bool(np.log(level_counts).sum() <= np.log(2 * len(distinct)))


def _tune_folds(
    fit: Fit, rows: Rows, indices: Indices, is_grid: bool
) -> list[tuple[Indices, Tuning]]:
    """Return each fold of `rows`, which are the `indices` of the fit's rows, with its tuning."""
    folds = make_folds(rows, _FOLD_COUNT)
    covers_all_rows = sum(len(fold.test) for fold in folds) == len(rows)
    if is_grid or not (covers_all_rows and needs_retuning(fit.model, rows)):
        return [(np.arange(len(rows)), fit.tuning)]
    size = max(_TUNING_ROWS_PER_SETTING * rows.unit_count, _MIN_TUNING_ROWS)
    return [
        (test, tune_fold(fit, fit.rows.take(indices[train]).subsample(size)))
        for train, test in folds
    ]


def _compute_interior_mse(fit: Fit, distinct: Array, variance_factor: float) -> float:
    """Return the expected squared error at points spread evenly between the `distinct` settings."""
    design, posterior, rng = fit.model.design, fit.posterior, np.random.default_rng(0)
    X, transformed = rng.choice(distinct, _INTERIOR_POINTS), design.transform(distinct)
    for column in design.numeric_columns:
        quantiles = (rng.permutation(_INTERIOR_POINTS) + 0.5) / _INTERIOR_POINTS
        values = np.quantile(np.unique(transformed[:, column]), quantiles)
        X[:, column] = np.exp(values) if column in design.log_floors else values
    variance = posterior.lam + variance_factor * posterior.predict_variance(X)
    slopes = fit.rows.scale.compute_slope(posterior.predict_mean(X))
    return float(fit.params.rho**2 * np.mean(slopes**2 * variance))
