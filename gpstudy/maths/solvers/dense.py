"""The dense solver: one Cholesky factor in O(n³) time, and the least-norm fit at λ = 0."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from scipy import linalg

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import LeaveOneOut, Solver, compute_normal_log_density
from gpstudy.maths.spectrum import compute_min_ridge


def solve_ridge_system(K: Array, ridge: float | Array, b: Array) -> Array:
    """Return (K + diag(ridge))⁻¹b for a plain matrix K."""
    return Cholesky.factorize(K, ridge).solve(b)


class Cholesky:
    """A positive definite matrix A = LLᵀ, stored as its `lower` triangular factor L."""

    def __init__(self, lower: Array) -> None:
        self.lower = lower

    @classmethod
    def factorize(cls, K: Array, ridge: float | Array = 0.0, overwrite: bool = False) -> Self:
        """Factorize K + diag(ridge) from the upper triangle of K, or raise `LinAlgError`."""
        shifted = (K if overwrite else K.copy()).T  # LAPACK needs column-major order.
        shifted[np.diag_indices(len(K))] += ridge
        return cls(linalg.cholesky(shifted, lower=True, overwrite_a=True, check_finite=False))

    def solve(self, b: Array) -> Array:
        """Return A⁻¹b."""
        return np.asarray(linalg.cho_solve((self.lower, True), b, check_finite=False))

    def whiten(self, b: Array, overwrite: bool = False) -> Array:
        """Return L⁻¹b."""
        return np.asarray(
            linalg.solve_triangular(
                self.lower, b, lower=True, overwrite_b=overwrite, check_finite=False
            )
        )

    def compute_log_determinant(self) -> float:
        return float(2 * np.log(np.abs(self.lower.diagonal())).sum())

    def invert_factor(self, overwrite: bool = False) -> Array:
        """Return L⁻¹. `overwrite` invalidates this object."""
        return np.asarray(linalg.lapack.dtrtri(self.lower, lower=1, overwrite_c=overwrite)[0])

    def invert_matrix(self, overwrite: bool = False) -> Array:
        """Return the lower triangle of A⁻¹. `overwrite` invalidates this object."""
        return np.asarray(linalg.lapack.dpotri(self.lower, lower=1, overwrite_c=overwrite)[0])

    def compute_inverse_diagonal(self) -> Array:
        return sum_column_squares(self.invert_factor())

    def compute_log_density(self, y: Array, rho: float) -> float:
        """Return log N(y; 0, ρ²A)."""
        quadratic = float(y @ self.solve(y))
        return compute_normal_log_density(quadratic, self.compute_log_determinant(), rho, len(y))

    def compute_leave_one_out(self, y: Array) -> LeaveOneOut:
        """Return the error of predicting each entry of y ~ N(0, A) from the others."""
        return LeaveOneOut.from_weights(self.solve(y), self.compute_inverse_diagonal())


class DenseSolver(Solver):
    """A solver that stores the Cholesky factor of A."""

    def __init__(self, gram: GramMatrix, ridge: float | Array) -> None:
        self.gram = gram
        self.ridge = ridge
        self._cholesky = Cholesky.factorize(gram.matrix, ridge)

    def solve(self, b: Array) -> Array:
        return self._cholesky.solve(b)

    def compute_log_determinant(self) -> float:
        return self._cholesky.compute_log_determinant()

    def compute_inverse_diagonal(self) -> Array:
        return self._cholesky.compute_inverse_diagonal()

    def compute_inverse_block(self, rows: RowIndices) -> Array:
        if 3 * len(rows) < self.gram.n:  # The whole inverse costs as much as n/3 solves.
            return super().compute_inverse_block(rows)
        lower = self._cholesky.invert_matrix()
        return np.asarray((lower + np.tril(lower, -1).T)[np.ix_(rows, rows)])

    def compute_explained_variance(self, X_new: Array) -> Array:
        return np.concatenate([sum_column_squares(part) for part in self.whiten_cross(X_new)])

    def whiten_cross(self, X_new: Array) -> Iterator[Array]:
        """Yield L⁻¹kₓ in blocks of columns. Row i is the contribution of observation i."""
        for rows in split_into_blocks(len(X_new), self.gram.n, 2**23):
            yield self._cholesky.whiten(self.gram.evaluate_cross(X_new[rows]).T, overwrite=True)


def sum_column_squares(matrix: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", matrix, matrix))


def solve_least_norm(gram: GramMatrix, lam: float, b: Array) -> Array:
    """Return (K + λI)⁺b, without the eigendecomposition of K."""
    if lam > 0:
        return solve_ridge_system(gram.matrix, lam, b)
    # `require_least_norm` leaves no eigenvalue near this cutoff.
    return np.asarray(linalg.lstsq(gram.matrix, b, cond=compute_min_ridge(1) / 10)[0])


def compute_conditioning_ridge(gram: GramMatrix, lam: Array) -> Array:
    """Return `lam` with the smallest nonzero eigenvalue for 0. Rounding grows as its inverse."""
    if lam.min() > 0:
        return lam
    return np.where(lam > 0, lam, gram.spectrum.values[gram.spectrum.rank - 1])
