"""Tuning a large table by Fisher scoring, on sampled rows given their nearest neighbours."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model.likelihood import (
    Evaluation,
    Likelihood,
    LogParameters,
)
from gpstudy.fitting.model.specification import MAX_LENGTH, Hyperparameters, Model
from gpstudy.fitting.tuning.optimizer import Optimizer
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.solvers.interface import Variances, compute_normal_log_density
from gpstudy.maths.solvers.vecchia import conditionals
from gpstudy.maths.solvers.vecchia.evidence import SampledRows, SampledSolver

# Starting points and kernels are compared on the smaller sample, and refined on the larger one.
_SEARCH_ROWS = 2000
_FINAL_ROWS = 8000
# Each feature, such as a level of a category, adds this many rows to a sample.
_ROWS_PER_FEATURE = 2
# Scoring stops when a step is expected to gain less log density than this.
_SEARCH_TOLERANCE = 0.3
_FINAL_TOLERANCE = 0.05
# Neighbours are searched again if a ratio of two lengths has changed by more than this logarithm,
# unless the last optimisation gained less log density than this.
_MAX_METRIC_CHANGE = 0.3
_MIN_ROUND_GAIN = 5.0
_MAX_ROUNDS = 4
# The log evidence that another kernel must gain.
_KERNEL_PENALTY = 3.0
# Each sequence leads away from the default smoothness, and is followed while the evidence rises.
_KERNEL_SEQUENCES = (("matern32", "matern12"), ("rbf",))
# A kernel is weak if omitting it multiplies the mean squared error by less than this.
_MAX_WEAK_ERROR_RATIO = 1.2
# Errors are compared on the rows that have at least this fraction of all rows as predecessors.
_LATE_FRACTION = 0.25


class _SampledLikelihood(Likelihood):
    """The likelihood of the sampled rows. `select_rows` must be called first."""

    sample: SampledRows
    has_curvature = True

    def select_rows(self, log_params: LogParameters, count: int) -> None:
        """Sample `count` rows, and find their neighbours at the lengthscales of `log_params`."""
        params, inputs = self.to_hyperparameters(log_params, np.nan), self._inputs
        if params.lengths is None:
            lengths = conditionals.estimate_lengths(self._fixed_kernel, inputs)
        else:
            lengths = params.lengths[self.model.design.length_indices]
        units = self.rows.units if self.sizes["shared_noise"] else None
        count += _ROWS_PER_FEATURE * self._features.shape[1]
        self.sample = SampledRows(inputs, lengths, count, units)

    def __call__(self, log_params: LogParameters, gradient: bool = True) -> Evaluation:
        solver, evaluation = self._solve(log_params)
        return self._differentiate(log_params, solver, evaluation) if gradient else evaluation

    def compute_mse(self, log_params: LogParameters) -> float:
        """Return the MSE of the sampled rows whose neighbours are about as near as a new row's."""
        is_late = self.sample.ranks >= _LATE_FRACTION * len(self.rows)
        errors = self._solve(log_params)[0].compute_errors(self._y)[is_late]
        return self.rows.take(self.sample.rows[is_late]).compute_mse(errors)

    def _solve(self, log_params: LogParameters) -> tuple[SampledSolver, Evaluation]:
        params, design = self.to_hyperparameters(log_params, np.nan), self.model.design
        error_bars = np.broadcast_to(0.0, len(self.rows))
        if self.rows.noise is not None:
            rho = self._resolve_rho_with_error_bars(log_params, params)
            error_bars = (self.rows.noise / rho) ** 2
        kernel: conditionals.RadialForm | Kernel = self._fixed_kernel
        if params.lengths is not None:
            lengths = params.lengths[design.length_indices]
            kernel = conditionals.RadialForm(self.model.fixed.evaluate_profile, lengths)
        variances = Variances(params.row_noise, params.shared_noise, error_bars, params.weights)
        solver = SampledSolver(
            self.sample, kernel, variances, self._features, design.feature_block_indices
        )
        quadratic, log_determinant = solver.compute_evidence_terms(self._y)
        n = len(self.sample)
        if self.rows.noise is None:
            rho = self.model.fixed.resolve_rho(params.row_noise, quadratic, n)
        value = compute_normal_log_density(quadratic, log_determinant, rho, n)
        return solver, Evaluation(value, rho)

    def _differentiate(
        self, log_params: LogParameters, solver: SampledSolver, evaluation: Evaluation
    ) -> Evaluation:
        """Convert the derivatives of `solver` to θ, by the Jacobian of its parameters."""
        gradient, information = solver.differentiate_evidence(self._y, evaluation.rho)
        fixed, size = self.model.fixed, sum(self.sizes.values())
        # Each field holds the rows of the identity matrix that select it from θ.
        identity = self.split(np.eye(size))
        lengths = identity.lengths
        if len(lengths):
            lengths = lengths[self.model.design.length_indices]
        noises = [identity.row_noise.sum(axis=0), identity.shared_noise.sum(axis=0)]
        jacobian = np.vstack([lengths, *noises, np.zeros((2, size)), identity.weights])
        # ρ scales all variances but those of the error bars.
        rho_direction = np.full(len(jacobian), 2.0)
        rho_direction[: len(lengths) + 3] = [0] * (len(lengths) + 2) + [-2]
        if fixed.rho:
            rho_slopes = np.zeros(size)
        elif fixed.sigma:
            rho_slopes = -noises[0] / 2
        elif log_params.rho.size:
            rho_slopes = identity.rho[0]
        else:  # ρ is profiled out, so it follows the other parameters.
            coupling = information @ rho_direction
            rho_slopes = -coupling @ jacobian / (coupling @ rho_direction)
        jacobian += np.outer(rho_direction, rho_slopes)
        curvature = jacobian.T @ information @ jacobian
        return evaluation._replace(gradient=self.split(gradient @ jacobian), curvature=curvature)

    @cached_property
    def _inputs(self) -> Array:
        return self.model.design.compute_coordinates(self.rows.X)

    @cached_property
    def _features(self) -> sparse.csr_array:
        return self.model.design.build_sparse_features(self.rows.X)

    @cached_property
    def _fixed_kernel(self) -> Kernel:
        return self.model.build_base_kernel()


class NeighbourOptimizer(Optimizer):
    """An optimizer that searches the neighbours again as the lengthscales change.

    `compute_cost` uses the last neighbours. At first, those are for equal lengthscales.
    """

    likelihood_type = _SampledLikelihood
    likelihood: _SampledLikelihood

    def __init__(
        self, model: Model, rows: Rows, source: "NeighbourOptimizer | None" = None
    ) -> None:
        """`source` is an optimizer on the same rows and design, whose neighbours are reused."""
        super().__init__(model, rows)
        lower_bounds = self.likelihood.split(self.lower_bounds).lengths  # A view of the bound.
        lower_bounds[:] = np.minimum(lower_bounds, -np.log(3 * len(rows)))
        self._selection: tuple[Array, int] | None = None
        if source is None:
            self.select_rows(self.build_vector(1, 1, 1), _SEARCH_ROWS)
        else:
            self.likelihood.sample, self._selection = source.likelihood.sample, source._selection

    def select_rows(self, theta: Array, count: int) -> bool:
        """Search the neighbours of `count` rows at `theta`. Return False if the last ones serve."""
        log_params = self.likelihood.split(theta)
        if self._selection is not None and self._selection[1] == count:
            changes = log_params.lengths - self._selection[0]
            if not changes.size or np.ptp(changes) <= _MAX_METRIC_CHANGE:
                return False
        self.likelihood.select_rows(log_params, count)
        self._selection = log_params.lengths.copy(), count
        return True

    def find_mode(self, start: Array, count: int, tolerance: float) -> tuple[float, Array]:
        """Return the cost and θ from alternating a search for neighbours with `minimize_cost`."""
        theta = np.clip(start, self.lower_bounds, self.upper_bounds)
        self.select_rows(theta, count)
        for round_number in range(1, _MAX_ROUNDS + 1):
            first_cost, cost, theta = self.run_scoring(theta, tolerance)
            is_final = first_cost - cost < _MIN_ROUND_GAIN or round_number == _MAX_ROUNDS
            if is_final or not self.select_rows(theta, count):
                break
        return cost, theta

    def compute_mse(self, theta: Array) -> float:
        return self.likelihood.compute_mse(self.likelihood.split(theta))


class Mode(NamedTuple):
    """A local minimum of the cost, on the neighbours that `optimizer` holds."""

    optimizer: NeighbourOptimizer
    cost: float
    theta: Array

    def has_weak_kernel(self) -> bool:
        """Return whether the lengths are tuned, and a constant kernel predicts about as well."""
        constant = self.optimizer.likelihood.split(self.theta.copy())
        if not constant.lengths.size:
            return False
        constant.lengths[:] = np.log(MAX_LENGTH)
        constant_mse = self.optimizer.compute_mse(np.concatenate(constant))
        return constant_mse < _MAX_WEAK_ERROR_RATIO * self.optimizer.compute_mse(self.theta)

    def allows_lengths(self, params: Hyperparameters) -> bool:
        """Return whether the lengths of `params` lose no more likelihood than true ones would."""
        other = NeighbourOptimizer(self.optimizer.model, self.optimizer.rows, self.optimizer)
        start, likelihood = other.to_vector(params), other.likelihood
        for bound in (other.lower_bounds, other.upper_bounds):
            likelihood.split(bound).lengths[:] = likelihood.split(start).lengths
        value, best = (
            likelihood(likelihood.split(theta), gradient=False).value
            for theta in (other.minimize_cost(start, _SEARCH_TOLERANCE)[1], self.theta)
        )
        return value > best - len(self.theta) / 2


def find_best_mode(optimizer: NeighbourOptimizer, starts: list[Array]) -> Mode:
    """Return the best mode that `starts` lead to, with another kernel if the model allows that."""
    model, rows, modes = optimizer.model, optimizer.rows, []
    for start in starts:
        candidate = NeighbourOptimizer(model, rows, optimizer)
        modes.append(Mode(candidate, *candidate.find_mode(start, _SEARCH_ROWS, _SEARCH_TOLERANCE)))
    best = min(modes, key=lambda mode: mode.cost)
    final = NeighbourOptimizer(model, rows, best.optimizer)
    final.select_rows(best.theta, _FINAL_ROWS)
    theta = best.theta
    if model.selects_kernel and model.has_priors and model.length_count:
        final, theta = _select_kernel(best, final)
    return Mode(final, *final.find_mode(theta, _FINAL_ROWS, _FINAL_TOLERANCE))


def _select_kernel(default: Mode, final: NeighbourOptimizer) -> tuple[NeighbourOptimizer, Array]:
    """Return `final` with the best kernel, and its θ.

    Another kernel must gain evidence over `default`, and lower the error on the larger sample of
    `final`. On real tables, the evidence alone often favours too rough a kernel.
    """
    model, rows = final.model, final.rows
    best, best_mse = default, final.compute_mse(default.theta)
    for names in _KERNEL_SEQUENCES:
        previous = default
        for name in names:
            other = replace(model, fixed=model.fixed._replace(kernel=name))
            optimizer = NeighbourOptimizer(other, rows, default.optimizer)
            candidate = Mode(optimizer, *optimizer.minimize_cost(previous.theta, _SEARCH_TOLERANCE))
            if candidate.cost >= previous.cost:
                break
            previous = candidate
            if candidate.cost + _KERNEL_PENALTY < default.cost:
                mse = NeighbourOptimizer(other, rows, final).compute_mse(candidate.theta)
                if mse < best_mse:
                    best, best_mse = candidate, mse
        if best is not default:
            break
    return NeighbourOptimizer(best.optimizer.model, rows, final), best.theta
