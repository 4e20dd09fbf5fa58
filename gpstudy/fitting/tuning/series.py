"""Linear-time tuning on all rows of a long series, where a subsample would miss short scales."""

from dataclasses import replace

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, Rows, subsample_indices
from gpstudy.fitting.model.likelihood import Evaluation, Likelihood, LogParameters
from gpstudy.fitting.model.specification import Hyperparameters, Model
from gpstudy.fitting.tuning.optimizer import Optimizer
from gpstudy.maths.solvers import selection
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import ExactPath, compute_normal_log_density

# The initial search uses a sample of this many runs of adjacent rows.
_RUN_COUNT = 24
_RUN_ROWS = 250
_SCAN_STEP = np.log(3)
_SCANNED_RIDGES = (1e-3, 0.05, 2)
_DIFFERENCE_STEP = 1e-6
# The filter's time grows with the square of the features, so more are tuned by nearest neighbours.
_MAX_FEATURES = 64


def select_series_rows(model: Model, rows: Rows) -> Rows | None:
    """Return the rows to tune on in linear time, or None if no such solver applies.

    The state-space solver cannot represent noise shared within a unit, so it gets one row per unit.
    """
    if len(model.design.feature_block_indices) > _MAX_FEATURES or not _can_tune_on_all(model, rows):
        return None
    first_of_unit = np.unique(rows.units, return_index=True)[1]
    if len(first_of_unit) == len(rows) or not model.has_priors:
        return rows
    if len(rows) <= selection.EXACT_PATH_ROWS:
        return None
    single = rows.take(first_of_unit)
    return single if _can_tune_on_all(model, single) else None


def _can_tune_on_all(model: Model, rows: Rows) -> bool:
    """Return whether the solver takes all `rows` without forming a dense matrix."""
    return _select_path(model, rows).count_affordable_rows(dense_row_limit=0) == len(rows)


def tune_series(model: Model, rows: Rows, start: Hyperparameters | None = None) -> Hyperparameters:
    """Tune `model` on the result of `select_series_rows`, from `start` if it is given."""
    rows = rows.take(_select_path(model, rows).get_row_order())
    optimizer = _SeriesOptimizer(model, rows)
    if start is not None:
        theta = optimizer.refine(start)
    elif not optimizer.lower_bounds.size:
        theta = optimizer.lower_bounds
    elif len(rows) <= 2 * _RUN_COUNT * _RUN_ROWS:
        theta = optimizer.find_best_mode()
    else:
        starts = []
        for indices in _select_samples(len(rows)):
            sample = _SeriesOptimizer(model, rows.take(indices))
            starts.append(optimizer.to_vector(sample.to_hyperparameters(sample.find_best_mode())))
        theta = optimizer.minimize_cost(min(starts, key=optimizer.compute_cost))[1]
    return optimizer.to_hyperparameters(optimizer.prefer_pure_noise(theta))


def _select_samples(n: int) -> list[Indices]:
    """Return runs of adjacent rows, for short lengthscales, and random rows, for long ones."""
    starts = np.linspace(0, n - _RUN_ROWS, _RUN_COUNT).astype(int)
    runs = np.add.outer(starts, np.arange(_RUN_ROWS)).ravel()
    return [runs, np.sort(subsample_indices(n, len(runs)))]


def _select_path(model: Model, rows: Rows) -> ExactPath:
    """Select the solver, which does not depend on the values of the hyperparameters."""
    lengths = np.ones(model.length_count) if model.length_count else None
    weights = np.ones(model.design.feature_block_count)
    kernel = model.build_kernel(Hyperparameters(0.0, 1.0, lengths, weights, 1.0))
    return selection.select_exact_path(GramMatrix(kernel, rows.X))


class _SeriesLikelihood(Likelihood):
    """The likelihood by the selected exact solver, with a forward-difference gradient."""

    has_curvature = False

    def __init__(self, model: Model, rows: Rows) -> None:
        super().__init__(model, rows)
        self._path = _select_path(model, rows)

    def __call__(self, log_params: LogParameters, gradient: bool = True) -> Evaluation:
        evaluation = self._evaluate(log_params)
        if not gradient:
            return evaluation
        theta = np.concatenate(log_params)
        perturbed = theta + _DIFFERENCE_STEP * np.eye(len(theta))
        values = np.array([self._evaluate(self.split(point)).value for point in perturbed])
        return evaluation._replace(
            gradient=self.split((values - evaluation.value) / _DIFFERENCE_STEP)
        )

    def _evaluate(self, log_params: LogParameters) -> Evaluation:
        params, n = self.to_hyperparameters(log_params, np.nan), len(self.rows)
        ridge: float | Array = params.row_noise
        if self.rows.noise is not None:
            rho = self._resolve_rho_with_error_bars(log_params, params)
            ridge = params.row_noise + (self.rows.noise / rho) ** 2
        path = self._path.with_gram(self._path.gram.with_kernel(self.model.build_kernel(params)))
        quadratic, log_determinant = path.factorize(ridge).compute_evidence_terms(self._y)
        if self.rows.noise is None:
            rho = self.model.fixed.resolve_rho(params.row_noise, quadratic, n)
        return Evaluation(compute_normal_log_density(quadratic, log_determinant, rho, n), rho)


class _SeriesOptimizer(Optimizer):
    """An optimizer for sorted rows, which allows lengthscales down to a tenth of their spacing."""

    likelihood_type = _SeriesLikelihood

    def __init__(self, model: Model, rows: Rows) -> None:
        super().__init__(model, replace(rows, units=np.arange(len(rows))))
        self._spacing = 0.0
        if model.length_count:
            x = model.design.compute_coordinates(rows.X)[:, 0]
            gaps = np.diff(x) / model.design.length_units
            self._spacing = np.log(np.median(gaps[gaps > 0])) if gaps.any() else 0.0
            lower_bounds = self.likelihood.split(self.lower_bounds).lengths  # A view of the bound.
            lower_bounds[:] = np.minimum(lower_bounds, self._spacing - np.log(10))

    def find_best_mode(self) -> Array:
        """Return the best θ among the modes at long, medium and short lengthscales."""
        lengths = np.exp(np.arange(1, min(self._spacing, 0), -_SCAN_STEP))
        grid = [
            self.build_vector(length, 1, ridge) for length in lengths for ridge in _SCANNED_RIDGES
        ]
        modes = map(self.minimize_cost, self.select_starts(grid, 3))
        return min(modes, key=lambda mode: mode[0])[1]
