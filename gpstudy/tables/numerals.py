"""Parsing numbers with decimal and thousands marks, and detecting the decimal mark."""

import re

import numpy as np
import pandas as pd
from pandas.api import types

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.tables.options import DecimalMark

_SPACES = " '’\u00a0\u202f"
ANY_NUMBER = re.compile(rf"[-+−]?[.,]?\d(?:[\d.,]|[{_SPACES}]\d{{3}})*(?:[eE][-+]?\d+)?")
# Matches numbers such as 1.150, which are valid under both decimal marks with different values.
AMBIGUOUS_NUMBER = r"[-+−]?[1-9]\d{0,2}[.,]\d{3}"
_SHORT_INTEGER = r"[-+−]?\d{1,3}"


def get_other_mark(mark: DecimalMark) -> DecimalMark:
    return "," if mark == "." else "."


def build_number_pattern(mark: DecimalMark) -> str:
    """Return a regular expression for the numbers whose decimal mark is `mark`."""
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_SPACES}{get_other_mark(mark)}]\d{{3}})+)"
    return rf"[-+−]?(?:{integer_part}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


def parse_numbers(column: pd.Series, mark: DecimalMark) -> Array:
    """Return the number in each cell of `column`, or NaN where there is none."""
    if types.is_numeric_dtype(column):
        return np.asarray(column.to_numpy(dtype=float, na_value=np.nan))
    if not types.is_string_dtype(column):
        return np.full(len(column), np.nan)
    valid = column.where(column.str.fullmatch(build_number_pattern(mark)))
    ungrouped = valid.str.replace(f"[{_SPACES}{get_other_mark(mark)}]", "", regex=True)
    plain = ungrouped.str.replace("−", "-").str.replace(",", ".")
    return np.asarray(plain.astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan))


def find_majority_mark(text: pd.Series) -> DecimalMark | None:
    """Return the decimal mark of most unambiguous numbers in `text`, or None if there are none."""
    with_point = text.str.fullmatch(build_number_pattern("."))
    with_comma = text.str.fullmatch(build_number_pattern(","))
    only_point = (with_point & ~with_comma).sum()
    only_comma = (with_comma & ~with_point).sum()
    if not only_point and not only_comma:
        return None
    # Cells with the other mark are rejected later.
    return "," if only_comma > only_point else "."


def detect_decimal_mark(
    used: pd.DataFrame, unused: pd.DataFrame, separator: str | None, known: set[DecimalMark]
) -> DecimalMark:
    """Return the decimal mark of the `used` columns.

    If they are ambiguous, the `unused` columns and the `known` marks of parsed columns decide.
    """
    columns = _select_text_columns(used)
    if not columns:
        return "."
    text = pd.concat(columns)
    has_commas = text.str.contains(",", regex=False).any()
    if not has_commas and separator in (",", None):
        return "."
    majority_mark = find_majority_mark(text)
    # Except in semicolon files, 1.234.567 alone does not make every point a thousands mark.
    if majority_mark and (majority_mark == "." or has_commas or separator == ";"):
        return majority_mark
    ambiguous = text[text.str.fullmatch(AMBIGUOUS_NUMBER)]
    if ambiguous.empty:
        return "."
    marks: list[DecimalMark] = [
        mark for mark in (".", ",") if ambiguous.str.contains(f"[{mark}]").any()
    ]
    if len(marks) == 1:
        if marks == ["."]:
            is_conventional = not has_commas and (
                separator != ";" or len(ambiguous) > len(text) / 2
            )
        else:
            is_conventional = separator == ";"
        if is_conventional and not any(map(_has_thousands_groups, columns)):
            return marks[0]
    other_marks = known | _collect_decimal_marks(unused)
    if len(other_marks) == 1:
        return other_marks.pop()
    raise InputError(
        f"{ambiguous.iloc[0]!r} in row {ambiguous.index[0]} is ambiguous: its mark could be a "
        "decimal or a thousands mark. State the decimal mark with --decimal . or --decimal ,"
    )


def _select_text_columns(cells: pd.DataFrame) -> list[pd.Series]:
    return [column for _, column in cells.items() if types.is_string_dtype(column)]


def _has_thousands_groups(column: pd.Series) -> bool:
    """Return whether `column` mixes short integers and groups of three digits, as 640 and 1.150."""
    has_groups = column.str.fullmatch(AMBIGUOUS_NUMBER).any()
    has_bare_integers = column.str.fullmatch(_SHORT_INTEGER).any()
    has_ungrouped_thousands = column.str.fullmatch(r"[-+−]?\d{4,}").any()
    return bool(has_groups and has_bare_integers and not has_ungrouped_thousands)


def _collect_decimal_marks(cells: pd.DataFrame) -> set[DecimalMark]:
    numbers = [
        column
        for column in _select_text_columns(cells)
        if column[column != ""].str.fullmatch(ANY_NUMBER.pattern).all()
    ]
    return {mark for mark in map(find_majority_mark, numbers) if mark}
