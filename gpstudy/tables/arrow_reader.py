"""The fast path for large text files: Arrow parses the body with the layout of the first rows.

It accepts only rows that Arrow splits exactly as `delimited.split_rows` does. For any other file
`read_body` returns None, and the reference path reads the file or reports its invalid row.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from gpstudy.core.conversion import EXACT_INTEGER_LIMIT
from gpstudy.core.validation import Array
from gpstudy.tables.names import make_numbered_names, normalize_name
from gpstudy.tables.numerals import ANY_NUMBER, find_majority_mark, get_other_mark
from gpstudy.tables.options import DecimalMark, ReadOptions

# A line break in a cell shifts the row numbers, and Arrow ignores a quote after a space.
_IRREGULAR = r'[\r\n\x00]|^ +"'
# Each thread parses one segment of the file at a time. A row must fit in a segment.
_SEGMENT_BYTES = 2**20
_MAX_THREADS = 8
_PLAIN_NUMBER = r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?"
# Until the decimal mark is known, Arrow must reject numbers with either mark.
_NO_DECIMAL_MARK = "\x7f"


class ParsedBody(NamedTuple):
    """The parsed rows. `marks` holds the decimal mark of each column that was parsed as floats.

    `null_rows` numbers the rows of `cells` with no value: they are empty, or missing-value words.
    """

    cells: pd.DataFrame
    marks: dict[str, DecimalMark]
    null_rows: list[int]


class _IrregularRowsError(Exception):
    """Arrow's result might differ from that of the reference path."""

    pass


def read_body(
    path: Path,
    encoding: str,
    separator: str,
    head: pd.DataFrame,
    label_names: list[str],
    options: ReadOptions,
) -> ParsedBody | None:
    """Parse all rows from the first row of `head`, the grid of the file's first lines.

    The columns in `label_names` stay text, even if every label looks like a number. Return None if
    the rows are irregular.
    """
    first_row = int(head.index[0])
    marks = [_detect_column_mark(column, separator, options) for _, column in head.items()]
    label_keys = set(map(normalize_name, label_names))
    text_indices = {
        index for index, name in enumerate(head.columns) if normalize_name(name) in label_keys
    }
    conversion = _choose_conversion(head, marks, text_indices, options)
    parsed = None
    while parsed is None:
        try:
            batches = _read_batches(path, encoding, separator, first_row, conversion)
            parsed = _collect_columns(batches, marks, text_indices, options)
        except (_IrregularRowsError, pa.ArrowInvalid, UnicodeError):
            if pa.float64() not in conversion.column_types.values():
                return None
        # Any further pass reads text, and casts the columns that hold only numbers.
        conversion = _make_conversion([False] * len(marks), None, [])
    columns, is_filled = parsed
    rows = pd.RangeIndex(first_row, first_row + len(is_filled))
    cells = pd.DataFrame(dict(enumerate(columns)), copy=False).set_axis(rows)
    cells = cells.set_axis(head.columns, axis=1)
    detected_marks = {
        name: mark
        for index, (name, mark) in enumerate(zip(head.columns, marks, strict=True))
        if mark and index not in text_indices and head.iloc[:, index].str.contains("[.,]").any()
    }
    return ParsedBody(cells, detected_marks, rows[~is_filled].tolist())


def _choose_conversion(
    head: pd.DataFrame,
    marks: list[DecimalMark | None],
    text_indices: set[int],
    options: ReadOptions,
) -> csv.ConvertOptions:
    """Let Arrow parse as floats the columns whose first rows are numbers with one decimal mark."""
    null_values = _list_missing_spellings(options)
    is_plain = [
        index not in text_indices
        and bool((column.str.fullmatch(_PLAIN_NUMBER) | column.isin(null_values)).all())
        for index, (_, column) in enumerate(head.items())
    ]
    mark = next(filter(None, compress(marks, is_plain)), None)
    is_float = [
        plain and column_mark in (mark, None)
        for plain, column_mark in zip(is_plain, marks, strict=True)
    ]
    return _make_conversion(is_float, mark, null_values)


def _list_missing_spellings(options: ReadOptions) -> list[str]:
    """Return the usual spellings of the missing-value words, since Arrow matches letter case."""
    words = [word for word in options.missing_words if not ANY_NUMBER.fullmatch(word)]
    return [*words, *map(str.upper, words), *map(str.capitalize, words), "NaN"]


def _make_conversion(
    is_float: list[bool], mark: DecimalMark | None, null_values: list[str]
) -> csv.ConvertOptions:
    """Return options under which `null_values` apply to floats only, so text stays as written."""
    types = [pa.float64() if flag else pa.large_string() for flag in is_float]
    return csv.ConvertOptions(
        column_types=dict(zip(make_numbered_names(len(types)), types, strict=True)),
        null_values=null_values,
        decimal_point=mark or _NO_DECIMAL_MARK,
    )


def _detect_column_mark(
    head: pd.Series, separator: str, options: ReadOptions
) -> DecimalMark | None:
    """Return the decimal mark of the column `head`, or None if its cells do not determine one."""
    if options.decimal:
        return options.decimal
    if separator == "," and head.str.contains(".", regex=False).any():
        return find_majority_mark(head) or "."
    return find_majority_mark(head)


def _read_batches(
    path: Path, encoding: str, separator: str, first_row: int, conversion: csv.ConvertOptions
) -> Iterator[list[pa.Array]]:
    """Yield columns of stripped text and floats from `first_row`, one segment at a time.

    Arrow's streaming reader has one thread, and its threaded reader holds the whole file in memory.
    """
    thread_count = min(pa.cpu_count(), _MAX_THREADS)
    pending: deque[Future[list[pa.Array]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for index, segment in enumerate(_read_segments(path, encoding)):
            skip_rows = 0 if index else first_row - 1
            pending.append(pool.submit(_parse_segment, segment, separator, skip_rows, conversion))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _read_segments(path: Path, encoding: str) -> Iterator[memoryview]:
    """Yield the file as UTF-8, in segments of whole lines."""
    with pa.OSFile(str(path)) as file:
        stream, remainder = pa.transcoding_input_stream(file, encoding, "utf-8"), b""
        while chunk := stream.read(_SEGMENT_BYTES):
            data = remainder + chunk
            # A final CR may be the first half of CRLF.
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
            if end:
                yield memoryview(data)[:end]
            remainder = data[end:]
            if len(remainder) > _SEGMENT_BYTES:
                raise _IrregularRowsError
    if remainder:
        yield memoryview(remainder)


def _parse_segment(
    segment: memoryview, separator: str, skip_rows: int, conversion: csv.ConvertOptions
) -> list[pa.Array]:
    read_options = csv.ReadOptions(
        column_names=make_numbered_names(len(conversion.column_types)),
        skip_rows=skip_rows,
        use_threads=False,
        block_size=2 * _SEGMENT_BYTES,
    )
    # A line break in a cell is irregular: either Arrow or `_strip_cells` raises.
    parse_options = csv.ParseOptions(delimiter=separator, ignore_empty_lines=False)
    table = csv.read_csv(pa.BufferReader(segment), read_options, parse_options, conversion)
    raw_columns = [column.combine_chunks() for column in table.columns]
    columns = [
        column if column.type == pa.float64() else _strip_cells(column) for column in raw_columns
    ]
    if separator == " ":
        _require_single_spaces(raw_columns, _find_empty_cells(columns))
    return columns


def _require_single_spaces(columns: list[pa.Array], is_empty: NDArray[np.bool_]) -> None:
    """Reject runs of spaces and tabs: they are one separator, but Arrow splits them differently."""
    has_gaps = (is_empty.any(axis=0) & ~is_empty.all(axis=0)).any()
    texts = [column for column in columns if column.type != pa.float64()]
    if has_gaps or any(_contains_any(column, b"\t") for column in texts):
        raise _IrregularRowsError


def _collect_columns(
    batches: Iterator[list[pa.Array]],
    marks: list[DecimalMark | None],
    text_indices: set[int],
    options: ReadOptions,
) -> tuple[list[Array | pd.Series], NDArray[np.bool_]] | None:
    """Return the columns and a mask of the nonempty rows.

    Columns that hold text are added to `text_indices`. If that happens after the first batch,
    return None, so that the caller parses the file again.
    """
    # The buffers grow in place, so that no column is held in memory twice.
    floats = [bytearray() for _ in marks]
    text_chunks: list[list[pa.Array]] = [[] for _ in marks]
    row_masks: list[NDArray[np.bool_]] = []
    for batch in batches:
        for index, text in enumerate(batch):
            if text.type == pa.float64():
                floats[index].extend(_to_plain_floats(text, marks[index]).data)
                continue
            numbers = (
                None if index in text_indices else _cast_to_floats(text, marks[index], options)
            )
            if numbers is not None:
                floats[index].extend(numbers.to_numpy(zero_copy_only=False).data)
                continue
            if index == 0 and _contains_any(text, b"#`") and _has_match(text, "^[#`]"):
                raise _IrregularRowsError  # The row may be a comment.
            if index not in text_indices:
                text_indices.add(index)
                if row_masks:
                    return None
            text_chunks[index].append(text.fill_null(""))
        row_masks.append(_find_nonempty_rows(batch))
    columns = [
        pd.Series(pa.chunked_array(text_chunks[index]), dtype="str")
        if index in text_indices
        else np.frombuffer(floats[index])
        for index in range(len(marks))
    ]
    return columns, np.concatenate(row_masks)


def _to_plain_floats(column: pa.Array, mark: DecimalMark | None) -> Array:
    """Return the floats that Arrow parsed. Reject values whose meaning depends on their text."""
    values: Array = column.to_numpy(zero_copy_only=False)
    is_plain = np.abs(values) < EXACT_INTEGER_LIMIT
    if mark is None:
        is_plain &= values == np.rint(values)
    if np.count_nonzero(is_plain) + column.null_count < len(column):
        raise _IrregularRowsError
    return values


def _strip_cells(text: pa.Array) -> pa.Array:
    """Strip whitespace from the cells of `text`, and replace empty cells with null."""
    if _contains_any(text, b'\r\n\0"') and _has_match(text, _IRREGULAR):
        raise _IrregularRowsError
    if _contains_any(text, b" \t") or not _get_bytes(text).isascii():
        text = pc.utf8_trim_whitespace(text)
    is_filled = pc.binary_length(text).to_numpy() > 0
    return text if is_filled.all() else pc.if_else(is_filled, text, None)


def _find_nonempty_rows(columns: list[pa.Array]) -> NDArray[np.bool_]:
    if any(column.null_count == 0 for column in columns):
        return np.ones(len(columns[0]), dtype=bool)
    return np.asarray(~_find_empty_cells(columns).all(axis=0))


def _find_empty_cells(columns: list[pa.Array]) -> NDArray[np.bool_]:
    return np.array([column.is_null().to_numpy(zero_copy_only=False) for column in columns])


def _cast_to_floats(
    text: pa.Array, mark: DecimalMark | None, options: ReadOptions
) -> pa.Array | None:
    """Return `text` as floats, or None unless each cell is a plain finite number or missing."""
    if _contains_any(text, get_other_mark(mark).encode() if mark else b".,"):
        return None
    if mark == ",":
        # The replacement has the same length, so the offsets stay valid.
        nulls, offsets, _ = text.buffers()
        with_points = pa.py_buffer(_get_bytes(text).replace(b",", b"."))
        text = pa.Array.from_buffers(text.type, len(text), [nulls, offsets, with_points])
    # Every default missing-value word contains an N, and a failed cast is slow.
    if options.codes or _contains_any(text, b"nN"):
        is_missing = pc.is_in(pc.utf8_lower(text), pa.array(options.missing_words))
        text = pc.if_else(is_missing, None, text)
    try:
        floats = pc.cast(text, pa.float64())
    except pa.ArrowInvalid:
        return None
    if pc.is_finite(floats).false_count:
        return None
    # An integer that float64 may round stays text. A number with an exponent is no such integer.
    is_large = pc.greater_equal(pc.abs(floats), float(EXACT_INTEGER_LIMIT))
    if is_large.true_count and _has_match(text.filter(is_large), r"^[-+]?\d+$"):
        return None
    return floats


def _get_bytes(text: pa.Array) -> bytes:
    """Return the concatenated cells. One search of them is much faster than one per cell."""
    data = text.buffers()[2]
    return bytes(data) if data else b""


def _contains_any(text: pa.Array, characters: bytes) -> bool:
    data = _get_bytes(text)
    return any(character in data for character in characters)


def _has_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())
