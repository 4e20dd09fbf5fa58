"""Finding columns by name, and detecting columns of row numbers."""

import difflib
import re
import unicodedata

import numpy as np
import pandas as pd

from gpstudy.core.errors import InputError

_UNNAMED = re.compile(r"|rownames|row\.names|unnamed: \d+|\.\.\.1|__index_level_\d+__")
_COUNTER_NAME = re.compile(
    r"#|[%#]? ?(id|idx|index|no\.?|nr\.?|obs|row|row[ _]?(id|no|num|number))"
)


class MissingColumnError(InputError):
    """No column has the requested name."""


def format_column_name(cell: object) -> str:
    """Return `cell` as text, with its whitespace collapsed."""
    return " ".join(str(cell).split())


def normalize_name(name: str) -> str:
    """Return a key for `name` that ignores letter case, whitespace and Unicode form."""
    return format_column_name(unicodedata.normalize("NFKC", name).casefold())


def make_numbered_names(count: int) -> list[str]:
    """Return the column names "1", "2" … of a table without a header."""
    return [str(number) for number in range(1, count + 1)]


def find_column(names: list[str], expected_name: str) -> int:
    """Return the index of the only column in `names` that matches `expected_name`."""
    exact = [i for i, name in enumerate(names) if name == expected_name]
    matches = exact or [
        i for i, name in enumerate(names) if normalize_name(name) == normalize_name(expected_name)
    ]
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are named {expected_name!r}; rename all but one")
    if not matches:
        close_matches = difflib.get_close_matches(expected_name, names, 1)
        known = ", ".join(repr(name) for name in names[:20] if name)
        hint = (
            f"did you mean {close_matches[0]!r}?" if close_matches else f"the columns are {known}"
        )
        raise MissingColumnError(f"there is no column {expected_name!r}; {hint}")
    return matches[0]


def is_row_number_column(cells: pd.DataFrame, index: int) -> bool:
    """Return whether column `index` of `cells` only labels or numbers the rows."""
    key = normalize_name(cells.columns[index])
    if not key and index > 0:
        raise InputError(f"column {index + 1} has values but no name")
    if _UNNAMED.fullmatch(key):
        return True
    if not _COUNTER_NAME.fullmatch(key):
        return False
    counts = pd.to_numeric(cells.iloc[:, index], errors="coerce").to_numpy(dtype=float)
    # The last row may be a total, with a label or nothing in place of its number.
    if len(counts) > 2 and np.isnan(counts[-1]):
        counts = counts[:-1]
    return bool(np.array_equal(np.sort(counts), counts.min() + np.arange(len(counts))))
