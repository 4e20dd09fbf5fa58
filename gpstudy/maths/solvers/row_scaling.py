"""One ridge per row, reduced to a single ridge by scaling the rows.

For S = diag(s), K + λS² = S(S⁻¹KS⁻¹ + λI)S. Every algorithm that is based on eigenvectors needs
this reduction. The Cholesky and Kalman solvers add the ridges to the diagonal directly.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.validation import Array
from gpstudy.maths.kernels import evaluation
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import LeaveOneOut, RidgePath, Solver


class RowScaledGram(GramMatrix):
    """S⁻¹KS⁻¹ for the K of `source`. Its inputs have 1/`row_scale` appended as a column."""

    def __init__(self, source: GramMatrix, row_scale: Array) -> None:
        inputs = np.column_stack([source.X, 1 / row_scale])
        super().__init__(_RowWeightedKernel(source.kernel), inputs)
        self.source = source
        self.row_scale = row_scale

    @property
    def matrix(self) -> Array:
        return self.source.matrix / np.outer(self.row_scale, self.row_scale)


class _RowWeightedKernel(sk.Kernel):  # type: ignore[misc]
    """w·k(x, x′)·w′, where the weight w is the last column of the inputs."""

    def __init__(self, inner: Kernel) -> None:
        self.inner = inner

    def __call__(self, X: Array, Y: Array | None = None) -> Array:
        other = X if Y is None else Y
        K = evaluation.evaluate_kernel(self.inner, X[:, :-1], None if other is X else other[:, :-1])
        return np.asarray(K * np.outer(X[:, -1], other[:, -1]))

    def diag(self, X: Array) -> Array:
        return np.asarray(evaluation.evaluate_diagonal(self.inner, X[:, :-1]) * X[:, -1] ** 2)

    def is_stationary(self) -> bool:
        return False


class RowScaledPath(RidgePath):
    """The solvers of K + λS², from `scaled_path`, a path of `scaled_gram`."""

    def __init__(self, scaled_gram: RowScaledGram, scaled_path: RidgePath) -> None:
        self.gram = scaled_gram.source
        self.curve_ridge_count = scaled_path.curve_ridge_count
        self._row_scale = scaled_gram.row_scale
        self._scaled_path = scaled_path

    @property
    def eigenvalues(self) -> Array:
        return self._scaled_path.eigenvalues

    @property
    def approximation_notes(self) -> list[str]:
        return self._scaled_path.approximation_notes

    def get_solver(self, lam: float) -> Solver:
        return _RowScaledSolver(self.gram, self._row_scale, self._scaled_path.get_solver(lam))

    def compute_leave_one_out(self, y: Array, ridges: Array) -> LeaveOneOut:
        residual, variance = self._scaled_path.compute_leave_one_out(y / self._row_scale, ridges)
        residual *= self._row_scale[:, None]
        variance *= self._row_scale[:, None] ** 2
        return LeaveOneOut(residual, variance)


class _RowScaledSolver(Solver):
    """One ridge of a `RowScaledPath`. New inputs have the scale 1."""

    def __init__(self, gram: GramMatrix, row_scale: Array, scaled_solver: Solver) -> None:
        self.gram = gram
        self.ridge = scaled_solver.ridge * row_scale**2
        self._row_scale = row_scale
        self._scaled_solver = scaled_solver

    def solve(self, b: Array) -> Array:
        return self._divide_rows(self._scaled_solver.solve(self._divide_rows(b)))

    def compute_log_determinant(self) -> float:
        return self._scaled_solver.compute_log_determinant() + 2 * float(
            np.log(self._row_scale).sum()
        )

    def compute_inverse_diagonal(self) -> Array:
        return self._scaled_solver.compute_inverse_diagonal() / self._row_scale**2

    def compute_explained_variance(self, X_new: Array) -> Array:
        return self._scaled_solver.compute_explained_variance(_append_unit_weights(X_new))

    def compute_quadratic_form(self, y: Array) -> float:
        return self._scaled_solver.compute_quadratic_form(self._divide_rows(y))

    def compute_posterior_mean(self, y: Array, X_new: Array | None = None) -> Array:
        if X_new is None:
            return super().compute_posterior_mean(y)
        return self._scaled_solver.compute_posterior_mean(
            self._divide_rows(y), _append_unit_weights(X_new)
        )

    def compute_effective_dimension(self) -> float:
        return self._scaled_solver.compute_effective_dimension()

    def _divide_rows(self, b: Array) -> Array:
        return (b.T / self._row_scale).T


def _append_unit_weights(X: Array) -> Array:
    return np.column_stack([X, np.ones(len(X))])


@dataclass(frozen=True)
class Eigenbasis:
    """f − mean = `vectors` @ c, where cⱼ ~ N(0, ρ² `values`ⱼ) is observed with noise `sigma`.

    With one σ, these are the eigenvectors and eigenvalues of K. With a σ per row, they are those
    of K after each row is divided by its `row_scale`, which equalises the noise.
    """

    gram: GramMatrix
    scaled_gram: GramMatrix
    row_scale: Array | None
    sigma: float | None

    @classmethod
    def from_gram(cls, gram: GramMatrix, sigma: float | Array | None) -> "Eigenbasis":
        if not isinstance(sigma, np.ndarray):
            return cls(gram, gram, None, sigma)
        # The geometric mean preserves volume, so the rotated y has the density of y itself.
        mean_sigma = float(np.exp(np.log(sigma).mean()))
        row_scale = sigma / mean_sigma
        return cls(gram, RowScaledGram(gram, row_scale), row_scale, mean_sigma)

    @property
    def values(self) -> Array:
        return self.scaled_gram.spectrum.values

    @property
    def rotation(self) -> Array:
        return self.scaled_gram.spectrum.vectors

    @property
    def vectors(self) -> Array:
        return self.rotation if self.row_scale is None else self.row_scale[:, None] * self.rotation

    def to_coordinates(self, values: Array) -> Array:
        """Return c for a vector of `values` at the inputs, or for each row of a matrix."""
        return (values if self.row_scale is None else values / self.row_scale) @ self.rotation

    def compute_extension(self, X_test: Array) -> tuple[Array, Array]:
        """Return A, shape (m, n), and R, shape (m, m), that extend f to `X_test`.

        f_test − mean = ρ(Az + Rz′) for c = ρ√μ z, where z and z′ are standard normal. The columns
        of A for zero eigenvalues are zero.
        """
        scale = np.sqrt(self.values)
        cross = self.to_coordinates(self.gram.evaluate_cross(X_test))
        loadings = np.divide(cross, scale, out=np.zeros_like(cross), where=scale > 0)
        prior = self.gram.for_inputs(X_test).matrix
        variances, directions = np.linalg.eigh(prior - loadings @ loadings.T)
        return loadings, directions * np.sqrt(variances.clip(0))
