"""The Arrow reader agrees with the reference path. A small HEAD_BYTES selects it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpstudy as gs
from gpstudy.tables import cells

ROWS = [[f"{i / 8}", f"{i % 7}", f"2024-01-{i % 28 + 1:02}", f"{i * i}.5"] for i in range(30)]
UNUSUAL_CELLS = [
    *["", " ", "NA", "nan", "inf", "1e999", "0x1F", "1_0", "+5", "1e3", ".5", "5.", "−2", "1O"],
    *["-999", "1 200", "1.200", '"1,5"', '"a\nb"', '"open', "#3", "# note", "#DIV/0!", "Total"],
    *["1700000000000000100", "1e20", "1.5", "2.000"],
]


def read_table_or_error(path, head_bytes, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "HEAD_BYTES", head_bytes)
        try:
            table = gs.read_table(path, "y", **options)
        except gs.InputError as error:
            return str(error)
    return table.X.tolist(), table.y.tolist(), list(table.cells.index), table.describe()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    separator=st.sampled_from(",;\t "),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    preamble=st.sampled_from(["", "A title\n\n", "# a comment\n"]),
    unusual_cell=st.sampled_from(UNUSUAL_CELLS),
    column_index=st.integers(0, 3),
    late_row=st.sampled_from([None, [], [""] * 4, ["1", "2"]]),
    has_decimal_commas=st.booleans(),
    has_only_integers=st.booleans(),
)
def test_both_paths_give_the_same_table_or_error(
    tmp_path_factory,
    separator,
    line_ending,
    encoding,
    preamble,
    unusual_cell,
    column_index,
    late_row,
    has_decimal_commas,
    has_only_integers,
):
    rows = [["a", "b", "day", "y"], *(list(row) for row in ROWS)]
    if has_only_integers:
        rows = [[cell.partition(".")[0] for cell in row] for row in rows]
    if has_decimal_commas and separator != ",":
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    rows[25][column_index] = unusual_cell
    if late_row is not None:
        rows.insert(22, late_row)
    text = preamble + "".join(separator.join(row) + "\n" for row in rows)
    path = tmp_path_factory.getbasetemp() / "long.csv"
    path.write_bytes(text.replace("\n", line_ending).encode(encoding))
    assert read_table_or_error(path, 400) == read_table_or_error(path, 10**6)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_large_file_is_read_exactly_and_errors_name_the_row(tmp_path, encoding):
    values = np.random.default_rng(0).normal(size=(40_000, 2))
    path = tmp_path / "t.csv"
    pd.DataFrame(values, columns=["µ", "y"]).to_csv(path, index=False, encoding=encoding)
    table = gs.read_table(path, "y")
    assert table.cells["µ"].dtype == float
    assert np.array_equal(np.column_stack([table.X, table.y]), values)
    with path.open("a") as file:
        file.write("\n1O,2\n")
    with pytest.raises(gs.InputError, match="column 'µ', row 40003: '1O' is not a number"):
        gs.read_table(path, "y")
