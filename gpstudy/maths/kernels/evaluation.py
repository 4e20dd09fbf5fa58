"""Evaluating scikit-learn kernels and plain functions, accurately and in blocks.

Every shortcut tests the exact type of a kernel. A subclass may override the formula, so it is
evaluated by calling it on the unchanged inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.limits import KERNEL_BLOCK_CELLS, split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.protocols import Kernel, WithAddedFeatures
from gpstudy.maths.kernels.registry import find_kernel_entry


def compute_features(kernel: Kernel, X: Array) -> Array | None:
    """Return Φ, shape (n, p), with K = ΦΦᵀ, or None if `kernel` has no known features."""
    if (entry := find_kernel_entry(kernel)) and entry.features:
        return entry.features(kernel, X)
    if method := _get_own_method(kernel, "features"):
        return np.asarray(method(X), dtype=np.float64)
    return None


def evaluate_kernel(kernel: Kernel, A: Array, B: Array | None = None) -> Array:
    """Return k(A, B), shape (len(A), len(B)). B defaults to A."""
    is_symmetric = B is None and is_valid_by_construction(kernel, A.shape[1])
    B = A if B is None else B
    if not is_sklearn_kernel(kernel):  # It may do work per call that blocks would repeat.
        return _evaluate_block(kernel, A, B)
    K = np.empty((len(A), len(B)))
    for rows in split_into_blocks(len(A), len(B), max(KERNEL_BLOCK_CELLS, 32 * len(B))):
        columns = slice(rows.stop if is_symmetric else None)
        K[rows, columns] = block = _evaluate_block(kernel, A[rows], B[columns])
        if is_symmetric:
            K[columns, rows] = block.T
    return K


def evaluate_diagonal(kernel: Kernel, X: Array) -> Array:
    """Return k(x, x) for each row of X, without computing the rest of K."""
    blocks = (X[rows] for rows in split_into_blocks(len(X), 64))
    return np.concatenate(
        [combine_leaves(kernel, partial(_compute_leaf_diagonal, X=block)) for block in blocks]
    )


def list_leaf_kernels(kernel: sk.Kernel) -> list[sk.Kernel]:
    """Return the operands of nested sums, products and powers. An operator's subclass is a leaf."""
    if type(kernel) in (sk.Sum, sk.Product):
        return list_leaf_kernels(kernel.k1) + list_leaf_kernels(kernel.k2)
    return list_leaf_kernels(kernel.kernel) if type(kernel) is sk.Exponentiation else [kernel]


def combine_leaves(kernel: sk.Kernel, evaluate_leaf: Callable[[sk.Kernel], Any]) -> Any:
    """Apply the sums, products and powers of `kernel` to `evaluate_leaf` of their operands."""
    if type(kernel) is sk.Sum:
        return combine_leaves(kernel.k1, evaluate_leaf) + combine_leaves(kernel.k2, evaluate_leaf)
    if type(kernel) is sk.Product:
        return combine_leaves(kernel.k1, evaluate_leaf) * combine_leaves(kernel.k2, evaluate_leaf)
    if type(kernel) is sk.Exponentiation:
        return combine_leaves(kernel.kernel, evaluate_leaf) ** kernel.exponent
    return evaluate_leaf(kernel)


def is_valid_by_construction(kernel: sk.Kernel, dimensions: int) -> bool:
    """Return whether `kernel` is symmetric and positive semi-definite by construction."""
    if type(kernel) in (sk.Sum, sk.Product):
        return is_valid_by_construction(kernel.k1, dimensions) and is_valid_by_construction(
            kernel.k2, dimensions
        )
    if type(kernel) is sk.Exponentiation:
        is_natural = kernel.exponent >= 0 and float(kernel.exponent).is_integer()
        return bool(is_natural) and is_valid_by_construction(kernel.kernel, dimensions)
    if isinstance(kernel, WithAddedFeatures):
        return is_valid_by_construction(kernel.base, dimensions)
    if type(kernel) is sk.ConstantKernel:
        return bool(kernel.constant_value >= 0)
    if type(kernel) is sk.RationalQuadratic:
        return bool(kernel.alpha > 0)
    if type(kernel) is sk.ExpSineSquared:
        return dimensions == 1
    return type(kernel) is sk.Matern or find_kernel_entry(kernel) is not None


def _is_sklearn_type(kernel: Kernel) -> bool:
    """Return whether scikit-learn defines the exact type of `kernel`."""
    return bool(type(kernel).__module__ == sk.__name__)


def is_sklearn_kernel(kernel: Kernel) -> bool:
    """Return whether scikit-learn defines all of `kernel`, so that it keeps no state."""
    return all(map(_is_sklearn_type, list_leaf_kernels(kernel)))


def _get_own_method(kernel: Kernel, name: str) -> Callable[[Array], Array] | None:
    """Return the method `name`, unless it is inherited and so may not match the formula."""
    is_own = name in vars(type(kernel)) or name in getattr(kernel, "__dict__", ())
    method = getattr(kernel, name, None)
    return method if callable(method) and (is_own or _is_sklearn_type(kernel)) else None


def _compute_leaf_diagonal(kernel: sk.Kernel, X: Array) -> Array:
    if compute_diagonal := _get_own_method(kernel, "diag"):
        return np.asarray(compute_diagonal(X), dtype=np.float64)
    chunks = (X[rows] for rows in split_into_blocks(len(X), 1, 64))
    return np.concatenate(
        [_evaluate_block(kernel, chunk, chunk).diagonal().copy() for chunk in chunks]
    )


def _evaluate_block(kernel: Kernel, A: Array, B: Array) -> Array:
    try:
        with np.errstate(all="ignore"):
            K = np.asarray(combine_leaves(kernel, partial(_evaluate_leaf, A=A, B=B)), np.float64)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"kernel cannot be evaluated on these inputs: {error}") from error
    if K.shape != (len(A), len(B)):
        raise InputError(f"kernel must return shape {(len(A), len(B))}, but gave {K.shape}")
    if not np.isfinite(K).all():
        raise InputError("kernel returned NaN or infinity")
    return K


def _evaluate_leaf(kernel: sk.Kernel, A: Array, B: Array) -> Any:
    if _is_sklearn_type(kernel) and kernel.is_stationary():
        # scikit-learn divides by the length before it subtracts, which loses large offsets.
        return kernel(A - B[0], B - B[0])
    return kernel(A, B)
