"""Checking that a model or a trace observes the problem's y.

Equal log p(y) is not sufficient: −y, and y reversed on a regular grid, have the density of y.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices

# Any two values are an affine function of any two others, and three can be by coincidence.
_MIN_AFFINE_ROWS = 4


class Units(NamedTuple):
    """y = shift + scale × the model's data."""

    shift: float = 0.0
    scale: float = 1.0


class DataMatch(Enum):
    """`UNKNOWN` data may be a valid transformation of y, such as a rotation."""

    SAME = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()


def is_close(data: Array, y: Array, atol: Array | float = 0.0) -> NDArray[np.bool_]:
    """Return which entries agree to within `atol`, or to single precision (float32 data)."""
    precision = 1e-6 * np.ptp(y) + 1e-7 * np.abs(y).max()
    return np.asarray(np.abs(data - y) <= np.maximum(precision, atol))


def is_equal(data: Array, y: Array, atol: Array | float = 0.0) -> bool:
    return data.shape == y.shape and bool(is_close(data, y, atol).all())


def find_units(data: Array, y: Array, atol: Array | float = 0.0) -> Units | None:
    """Return the affine map from `data` to `y`, or None if there is none."""
    if is_equal(data, y, atol):
        return Units()
    if data.shape != y.shape or len(y) < _MIN_AFFINE_ROWS or not np.ptp(data) or not np.ptp(y):
        return None
    scale = np.cov(data, y)[0, 1] / data.var(ddof=1)
    shift = y.mean() - scale * data.mean()
    return Units(float(shift), float(scale)) if is_equal(shift + scale * data, y) else None


def match_rows(rows: Array, template: Array) -> RowIndices:
    """Return the index that gives `rows` the lexicographic ranks of `template`. Both are 2-D."""
    return np.lexsort(rows.T[::-1])[np.argsort(np.lexsort(template.T[::-1]))]


def find_row_order(arrays: Sequence[Array], X: Array, data: Array, y: Array) -> RowIndices | None:
    """Return the index that restores X's order, if the model's `arrays` hold X only reordered.

    `data` and `y` break the ties between repeated inputs.
    """
    order = None
    for array in arrays:
        if array.size != X.size or len(array) != len(X) or data.shape != y.shape:
            continue
        inputs = array.reshape(X.shape)
        if np.array_equal(inputs, X):
            return None
        index = match_rows(np.column_stack([inputs, data]), np.column_stack([X, y]))
        if np.array_equal(inputs[index], X):
            order = index
    return order


def match_model_data(
    data: Array,
    y: Array,
    atol: Array | float,
    input_order: RowIndices | None,
    has_intended_distribution: Callable[[Units, RowIndices], bool],
) -> DataMatch:
    """Classify a model's `data`. A change of units, or of row order along with X, is `SAME`.

    `input_order` is from `find_row_order`. `has_intended_distribution` tells whether the model
    gives its data, once converted and reordered, the distribution that the problem gives y.
    """
    if data.shape != y.shape:
        return DataMatch.UNKNOWN

    def is_y(values: Array) -> bool:
        units = find_units(values, y, atol)
        return units is not None and units.scale > 0

    order = np.arange(len(y)) if input_order is None else input_order
    if is_y(data[order]):
        return DataMatch.SAME
    sorted_units = find_units(np.sort(data), np.sort(y))
    if has_intended_distribution(sorted_units or Units(), order):
        return DataMatch.DIFFERENT  # Other values have the distribution of y.
    if is_y(data):
        return DataMatch.SAME  # The model reorders X, and indexes f back into the rows.
    if sorted_units is not None:
        if has_intended_distribution(sorted_units, match_rows(data[:, None], y[:, None])):
            return DataMatch.SAME
        # With ties in y, another permutation may be the model's.
        return DataMatch.DIFFERENT if len(np.unique(y)) == len(y) else DataMatch.UNKNOWN
    return DataMatch.UNKNOWN if find_units(data, y) is None else DataMatch.DIFFERENT


def is_partly_equal(data: Array, y: Array, atol: Array | float) -> bool:
    """Return whether most entries are y's but not all, which no valid transformation gives."""
    is_mostly_y = data.shape == y.shape and bool(is_close(data, y).mean() > 0.5)
    return is_mostly_y and not is_equal(data, y, atol)


def is_rearranged(data: Array, y: Array) -> bool:
    """Return whether `data` hold the values of y or of −y, in any order."""
    return any(is_equal(np.sort(sign * data), np.sort(y)) for sign in (1, -1))


def describe_difference(data: Array, y: Array) -> str:
    """Return a clause on how `data` differ from `y`."""
    if data.shape != y.shape:
        return f"expected {len(y):,} values, got {len(data):,}"
    if is_equal(data, y):
        return "X is in another order, which y must share"
    if is_equal(np.sort(data), np.sort(y)):
        return "they are y in another order, which X must share"
    if (units := find_units(data, y)) is not None and units.scale < 0:
        return "they have the opposite sign"
    rows = np.flatnonzero(~is_close(data, y))
    return (
        f"{len(rows):,} of {len(y):,} values differ, first at index {rows[0]} "
        f"(expected {y[rows[0]]:.6g}, got {data[rows[0]]:.6g})"
    )
