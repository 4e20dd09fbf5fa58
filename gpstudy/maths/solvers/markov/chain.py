"""A Matérn process at ordered points, its Kalman filter and its predictions, as arrays."""

from functools import cached_property
from math import comb
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from gpstudy.core.validation import Array, make_read_only
from gpstudy.maths.kernels.markov import MaternTerm, Ordering
from gpstudy.maths.solvers.markov import kalman, root
from gpstudy.maths.solvers.markov.kalman import UNOBSERVED_RIDGE
from gpstudy.maths.solvers.markov.steps import MAX_STEP, Process

# The smoother's rounding error at a point grows as the square of its filtered variance over the
# smallest ridge. That ratio is below 1 wherever a point's own ridge is the smallest.
_MAX_SMOOTHER_VARIANCE_RATIO = 10


class Chain(NamedTuple):
    """The steps from each point to the next. Every recursion takes these three first."""

    process: Process
    gaps: Array
    decays: Array

    @classmethod
    def from_terms(cls, terms: tuple[MaternTerm, ...], gaps: Array) -> "Chain":
        stationary = linalg.block_diag(*map(_compute_stationary_covariance, terms))
        rates = tuple(term.rate for term in terms)
        sizes = tuple(term.states for term in terms)
        exponents = np.multiply.outer(np.negative(rates), gaps)
        decays = np.exp(exponents.clip(-MAX_STEP, out=exponents), out=exponents)
        process = Process(rates, sizes, tuple(map(tuple, stationary.tolist())))
        return cls(process, to_numba_input(gaps), to_numba_input(decays))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of points, and of states."""
        return len(self.gaps), len(self.process.stationary)

    def compute_evidence_terms(self, ridge: float | Array, y: Array) -> tuple[float, float]:
        """Return yᵀA⁻¹y and log det A for A = K + diag(ridge), without storing a `Filter`."""
        return kalman.filter_evidence(
            *self, to_numba_input(np.atleast_1d(ridge)), to_numba_input(y)
        )

    def compute_loadings(self) -> Array:
        """Return the increment of the state per standard normal innovation, at each point."""
        loadings = np.empty(self.shape)
        root.run_square_root_filter(*self, loadings)
        return to_numba_input(loadings)

    def compute_row_sums(self) -> Array:
        """Return K times a vector of ones."""
        loadings = self.compute_loadings()
        intermediate, row_totals = np.empty((2, len(self.gaps)))
        root.multiply_transposed(
            *self, loadings, to_numba_input(np.ones(len(intermediate))), intermediate
        )
        root.multiply_root(*self, loadings, to_numba_input(intermediate), row_totals)
        return row_totals


def _compute_stationary_covariance(term: MaternTerm) -> Array:
    """Return the covariance of the term's states, scaled to its variance.

    For states that are a and b filters from the noise, it is ∫ e⁻²ᵘ uᵃ⁺ᵇ/(a! b!) du.
    """
    depths = range(term.states - 1, -1, -1)
    covariance = np.array([[comb(a + b, a) / 2 ** (a + b) for b in depths] for a in depths])
    return np.asarray(covariance * (term.variance / covariance[0, 0]))


class Filter:
    """A = K + diag(ridge), factored. Targets are (rows, points) arrays, in the chain's order."""

    def __init__(self, chain: Chain, ridge: float | Array) -> None:
        self.ridge = ridge
        self.precisions = np.empty(len(chain.gaps))
        self._chain = chain
        self._ridges = to_numba_input(np.atleast_1d(ridge))
        self._covariances = np.empty(chain.shape)
        self._factors = (*chain, self._covariances, self.precisions)
        self._run_filter(np.empty(0, dtype=np.intp))

    def compute_log_determinant(self) -> float:
        return float(-np.log(self.precisions).sum())

    def compute_innovations(self, targets: Array) -> Array:
        """Return the independent prediction errors of `targets`, with variances 1/`precisions`."""
        innovations = np.empty(targets.shape)
        kalman.filter_innovations(*self._factors, to_numba_input(targets), innovations)
        return innovations

    def solve(self, targets: Array) -> Array:
        values = self.compute_innovations(targets)
        kalman.smooth_innovations(*self._factors, values)
        return values

    def compute_inverse_diagonal(self) -> Array:
        return self.precisions * (1 + self.precisions * self._backward_information)

    def compute_posterior_variance(self) -> Array:
        """Return the variance of f at each point, by two filters where the smoother cancels."""
        shrinkage = self.ridge * self.precisions
        filtered = shrinkage * self._covariances[:, 0]
        indices = np.flatnonzero(filtered > _MAX_SMOOTHER_VARIANCE_RATIO * self._ridges.min())
        reduction = np.square(shrinkage, out=shrinkage)
        reduction *= self._backward_information
        variance = np.subtract(filtered, reduction, out=filtered)
        if len(indices):
            state_covariances = self._run_filter(indices)
            kalman.compute_two_filter_variances(
                *self._chain, self._ridges, indices, state_covariances, variance
            )
        return variance.clip(0, out=variance)

    def compute_ridge_derivatives(self) -> tuple[float, float]:
        """Return Σ μⱼλ/(μⱼ + λ)² and Σ μⱼ²/(μⱼ + λ)² over K's eigenvalues, for one ridge λ."""
        return kalman.compute_ridge_derivatives(*self._factors, float(self.ridge))

    def _run_filter(self, indices: NDArray[np.intp]) -> Array:
        """Fill the factors, and return the state's packed covariance at each of `indices`."""
        state_covariances = np.empty((len(indices), comb(self._chain.shape[1] + 1, 2)))
        outputs = self._covariances, self.precisions, state_covariances
        kalman.filter_covariances(*self._chain, self._ridges, indices, *outputs)
        return state_covariances

    @cached_property
    def _backward_information(self) -> Array:
        information = np.empty(len(self.precisions))
        kalman.smooth_variances(*self._factors, information)
        return information


def to_numba_input(values: Array) -> Array:
    """Convert to read-only contiguous float64, since Numba compiles once per array type."""
    return make_read_only(np.ascontiguousarray(values, dtype=np.float64))


def average_prefix_variances(
    terms: tuple[MaternTerm, ...],
    positions: Array,
    test_positions: Array,
    lam: float,
    sizes: NDArray[np.intp],
) -> tuple[Array, Array]:
    """Return the mean posterior variance at `test_positions`, and its derivative in `lam`.

    Entry i conditions on the first `sizes[i]` of `positions`, and takes one pass over all points.
    """
    ordering = Ordering(np.concatenate([positions, test_positions]))
    row_indices = np.concatenate([np.arange(len(positions)), np.full(len(test_positions), -1)])
    chain, totals = Chain.from_terms(terms, ordering.gaps), np.empty((2, len(sizes)))
    kalman.sum_prefix_variances(*chain, ordering.sort(row_indices), float(lam), sizes, totals)
    variance, derivative = totals.clip(0) / len(test_positions)
    return variance, derivative


class Predictor:
    """A filter over the training positions of `ordering`, merged with `new_positions`.

    `sorted_ridge` is one number, or one per training position in increasing order of position.
    """

    def __init__(
        self,
        terms: tuple[MaternTerm, ...],
        ordering: Ordering,
        sorted_ridge: float | Array,
        new_positions: Array,
    ) -> None:
        self._ordering = ordering
        self._new_ordering = Ordering(new_positions)
        training = ordering.sort(ordering.positions)
        positions = np.concatenate([training, self._new_ordering.sort(new_positions)])
        # A stable sort merges two sorted runs in linear time.
        order = np.argsort(positions, kind="stable")
        self._training_indices = np.flatnonzero(order < len(training))
        self._new_indices = np.flatnonzero(order >= len(training))
        ridges = np.full(len(positions), UNOBSERVED_RIDGE)
        ridges[self._training_indices] = sorted_ridge
        self._filter = Filter(Chain.from_terms(terms, Ordering(positions.take(order)).gaps), ridges)

    def compute_mean(self, targets: Array) -> Array:
        """Return the posterior mean, shape (rows, new positions), for each row of `targets`."""
        merged = np.zeros((len(targets), len(self._filter.precisions)))
        for merged_row, row in zip(merged, self._ordering.sort(targets), strict=True):
            merged_row[self._training_indices] = row
        return -UNOBSERVED_RIDGE * self._select_new(self._filter.solve(merged))

    def compute_variance(self) -> Array:
        """Return the posterior variance at each new position."""
        return self._select_new(self._filter.compute_posterior_variance())

    def _select_new(self, values: Array) -> Array:
        return self._new_ordering.unsort(values.take(self._new_indices, axis=-1))
