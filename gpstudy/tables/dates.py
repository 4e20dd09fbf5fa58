"""Detecting and parsing dates, whether written as text or as integers such as 20240107."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from gpstudy.core.conversion import convert_to_days
from gpstudy.core.validation import Array
from gpstudy.tables.cell_errors import reject_invalid_cells

_YEAR_100 = pd.Timestamp("0100-01-01", tz="UTC")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[T ,]+\d{1,2}(?::\d\d|\.\d\d\.\d\d).*)?"
_MONTH_AND_DAY = r"(?:-\d{1,2}-|/\d{1,2}/|\.\d{1,2}\.)\d{1,2}"
_YEAR_FIRST = rf"\d{{4}}{_MONTH_AND_DAY}{_TIME}|\d{{4}}[-/]\d\d"
_YEAR_LAST = rf"(\d{{1,2}})[-/.](\d{{1,2}})[-/.](?:\d{{4}}|\d\d){_TIME}"
_NAMED_MONTH = (
    rf"(?:[a-z]+,? )?(?:\d{{1,2}}\w*\.?[- ]?)?{_MONTH}[- ]?(?:\d{{1,2}}\w*,? )?\d{{2,4}}{_TIME}"
)
ANY_DATE = re.compile(f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH})", re.IGNORECASE)
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[-+]\d\d:\d\d)?)?"
_FORMAT_ADVICE = "Write dates as YYYY-MM-DD"
_MIN_COMPACT_YEAR = 1800
_MAX_COMPACT_YEAR = 2100
_SAMPLED_CELLS = 1000
_DATE_NAME = re.compile(r"date|datum|fecha|yyyy|ymd|^(?:day|(?:year.?)?month|period|ym)$", re.I)
_IDENTIFIER_NAME = re.compile(r"(?:^|[\W_])(?:id|no|nr|number|code|serial)$", re.I)


def is_date_column(column: pd.Series) -> bool:
    """Return whether most of the first nonempty cells of `column` are dates."""
    if not types.is_string_dtype(column):
        return bool(types.is_datetime64_any_dtype(column))
    present = column.head(_SAMPLED_CELLS)
    if (present == "").any():
        present = column.iloc[np.flatnonzero(column != "")[:_SAMPLED_CELLS]]
    return bool(sum(bool(ANY_DATE.fullmatch(cell)) for cell in present) > len(present) / 2)


def parse_dates(column: pd.Series) -> pd.Series:
    """Return the UTC timestamp of each cell. Reject a cell that is invalid or ambiguous."""
    dates = _parse_uniform_iso(column)
    if dates is None:
        is_iso = column.str.fullmatch(_ISO)
        dates = _parse_with_pandas(column[is_iso], "ISO8601")
        if not is_iso.all():
            dates = pd.concat([dates, _parse_non_iso(column[~is_iso])]).reindex(column.index)
    reject_invalid_cells(column, ~(dates >= _YEAR_100), "is not a date")
    return dates


def _parse_uniform_iso(column: pd.Series) -> pd.Series | None:
    """Parse ISO 8601 with Arrow's fast parser, or return None if offsets or formats are mixed."""
    zone = "UTC" if re.search(r":.*[-+Z]", column.iloc[0]) else None
    try:
        times = pa.array(column).cast(pa.timestamp("us", zone))
    except pa.ArrowInvalid:
        return None
    return pd.Series(times.to_numpy(), column.index, copy=False).dt.tz_localize("UTC")


def _parse_non_iso(column: pd.Series) -> pd.Series:
    reject_invalid_cells(column, [not ANY_DATE.fullmatch(cell) for cell in column], "is not a date")
    column = column.str.replace(r"(\d[Tt ,]+\d{1,2})\.(\d\d)\.(\d\d)\b", r"\1:\2:\3", regex=True)
    without_time = column.str.replace(r"(?i)[T ,]+\d{1,2}:\d\d.*", "", regex=True)
    has_century = without_time.str.contains(r"\d{4}")
    reject_invalid_cells(column, ~has_century, f"has an ambiguous century. {_FORMAT_ADVICE}")
    # The parser would swap an impossible month with the day.
    reject_invalid_cells(column, column.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)"), "is not a date")
    zone_name = r"(?i):\d\d(?:[.,]\d+)? *(?:[ap]\.?m\.? +)?([a-z]{3,5})$"
    zones = column.str.extract(zone_name)[0].str.upper()
    unknown_zone = zones.notna() & ~zones.isin(["UTC", "GMT"])
    reject_invalid_cells(
        column, unknown_zone, "names its time zone. Write an offset, such as +01:00"
    )
    # The parser follows POSIX, where UTC+3 is west of Greenwich. Users mean east.
    plain = column.str.replace(
        r"(?i) *\(?(?:UTC|GMT|UT|Z) *([-+]) *([\d:]+)\)?", r" \1\2", regex=True
    )

    fields = column.str.extract(f"(?i)^{_YEAR_LAST}$").dropna().astype(int)
    day_first = bool((fields[0] > 12).any())
    month_first = bool((fields[1] > 12).any())
    if day_first == month_first:
        reason = f"could be day-first or month-first. {_FORMAT_ADVICE}"
        reject_invalid_cells(column[fields.index], fields[0] != fields[1], reason)
    year_last = _parse_with_pandas(plain[fields.index], "mixed", day_first)
    return pd.concat([year_last, _parse_with_pandas(plain.drop(fields.index), "mixed")])


def _parse_with_pandas(column: pd.Series, date_format: str, day_first: bool = False) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):
        dates = pd.to_datetime(
            column, format=date_format, dayfirst=day_first, utc=True, errors="coerce"
        )
    return dates.dt.as_unit("us")


class CompactLayout(NamedTuple):
    """A format of dates that are written as one integer, such as 20240107.

    Unless the column's name suggests dates, `min_distinct` values must match the format.
    """

    name: str
    format: str
    min_distinct: int


_COMPACT_LAYOUTS = [
    CompactLayout("YYYYMM", "%Y%m", 12),
    CompactLayout("YYYYMMDD", "%Y%m%d", 1),
    CompactLayout("YYYYMMDDhh", "%Y%m%d%H", 25),
    CompactLayout("YYYYMMDDhhmm", "%Y%m%d%H%M", 1),
    CompactLayout("YYYYMMDDhhmmss", "%Y%m%d%H%M%S", 1),
]


def parse_compact_dates(column: pd.Series, numbers: Array) -> tuple[Array, CompactLayout] | None:
    """Return `numbers` as days with their layout, or None if they are not compact dates."""
    name = str(column.name)
    present = ~np.isnan(numbers)
    sample = numbers if present.all() else numbers[present]
    layout = _detect_compact_layout(sample[:_SAMPLED_CELLS])
    if layout is None or _IDENTIFIER_NAME.search(name):
        return None
    distinct, inverse = np.unique(numbers[present], return_inverse=True)
    digits = pd.Series([f"{number:.15g}" for number in distinct])
    dates = pd.to_datetime(digits, format=layout.format, errors="coerce")
    valid = (dates.notna() & (digits.str.len() == len(layout.name))).to_numpy()
    if _DATE_NAME.search(name):
        are_dates = valid[inverse].mean() > 0.5
    elif valid.all():
        are_dates = len(distinct) >= layout.min_distinct
    else:
        # A counter also passes through valid dates, but only within a month or two.
        months = dates[valid].dt.to_period("M").nunique()
        are_dates = valid.mean() >= 0.9 and months > 2 and valid.sum() >= layout.min_distinct
    if not are_dates:
        return None
    reject_invalid_cells(
        column[present], ~valid[inverse], f"is not a date, among dates as {layout.name}"
    )
    days = np.full(len(numbers), np.nan)
    days[present] = convert_to_days(name, dates)[inverse]
    return days, layout


def _detect_compact_layout(sample: Array) -> CompactLayout | None:
    """Return the layout in which most of `sample` are integers that start with a plausible year."""
    integers = sample[sample == np.floor(sample)]
    for layout in _COMPACT_LAYOUTS:
        years = integers // 10 ** (len(layout.name) - 4)
        if np.sum((years >= _MIN_COMPACT_YEAR) & (years <= _MAX_COMPACT_YEAR)) > len(sample) / 2:
            return layout
    return None
