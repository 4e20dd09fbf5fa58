"""Dates, durations, categories, masks and large integers, through every entry point."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs

ROW_COUNT = 20
DAYS = np.arange(ROW_COUNT)
Y = np.sin(DAYS / 3) + 10
FIRST_DAY = 19723  # 2024-01-01
DATES = pd.Series(pd.date_range("2024-01-01", periods=ROW_COUNT))
DURATIONS = DATES - DATES[0]
UNITS = ["s", "ms", "us", "ns"]
DATE_FORMS = {
    **{unit: DATES.dt.as_unit(unit) for unit in UNITS},
    "zoned": DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"),
    "date objects": DATES.dt.date,
    "datetime objects": DATES.dt.to_pydatetime(),
    "periods": DATES.dt.to_period("D"),
    "date32": DATES.dt.date.astype("date32[pyarrow]"),
    "date64": DATES.dt.date.astype("date64[pyarrow]"),
    "Arrow timestamps": DATES.dt.tz_localize("UTC").astype("timestamp[ms, tz=Asia/Tokyo][pyarrow]"),
}
DURATION_FORMS = {
    **{unit: DURATIONS.dt.as_unit(unit) for unit in UNITS},
    "objects": DURATIONS.astype(object),
    "Arrow": DURATIONS.astype("duration[ms][pyarrow]"),
}
NANOSECONDS = 1_700_000_000_000_000_000 + 100 * DAYS
MASKED = np.ma.masked_equal(np.where(DAYS == 3, -999, DAYS + 1), -999)


def make_model():
    return gs.KernelRidge(lengthscale=3, rho=1, sigma=0.1, criterion="marginal")


def make_problem(X, y=None):
    return gs.Problem(X, RBF(3), 1, 0.1, y)


def to_frame(column):
    return pd.DataFrame({"t": column})


@pytest.fixture(scope="module")
def expected():
    return make_model().fit(DAYS[:, None], Y).predict(DAYS[:, None])


@pytest.mark.parametrize("form", DATE_FORMS)
def test_dates_of_any_type_are_days_since_1970(form, expected):
    column = DATE_FORMS[form]
    for X in (column, to_frame(column), column.tolist(), column.to_numpy()):
        assert_array_equal(make_problem(X).X[:, 0], FIRST_DAY + DAYS)
    assert_allclose(make_model().fit(to_frame(DATES), Y).predict(to_frame(column)), expected)


@pytest.mark.parametrize("form", DURATION_FORMS)
def test_durations_of_any_type_are_days(form, expected):
    column = DURATION_FORMS[form]
    assert_array_equal(make_problem(column).X[:, 0], DAYS)
    assert_allclose(make_model().fit(to_frame(DURATIONS), Y).predict(to_frame(column)), expected)


@pytest.mark.parametrize("dtype", ["datetime64", "timedelta64"])
def test_array_fitted_in_days_predicts_in_nanoseconds(dtype, expected):
    X = DAYS[:, None].astype(f"{dtype}[D]")
    assert_allclose(make_model().fit(X, Y).predict(X.astype(f"{dtype}[ns]")), expected)


@given(
    seconds=st.lists(st.integers(-(2**32), 2**32), min_size=1, max_size=8),
    unit=st.sampled_from(UNITS),
    zone=st.sampled_from(["UTC", "America/New_York", "Asia/Kathmandu"]),
)
def test_days_do_not_depend_on_unit_or_time_zone(seconds, unit, zone):
    dates = pd.Series(np.array(seconds, "datetime64[s]"))
    other = dates.dt.as_unit(unit).dt.tz_localize("UTC").dt.tz_convert(zone)
    assert_array_equal(make_problem(other).X, make_problem(dates).X)
    assert_allclose(make_problem(other).X[:, 0], np.array(seconds) / 86400, 1e-15, 1e-15)


def test_model_fitted_on_table_frame_predicts_dates_and_days(tmp_path, expected):
    pd.DataFrame({"t": DATES, "y": Y}).to_csv(tmp_path / "t.csv", index=False)
    table = gs.read_table(tmp_path / "t.csv", "y")
    model = make_model().fit(table.frame, table.y)
    assert_allclose(model.predict(to_frame(DATES)), expected)
    assert_allclose(model.predict(to_frame(FIRST_DAY + DAYS)), expected)
    assert_allclose(make_model().fit(to_frame(DATES), Y).predict(table.frame), expected)
    assert_array_equal(make_problem(table.frame).validate_inputs(to_frame(DATES)), table.X)


@pytest.mark.parametrize(
    ("training", "new"), [(DAYS, DATES), (DAYS, DURATIONS), (DATES, DURATIONS), (DURATIONS, DATES)]
)
def test_new_inputs_of_another_kind_are_refused(training, new):
    training, new = to_frame(training), to_frame(new)
    with pytest.raises(gs.InputError, match=r"column 't' of X must hold"):
        make_model().fit(training, Y).predict(new)
    with pytest.raises(gs.InputError, match=r"column 't' of X_test must hold"):
        make_problem(training).validate_inputs(new)
    for y in (Y, None):
        with pytest.raises(gs.InputError, match=r"column 't' of \w+ must hold"):
            gs.plan(training, y, inputs=new, model=make_model())


def test_model_fitted_on_dates_refuses_integer_timestamps():
    with pytest.raises(gs.InputError, match="column 't' must hold dates"):
        make_model().fit(to_frame(DATES), Y).predict(to_frame(DATES.astype("int64")))


def test_plan_does_not_depend_on_date_unit():
    def forecast(X, inputs):
        return gs.plan(X, inputs=inputs, model=make_model()).forecast.rmse.values

    in_days = forecast(FIRST_DAY + DAYS, FIRST_DAY + DAYS)
    assert_array_equal(forecast(DATE_FORMS["s"], DATE_FORMS["ns"]), in_days)


@pytest.mark.parametrize(
    ("training", "new"),
    [
        ([1, 2, 3], [1.0, 2.0, 3.0]),
        ([1.0, 2.0, 3.0], [1, 2, 3]),
        ([1, 2, 3], pd.Categorical([1.0, 2.0, 3.0])),
        ([1.0, 2.0, 3.0], ["1.0", "2", "03"]),
        (["01", "02", "3.0"], [1, 2, 3]),
        (DATE_FORMS["ns"][:3].array, DATE_FORMS["zoned"][:3].array),
    ],
)
def test_equal_values_of_another_dtype_are_the_same_levels(training, new):
    levels = pd.Categorical(training)
    X = pd.DataFrame({"x": DAYS, "level": levels[DAYS % 3]})
    model = make_model().fit(X, Y + DAYS % 3)
    assert model.encode_inputs(pd.DataFrame({"x": 0, "level": new}))[:, 1].tolist() == [0, 1, 2]


def test_number_that_matches_two_levels_is_refused():
    X = pd.DataFrame({"x": DAYS, "level": pd.Categorical(["01", "001"] * 10)})
    with pytest.raises(gs.InputError, match="matches the levels"):
        make_model().fit(X, Y).predict(X.assign(level=1))


@pytest.mark.parametrize(
    "call",
    [
        lambda: make_problem(MASKED),
        lambda: make_problem(list(MASKED[:, None])),
        lambda: make_problem(DAYS, MASKED),
        lambda: make_problem(DAYS).validate_inputs(MASKED),
        lambda: make_problem(DAYS).replace(sigma=MASKED),
        lambda: make_model().fit(MASKED[:, None], Y),
        lambda: make_model().fit(DAYS[:, None], MASKED),
        lambda: make_model().fit(DAYS[:, None], Y, groups=MASKED),
        lambda: make_model().fit(DAYS[:, None], Y, noise=MASKED),
        lambda: make_model().fit(DAYS[:, None], Y, time=MASKED),
        lambda: make_model().fit(DAYS[:, None], Y).predict(MASKED[:, None]),
        lambda: gs.plan(DAYS, MASKED),
    ],
)
def test_masked_value_is_refused(call):
    with pytest.raises(gs.InputError, match=r"NaN|missing value"):
        call()


def test_masked_array_without_masked_values_is_accepted():
    assert_array_equal(make_problem(DAYS, np.ma.array(Y, mask=False)).y, Y)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (NANOSECONDS[:, None], "float64 rounds"),
        ([[value, 0.5] for value in NANOSECONDS.tolist()], "float64 rounds"),
        (pd.DataFrame({"t": NANOSECONDS, "x": Y}), "float64 rounds"),
        (to_frame(pd.array(NANOSECONDS, "UInt64")), "float64 rounds"),
        (to_frame([2**70 + day for day in range(ROW_COUNT)]), "float64 rounds"),
        (NANOSECONDS[:, None].astype("datetime64[ns]"), "1e-07 s apart"),
    ],
)
def test_values_that_float64_would_round_are_refused(X, message):
    for call in (make_problem, make_model().fit, gs.plan):
        with pytest.raises(gs.InputError, match=message):
            call(X, Y)


def test_large_integers_that_float64_holds_are_exact():
    X = 2**60 + 256 * DAYS
    assert [int(value) for value in make_problem(X).X[:, 0]] == X.tolist()


def test_nanosecond_durations_keep_their_gaps():
    elapsed = (NANOSECONDS - NANOSECONDS[0]).astype("timedelta64[ns]")
    assert_allclose(make_problem(elapsed).X[:, 0] * 86400e9, 100 * DAYS, rtol=1e-15)


@given(seed=st.integers(0, 100), form=st.sampled_from(list(DATE_FORMS)))
def test_pickle_round_trip_preserves_predictions(seed, form):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"t": DATES, "level": pd.Categorical(rng.integers(3, size=ROW_COUNT))})
    new = X.assign(t=DATE_FORMS[form], level=X.level.astype(float))
    model = make_model().fit(X, Y + rng.normal(size=ROW_COUNT))
    restored = pickle.loads(pickle.dumps(model))
    actual = restored.predict(new, return_std=True)
    assert_array_equal(actual, restored.predict(X, return_std=True))
    # The restored fit factorizes K again, so it differs by rounding times the condition number.
    tolerance = 1000 * np.finfo(float).eps * (1 + ROW_COUNT / model.lam_)
    assert_allclose(actual, model.predict(X, return_std=True), rtol=0, atol=tolerance)
    problem = make_problem(X[["t"]], Y)
    assert_array_equal(pickle.loads(pickle.dumps(problem)).validate_inputs(new), problem.X)


def test_problem_on_plain_arrays_does_not_import_pandas(spawn):
    program = """
import sys, gpstudy as gs
from sklearn.gaussian_process.kernels import RBF
gs.krr(gs.Problem([0, 1, 2], RBF(), 1, 0.3, [1.0, 2.0, 0.0]), X_test=[0.5])
print("pandas" in sys.modules)
"""
    assert spawn("-c", program).communicate()[0].strip() == "False"
