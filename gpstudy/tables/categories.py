"""Classifying a text column as a category, an identifier or mistyped numbers."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
from pandas.api import types

from gpstudy.tables.dates import ANY_DATE
from gpstudy.tables.numerals import ANY_NUMBER
from gpstudy.tables.options import ReadOptions
from gpstudy.tables.values import SPREADSHEET_ERROR

# An identifier has at least this fraction of distinct values, in at least this many rows.
_MIN_IDENTIFIER_FRACTION = 0.9
_MIN_IDENTIFIER_ROWS = 5
# Matches $5, 12 kg or <0.01. A few distinct quantities are labels, such as doses.
_QUANTITY = rf"[<>≤≥~$€£¥]? ?(?:{ANY_NUMBER.pattern}) ?[%€$A-Za-zµ°/²³]*"
_MAX_QUANTITY_LABELS = 12
_SINGLE_SPACED_ASCII = r"[!-~]+(?: [!-~]+)*"


def contains_labels(text: pd.Series) -> bool:
    """Return whether `text` holds labels, and not numbers or dates with some typos."""
    counts = _count_labels(text)
    cells = counts.index.str
    is_value = cells.fullmatch(ANY_NUMBER.pattern) | cells.fullmatch(ANY_DATE.pattern, case=False)
    if counts.empty or cells.fullmatch(SPREADSHEET_ERROR.pattern).any():
        return False
    if is_value.mean() > 0.5 or counts[is_value].sum() > counts.sum() / 2:
        return False
    is_quantity = cells.fullmatch(_QUANTITY).mean() > 0.8
    return not (is_quantity and (len(counts) > _MAX_QUANTITY_LABELS or is_identifier(text)))


def is_identifier(text: pd.Series) -> bool:
    """Return whether `text` differs in nearly every row, so that it cannot predict other rows."""
    counts = _count_labels(text)
    row_count = int(counts.sum())
    return row_count >= _MIN_IDENTIFIER_ROWS and len(counts) >= _MIN_IDENTIFIER_FRACTION * row_count


def _count_labels(text: pd.Series) -> pd.Series:
    counts = text.value_counts()
    return counts[counts.index != ""]


def format_identifier_note(name: object) -> str:
    return f"Column {name!r} was left out as an identifier: it differs in nearly every row."


def format_labels(column: pd.Series) -> pd.Series:
    """Convert values to text that does not depend on their dtype: 1 and 1.0 both give "1"."""
    if isinstance(column.dtype, pd.StringDtype) or types.is_integer_dtype(column):
        return column.astype("str")
    codes, values = pd.factorize(column)
    labels = pd.array([_format_label(value) for value in np.asarray(values)], dtype="str")
    return pd.Series(labels.take(codes, allow_fill=True), column.index, name=column.name)


def _format_label(value: object) -> str:
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    if isinstance(value, date | np.datetime64):
        in_utc = pd.to_datetime(value, utc=True).tz_localize(None)
        return str(in_utc).removesuffix(" 00:00:00")
    if isinstance(value, timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    return str(value)


def to_labels(column: pd.Series, options: ReadOptions) -> pd.Series:
    """Return `column` as a categorical of normalized text, "" where missing. "None" is a label."""
    codes, distinct = pd.factorize(format_labels(column).fillna(""))
    labels = pd.Series(distinct)
    # Normalization runs in Python, so it is limited to the distinct labels that may need it.
    is_irregular = ~labels.str.fullmatch(_SINGLE_SPACED_ASCII)
    normalized = labels[is_irregular].str.normalize("NFKC")
    labels[is_irregular] = normalized.str.replace(r"[\s\x00]+", " ", regex=True).str.strip()
    labels = labels.mask(labels.str.lower().isin(set(options.missing_words) - {"none"}), "")
    merged_codes, levels = pd.factorize(labels)
    categorical = pd.Categorical.from_codes(merged_codes[codes], levels)
    return pd.Series(categorical, column.index, name=column.name)


def find_exclusion_reason(labels: pd.Series) -> str | None:
    """Return a note if `labels` is unusable as an input, or else None."""
    if is_identifier(labels):
        return format_identifier_note(labels.name)
    if (labels == "").mean() > 0.5:
        return f"Column {labels.name!r} was left out: it is text, and empty in most rows."
    return None


def compute_label_keys(labels: pd.Index) -> pd.Index:
    """Return a key per label that ignores letter case and a trailing full stop.

    Case is kept in codes, such as the genotypes AA and Aa, or AaBb.
    """
    keys = labels.str.removesuffix(".")
    if keys.str.fullmatch(r"(?:[A-Z][a-z]){2,}").any():
        return keys
    return keys.where(keys.str.len() <= 2, keys.str.casefold())


def unify_spellings(labels: pd.Series) -> tuple[pd.Series, str | None]:
    """Replace each label with its most common spelling. Also return a note if any changed."""
    spellings = labels.value_counts().index.astype("str")
    canonical = (
        pd.Series(spellings, spellings).groupby(compute_label_keys(spellings)).transform("first")
    )
    changed = canonical[canonical != canonical.index]
    if changed.empty:
        return labels, None
    suffix = f", and so for {len(changed) - 1:,} more spellings" if len(changed) > 1 else ""
    note = (
        f"In column {labels.name!r}, {changed.index[0]!r} was read as {changed.iloc[0]!r}{suffix}."
    )
    return labels.map(canonical).astype("category"), note
