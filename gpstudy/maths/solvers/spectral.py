"""The dense solver for many ridges: one eigendecomposition, and then O(n²) for each."""

from functools import cached_property
from typing import Self

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_dense_size, split_into_blocks
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.distributions import (
    MeanDistribution,
    RowIndices,
    compute_training_loss_distribution,
)
from gpstudy.maths.filters import RIDGE, SpectralFilter
from gpstudy.maths.kernels.evaluation import compute_features, evaluate_diagonal, list_leaf_kernels
from gpstudy.maths.solvers.dense import DenseSolver
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import ExactPath, LeaveOneOut, RiskTerms, Solver
from gpstudy.maths.solvers.prefix import compute_prefix_variances, compute_prior_prefix_terms
from gpstudy.maths.spectrum import clip_variance, compute_min_ridge, compute_ridge_filter


class SpectralPath(ExactPath):
    """The exact path for any kernel, with K = U diag(μ) Uᵀ.

    `compute_risk` and `build_training_loss_distribution` describe `estimator`, and all else KRR.
    """

    representation = "spectral"

    def __init__(self, gram: GramMatrix, estimator: SpectralFilter = RIDGE) -> None:
        self.gram = gram
        self.estimator = estimator

    def with_gram(self, gram: GramMatrix) -> Self:
        return type(self)(gram, self.estimator)

    @property
    def eigenvalues(self) -> Array:
        return self.gram.spectrum.values

    @property
    def trace(self) -> float:
        return float(self.gram.diagonal.sum())

    def factorize(self, ridge: float | Array) -> DenseSolver:
        return DenseSolver(self.gram, ridge)

    def get_solver(self, lam: float) -> "SpectralSolver":
        return SpectralSolver(self, lam)

    def compute_leave_one_out(self, y: Array, ridges: Array) -> LeaveOneOut:
        U = self.gram.spectrum.vectors
        inverse = 1 / (self.eigenvalues[:, None] + ridges)
        return LeaveOneOut.from_weights(U @ ((y @ U)[:, None] * inverse), np.square(U) @ inverse)

    def require_solvable(self, lam: float, name: str = "lam") -> None:
        self.gram.require_resolvable(lam, name)

    def require_least_norm(self, name: str = "lam") -> None:
        if not _has_resolvable_rank(self.gram):
            min_ridge = compute_min_ridge(self.gram.norm)
            raise InputError(
                f"{name} = 0 is beyond double precision here: some eigenvalues of K cannot be told "
                f"from rounding error. The least usable ridge is {min_ridge:.3g}"
            )

    def require_size(self, row_count: int, name: str) -> None:
        require_dense_size(row_count, name)

    def count_affordable_rows(self, dense_row_limit: int) -> int:
        return min(self.gram.n, dense_row_limit)

    def get_row_order(self) -> RowIndices:
        return np.arange(self.gram.n)

    def compute_posterior_means(self, y: Array, ridges: Array, X_new: Array | None) -> Array:
        mu, U = self.eigenvalues, self.gram.spectrum.vectors
        rotated_weights = y @ U * compute_ridge_filter(mu, ridges).inverse
        if X_new is None:
            return np.asarray((rotated_weights * mu) @ U.T)
        return self.gram.multiply_cross(X_new, U @ rotated_weights.T).T

    def compute_risk(self, ridges: Array, X_test: Array | None, f: Array | None) -> RiskTerms:
        gram = self.gram
        if X_test is not None:
            return self._compute_test_risk(ridges, X_test, f)
        if f is None:  # The eigenvectors are not needed.
            mu = energy = gram.eigenvalues
        else:
            mu, energy = self.eigenvalues, np.square(f @ gram.spectrum.vectors)
        return compute_training_risk(mu, energy, ridges, gram.n, self.estimator)

    def _compute_test_risk(self, ridges: Array, X_test: Array, f: Array | None) -> RiskTerms:
        mu, U, n = self.eigenvalues, self.gram.spectrum.vectors, self.gram.n
        factors = self.estimator.compute_factors(mu, ridges)
        inverse = factors.inverse
        weights = None if f is None else inverse * (f[:n] @ U)
        power, bias2 = np.zeros(n), np.zeros(len(ridges))
        for rows in split_into_blocks(len(X_test), n):
            cross = self.gram.evaluate_cross(X_test[rows]) @ U
            power += np.square(cross).sum(axis=0)
            if f is not None and weights is not None:
                bias2 += np.square(weights @ cross.T - f[n:][rows]).sum(axis=1)
        if f is None:
            # k(z, z) − 2wᵀk_z + wᵀKw, summed over the test inputs z.
            prior = evaluate_diagonal(self.gram.kernel, X_test).sum()
            unexplained = prior - factors.compute_error_reduction(1, 0) @ power
            bias2 = clip_variance(unexplained, prior)
        return RiskTerms(bias2 / len(X_test), inverse**2 @ power / len(X_test))

    def compute_prefix_terms(self, lam: float, X_test: Array) -> RiskTerms:
        return compute_prior_prefix_terms(self.gram, lam, X_test)

    def compute_prefix_risks(
        self, lam: float, rho: float, sigma: float, X_test: Array, sizes: list[int]
    ) -> Array:
        if lam == (sigma / rho) ** 2:  # The risk at λ* is the posterior variance, which is cheaper.
            risks = rho**2 * compute_prefix_variances(self.gram, lam, X_test)
        else:
            bias2, variance = self.compute_prefix_terms(lam, X_test)
            risks = rho**2 * bias2 + sigma**2 * variance
        return np.asarray(risks[np.array(sizes) - 1])

    def build_training_loss_distribution(
        self, lam: float, rho: float, sigma: float, replicates: int
    ) -> MeanDistribution:
        return compute_training_loss_distribution(
            self.eigenvalues, lam, rho, sigma, replicates, self.estimator
        )

    def estimate_risk_rounding(self, lam: float) -> float:
        return 0.0  # Both are sums over the same eigenvalues.

    @cached_property
    def squared_vectors(self) -> Array:
        return np.square(self.gram.spectrum.vectors)


class SpectralSolver(Solver):
    """One ridge of a `SpectralPath`. At λ = 0, it applies the pseudo-inverse of K."""

    def __init__(self, path: SpectralPath, lam: float) -> None:
        self.gram = path.gram
        self.ridge = lam
        self._path = path
        self._U = path.gram.spectrum.vectors
        self._inverse: Array = compute_ridge_filter(path.eigenvalues, np.array([lam])).inverse[0]

    def solve(self, b: Array) -> Array:
        return self._U @ (b.T @ self._U * self._inverse).T

    def compute_log_determinant(self) -> float:
        return float(-np.log(self._inverse).sum())

    def compute_inverse_diagonal(self) -> Array:
        return self._path.squared_vectors @ self._inverse

    def compute_posterior_variance(self, X_new: Array | None = None) -> Array:
        if X_new is not None:
            return super().compute_posterior_variance(X_new)
        # This sum has no cancellation, and so takes O(n²) time at any ridge.
        return self._path.squared_vectors @ (self.ridge * self._path.eigenvalues * self._inverse)

    def compute_explained_variance(self, X_new: Array) -> Array:
        rotated = (
            self.gram.evaluate_cross(X_new[rows]) @ self._U
            for rows in split_into_blocks(len(X_new), self.gram.n)
        )
        return np.concatenate([np.square(part) @ self._inverse for part in rotated])

    def compute_effective_dimension(self) -> float:
        return float(self._path.eigenvalues @ self._inverse)


def compute_training_risk(
    mu: Array, energy: Array, ridges: Array, n: int, estimator: SpectralFilter = RIDGE
) -> RiskTerms:
    """Return the in-sample risk for a truth with mean square `energy` along each eigenvector."""
    bias2, variance = np.empty((2, len(ridges)))
    for rows in split_into_blocks(len(ridges), len(mu)):
        shrinkage = estimator.compute_factors(mu, ridges[rows])
        bias2[rows] = np.square(shrinkage.residual_fraction) @ energy
        variance[rows] = np.square(shrinkage.fit_fraction).sum(axis=1)
    return RiskTerms(bias2 / n, variance / n)


def _has_resolvable_rank(gram: GramMatrix) -> bool:
    """Return whether every eigenvalue of K is either exactly zero or well above rounding error."""
    spectrum = gram.spectrum
    smallest = spectrum.values[max(spectrum.rank, 1) - 1]
    if smallest <= compute_min_ridge(gram.norm):
        return False
    if spectrum.rank == len(np.unique(gram.X, axis=0)):
        return True
    # K is singular for some other reason than repeated inputs, or rounding made it look so.
    if (Phi := compute_features(gram.kernel, gram.X)) is not None:
        lengths = np.linalg.norm(Phi, axis=0)
        return bool(spectrum.rank == np.linalg.matrix_rank(Phi / np.where(lengths, lengths, 1)))
    leaf_types = {type(leaf) for leaf in list_leaf_kernels(gram.kernel)}
    if leaf_types & {sk.RBF, sk.Matern, sk.RationalQuadratic}:
        return False  # These have full rank on distinct inputs.
    # Eigenvalues that merely decay into the rounding error leave no gap this wide.
    return bool(smallest >= np.sqrt(EPS) * gram.norm)
