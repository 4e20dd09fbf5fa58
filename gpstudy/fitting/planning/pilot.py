"""Estimates from a pilot: its error with its uncertainty and decay, and bounds on the noise."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, label_distinct_rows
from gpstudy.fitting.planning.curve_shape import CurveShape, estimate_shape, shuffle_units
from gpstudy.fitting.tuning.fit import Fit
from gpstudy.fitting.validation import Assessment

_MAX_SPACING_ROWS = 600

# The probability of wrongly reporting a target as impossible.
_SIGNIFICANCE_LEVEL = 0.01
_MIN_REPLICATES = 3


class Pilot(NamedTuple):
    """The estimates from a pilot of `n` rows.

    Attributes
    ----------
    mse, variance : float
        The cross-validated mean square error, and the variance of the target.
    sample_count, dof : float
        The effective number of independent errors in `mse`, and its degrees of freedom.
    tuning_fraction : float
        The fraction of `mse` that is due to estimating the hyperparameters.
    shape : CurveShape
        The shape of the rest of `mse` over `sizes`.
    aliasing : float
        From 0 to 1, the scope for structure that the pilot cannot show and more rows resolve.
    """

    n: int
    sizes: Array
    mse: float
    variance: float
    sample_count: float
    dof: float
    tuning_fraction: float
    shape: CurveShape
    aliasing: float


def estimate_pilot(
    assessment: Assessment, X: Array, units: Indices, sizes: Array, rng: np.random.Generator
) -> Pilot:
    """Estimate the pilot's error and its decay. `X` and `units` may include unlabelled rows."""
    fit, held_out = assessment.fit, assessment.held_out
    assert held_out is not None
    X, units = shuffle_units(fit.posterior.kernel, X, units, rng)
    measured = max(float(np.mean(held_out.residual**2)), 1e-300)
    shape = estimate_shape(fit.posterior, X, units, sizes, measured)
    tuning_fraction = 0.0
    if fit.rows.time is not None:
        # With `time`, only the interpolation error decreases with n.
        interpolated = min(float(np.mean(fit.loo.residual**2)) / measured, 1)
        shape = shape._replace(reducible_fraction=shape.reducible_fraction * interpolated)
    elif held_out.tunings and fit.posterior.is_small:
        # The same rows, predicted with hyperparameters that were tuned on them.
        residual = fit.posterior.cross_validate_units(held_out.indices).residual
        tuning_fraction = float(np.clip(1 - np.mean(residual**2) / measured, 0, 1 - 1e-9))

    held_out_units = np.unique(fit.rows.units[held_out.indices], return_inverse=True)[1]
    squares = np.bincount(held_out_units, assessment.errors**2)
    sample_count = assessment.count_independent_errors()
    return Pilot(
        n=len(fit.rows),
        sizes=sizes,
        mse=max(assessment.rmse**2, 1e-300),
        variance=float(assessment.scale.inverse_transform(fit.rows.y).var()),
        sample_count=sample_count,
        dof=min(_estimate_dof(squares) * sample_count / len(squares), len(held_out_units)),
        tuning_fraction=tuning_fraction,
        shape=shape,
        aliasing=estimate_aliasing(fit) if fit.rows.time is None else 0.0,
    )


def estimate_aliasing(fit: Fit) -> float:
    """Return the first decile of the nearest-neighbour distances over their median, divided by d².

    Close pairs of rows would show short-scale structure as such, and without them it looks like
    noise. More rows resolve it only if the intrinsic dimension d is low, because their spacing
    scales as n^(−1/d).
    """
    design, lengths = fit.model.design, fit.params.lengths
    rows = fit.rows.subsample(_MAX_SPACING_ROWS)
    coordinates = design.standardise(rows.X)
    if lengths is not None:
        coordinates = design.compute_coordinates(rows.X) / lengths[design.length_indices]
    distances = cdist(coordinates, coordinates)
    distances[rows.units[:, None] == rows.units] = np.inf
    nearest, fourth_nearest = np.sort(distances, axis=1)[:, [0, 3]].T
    spacing = np.median(nearest)
    if not 0 < spacing < np.inf:
        return 0.0
    inverse_dimension = min(np.log(np.median(fourth_nearest) / spacing) / np.log(4), 1)
    return float(np.quantile(nearest, 0.1) / spacing * inverse_dimension**2)


class NoiseLimit(NamedTuple):
    """A lower bound on the RMSE at any sample size, and the evidence for it."""

    rmse: float = 0.0
    evidence: str | None = None


def estimate_noise_limit(assessment: Assessment) -> NoiseLimit:
    """Return the highest lower bound from a fixed σ, replicates or error bars."""
    rows, scale = assessment.fit.rows, assessment.scale
    sigma = assessment.fit.model.fixed.sigma
    limits = [NoiseLimit()]
    if sigma and not scale.logarithmic:
        limits.append(NoiseLimit(sigma, "the given σ"))
    else:
        limits.append(
            NoiseLimit(_estimate_pure_error(rows.X, scale.inverse_transform(rows.y)), "replicates")
        )
    if rows.noise is not None:
        variances = (rows.noise * scale.compute_slope(rows.y)) ** 2
        # The pilot's error bars are a sample of the population's, so use a confidence bound.
        limit = _compute_sd_lower_bound(variances.mean(), _estimate_dof(variances))
        limits.append(NoiseLimit(limit, "the error bars"))
    return max(limits, key=lambda limit: limit.rmse)


def _estimate_dof(squares: Array) -> float:
    """Return Satterthwaite's effective degrees of freedom for the mean of `squares`."""
    relative = squares / (squares.mean() or 1.0)
    return float(2 * len(squares) / max(relative.var(), 1e-12))


def _estimate_pure_error(X: Array, y: Array) -> float:
    """Return a lower confidence bound on the sd of `y` among rows with equal inputs."""
    inputs = label_distinct_rows(X)
    counts = np.bincount(inputs)
    replicates = len(y) - len(counts)
    if replicates < _MIN_REPLICATES:
        return 0.0
    repeated = counts[inputs] > 1
    squares = (y - (np.bincount(inputs, y) / counts)[inputs])[repeated] ** 2
    dof = min(replicates, _estimate_dof(squares) * replicates / len(squares))
    return _compute_sd_lower_bound(squares.sum() / replicates, dof)


def _compute_sd_lower_bound(variance: float, dof: float) -> float:
    return float(np.sqrt(variance * dof / stats.chi2.isf(_SIGNIFICANCE_LEVEL, dof)))
