"""The intended posterior of the hyperparameters and f, under a stated likelihood."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.validation import EPS, Array
from gpstudy.inference.collapsed_density import CollapsedDensity, SamplingError
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.inference.importance_sampling import MAX_VARIABLES
from gpstudy.inference.laplace import LatentProblem, Likelihood, factorize_matrices
from gpstudy.maths.distributions import sample_row_indices
from gpstudy.maths.problem import Problem
from gpstudy.verification.options import LikelihoodFactory, ProblemFactory, VariableValues
from gpstudy.verification.reference.log_posterior import LogPosterior, select_check_points
from gpstudy.verification.reference.stated_likelihood import stack_distributions

# From f, with shape (block, draws, rows), and a stack per variable to the terms of log p(y | f).
type _TermFunction = Callable[[Array, VariableValues], Array]

# More rows are subsampled for the check points, which widens their range.
_MAX_CHECK_POINT_ROWS = 400


def select_stated_check_points(
    log_prior: LogPosterior, likelihood: LikelihoodFactory, seed: int
) -> Array:
    """Return the check points of the intended posterior, or if it has no mode, of `log_prior`."""
    priors, factory = log_prior.priors, log_prior.problem_factory
    if 0 < len(priors.start) <= MAX_VARIABLES:
        with suppress(InputError, SamplingError):
            posterior = StatedPosterior(priors, factory, likelihood, _MAX_CHECK_POINT_ROWS)
            return select_check_points(posterior, seed)
    return select_check_points(log_prior, seed)


class StatedPosterior(LogPosterior):
    """The model's log prior, plus the log evidence of the problem under `likelihood`.

    The latent values z are standard normal, and f = mean + Lz for the Cholesky factor L of the
    prior covariance. Raises `SamplingError` unless the likelihood has one term per row.
    """

    def __init__(
        self,
        priors: HyperparameterPrior,
        problem_factory: ProblemFactory,
        likelihood: LikelihoodFactory,
        max_row_count: int,
    ) -> None:
        super().__init__(priors, problem_factory)
        problem, self._likelihood = self.initial_problem, likelihood
        self._y, self._rows = problem.require_y(), sample_row_indices(problem.n, max_row_count)
        # The finite-difference step is small on a link's scale, and on that of f.
        self._step = 1e-3 * min(1.0, problem.rho * np.sqrt(problem.gram_matrix.diagonal.mean()))
        self._compute_terms = self._select_term_function()

    def __call__(self, points: Array) -> Array:
        return self.density(points)

    @cached_property
    def density(self) -> CollapsedDensity:
        return CollapsedDensity(self._build_latent_problem, self.priors.start, len(self._rows) ** 2)

    def factorize_prior(self, problem: Problem) -> Array:
        """Return L. A jitter at the level of rounding error lets K be singular."""
        gram = problem.gram_matrix
        if len(self._rows) < problem.n:
            gram = gram.for_inputs(problem.X[self._rows])
        jitter = 100 * EPS * gram.diagonal.sum() * np.eye(len(self._rows))
        return np.asarray(problem.rho * factorize_matrices((gram.matrix + jitter)[None])[0])

    def _build_latent_problem(self, points: Array) -> LatentProblem:
        (logp, stacks), size = self.priors(points), len(self._rows)
        problems = [self.problem_factory(_select_row(stacks, row)) for row in range(len(points))]
        means = np.array([problem.prior_mean for problem in problems])
        roots = np.array([self.factorize_prior(problem) for problem in problems])

        def compute_terms(rows: Array) -> Array:
            f = np.repeat(means[:, None], rows.shape[1], axis=1)
            f[..., self._rows] = rows
            return self._compute_terms(f, stacks)[..., self._rows]

        def compute_slopes(rows: Array) -> Array:
            terms = compute_terms(np.hstack([rows + self._step, rows - self._step]))
            return np.asarray(np.subtract(*np.split(terms, 2, axis=1)) / (2 * self._step))

        likelihood = Likelihood(lambda rows: compute_terms(rows).sum(axis=2), compute_slopes, False)
        value = logp - size * np.log(2 * np.pi) / 2
        return LatentProblem(
            value,
            np.zeros((1, size)),
            np.eye(size)[None],
            means[:, self._rows],
            roots.mT,
            likelihood,
        )

    def _select_term_function(self) -> _TermFunction:
        """Return the form that takes the most values of f per call, and agrees with the plainest.

        SciPy takes a millisecond to create a distribution, and most functions broadcast.
        """
        rng, start = np.random.default_rng(0), self.priors.start
        stacks = self.priors(start + 0.1 * rng.standard_normal((3, len(start))))[1]
        f = self.initial_problem.prior_mean + 1e3 * self._step * rng.random((3, 4, len(self._y)))
        expected = self._compute_by_draw(f, stacks)
        if expected.shape != f.shape:
            raise SamplingError(f"expected one likelihood term per row, got {expected.shape[2]}")
        for function in (self._compute_by_block, self._compute_by_point):
            with suppress(InputError, ValueError):
                if np.allclose(function(f, stacks), expected, rtol=1e-10, equal_nan=True):
                    return function
        return self._compute_by_draw

    def _evaluate_terms(self, f: Array, values: VariableValues) -> Array:
        y = np.broadcast_to(self._y, f.shape)
        terms: Array = stack_distributions([self._likelihood(f, values)], y).compute_logp()[0]
        return terms if f.ndim == 1 else terms.reshape(f.shape)

    def _compute_by_block(self, f: Array, stacks: VariableValues) -> Array:
        return self._evaluate_terms(f, {name: x[:, None, None] for name, x in stacks.items()})

    def _compute_by_point(self, f: Array, stacks: VariableValues) -> Array:
        return np.array([self._evaluate_terms(x, _select_row(stacks, i)) for i, x in enumerate(f)])

    def _compute_by_draw(self, f: Array, stacks: VariableValues) -> Array:
        return np.array(
            [
                [self._evaluate_terms(draw, _select_row(stacks, index)) for draw in draws]
                for index, draws in enumerate(f)
            ]
        )


def _select_row(stacks: VariableValues, index: int) -> VariableValues:
    return {name: stack[index] for name, stack in stacks.items()}
