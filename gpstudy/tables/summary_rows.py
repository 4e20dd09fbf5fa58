"""Detecting rows of totals and statistics, which are not observations."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from pandas.api import types

from gpstudy.core.validation import Array
from gpstudy.tables.dates import is_date_column
from gpstudy.tables.numerals import parse_numbers
from gpstudy.tables.options import DecimalMark

_SUM = r"(?:sub-?)?totals?|totale|totaal|sum|summe|gesamt|insgesamt|overall|all"
_STATISTICS: dict[str, Callable[[Array], float]] = {
    "mean|average|avg|mittelwert|moyenne": np.mean,
    "median": np.median,
    r"sd|std|stdev|std\.? ?dev\.?|standard deviation": partial(np.std, ddof=1),
    "min|minimum": np.min,
    "max|maximum": np.max,
    "count": len,
}
# "Total:", "Grand total", "North Total", "Total (kg)" and "Mean".
_LABEL = rf"(?:.* )?(?:{_SUM})(?:[ :].*)?|(?:{'|'.join(_STATISTICS)}):?"
_MIN_ROWS_FOR_UNLABELLED_TOTAL = 10


def find_summary_rows(
    cells: pd.DataFrame, used: pd.DataFrame, mark: DecimalMark
) -> tuple[list[int], list[str]]:
    """Return the numbers of the summary rows, and notes about them.

    A label is not sufficient, because a firm may be called Total: the `used` columns must hold the
    matching statistic.
    """
    labels = _find_summary_labels(cells)
    if labels.empty:
        rows = [int(used.index[-1])] if _has_unlabelled_total(used, mark) else []
    else:
        rows = _confirm_summary_rows(labels, used, mark)
    if len(rows) == 1:
        return rows, [f"Row {rows[0]} sums up other rows, and was left out."]
    if rows:
        listed = ", ".join(map(str, rows[:5])) + (", …" if len(rows) > 5 else "")
        return rows, [f"{len(rows):,} rows sum up other rows, and were left out: {listed}."]
    last = used.index[-1]
    if list(labels.index) == [last] and re.fullmatch("(?:grand )?totals?:?", labels[last], re.I):
        return [], [f"Row {last} is called {labels[last]!r} but is not a sum, so it was kept."]
    return [], []


def _find_summary_labels(cells: pd.DataFrame) -> pd.Series:
    """Return the first cell of each row that matches a summary label, by row number."""
    columns = [
        column
        for _, column in cells.items()
        if isinstance(column.dtype, pd.StringDtype) and _may_contain_labels(column)
    ]
    # pandas parses the pattern on every call, so all distinct texts are tested together.
    distinct = [pd.Series(column.unique()) for column in columns]
    texts = pd.concat(distinct) if distinct else pd.Series([], dtype="str")
    matches = texts[texts.str.fullmatch(f"(?:{_LABEL})", case=False, na=False)]
    if matches.empty:
        return matches
    labels = pd.concat([column[column.isin(matches)] for column in columns])
    return labels[~labels.index.duplicated()].sort_index()


def _may_contain_labels(column: pd.Series) -> bool:
    """Return False for a column of only dates, to skip its search. Letters sort after digits."""
    return bool((column >= "A").any()) or not is_date_column(column.dropna())


def _confirm_summary_rows(labels: pd.Series, used: pd.DataFrame, mark: DecimalMark) -> list[int]:
    """Return the labelled rows that summarize the whole table, or the rows between two labels."""
    numbers = np.column_stack([parse_numbers(column, mark) for _, column in used.items()])
    indices = used.index.get_indexer(labels.index)
    unlabelled = np.delete(numbers, indices, axis=0)
    edges = [-1, *indices, len(numbers)]
    rows: list[int] = []
    for i, (row, label) in enumerate(labels.items()):
        above = numbers[edges[i] + 1 : indices[i]]
        below = numbers[indices[i] + 1 : edges[i + 2]]
        is_at_boundary = indices[i] == i or len(numbers) - indices[i] == len(labels) - i
        groups = [unlabelled, above, below] if is_at_boundary else [above, below]
        if any(_is_summary(numbers[indices[i]], group, label) for group in groups):
            rows.append(row)
        if i == 100 and len(rows) < 50:
            break
    # If most labelled rows are data, the label is a category and any match is a coincidence.
    return rows if len(rows) >= len(labels) / 2 or len(labels) <= 4 else []


def _is_summary(row: Array, group: Array, label: str) -> bool:
    pairs = [(value, parts[np.isfinite(parts)]) for value, parts in zip(row, group.T, strict=True)]
    pairs = [(value, parts) for value, parts in pairs if np.isfinite(value) and len(parts) > 1]
    if not pairs:
        return False
    for names, statistic in _STATISTICS.items():
        if re.fullmatch(f"(?:{names}):?", label, re.I):
            # A row called "max" may well be the observation with the largest values.
            may_be_observation = statistic in (np.min, np.max) and len(pairs) < 2
            return not may_be_observation and all(
                _is_equal_after_rounding(statistic(parts), value) for value, parts in pairs
            )
    sums = [_is_sum(value, parts) for value, parts in pairs]
    means = [_is_equal_after_rounding(parts.mean(), value) for value, parts in pairs]
    if all(np.logical_or(sums, means)):
        return any(sums) or len(group) > 3
    # Rates are not additive, so one column that sums suffices if it has more than two terms.
    return any(_is_sum(value, parts) and np.count_nonzero(parts) > 2 for value, parts in pairs)


def _is_sum(value: float, parts: Array) -> bool:
    # The parts may have been rounded after they were added.
    return bool(np.count_nonzero(parts) > 1 and abs(parts.sum() - value) <= 0.005 * abs(value))


def _is_equal_after_rounding(exact: float, written: float) -> bool:
    decimals = len(np.format_float_positional(written).partition(".")[2])
    return bool(abs(exact - written) <= 0.5001 * 10.0**-decimals + 1e-12 * abs(written))


def _has_unlabelled_total(used: pd.DataFrame, mark: DecimalMark) -> bool:
    """Return whether the last row, which has no label, is the sum of every column."""
    if len(used) <= _MIN_ROWS_FOR_UNLABELLED_TOTAL or used.shape[1] < 2:
        return False
    for _, column in used.items():
        if types.is_datetime64_any_dtype(column):
            return False
        if np.isnan(parse_numbers(column.tail(1), mark)[0]):
            return False
        numbers = parse_numbers(column, mark)
        if not np.isfinite(numbers).all():
            return False
        is_sum = np.isclose(numbers[:-1].sum(), numbers[-1], rtol=1e-9, atol=0)
        # Each term of 1, 2, 4, 8, … is nearly the sum of those before it.
        doubles = np.isclose(2 * numbers[-2], numbers[-1], rtol=1e-6, atol=0)
        if not is_sum or doubles or not numbers[-1]:
            return False
    return True
