"""Local optimisation of the hyperparameters' posterior density, by L-BFGS-B or Fisher scoring."""

import numpy as np
from scipy import optimize

from gpstudy.core.threads import limit_threads_if_small
from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model.likelihood import Evaluation, Likelihood, LogParameters
from gpstudy.fitting.model.priors import compute_prior_curvature, compute_prior_penalty
from gpstudy.fitting.model.specification import MAX_LENGTH, Hyperparameters, Model
from gpstudy.fitting.tuning import scoring
from gpstudy.maths.spectrum import compute_min_ridge

_MIN_LENGTH = 1e-4
_MAX_WEIGHT = 1e4
_FIRST_STEP = 0.3
# Optimisation stops when a step increases the log density by less than this.
DEFAULT_TOLERANCE = 5e-4
_TOLERANCE_WITHOUT_PRIORS = 1e-7


class Optimizer:
    """Minimises the cost, the negative log posterior on `rows`, over the parameter vector θ."""

    likelihood_type = Likelihood

    def __init__(self, model: Model, rows: Rows) -> None:
        self.model = model
        self.rows = rows
        self.likelihood = self.likelihood_type(model, rows)
        min_noise = 10 * compute_min_ridge(len(rows))
        max_weight = _MAX_WEIGHT
        if model.fixed.lam:  # A fixed ridge must stay above rounding error.
            relative = model.fixed.lam / self.likelihood.kernel_variance
            max_weight = np.clip(relative / min_noise, 1e-6, max_weight)
        self.lower_bounds = self.build_vector(_MIN_LENGTH, 1e-8, min_noise, rho=1e-6)
        self.upper_bounds = self.build_vector(MAX_LENGTH, max_weight, 1e4 * len(rows), rho=1e4)

    def fix_lengths(self, length: float) -> None:
        """Fix all lengthscales at `length`, by setting both of their bounds to it."""
        for bound in (self.lower_bounds, self.upper_bounds):
            log_params = self.likelihood.split(bound)  # Views of the bound.
            log_params.lengths[:] = log_params.common_length[:] = np.log(length)

    def compute_cost(self, theta: Array) -> float:
        log_params = self.likelihood.split(theta)
        prior = compute_prior_penalty(log_params)[0] if self.model.has_priors else 0.0
        return prior - self.likelihood(log_params, gradient=False).value

    def minimize_cost(
        self, start: Array, tolerance: float = DEFAULT_TOLERANCE
    ) -> tuple[float, Array]:
        """Return the cost and θ at the local minimum that is reached from `start`.

        Without priors, L-BFGS-B uses a smaller tolerance than `tolerance`.
        """
        if not start.size:
            return 0.0, start
        if self.likelihood.has_curvature:
            return self.run_scoring(start, tolerance)[1:]
        n = len(self.rows)
        if not self.model.has_priors:
            # For large n, the likelihood has rounding errors near 1e-5.
            tolerance = _TOLERANCE_WITHOUT_PRIORS if n <= 1000 else 2e-5
        start = np.clip(start, self.lower_bounds, self.upper_bounds)
        first_cost, first_gradient = self.compute_cost_and_gradient(start)
        # The first step of L-BFGS-B equals the gradient, so scaling the cost sets its length.
        cost_scale = max(float(np.linalg.norm(first_gradient)), 1.0) / _FIRST_STEP

        def compute_scaled_cost(theta: Array) -> tuple[float, Array]:
            if np.array_equal(theta, start):
                return 0.0, first_gradient / cost_scale
            cost, gradient = self.compute_cost_and_gradient(theta)
            return (cost - first_cost) / cost_scale, gradient / cost_scale

        with limit_threads_if_small(n):
            result = optimize.minimize(
                compute_scaled_cost,
                start,
                jac=True,
                method="L-BFGS-B",
                bounds=optimize.Bounds(self.lower_bounds, self.upper_bounds),
                options={"ftol": tolerance / cost_scale, "gtol": 1e-3 / cost_scale, "maxcor": 30},
            )
        return first_cost + cost_scale * result.fun, result.x

    def run_scoring(self, start: Array, tolerance: float) -> tuple[float, float, Array]:
        """Return the cost at `start`, and the cost and θ after Fisher scoring."""
        bounds = self.lower_bounds, self.upper_bounds
        return scoring.run_scoring(self._differentiate_cost, start, bounds, tolerance)

    def refine(self, start: Hyperparameters) -> Array:
        """Return θ at the local minimum that is reached from `start`."""
        return self.minimize_cost(self.to_vector(start))[1]

    def select_starts(self, grid: list[Array], count: int) -> list[Array]:
        """Split `grid` into `count` ranges, and return the point of lowest cost in each."""
        points = np.clip(grid, self.lower_bounds, self.upper_bounds)
        costs = np.array([self.compute_cost(theta) for theta in points])
        ranges = np.array_split(np.arange(len(points)), count)
        return [points[indices[np.argmin(costs[indices])]] for indices in ranges]

    def prefer_pure_noise(self, theta: Array, cost: float | None = None) -> Array:
        """Return the pure-noise model if it fits as well as `theta`, whose `cost` may be known.

        Without priors, a lengthscale far below the row spacing has the same likelihood as noise.
        """
        if self.model.has_priors:
            return theta
        noise = self.build_vector(1, 1, 1e4 * len(self.rows))
        noise = np.clip(noise, self.lower_bounds, self.upper_bounds)
        cost = self.compute_cost(theta) if cost is None else cost
        return noise if self.compute_cost(noise) <= cost + 1e-3 else theta

    def to_hyperparameters(self, theta: Array) -> Hyperparameters:
        log_params = self.likelihood.split(theta)
        rho = self.model.fixed.rho or self.likelihood(log_params, gradient=False).rho
        return self.likelihood.to_hyperparameters(log_params, rho)

    def to_vector(self, params: Hyperparameters) -> Array:
        """Return θ for `params`, which may have been tuned on other rows."""
        variance = self.likelihood.kernel_variance
        log_params = self.likelihood.fill_parameters(
            row_noise=np.log(params.row_noise / variance),
            shared_noise=np.log((params.shared_noise or params.row_noise) / variance),
            rho=np.log(params.rho * np.sqrt(variance) / (self.rows.y.std() or 1.0)),
        )
        log_params.weights[:] = np.log(params.weights / variance)
        if params.lengths is not None:
            log_params.lengths[:] = np.log(params.lengths / self.model.design.length_units)
            log_params.common_length[:] = np.median(log_params.lengths)
        return np.clip(np.concatenate(log_params), self.lower_bounds, self.upper_bounds)

    def compute_cost_and_gradient(self, theta: Array) -> tuple[float, Array]:
        log_params = self.likelihood.split(theta)
        return self._add_prior(log_params, self.likelihood(log_params))

    def _differentiate_cost(self, theta: Array) -> scoring.Derivatives:
        log_params = self.likelihood.split(theta)
        evaluation = self.likelihood(log_params)
        assert evaluation.curvature is not None
        prior_curvature = compute_prior_curvature(log_params) if self.model.has_priors else 0
        cost, gradient = self._add_prior(log_params, evaluation)
        return scoring.Derivatives(cost, gradient, evaluation.curvature + prior_curvature)

    def _add_prior(self, log_params: LogParameters, evaluation: Evaluation) -> tuple[float, Array]:
        """Return the cost and its gradient, from an `evaluation` of the likelihood."""
        assert evaluation.gradient is not None
        value, gradient = evaluation.value, np.concatenate(evaluation.gradient)
        if not self.model.has_priors:
            return -value, -gradient
        prior, prior_gradient = compute_prior_penalty(log_params)
        return prior - value, np.concatenate(prior_gradient) - gradient

    def build_vector(self, length: float, weight: float, noise: float, rho: float = 1.0) -> Array:
        """Return θ with equal lengthscales, equal weights and equal noise variances."""
        log_params = self.likelihood.fill_parameters(
            lengths=np.log(length),
            common_length=np.log(length),
            weights=np.log(weight),
            row_noise=np.log(noise),
            shared_noise=np.log(noise),
            rho=np.log(rho),
        )
        return np.concatenate(log_params)
