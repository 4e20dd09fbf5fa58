"""Reading a text, workbook or Parquet file as columns of cells."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from pandas.api import types
from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from gpstudy.core.conversion import get_column_kind, to_numpy_times
from gpstudy.core.errors import InputError
from gpstudy.tables.arrow_reader import read_body
from gpstudy.tables.categories import format_labels
from gpstudy.tables.delimited import decode_text, find_separator, split_rows
from gpstudy.tables.grid import (
    SAMPLED_ROWS,
    Rows,
    build_grid,
    drop_empty_columns,
    drop_units_row,
    find_empty_rows,
    has_values,
    is_empty_row,
)
from gpstudy.tables.names import format_column_name, make_numbered_names
from gpstudy.tables.numerals import AMBIGUOUS_NUMBER
from gpstudy.tables.options import DecimalMark, ReadOptions

MAX_FILE_BYTES = 1_000_000_000
HEAD_BYTES = 1_000_000


@dataclass(frozen=True)
class Cells:
    """A file's cells by column name and row number, without empty rows.

    `marks` holds the decimal marks of the columns that were already parsed as floats.
    `empty_rows` holds the numbers of the table's rows in which every cell is empty.
    """

    frame: pd.DataFrame
    separator: str | None = None
    marks: dict[str, DecimalMark] = field(default_factory=dict)
    empty_rows: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_cells(
    path: Path, expected_name: str | None, label_names: list[str], options: ReadOptions
) -> Cells:
    """Read a file whose header should contain `expected_name`. `label_names` are read as text."""
    if not path.is_file():
        raise InputError("there is no such file")
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"the file has {size:,} bytes, above the limit of {MAX_FILE_BYTES / 1e9:.0f} GB"
        )
    if path.suffix.lower() in (".parquet", ".pq"):
        return Cells(_read_parquet(path, options))
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _make_cells(_read_workbook(path, options), None, expected_name, options)
    if size > HEAD_BYTES and (
        cells := _read_large_text_file(path, expected_name, label_names, options)
    ):
        return cells
    text, _ = decode_text(path.read_bytes())
    separator = find_separator(_get_head_lines(text), expected_name, options)
    return _make_cells(split_rows(text, separator), separator, expected_name, options)


def _make_cells(
    rows: Rows, separator: str | None, expected_name: str | None, options: ReadOptions
) -> Cells:
    grid, notes = drop_units_row(build_grid(rows, expected_name, options.header), options)
    return Cells(drop_empty_columns(grid), separator, {}, find_empty_rows(rows, grid), notes)


def _read_large_text_file(
    path: Path, expected_name: str | None, label_names: list[str], options: ReadOptions
) -> Cells | None:
    """Detect the layout from the first lines and parse the rest with Arrow, or return None."""
    with path.open("rb") as file:
        start = file.read(HEAD_BYTES)
    try:
        text, encoding = decode_text(_drop_partial_line(start))
        separator = find_separator(text, expected_name, options)
        rows = split_rows(text, separator, SAMPLED_ROWS)
        head, notes = drop_units_row(build_grid(rows, expected_name, options.header), options)
    except InputError:
        return None
    body = read_body(path, encoding, separator, head, label_names, options)
    if body is None:
        return None
    # Arrow does not distinguish a blank line, a row of empty cells and a row of NA.
    null_rows = _split_lines(path, encoding, separator, set(body.null_rows))
    blank_rows = [number for number, row in null_rows.items() if is_empty_row(row)]
    grid = body.cells.drop(blank_rows) if blank_rows else body.cells
    empty_rows = find_empty_rows(rows | null_rows, grid)
    return Cells(drop_empty_columns(grid), separator, body.marks, empty_rows, notes)


def _split_lines(path: Path, encoding: str, separator: str, line_numbers: set[int]) -> Rows:
    """Return the fields of the lines in `line_numbers`."""
    if not line_numbers:
        return {}
    with path.open(encoding=encoding) as file:
        text = "".join(line for number, line in enumerate(file, 1) if number in line_numbers)
    return dict(zip(sorted(line_numbers), split_rows(text, separator).values(), strict=True))


def _get_head_lines(text: str) -> str:
    if len(text) <= HEAD_BYTES:
        return text
    return text[: max(text.rfind("\n", 0, HEAD_BYTES), text.rfind("\r", 0, HEAD_BYTES))]


def _drop_partial_line(start: bytes) -> bytes:
    """Truncate `start` at its last line break, because a partial character cannot be decoded."""
    end = max(start.rfind(b"\n"), start.rfind(b"\r"), 0)
    # In UTF-16 the line break is one byte of a pair.
    return start[: end + end % 2]


def _read_parquet(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Return the columns of a Parquet file. A named index becomes the first column."""
    with _convert_parser_errors("Parquet"):
        # By default, one missing value turns a column of integers into floats.
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
        frame = frame.reset_index(drop=not any(frame.index.names))
    if frame.empty:
        raise InputError("there are no rows under the header")
    for index in range(frame.shape[1]):
        frame.isetitem(index, _normalize_column(frame.iloc[:, index]))
    names = (
        list(map(format_column_name, frame))
        if options.header
        else make_numbered_names(frame.shape[1])
    )
    return frame.set_axis(names, axis=1).set_axis(range(1, len(frame) + 1))


def _normalize_column(column: pd.Series) -> pd.Series:
    """Convert a Parquet column to floats, integers, booleans, NumPy times or text."""
    if get_column_kind(column) != "numbers":
        return pd.Series(to_numpy_times(column))
    if types.infer_dtype(column) == "decimal":
        # Decimals without a fraction may be identifiers with more digits than a float holds.
        text = column.astype("str")
        return column.astype(float) if text.str.contains("[.E]").any() else text
    if types.is_numeric_dtype(column):
        return column
    if isinstance(column.dtype, pd.CategoricalDtype):
        return format_labels(column)
    return column.astype("str")


def _read_workbook(path: Path, options: ReadOptions) -> Rows:
    """Return the cells of the workbook's only data sheet, as text."""
    with _convert_parser_errors("a spreadsheet"), path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
        names = [tab.name for tab in workbook.sheets_metadata if tab.typ == SheetTypeEnum.WorkSheet]
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False, preserve_errors=True
            )
            for name in names
        }
    mark = options.decimal or "."
    texts = {
        name: [[_format_workbook_cell(cell, mark) for cell in row] for row in sheet]
        for name, sheet in sheets.items()
    }
    data_sheets = [
        name for name, rows in texts.items() if sum(map(has_values, rows[:SAMPLED_ROWS])) > 1
    ]
    if len(data_sheets) > 1:
        raise InputError(
            f"the sheets {', '.join(data_sheets)} all hold data; save the one to use alone"
        )
    rows = texts[data_sheets[0]] if data_sheets else next(filter(None, texts.values()), [])
    return dict(enumerate(rows, 1))


def _format_workbook_cell(cell: object, mark: DecimalMark) -> str:
    if isinstance(cell, CellError):
        return cell.value
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0").replace(".", mark)
    # A fourth decimal keeps the numeric cell 1.125 from being parsed as 1125.
    return text + "0" if re.fullmatch(AMBIGUOUS_NUMBER, text) else text


@contextlib.contextmanager
def _convert_parser_errors(file_format: str) -> Iterator[None]:
    """Convert any exception of a file parser to an InputError that names `file_format`."""
    try:
        yield
    except Exception as error:  # Each parser has its own exception types.
        raise InputError(f"the file cannot be read as {file_format}: {error}") from None
