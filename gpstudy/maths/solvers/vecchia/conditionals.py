"""A kernel within many small sets of points, and the last point's distribution given the others.

The points of a block of sets have the shape (size, sets, d). Their covariances are packed as in
`loops`, with the shape (pairs, sets).
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.kernels.evaluation import (
    combine_leaves,
    evaluate_diagonal,
    evaluate_kernel,
    is_sklearn_kernel,
)
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import find_kernel_entry
from gpstudy.maths.solvers.vecchia import loops
from gpstudy.maths.solvers.vecchia.neighbours import MISSING

# From distances in lengths to k(r) and −k′(r)/r.
type Profile = Callable[[Array], tuple[Array, Array]]

# The packed matrices of one block stay in the processor's cache.
_CELLS_PER_BLOCK = 2**16
_MIN_SETS_PER_BLOCK = 32
# The length of an input is the step, among these fractions of its extent, at which the variance of
# a difference reaches this fraction of the prior variance.
_LENGTH_STEPS = np.geomspace(1e-6, 1, 61)
_LENGTH_VARIANCE_FRACTION = 0.05


def split_sets(set_count: int, size: int) -> list[slice]:
    """Split `set_count` sets of `size` points into blocks."""
    block_size = max(_CELLS_PER_BLOCK // (size * (size + 1) // 2), _MIN_SETS_PER_BLOCK)
    return split_into_blocks(set_count, 1, block_size)


@cache
def get_pair_indices(size: int) -> tuple[RowIndices, ...]:
    """Return the row and the column of each entry of a packed matrix."""
    return np.tril_indices(size)


class RadialForm(NamedTuple):
    """A kernel as a `profile` of the distance in units of `lengths`."""

    profile: Profile
    lengths: Array

    def evaluate_pairs(self, points: Array) -> tuple[Array, Array]:
        """Return the covariances within each set of `points`, and the slopes of the profile."""
        size, set_count, _ = points.shape
        squares = np.zeros((size * (size + 1) // 2, set_count))
        loops.add_squared_distances(self._scale_columns(points), squares)
        K, slopes = self.profile(np.sqrt(squares, out=squares))
        return K, slopes.copy() if slopes is K else slopes

    def multiply_derivatives(self, points: Array, slopes: Array, weights: Array) -> Array:
        """Return (∂K/∂log ℓ) @ `weights` for each length, with the shape (d, size, sets)."""
        columns = self._scale_columns(points)
        result = np.zeros_like(columns)
        loops.add_length_derivatives(columns, slopes, weights, result)
        return result

    def _scale_columns(self, points: Array) -> Array:
        # Subtracting before any scaling keeps the distances between timestamps exact.
        columns = np.ascontiguousarray(points.transpose(2, 0, 1))
        return np.asarray((columns - columns[:, -1:]) / self.lengths[:, None, None])


def find_radial_form(kernel: sk.Kernel) -> RadialForm | None:
    """Return the form of a named kernel whose only parameter is its length, or else None."""
    entry = find_kernel_entry(kernel)
    if entry is None or entry.profile is None or list(entry.parameters) != ["lengthscale"]:
        return None
    lengths = getattr(kernel, "length_scale", None)
    return None if lengths is None else RadialForm(entry.profile, np.ravel(lengths))


def estimate_lengths(kernel: Kernel, inputs: Array) -> Array:
    """Return a unit for each column of `inputs`, in which near points are the most correlated."""
    if form := find_radial_form(kernel):
        return form.lengths
    origin, lengths = inputs[[len(inputs) // 2]], np.full(inputs.shape[1], np.inf)
    variance = evaluate_diagonal(kernel, origin)
    for column in np.flatnonzero(np.ptp(inputs, axis=0)):
        # The steps stay within the range of the inputs, outside which `kernel` may be undefined.
        offsets = inputs[:, column] - origin[0, column]
        farthest = offsets[np.abs(offsets).argmax()]
        moved = np.tile(origin, (len(_LENGTH_STEPS), 1))
        moved[:, column] += farthest * _LENGTH_STEPS
        cross = evaluate_kernel(kernel, moved, origin)[:, 0]
        differences = variance + evaluate_diagonal(kernel, moved) - 2 * cross
        threshold = _LENGTH_VARIANCE_FRACTION * variance[0]
        index = min(np.flatnonzero(differences > threshold), default=-1)
        if differences[index] > 0:
            ratio = np.sqrt((threshold or 1.0) / differences[index])
            lengths[column] = abs(farthest) * _LENGTH_STEPS[index] * ratio
    return lengths


def evaluate_pairs(kernel: sk.Kernel, points: Array) -> Array:
    """Return the covariances within each set of `points`."""
    return np.asarray(combine_leaves(kernel, lambda leaf: _evaluate_leaf_pairs(leaf, points)))


def _evaluate_leaf_pairs(kernel: sk.Kernel, points: Array) -> Array:
    if form := find_radial_form(kernel):
        return form.evaluate_pairs(points)[0]
    size, set_count, column_count = points.shape
    rows, columns = get_pair_indices(size)
    if type(kernel) is sk.ConstantKernel:
        return np.full((len(rows), set_count), float(kernel.constant_value))
    if is_sklearn_kernel(kernel) and kernel.is_stationary():
        differences = (points[rows] - points[columns]).reshape(-1, column_count)
        K = evaluate_kernel(kernel, np.zeros((1, column_count)), differences)
        return K.reshape(len(rows), set_count)
    sets = np.ascontiguousarray(points.transpose(1, 0, 2))
    return np.column_stack([evaluate_kernel(kernel, X, X)[rows, columns] for X in sets])


def factorize_sets(K: Array, noise: Array, neighbours: loops.Integers) -> Array:
    """Overwrite K with its factor, and return the weights w, of the same shape as `noise`.

    For values y on a set, w·y is the last one's error given its `neighbours`, over that error's sd.
    """
    noise = np.array(noise, order="C")
    noise[:-1][neighbours == MISSING] = np.inf
    weights = np.empty_like(noise)
    loops.factorize_sets(K, noise, weights)
    return weights


def build_whitening_matrix(sets: loops.Integers, weights: Array, width: int) -> sparse.csr_array:
    """Return the matrix with `width` columns whose row s has `weights[:, s]` at `sets[:, s]`."""
    size, set_count = sets.shape
    starts = np.arange(0, sets.size + 1, size, dtype=np.int32)
    indices = np.maximum(sets.T, 0, dtype=np.int32, order="C").ravel()
    return sparse.csr_array((weights.T.ravel(), indices, starts), (set_count, width))
