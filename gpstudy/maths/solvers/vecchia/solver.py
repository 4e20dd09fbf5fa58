"""The Vecchia solver, in O(n) time and memory, on what an optional low rank leaves out.

A = B + ΦΦᵀ. Φ holds Nyström features of the kernel, followed by its added features, and enters by
Woodbury's identity. B is the rest of the kernel plus the ridge. It is split exactly into the means
of the rows at each location and their deviations from those means. The inverse covariance of the
means is approximated by RᵀR, where a row of the sparse R is one location given its neighbours.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.kernels.evaluation import evaluate_diagonal, evaluate_kernel
from gpstudy.maths.solvers.dense import sum_column_squares
from gpstudy.maths.solvers.interface import RidgePath, Solver
from gpstudy.maths.solvers.low_rank import LowRankPath, Nystrom
from gpstudy.maths.solvers.vecchia.conditionals import build_whitening_matrix
from gpstudy.maths.solvers.vecchia.locations import Locations
from gpstudy.maths.solvers.vecchia.neighbours import map_blocks
from gpstudy.maths.solvers.woodbury import Capacitance, compute_moment, select_storage

NEIGHBOUR_COUNT = 30
# A new input is given this many times more neighbours. A training row needs fewer, since its
# leave-one-out prediction also uses the rows that it is a neighbour of.
_PREDICTION_FACTOR = 2
_ROWS_PER_BLOCK = 2048
# The rows whose neighbours and features are held at once.
_ROWS_PER_BATCH = 16_384
_PANEL_WIDTH = 256
_NORM_ROWS = 500
_SPECTRUM_ROWS = 6000


class VecchiaPath(RidgePath):
    """The solvers on one set of neighbours and landmarks. Each ridge costs a pass over the rows.

    The ridge of row i is the requested ridge times `ridge_factors[i]`.

    Attributes
    ----------
    sets : (neighbours + 1, locations) array
        The neighbours of each location, followed by that location.
    low_rank, added_features
        The Nyström features of each location, and the added features of each row.
    """

    def __init__(
        self,
        locations: Locations,
        nystrom: Nystrom | None,
        lam: float,
        ridge_factors: float | Array = 1.0,
        neighbour_count: int = NEIGHBOUR_COUNT,
    ) -> None:
        self.gram = locations.gram
        self.locations = locations
        self.neighbour_count = neighbour_count
        self.curve_ridge_count = 7 if self.gram.n <= 10_000 else 3 if self.gram.n <= 50_000 else 1
        self._nystrom, self._lam, self._ridge_factors = nystrom, lam, ridge_factors
        order = locations.tree.order
        neighbours = locations.tree.find_predecessors(order, min(neighbour_count, len(order)))
        self.sets = np.vstack([neighbours, order], dtype=np.int32)
        self.low_rank = self.compute_low_rank(locations.inputs)
        self.added_features = locations.compute_added_features(self.gram.X)

    @cached_property
    def eigenvalues(self) -> Array:
        """The largest eigenvalues of K, estimated from a sample of its rows."""
        sample = self.gram.for_inputs(self._sample_rows(_SPECTRUM_ROWS))
        fraction = sample.n / self.gram.n
        return LowRankPath(sample, np.zeros(sample.n), fraction * self._lam).eigenvalues / fraction

    @cached_property
    def norm(self) -> float:
        # The added features enter by Woodbury's identity, so they do not limit the ridge.
        inputs = self.locations.get_inputs(self._sample_rows(_NORM_ROWS))
        magnitudes = np.abs(evaluate_kernel(self.locations.kernel, inputs))
        return self.gram.n * float(magnitudes.mean()) or 1.0

    @property
    def approximation_notes(self) -> list[str]:
        rank = self.low_rank.shape[1]
        return [
            f"The fit, its likelihood and its leave-one-out errors use all rows, each given its "
            f"{self.neighbour_count} nearest neighbours"
            + (f" and a rank-{rank:,} approximation of K" if rank else "")
            + f". A prediction uses {_PREDICTION_FACTOR * self.neighbour_count} neighbours."
        ]

    def get_solver(self, lam: float) -> "VecchiaSolver":
        if np.isclose(lam, self._lam, rtol=1e-12, atol=0):
            return self._main_solver
        return VecchiaSolver(self, lam * self._ridge_factors)

    def compute_low_rank(self, inputs: Array) -> Array:
        """Return the Nyström features of the kernel's `inputs`. There may be none."""
        if (nystrom := self._nystrom) is None:
            return np.empty((len(inputs), 0))
        features = np.empty((len(inputs), nystrom.rank))

        def fill_block(rows: slice) -> None:
            features[rows] = nystrom.features(inputs[rows])

        list(map_blocks(fill_block, _split_rows(len(inputs)), self.locations.is_thread_safe))
        return features

    @cached_property
    def _main_solver(self) -> "VecchiaSolver":
        return VecchiaSolver(self, self._lam * self._ridge_factors)

    def _sample_rows(self, count: int) -> Array:
        n = self.gram.n
        return self.gram.X[np.random.default_rng(0).choice(n, min(n, count), replace=False)]


class _Prediction(NamedTuple):
    """At new inputs: both parts of Φ, and the kriging weights and variance of the rest of f."""

    low_rank: Array
    added_features: sparse.csr_array
    weights: sparse.csr_array
    variance: Array


class VecchiaSolver(Solver):
    """One ridge of a `VecchiaPath`. It caches its work for the last targets and new inputs."""

    def __init__(self, path: VecchiaPath, ridge: float | Array) -> None:
        self.gram = path.gram
        self.ridge = ridge
        self._path = path
        self._locations = locations = path.locations
        self._rank = path.low_rank.shape[1]
        self._row_noise = np.broadcast_to(ridge, self.gram.n)
        self._noise = locations.combine_noise(ridge)
        # The weight of each row in the mean of its location.
        self._shares = self._noise[locations.indices] / self._row_noise
        entries = self._shares, (locations.indices, np.arange(self.gram.n))
        self._averaging = sparse.csr_array(entries, (len(locations), self.gram.n))
        self._mean_features = self._averaging @ path.added_features
        self._last_regression: tuple[Array, Array, Array] | None = None
        self._last_prediction: tuple[Array, _Prediction] | None = None

        batches = split_into_blocks(len(locations), 1, _ROWS_PER_BATCH)
        weights = np.hstack([self._compute_weights(path.sets[:, batch]) for batch in batches])
        self._log_variances = -2 * np.log(weights[-1])
        self._whitening = build_whitening_matrix(path.sets, weights, len(locations))
        self._whitened_low_rank = np.empty_like(path.low_rank)
        self._whitened_features = self._whitening @ self._mean_features
        moment = sum(map_blocks(self._whiten_block, _split_rows(len(locations))))
        replicates = np.flatnonzero(np.bincount(locations.indices)[locations.indices] > 1)
        blocks = [replicates[rows] for rows in _split_rows(len(replicates))]
        assert isinstance(moment, np.ndarray)
        moment[self._rank :, self._rank :] += sum(
            map_blocks(self._compute_deviation_moment, blocks)
        )
        with limit_blas_threads():
            self._capacitance = Capacitance.from_moment(moment)
            self._inverse_root = self._capacitance.invert_factor() if moment.size else moment

    def solve(self, b: Array) -> Array:
        return self._multiply_precision(self._regress(b)[1])

    def compute_quadratic_form(self, y: Array) -> float:
        # A sum of squares, since subtracting the features' term would cancel.
        coefficients, residual = self._regress(y)
        means = self._averaging @ residual
        deviations = (residual - means[self._locations.indices]) / np.sqrt(self._row_noise)
        parts = coefficients, self._whitening @ means, deviations
        return float(sum(np.square(part).sum() for part in parts))

    def compute_log_determinant(self) -> float:
        deviations = np.log(self._row_noise).sum() - np.log(self._noise).sum()
        added = self._capacitance.compute_log_determinant()
        return float(deviations + self._log_variances.sum() + added)

    def compute_inverse_diagonal(self) -> Array:
        return self._inverse_diagonal.copy()

    def compute_explained_variance(self, X_new: Array) -> Array:
        return evaluate_diagonal(self.gram.kernel, X_new) - self.compute_posterior_variance(X_new)

    def compute_posterior_mean(self, y: Array, X_new: Array | None = None) -> Array:
        if X_new is None:
            return super().compute_posterior_mean(y)
        coefficients, residual = self._regress(y)
        residual_means, means = self._averaging @ residual, []
        for batch in split_into_blocks(len(X_new), 1, _ROWS_PER_BATCH):
            low_rank, features, weights, _ = self._get_prediction(X_new[batch])
            trend = self._multiply_features(low_rank, features, coefficients)
            means.append(trend + weights @ residual_means)
        return np.concatenate(means)

    def compute_posterior_variance(self, X_new: Array | None = None) -> Array:
        if X_new is None:
            return super().compute_posterior_variance()
        batches = split_into_blocks(len(X_new), 1, _ROWS_PER_BATCH)
        return np.concatenate([self._compute_batch_variance(X_new[batch]) for batch in batches])

    def _compute_weights(self, sets: np.typing.NDArray[np.int32]) -> Array:
        targets, low_rank = sets[-1], self._path.low_rank
        return self._locations.compute_weights(
            sets[:-1],
            self._noise,
            self._locations.inputs[targets],
            self._noise[targets],
            (low_rank, low_rank[targets]),
        )

    def _whiten_block(self, rows: slice) -> Array:
        """Store the `rows` of R times the Nyström features, and return their part of ΦᵀB⁻¹Φ."""
        self._whitened_low_rank[rows] = low_rank = self._whitening[rows] @ self._path.low_rank
        added = select_storage(self._whitened_features[rows])
        cross = added.T @ low_rank
        return np.block([[compute_moment(low_rank), cross.T], [cross, compute_moment(added)]])

    def _compute_deviations(self, rows: RowIndices, noise_power: float) -> sparse.csr_array:
        """Return the added features of `rows` minus their locations' means, times noise^power."""
        means = self._mean_features[self._locations.indices[rows]]
        scale = sparse.diags_array(self._row_noise[rows] ** noise_power, format="csr")
        return scale @ (self._path.added_features[rows] - means)

    def _compute_deviation_moment(self, rows: RowIndices) -> Array:
        return compute_moment(select_storage(self._compute_deviations(rows, -0.5)))

    def _multiply_precision(self, b: Array) -> Array:
        """Return B⁻¹b."""
        means = self._averaging @ b
        deviations = ((b - means[self._locations.indices]).T / self._row_noise).T
        solved_means = self._whitening.T @ (self._whitening @ means)
        return np.asarray(deviations + self._averaging.T @ solved_means)

    def _multiply_features(
        self, low_rank: Array, features: sparse.csr_array, coefficients: Array
    ) -> Array:
        with limit_blas_threads():
            smooth = low_rank @ coefficients[: self._rank]
        return np.asarray(smooth + features @ coefficients[self._rank :])

    def _regress(self, b: Array) -> tuple[Array, Array]:
        """Return the posterior mean of the coefficients of Φ, and the residual of the targets b."""
        if self._last_regression is None or not np.array_equal(b, self._last_regression[0]):
            path = self._path
            with limit_blas_threads():
                smooth = self._whitened_low_rank.T @ (self._whitening @ (self._averaging @ b))
                added = path.added_features.T @ self._multiply_precision(b)
                coefficients = self._capacitance.solve(np.concatenate([smooth, added]))
                fitted = (path.low_rank @ coefficients[: self._rank])[self._locations.indices]
            fitted += path.added_features @ coefficients[self._rank :]
            self._last_regression = b.copy(), coefficients, b - fitted
        return self._last_regression[1:]

    @cached_property
    def _inverse_diagonal(self) -> Array:
        indices, transposed = self._locations.indices, self._whitening.T.tocsr()
        # Rows are taken in the tree's order, so that the rows of a block share their neighbours.
        order = np.argsort(np.argsort(self._locations.tree.order)[indices])

        def compute_block(block: slice) -> Array:
            rows = order[block]
            shares = self._shares[rows]
            part = sparse.diags_array(shares, format="csr") @ transposed[indices[rows]]
            # The diagonal of B⁻¹, and the rows of B⁻¹Φ.
            diagonal = part.power(2).sum(axis=1) + (1 - shares) / self._row_noise[rows]
            added = part @ self._whitened_features + self._compute_deviations(rows, -1)
            correction = self._compute_feature_variance(part @ self._whitened_low_rank, added)
            return np.asarray(diagonal - correction)

        diagonal = np.empty(self.gram.n)
        diagonal[order] = np.concatenate(list(map_blocks(compute_block, _split_rows(len(order)))))
        # Cancellation must not make a leave-one-out variance exceed the prior variance.
        return np.maximum(diagonal, 1 / (self.gram.diagonal + self.ridge))

    def _compute_feature_variance(self, low_rank: Array, added: sparse.csr_array) -> Array:
        """Return the posterior variance of each row of these features times the coefficients."""
        features, variance = np.hstack([low_rank, added.toarray()]), np.zeros(len(low_rank))
        # Products by panels skip the zero triangle and, unlike SciPy's solve, release the GIL.
        for panel in split_into_blocks(features.shape[1], 1, _PANEL_WIDTH):
            inverse = self._inverse_root[panel, : panel.stop]
            variance += sum_column_squares(inverse @ features[:, : panel.stop].T)
        return variance

    def _get_prediction(self, X: Array) -> _Prediction:
        # The mean and the variance are mostly requested at the same inputs.
        if self._last_prediction is None or not np.array_equal(self._last_prediction[0], X):
            self._last_prediction = X.copy(), self._condition_inputs(X)
        return self._last_prediction[1]

    def _condition_inputs(self, X: Array) -> _Prediction:
        locations, inputs = self._locations, self._locations.get_inputs(X)
        neighbours = locations.find_nearest(inputs, _PREDICTION_FACTOR * self._path.neighbour_count)
        low_rank = self._path.compute_low_rank(inputs)
        # Any noise at the new inputs gives the same kriging weights, and keeps the pivot positive.
        noise = np.full(len(X), self._noise.min())
        weights = locations.compute_weights(
            neighbours, self._noise, inputs, noise, (self._path.low_rank, low_rank)
        )
        kriging = build_whitening_matrix(neighbours, -weights[:-1] / weights[-1], len(locations))
        variance = (weights[-1] ** -2 - noise).clip(0)
        return _Prediction(low_rank, locations.compute_added_features(X), kriging, variance)

    def _compute_batch_variance(self, X: Array) -> Array:
        low_rank, features, weights, variance = self._get_prediction(X)

        def compute_block(rows: slice) -> Array:
            smooth = low_rank[rows] - weights[rows] @ self._path.low_rank
            added = features[rows] - weights[rows] @ self._mean_features
            return self._compute_feature_variance(smooth, added)

        parts = list(map_blocks(compute_block, _split_rows(len(X))))
        return np.asarray(variance + np.concatenate(parts))


def _split_rows(row_count: int) -> list[slice]:
    return split_into_blocks(row_count, 1, _ROWS_PER_BLOCK)
