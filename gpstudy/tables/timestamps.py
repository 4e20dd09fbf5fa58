"""Joining a column of dates and the column of times after it into one timestamp."""

from itertools import pairwise

import pandas as pd
from pandas.api import types

from gpstudy.tables.categories import format_labels
from gpstudy.tables.dates import is_date_column
from gpstudy.tables.options import ReadOptions
from gpstudy.tables.values import clear_missing_cells

_SAMPLED_ROWS = 1000
_TIME_OF_DAY = (
    r"(?:[01]?\d|2[0-3])(?::[0-5]\d(?::[0-5]\d(?:\.\d+)?)?|\.[0-5]\d\.[0-5]\d)(?: ?[AaPp][Mm])?"
)
_TWO_DIGIT_YEAR_DATE = r"(?:0?[1-9]|[12]\d)\.(?:0[1-9]|1[0-2])\.\d\d"


def find_date_and_time(frame: pd.DataFrame, options: ReadOptions) -> tuple[str, str] | None:
    """Return the names of the first column of dates that is followed by times of day."""
    head = frame.head(_SAMPLED_ROWS)
    for (date_name, dates), (time_name, times) in pairwise(head.items()):
        if not types.is_string_dtype(times) or types.is_numeric_dtype(dates):
            continue
        if not times.str.contains(r":|\..*\.").any():  # This is much faster than the full test.
            continue
        times = clear_missing_cells(times, options)
        times = times[times != ""]
        if times.empty or times.str.fullmatch(_TIME_OF_DAY).mean() <= 0.5:
            continue
        dates = _format_cells(dates, options)
        has_dates_only = is_date_column(dates) and not dates.str.contains(":").any()
        if has_dates_only and not times.str.fullmatch(_TWO_DIGIT_YEAR_DATE).all():
            return str(date_name), str(time_name)
    return None


def join_date_and_time(
    frame: pd.DataFrame, date_name: str, time_name: str, options: ReadOptions
) -> pd.DataFrame:
    """Replace both columns with one named "`date_name` `time_name`", empty where either is."""
    dates, times = (_format_cells(frame[name], options) for name in (date_name, time_name))
    joined = frame.drop(columns=time_name)
    joined[date_name] = (dates + " " + times).mask((dates == "") | (times == ""), "")
    return joined.rename(columns={date_name: f"{date_name} {time_name}"})


def _format_cells(column: pd.Series, options: ReadOptions) -> pd.Series:
    return clear_missing_cells(format_labels(column), options)
