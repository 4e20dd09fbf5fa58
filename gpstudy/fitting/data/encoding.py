"""Conversion of a DataFrame with text and dates to numbers."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api import types

from gpstudy.core.conversion import (
    ColumnKind,
    convert_values,
    get_column_kind,
    get_time_kinds,
    require_time_kinds,
)
from gpstudy.core.errors import InputError
from gpstudy.core.validation import get_column_names
from gpstudy.tables.categories import (
    contains_labels,
    format_identifier_note,
    format_labels,
    is_identifier,
)

_MAX_LEVELS = 1000


@dataclass(frozen=True)
class Encoding:
    """The conversion of each column, by column index.

    Attributes
    ----------
    levels : dict
        The levels of each category, which are coded 0, 1, 2 … Any other value gets the next code.
        An identifier has none, so all its rows get the same code.
    numeric_categories : list of int
        The categories whose levels were given as numbers.
    time_kinds : dict
        The kind of each column of dates or durations. Both count days.
    typed_times : list of int
        The columns of `time_kinds` that had a time dtype in training, and so reject numbers.
    """

    columns: list[Hashable] | None = None
    levels: dict[int, pd.Index] = field(default_factory=dict)
    numeric_categories: list[int] = field(default_factory=list)
    time_kinds: dict[int, ColumnKind] = field(default_factory=dict)
    typed_times: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_table(cls, X: ArrayLike) -> "Encoding":
        kinds = get_time_kinds(X)
        if not isinstance(X, pd.DataFrame):
            return cls(time_kinds=kinds, typed_times=list(kinds))
        encoding = cls(list(X.columns))
        for index, (name, column) in enumerate(X.items()):
            if index in kinds and not isinstance(column.dtype, pd.CategoricalDtype):
                encoding.time_kinds[index] = kinds[index]
                if get_column_kind(column) != "numbers":
                    encoding.typed_times.append(index)
            elif _is_text_column(column):
                encoding.levels[index] = _find_levels(name, column, encoding.notes)
                if _is_numeric_column(column):
                    encoding.numeric_categories.append(index)
        return encoding

    @property
    def dated(self) -> list[int]:
        """The indices of the columns of dates."""
        return [index for index, kind in self.time_kinds.items() if kind == "dates"]

    def encode(self, X: ArrayLike) -> ArrayLike:
        """Return `X` with every cell converted to a number, keeping its column names."""
        is_frame = isinstance(X, pd.DataFrame)
        needs_names = self.levels or (self.time_kinds and self.columns and is_frame)
        if needs_names and (not is_frame or get_column_names(X) != self.columns):
            actual = get_column_names(X) or type(X).__name__
            raise InputError(f"X must be a DataFrame with the columns {self.columns}, got {actual}")
        if self.levels:
            X = self._encode_categories(cast(pd.DataFrame, X))
        require_time_kinds("X", X, self.time_kinds)
        if untyped := set(self.typed_times) - get_time_kinds(X).keys():
            index = min(untyped)
            label = self.columns[index] if self.columns else index
            raise InputError(f"column {label!r} must hold {self.time_kinds[index]}, not numbers")
        return cast(ArrayLike, convert_values("X", X))

    def _encode_categories(self, X: pd.DataFrame) -> pd.DataFrame:
        encoded = X.copy()
        for index, levels in self.levels.items():
            column = X.iloc[:, index]
            if len(levels) and column.hasnans:
                raise InputError(f"column {column.name!r} has a missing value")
            labels = _format_as_text(column)
            codes = levels.get_indexer(labels)
            if index in self.numeric_categories or _is_numeric_column(column):
                codes[codes < 0] = _match_by_value(labels[codes < 0], levels)
            encoded.isetitem(index, np.where(codes < 0, len(levels), codes))
        return encoded


def _match_by_value(labels: pd.Series, levels: pd.Index) -> list[int]:
    """Return the index of the level that equals each label as a number, or -1 if none does."""
    indices = defaultdict(list)
    for index, level in enumerate(levels):
        indices[_parse_label(level)].append(index)
    codes = {}
    for label in labels.unique():
        matches = indices.get(_parse_label(label), [-1])
        if len(matches) > 1:
            raise InputError(
                f"column {labels.name!r} holds the number {label}, which matches the levels "
                f"{list(levels[matches])}. Pass the column as text"
            )
        codes[label] = matches[0]
    return [codes[label] for label in labels]


def _parse_label(label: object) -> object:
    is_number = isinstance(label, str) and re.fullmatch(r"[-+]?\d+(\.\d*)?", label)
    return Decimal(str(label)) if is_number else label


def _is_numeric_column(column: pd.Series) -> bool:
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    return types.infer_dtype(values) in ("integer", "floating", "mixed-integer-float", "decimal")


def _is_text_column(column: pd.Series) -> bool:
    """Return whether `column` is a category or an identifier. Reject numbers with a typo."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if not (types.is_object_dtype(column) or types.is_string_dtype(column)):
        return False
    present = column.dropna()
    unparsed = pd.to_numeric(present, errors="coerce").isna()
    if unparsed.any() and not contains_labels(_format_as_text(present)):
        raise InputError(
            f"column {column.name!r} looks like numbers or dates, but holds the text "
            f"{present[unparsed].iloc[0]!r}. Convert it, or call .astype('category') on it"
        )
    return bool(unparsed.any())


def _find_levels(name: Hashable, column: pd.Series, notes: list[str]) -> pd.Index:
    """Return the sorted levels of `column`, and append a note to `notes` if any is dropped."""
    text = _format_as_text(column.dropna())
    if is_identifier(text):
        notes.append(format_identifier_note(name))
        return pd.Index([], dtype="str")
    counts = text.value_counts()
    if len(counts) > _MAX_LEVELS:
        notes.append(
            f"Column {name!r} has {len(counts):,} levels. All but the {_MAX_LEVELS:,} most common "
            "count as one."
        )
    return counts.index[:_MAX_LEVELS].sort_values()


def _format_as_text(column: pd.Series) -> pd.Series:
    return format_labels(column).str.strip()
