"""`read_table`: selecting a file's columns, and converting them to a `Table` of numbers."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.tables.categories import (
    contains_labels,
    find_exclusion_reason,
    to_labels,
    unify_spellings,
)
from gpstudy.tables.cell_errors import reject_invalid_cells
from gpstudy.tables.cells import Cells, read_cells
from gpstudy.tables.dates import is_date_column
from gpstudy.tables.names import (
    MissingColumnError,
    find_column,
    is_row_number_column,
    normalize_name,
)
from gpstudy.tables.numerals import detect_decimal_mark
from gpstudy.tables.options import (
    DecimalMark,
    ReadOptions,
    to_list,
    validate_column_name,
    validate_options,
)
from gpstudy.tables.sentinels import reject_sentinels
from gpstudy.tables.summary_rows import find_summary_rows
from gpstudy.tables.table import Table
from gpstudy.tables.timestamps import find_date_and_time, join_date_and_time
from gpstudy.tables.values import ParsedColumn, TextColumnError, clear_missing_cells, parse_column


class ColumnSelection(NamedTuple):
    """The column names as the user gave them. The keys of `roles` are y, group, noise and time."""

    x: list[str]
    roles: dict[str, str]
    categories: bool | Sequence[str | int]
    exclude: list[str]

    @property
    def label_names(self) -> list[str]:
        """The columns that are read as labels, even if their cells look like numbers."""
        categories = [] if isinstance(self.categories, bool) else list(map(str, self.categories))
        return categories + ([self.roles["group"]] if "group" in self.roles else [])


class ResolvedColumns(NamedTuple):
    """The column names as the file spells them. `labels` has the categories and the groups."""

    inputs: list[str]
    roles: dict[str, str]
    categories: list[str]
    labels: dict[str, pd.Series]
    notes: list[str]


def read_table(
    path: str | os.PathLike[str],
    y: str | int | None = None,
    x: Sequence[str | int] | None = None,
    *,
    header: bool = True,
    missing: str | float | Sequence[str | float] | None = None,
    decimal: str | None = None,
    categories: bool | Sequence[str | int] = False,
    group: str | int | None = None,
    noise: str | int | None = None,
    time: str | int | None = None,
    exclude: Sequence[str | int] | None = None,
) -> Table:
    """Read a CSV, TSV, whitespace-separated, xlsx or Parquet table, as people save them.

    Parameters
    ----------
    path : str or path
        The file.
    y : str or int, optional
        The target's column. Names match in any letter case.
    x : sequence of str or int, optional
        The inputs' columns. The default is every other column, except for row numbers.
    header : bool
        False if no row names the columns, as `--no-header`. They are then named 1, 2, 3 …
    missing : str, number or a sequence of them, optional
        Further codes for a missing value, as `--missing`. "none" keeps a real -999.
    decimal : "." or ",", optional
        The decimal mark, as `--decimal`. The default is the one that the numbers show.
    categories : bool or sequence of str
        True reads inputs of text as categories and leaves identifiers out, as `fit` does. A
        sequence names the categories. `table.frame` then holds the inputs.
    group, noise, time : str or int, optional
        The columns of each row's unit, error bar and time. Only the time is an input by default.
    exclude : sequence of str or int, optional
        Columns to omit from the default inputs, as `--exclude`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import gpstudy as gs
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "lake.csv")
    ...     _ = path.write_text("depth;temperature\\n0;17,9\\n1;-999\\n2;17,6\\n")
    ...     table = gs.read_table(path, "temperature", missing=-999)
    >>> table.y
    array([17.9, 17.6])
    >>> table.describe()
    'lake.csv: inputs depth; target temperature; 2 rows used, 1 left out for missing values.'
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Invalid `path`: expected a file path, got {type(path).__name__}")
    named = {"y": y, "group": group, "noise": noise, "time": time}
    roles = {
        role: validate_column_name(role, name) for role, name in named.items() if name is not None
    }
    inputs = [validate_column_name("x", name) for name in to_list(x)]
    if not isinstance(categories, bool):
        categories = [validate_column_name("categories", name) for name in to_list(categories)]
    excluded = [validate_column_name("exclude", name) for name in to_list(exclude)]
    if inputs and excluded:
        raise InputError("--exclude has no effect with --x, which already names every input")
    selection = ColumnSelection(inputs, roles, categories, excluded)
    options = validate_options(header, missing, decimal)
    try:
        return _build_table(Path(path), selection, options)
    except MissingColumnError as error:
        raise MissingColumnError(f"{path}: {error}") from None
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {error}") from None


def _build_table(path: Path, selection: ColumnSelection, options: ReadOptions) -> Table:
    expected_name = selection.roles.get("y") or (selection.x[0] if selection.x else None)
    cells = read_cells(path, expected_name, selection.label_names, options)
    cells, selection = _join_timestamp(cells, selection, options)
    resolved = _resolve_columns(cells.frame, selection, options)
    inputs, roles = resolved.inputs, resolved.roles
    raw_cells = cells.frame[list(dict.fromkeys([*inputs, *roles.values()]))]
    used_names = [*inputs, *(name for role, name in roles.items() if role != "group")]
    numeric = [name for name in raw_cells if name not in resolved.categories and name in used_names]
    cleared = {name: clear_missing_cells(raw_cells[name], options) for name in numeric}
    used = pd.DataFrame(cleared, copy=False)
    mark = options.decimal or _resolve_decimal_mark(cells, used)
    summary_rows, notes = find_summary_rows(cells.frame, used, mark) if numeric else ([], [])
    if summary_rows:
        used = used.drop(summary_rows)
        raw_cells = raw_cells.drop(summary_rows)

    columns = _parse_columns(used, [] if selection.x else inputs, mark, options)
    notes += [column.note for column in columns.values() if column.note]
    notes += cells.notes + resolved.notes
    codes, levels = {}, {}
    for name, labels in resolved.labels.items():
        kept = labels.drop(summary_rows) if summary_rows else labels
        levels[name] = sorted(set(kept.unique()) - {""})
        indices = kept.cat.set_categories(levels[name]).cat.codes
        codes[name] = np.where(indices < 0, np.nan, indices)
    numbers = codes | {name: column.numbers for name, column in columns.items()}
    if "none" not in options.codes:
        # An outage fills consecutive rows with a code, so dates do not explain one.
        plain = {
            name: column.numbers for name, column in columns.items() if column.kind == "numbers"
        }
        reject_sentinels(used, codes | plain, plain)

    complete = _find_complete_rows(numbers)
    X = np.empty((complete.sum(), len(inputs)), order="F")
    rows = slice(None) if complete.all() else complete
    for index, name in enumerate(inputs):
        X[:, index] = numbers[name][rows]
    if "noise" in roles:
        reason = "is not a valid error bar: it must be above 0"
        reject_invalid_cells(raw_cells[roles["noise"]], numbers[roles["noise"]] <= 0, reason)
    by_role = {role: numbers[name][complete] for role, name in roles.items()}
    if "group" in roles:
        by_role["group"] = codes[roles["group"]][complete]
    kinds = {name: column.kind for name, column in columns.items() if column.kind != "numbers"}
    return Table(
        name=path.name,
        inputs=inputs,
        target=roles.get("y"),
        X=X,
        y=by_role.get("y"),
        time_kinds={name: kinds[name] for name in inputs if name in kinds},
        cells=raw_cells[inputs],
        complete=complete,
        skipped_rows=sorted(cells.empty_rows + summary_rows),
        notes=notes,
        levels={name: levels[name] for name in inputs if name in resolved.categories},
        groups=by_role.get("group"),
        noise=by_role.get("noise"),
        time=by_role.get("time"),
        time_name=roles.get("time"),
    )


def _join_timestamp(
    cells: Cells, selection: ColumnSelection, options: ReadOptions
) -> tuple[Cells, ColumnSelection]:
    """Join a date and a time column, unless `selection` uses one of them separately."""
    pair = find_date_and_time(cells.frame, options)
    if pair is None or not cells.frame.columns.is_unique:
        return cells, selection
    joined_name, keys = " ".join(pair), set(map(normalize_name, pair))
    other_roles = [name for role, name in selection.roles.items() if role != "time"]
    separate_names = [*other_roles, *selection.label_names, *selection.exclude]
    named_input_count = len(keys.intersection(map(normalize_name, selection.x)))
    is_used_separately = keys.intersection(map(normalize_name, separate_names))
    if named_input_count == 1 or is_used_separately or joined_name in cells.frame:
        return cells, selection

    def rename_column(name: str) -> str:
        return joined_name if normalize_name(name) in keys else name

    note = f"Columns {pair[0]!r} and {pair[1]!r} were read as one timestamp."
    frame = join_date_and_time(cells.frame, *pair, options)
    return replace(cells, frame=frame, notes=[*cells.notes, note]), selection._replace(
        x=list(map(rename_column, selection.x)),
        roles={role: rename_column(name) for role, name in selection.roles.items()},
    )


def _resolve_columns(
    frame: pd.DataFrame, selection: ColumnSelection, options: ReadOptions
) -> ResolvedColumns:
    """Match `selection` to the columns of `frame`, and decide which inputs are categories."""
    roles = {role: _resolve_name(frame, name) for role, name in selection.roles.items()}
    if len(set(roles.values())) < len(roles):
        raise InputError(f"--{' and --'.join(roles)} must name different columns")
    excluded = [_resolve_name(frame, name) for name in selection.exclude]
    for role, name in roles.items():
        if name in excluded and role != "time":
            raise InputError(f"--exclude and --{role} both name the column {name!r}")
    input_names = selection.x or [
        name for name in _list_default_inputs(frame, roles) if name not in excluded
    ]
    inputs = list(dict.fromkeys(_resolve_name(frame, name) for name in input_names))
    if roles.get("y") in inputs:
        raise InputError(f"{selection.roles['y']!r} cannot be both the target and an input")

    labels, notes = {}, []
    if selection.categories is True:
        numeric_names = (roles.get("noise"), roles.get("time"))
        for name in inputs.copy():
            if name in numeric_names or not _is_label_column(frame[name], options):
                continue
            column = to_labels(frame[name], options)
            if reason := find_exclusion_reason(column):
                notes.append(reason)
                inputs.remove(name)
            else:
                labels[name] = column
    elif selection.categories:
        names = [_resolve_name(frame, name) for name in selection.categories]
        labels = {name: to_labels(frame[name], options) for name in names if name in inputs}
    categories = list(labels)
    if "group" in roles and roles["group"] not in labels:
        labels[roles["group"]] = to_labels(frame[roles["group"]], options)
    for name in labels:
        labels[name], note = unify_spellings(labels[name])
        if note:
            notes.append(note)
    if not inputs:
        advice = " ".join(notes) or "if one counts the rows, name it with --x"
        if excluded:
            advice = f"--exclude removes {', '.join(map(repr, excluded))}"
        raise InputError(f"there is no input column; {advice}")
    return ResolvedColumns(inputs, roles, categories, labels, notes)


def _resolve_name(frame: pd.DataFrame, name: str | int) -> str:
    """Return `name` as the header of `frame` spells it."""
    names = list(frame.columns)
    return str(names[find_column(names, str(name))])


def _list_default_inputs(frame: pd.DataFrame, roles: dict[str, str]) -> list[str]:
    """Return the time column, and every column that has no role and does not number the rows."""
    return [
        name
        for index, name in enumerate(frame.columns)
        if name == roles.get("time")
        or (name not in roles.values() and not is_row_number_column(frame, index))
    ]


def _is_label_column(column: pd.Series, options: ReadOptions) -> bool:
    cells = clear_missing_cells(column, options)
    return types.is_string_dtype(cells) and not is_date_column(cells) and contains_labels(cells)


def _parse_columns(
    cells: pd.DataFrame, default_inputs: list[str], mark: DecimalMark, options: ReadOptions
) -> dict[str, ParsedColumn]:
    """Parse each column of `cells`. If one of `default_inputs` is text, the error suggests --x."""
    columns = {}
    for name, column in cells.items():
        try:
            columns[name] = parse_column(column, mark, options)
        except TextColumnError as error:
            if name not in default_inputs:
                raise
            raise InputError(f"{error}. Name the inputs with --x") from None
    return columns


def _find_complete_rows(numbers: dict[str, Array]) -> NDArray[np.bool_]:
    """Return a mask of the rows without NaN. Raise InputError if there is no such row."""
    is_missing = {name: np.isnan(values) for name, values in numbers.items()}
    complete: NDArray[np.bool_] = ~np.any(list(is_missing.values()), axis=0)
    if not complete.any():
        sparsest_name = max(is_missing, key=lambda name: is_missing[name].sum())
        raise InputError(f"every row has a missing value, most often in column {sparsest_name!r}")
    return complete


def _resolve_decimal_mark(cells: Cells, used: pd.DataFrame) -> DecimalMark:
    """Return the table's decimal mark, which columns already parsed as floats may determine."""
    name_by_mark = {cells.marks[name]: name for name in used.columns if name in cells.marks}
    if len(name_by_mark) > 1:
        raise InputError(
            f"column {name_by_mark['.']!r} has decimal points, "
            f"but {name_by_mark[',']!r} has decimal commas"
        )
    if name_by_mark:
        return next(iter(name_by_mark))
    unused = cells.frame.drop(columns=used.columns)
    return detect_decimal_mark(used, unused, cells.separator, set(cells.marks.values()))
