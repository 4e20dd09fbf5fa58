"""Layouts and codes of instrument exports: units, split timestamps, sentinels and exclusions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy.tables import cells

X = np.random.default_rng(0).uniform(size=(2, 64))
EVERY_EIGHTH = np.arange(64) % 8 == 0
DOSES = np.repeat(10.0 ** np.arange(8), 8)


def format_csv(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


@pytest.mark.parametrize(("code", "spread"), [(-200, 10), (-200, 600), (777, 10), (-1, 0.1)])
def test_repeated_isolated_value_is_rejected_unless_declared(read_text, code, spread):
    a, y = np.where(EVERY_EIGHTH, code, 20 + spread * X)
    text = format_csv(a=a, b=X[0], y=y)
    with pytest.raises(gs.InputError, match=f"row 2: .* 8 rows.*--missing {code} "):
        read_text(text)
    assert read_text(text, missing=code).left_out == 8
    assert read_text(text, missing="none").left_out == 0


@pytest.mark.parametrize(
    "y",
    [
        DOSES,
        np.where(X[0] > 0.8, 4095, 20 + X[1]),
        np.where(X.sum(axis=0) > 1.3, 4095, 20 + X[1]),
        np.where(EVERY_EIGHTH, 0, 20 + X[1]),
    ],
    ids=["top dose", "saturated by one input", "saturated by a sum", "zero"],
)
def test_explained_isolated_value_is_data(read_text, y):
    assert_allclose(read_text(format_csv(a=X[0], b=X[1], y=y)).y, y)


@pytest.mark.parametrize("options", [{}, {"time": "Time"}, {"x": ["Date Time"]}])
@pytest.mark.parametrize("times", [("18:00:00", "06:00:00"), ("18.00.00", "06.00.00")])
def test_date_and_time_columns_are_one_timestamp(read_text, times, options):
    text = f"Date;Time;y\n13/01/1970;{times[0]};1,5\n14/01/1970;{times[1]};2,5\n14/01/1970;;3\n"
    table = read_text(text, **options)
    assert table.dated == ["Date Time"]
    assert table.X.tolist() == [[12.75], [13.25]]


def test_date_stays_separate_if_the_time_is_excluded(read_text):
    table = read_text("Date,Time,y\n1970-01-02,18:00,1\n1970-01-03,19:00,2\n", exclude=["time"])
    assert table.X.tolist() == [[1], [2]]


@pytest.mark.parametrize("head_bytes", [10**6, 200])
def test_units_row_is_skipped_with_a_note(read_text, monkeypatch, head_bytes):
    monkeypatch.setattr(cells, "HEAD_BYTES", head_bytes)
    table = read_text(format_csv(a=["°C", *X[0]], y=["mg/L", *X[1]]))
    assert_allclose(table.y, X[1])
    assert table.notes == ["Row 2 was skipped as units: °C, mg/L."]


def test_first_row_with_a_label_and_a_word_is_not_units(read_text):
    with pytest.raises(gs.InputError, match="row 2"):
        read_text("site,y\nnorth,lost\nsouth,1\nsouth,2\n", categories=True)


def test_row_number_with_a_comment_prefix_is_no_input(read_text):
    assert read_text("%No,a,y\n1,0.5,2\n2,0.1,3\n3,0.7,1\n").inputs == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["c"]}, "no column 'c'"),
        ({"exclude": ["y"]}, "--exclude and --y"),
        ({"exclude": ["a", "b"]}, "no input column"),
        ({"exclude": ["a"], "x": ["b"]}, "no effect"),
    ],
)
def test_invalid_exclusion_is_rejected(read_text, options, message):
    with pytest.raises(gs.InputError, match=message):
        read_text("a,b,y\n1,2,3\n4,5,7\n", **options)
