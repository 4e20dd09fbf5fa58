"""Cells that could be misread without an error, and the ordinary cells that resemble them."""

from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

import gpstudy as gs


def format_table(cells, name="x", separator=";"):
    return "".join(f"{a}{separator}{b}\n" for a, b in [(name, "y"), *((c, 1) for c in cells)])


def list_inputs(table):
    return table.X.ravel().tolist()


def count_days(*parts):
    return (date(*parts) - date(1970, 1, 1)).days


def write_workbook(path, *sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
@pytest.mark.parametrize(("group", "mark"), [(".", ","), (",", ".")])
def test_thousands_groups_beside_short_integers_require_a_decimal_mark(
    read_text, separator, group, mark
):
    text = format_table(["640", f"1{group}150", f"2{group}300"], separator=separator)
    with pytest.raises(gs.InputError, match=r"row 3 is ambiguous.*--decimal"):
        read_text(text)
    assert list_inputs(read_text(text, decimal=mark)) == [640, 1150, 2300]
    assert list_inputs(read_text(text, decimal=group)) == [640, 1.15, 2.3]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_table(["1.150", "2.300"], separator="\t"), [1.15, 2.3]),
        (format_table(["640", "1.150"], separator=","), [640, 1.15]),
        (format_table(["640", "1.150", "0.125"]), [640, 1.15, 0.125]),
        ("x;y;z\n640;1;0,5\n1.150;1;2\n", [640, 1150]),
        ("x\ty\tz\n640\t1\t0.5\n1.150\t1\t2\n", [640, 1.15]),
    ],
)
def test_other_numbers_determine_the_decimal_mark(read_text, text, expected):
    assert list_inputs(read_text(text, x="x")) == expected


def test_decimal_option_overrides_detection(read_text):
    with pytest.raises(gs.InputError, match=r"row 2: '1\.5' is not a number.*--decimal"):
        read_text(format_table(["1.5", "2.5"]), decimal=",")


@pytest.mark.parametrize(
    "time",
    ["09:00 UTC+03:00", "09:00 GMT+3", "09:00 gmt+0300", "09:00+03:00", "06:00Z", "1:00 AM UTC-5"],
)
def test_positive_utc_offsets_are_east_of_greenwich(read_text, time):
    assert list_inputs(read_text(format_table([f"2025-06-01 {time}"]))) == [
        count_days(2025, 6, 1) + 0.25
    ]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("03-Feb-64", "century"),
        ("Feb 3, 64", "century"),
        ("Feb-64", "century"),
        ("13.02.64 10:00", "century"),
        ("2024/13/01", "not a date"),
        ("2024-01-13 10:00 CST", "time zone"),
    ],
)
def test_ambiguous_dates_are_rejected(read_text, cell, message):
    with pytest.raises(gs.InputError, match=f"row 2: .*{message}"):
        read_text(format_table([cell]))


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", [20231231, 20240107], [count_days(2023, 12, 31), count_days(2024, 1, 7)]),
        ("x", [202312311200], [count_days(2023, 12, 31) + 0.5]),
        ("x", [20231231180000], [count_days(2023, 12, 31) + 0.75]),
        ("date", [2023123106], [count_days(2023, 12, 31) + 0.25]),
        ("x", list(range(202301, 202313)), [count_days(2023, month, 1) for month in range(1, 13)]),
        ("month", [202312, 202401], [count_days(2023, 12, 1), count_days(2024, 1, 1)]),
    ],
)
def test_compact_dates_are_dates(read_text, name, cells, expected):
    table = read_text(format_table(cells, name))
    assert list_inputs(table) == expected
    assert table.dated == [name]
    assert "was read as dates" in table.describe()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("population", [19870412, 20114873, 20358220]),
        ("x", list(range(20230101, 20230134))),
        ("sample_id", [20230101, 20230105]),
        ("x", [202311, 202312]),
        ("x", [17991231, 21010101]),
        ("price", [200001, 201012]),
        ("time", [1801010100, 1801010110]),
    ],
)
def test_other_long_integers_are_numbers(read_text, name, cells):
    table = read_text(format_table(cells, name))
    assert list_inputs(table) == cells
    assert table.dated == []
    assert table.notes == []


def test_invalid_compact_date_is_rejected(read_text):
    with pytest.raises(gs.InputError, match="row 4: '20240230' is not a date"):
        read_text(format_table([20231231, 20240107, 20240230], "date"))


@pytest.mark.parametrize("code", ["-999", "-9999.0", "-99.99", "999.9", "9999", "-32768"])
def test_missing_value_code_is_rejected_unless_declared(read_text, code):
    text = format_table([17.5, code, 18, 16, 19])
    with pytest.raises(gs.InputError, match=rf"row 3: .*--missing {float(code):g} "):
        read_text(text)
    for spelling in (code, float(code), ["?", code]):
        assert list_inputs(read_text(text, missing=spelling)) == [17.5, 18, 16, 19]
    assert list_inputs(read_text(text, missing="none"))[1] == float(code)


@pytest.mark.parametrize(
    "cells", [[5, 300, 999, 720, 41], [9, 19, 49, 99, 999], [-999, -870, 12, 640], [0, 999, 9999]]
)
def test_code_within_the_range_of_its_column_is_a_value(read_text, cells):
    assert list_inputs(read_text(format_table(cells))) == cells


def test_codes_are_detected_in_binary_and_float32_columns(read_text, tmp_path):
    with pytest.raises(gs.InputError, match="--missing 999 "):
        read_text(format_table([0, 1, 999, 1]))
    path = tmp_path / "t.parquet"
    pd.DataFrame({"x": np.float32([1, -999.9]), "y": [1, 2]}).to_parquet(path)
    with pytest.raises(gs.InputError, match=r"--missing -999\.9 "):
        gs.read_table(path, "y")
    assert list_inputs(gs.read_table(path, "y", missing=-999.9)) == [1]


def test_undeclared_code_is_rejected_beside_a_declared_one(read_text):
    with pytest.raises(gs.InputError, match="--missing -9999 "):
        read_text(format_table([1, -999, -9999, 2]), missing=-999)


def test_missing_value_words_drop_their_rows(read_text):
    words = ["", "NA", "N/A", "#N/A", "NaN", "NaT", "null", "None", "n.d."]
    with pytest.raises(gs.InputError, match=r"row 11: 'n\.d\.'.*--missing"):
        read_text(format_table([1, *words]))
    assert read_text(format_table([1, *words]), missing="N.D.").left_out == len(words)


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"])
def test_error_cells_are_refused(tmp_path, read_text, error):
    path = write_workbook(tmp_path / "t.xlsx", [["x", "y"], [1, 2], ["#N/A", 3], [error, 4]])
    with pytest.raises(gs.InputError, match=r"column 'x', row 4: .* error value"):
        gs.read_table(path, "y")
    with pytest.raises(gs.InputError, match=r"row 3: .* error value"):
        read_text(f"x,y\n1,2\n{error},{error}\n")


@pytest.mark.parametrize("decimal", [None, ",", "."])
def test_typed_numbers_do_not_depend_on_the_decimal_option(tmp_path, decimal):
    path = write_workbook(tmp_path / "t.xlsx", [["x", "y"], [640, 2], [1.125, 3], ["#N/A", 4]])
    assert list_inputs(gs.read_table(path, "y", decimal=decimal)) == [640, 1.125]
    pd.DataFrame({"x": [Decimal("1.125")], "y": [2]}).to_parquet(tmp_path / "t.parquet")
    assert list_inputs(gs.read_table(tmp_path / "t.parquet", "y", decimal=decimal)) == [1.125]


def test_workbook_must_have_one_data_sheet(tmp_path):
    rows = [["x", "y"], [1, 2], [3, 4]]
    assert list_inputs(
        gs.read_table(write_workbook(tmp_path / "a.xlsx", [["Notes"]], rows), "y")
    ) == [1, 3]
    with pytest.raises(gs.InputError, match="all hold data"):
        gs.read_table(write_workbook(tmp_path / "b.xlsx", rows, rows), "y")
    headerless = gs.read_table(write_workbook(tmp_path / "c.xlsx", rows[1:]), 2, header=False)
    assert np.column_stack([headerless.X, headerless.y]).tolist() == rows[1:]
