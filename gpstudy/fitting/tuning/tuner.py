"""Multi-start hyperparameter tuning."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpstudy.core.limits import QUICK_DENSE_ROWS
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Rows, subsample_indices
from gpstudy.fitting.model.likelihood import MAX_SEARCH_ROWS, Likelihood
from gpstudy.fitting.model.posterior import Posterior
from gpstudy.fitting.model.priors import compute_typical_log_length
from gpstudy.fitting.model.specification import MAX_LENGTH, Hyperparameters, Model
from gpstudy.fitting.tuning.optimizer import DEFAULT_TOLERANCE, Optimizer
from gpstudy.fitting.tuning.series import select_series_rows, tune_series

# A larger table is tuned on the likelihood of each row given its nearest neighbours.
MAX_TUNING_ROWS = QUICK_DENSE_ROWS
# A criterion without priors requests the maximum of the exact likelihood, at a higher cost.
_MAX_MAXIMUM_LIKELIHOOD_ROWS = 3000
# This stride shares no factor with the number of ridges, so each of them is still tried.
_LARGE_GRID_STRIDE = 3
_WEAK_KERNEL_TOLERANCE = 0.03
# With more features, such as levels of a category, a random subset has too few rows for each.
_MAX_SUBSET_FEATURES = 400
_SAMPLE_ROWS = 200
_LINE_ROWS = 250
MAX_LOW_DIMENSION = 3
_SCAN_STEP = np.log(2)
# An input is clustered if its median gap times its distinct count is below this many sds. For
# uniform or normal values, that product is above 2.
_MAX_CLUSTER_EXTENT = 0.3
# The initial lengthscale of the inputs that screening rejects.
_INACTIVE_LENGTH = 50.0
# The priors tie further lengthscales to the common one, so they add no optimism.
_MAX_FREE_PARAMETERS = 15
# Screening selects at most this many inputs, and one per this many rows.
_MAX_SCREENED_INPUTS = 10
_ROWS_PER_INPUT = 10


def tune_hyperparameters(
    model: Model, rows: Rows, start: Hyperparameters | None = None
) -> Hyperparameters:
    """Return the hyperparameters that maximise the posterior density, or else the likelihood.

    With `start`, the search is local to it.
    """
    return tune_model(replace(model, selects_kernel=False), rows, start)[1]


def tune_model(
    model: Model, rows: Rows, start: Hyperparameters | None = None
) -> tuple[Model, Hyperparameters]:
    """Return `model` and its `tune_hyperparameters`. A large table also selects the kernel."""
    if (series := select_series_rows(model, rows)) is not None:
        return model, tune_series(model, series, start)._replace(mean=float(rows.y.mean()))
    if start is not None and is_linear(model, start):
        start = None
    if _uses_neighbours(model, rows):
        return _tune_large_table(model, rows, start)
    optimizer = Optimizer(model, rows)
    if start is None:
        params = _find_best_mode(optimizer)
    else:
        params = optimizer.to_hyperparameters(optimizer.refine(start))
    return model, prefer_linear_model(optimizer, params)._replace(mean=float(rows.y.mean()))


def _uses_neighbours(model: Model, rows: Rows) -> bool:
    max_rows = MAX_TUNING_ROWS if model.has_priors else _MAX_MAXIMUM_LIKELIHOOD_ROWS
    return len(rows) > max_rows and count_parameters(model, rows) > 0


def _tune_large_table(
    model: Model, rows: Rows, start: Hyperparameters | None
) -> tuple[Model, Hyperparameters]:
    from gpstudy.fitting.tuning import neighbours  # This import loads Numba.

    with limit_blas_threads():
        optimizer = neighbours.NeighbourOptimizer(model, rows)
        if start is None:
            # Random rows show which inputs matter, and the grid shows the shortest scales.
            grid = _build_grid(optimizer)[::_LARGE_GRID_STRIDE]
            sample = Optimizer(model, rows.subsample(_SAMPLE_ROWS))
            starts = [
                optimizer.to_vector(_find_best_mode(sample)),
                *optimizer.select_starts(grid, 1),
            ]
        else:
            starts = [optimizer.to_vector(start)]
        mode = neighbours.find_best_mode(optimizer, starts)
        optimizer, model = mode.optimizer, mode.optimizer.model
        params = optimizer.to_hyperparameters(optimizer.prefer_pure_noise(mode.theta, mode.cost))
    has_few_features = len(model.design.feature_block_indices) <= _MAX_SUBSET_FEATURES
    if not (model.has_priors and has_few_features and mode.has_weak_kernel()):
        return model, params
    # A weak curve shows only in averages of many rows, so random rows reveal more than neighbours.
    dense = Optimizer(model, rows.subsample(MAX_TUNING_ROWS))
    theta = dense.minimize_cost(dense.to_vector(params), _WEAK_KERNEL_TOLERANCE)[1]
    refined = prefer_linear_model(dense, dense.to_hyperparameters(theta))._replace(mean=params.mean)
    return model, refined if mode.allows_lengths(refined) else params


def prefer_linear_model(optimizer: Optimizer, params: Hyperparameters) -> Hyperparameters:
    """Return the hyperparameters of a linear model if it predicts as well, or else `params`."""
    model = optimizer.model
    if not (model.design.trend and model.length_count):
        return params
    line = _tune_linear_model(model, optimizer.rows)
    return line if _is_line_sufficient(optimizer, line, params) else params


def describe_tuning_subsample(model: Model, rows: Rows) -> list[str]:
    """Return a note if `tune_hyperparameters` does not use the exact likelihood of `rows`."""
    series = select_series_rows(model, rows)
    if series is not None and len(series) < len(rows):
        return [f"The hyperparameters were tuned on one row of each of {len(series):,} units."]
    if series is None and _uses_neighbours(model, rows):
        return [
            "The hyperparameters were tuned on an approximate likelihood: that of single rows "
            f"given their nearest neighbours or, for a weak curve, of {MAX_TUNING_ROWS:,} rows."
        ]
    return []


def is_linear(model: Model, params: Hyperparameters) -> bool:
    """Return whether the base kernel is constant, so that only the feature blocks remain."""
    if params.lengths is None or not model.design.trend:
        return False
    return bool(np.allclose(params.lengths / model.design.length_units, MAX_LENGTH))


def count_parameters(model: Model, rows: Rows) -> int:
    """Return the number of hyperparameters that are tuned for `model` on `rows`."""
    return sum(Likelihood(model, rows).sizes.values())


def _find_best_mode(optimizer: Optimizer) -> Hyperparameters:
    if not optimizer.lower_bounds.size:
        return optimizer.to_hyperparameters(optimizer.lower_bounds)
    cost, theta = search_modes(optimizer)
    return optimizer.to_hyperparameters(optimizer.prefer_pure_noise(theta, cost))


def search_modes(optimizer: Optimizer, tolerance: float = DEFAULT_TOLERANCE) -> tuple[float, Array]:
    """Return the cost and θ at the best local minimum from several starting points."""
    if len(optimizer.rows) <= MAX_SEARCH_ROWS:
        starts = _scan_starts(optimizer)
    else:
        starts = [_tune_on_samples(optimizer)]
    modes = [optimizer.minimize_cost(start, tolerance) for start in starts]
    return min(modes, key=lambda mode: mode[0])


def _scan_starts(optimizer: Optimizer) -> list[Array]:
    """Return the starting points for a search on all rows of `optimizer`."""
    grid, model = _build_grid(optimizer), optimizer.model
    clustered = _build_clustered_starts(optimizer)
    if model.has_priors and model.length_count > MAX_LOW_DIMENSION:
        return [*optimizer.select_starts(grid + clustered, 1), *_build_sparse_starts(optimizer)]
    # Long, medium and short lengthscales can each have a separate mode.
    return [*optimizer.select_starts(grid, 3), *clustered]


def _build_grid(optimizer: Optimizer) -> list[Array]:
    """Return θ for a grid of ridges and equal lengthscales, down to the row spacing."""
    model, rows, count = optimizer.model, optimizer.rows, optimizer.model.length_count
    lengths, ridges = [1.0], [1e-7, 1e-5, 1e-3, 0.1, 10]
    if count:
        typical = compute_typical_log_length(count)
        extent = (
            np.median(model.design.transform(rows.X).std(axis=0) / model.design.column_sds) or 1.0
        )
        spacing = typical + np.log(extent) - np.log(len(rows)) / count
        shortest = min(spacing, typical) - _SCAN_STEP / 2
        lengths = list(np.exp(np.arange(typical + _SCAN_STEP, shortest, -_SCAN_STEP)))
        ridges = [1e-3, 0.02, 0.3, 4]
    return [optimizer.build_vector(length, 1, ridge) for length in lengths for ridge in ridges]


def _build_clustered_starts(optimizer: Optimizer) -> list[Array]:
    """Return a starting point with a short lengthscale for each clustered input, if there is one.

    The grid assumes evenly spread rows. Most values of a log-spaced input lie within a small
    fraction of its sd, where every lengthscale of the grid treats the response as noise.
    """
    model = optimizer.model
    if not (model.has_priors and model.length_count):
        return []
    distinct = map(np.unique, model.design.standardise(optimizer.rows.X).T)
    extents = np.array([len(x) * np.median(np.diff(x)) if len(x) > 1 else np.inf for x in distinct])
    clustered = np.flatnonzero(extents < _MAX_CLUSTER_EXTENT)
    if not clustered.size:
        return []
    log_params = optimizer.likelihood.split(optimizer.build_vector(2, 1, 0.02))
    log_params.lengths[clustered] = np.log(extents[clustered] / 10)
    return [np.concatenate(log_params)]


def _build_sparse_starts(optimizer: Optimizer) -> list[Array]:
    """Return a starting point at which only the screened inputs are active, if there are any."""
    design, X, y = optimizer.model.design, optimizer.rows.X, optimizer.rows.y
    level_means = [
        pd.Series(y).groupby(X[:, j]).transform("mean") for j in design.interacting_columns
    ]
    selected = _screen_inputs(np.column_stack([X[:, design.numeric_columns], *level_means]), y)
    if not selected:
        return []
    log_params = optimizer.likelihood.split(optimizer.build_vector(_INACTIVE_LENGTH, 0.1, 0.02))
    log_params.lengths[selected] = compute_typical_log_length(len(selected))
    return [np.concatenate(log_params)]


def _screen_inputs(X: Array, y: Array) -> list[int]:
    """Return the columns of `X` that forward selection by BIC chooses, each as a cubic."""
    n = len(y)
    scores = (X - X.mean(axis=0)) / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
    cubics = scores.T[:, :, None].clip(-3, 3) ** np.arange(1, 4)
    cubics -= cubics.mean(axis=1, keepdims=True)
    residual, selected = y - y.mean(), list[int]()
    for _ in range(min(_MAX_SCREENED_INPUTS, n // _ROWS_PER_INPUT, len(cubics))):
        bases, singular_values, _ = np.linalg.svd(cubics, full_matrices=False)
        # A constant or two-valued input spans fewer directions.
        bases *= singular_values[:, None, :] > 1e-6
        explained = np.square(residual @ bases).sum(axis=1)
        best = int(np.argmax(explained))
        if explained[best] <= (1 - n ** (-3 / n)) * (residual @ residual):
            break
        selected.append(best)
        basis = bases[best]
        residual = residual - basis @ (residual @ basis)
        cubics -= basis @ (basis.T @ cubics)
    return selected


def _tune_on_samples(optimizer: Optimizer) -> Array:
    """Return the better θ from tuning on random rows and, for short scales, on adjacent rows."""
    model, rows = optimizer.model, optimizer.rows
    if model.length_count > 1:
        # Without priors, a subsample can drive lengthscales to where the gradient vanishes.
        model = replace(model, criterion="auto")
    is_low_dimensional = 0 < model.length_count <= MAX_LOW_DIMENSION
    sample_size = _SAMPLE_ROWS if is_low_dimensional else 2 * _SAMPLE_ROWS
    samples = [subsample_indices(len(rows), sample_size)]
    if is_low_dimensional:
        distances = np.linalg.norm(model.design.standardise(rows.X), axis=1)
        samples.append(np.argsort(distances)[:_SAMPLE_ROWS])
    modes = [_find_best_mode(Optimizer(model, rows.take(sample))) for sample in samples]
    return min(map(optimizer.to_vector, modes), key=optimizer.compute_cost)


def _tune_linear_model(model: Model, rows: Rows) -> Hyperparameters:
    """Tune with a constant kernel, which is Bayesian ridge regression on the feature blocks."""
    optimizer = Optimizer(model, rows.subsample(_LINE_ROWS + 5 * model.length_count))
    optimizer.fix_lengths(MAX_LENGTH)
    return optimizer.to_hyperparameters(optimizer.minimize_cost(optimizer.build_vector(1, 1, 1))[1])


def _is_line_sufficient(
    optimizer: Optimizer, line: Hyperparameters, curve: Hyperparameters
) -> bool:
    """Return whether `line` predicts as well as `curve`, by leave-one-out error.

    The likelihood is unsuitable, because heteroscedastic noise makes it favour overfitting.
    """

    def compute_error_ratio(rows: Rows) -> float:
        errors = [compute_loo_mse(optimizer.model, rows, params) for params in (line, curve)]
        return errors[0] / max(errors[1], 1e-300)

    n = len(optimizer.rows)
    if n > MAX_SEARCH_ROWS and compute_error_ratio(optimizer.rows.subsample(_SAMPLE_ROWS)) > 2:
        return False  # A subsample decides the clear cases.
    optimism = 2 * min(len(optimizer.lower_bounds), _MAX_FREE_PARAMETERS) / n  # As in AIC.
    return compute_error_ratio(optimizer.rows) < 1 + optimism


def compute_loo_mse(model: Model, rows: Rows, params: Hyperparameters) -> float:
    """Return the leave-one-unit-out MSE, weighted by precision if `rows` has error bars."""
    residual = Posterior(model, rows, params).cross_validate_units(np.arange(len(rows))).residual
    return rows.compute_mse(residual)
