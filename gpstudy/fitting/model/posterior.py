"""The posterior of a model on its training rows, at fixed hyperparameters."""

from functools import cached_property

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices, Rows
from gpstudy.fitting.model.specification import Hyperparameters, Model
from gpstudy.maths.kernels.evaluation import evaluate_diagonal, evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.solvers import selection
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import LeaveOneOut, RidgePath, Solver
from gpstudy.maths.spectrum import compute_min_ridge

_NO_UNIT = -1


class SharedNoiseKernel(sk.Kernel):  # type: ignore[misc]
    """`inner`, plus `shared_noise` between rows whose unit, the last input column, is equal."""

    def __init__(self, inner: Kernel, shared_noise: float) -> None:
        self.inner = inner
        self.shared_noise = shared_noise

    def __call__(self, X: Array, Y: Array | None = None) -> Array:
        other = X if Y is None else Y
        K = evaluate_kernel(self.inner, X[:, :-1], None if other is X else other[:, :-1])
        same_unit = (X[:, -1:] == other[:, -1]) & (other[:, -1] != _NO_UNIT)
        return np.asarray(K + self.shared_noise * same_unit)

    def diag(self, X: Array) -> Array:
        shared = self.shared_noise * (X[:, -1] != _NO_UNIT)
        return np.asarray(evaluate_diagonal(self.inner, X[:, :-1]) + shared)

    def is_stationary(self) -> bool:
        return False


class Posterior:
    """The Gaussian process posterior. Variances are in units of ρ².

    Attributes
    ----------
    gram, targets
        The Gram matrix, including any noise that a unit's rows share, and the centred targets.
    ridge : float
        The mean over the rows of their independent noise, including error bars.
    is_small : bool
        Whether n × n matrices are affordable. Shared noise and `leave_units_out` need them.
    solver : Solver
        It is built on first use unless one was assigned, and again after unpickling.
    """

    def __init__(self, model: Model, rows: Rows, params: Hyperparameters) -> None:
        self.rows = rows
        self.kernel = model.build_kernel(params)
        self.is_small = len(rows) <= selection.EXACT_PATH_ROWS
        if not self.is_small:
            params = params._replace(row_noise=params.lam, shared_noise=0.0)
        self.gram = GramMatrix(self.kernel, rows.X)
        if params.shared_noise:
            kernel = SharedNoiseKernel(self.kernel, params.shared_noise)
            self.gram = GramMatrix(kernel, np.column_stack([rows.X, rows.units]))
        self._prefers_exact_path = model.criterion == "loo" or model.ridges is not None
        if not model.fixed.lam:
            # A ridge that was tuned on fewer rows can be below the rounding error on all rows.
            min_ridge = 2 * compute_min_ridge(selection.compute_solved_trace(self.gram))
            params = params._replace(row_noise=max(params.row_noise, min_ridge))
        self.params = params
        self.targets = rows.y - params.mean
        self.ridge = params.row_noise
        self._ridge_factors: Array | None = None
        if rows.noise is not None:
            ridges = params.row_noise + (rows.noise / params.rho) ** 2
            self.ridge = float(ridges.mean())
            self._ridge_factors = ridges / self.ridge
        # An approximation depends on this value. It stays fixed when a fit changes `ridge`.
        self._path_ridge = self.ridge

    def __getstate__(self) -> dict[str, object]:
        """Omit the solver and the path, whose factorizations can be n × n."""
        return {name: value for name, value in vars(self).items() if name not in ("solver", "path")}

    @property
    def lam(self) -> float:
        """The total noise variance of an average row."""
        return self.ridge + self.params.shared_noise

    @cached_property
    def path(self) -> RidgePath:
        return selection.select_ridge_path(
            self.gram, self.targets, self._path_ridge, self._ridge_factors, self._prefers_exact_path
        )

    @property
    def solves_by_path(self) -> bool:
        """Whether `path` is as accurate as `solver`. If not, it only serves the ridge curve."""
        is_spectral = len(self.rows) <= selection.count_spectral_rows(self._prefers_exact_path)
        return is_spectral or not self.is_small or self.gram.is_long_series

    @cached_property
    def solver(self) -> Solver:
        if not self.is_small:
            return self.path.get_solver(self.ridge)
        factors = 1.0 if self._ridge_factors is None else self._ridge_factors
        return selection.build_exact_solver(self.gram, self.ridge * factors)

    def predict_mean(self, X: Array) -> Array:
        return self.params.mean + self.solver.compute_posterior_mean(
            self.targets, self._append_units(X)
        )

    def predict_variance(self, X: Array) -> Array:
        """Return the posterior variance of f at `X`, without noise."""
        return self.solver.compute_posterior_variance(self._append_units(X))

    def cross_validate_units(self, indices: Indices) -> LeaveOneOut:
        """Predict each unit in `indices` from all other units. `indices` must cover whole units."""
        indicators = np.zeros((len(self.rows), len(indices)))
        indicators[indices, np.arange(len(indices))] = 1
        inverse = self.solver.solve(indicators)
        return compute_block_loo(inverse[indices], self.targets @ inverse, self.rows.units[indices])

    def remove_unit_effects(self, loo_residual: Array) -> Array:
        """Return each row's leave-one-out residual for a prediction that is not told its unit.

        `loo_residual` includes the estimate of the unit's shared noise, which `predict_mean` omits.
        """
        if not self.params.shared_noise:
            return loo_residual
        labels, units = np.unique(self.rows.units, return_inverse=True)
        weights = self.solver.solve((units[:, None] == np.arange(len(labels))).astype(float))
        # Without row i, α = A⁻¹y changes by −A⁻¹eᵢ times that row's residual.
        unit_sums = (self.targets @ weights)[units] - loo_residual * weights[
            np.arange(len(units)), units
        ]
        return np.asarray(loo_residual + self.params.shared_noise * unit_sums)

    def _append_units(self, X: Array) -> Array:
        """Mark new inputs as belonging to no unit, if the kernel reads units."""
        return np.column_stack([X, np.full(len(X), _NO_UNIT)]) if self.params.shared_noise else X


def compute_block_loo(inverse: Array, alpha: Array, units: Indices) -> LeaveOneOut:
    """Return the leave-one-unit-out errors from `inverse` = A⁻¹ and `alpha` = A⁻¹y.

    The covariance of a unit's errors is the inverse of its diagonal block of A⁻¹.
    """
    residual, variance = LeaveOneOut.from_weights(alpha, inverse.diagonal())
    unit_labels, counts = np.unique(units, return_counts=True)
    for unit in unit_labels[counts > 1]:
        members = np.flatnonzero(units == unit)
        covariance = np.linalg.inv(inverse[np.ix_(members, members)])
        residual[members] = covariance @ alpha[members]
        variance[members] = covariance.diagonal()
    return LeaveOneOut(residual, variance)
