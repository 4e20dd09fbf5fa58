"""Validation that a kernel is symmetric, positive semi-definite and free of white noise."""

import copy

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.kernels.evaluation import (
    evaluate_diagonal,
    evaluate_kernel,
    is_valid_by_construction,
)
from gpstudy.maths.kernels.from_pymc import PyMCKernel, convert_pymc_covariance
from gpstudy.maths.kernels.protocols import Kernel, PyMCCovariance
from gpstudy.maths.spectrum import compute_eigenvalues

_PROBED_ROWS = 200


def validate_kernel(kernel: sk.Kernel, X: Array) -> Kernel:
    """Check `kernel` on the first rows of X, and return a copy of it."""
    if isinstance(kernel, PyMCCovariance) and not isinstance(kernel, type):
        try:
            kernel = convert_pymc_covariance(kernel, X)
        except InputError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"kernel cannot be evaluated on these inputs: {reason}") from error
    if isinstance(kernel, PyMCKernel):
        return kernel  # Each evaluation builds a graph, so it is tested only when K is formed.
    if not callable(kernel) or isinstance(kernel, type):
        raise InputError(
            "kernel must be a scikit-learn kernel, a PyMC covariance or a function k(A, B), "
            f"not {kernel!r}"
        )
    if _contains_white_kernel(kernel):
        raise InputError("kernel holds a WhiteKernel: noise belongs in sigma")
    is_known_valid = is_valid_by_construction(kernel, X.shape[1])
    probe = X[: 2 if is_known_valid else _PROBED_ROWS]
    K = compute_valid_gram(kernel, probe)
    if isinstance(kernel, sk.Kernel) and not np.allclose(
        evaluate_diagonal(kernel, probe), K.diagonal(), rtol=1e-9, atol=0
    ):
        raise InputError("kernel differs between k(X) and k(X, X): noise belongs in sigma")
    # `sklearn.base.clone` would drop any attribute that a subclass sets after its constructor.
    kernel_copy: Kernel = copy.deepcopy(kernel) if isinstance(kernel, sk.Kernel) else kernel
    return kernel_copy


def _contains_white_kernel(kernel: sk.Kernel) -> bool:
    """Return whether `kernel` contains a `WhiteKernel`, including through subclasses."""
    if isinstance(kernel, sk.KernelOperator):
        return _contains_white_kernel(kernel.k1) or _contains_white_kernel(kernel.k2)
    if isinstance(kernel, sk.Exponentiation):
        return _contains_white_kernel(kernel.kernel)
    return isinstance(kernel, sk.WhiteKernel)


def compute_valid_gram(kernel: Kernel, X: Array) -> Array:
    """Return k(X, X), or raise `InputError` unless it is symmetric and positive semi-definite."""
    K = evaluate_kernel(kernel, X)
    if is_valid_by_construction(kernel, X.shape[1]):
        return K
    asymmetry = float(np.abs(K - K.T).max())
    if asymmetry > 1e6 * EPS * np.abs(K).max():
        raise InputError(f"kernel is not symmetric: k(a, b) and k(b, a) differ by {asymmetry:.3g}")
    K = (K + K.T) / 2
    try:
        np.linalg.cholesky(K + 100 * EPS * abs(np.trace(K)) * np.eye(len(K)))
    except np.linalg.LinAlgError:
        compute_eigenvalues(K)  # Raises for a negative eigenvalue beyond rounding error.
    return K
