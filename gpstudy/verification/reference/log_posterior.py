"""The intended log posterior of the hyperparameters, and points at which to check a model."""

import copy
from functools import cached_property

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.threads import create_block_executor
from gpstudy.core.validation import Array
from gpstudy.inference.collapsed_density import CollapsedDensity
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.inference.laplace import LatentProblem
from gpstudy.inference.modes import LaplaceApproximation, estimate_prior_scale, find_modes
from gpstudy.maths.problem import Problem
from gpstudy.maths.solvers.selection import build_exact_solver
from gpstudy.verification.options import ProblemFactory

# With fewer rows the time goes to Python code, which holds the GIL.
_MIN_THREADED_ROWS = 300

# The ends of a 90% interval, in standard deviations.
_INTERVAL_HALF_WIDTH = 1.645
_MAX_DIRECTIONS = 4
_MAX_OPTIMIZED_VARIABLES = 40


class LogPosterior:
    """The model's log prior plus the problem's log evidence, at rows of unconstrained points.

    With `sigma=None` it is the prior alone. It is −∞ where the problem cannot be built or solved.
    """

    def __init__(self, priors: HyperparameterPrior, problem_factory: ProblemFactory) -> None:
        self.priors, self.problem_factory = priors, problem_factory
        self.initial_problem = problem_factory(priors.compute_values(priors.start))
        self._uses_data = self.initial_problem.sigma is not None
        if self._uses_data:
            self.initial_problem.require_y()

    def require_no_noise(self) -> None:
        """Raise `InputError` if the problem has a σ, which a stated likelihood would replace."""
        if self.initial_problem.sigma is not None:
            raise InputError("likelihood states the noise, so the problem must have sigma=None")

    def drop_likelihood(self) -> "LogPosterior":
        prior = copy.copy(self)
        prior._uses_data = False
        return prior

    def __call__(self, points: Array) -> Array:
        return np.nan_to_num(self._compute_log_density(points), nan=-np.inf, neginf=-np.inf)

    @cached_property
    def density(self) -> CollapsedDensity:
        """The same function for the collapsed sampler, with no latent values left to draw."""
        return CollapsedDensity(
            lambda points: LatentProblem.from_log_density(self._compute_log_density(points)),
            self.priors.start,
        )

    def _compute_log_density(self, points: Array) -> Array:
        """Return the log posterior, with NaN where the problem cannot be built or solved."""
        logp, values = self.priors(points)
        if not self._uses_data:
            return logp
        rows = np.flatnonzero(np.isfinite(logp))
        problems = (
            self._build_problem({name: v[row] for name, v in values.items()}) for row in rows
        )
        with create_block_executor() as pool:
            map_function = pool.map if self.initial_problem.n >= _MIN_THREADED_ROWS else map
            evidence = np.fromiter(map_function(_compute_log_evidence, problems), float, len(rows))
        result = np.full(len(points), -np.inf)
        result[rows] = logp[rows] + evidence
        return result

    def find_modes(self, rng: np.random.Generator, max_starts: int) -> list[LaplaceApproximation]:
        """Return at least one mode, by decreasing mass."""
        if modes := find_modes(self, self.priors, rng, max_starts):
            return modes
        raise InputError("the intended Problem cannot be solved anywhere that its priors allow")

    def _build_problem(self, values: dict[str, Array]) -> Problem | None:
        try:
            return self.problem_factory(values)
        except InputError:
            return None


def _compute_log_evidence(problem: Problem | None) -> float:
    if problem is None:
        return np.nan
    try:
        solver = build_exact_solver(
            problem.gram_matrix, (problem.require_sigma() / problem.rho) ** 2, repeated=True
        )
        return solver.log_evidence(problem.centre_y(), problem.rho)
    except (InputError, np.linalg.LinAlgError):
        return np.nan


def select_check_points(log_posterior: LogPosterior, seed: int) -> Array:
    """Return the posterior mode, and points near the ends of each variable's 90% interval."""
    start, rng = log_posterior.priors.start, np.random.default_rng(seed)
    if not len(start):
        return start[None]
    if len(start) > _MAX_OPTIMIZED_VARIABLES:
        shifts = (
            estimate_prior_scale(log_posterior.priors) * rng.standard_normal((2, len(start))) / 2
        )
        return np.vstack([start, start + shifts, start - shifts])
    mode, log_density, covariance = log_posterior.find_modes(rng, max_starts=1)[0]
    sd = np.sqrt(covariance.diagonal())
    # One variable moves by its sd, and the others follow to their conditional means.
    directions = covariance / sd[:, None]
    if len(mode) > _MAX_DIRECTIONS:
        directions = (
            rng.choice([-1.0, 1.0], (_MAX_DIRECTIONS, len(mode))) @ np.linalg.cholesky(covariance).T
        )
        directions /= np.abs(directions / sd).max(axis=1, keepdims=True)
    shifts = _INTERVAL_HALF_WIDTH * np.vstack([directions, -directions])
    threshold = log_density - len(mode) * _INTERVAL_HALF_WIDTH**2 / 2 - 1
    for _ in range(8):  # A skewed posterior falls faster on one side.
        too_far = ~(log_posterior(mode + shifts) > threshold)
        if not too_far.any():
            break
        shifts[too_far] *= 0.6
    return np.vstack([mode, mode + shifts[~too_far]])
