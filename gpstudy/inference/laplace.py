"""The posterior of the latent values z, for a block of values of the hyperparameters θ.

Each array has a leading axis over the block, whose length is 1 if it does not depend on θ. A value
of θ at which the computation fails gets NaN, and does not affect the others.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from gpstudy.core.validation import Array
from gpstudy.inference.quadratic import DIFFERENCE_STEP

_MAX_ITERATIONS = 50
_MAX_HALVINGS = 30
# The squared length of the last Newton step, in posterior sds, above which the search has failed.
_MAX_FINAL_STEP = 1.0
# This share of the candidates for z comes from a Gaussian that gives the data this weight.
_WIDE_SHARE, _WIDE_DATA_WEIGHT = 0.25, 0.3


class Likelihood(NamedTuple):
    """A log likelihood that is a sum of functions of one entry of η each.

    Both functions take η with shape (block, draws, rows). `compute_logp` sums over the rows, and
    `compute_slopes` returns the derivative for each.
    """

    compute_logp: Callable[[Array], Array]
    compute_slopes: Callable[[Array], Array]
    is_quadratic: bool


class LatentProblem(NamedTuple):
    """The joint log density log p(θ, z, y), as a function of z.

    It is value + gradient·z − z·precision·z/2, plus `likelihood` at η = offset + z @ jacobian.
    """

    value: Array
    gradient: Array
    precision: Array
    offset: Array
    jacobian: Array
    likelihood: Likelihood

    @classmethod
    def from_log_density(cls, log_density: Array) -> "LatentProblem":
        """Return the problem with no latent values."""
        vector, matrix = np.empty((1, 0)), np.empty((1, 0, 0))
        likelihood = Likelihood(lambda rows: rows.sum(axis=2), lambda rows: rows, is_quadratic=True)
        return cls(log_density, vector, matrix, vector, matrix, likelihood)

    def compute_predictors(self, latent: Array) -> Array:
        """Return η for `latent` of shape (block, draws, size)."""
        return self.offset[:, None] + latent @ self.jacobian

    def compute_quadratic(self, latent: Array) -> Array:
        slopes = self.gradient[:, None] - latent @ self.precision / 2
        return np.asarray(self.value[:, None] + np.vecdot(slopes, latent))

    def compute_log_density(self, latent: Array) -> Array:
        logp = self.likelihood.compute_logp(self.compute_predictors(latent))
        return self.compute_quadratic(latent) + logp


class PredictorMoments(NamedTuple):
    """The mean and sd of each entry of η."""

    mean: Array
    sd: Array


class LatentDraws(NamedTuple):
    """One draw of z for each θ, chosen by weight among candidates from a proposal q.

    Attributes
    ----------
    log_density : (block,) array
        log p(θ, z, y) at the chosen `values`.
    log_weights : (block, candidates) array
        log p(θ, z, y)/q(z) of each candidate. The weights' mean is an unbiased estimate of p(θ, y).
    """

    values: Array
    log_density: Array
    log_weights: Array

    @property
    def log_evidence(self) -> Array:
        total = np.logaddexp.reduce(self.log_weights, axis=1)
        return np.asarray(total - np.log(self.log_weights.shape[1]))


class LatentGaussian(NamedTuple):
    """N(mean, precision⁻¹), which is the posterior of z if the likelihood is quadratic.

    `factor` is the lower Cholesky factor of `precision`.
    """

    problem: LatentProblem
    mean: Array
    precision: Array
    factor: Array

    def compute_log_evidence(self) -> Array:
        """Return log p(θ, y), or its Laplace approximation if the likelihood is not quadratic."""
        log_density = self.problem.compute_log_density(self.mean[:, None])
        return self._subtract_log_proposal(log_density, _compute_log_peak(self.factor))[:, 0]

    def compute_predictor_moments(self) -> PredictorMoments:
        """Return the moments of η at the block's first θ."""
        loadings = _solve_triangular(self.factor[:1], self.problem.jacobian[:1].mT)[0]
        mean = self.problem.compute_predictors(self.mean[:, None])[0, 0]
        return PredictorMoments(mean, np.linalg.norm(loadings, axis=1))

    def draw_latent(
        self, block_size: int, pair_count: int, rng: np.random.Generator
    ) -> LatentDraws:
        """Draw z exactly if possible, and otherwise choose among antithetic pairs of candidates."""
        if self.problem.likelihood.is_quadratic:
            steps = rng.standard_normal((block_size, 1, self.mean.shape[1]))
            shifts = _solve_triangular(self.factor, steps, transpose=True)
            log_proposals = _compute_log_peak(self.factor) - np.vecdot(steps, steps) / 2
        else:
            shifts, log_proposals = self._draw_defensively(block_size, pair_count, rng)
        candidates = self.mean[:, None] + shifts
        log_densities = self.problem.compute_log_density(candidates)
        log_weights = self._subtract_log_proposal(log_densities, log_proposals)
        # The Gumbel-max trick chooses with probability proportional to the weight.
        columns = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=1)
        chosen = np.arange(block_size), columns
        return LatentDraws(candidates[chosen], log_densities[chosen], log_weights)

    def _draw_defensively(
        self, block_size: int, pair_count: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return shifts from a mixture with a wider Gaussian, and the mixture's log density.

        Where the likelihood flattens, as it does for a count of zero, the posterior's tail is the
        prior's. The wider component keeps the weights there small.
        """
        prior_precision = self.problem.precision
        wide_precision = prior_precision + _WIDE_DATA_WEIGHT * (self.precision - prior_precision)
        wide_count = math.ceil(_WIDE_SHARE * pair_count)
        factors = self.factor, factorize_matrices(wide_precision)
        components = list(zip(factors, [pair_count - wide_count, wide_count], strict=True))
        shifts = np.hstack(
            [
                _solve_triangular(x, rng.standard_normal((block_size, count, len(x[0]))), True)
                for x, count in components
            ]
        )
        log_terms = [
            np.log(count / pair_count)
            + _compute_log_peak(x)
            - np.square(shifts @ x).sum(axis=2) / 2
            for x, count in components
        ]
        return np.hstack([shifts, -shifts]), np.tile(np.logaddexp(*log_terms), 2)

    def _subtract_log_proposal(self, log_densities: Array, log_proposals: Array) -> Array:
        is_excluded = np.isneginf(self.problem.value)[:, None]
        return np.where(is_excluded, -np.inf, log_densities - log_proposals)


def _compute_log_peak(factors: Array) -> Array:
    """Return the log density at the mean of each Gaussian, from the factor of its precision."""
    diagonals = factors.diagonal(axis1=1, axis2=2)
    return np.asarray(np.log(diagonals / np.sqrt(2 * np.pi)).sum(axis=1, keepdims=True))


def fit_latent_gaussian(
    problem: LatentProblem, start: PredictorMoments | None, tolerance: float
) -> LatentGaussian:
    """Return the Gaussian that Newton's method finds, starting from an expansion at `start.mean`.

    Each term of the likelihood is averaged over η ± `start.sd`. A tiny sd gives the Laplace
    approximation. The posterior sd gives nearly the variational one, whose mean is closer to the
    posterior's. A convex term, as a Student-t's can be, adds no precision. The search stops when
    the squared step is below `tolerance`, in posterior sds. A quadratic needs no `start`.
    """
    likelihood = problem.likelihood
    if start is None:
        steps = np.array([[0.0], [DIFFERENCE_STEP]])
        slope, shifted = np.unstack(
            likelihood.compute_slopes(problem.offset[:, None] + steps), axis=1
        )
        return _solve_expansion(problem, problem.offset, slope, (slope - shifted) / DIFFERENCE_STEP)
    offsets = np.array([-start.sd, start.sd])

    def differentiate(predictor: Array) -> tuple[Array, Array]:
        below, above = np.unstack(likelihood.compute_slopes(predictor[:, None] + offsets), axis=1)
        return (below + above) / 2, ((below - above) / (2 * start.sd)).clip(0)

    def compute_objective(latent: Array) -> Array:
        logp = likelihood.compute_logp(problem.compute_predictors(latent[:, None]) + offsets)
        return np.asarray(problem.compute_quadratic(latent[:, None])[:, 0] + logp.mean(axis=1))

    latent, predictor = np.zeros_like(problem.gradient), start.mean[None]
    objective, (slope, curvature) = compute_objective(latent), differentiate(predictor)
    for _ in range(_MAX_ITERATIONS):
        gaussian = _solve_expansion(problem, predictor, slope, curvature)
        latent, objective, is_shortened = _search_line(
            compute_objective, latent, objective, gaussian.mean
        )
        previous_slope, previous_predictor = slope, predictor
        predictor = problem.compute_predictors(latent[:, None])[:, 0]
        slope, curvature = differentiate(predictor)
        changes = np.abs((slope - previous_slope) * (predictor - previous_predictor)).sum(axis=1)
        squared_steps = np.where(is_shortened, np.inf, changes)
        if not (squared_steps > tolerance).any():
            break
    return gaussian._replace(
        mean=np.where(squared_steps[:, None] > _MAX_FINAL_STEP, np.nan, latent)
    )


def _solve_expansion(
    problem: LatentProblem, predictor: Array, slope: Array, curvature: Array
) -> LatentGaussian:
    """Return the posterior under the quadratic expansion of the likelihood at `predictor`."""
    scaled = problem.jacobian * np.sqrt(curvature)[:, None]
    precision = problem.precision + scaled @ scaled.mT
    factor = factorize_matrices(precision)
    slope_at_offset = slope + curvature * (predictor - problem.offset)
    gradient = problem.gradient + np.matvec(problem.jacobian, slope_at_offset)
    whitened = _solve_triangular(factor, gradient[:, None])
    mean = _solve_triangular(factor, whitened, transpose=True)[:, 0]
    return LatentGaussian(problem, mean, precision, factor)


def _search_line(
    compute_objective: Callable[[Array], Array], start: Array, objective: Array, target: Array
) -> tuple[Array, Array, NDArray[np.bool_]]:
    """Halve each step that descends. Return the ends, their objectives, and which were halved."""
    step = target - start
    lengths, is_finite = np.ones(len(step)), np.isfinite(step).all(axis=1)
    threshold = np.nan_to_num(objective - 1e-9 * (1 + np.abs(objective)), nan=-np.inf)
    for _ in range(_MAX_HALVINGS):
        ends = start + lengths[:, None] * step
        values = compute_objective(ends)
        is_descent = is_finite & ~(values >= threshold)
        if not is_descent.any():
            break
        lengths[is_descent] /= 2
    return ends, values, lengths < 1


def factorize_matrices(matrices: Array) -> Array:
    """Return the lower Cholesky factor of each matrix, or NaN where there is none."""
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(matrices)
    if len(matrices) == 1:
        return np.full(matrices.shape, np.nan)
    return np.concatenate([factorize_matrices(matrix[None]) for matrix in matrices])


def _solve_triangular(factors: Array, rows: Array, transpose: bool = False) -> Array:
    """Return L⁻¹x, or L⁻ᵀx, for each lower triangular L and each x among its `rows`."""
    count = max(len(factors), len(rows))
    results = np.empty((count, *rows.shape[1:]))
    for index in range(count if results.size else 0):
        # The transposes are in Fortran order, so LAPACK needs no copies.
        upper, columns = factors[index % len(factors)].T, rows[index % len(rows)].T
        results[index] = linalg.lapack.dtrtrs(upper, columns, trans=not transpose)[0].T
    return results
