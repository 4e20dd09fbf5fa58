"""The state-space solver: a Kalman filter for Matérn kernels on one input, in O(n) time.

Feature columns that are added to the kernel cost one more right-hand side each, by Woodbury's
identity.
"""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import BoundedSquaredNorm, MeanDistribution, RowIndices
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.solvers.dense import sum_column_squares
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import ExactPath, RiskTerms, Solver
from gpstudy.maths.solvers.markov.chain import Filter, Predictor, average_prefix_variances
from gpstudy.maths.solvers.prefix import compute_prior_prefix_terms
from gpstudy.maths.solvers.woodbury import FeatureRegression
from gpstudy.maths.spectrum import compute_min_ridge, require_resolvable

# With more states, one filter per training size takes longer than one dense factorisation.
_MAX_PREFIX_STATES = 3


class Traces(NamedTuple):
    """tr S(I − S) and tr S² for the smoother S = K(K + λI)⁻¹. They add up to N."""

    bias: float
    variance: float


class StateSpaceSolver(Solver):
    """The solver of A = B + ΦΦᵀ, where B is the Markov part of K plus the ridge.

    Then A⁻¹ = B⁻¹ − VVᵀ, for V = B⁻¹ΦC⁻ᵀ and CCᵀ = I + ΦᵀB⁻¹Φ.
    """

    def __init__(self, gram: GramMatrix, ridge: float | Array) -> None:
        self.gram = gram
        self.ridge = ridge
        self._form = gram.known_markov_form
        self._ordering = gram.ordering
        self._sorted_ridge = gram.ordering.sort(ridge) if isinstance(ridge, np.ndarray) else ridge
        self._last_predictor: tuple[Array, Predictor] | None = None

    def solve(self, b: Array) -> Array:
        solved = self._solve_markov(self._subtract_features(np.atleast_2d(b.T))[0])
        return solved.T.reshape(b.shape)

    def _whiten(self, rows: Array) -> Array:
        """Return W with WWᵀ = rows B⁻¹ rowsᵀ, for a (k, n) array `rows`."""
        whitened = self._filter.compute_innovations(self._ordering.sort(rows))
        whitened *= np.sqrt(self._filter.precisions)
        return whitened

    def compute_quadratic_form(self, y: Array) -> float:
        # A sum of squares, since subtracting the features' term would cancel.
        residual, coefficients = self._subtract_features(y[None])
        squares = self._filter.compute_innovations(self._ordering.sort(residual))[0]
        squares *= squares
        return float(squares @ self._filter.precisions + np.square(coefficients).sum())

    def compute_log_determinant(self) -> float:
        if not self._form.feature_count:
            return self._filter.compute_log_determinant()
        added = self._regression.capacitance.compute_log_determinant()
        return self._filter.compute_log_determinant() + added

    def compute_evidence_terms(self, y: Array) -> tuple[float, float]:
        """Return yᵀA⁻¹y and log det A, in one pass if there are no features."""
        if self._form.feature_count:
            return self.compute_quadratic_form(y), self.compute_log_determinant()
        return self.gram.chain.compute_evidence_terms(self._sorted_ridge, self._ordering.sort(y))

    def compute_effective_dimension(self) -> float:
        # Unlike 1 − ridge·diag(A⁻¹), the smoother's variances do not cancel at a large ridge.
        return float(np.sum(self.compute_posterior_variance() / self.ridge))

    def compute_inverse_diagonal(self) -> Array:
        markov = self._ordering.unsort(self._filter.compute_inverse_diagonal())
        return markov - sum_column_squares(self._correction) if self._form.feature_count else markov

    def compute_explained_variance(self, X_new: Array) -> Array:
        return evaluate_diagonal(self.gram.kernel, X_new) - self.compute_posterior_variance(X_new)

    def compute_posterior_mean(self, y: Array, X_new: Array | None = None) -> Array:
        residual, coefficients = self._subtract_features(np.atleast_2d(y.T))
        mean = self._compute_markov_mean(residual, X_new)
        if self._form.feature_count:
            mean += coefficients @ self._get_features(X_new)
        return mean.T.reshape(mean.shape[1], *y.shape[1:])

    def compute_posterior_variance(self, X_new: Array | None = None) -> Array:
        if X_new is None:
            variance = self._ordering.unsort(self._filter.compute_posterior_variance())
        else:
            variance = self._get_predictor(X_new).compute_variance()
        if self._form.feature_count:
            markov_mean = self._compute_markov_mean(self._features, X_new)
            unexplained = self._get_features(X_new) - markov_mean
            variance += sum_column_squares(self._regression.inverse_root @ unexplained)
        return variance

    def compute_traces(self) -> Traces:
        """Differentiate log det(I + K/λ) exactly in log λ. It needs one ridge for all rows."""
        bias, variance = self._filter.compute_ridge_derivatives()
        if not self._form.feature_count:
            return Traces(bias, variance)
        # The features add λVVᵀ to the Markov part's smoother.
        V, lam = self._correction, float(self.ridge)
        overlap = lam * V @ V.T
        added = 2 * lam * np.vdot(V, self._compute_markov_mean(V)) + np.vdot(overlap, overlap)
        return Traces(float(bias + overlap.trace() - added), float(variance + added))

    def sum_squared_weights(self, X_new: Array) -> float:
        """Return Σ ‖A⁻¹kₓ‖² over `X_new`, which is the derivative of its variances in λ."""
        blocks = split_into_blocks(len(X_new), self.gram.n)
        weights = (self.solve(self.gram.evaluate_cross(X_new[rows]).T) for rows in blocks)
        return float(sum(np.square(part).sum() for part in weights))

    def _solve_markov(self, rows: Array) -> Array:
        return self._ordering.unsort(self._filter.solve(self._ordering.sort(rows)))

    def _subtract_features(self, rows: Array) -> tuple[Array, Array]:
        """Return `rows` minus the features' part of their posterior mean, and its coefficients."""
        if not self._form.feature_count:
            return rows, np.empty((len(rows), 0))
        coefficients = self._regression.compute_coefficients(self._whiten(rows))
        return rows - coefficients @ self._features, coefficients

    def _compute_markov_mean(self, rows: Array, X_new: Array | None = None) -> Array:
        """Return the Markov part's posterior mean, for each row of training targets in `rows`."""
        if X_new is not None:
            return self._get_predictor(X_new).compute_mean(rows)
        ordered = self._ordering.sort(rows)
        mean = self._filter.solve(ordered)
        mean *= self._sorted_ridge
        return self._ordering.unsort(np.subtract(ordered, mean, out=mean))

    def _get_predictor(self, X_new: Array) -> Predictor:
        # The mean and the variance are mostly requested at the same inputs.
        if self._last_predictor is None or not np.array_equal(self._last_predictor[0], X_new):
            positions = self._form.position(X_new)
            predictor = Predictor(self._form.terms, self._ordering, self._sorted_ridge, positions)
            self._last_predictor = X_new.copy(), predictor
        return self._last_predictor[1]

    def _get_features(self, X_new: Array | None) -> Array:
        return self._features if X_new is None else self._form.features(X_new).T

    @cached_property
    def _filter(self) -> Filter:
        return Filter(self.gram.chain, self._sorted_ridge)

    @property
    def _features(self) -> Array:
        return self.gram.added_features

    @cached_property
    def _regression(self) -> FeatureRegression:
        return FeatureRegression.from_whitened(self._whiten(self._features))

    @cached_property
    def _correction(self) -> Array:
        """Vᵀ."""
        return self._regression.inverse_root @ self._solve_markov(self._features)


class SeriesPath(ExactPath):
    """The exact path for a kernel with a Markov form, in O(n) per ridge. It has no eigenvalues.

    The ridge of row i is the requested ridge times `ridge_factors[i]`. The risk needs the default.
    """

    representation = "statespace"

    def __init__(self, gram: GramMatrix, ridge_factors: float | Array = 1.0) -> None:
        self.gram = gram
        self._ridge_factors = ridge_factors

    def with_gram(self, gram: GramMatrix) -> Self:
        return type(self)(gram)

    @property
    def norm(self) -> float:
        # The features enter by Woodbury's identity, so they do not limit the ridge.
        return self.gram.solved_norm

    @property
    def trace(self) -> float:
        return self.gram.n * self.gram.known_markov_form.variance

    def get_solver(self, lam: float) -> StateSpaceSolver:
        return self.factorize(lam * self._ridge_factors)

    def factorize(self, ridge: float | Array) -> StateSpaceSolver:
        return StateSpaceSolver(self.gram, ridge)

    def require_solvable(self, lam: float, name: str = "lam") -> None:
        if lam < compute_min_ridge(self.trace):
            require_resolvable(lam, self.norm, name)

    def require_least_norm(self, name: str = "lam") -> None:
        raise InputError(
            f"{name} = 0 needs the eigenvalues of K, and a series of {self.gram.n:,} rows is "
            "solved without them: give a positive ridge"
        )

    def require_size(self, row_count: int, name: str) -> None:
        """Accept any `row_count`, since memory is linear in it."""

    def count_affordable_rows(self, dense_row_limit: int) -> int:
        return self.gram.n

    def get_row_order(self) -> RowIndices:
        return self.gram.ordering.sort(np.arange(self.gram.n))

    def compute_posterior_means(self, y: Array, ridges: Array, X_new: Array | None) -> Array:
        return np.array([self.get_solver(lam).compute_posterior_mean(y, X_new) for lam in ridges])

    def compute_risk(self, ridges: Array, X_test: Array | None, f: Array | None) -> RiskTerms:
        return RiskTerms(*np.array([self._compute_risk_at(lam, X_test, f) for lam in ridges]).T)

    def _compute_risk_at(
        self, lam: float, X_test: Array | None, f: Array | None
    ) -> tuple[float, float]:
        solver, n = self.factorize(lam), self.gram.n
        if X_test is None:
            traces = solver.compute_traces()
            bias2, variance = lam * traces.bias / n, traces.variance / n
        else:
            variance = solver.sum_squared_weights(X_test) / len(X_test)
            # The posterior variance at this ridge is the bias² plus λ times the squared weights.
            bias2 = max(solver.compute_posterior_variance(X_test).mean() - lam * variance, 0)
        if f is not None:
            expected = f if X_test is None else f[n:]
            bias2 = float(np.square(solver.compute_posterior_mean(f[:n], X_test) - expected).mean())
        return bias2, variance

    def compute_prefix_risks(
        self, lam: float, rho: float, sigma: float, X_test: Array, sizes: list[int]
    ) -> Array:
        paths = (self.with_gram(self.gram.for_inputs(self.gram.X[:size])) for size in sizes)
        bias2, variance = np.array([path._compute_risk_at(lam, X_test, None) for path in paths]).T
        return np.asarray(rho**2 * bias2 + sigma**2 * variance)

    def compute_prefix_terms(self, lam: float, X_test: Array) -> RiskTerms:
        form = self.gram.known_markov_form
        if form.feature_count or sum(term.states for term in form.terms) > _MAX_PREFIX_STATES:
            return compute_prior_prefix_terms(self.gram, lam, X_test)
        positions, sizes = form.position(self.gram.X), np.arange(1, self.gram.n + 1)
        posterior_variance, squared_weights = average_prefix_variances(
            form.terms, positions, form.position(X_test), lam, sizes
        )
        return RiskTerms((posterior_variance - lam * squared_weights).clip(0), squared_weights)

    def build_training_loss_distribution(
        self, lam: float, rho: float, sigma: float, replicates: int
    ) -> MeanDistribution:
        bias2, variance = self._compute_risk_at(lam, None, None)
        # Each χ² weight is (bias·t(1 − t) + noise·t²)/n, for t = μ/(μ + λ) and μ ≤ ‖K‖.
        bias, noise = lam * rho**2, sigma**2
        t = self.gram.norm / (self.gram.norm + lam)
        if bias > noise:
            t = min(t, bias / (2 * (bias - noise)))
        largest_weight = (bias * t * (1 - t) + noise * t**2) / self.gram.n
        return BoundedSquaredNorm(rho**2 * bias2 + noise * variance, largest_weight, replicates)

    def estimate_risk_rounding(self, lam: float) -> float:
        # The risk comes from derivatives of the filter, and the dimension from the smoother.
        return self.gram.estimate_solve_rounding(lam)
