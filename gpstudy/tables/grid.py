"""Arranging rows of fields as named columns: comments are dropped and the header is detected."""

import re
from collections import Counter
from itertools import islice, takewhile

import numpy as np
import pandas as pd

from gpstudy.core.errors import InputError
from gpstudy.tables.dates import ANY_DATE
from gpstudy.tables.names import format_column_name, make_numbered_names, normalize_name
from gpstudy.tables.options import MISSING_WORDS, ReadOptions
from gpstudy.tables.values import SPREADSHEET_ERROR, is_number_or_date

type Row = list[str]
type Rows = dict[int, Row]  # Keyed by the row's number in the file.

# A spreadsheet error value such as #REF! is not a comment, and neither is #3.
# A table that is copied from Markdown may include its code fence.
_COMMENT = re.compile(rf"(?!#N/A|{SPREADSHEET_ERROR.pattern})#+ ?[^\W\d]|##|```")

SAMPLED_ROWS = 200
_NO_HEADER_ADVICE = (
    "name the columns in the first row, or pass --no-header to number them 1, 2, 3 …"
)


def build_grid(rows: Rows, expected_name: str | None, header: bool) -> pd.DataFrame:
    """Return the cells as text, by row number. The header should contain `expected_name`."""
    content_rows = _drop_comments(rows, expected_name, header)
    if not content_rows:
        raise InputError("the file is empty")
    if header:
        top_number = _find_header_row(content_rows, expected_name)
        body = {number: row for number, row in content_rows.items() if number > top_number}
        if not body:
            raise InputError("there are no rows under the header")
        names = [format_column_name(cell) for cell in content_rows[top_number]]
        if _has_unnamed_row_names(names, body):
            names.insert(0, "")
        _require_width(body, names, f"the header in row {top_number} has", has_header=True)
    else:
        top_number = _find_first_data_row(content_rows)
        body = {number: row for number, row in content_rows.items() if number >= top_number}
        names = _generate_column_names(list(islice(body.values(), SAMPLED_ROWS)))
        _require_width(body, names, "most rows have", has_header=False)
    cells = pd.DataFrame(list(body.values()), index=list(body), dtype="str")
    cells = cells.reindex(columns=range(len(names))).fillna("").astype("str")
    return cells.apply(lambda column: column.str.strip()).set_axis(names, axis=1)


def is_empty_row(row: Row) -> bool:
    return not "".join(row).strip()


def find_empty_rows(rows: Rows, grid: pd.DataFrame) -> list[int]:
    """Return the numbers of the rows of `grid`'s table in which every cell is empty.

    Such a row has a field for each column, as `,,` or the `""` that pandas writes in a table of
    one column. A blank line is a row only inside such a table, where spreadsheets write one.
    """
    empty = {number for number, row in rows.items() if is_empty_row(row)}
    if not empty:
        return []
    start = int(grid.index[0])
    while start - 1 in empty:
        start -= 1
    is_double_spaced = len(grid) > 2 and np.diff(grid.index).min() > 1
    counts_blank_lines = grid.shape[1] == 1 and not is_double_spaced
    end = int(grid.index[-1]) if counts_blank_lines else 0
    return [
        number
        for number in sorted(empty)
        if number >= start and (len(rows[number]) >= grid.shape[1] or number < end)
    ]


def drop_units_row(grid: pd.DataFrame, options: ReadOptions) -> tuple[pd.DataFrame, list[str]]:
    """Drop the first row of `grid` if it holds units. Also return a note if it was dropped.

    Such a row has no number or date. Its text is above numbers or dates, and does not recur there.
    """
    first_row, body = grid.iloc[0], grid.iloc[1:SAMPLED_ROWS]
    if not options.header or min(grid.shape) < 2 or has_values(list(first_row)):
        return grid, []
    units, label_count = [], 0
    for cell, (_, column) in zip(first_row, body.items(), strict=True):
        if cell.lower() in options.missing_words:
            continue
        if SPREADSHEET_ERROR.fullmatch(cell) or (column == cell).any():
            return grid, []
        if column[column != ""].map(is_number_or_date).astype(bool).mean() > 0.5:
            units.append(cell)
        else:
            label_count += 1
    if len(units) <= min(label_count, 1):  # One label and one word are more likely a data row.
        return grid, []
    return grid.iloc[1:], [f"Row {grid.index[0]} was skipped as units: {', '.join(units)}."]


def drop_empty_columns(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop the columns that have neither a name nor a value."""
    keep = [bool(name) or (column.notna() & (column != "")).any() for name, column in cells.items()]
    return cells if all(keep) else cells.loc[:, keep]


def _has_unnamed_row_names(names: Row, body: Rows) -> bool:
    """Return whether `body` starts with the row names 1, 2, 3 …, for which R writes no header."""
    return len(names) > 1 and all(
        len(row) == len(names) + 1 and row[0].strip() == str(count)
        for count, row in enumerate(body.values(), 1)
    )


def _generate_column_names(sample: list[Row]) -> Row:
    field_count = Counter(map(len, sample)).most_common(1)[0][0]
    names = make_numbered_names(field_count)
    # Leading and trailing separators create empty columns.
    for index in range(field_count):
        if not any(index < len(row) and row[index].strip() for row in sample):
            names[index] = ""
    return names


def _require_width(body: Rows, names: Row, width_source: str, has_header: bool) -> None:
    for number, row in body.items():
        if len(row) != len(names) and (
            len(row) < _measure_width(names) or _measure_width(row) > len(names)
        ):
            fields = "1 field" if len(row) == 1 else f"{len(row)} fields"
            advice = "check the separator, and any commas inside numbers"
            if number == next(iter(body)) and has_header:
                advice += f". If that is no header, {_NO_HEADER_ADVICE}"
            raise InputError(
                f"row {number} has {fields}, but {width_source} {len(names)}; {advice}"
            )


def _measure_width(row: Row) -> int:
    """Return the number of fields of `row` up to the last nonempty one."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def has_values(row: Row) -> bool:
    return any(map(is_number_or_date, row))


def _drop_comments(rows: Rows, expected_name: str | None, header: bool) -> Rows:
    """Drop empty rows and comments. A header inside a comment, as NumPy writes it, is kept."""
    nonempty = {number: row for number, row in rows.items() if not is_empty_row(row)}
    leading_numbers = list(
        takewhile(lambda number: _is_leading_comment(nonempty[number], header), nonempty)
    )
    comments = {number: nonempty.pop(number) for number in leading_numbers}
    # Below the leading comments, a row with values is data even if it starts with #.
    kept = {n: row for n, row in nonempty.items() if not _is_comment(row) or has_values(row)}
    first_row = next(iter(kept.values()), [])
    if not header or not comments or not has_values(first_row):
        return kept
    uncommented = {number: _strip_hash(row) for number, row in comments.items()}
    number = _find_commented_header(uncommented, len(first_row), expected_name)
    return {number: uncommented[number]} | kept


def _is_comment(row: Row) -> bool:
    return row[0].startswith(("#", "```")) and bool(_COMMENT.match(" ".join(row)))


def _is_leading_comment(row: Row, header: bool) -> bool:
    """Return whether `row`, above the table, is a comment. In a header, # may be a column name."""
    if _is_comment(row) or [cell.strip() for cell in row] == ["#"]:
        return True
    return not header and bool(re.match(r"#[ =*-]", " ".join(row)))


def _strip_hash(row: Row) -> Row:
    first = row[0].lstrip("# ")
    return [first, *row[1:]] if first else row[1:]


def _find_commented_header(comments: Rows, width: int, expected_name: str | None) -> int:
    """Return the number of the last comment of `width` fields, preferring `expected_name`."""

    def score_comment(number: int) -> tuple[bool, bool, int]:
        row = comments[number]
        has_name = expected_name is not None and _contains_name(row, expected_name)
        return len(row) == width, has_name, number

    return max(comments, key=score_comment)


def _find_header_row(rows: Rows, expected_name: str | None) -> int:
    """Return the header's row number, preferring a row that contains `expected_name`."""
    sample = dict(islice(rows.items(), SAMPLED_ROWS))
    if expected_name:
        candidates = [
            number for number, row in sample.items() if _contains_name(row, expected_name)
        ]
        if is_number_or_date(expected_name):
            candidates = [number for number in candidates[:1] if _is_numeric_header(sample, number)]
        if candidates:
            # A title may equal the target's name too, but it has fewer fields.
            return max(candidates, key=lambda number: len(sample[number]))
    return _find_text_header(sample)


def _find_first_data_row(rows: Rows) -> int:
    """Return the first row number of a headerless table. Text rows of another width are titles."""
    sample = dict(islice(rows.items(), SAMPLED_ROWS))
    typical_count = _find_typical_cell_count(sample)
    return next(
        n for n, row in sample.items() if has_values(row) or _count_filled(row) == typical_count
    )


def _contains_name(row: Row, name: str) -> bool:
    return normalize_name(name) in map(normalize_name, row)


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_typical_cell_count(sample: Rows) -> int:
    """Return the modal count of nonempty cells in the lower half of `sample`, below any title."""
    lower_half = list(sample.values())[len(sample) // 2 :]
    frequency = Counter(map(_count_filled, lower_half))
    return max(frequency, key=lambda count: (frequency[count], count))


def _find_text_header(sample: Rows) -> int:
    """Return the number of the fullest text row above the data, or else of the last one."""
    typical_count = _find_typical_cell_count(sample)
    # The header may omit the name of an index column.
    min_name_count = max(typical_count - 1, 2)
    wide_rows: list[int] = []
    narrow_rows: list[int] = []
    for number, row in sample.items():
        value_count = sum(map(is_number_or_date, row))
        if value_count >= typical_count or (value_count and wide_rows):
            break
        if value_count:
            continue  # A title with a date or a number in it.
        if _count_filled(row) >= min_name_count:
            wide_rows.append(number)
        else:
            narrow_rows.append(number)
    if wide_rows:
        # Of equally full rows, the first holds the names and the next their units. Above a single
        # column, though, every wide row is a title but the last.
        candidates = wide_rows if typical_count > 1 else wide_rows[::-1]
        return max(candidates, key=lambda number: _count_filled(sample[number]))
    if narrow_rows:
        return narrow_rows[-1]
    raise InputError(f"there is no header: {_NO_HEADER_ADVICE}")


def _is_numeric_header(sample: Rows, number: int) -> bool:
    """Return whether row `number` is a header despite its numbers, as in `country,2019,2020`."""
    row = [cell.strip() for cell in sample[number]]
    above = [other for n, other in sample.items() if n < number and len(other) == len(row)]
    below = [other for n, other in sample.items() if n > number and len(other) == len(row)]
    if any(_count_filled(other) >= _count_filled(row) for other in above):
        return False
    columns = list(zip(*below, strict=True))
    if _is_pandas_default(row, columns):
        return True
    values = [cell for cell in row if is_number_or_date(cell)]
    text_indices = [
        index
        for index, cell in enumerate(row)
        if not is_number_or_date(cell) and cell.lower() not in MISSING_WORDS
    ]
    if columns and any(has_values(list(columns[index])) for index in text_indices):
        return True
    has_row_labels = bool(text_indices) or not row[0]
    return has_row_labels and _is_label_sequence(values)


def _is_pandas_default(row: Row, columns: list[tuple[str, ...]]) -> bool:
    """Return whether `row` is the header 0, 1, 2 … that pandas writes for unnamed columns."""
    default_names = [str(number) for number in range(len(row))]
    if row == ["", *default_names[:-1]]:
        return True
    # Without an index, it differs from data only if every column below holds fractions.
    fractions = [any(re.search(r"[.,]\d", cell) for cell in column) for column in columns]
    return row == default_names and len(row) > 2 and bool(fractions) and all(fractions)


def _is_label_sequence(values: Row) -> bool:
    """Return whether `values` are distinct years or dates, or three or more increasing integers."""
    if len(set(values)) < len(values):
        return False
    if all(re.fullmatch(r"(1[89]|20)\d\d", cell) or ANY_DATE.fullmatch(cell) for cell in values):
        return True
    if len(values) < 3 or not all(cell.isdecimal() for cell in values):
        return False
    return bool((np.diff([float(cell) for cell in values]) > 0).all())
