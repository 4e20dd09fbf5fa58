"""Kernels that depend on the inputs only through their lengths and their angle."""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array


class _ParameterFreeKernel(sk.Kernel):  # type: ignore[misc]
    def __init__(self) -> None:
        """scikit-learn reads a kernel's parameters from this signature."""

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Any:
        K = self._evaluate(np.atleast_2d(X), np.atleast_2d(X if Y is None else Y))
        return (K, np.empty((*K.shape, 0))) if eval_gradient else K

    def _evaluate(self, A: Array, B: Array) -> Array:
        raise NotImplementedError

    def is_stationary(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class DotKernel(_ParameterFreeKernel):
    """k(x, x′) = x·x′/p for p input columns, so that standard inputs have k(x, x) near 1.

    Examples
    --------
    >>> DotKernel()(np.array([[1.0, 3.0]]))
    array([[5.]])
    """

    def features(self, X: Array) -> Array:
        """Return Φ, shape (n, p), with K = ΦΦᵀ."""
        return np.asarray(X / np.sqrt(X.shape[1]))

    def diag(self, X: Array) -> Array:
        return np.asarray(np.square(X).mean(axis=1))

    def _evaluate(self, A: Array, B: Array) -> Array:
        return np.asarray(A @ B.T / A.shape[1])


class NeuralTangentKernel(_ParameterFreeKernel):
    """The neural tangent kernel of one wide ReLU layer without biases, with k(x, x) = ‖x‖².

    At the angle θ between x and x′, it is ‖x‖‖x′‖ (cos θ (1 − θ/π) + sin θ/(2π)).

    Examples
    --------
    >>> NeuralTangentKernel()(np.eye(2)).round(3)
    array([[1.   , 0.159],
           [0.159, 1.   ]])
    """

    def diag(self, X: Array) -> Array:
        return np.asarray(np.square(X).sum(axis=1))

    def _evaluate(self, A: Array, B: Array) -> Array:
        (a_lengths, a), (b_lengths, b) = _to_polar(A), _to_polar(B)
        K = np.outer(a_lengths, b_lengths)
        for rows in split_into_blocks(len(A), len(B), 2**16):
            # The arccosine of a·b would lose half the digits of a small angle.
            angle = 2 * np.arctan2(cdist(a[rows], b), cdist(a[rows], -b))
            K[rows] *= np.cos(angle) * (1 - angle / np.pi) + np.sin(angle) / (2 * np.pi)
        return K


def _to_polar(X: Array) -> tuple[Array, Array]:
    """Return the norm and the unit vector of each row of X."""
    lengths = np.linalg.norm(X, axis=1)
    return lengths, X / np.where(lengths > 0, lengths, 1)[:, None]
