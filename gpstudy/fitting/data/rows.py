"""The training rows: their validation, their units and copies, and the scale of the target."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from gpstudy.core.errors import InputError
from gpstudy.core.validation import (
    Array,
    validate_finite_array,
    validate_positive,
    validate_positive_array,
    validate_vector,
)

type Indices = NDArray[np.intp]
# The population that a cross-validated error refers to.
type Scope = Literal["more rows like these", "new units", "later rows", "later rows of new units"]

# Limits exp() of an interval bound far outside the data, which would otherwise overflow.
_MAX_LOGARITHM = 300
# A designed experiment has at most this many distinct inputs, or levels per factor.
_MAX_DESIGN_POINTS = 15
_MAX_FACTOR_LEVELS = 10
# Above this many rows per distinct input, new rows are assumed to have the same inputs.
_MAX_ROWS_PER_UNIT = 10
# Below this many units per row, the error is reported for new units.
_MIN_UNITS_PER_ROW = 0.67


class TargetScale(NamedTuple):
    """The transform of the target: the identity, or log(y + shift)."""

    logarithmic: bool = False
    shift: float = 0.0

    @classmethod
    def from_skewed_target(cls, y: Array) -> "TargetScale":
        """Return the log scale. If `y` has zeros, the shift is half its smallest positive value."""
        if y.min() < 0 or y.max() == 0:
            raise InputError(f"log_y needs a positive target, but y has the minimum {y.min():g}")
        return cls(True, 0.0 if y.min() > 0 else float(y[y > 0].min() / 2))

    def transform(self, y: Array) -> Array:
        return np.log(y + self.shift) if self.logarithmic else y

    def inverse_transform(self, values: Array) -> Array:
        if not self.logarithmic:
            return values
        return np.asarray((np.exp(np.minimum(values, _MAX_LOGARITHM)) - self.shift).clip(0))

    def convert_residuals(self, values: Array, residuals: Array) -> Array:
        """Convert the `residuals` of transformed `values` to the target's units."""
        if not self.logarithmic:
            return residuals
        return self.inverse_transform(values) - self.inverse_transform(values - residuals)

    def compute_slope(self, values: Array) -> Array:
        """Return the derivative of `inverse_transform`, which converts an sd (the delta method)."""
        return (
            self.inverse_transform(values) + self.shift
            if self.logarithmic
            else np.ones_like(values)
        )


@dataclass(frozen=True)
class Rows:
    """Numeric inputs and transformed targets. All layers from tuning upwards use this type.

    Attributes
    ----------
    units : (n,) array
        Rows with the same label are held out together.
    noise : (n,) array or None
        The known error bar of each row, on the fitted scale.
    time : (n,) array or None
        If given, validation predicts rows from earlier rows only.
    scale : TargetScale
        The transform that was applied to `y`.
    scope : str
        The population that the cross-validated error refers to.
    """

    X: Array
    y: Array
    units: Indices
    noise: Array | None = None
    time: Array | None = None
    scale: TargetScale = field(default_factory=TargetScale)
    scope: Scope = "more rows like these"

    def __len__(self) -> int:
        return len(self.y)

    @property
    def unit_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.units)))

    def compute_mse(self, residual: Array) -> float:
        """Return the mean square of `residual`, weighted by precision if there are error bars."""
        if self.noise is None:
            return float(np.mean(residual**2))
        return float(np.average(residual**2, weights=1 / (self.noise**2 + self.noise.mean() ** 2)))

    def subsample(self, max_count: int) -> "Rows":
        """Return all rows, or a seeded random sample of `max_count` of them."""
        return self.take(subsample_indices(len(self), max_count))

    def take(self, indices: Indices) -> "Rows":
        return replace(
            self,
            X=self.X[indices],
            y=self.y[indices],
            units=self.units[indices],
            noise=None if self.noise is None else self.noise[indices],
            time=None if self.time is None else self.time[indices],
        )


def build_rows(
    X: Array,
    y: Array,
    log_y: bool = False,
    groups: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    time: ArrayLike | None = None,
    merge_copies: bool = True,
) -> tuple[Rows, Indices, list[str]]:
    """Return the training rows, the index in them of each row of `X`, and notes for the user.

    With `merge_copies`, exact copies of a row are kept once and share an index.
    """
    n, notes = len(y), []
    scale = TargetScale.from_skewed_target(y) if log_y else TargetScale()
    targets = scale.transform(y)
    units = None if groups is None else _validate_groups(groups, n)
    times = None if time is None else _validate_time(time, n)
    error_bars = None if noise is None else validate_noise(noise, n) / scale.compute_slope(targets)
    # Rows with equal inputs are not repeats if their units or times differ.
    key_columns = [column for column in (units, times) if column is not None]
    repeats = find_repeats(np.column_stack([X, *key_columns]), y)
    rows = Rows(X, targets, repeats.units if units is None else units, error_bars, times, scale)
    row_indices = np.arange(n)
    if merge_copies and (repeats.originals != row_indices).any():
        kept, row_indices = np.unique(repeats.originals, return_inverse=True)
        rows = rows.take(kept)
        notes.append(f"Exact copies of a row count once, which leaves {len(rows):,} rows of {n:,}.")

    if times is not None:
        rows = replace(rows, scope="later rows" if units is None else "later rows of new units")
    elif units is not None:
        rows = replace(rows, scope="new units")
    elif repeats.is_designed:
        notes.append(
            "Rows with equal inputs are taken as replicates of a few levels. If each level is "
            "one unit, and you will predict for new units, name them with --group."
        )
    elif rows.unit_count < _MIN_UNITS_PER_ROW * len(rows):
        rows = replace(rows, scope="new units")
        notes.append(
            f"Rows with equal inputs are taken as one unit, and held out together: there are "
            f"{rows.unit_count:,} units."
        )
    if scale.shift:
        notes.append(f"The target holds zeros, so the scale is log(y + {scale.shift:.3g}).")
    return rows, row_indices, notes


def _validate_groups(groups: ArrayLike, n: int) -> Indices:
    units, names = pd.factorize(_validate_column("groups", groups, n))
    if (units < 0).any():
        raise InputError(f"groups has a missing value at index {np.argmin(units)}")
    if len(names) < 2:
        raise InputError("groups must name at least two units, got one unit")
    return np.asarray(units)


def validate_noise(noise: ArrayLike, n: int) -> Array:
    """Return `n` positive error bars. A scalar `noise` applies to all rows."""
    if np.isscalar(noise):
        return np.full(n, validate_positive("noise", noise))
    return validate_positive_array("noise", validate_vector("noise", noise, n))


def _validate_time(time: ArrayLike, n: int) -> Array:
    times = validate_finite_array("time", _validate_column("time", time, n), allow_times=True)
    if np.ptp(times) == 0:
        raise InputError(
            "time must have at least two distinct values, but is the same in every row"
        )
    return times


def _validate_column(name: str, values: ArrayLike, n: int) -> pd.Series:
    shape = np.asarray(values, dtype=object).shape
    if shape not in ((n,), (n, 1)):
        raise InputError(f"{name} must hold {n} values, one per row, got shape {shape}")
    return values if isinstance(values, pd.Series) else pd.Series(np.ravel(values))


class Repeats(NamedTuple):
    """The replicates and exact copies among the rows of a table.

    Attributes
    ----------
    units : (n,) array
        A label for each set of rows that must share a fold.
    originals : (n,) array
        For each row, the index of its first exact copy, or else its own index.
    designed : bool
        Whether rows with equal inputs are the replicates of a designed experiment.
    """

    units: Indices
    originals: Indices
    is_designed: bool


def find_repeats(X: Array, y: Array) -> Repeats:
    inputs = label_distinct_rows(X)
    row_labels = label_distinct_rows(np.column_stack([inputs, y]))
    first_rows = np.unique(row_labels, return_index=True)[1]
    targets_per_input = np.bincount(inputs[first_rows])
    is_designed = _is_designed(X, targets_per_input)
    repeated = np.bincount(inputs) > 1
    counts = np.bincount(row_labels)
    uniformly_duplicated = counts.min() == counts.max() > 1
    # Replicates can be equal by chance, and dropping those would bias the fit. They count as
    # copies only if replicates rarely differ and no dominant target value explains that.
    replicates_agree = repeated.any() and np.mean(targets_per_input[repeated] == 1) >= 0.9
    has_dominant_target = (
        np.bincount(label_distinct_rows(y[first_rows, None])).max() > len(first_rows) / 2
    )
    has_copies = uniformly_duplicated or (replicates_agree and not has_dominant_target)
    originals = first_rows[row_labels] if has_copies else np.arange(len(y))
    return Repeats(originals if is_designed else inputs, originals, is_designed)


def _is_designed(X: Array, targets_per_input: Indices) -> bool:
    """Return whether `X` has a few replicated levels, as opposed to many units."""
    distinct_count = len(targets_per_input)
    if targets_per_input.mean() < 1.5:
        return False
    if distinct_count <= _MAX_DESIGN_POINTS or len(X) > _MAX_ROWS_PER_UNIT * distinct_count:
        return True
    levels = np.array([len(np.unique(column)) for column in X.T])
    fills_half_the_grid = np.log(levels).sum() <= np.log(2 * distinct_count)
    return bool(levels.max() <= _MAX_FACTOR_LEVELS and fills_half_the_grid)


def label_distinct_rows(X: Array) -> Indices:
    """Label the distinct rows of `X` with 0, 1, 2 … in order of first appearance."""
    hashes = pd.util.hash_pandas_object(pd.DataFrame(X + 0.0), index=False)  # −0 becomes 0.
    return np.asarray(pd.factorize(hashes)[0])


def subsample_indices(n: int, max_count: int) -> Indices:
    """Return all indices below `n`, or a seeded random sample of `max_count` of them."""
    return (
        np.arange(n)
        if n <= max_count
        else np.random.default_rng(0).choice(n, max_count, replace=False)
    )
