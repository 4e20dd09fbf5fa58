"""The Vecchia evidence of a sample of rows, with its gradient and its Fisher information.

Each sampled row is conditioned on its nearest predecessors among all rows. So one evaluation takes
a time that is independent of n, and still depends on the shortest distances in the table.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.kernels.evaluation import is_sklearn_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.solvers.interface import DifferentiableSolver, EvidenceDerivatives, Variances
from gpstudy.maths.solvers.vecchia import conditionals, loops
from gpstudy.maths.solvers.vecchia.conditionals import RadialForm
from gpstudy.maths.solvers.vecchia.neighbours import MISSING, NeighbourTree, map_blocks
from gpstudy.maths.solvers.woodbury import Capacitance, compute_moment, select_storage

NEIGHBOUR_COUNT = 30
# A row is also conditioned on this many predecessors in its own unit.
_UNIT_NEIGHBOUR_COUNT = 8
# More rows with distant neighbours would tune for a sparser table than the real one.
_MAX_EARLY_POINTS = 3000


class SampledRows:
    """At most about `count` rows of `inputs`, with their neighbours in units of `lengths`.

    Half of `count` are uniform over the random order. The others are uniform in the logarithm of
    their rank, because early rows have distant neighbours, which show long-range correlation.

    Attributes
    ----------
    rows, ranks : arrays
        The index of each sampled row, and its number of predecessors.
    sets : (neighbours + 1, sampled rows) array
        The neighbours of each sampled row, followed by that row.
    """

    def __init__(
        self,
        inputs: Array,
        lengths: Array,
        count: int,
        units: RowIndices | None = None,
        neighbour_count: int = NEIGHBOUR_COUNT,
    ) -> None:
        self.inputs, self.units = inputs, units
        tree, n = NeighbourTree((inputs - inputs[0]) / lengths), len(inputs)
        rows = tree.order
        if count < n:
            early_ranks = np.geomspace(1, n, min(count, _MAX_EARLY_POINTS)) - 1
            ranks = np.append(early_ranks, np.linspace(0, n - 1, count // 2))
            rows = rows[np.isin(tree.ranks[rows], ranks.astype(int))]
        neighbours = tree.find_predecessors(rows, min(neighbour_count, n))
        if units is not None:
            members = _find_unit_predecessors(units, tree.ranks, rows)
            members[(members[:, None] == neighbours).any(axis=1)] = MISSING
            neighbours = np.vstack([neighbours, members[(members != MISSING).any(axis=1)]])
        self.rows, self.ranks = rows, tree.ranks[rows]
        self.sets = np.vstack([neighbours, rows], dtype=np.int32)
        self.blocks = conditionals.split_sets(len(rows), len(self.sets))
        self._last_covariances: tuple[Kernel, list[Array]] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def get_points(self, block: slice) -> Array:
        return self.inputs[self.sets[:, block]]

    def evaluate_kernel(self, kernel: Kernel) -> list[Array]:
        """Return the packed covariances of each block, which are cached for the last `kernel`."""
        if self._last_covariances is None or self._last_covariances[0] is not kernel:
            covariances = map_blocks(
                lambda block: conditionals.evaluate_pairs(kernel, self.get_points(block)),
                self.blocks,
                is_sklearn_kernel(kernel),
            )
            self._last_covariances = kernel, list(covariances)
        return self._last_covariances[1]


def _find_unit_predecessors(units: RowIndices, ranks: RowIndices, rows: RowIndices) -> RowIndices:
    """Return the latest predecessors of each of `rows` in its unit, filled with `MISSING`."""
    order = np.lexsort((ranks, units))
    positions = np.argsort(order)[rows] - np.arange(1, _UNIT_NEIGHBOUR_COUNT + 1)[:, None]
    members = order[positions.clip(0)]
    return np.where((positions >= 0) & (units[members] == units[rows]), members, MISSING)


class _Factor(NamedTuple):
    """The results of `factorize_sets` for one block, and the slopes of a radial kernel."""

    packed: Array
    weights: Array
    slopes: Array | None


class SampledSolver(DifferentiableSolver):
    """The evidence of `sample`, for `kernel` plus the noise and features that `variances` scales.

    Only a `RadialForm` is differentiated in its lengths. `feature_blocks` holds the index in
    `variances.features` of each column of `features`.
    """

    def __init__(
        self,
        sample: SampledRows,
        kernel: RadialForm | Kernel,
        variances: Variances,
        features: sparse.csr_array,
        feature_blocks: RowIndices,
    ) -> None:
        self._sample, self._kernel, self._variances = sample, kernel, variances
        self._features, self._feature_blocks = features, feature_blocks
        self._feature_sds = np.sqrt(variances.features)[feature_blocks]
        self._fixed_covariances = (
            None if isinstance(kernel, RadialForm) else sample.evaluate_kernel(kernel)
        )
        self._factors = list(map_blocks(self._factorize_block, range(len(sample.blocks))))
        weights = np.hstack([factor.weights for factor in self._factors])
        self._precision_roots = weights[-1]
        self._whitening = conditionals.build_whitening_matrix(
            sample.sets, weights, len(sample.inputs)
        )
        whitened = self._whitening @ features
        whitened.data *= self._feature_sds[whitened.indices]
        self._whitened = select_storage(whitened)
        with limit_blas_threads():
            self._capacitance = Capacitance.from_moment(compute_moment(self._whitened))

    def compute_evidence_terms(self, y: Array) -> tuple[float, float]:
        coefficients, innovations = self._regress(y)
        quadratic = np.square(coefficients).sum() + np.square(innovations).sum()
        log_variances = -2 * np.log(self._precision_roots).sum()
        return float(quadratic), float(log_variances + self._capacitance.compute_log_determinant())

    def compute_errors(self, y: Array) -> Array:
        """Return each sampled y minus its prediction from its neighbours and the features."""
        return np.asarray(self._regress(y)[1] / self._precision_roots)

    def differentiate_evidence(self, y: Array, rho: float) -> EvidenceDerivatives:
        coefficients, innovations = self._regress(y)
        residual = (y - self._features @ (self._feature_sds * coefficients)) / rho
        covariance = self._coefficient_covariance
        scaled_covariance = np.ascontiguousarray(covariance * self._feature_sds)

        def differentiate_block(index: int) -> tuple[Array, Array]:
            block = self._sample.blocks[index]
            sets = self._sample.sets[:, block]
            # M @ weights, where M is the posterior mean of (y − Φβ)(y − Φβ)ᵀ/ρ² on a set.
            moments = residual[sets] * (innovations[block] / rho)
            moments += self._multiply_set_features(sets, self._whitened[block] @ scaled_covariance)
            return self._differentiate_block(index, moments)

        parts = list(map_blocks(differentiate_block, range(len(self._factors))))
        local_gradient, local_information = (sum(part) for part in zip(*parts, strict=True))
        # The information between the features' variances and the other parameters is neglected.
        membership = np.eye(len(self._variances.features))[:, self._feature_blocks]
        explained = np.eye(len(covariance)) - covariance
        with limit_blas_threads():
            gradient = membership @ ((coefficients / rho) ** 2 - explained.diagonal()) / 2
            information = membership @ np.square(explained) @ membership.T / 2
        return EvidenceDerivatives(
            np.append(local_gradient, gradient), linalg.block_diag(local_information, information)
        )

    def _factorize_block(self, index: int) -> _Factor:
        block, slopes = self._sample.blocks[index], None
        sets = self._sample.sets[:, block]
        if isinstance(self._kernel, RadialForm):
            K, slopes = self._kernel.evaluate_pairs(self._sample.get_points(block))
        else:
            assert self._fixed_covariances is not None
            K = self._fixed_covariances[index].copy()
        if self._sample.units is not None:
            units = self._sample.units[sets]
            rows, columns = conditionals.get_pair_indices(len(sets))
            K += self._variances.shared_noise * (units[rows] == units[columns])
        noise = self._variances.row_noise + self._variances.error_bars[sets]
        return _Factor(K, conditionals.factorize_sets(K, noise, sets[:-1]), slopes)

    def _differentiate_block(self, index: int, moments: Array) -> tuple[Array, Array]:
        """Return one block's gradient and information in all parameters but the features'.

        For a set's covariance S = LLᵀ and weights w, let u = L⁻¹(∂S)w and q = L⁻¹ @ `moments`. The
        gradient is q·u − (1 + q₋₁)u₋₁/2, and the information is u·u′ − u₋₁u′₋₁/2.
        """
        block, (packed, weights, slopes) = self._sample.blocks[index], self._factors[index]
        sets, variances = self._sample.sets[:, block], self._variances
        lengths = np.empty((0, *weights.shape))
        if isinstance(self._kernel, RadialForm) and slopes is not None:
            points = self._sample.get_points(block)
            lengths = self._kernel.multiply_derivatives(points, slopes, weights)
        shared = np.zeros_like(weights)
        if self._sample.units is not None:
            units = self._sample.units[sets]
            shared = variances.shared_noise * ((units[:, None] == units) * weights).sum(axis=1)
        scale = np.zeros_like(weights)
        scale[-1] = 1 / weights[-1]  # This is S @ weights.
        noises = variances.row_noise * weights, shared, variances.error_bars[sets] * weights
        vectors = np.concatenate([lengths, [*noises, scale, moments]])
        loops.solve_lower(packed, vectors)
        u, q = vectors[:-1], vectors[-1]
        u[:, -1] *= np.sqrt(0.5)
        q[-1] = np.sqrt(0.5) * (q[-1] - 1)
        u = u.reshape(len(u), -1)
        return u @ q.ravel(), u @ u.T

    def _multiply_set_features(self, sets: loops.Integers, vectors: Array) -> Array:
        """Return the features of each row of `sets`, times the row of `vectors` for its set."""
        features, result = self._features, np.zeros(sets.shape)
        loops.add_sparse_products(
            features.indptr.astype(np.int32, copy=False),
            features.indices.astype(np.int32, copy=False),
            features.data,
            np.maximum(sets, 0, order="C"),
            np.ascontiguousarray(vectors),
            result,
        )
        return result

    def _regress(self, y: Array) -> tuple[Array, Array]:
        """Return the posterior mean of the features' coefficients, and the whitened residual."""
        whitened = self._whitening @ y
        with limit_blas_threads():
            coefficients = self._capacitance.solve(self._whitened.T @ whitened)
            return coefficients, whitened - self._whitened @ coefficients

    @cached_property
    def _coefficient_covariance(self) -> Array:
        if not len(self._feature_blocks):
            return np.empty((0, 0))
        with limit_blas_threads():
            lower = self._capacitance.invert_matrix()
        return lower + np.tril(lower, -1).T
