"""Which rows are data: quotes, headers and totals."""

import numpy as np
import pytest

import gpstudy as gs

SITES = "site,x,y\nnorth,1,2.1\nsouth,2,3.9\neast,4,8.2\n"


def list_rows(table):
    return np.column_stack([table.X, table.y]).tolist()


@pytest.mark.parametrize(
    "notes",
    [
        ['"3 inch', "ok", "ok"],
        ['"3 inch', "ok", '"fine"'],
        ['"3 inch', "ok", '5"'],
        ['"', '"', "ok"],
        ['"3 inch', "ok " * 50_000, "ok"],
    ],
    ids=range(5),
)
def test_stray_quote_is_rejected_with_its_row(read_text, notes):
    text = "x,y,note\n0,0,ok\n" + "".join(f"1,2,{note}\n" for note in notes)
    with pytest.raises(gs.InputError, match="row 3 opens a quote"):
        read_text(text, x="x")


@pytest.mark.parametrize(
    "note", ['"one\ntwo"', '"one\n\ntwo, 3, four" ', '"a ""b""\n1"', '3" valve', '"3 inch" valve']
)
def test_valid_quotes_keep_every_row(read_text, note):
    assert list_rows(read_text(f"x,y,note\n1,2,{note}\n3,4,ok\n", x="x")) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["Δt", "CO₂", "温度", "Ã©"])
def test_unicode_is_never_taken_for_a_code_page(read_text, name, encoding):
    assert read_text(f"{name},y\n1,2\n".encode(encoding)).inputs == [name]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3.5,4\n",
        "1,5;2\n3,5;4\n",
        "1,5 2\n3,5 4\n",
        "1.5, 2,\n3.5, 4,\n",
        "  1.5\t2\n  3.5\t4\n",
        "% time and level\n1.5 2\n3.5 4\n",
        "Second run\n\n1.5,2\n3.5,4\n",
        "# 2 columns\n# time and level, both raw\n1.5 2\n3.5 4\n",
    ],
)
def test_columns_without_a_header_are_numbered(read_text, text):
    table = read_text(text, 2, [1], header=False)
    assert table.inputs == ["1"]
    assert table.target == "2"
    assert list_rows(table) == [[1.5, 2], [3.5, 4]]


@pytest.mark.parametrize(
    "text",
    ["1,2\n3,4\n", "5,6\n1,2\n3,4\n", "a,1,2\nb,3,4\n", "# a run\n1,2,3\n4,5,6\n", "0,1,2\n3,4,5"],
)
@pytest.mark.parametrize("y", ["2", "y", None])
def test_data_row_is_not_read_as_a_header(read_text, text, y):
    with pytest.raises(gs.InputError, match="--no-header"):
        read_text(text, y)


def test_header_is_not_read_as_data(read_text):
    with pytest.raises(gs.InputError, match="row 1: 'x' is not a number"):
        read_text("x,y\n1,2\n3,4\n", 2, header=False)


@pytest.mark.parametrize(
    "comments",
    ["# x y\n", "#x y\n\n", "# x y\n# m s\n", "# A trial\n# x y\n#\n", "## x y\n# by hand, so\n"],
)
def test_header_inside_a_comment_is_detected(read_text, comments):
    table = read_text(comments + "1 2\n3 4\n")
    assert table.inputs == ["x"]
    assert list_rows(table) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "y", "x"),
    [
        ("land,2019,2020\na,1.5,2\nb,3.5,4\n", 2020, 2019),
        ("# Yields\nland,2019,2020\na,1.5,2\nb,3.5,4\n", 2020, 2019),
        ("sample,400,410,420\na,1.5,2,0\nb,3.5,4,0\n", 410, 400),
        ("dose,0.5\n1.5,2\n3.5,4\n", "0.5", "dose"),
        (",0,1\n0,1.5,2\n1,3.5,4\n", 1, 0),
        ("0,1,2\n1.5,2.0,0.1\n3.5,4.0,0.2\n", 1, 0),
    ],
)
def test_numeric_header_is_detected(read_text, text, y, x):
    assert list_rows(read_text(text, y, [x])) == [[1.5, 2], [3.5, 4]]


@pytest.mark.parametrize(
    "text",
    [
        SITES + "Total,7,14.2\n",
        SITES + "Grand total:,7,2.03\n",
        SITES + "Total,,14.2\n",
        SITES + ",Total,14.2\n",
        SITES + "Mean,2.33,4.7\nSD,1.53,3.13\n",
        SITES.replace("north", "All,7,14.2\nnorth"),
        SITES.replace("east", "Subtotal,3,6\neast") + "Total,7,14.2\n",
    ],
)
def test_summary_rows_are_dropped_with_a_note(read_text, text):
    table = read_text(text, x="x")
    assert list_rows(table) == [[1, 2.1], [2, 3.9], [4, 8.2]]
    assert table.left_out == 0
    assert "up other rows" in table.describe()


def test_total_below_a_row_number_column_is_dropped(read_text):
    assert read_text("id,x,y\n1,1,2\n2,2,4\n3,4,8\nTotal,7,14\n").X.tolist() == [[1], [2], [4]]


def test_unlabelled_total_is_dropped_only_from_a_long_table(read_text):
    rows = [[i, i * i] for i in range(12)]
    text = "x,y\n" + "".join(f"{a},{b}\n" for a, b in [*rows, np.sum(rows, axis=0)])
    assert list_rows(read_text(text)) == rows
    assert len(read_text("x,y\n1,2\n2,4\n3,6\n4,8\n10,20\n").X) == 5


def test_row_labelled_total_is_kept_unless_it_is_a_sum(read_text):
    assert len(read_text("site,x,y\nBP,1,5\nEni,2,3\nTotal,3,4.5\nShell,4,2\n", x="x").X) == 4
    last = read_text(SITES + "Total,3,5.5\n", x="x")
    assert len(last.X) == 4
    assert last.notes == ["Row 5 is called 'Total' but is not a sum, so it was kept."]


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": None},
        {"path": 3},
        {"y": ["y"]},
        {"y": 1.5},
        {"x": [None]},
        {"x": b"x"},
        {"header": "no"},
        {"header": None},
        {"missing": [[1]]},
        {"missing": True},
        {"decimal": ";"},
        {"decimal": [","]},
    ],
    ids=str,
)
def test_wrong_types_are_input_errors(tmp_path, arguments):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n")
    with pytest.raises(gs.InputError, match=next(iter(arguments))):
        gs.read_table(**({"path": tmp_path / "t.csv"} | arguments))


def test_file_above_the_size_limit_is_rejected(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(1_000_000_001)
    with pytest.raises(gs.InputError, match="limit of 1 GB"):
        gs.read_table(tmp_path / "t.csv")
