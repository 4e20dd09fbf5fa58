import numpy as np
import pandas as pd
import pytest

import gpstudy as gs

CLEAN = "dose,age,Größe\n0.5,30,1200.25\n1.5,41,-2.5\n2,52,3e2\n"
VALUES = [[0.5, 30, 1200.25], [1.5, 41, -2.5], [2, 52, 300]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, y="größe", x=None, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return gs.read_table(tmp_path / name, y, x)

    return read_file


def add_row_numbers(header):
    lines = CLEAN.splitlines()
    return "\n".join([header + lines[0], *(f"{i},{line}" for i, line in enumerate(lines[1:], 1))])


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": "  dose   age  Größe\n 0.5\t30  1200.25 \n 1.5    41  -2.5\n 2  52  3e2\n",
    "decimal commas": GERMAN,
    "grouped, German": GERMAN.replace("1200", "1.200"),
    "grouped, English": CLEAN.replace("1200.25", '"1,200.25"'),
    "quoted decimal commas": 'dose,age,Größe\n"0,5",30,"1200,25"\n"1,5",41,"-2,5"\n2,52,300\n',
    "semicolons with points": CLEAN.replace(",", ";"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title": "Trial of 2024, second arm\n\n" + CLEAN,
    "title as wide as the table": "Trial, second arm, final\n" + CLEAN,
    "title that is the target": "Größe\n" + CLEAN,
    "padded title": "Trial;;\nExported;2024-01-05;\n;;\n" + GERMAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "comments": "# made by hand, twice, badly\n" + CLEAN,
    "NumPy's header": "# " + CLEAN.replace(",", " "),
    "code fence": f"```csv\n{CLEAN}```\n",
    "counter named #": add_row_numbers("#,"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty column": CLEAN.replace("\n", ",\n"),
    "stray spaces": CLEAN.replace(",", " , ").replace("Größe", "GRÖSSE "),
    "minus sign": CLEAN.replace("-", "−"),
    "rownames": add_row_numbers("rownames,"),
    "unnamed index": add_row_numbers(","),
    "R's short header": add_row_numbers(""),
    "counter": add_row_numbers("ID,"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_text_variant_gives_the_same_numbers(read_file, variant):
    table = read_file(VARIANTS[variant])
    assert table.inputs == ["dose", "age"]
    assert table.left_out == 0
    assert np.column_stack([table.X, table.y]).tolist() == VALUES


def test_workbook_and_parquet_give_the_same_numbers(tmp_path):
    frame = pd.DataFrame(VALUES, columns=["dose", "age", "y"])
    frame.insert(0, "day", pd.to_datetime(["1970-01-02", "1970-01-03", "1970-02-01"]))
    frame.to_excel(tmp_path / "t.xlsx", startrow=2)
    frame.set_index("day").to_parquet(tmp_path / "t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        table = gs.read_table(tmp_path / name, "y")
        assert table.X.tolist() == [[1, 0.5, 30], [2, 1.5, 41], [31, 2, 52]]
        assert table.dated == ["day"]


@pytest.mark.parametrize(
    "dates",
    [
        ("1970-01-02", "1970-01-14"),
        ("1970/1/2", "1970/1/14"),
        ("02.01.1970", "14.01.1970"),
        ("1/2/1970", "1/14/1970"),
        ("2 Jan 1970", "14-Jan-1970"),
        ('"January 2, 1970"', '"January 14, 1970"'),
        ("1970-01-02T01:00:00+01:00", "1970-01-14 00:00"),
    ],
)
def test_dates_are_converted_to_days(read_file, dates):
    assert read_file("day,y\n{},1\n{},2\n".format(*dates), "y").X.ravel().tolist() == [1, 13]


def test_missing_values_are_counted_and_unused_columns_are_ignored(read_file):
    table = read_file("x,note,y\n1,fine,2\nNA,,3\n4,ok,\n5,,6\n", "y", ["X"])
    assert table.X.ravel().tolist() == [1, 5]
    assert "inputs x; target y; 2 rows used, 2 left out" in table.describe()


def test_row_whose_label_starts_with_a_hash_is_data(read_file):
    assert read_file("tag,x,y\n#a,1,2\nb,3,4\n# the end\n", "y", ["x"]).y.tolist() == [2, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("name", ["µg/m³", "°C", "€", "½ × Ø", "2020"])
def test_unusual_column_names_are_preserved(read_file, name, encoding):
    assert read_file(f"{name},y\n1,2\n3,4\n".encode(encoding), "y").inputs == [name]


def test_row_number_column_is_an_input_when_requested(read_file):
    assert read_file(add_row_numbers("rownames,"), x=["rownames"]).X.ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", ["x\n1.5\n2\n", "Planned doses\n\nx\n1,5\n2\n", "x\n1,5\n2,0\n"])
def test_single_column_table_is_read(read_file, text):
    assert read_file(text, None).X.ravel().tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n\n1O,3\n4,5\n", "column 'x', row 4: '1O' is not a number"),
        ("x,y\nab,7\n1,2\n3,4\n", "row 2: 'ab'"),
        ("x,y\n1,2\n#3,4\n5,6\n", "row 3: '#3'"),
        ("x,y\n1,2\n3,1e999\n", "row 3: '1e999' is not finite"),
        ("x,y\n1,2\n3,-Inf\n", "row 3: '-Inf' is not finite"),
        ("x,site,y\n1,Oslo,2\n3,Rome,4\n", "column 'site', row 2: 'Oslo' is text.*--x"),
        ("x;y\n1,5;2,5\n3.5;4\n", "row 3: '3.5' is not a number"),
        ("x\ty\n1,234\t2\n", "'1,234' in row 2 is ambiguous"),
        ("x,y\n01/02/2024,1\n03/04/2024,2\n", "day-first or month-first"),
        ("x,y\n2024-02-30,1\n2024-03-01,2\n", "row 2: '2024-02-30' is not a date"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "row 2 has 4 fields"),
        ("x,y\n1,2\n3,4\n5\n", "row 4 has 1 field"),
        ("x y\n" + "1,5 2,5\n" * 9 + "3,5\n", "row 11 has 1 field"),
        ("1,2\n3,4\n", "no header"),
        ("x,x,y\n1,2,3\n", "2 columns are named 'x'"),
        ("x,yy\n1,2\n", "did you mean 'yy'"),
        ("x,y\n", "no rows"),
        ("", "empty"),
        ("x,y\n1,\n2,\n", "every row has a missing value"),
    ],
)
def test_error_names_the_cause_of_an_unreadable_table(read_file, text, message):
    with pytest.raises(ValueError, match=message):
        read_file(text, "y")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv"])
def test_corrupt_file_is_rejected_by_name(read_file, name):
    with pytest.raises(ValueError, match=name):
        read_file(bytes(range(256)), name=name)


def test_header_missing_and_decimal_options_apply_together(tmp_path):
    (tmp_path / "t.csv").write_text("1,500;2\n-999;3\n2,500;4\n")
    table = gs.read_table(tmp_path / "t.csv", 2, header=False, missing=-999, decimal=",")
    assert table.inputs == ["1"]
    assert table.X.ravel().tolist() == [1.5, 2.5]
    assert table.left_out == 1
