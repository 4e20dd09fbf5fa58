"""The low-rank solver: Woodbury's identity on a Nyström approximation K̃ = ΦΦᵀ.

It takes O(n·rank²) time and O(n + rank²) memory. Φ is only computed in blocks of rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.evaluation import evaluate_diagonal, evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import LeaveOneOut, RidgePath, Solver
from gpstudy.maths.spectrum import compute_spectrum

MAX_LANDMARKS = 1500
_MAX_CANDIDATES = 3000


@dataclass(frozen=True)
class Nystrom:
    """φ(x) = L⁻¹k(Z, x), for landmarks Z with k(Z, Z) = LLᵀ."""

    kernel: Kernel
    landmarks: Array
    factor: Array

    @classmethod
    def from_candidates(cls, kernel: Kernel, candidates: Array, max_rank: int) -> "Nystrom":
        """Select up to `max_rank` landmarks from `candidates` by pivoted Cholesky factorization."""
        K = evaluate_kernel(kernel, candidates)
        # Smaller pivots are rounding error, and dividing by them would break K̃ ≼ K.
        tolerance = 1e-12 * K.diagonal().max()
        factor, order, rank, _ = linalg.lapack.dpstrf(K.T, tol=tolerance, lower=1, overwrite_a=1)
        if rank == 0:
            return cls(kernel, candidates[:1], np.ones((1, 1)))
        rank = min(rank, max_rank)
        return cls(kernel, candidates[order[:rank] - 1], np.tril(factor[:rank, :rank]))

    @property
    def rank(self) -> int:
        return len(self.landmarks)

    def truncate(self, rank: int) -> "Nystrom":
        """Return the approximation on the first `rank` landmarks."""
        return Nystrom(self.kernel, self.landmarks[:rank], self.factor[:rank, :rank].copy())

    def features(self, X: Array) -> Array:
        """Return Φ, shape (len(X), rank)."""
        cross = evaluate_kernel(self.kernel, X, self.landmarks).T
        # The transpose of the row-major factor is already in BLAS's order.
        solved = linalg.blas.dtrsm(1.0, self.factor.T, cross, trans_a=1, overwrite_b=1)
        return np.asarray(solved.T)

    def compute_omitted_variances(self, X: Array) -> Array:
        """Return the diagonal of K − K̃."""
        return np.asarray(
            evaluate_diagonal(self.kernel, X) - np.square(self.features(X)).sum(axis=1)
        )

    def compute_moments(self, X: Array, y: Array | None = None) -> tuple[Array, Array, Array]:
        """Return ΦᵀΦ, the diagonal of K − K̃, and Φᵀy (zero if `y` is None), in one pass."""
        moment = np.zeros((self.rank, self.rank), order="F")
        residual, projected = evaluate_diagonal(self.kernel, X), np.zeros(self.rank)
        for rows in split_into_blocks(len(X), self.rank):
            block = self.features(X[rows])
            linalg.blas.dsyrk(1.0, block.T, beta=1.0, c=moment, overwrite_c=1)
            residual[rows] -= np.einsum("ij,ij->i", block, block)
            if y is not None:
                projected += np.einsum("i,ij->j", y[rows], block)
        return moment + np.triu(moment, 1).T, residual, projected


def select_landmarks(kernel: Kernel, X: Array, ridge_per_row: float) -> Nystrom:
    """Select landmarks among random rows of X, for a ridge of `ridge_per_row` times the rows."""
    rows = np.random.default_rng(0).choice(len(X), min(len(X), _MAX_CANDIDATES), replace=False)
    nystrom = Nystrom.from_candidates(kernel, X[rows], MAX_LANDMARKS)
    # Further landmarks would add less to the spectrum than a tenth of the ridge.
    useful_rank = int((nystrom.factor.diagonal() ** 2 > ridge_per_row / 10).sum())
    return nystrom.truncate(max(useful_rank, 1))


class LowRankPath(RidgePath):
    """Features that are rotated so that ΦᵀΦ = diag(μ), with enough landmarks for ridges near `lam`.

    Each pass over the rows is costly, so the first one also projects the targets `y`.

    Attributes
    ----------
    omitted_fraction : float
        The fraction of tr K that the approximation omits. Variances include that part.
    """

    def __init__(self, gram: GramMatrix, y: Array, lam: float) -> None:
        self.gram = gram
        nystrom = select_landmarks(gram.kernel, gram.X, lam / gram.n)
        moment, omitted_variances, projected = nystrom.compute_moments(gram.X, y)
        spectrum = compute_spectrum(moment)
        self._eigenvalues = spectrum.values
        self.landmarks = nystrom.landmarks
        # L⁻ᵀV takes kernel values to rotated features in one product.
        self.basis: Array = linalg.solve_triangular(nystrom.factor.T, spectrum.vectors)
        self._omitted_variances = omitted_variances.clip(0)
        omitted_trace = self._omitted_variances.sum()
        self.omitted_fraction = float(omitted_trace / (omitted_trace + self.eigenvalues.sum()))
        self._y = y
        self._projected_y: Array = projected @ spectrum.vectors

    @property
    def eigenvalues(self) -> Array:
        return self._eigenvalues

    @property
    def approximation_notes(self) -> list[str]:
        return [
            f"The fit, its likelihood and its leave-one-out errors use all rows, but a rank-"
            f"{len(self.eigenvalues):,} approximation of K that leaves out "
            f"{self.omitted_fraction:.2g} of its trace."
        ]

    def get_solver(self, lam: float) -> "LowRankSolver":
        return LowRankSolver(self, lam)

    def compute_leave_one_out(self, y: Array, ridges: Array) -> LeaveOneOut:
        inverse = 1 / (self.eigenvalues[:, None] + ridges)
        coefficients = self.project(y)[:, None] * inverse
        residual, variance = np.empty((2, len(y), len(ridges)))
        for rows, cross in self.iter_cross_blocks(self.gram.X):
            features = cross @ self.basis
            weights = (y[rows, None] - features @ coefficients) / ridges
            leverage = np.square(features) @ inverse
            part = LeaveOneOut.from_weights(weights, (1 - leverage).clip(1e-12) / ridges)
            residual[rows] = part.residual
            variance[rows] = part.variance + self._omitted_variances[rows, None]
        return LeaveOneOut(residual, variance)

    def project(self, b: Array) -> Array:
        """Return Φᵀb."""
        if np.array_equal(b, self._y):
            return self._projected_y
        parts = [cross.T @ b[rows] for rows, cross in self.iter_cross_blocks(self.gram.X)]
        return np.asarray(self.basis.T @ np.sum(parts, axis=0))

    def multiply_features(self, X: Array, coefficients: Array) -> Array:
        """Return Φ @ `coefficients` at the inputs X."""
        weights = self.basis @ coefficients
        return np.concatenate([cross @ weights for _, cross in self.iter_cross_blocks(X)])

    def multiply_squared_features(self, X: Array, coefficients: Array) -> Array:
        """Return Φ² @ `coefficients` at the inputs X, with Φ squared elementwise."""
        features = (cross @ self.basis for _, cross in self.iter_cross_blocks(X))
        return np.concatenate([np.square(part) @ coefficients for part in features])

    def iter_cross_blocks(self, X: Array) -> Iterator[tuple[slice, Array]]:
        """Yield blocks of rows of X, and the kernel between them and the landmarks."""
        for rows in split_into_blocks(len(X), len(self.landmarks)):
            yield rows, evaluate_kernel(self.gram.kernel, X[rows], self.landmarks)


class LowRankSolver(Solver):
    """One ridge of a `LowRankPath`, where A⁻¹ = (I − Φ diag(μ + λ)⁻¹ Φᵀ)/λ."""

    def __init__(self, path: LowRankPath, lam: float) -> None:
        self.gram = path.gram
        self.ridge = lam
        self._path = path
        self._inverse = 1 / (path.eigenvalues + lam)

    def solve(self, b: Array) -> Array:
        return (b - self.compute_posterior_mean(b)) / self.ridge

    def compute_log_determinant(self) -> float:
        relative = np.log1p(self._path.eigenvalues / self.ridge).sum()
        return float(relative + self.gram.n * np.log(self.ridge))

    def compute_inverse_diagonal(self) -> Array:
        return (1 - self._path.multiply_squared_features(self.gram.X, self._inverse)) / self.ridge

    def compute_explained_variance(self, X_new: Array) -> Array:
        return self._path.multiply_squared_features(X_new, self._path.eigenvalues * self._inverse)

    def compute_effective_dimension(self) -> float:
        return float(self._path.eigenvalues @ self._inverse)

    def compute_quadratic_form(self, y: Array) -> float:
        return float((y @ y - self._path.project(y) ** 2 @ self._inverse) / self.ridge)

    def compute_posterior_mean(self, y: Array, X_new: Array | None = None) -> Array:
        coefficients = (self._path.project(y).T * self._inverse).T
        return self._path.multiply_features(self.gram.X if X_new is None else X_new, coefficients)
