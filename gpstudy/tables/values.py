"""Parsing one column of cells as numbers or dates, with its missing values."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from gpstudy.core.conversion import (
    EXACT_INTEGER_LIMIT,
    ColumnKind,
    convert_to_days,
    get_column_kind,
    is_rounding_significant,
)
from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.tables.cell_errors import reject_invalid_cells
from gpstudy.tables.dates import ANY_DATE, is_date_column, parse_compact_dates, parse_dates
from gpstudy.tables.numerals import ANY_NUMBER, build_number_pattern, get_other_mark, parse_numbers
from gpstudy.tables.options import DecimalMark, ReadOptions

SPREADSHEET_ERROR = re.compile(r"#[A-Z][A-Z/0_]*[!?]")

_NINES = [999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999, 99999999]
# Common missing-value codes. The last are the fill values of well logs, 16-bit rasters and netCDF.
_COMMON_CODES = [
    *_NINES,
    *(-code for code in [99, 99.9, 99.99, 999.999, *_NINES]),
    *(-999.25, -32767, -32768, 9.96921e36, 9.969209968386869e36),
]


class TextColumnError(InputError):
    """A column contains text, and no number or date."""


class ParsedColumn(NamedTuple):
    """A column as numbers, with NaN where one is missing. Dates count days since 1970-01-01."""

    numbers: Array
    kind: ColumnKind = "numbers"
    note: str | None = None


def is_number_or_date(cell: object) -> bool:
    """Return whether `cell` is a number or a date in any format."""
    text = str(cell).strip()
    return bool(ANY_NUMBER.fullmatch(text) or ANY_DATE.fullmatch(text))


def clear_missing_cells(column: pd.Series, options: ReadOptions) -> pd.Series:
    """Return a numeric or time `column` unchanged, and any other as text, empty where missing."""
    if types.is_numeric_dtype(column) or get_column_kind(column) != "numbers":
        return column
    text = column.astype("str")
    if text.hasnans:
        text = text.fillna("")
    words = options.missing_words
    is_missing = (text.str.len() <= max(map(len, words))).to_numpy(copy=True)
    is_missing[is_missing] = text[is_missing].str.lower().isin(words)
    return text.mask(is_missing, "") if is_missing.any() else text


def parse_column(column: pd.Series, mark: DecimalMark, options: ReadOptions) -> ParsedColumn:
    """Parse a column from `clear_missing_cells`. Reject a cell that is not a number or a date."""
    name = f"column {column.name!r}"
    if (kind := get_column_kind(column)) != "numbers":
        return ParsedColumn(convert_to_days(name, column), kind)
    if is_date_column(column):
        present = column != ""
        dates = parse_dates(column if present.all() else column[present])
        return ParsedColumn(convert_to_days(name, dates.reindex(column.index)), "dates")

    numbers = parse_numbers(column, mark)
    if types.is_string_dtype(column):
        _reject_unparsed_cells(column, numbers, mark)
    reject_invalid_cells(column, np.isinf(numbers), "is not finite")
    numbers = _mask_missing_codes(column, numbers, options)
    _reject_undeclared_codes(column, numbers, options)
    _reject_rounded_integers(column, numbers)
    if found := parse_compact_dates(column, numbers):
        days, layout = found
        return ParsedColumn(
            days, "dates", f"Column {column.name!r} was read as dates, {layout.name}."
        )
    return ParsedColumn(numbers)


def _reject_rounded_integers(column: pd.Series, numbers: Array) -> None:
    """Reject large integers, such as nanosecond timestamps, whose differences float64 distorts."""
    if types.is_float_dtype(column):
        return
    is_large = np.abs(numbers) >= EXACT_INTEGER_LIMIT
    if not is_large.any():
        return
    text = column[is_large].astype("str")
    is_integer = text.str.fullmatch(r"[-+]?[0-9]{1,30}").to_numpy()
    integers = np.array([int(cell) for cell in text[is_integer]], dtype=object)
    rounded = numbers[is_large][is_integer]
    if is_rounding_significant(rounded, np.diff(np.sort(integers)).astype(float)):
        reason = (
            "has more digits than float64 holds, and the rounding distorts the column. "
            "Subtract an offset, or name the other inputs with --x"
        )
        reject_invalid_cells(text[is_integer], integers != rounded.astype(object), reason)


def _reject_unparsed_cells(column: pd.Series, numbers: Array, mark: DecimalMark) -> None:
    unparsed = column[(column != "").to_numpy() & np.isnan(numbers)]
    if unparsed.empty:
        return
    first = unparsed.head(1)
    reject_invalid_cells(
        first, first.str.fullmatch("[-+−]?(?:inf|infinity|∞)", case=False), "is not finite"
    )
    is_error = first.str.fullmatch(SPREADSHEET_ERROR.pattern)
    reject_invalid_cells(first, is_error, "is a spreadsheet's error value")
    fits_other_mark = first.str.fullmatch(build_number_pattern(get_other_mark(mark)))
    reject_invalid_cells(
        first, fits_other_mark, f"is not a number with {mark!r} as the --decimal mark"
    )
    if np.isnan(numbers).all():
        reason = "is text, and only numbers and dates can be used"
        reject_invalid_cells(first, [True], reason, TextColumnError)
    has_digits = first.str.contains(r"\d")
    reject_invalid_cells(first, has_digits, "is not a number")
    reject_invalid_cells(
        first, [True], "is not a number. If it marks a missing value, pass it to --missing"
    )


def _mask_missing_codes(column: pd.Series, numbers: Array, options: ReadOptions) -> Array:
    """Replace each `--missing` code in `numbers` with NaN. The code -999 also matches -999.00."""
    if not options.codes:
        return numbers
    codes = parse_numbers(pd.Series(options.codes, dtype="str").str.replace(",", "."), ".")
    return np.where(np.isin(numbers, _round_to_column_dtype(codes, column)), np.nan, numbers)


def _reject_undeclared_codes(column: pd.Series, numbers: Array, options: ReadOptions) -> None:
    """Reject a common missing-value code that lies far outside the column's other values."""
    if "none" in options.codes:
        return
    # An outlying code is the minimum or the maximum.
    extremes = [np.fmin.reduce(numbers), np.fmax.reduce(numbers)]
    common_codes = _round_to_column_dtype(np.array(_COMMON_CODES), column)
    if not np.isin(extremes, common_codes).any():
        return
    is_code = np.isin(numbers, common_codes)
    others = numbers[~is_code & ~np.isnan(numbers)]
    for code in np.unique(numbers[is_code]):
        if len(others) and _is_outlying_code(code, others):
            code_text = str(_COMMON_CODES[common_codes.tolist().index(code)]).removesuffix(".0")
            reason = (
                f"looks like a code for a missing value. Pass --missing {code_text} to leave such "
                "rows out, or --missing none if it is a real value"
            )
            reject_invalid_cells(column, numbers == code, reason)


def _round_to_column_dtype(codes: Array, column: pd.Series) -> Array:
    """Round `codes` to the precision of `column`: in float32, -999.9 is -999.900024."""
    is_single = str(column.dtype).lower() == "float32"
    return codes.astype(np.float32).astype(float) if is_single else codes


def _is_outlying_code(code: float, others: Array) -> bool:
    nearest = others.max() if code > 0 else others.min()
    if nearest / code > 0.5:
        return False
    if code <= -999:
        return True
    # -99 and 999 are often real values, so they need a larger gap. Prices often end in 9.
    distinct = np.unique(others)
    if len(distinct) < 2 or np.mean(np.floor(distinct) % 10 == 9) > 0.5:
        return False
    gap_in_ranges = abs(code - nearest) / np.ptp(distinct)
    if len(distinct) < 4:
        return bool(gap_in_ranges > 100)
    return bool(gap_in_ranges > (4 if code > 0 else 2))
