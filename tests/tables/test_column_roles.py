"""Labels, times, large integers and empty rows, in small files, large files and Parquet."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from dask.base import tokenize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy.fitting.commands import predict_table
from gpstudy.tables import cells

LARGE_ID = 123_456_789_012_345_678
LABELS = [
    "1.1",
    "1.10",
    "01",
    "1",
    "1.0",
    "1e3",
    "1000",
    "-0",
    "0",
    *map(str, [LARGE_ID, LARGE_ID + 1]),
]
# Fits by their training data. The first prediction of each cross-validates, which takes a second.
FITS = {}


@pytest.fixture(params=["small", "large"])
def file_size(request, monkeypatch):
    """Run a test through each of the two readers of text files."""
    if request.param == "large":
        monkeypatch.setattr(cells, "HEAD_BYTES", 40)


def predict_rows(read_text, training, new, **options):
    table = read_text(training, **options)
    key = tokenize(table.frame, table.y)
    if key not in FITS:
        FITS[key] = gs.KernelRidge().fit(table.frame, table.y)
    predictions = predict_table(FITS[key], table, read_text(new, None, table.inputs, **options)).csv
    return pd.read_csv(io.StringIO(predictions), dtype=dict.fromkeys(table.inputs, str))


@given(
    labels=st.lists(st.sampled_from(LABELS), min_size=12, max_size=20),
    role=st.sampled_from([{"group": "unit"}, {"categories": ["UNIT"]}]),
    separator=st.sampled_from(",;\t"),
)
def test_labels_do_not_depend_on_file_size(tmp_path_factory, labels, role, separator):
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    frame = pd.DataFrame({"unit": labels, "x": np.arange(len(labels)) / 4, "y": 0.5})
    frame.to_csv(path, sep=separator, index=False)
    expected = np.unique(labels, return_inverse=True)[1].tolist()
    for head_bytes in (100, 10**6):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cells, "HEAD_BYTES", head_bytes)
            table = gs.read_table(path, "y", **role)
        assert (table.groups if "group" in role else table.X[:, 0]).tolist() == expected


def test_file_above_one_megabyte_keeps_18_digit_groups(read_text):
    rows = [f"{LARGE_ID + index % 200},{index}.5,0.25\n" for index in range(40_000)]
    table = read_text("unit,x,y\n" + "".join(rows), group="unit")
    assert table.cells["x"].dtype == float
    assert table.groups.tolist() == [index % 200 for index in range(40_000)]


def test_group_that_is_also_a_numeric_input_keeps_its_labels(read_text, file_size):
    table = read_text("unit,y\n" + "1.1,0.5\n1.10,0.7\n" * 5, x=["unit"], group="unit")
    assert table.X[:, 0].tolist() == [1.1] * 10
    assert table.groups.tolist() == [0, 1] * 5


def test_levels_with_leading_zeros_are_predicted(read_text, file_size):
    rows = [
        f"{level},{y + index / 100}\n"
        for index in range(8)
        for level, y in [("01", 0), ("02", 10), ("x", 20)]
    ]
    new = "level\n" + "01\n02\n" * 10
    predictions = predict_rows(read_text, "level,y\n" + "".join(rows), new, categories=["level"])
    assert predictions.level.tolist() == ["01", "02"] * 10
    assert_allclose(predictions.prediction, [0.035, 10.035] * 10, atol=0.035)


def test_compact_dates_are_written_as_they_were_read(read_text, file_size):
    text = "day,y\n" + "".join(f"202401{day},{day}.5\n" for day in range(10, 22))
    assert predict_rows(read_text, text, text).day[0] == "20240110"


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("missing", [[0], [9, 10], [13]])
def test_predictions_have_one_row_per_input_row(read_text, file_size, columns, separator, missing):
    frame = pd.DataFrame({"a": np.arange(14) + 0.5, "b": np.cos(np.arange(14))})[columns]
    training = frame.assign(y=2 * frame.a).to_csv(index=False)
    frame.loc[missing] = np.nan
    predictions = predict_rows(read_text, training, frame.to_csv(index=False, sep=separator) + "\n")
    assert_allclose(predictions.prediction, 2 * frame.a, atol=0.01)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n" + "1.5\n" * 12 + "\n2.5\n\n", [14]),
        ("a\r\r\n" + "1.5\r\r\n" * 12, []),
        ("a,b\n" + "1.5,2\n" * 12 + "\n2.5,1\n", []),
        ("a,b\n" + "1.5,2\n" * 12 + "18,24\n", [14]),
    ],
)
def test_skipped_rows_are_missing_values_and_totals(read_text, file_size, text, expected):
    assert read_text(text, None).skipped_rows == expected


def test_nanosecond_timestamps_are_refused_only_where_rounding_matters(read_text, file_size):
    def format_rows(step):
        return "t,y\n" + "".join(f"{17 * 10**17 + step * index},0.5\n" for index in range(9))

    with pytest.raises(gs.InputError, match=r"row 3: '1700000000000000100' has more digits"):
        read_text(format_rows(100))
    assert_allclose(np.diff(read_text(format_rows(10**9 + 1)).X[:, 0]), 1e9, atol=257)


@pytest.mark.parametrize(
    "dtype",
    [
        object,
        "date32[pyarrow]",
        "date64[pyarrow]",
        "timestamp[ns][pyarrow]",
        "timestamp[s, tz=Asia/Tokyo][pyarrow]",
        "category",
    ],
)
def test_parquet_date_types_are_dates(tmp_path, dtype):
    dates = pd.Series(pd.to_datetime(["2024-01-01", None, "2024-01-03"], utc=True))
    column = (dates if "timestamp" in str(dtype) else dates.dt.date).astype(dtype)
    pd.DataFrame({"t": column, "y": [1, 2, 4]}).to_parquet(tmp_path / "t.parquet")
    table = gs.read_table(tmp_path / "t.parquet", "y", categories=True)
    assert table.dated == ["t"]
    assert table.X[:, 0].tolist() == [19723, 19725]


@pytest.mark.parametrize("dtype", ["timedelta64[s]", "duration[ns][pyarrow]"])
def test_parquet_durations_are_days(tmp_path, dtype):
    column = pd.Series(pd.to_timedelta(range(0, 144, 12), "h")).astype(dtype)
    pd.DataFrame({"t": column, "y": 1.0}).to_parquet(tmp_path / "t.parquet")
    table = gs.read_table(tmp_path / "t.parquet", "y", categories=True)
    assert table.X[:, 0].tolist() == [index / 2 for index in range(12)]


@pytest.mark.parametrize("number_type", [int, Decimal])
def test_parquet_identifiers_stay_distinct_beside_a_missing_one(tmp_path, number_type):
    units = pd.Series([number_type(LARGE_ID), number_type(LARGE_ID + 1), None], dtype=object)
    pd.DataFrame({"unit": units, "x": 0.5, "y": 1.0}).to_parquet(tmp_path / "t.parquet")
    assert gs.read_table(tmp_path / "t.parquet", "y", group="unit").groups.tolist() == [0, 1]
