"""The log posterior of the hyperparameters θ, with the latent values z integrated out."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy import ndimage

from gpstudy.core.errors import InputError
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.threads import create_block_executor
from gpstudy.core.validation import Array
from gpstudy.inference.laplace import (
    LatentDraws,
    LatentGaussian,
    LatentProblem,
    PredictorMoments,
    fit_latent_gaussian,
)

type ProgressCallback = Callable[[int], None]

# A block's largest array has about this many cells. Smaller blocks spend their time in Python.
_BLOCK_CELLS = 2**18
_MAX_BLOCK_SIZE = 200
# Newton's last squared step. Finite differences in θ need convergence, and a proposal does not.
_SMOOTH_TOLERANCE, _PROPOSAL_TOLERANCE = 1e-12, 0.5


class SamplingError(Exception):
    """The collapsed sampler does not apply, or failed a diagnostic. The message says which."""


class CollapsedDensity:
    """Maps rows of θ to log p(θ, y), by the Laplace approximation if the likelihood is not normal.

    Parameters
    ----------
    build_problem : function
        From a block of rows of θ to its `LatentProblem`. It may raise `InputError`.
    start : array
        A value of θ at which the problem can be built.
    cell_count : int
        The size of the largest array that one θ needs.
    is_threaded : bool
        Whether `build_problem` may be called from several threads.
    """

    def __init__(
        self,
        build_problem: Callable[[Array], LatentProblem],
        start: Array,
        cell_count: int = 1,
        is_threaded: bool = False,
    ) -> None:
        # After one large array is freed, glibc reuses blocks of up to its size. It otherwise maps
        # new pages for each block's arrays, which takes a quarter of the time.
        np.empty(8 * _BLOCK_CELLS)
        self._build_problem, self._is_threaded = build_problem, is_threaded
        self._cell_count = max(cell_count, _BLOCK_CELLS // _MAX_BLOCK_SIZE)
        problem = build_problem(start[None])
        self.is_exact, self._latent_size = (
            problem.likelihood.is_quadratic,
            problem.gradient.shape[1],
        )
        self._laplace_start = self._proposal_start = None
        if not self.is_exact:
            # The finite-difference step of the curvature is small on a link's scale, and in η's.
            step = np.clip(1e-4 * _estimate_prior_sd(problem), 1e-12, 1e-3)
            self._laplace_start = self._proposal_start = PredictorMoments(problem.offset[0], step)
            self.move_start(start)

    def __call__(self, points: Array) -> Array:
        """Return the log density, or −∞ where it cannot be computed."""

        def evaluate_block(block: slice) -> Array:
            gaussian = self._fit_block(points[block], self._laplace_start, _SMOOTH_TOLERANCE)
            return np.broadcast_to(gaussian.compute_log_evidence(), block.stop - block.start)

        results = list(self._map_blocks(evaluate_block, np.full(1, -np.inf), len(points)))
        values = np.concatenate([np.empty(0), *results])
        return np.where(np.isfinite(values), values, -np.inf)

    def draw_latent(
        self,
        points: Array,
        pair_count: int,
        rng: np.random.Generator,
        report_progress: ProgressCallback | None = None,
    ) -> LatentDraws:
        """Return one draw of z per row of `points`, with NaN where the computation fails."""
        seed = rng.integers(2**63)

        def draw_block(block: slice) -> LatentDraws:
            gaussian = self._fit_proposal(points[block]) if points.size else self._only_proposal
            block_rng = np.random.default_rng([seed, block.start])
            return gaussian.draw_latent(block.stop - block.start, pair_count, block_rng)

        shapes = [(1, self._latent_size), (1,), (1, 1 if self.is_exact else 2 * pair_count)]
        failure = LatentDraws(*(np.full(shape, np.nan) for shape in shapes))
        results = []
        for draws in self._map_blocks(draw_block, failure, len(points)):
            results.append(draws)
            if report_progress is not None:
                report_progress(len(draws.values))
        return LatentDraws(*map(np.concatenate, zip(*results, strict=True)))

    def move_start(self, point: Array) -> None:
        """Start later Newton iterations from the posterior of η at `point`, if it has one."""
        if self._laplace_start is None:
            return
        with np.errstate(all="ignore"):
            gaussian = self._fit_block(point[None], self._laplace_start, _PROPOSAL_TOLERANCE)
            moments = gaussian.compute_predictor_moments()
        if np.isfinite(moments).all():
            step = self._laplace_start.sd
            self._laplace_start = PredictorMoments(moments.mean, step)
            self._proposal_start = PredictorMoments(moments.mean, moments.sd.clip(step))

    def require_log_concavity(self, point: Array) -> None:
        """Raise `SamplingError` unless the likelihood is log-concave within 5 prior sds of η.

        Otherwise z may have modes that no importance weight reveals.
        """
        if self.is_exact:
            return
        problem = self._build_problem(point[None])
        grid = problem.offset + np.linspace(-5, 5, 101)[:, None] * _estimate_prior_sd(problem)
        with np.errstate(all="ignore"):
            slopes = problem.likelihood.compute_slopes(grid[None])[0]
            is_rising = np.diff(slopes, axis=0) > 1e-5 * (1 + np.abs(slopes[1:]))
        # Rounding dominates a slope shortly before it overflows.
        is_accurate = ndimage.minimum_filter1d(np.isfinite(slopes), 11, axis=0)[1:]
        if (is_rising & is_accurate).any():
            raise SamplingError("the likelihood is not log-concave in its linear predictor")

    def _fit_block(
        self, points: Array, start: PredictorMoments | None, tolerance: float
    ) -> LatentGaussian:
        return fit_latent_gaussian(self._build_problem(points), start, tolerance)

    def _fit_proposal(self, points: Array) -> LatentGaussian:
        return self._fit_block(points, self._proposal_start, _PROPOSAL_TOLERANCE)

    @cached_property
    def _only_proposal(self) -> LatentGaussian:
        """The proposal of a model with no hyperparameters."""
        return self._fit_proposal(np.empty((1, 0)))

    def _map_blocks[T](self, function: Callable[[slice], T], failure: T, count: int) -> Iterator[T]:
        """Yield `function` of each block of `count` rows, or `failure` for a row that raises."""

        def call_function(block: slice) -> list[T]:
            try:
                with np.errstate(all="ignore"):
                    return [function(block)]
            except InputError:
                rows = [slice(row, row + 1) for row in range(block.start, block.stop)]
                return [x for row in rows for x in call_function(row)] if rows[1:] else [failure]

        with create_block_executor() as pool:
            blocks = split_into_blocks(count, self._cell_count, _BLOCK_CELLS)
            map_function = pool.map if self._is_threaded else map
            for results in map_function(call_function, blocks):
                yield from results


def _estimate_prior_sd(problem: LatentProblem) -> Array:
    """Return the prior sd of η at the first θ, or a lower bound if the prior is improper."""
    precision, jacobian = problem.precision[0], problem.jacobian[0]
    try:
        loadings = np.linalg.solve(np.linalg.cholesky(precision), jacobian)
    except np.linalg.LinAlgError:
        loadings = jacobian / np.sqrt(precision.diagonal())[:, None]
    return np.asarray(np.linalg.norm(loadings, axis=0))
