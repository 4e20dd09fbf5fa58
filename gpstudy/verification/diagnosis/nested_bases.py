"""The gap that a finite basis causes, and the smallest basis that meets a tolerance."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import linalg

from gpstudy.comparison.gaps import compute_joint_gap, compute_max_correlation_gap
from gpstudy.core.hashing import hash_array
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import (
    JointNormal,
    RowIndices,
    sample_row_indices,
    select_paired_rows,
)
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.problem import Problem
from gpstudy.maths.solvers.interface import compute_normal_log_density
from gpstudy.maths.solvers.woodbury import Capacitance
from gpstudy.verification.diagnosis.bases import Basis
from gpstudy.verification.reference.moments import ReferenceMoments

_MAX_PAIRED_ROWS = 300
_MAX_COMPARED_ROWS = 3000

# ΦᵀWΦ and ΦᵀWy for the unweighted functions, which serve every kernel and scale of the noise.
type RowSums = dict[str, tuple[Array, Array]]


class NestedBases:
    """The gaps of the bases up to the size of `basis`, for one problem.

    A smaller basis is a leading part of the largest, so its Cholesky factor is a leading block and
    its posterior is a running sum. `sums` caches sums over all rows for problems on the same data.
    The basis approximates `term`, by default the whole kernel. The rest of the kernel stays exact,
    as features that precede the basis functions.
    """

    def __init__(
        self, reference: ReferenceMoments, basis: Basis, sums: RowSums, term: Kernel | None = None
    ) -> None:
        self._reference, self._basis, self._sums = reference, basis, sums
        problem = reference.problem
        self._exact_features = _factorize_remainder(problem, term)
        exact_count = self._exact_features.shape[1]
        self._sizes = exact_count + basis.sizes
        weights = basis.compute_weights(problem.kernel if term is None else term)
        self._weights = problem.rho * np.concatenate([np.ones(exact_count), weights])
        # The error is largest at the ends.
        extremes = [*problem.X.argmin(axis=0), *problem.X.argmax(axis=0)]
        self._rows = np.union1d(sample_row_indices(problem.n, _MAX_COMPARED_ROWS), extremes)
        self._features = self._evaluate_functions(self._rows) * self._weights
        self._paired_indices = sample_row_indices(
            len(select_paired_rows(problem.n)), _MAX_PAIRED_ROWS
        )
        paired = select_paired_rows(problem.n)[self._paired_indices]
        self._paired = self._evaluate_functions(paired) * self._weights
        self._zero_mean = np.zeros(len(self._paired_indices))
        self._has_data = problem.sigma is not None

    @cached_property
    def prior_gaps(self) -> Array:
        """The gap in the prior sd, at each m."""
        sds = np.sqrt(np.cumsum(np.square(self._features), axis=1)[:, self._sizes - 1]).T
        return np.asarray(
            np.abs(sds / self._reference.prior.marginals.sd[self._rows] - 1).max(axis=1)
        )

    @cached_property
    def posterior_gaps(self) -> Array:
        """The gap in the posterior mean and sd, at each m."""
        if not self._has_data:
            return np.zeros(len(self._sizes))
        capacitance, projection = self._coefficient_posterior
        mean, sd = (part[self._rows] for part in self._reference.posterior.marginals)
        mean = mean - self._reference.problem.prior_mean[self._rows]
        means, sds = capacitance.compute_nested_marginals(self._features, projection, self._sizes)
        return np.asarray((np.maximum(np.abs(means - mean), np.abs(sds - sd)) / sd).max(axis=1))

    def compute_gap(self, m: int) -> float:
        """Return the largest gap of any part that `verify` checks, with sampled correlations."""
        size, reference = self._sizes[m - 1], self._reference
        features = self._paired[:, :size]
        gaps = [self.prior_gaps[m - 1], self.posterior_gaps[m - 1]]
        gaps.append(
            compute_joint_gap(
                self._select_paired(reference.prior),
                JointNormal.from_loadings(self._zero_mean, features),
            )
        )
        if self._has_data:
            loadings = self._coefficient_posterior[0].truncate(size).whiten(features.T).T
            actual = JointNormal.from_loadings(self._zero_mean, loadings)
            gaps.append(
                compute_max_correlation_gap(self._select_paired(reference.posterior), actual)
            )
            gaps.append(reference.compute_evidence_gap(self._compute_log_evidence(size)))
        return float(max(gaps))

    def find_min_m(self, tolerance: float, start: int = 1) -> int | None:
        """Return the smallest m ≥ `start` at which every part passes."""
        if self.prior_gaps.min() > tolerance:  # Avoids the pass over all rows.
            return None
        passing = np.maximum(self.prior_gaps, self.posterior_gaps) <= tolerance
        candidates = [int(m) for m in np.flatnonzero(passing) + 1 if m >= start]
        if not candidates:
            return None
        if self.compute_gap(candidates[0]) <= tolerance:
            return candidates[0]
        if self.compute_gap(candidates[-1]) > tolerance:
            return None
        low, high = 0, len(candidates) - 1
        while high - low > 1:  # Bisection, since the error falls with m.
            middle = (low + high) // 2
            if self.compute_gap(candidates[middle]) <= tolerance:
                high = middle
            else:
                low = middle
        return candidates[high]

    @cached_property
    def _coefficient_posterior(self) -> tuple[Capacitance, Array]:
        """The posterior precision of the coefficients, and the projection Φᵀy/σ²."""
        problem, size = self._reference.problem, self._sizes[-1]
        sigma = np.broadcast_to(problem.require_sigma(), problem.n)
        relative, y = sigma / sigma[0], problem.centre_y()
        depends_on = [
            problem.X,
            relative,
            y,
            self._exact_features,
            self._evaluate_functions(self._rows[:2]),
        ]
        key = hash_array(np.concatenate(depends_on, axis=None))
        if key not in self._sums:
            moment, projected = np.zeros((size, size)), np.zeros(size)
            for rows in split_into_blocks(problem.n, int(size)):
                scaled = self._evaluate_functions(rows) / relative[rows, None]
                moment += scaled.T @ scaled
                projected += (y[rows] / relative[rows]) @ scaled
            self._sums.clear()  # A search finishes with one basis before it tries the next.
            self._sums[key] = moment, projected
        moment, projected = self._sums[key]
        weights = self._weights / sigma[0]
        capacitance = Capacitance.from_moment(moment * np.outer(weights, weights))
        return capacitance, projected * weights / sigma[0]

    def _evaluate_functions(self, rows: RowIndices | slice) -> Array:
        functions, exact = (
            self._basis.evaluate_functions(self._reference.problem.X[rows]),
            self._exact_features,
        )
        return np.hstack([exact[rows], functions]) if exact.size else functions

    def _compute_log_evidence(self, size: int) -> float:
        (capacitance, projection), problem = self._coefficient_posterior, self._reference.problem
        sigma = np.broadcast_to(problem.require_sigma(), problem.n)
        terms = capacitance.truncate(size).update_evidence_terms(
            np.square(problem.centre_y() / sigma).sum(), 2 * np.log(sigma).sum(), projection[:size]
        )
        return compute_normal_log_density(*terms, 1.0, problem.n)

    def _select_paired(self, joint: JointNormal) -> JointNormal:
        covariance = joint.covariance[np.ix_(self._paired_indices, self._paired_indices)]
        return JointNormal.from_covariance(self._zero_mean, covariance)


def _factorize_remainder(problem: Problem, term: Kernel | None) -> Array:
    """Return R, of the lowest rank, such that RRᵀ is the Gram matrix without `term`."""
    if term is None:
        return np.empty((problem.n, 0))
    remainder = problem.K - evaluate_kernel(term, problem.X)
    min_pivot = 1e-13 * problem.K.diagonal().max()
    factor, pivots, rank, _ = linalg.lapack.dpstrf(remainder, min_pivot, lower=True)
    return np.asarray(np.tril(factor)[np.argsort(pivots), :rank])


def find_min_setting(
    basis: Basis,
    references: list[ReferenceMoments],
    terms: Sequence[Kernel | None],
    tolerance: float,
) -> tuple[int, float] | None:
    """Return the smallest m, and its c, that pass for each reference and its term in `terms`."""
    cases = list(zip(references, terms, strict=True))
    kernels = [reference.problem.kernel if term is None else term for reference, term in cases]
    boundaries = sorted({c for kernel in kernels for c in basis.list_boundaries(kernel)})
    sums: RowSums = {}
    for max_m in sorted({max(basis.max_m // divisor, 1) for divisor in (16, 4, 1)}):
        # A wider boundary needs more functions, so take the first that passes.
        for c in boundaries:
            m: int | None = 1
            largest = basis.resize(max_m, c)
            for reference, term in [*cases, *cases[:-1]]:
                m = m and NestedBases(reference, largest, sums, term).find_min_m(tolerance, m)
            if m:
                return m, c
    return None
