"""Conversion of users' arguments to arrays, with errors that name the argument."""

from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpstudy.core.conversion import ColumnKind, convert_values, get_time_kinds, require_time_kinds
from gpstudy.core.errors import InputError

type Array = NDArray[np.float64]

EPS = float(np.finfo(np.float64).eps)


def validate_finite_array(name: str, value: Any, allow_times: bool = False) -> Array:
    """Copy `value` to an array of finite real numbers. `allow_times` converts times to days."""
    try:
        converted = convert_values(name, value)
        if not allow_times and converted is not value and get_time_kinds(value):
            raise TypeError("got dates or durations")
        if (dtype := np.asarray(converted).dtype).kind in "cmM":
            raise TypeError(f"got {dtype}")
        array = np.array(converted, dtype=np.float64)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must hold real numbers ({error})") from None
    if array.size == 0:
        raise InputError(f"{name} is empty")
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, but holds NaN, infinity or a masked value")
    return array


def validate_positive_array(name: str, value: ArrayLike) -> Array:
    """Convert `value`, a number or a sequence, to a 1-D array of positive numbers."""
    array = np.atleast_1d(validate_finite_array(name, value))
    if array.ndim != 1:
        raise InputError(
            f"{name} must be a number or a sequence of numbers, got shape {array.shape}"
        )
    if array.min() <= 0:
        raise InputError(f"{name} must be positive, not {array.min():g}")
    # Formulas take up to fourth powers, which must neither overflow nor underflow.
    if array.min() < 1e-70 or array.max() > 1e70:
        extreme = array.min() if array.min() < 1e-70 else array.max()
        raise InputError(
            f"{name} must lie between 1e-70 and 1e70, got {extreme:g}; rescale the data"
        )
    return array


def validate_nonnegative_array(name: str, value: ArrayLike) -> Array:
    """Convert `value`, a number or a sequence, to a 1-D array of numbers that are at least 0."""
    array = np.atleast_1d(validate_finite_array(name, value))
    if array.min() < 0:
        raise InputError(f"{name} must be zero or positive, not {array.min():g}")
    validate_positive_array(name, np.where(array == 0, 1, array))
    return array


def validate_positive(name: str, value: ArrayLike) -> float:
    """Convert `value` to one positive float."""
    array = validate_positive_array(name, value)
    if array.size != 1:
        raise InputError(f"{name} must be one number, got {array.size} values")
    return float(array[0])


def validate_positive_per_row(name: str, value: ArrayLike, row_count: int) -> float | Array:
    """Convert `value` to `row_count` positive numbers, or to one float if all are equal."""
    array = validate_finite_array(name, value)
    values = validate_positive_array(
        name, array.ravel() if array.size == 1 else validate_vector(name, array, row_count)
    )
    return float(values[0]) if (values == values[0]).all() else make_read_only(values)


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Convert `value` to an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def validate_inputs(name: str, value: Any) -> Array:
    """Convert `value` to an (n, d) array. A 1-D array is one column, and times become days."""
    array = validate_finite_array(name, value, allow_times=True)
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must be 1-D or 2-D, not of shape {array.shape}")
    return np.ascontiguousarray(array.reshape(len(array), -1))


def get_column_names(X: object) -> list[Hashable] | None:
    """Return the column names of X, or None if it is not a DataFrame."""
    return list(X.columns) if hasattr(X, "columns") else None


def validate_new_inputs(
    name: str,
    value: Any,
    column_count: int,
    columns: list[Hashable] | None,
    time_kinds: dict[int, ColumnKind],
) -> Array:
    """Convert `value` to inputs with the columns of X. DataFrame columns are matched by name."""
    if columns is not None and hasattr(value, "columns"):
        if missing := [column for column in columns if column not in value.columns]:
            raise InputError(f"{name} lacks the column {missing[0]!r}")
        value = value[columns]
    array = validate_inputs(name, value)
    if array.shape[1] != column_count:
        raise InputError(f"{name} has {array.shape[1]} columns, but X has {column_count}")
    require_time_kinds(name, value, time_kinds)
    return array


def validate_vector(name: str, value: Any, length: int) -> Array:
    """Convert `value` to a 1-D array of `length` finite numbers."""
    array = validate_finite_array(name, value)
    if array.shape not in ((length,), (length, 1)):
        raise InputError(
            f"{name} must hold {length} values, one per input, but has shape {array.shape}"
        )
    return array.ravel()


def evaluate_if_symbolic(value: Any) -> Any:
    """Evaluate a PyTensor expression without compiling it. Return any other `value` unchanged."""
    if not hasattr(value, "owner"):
        return value
    return value.data if hasattr(value, "data") else value.eval(mode="FAST_COMPILE")


def evaluate_function(name: str, function: Callable[[Array], ArrayLike], X: Array) -> Array:
    """Call the user's `function` on X, and return one value per row. A scalar is broadcast."""
    try:
        values = evaluate_if_symbolic(function(X))
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"{name} fails on inputs of shape {X.shape}: {reason}") from error
    return validate_vector(
        name, np.full(len(X), values) if np.ndim(values) == 0 else values, len(X)
    )


def make_read_only(array: Array) -> Array:
    """Return a read-only view of `array`."""
    view = array.view()
    view.flags.writeable = False
    return view


def validate_spectrum(name: str, value: ArrayLike) -> Array:
    """Convert `value` to decreasing eigenvalues, with negative rounding errors set to zero."""
    array = np.atleast_1d(validate_finite_array(name, value))
    if array.ndim != 1:
        raise InputError(f"{name} must be a sequence of eigenvalues, got shape {array.shape}")
    if array.min() < -100 * array.size * EPS * array.max():
        raise InputError(f"{name} holds the negative eigenvalue {array.min():.3g}")
    return np.sort(array.clip(0))[::-1]
