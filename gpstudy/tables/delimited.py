"""Delimited text: decoding it, splitting it into rows of fields, and detecting its separator."""

import codecs
import csv
import io
import re
from itertools import islice
from typing import NamedTuple

import pandas as pd
from bs4 import UnicodeDammit

from gpstudy.core.errors import InputError
from gpstudy.tables.grid import SAMPLED_ROWS, Row, Rows, build_grid, drop_empty_columns
from gpstudy.tables.numerals import build_number_pattern
from gpstudy.tables.options import ReadOptions
from gpstudy.tables.values import is_number_or_date

_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


class _SeparatorScore(NamedTuple):
    """A separator's rank. `is_delimiter` is false for spaces, which also occur inside cells."""

    is_delimiter: bool
    value_column_count: int
    column_count: int


def decode_text(data: bytes) -> tuple[str, str]:
    """Return the text and its encoding: a byte-order mark's, else UTF-8, else Windows-1252."""
    if not data.removeprefix(codecs.BOM_UTF8):
        raise InputError("the file is empty")
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if text.count("\0") > len(text) / 4:
        raise InputError("the file is not text in UTF-8, Windows-1252 or UTF-16 with its mark")
    return text, decoded.original_encoding or "utf-8"


def split_rows(text: str, separator: str, max_lines: int | None = None) -> Rows:
    """Return the fields of each row of `text`, keyed by the number of the row's first line."""
    lines = list(islice(io.StringIO(text, newline=None), max_lines))
    if separator == " ":
        lines = [line.replace("\t", " ").strip(" \n") + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    start = 0
    try:
        for row in reader:
            # A sample may end inside a cell, so only the whole text is checked.
            is_multiline = reader.line_num > start + 1 and max_lines is None
            if is_multiline and _has_stray_quote(lines[start : reader.line_num], row, separator):
                raise _make_open_quote_error(start + 1)
            rows[start + 1] = row
            start = reader.line_num
    except csv.Error as error:
        if reader.line_num > start + 1:
            raise _make_open_quote_error(start + 1) from None
        raise InputError(f"row {start + 1} cannot be split into fields: {error}") from None
    return rows


def _make_open_quote_error(row_number: int) -> InputError:
    return InputError(
        f'row {row_number} opens a quote (") that continues into the next rows; close or remove it'
    )


def _has_stray_quote(lines: list[str], row: Row, separator: str) -> bool:
    """Return whether `row` spans several `lines` only because of a stray quote."""
    unpadded = [re.sub(rf'" +(?=[{separator}\n])', '"', line) for line in lines]
    try:
        list(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two stray quotes close each other. The lines between them then have the shape of rows.
    first, *others = csv.reader(
        (line.replace('"', "") for line in lines), delimiter=separator, skipinitialspace=True
    )
    if len(first) < len(row):
        return False
    value_indices = [index for index in range(len(row)) if is_number_or_date(first[index])]
    return bool(value_indices) and any(
        len(other) >= len(row) and all(is_number_or_date(other[index]) for index in value_indices)
        for other in others
    )


def find_separator(text: str, expected_name: str | None, options: ReadOptions) -> str:
    """Return the separator that splits `text` into the most columns of numbers or dates."""
    scores = _score_separators(text, SAMPLED_ROWS, expected_name, options)
    if not scores:
        # One malformed row invalidates every separator, so try the first rows alone.
        scores = _score_separators(text, 8, expected_name, options)
    if not scores:
        # No separator is valid. The most frequent one gives the most useful error message.
        lines = text.splitlines()[:SAMPLED_ROWS]
        counts = {mark: sum(mark in line for line in lines) for mark in ";\t,|"}
        return max(counts, key=counts.__getitem__) if any(counts.values()) else " "
    if not options.header:
        return _choose_headerless_separator(scores, options)
    best = [separator for separator in scores if scores[separator] == max(scores.values())]
    if len(best) > 1 and scores[best[0]].is_delimiter:
        candidates = " or ".join(_SEPARATOR_NAMES[separator] for separator in best)
        raise InputError(f"the separator is ambiguous: it could be {candidates}")
    return best[0]


def _choose_headerless_separator(scores: dict[str, _SeparatorScore], options: ReadOptions) -> str:
    """Choose by the fraction of numeric columns, because `1,5;2,5` splits at either mark."""

    def rank_separator(separator: str) -> tuple[float, bool, int]:
        score = scores[separator]
        value_fraction = score.value_column_count / score.column_count
        return value_fraction, separator != options.decimal, score.value_column_count

    # Semicolons, tabs and bars never occur in numbers, so they take precedence.
    for separator in ";\t|":
        if separator in scores and scores[separator].is_delimiter:
            return separator
    return max(scores, key=rank_separator)


def _score_separators(
    text: str, line_count: int, expected_name: str | None, options: ReadOptions
) -> dict[str, _SeparatorScore]:
    # Every separator that is absent gives the same single column, so only the first is scored.
    absent = [mark for mark in ",;\t|" if mark not in text]
    scores = {}
    for separator in _SEPARATOR_NAMES:
        if separator in absent[1:]:
            continue
        if score := _score_separator(text, line_count, separator, expected_name, options.header):
            scores[separator] = score
    return scores


def _score_separator(
    text: str, line_count: int, separator: str, expected_name: str | None, header: bool
) -> _SeparatorScore | None:
    try:
        rows = split_rows(text, separator, line_count)
        cells = drop_empty_columns(build_grid(rows, expected_name, header))
    except InputError:
        return None
    value_column_count = 0
    for column in cells.to_numpy().T:
        nonempty = [cell for cell in column if cell]
        value_column_count += sum(map(is_number_or_date, nonempty)) > len(nonempty) / 2
    if not value_column_count or _is_unsplit(cells):
        return None
    return _SeparatorScore(
        separator != " " and cells.shape[1] > 1, value_column_count, cells.shape[1]
    )


def _is_unsplit(cells: pd.DataFrame) -> bool:
    """Return whether `cells` is one column whose fields are joined by another separator."""
    if cells.shape[1] > 1:
        return False
    column = cells.iloc[:, 0]
    is_number = column.str.fullmatch(f"(?:{build_number_pattern('.')}|{build_number_pattern(',')})")
    is_list = column.str.fullmatch(r"[-\d.]+(?:,[-\d.]+)+") & ~is_number
    return bool(re.search("[,;|]", cells.columns[0]) or is_list.mean() > 0.5)
