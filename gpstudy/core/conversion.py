"""The one conversion of dates, durations, masked arrays and large integers to numbers.

pandas is imported only for values that can hold times, since plain arrays do not need it.
"""

from __future__ import annotations

import sys
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpstudy.core.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type ColumnKind = Literal["numbers", "dates", "durations"]

# The key in `DataFrame.attrs` that gives the kind of each column that already holds days.
KINDS_ATTRIBUTE = "gpstudy_column_kinds"
# From this magnitude on, float64 does not hold every integer.
EXACT_INTEGER_LIMIT = 2**53
# The largest rounding error allowed, as a fraction of the median gap between distinct values.
_ROUNDING_TOLERANCE = 1e-3
_DAY = np.timedelta64(1, "D")
_INFERRED_KINDS: dict[str, ColumnKind] = {
    "datetime64": "dates",
    "datetime": "dates",
    "date": "dates",
    "period": "dates",
    "timedelta64": "durations",
    "timedelta": "durations",
}


def convert_values(name: str, value: Any) -> Any:
    """Return `value` in a form that a cast to float64 preserves, or raise an InputError.

    Dates become days since 1970-01-01 UTC, durations become days, and masked entries become NaN.
    A DataFrame keeps its column names. Any other type is left for the caller to cast or refuse.
    """
    if _is_pandas(value, "DataFrame"):
        converted = value.copy(deep=False)
        for index, (label, column) in enumerate(value.items()):
            if column.dtype.kind != "f":
                converted.isetitem(index, _convert_column(f"{name}[{label!r}]", column))
        return converted
    if _is_pandas(value, "Series"):
        return _convert_column(name, value)
    array = _to_array(value)
    if np.ma.is_masked(array):
        return np.where(array.mask, np.nan, convert_values(name, np.asarray(array)))
    if isinstance(value, np.ndarray) and array.dtype.kind == "f":
        return value
    if array.dtype.kind in "iuf":
        _require_exact_integers(name, value, array)
    elif columns := _split_columns(array):
        converted_columns = [_convert_column(name, column) for column in columns]
        return np.column_stack(converted_columns).reshape(array.shape)
    return value


def get_column_kind(column: pd.Series) -> ColumnKind:
    """Return the kind that the type of `column` states. Text counts as "numbers"."""
    import pandas as pd

    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    return _INFERRED_KINDS.get(pd.api.types.infer_dtype(values), "numbers")


def get_time_kinds(X: Any) -> dict[int, ColumnKind]:
    """Return, by column index, the kind of each column of dates or durations in X."""
    if _is_pandas(X, "DataFrame"):
        stated = X.attrs.get(KINDS_ATTRIBUTE, {})
        kinds = [stated.get(label) or get_column_kind(column) for label, column in X.items()]
    else:
        columns = [X] if _is_pandas(X, "Series") else _split_columns(_to_array(X))
        kinds = [get_column_kind(column) for column in columns]
    return {index: kind for index, kind in enumerate(kinds) if kind != "numbers"}


def require_time_kinds(name: str, X: Any, expected: dict[int, ColumnKind]) -> None:
    """Refuse dates or durations in a column of X whose training inputs were of another kind."""
    for index, kind in get_time_kinds(X).items():
        is_converted = _is_pandas(X, "DataFrame") and X.iloc[:, index].dtype.kind == "f"
        if kind != expected.get(index, "numbers") and (index in expected or not is_converted):
            label = X.columns[index] if _is_pandas(X, "DataFrame") else index
            raise InputError(
                f"column {label!r} of {name} must hold {expected.get(index, 'numbers')}, as in "
                f"the training inputs, but holds {kind}"
            )


def to_numpy_times(column: pd.Series) -> NDArray[Any]:
    """Convert dates of any type to datetime64 in UTC, and durations to timedelta64."""
    import pandas as pd

    kind = get_column_kind(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(column.cat.categories.dtype)
    if kind == "durations":
        return np.asarray(pd.TimedeltaIndex(column))
    if pd.api.types.infer_dtype(column) == "period":
        return np.asarray(pd.PeriodIndex(column).to_timestamp())
    dates = pd.DatetimeIndex(pd.to_datetime(column, utc=True, cache=False))
    return np.asarray(dates.tz_localize(None))


def convert_to_days(name: str, column: pd.Series) -> NDArray[np.float64]:
    """Convert dates to days since 1970-01-01 UTC, and durations to days. NaT becomes NaN."""
    times = to_numpy_times(column)
    durations = times - np.datetime64("1970-01-01") if times.dtype.kind == "M" else times
    is_present = ~np.isnat(durations)
    # Both parts are exact in every unit, so the sum does not depend on the unit.
    whole_days, remainder = np.divmod(durations[is_present], _DAY)
    days = np.full(len(column), np.nan)
    days[is_present] = whole_days + remainder / _DAY
    gaps = np.diff(np.sort(durations[is_present])) / _DAY
    if is_rounding_significant(days[is_present], gaps):
        raise InputError(
            f"{name} has times about {np.median(gaps[gaps > 0]) * 86400:.3g} s apart, which "
            "float64 days cannot resolve. Subtract the first time from all of them"
        )
    return days


def is_rounding_significant(rounded: NDArray[np.float64], gaps: NDArray[np.float64]) -> bool:
    """Return whether float64 distorts the exact `gaps` between the sorted values of a column."""
    if not gaps.any():
        return False
    rounding_error = np.spacing(np.abs(rounded).max()) / 2
    return bool(rounding_error > _ROUNDING_TOLERANCE * np.median(gaps[gaps > 0]))


def _is_pandas(value: Any, class_name: str) -> bool:
    """Return whether `value` is an instance of that pandas class, without importing pandas."""
    return isinstance(value, getattr(sys.modules.get("pandas"), class_name, ()))


def _convert_column(name: str, column: pd.Series) -> Any:
    import pandas as pd

    if get_column_kind(column) != "numbers":
        return convert_to_days(name, column)
    magnitudes = pd.to_numeric(column, errors="coerce")
    if magnitudes.dtype.kind in "iuf":
        _require_exact_integers(name, column, magnitudes.to_numpy(float, na_value=np.nan))
    return column


def _require_exact_integers(name: str, value: Any, numbers: NDArray[Any]) -> None:
    is_large = np.abs(numbers, dtype=np.float64) >= EXACT_INTEGER_LIMIT
    if not is_large.any():
        return
    for item in np.asarray(value, dtype=object)[is_large]:
        if isinstance(item, Integral) and int(item) != float(item):
            raise InputError(
                f"{name} holds the integer {item}, which float64 rounds to {float(item):.0f}. "
                "Subtract an offset, or convert to float if the rounding is acceptable"
            )


def _to_array(value: Any) -> Any:
    """Convert to an array that keeps the mask of `value`, or of its rows."""
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        return np.ma.stack(value)
    return np.asanyarray(value)


def _split_columns(array: NDArray[Any]) -> list[pd.Series]:
    """Return the columns of a 1-D or 2-D array whose dtype can hold dates or durations."""
    if array.dtype.kind not in "mMO" or array.ndim not in (1, 2) or array.size == 0:
        return []
    import pandas as pd

    return [pd.Series(column) for column in np.asarray(array).reshape(len(array), -1).T]
