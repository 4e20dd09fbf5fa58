"""Detecting an undeclared missing-value code: a repeated value far outside its column."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpstudy.core.validation import Array
from gpstudy.tables.cell_errors import reject_invalid_cells

_MIN_DISTINCT_VALUES = 5
# The gap to the nearest other value must exceed this multiple of the other values' range.
_MIN_GAP_IN_RANGES = 2
# The same limit for a negative value in a column of many distinct nonnegative values.
_MIN_NEGATIVE_GAP_IN_RANGES = 0.25
_MIN_DISTINCT_NONNEGATIVE_VALUES = 20
# A log scale explains a gap of up to this fraction of the other values' logarithmic range.
_MAX_LOG_GAP_IN_RANGES = 0.5
_SIGNIFICANCE_LEVEL = 0.05
_MIN_ROWS_PER_COLUMN = 10


def reject_sentinels(
    cells: pd.DataFrame, numbers: dict[str, Array], tested_names: Collection[str]
) -> None:
    """Reject a sentinel in the columns `tested_names`, unless the other `numbers` predict it."""
    sentinels = {name: _find_sentinel(numbers[name]) for name in tested_names}
    # Several columns often hold the code in the same rows, so they do not explain each other.
    predictors = [values for name, values in numbers.items() if sentinels.get(name) is None]
    for name, value in sentinels.items():
        if value is None:
            continue
        is_sentinel = numbers[name] == value
        if not _is_predictable(is_sentinel, predictors):
            reason = (
                f"occurs in {is_sentinel.sum():,} rows, far outside the other values, and looks "
                f"like a code for a missing value. Pass --missing {value:.15g} to leave such rows "
                "out, or --missing none if it is a real value"
            )
            reject_invalid_cells(cells[name], is_sentinel, reason)


def _find_sentinel(values: Array) -> float | None:
    """Return the minimum or maximum of `values` if it is nonzero, repeated and isolated."""
    for extreme in (np.fmin.reduce(values), np.fmax.reduce(values)):
        is_extreme = values == extreme
        if extreme == 0 or np.count_nonzero(is_extreme) < 2:
            continue
        if _is_isolated(extreme, pd.unique(values[~is_extreme & ~np.isnan(values)])):
            return float(extreme)
    return None


def _is_isolated(value: float, others: Array) -> bool:
    """Return whether `value` is far from the distinct `others`, on a linear and a log scale."""
    if len(others) < _MIN_DISTINCT_VALUES:
        return False
    gap_in_ranges = np.abs(others - value).min() / np.ptp(others)
    if value < 0 <= others.min() and len(others) >= _MIN_DISTINCT_NONNEGATIVE_VALUES:
        return bool(gap_in_ranges > _MIN_NEGATIVE_GAP_IN_RANGES)
    if gap_in_ranges <= _MIN_GAP_IN_RANGES:
        return False
    ratios = others[others != 0] / value
    if ratios.min() < 0:
        return True
    log_ratios = np.log(ratios)
    return bool(np.abs(log_ratios).min() > _MAX_LOG_GAP_IN_RANGES * np.ptp(log_ratios))


def _is_predictable(is_sentinel: NDArray[np.bool_], predictors: list[Array]) -> bool:
    """Return whether the rows `is_sentinel` cluster in a predictor or a linear combination."""
    if not predictors:
        return False
    X = pd.DataFrame(np.column_stack(predictors)).rank(pct=True).fillna(0.5).to_numpy()
    if len(X) >= _MIN_ROWS_PER_COLUMN * X.shape[1] > _MIN_ROWS_PER_COLUMN:
        centred = X - X.mean(axis=0)
        X = np.column_stack([X, centred @ np.linalg.lstsq(centred, is_sentinel.astype(float))[0]])
    is_within = (X[is_sentinel].min(axis=0) <= X) & (X[is_sentinel].max(axis=0) >= X)
    # An upper bound on the probability that `count` random rows span so small a fraction.
    count = is_sentinel.sum()
    p_values = count * is_within.mean(axis=0) ** (count - 1)
    is_separated = is_within[~is_sentinel].mean(axis=0) < 0.5
    return bool((is_separated & (p_values < _SIGNIFICANCE_LEVEL / X.shape[1])).any())
