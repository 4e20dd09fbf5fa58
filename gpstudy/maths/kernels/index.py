"""A kernel on a column of indices, such as groups, outputs or sites."""

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.validation import Array


class IndexKernel(sk.Kernel):  # type: ignore[misc]
    """k(a, b) = matrix[a[column], b[column]], which is `pm.gp.cov.Coregion` in NumPy."""

    def __init__(self, matrix: Array, column: int) -> None:
        self.matrix, self.column = matrix, column

    def __call__(self, A: Array, B: Array | None = None) -> Array:
        rows, columns = (X[:, self.column].astype(int) for X in (A, A if B is None else B))
        return np.asarray(self.matrix[np.ix_(rows, columns)])

    def diag(self, X: Array) -> Array:
        return np.asarray(self.matrix.diagonal()[X[:, self.column].astype(int)])

    def is_stationary(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Coregion({len(self.matrix)} levels in column {self.column})"
