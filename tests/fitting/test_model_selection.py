"""The default fit's choice of log scales, a period and the kernel's smoothness."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy.fitting import validation
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model.specification import FixedParameters, Model
from gpstudy.fitting.report.fit_summary import FitSummary
from gpstudy.fitting.tuning import model_selection
from gpstudy.fitting.tuning.periodogram import find_cycles


def make_dose_response(n):
    """Return doses over six decades, and a response with noise of sd 2."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": 10 ** rng.uniform(-3, 3, n), "heat": rng.uniform(20, 40, n)})
    return X, (100 / (1 + 0.1 / X.dose) + X.heat / 2 + 2 * rng.normal(size=n)).to_numpy(copy=True)


def compute_rmse(fit, X, y):
    return np.sqrt(np.mean((fit.predict(X) - y) ** 2))


@pytest.mark.parametrize("max_search_rows", [500, 30])
def test_dose_over_decades_is_fitted_as_its_logarithm(monkeypatch, max_search_rows):
    monkeypatch.setattr(model_selection, "MAX_COMPARED_ROWS", max_search_rows)
    n = 40
    X, y = make_dose_response(n + 200)
    fit = gs.KernelRidge().fit(X[:n], y[:n])
    logged = X.assign(dose=np.log(X.dose))
    reference = gs.KernelRidge().fit(logged[:n], y[:n])
    assert fit.input_transforms_ == {"dose": "log"}
    assert_allclose(fit.predict(X[n:]), reference.predict(logged[n:]), atol=1)  # Half the noise.


def test_zero_dose_is_below_the_smallest_dose_on_a_log_scale():
    X, y = make_dose_response(40)
    X.loc[:3, "dose"], y[:4] = 0, X.heat[:4] / 2
    fit = gs.KernelRidge("matern52").fit(X, y)
    assert "a log scale for 'dose'" in " ".join(FitSummary(fit).collect_notes())
    assert compute_rmse(fit, X[:4], y[:4]) < 2


@pytest.mark.parametrize(("dose_count", "replicate_count"), [(6, 3), (12, 3), (8, 1)])
@pytest.mark.parametrize("half_dose", [10, 100, 1000])
def test_dilution_series_interpolates_between_doses(dose_count, replicate_count, half_dose):
    dose = np.repeat(np.geomspace(1, 1e4, dose_count), replicate_count)[:, None]
    noise = 2 * np.random.default_rng(0).normal(size=len(dose))
    fit = gs.KernelRidge().fit(dose, 100 / (1 + half_dose / dose[:, 0]) + noise)
    between = np.geomspace(1, 1e4, 50)[:, None]
    # This is twice the noise. On the linear scale, the RMSE is 8 to 18.
    assert compute_rmse(fit, between, 100 / (1 + half_dose / between[:, 0])) < 4


def test_clustered_input_does_not_collapse_to_a_line():
    X, y = make_dose_response(280)
    X["dose"] *= -1  # A negative input has no log scale.
    assert compute_rmse(gs.KernelRidge().fit(X[:80], y[:80]), X[80:], y[80:]) < y.std() / 4


def test_linear_effect_of_a_skewed_input_keeps_its_scale():
    X, _ = make_dose_response(40)
    y = X.dose + np.random.default_rng(1).normal(size=40)
    assert gs.KernelRidge().fit(X, y).input_transforms_ == {}


@pytest.mark.parametrize("options", [{"criterion": "marginal"}, {"lengthscale": [1, 10]}])
def test_given_criterion_or_lengthscale_disables_selection(options):
    assert gs.KernelRidge(**options).fit(*make_dose_response(30)).input_transforms_ == {}


def test_period_is_found_unless_it_is_given():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 100, (260, 2))
    y = 5 * np.sin(2 * np.pi * X[:, 1] / 2.3) + X[:, 0] / 20 + 0.25 * rng.normal(size=260)
    fit = gs.KernelRidge().fit(X[:60], y[:60])
    assert fit.period_input_ == 1
    assert fit.period_ == pytest.approx(2.3, rel=1e-3)
    assert compute_rmse(fit, X[60:], y[60:]) < 0.5
    assert gs.KernelRidge(period={1: 7}).fit(X[:60], y[:60]).period_ == 7


def test_periodogram_rarely_proposes_a_cycle_in_noise():
    proposal_count = 0
    for rng in map(np.random.default_rng, range(100)):
        X = rng.uniform(size=(50, 2))
        design = Model.from_table(X, FixedParameters()).design
        proposal_count += bool(find_cycles(design, Rows(X, rng.normal(size=50), np.arange(50))))
    assert proposal_count <= 8  # The 99.9% binomial quantile at a rate of 2%.


def test_single_peak_is_no_cycle():
    x = np.linspace(0, 1, 200)
    y = np.exp(-(((x - 0.5) / 0.04) ** 2)) + 0.01 * np.random.default_rng(0).normal(size=200)
    design = Model.from_table(x[:, None], FixedParameters()).design
    assert find_cycles(design, Rows(x[:, None], y, np.arange(200))) == []


def test_folds_of_a_large_table_find_the_period_without_later_rows(monkeypatch):
    monkeypatch.setattr(validation, "MAX_COMPARED_ROWS", 30)
    x = np.arange(60.0)
    y = np.sin(2 * np.pi * x / 4.3) + 0.2 * np.random.default_rng(0).normal(size=60)
    model = gs.KernelRidge("matern52")
    first_fold = model.fit(x[:, None], y, time=x).assessment_.held_out.tunings[0]
    expected = model.fit(x[:30, None], y[:30]).period_
    assert first_fold.model.design.cycle.period == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("max_compared_rows", [500, 100])
def test_rough_function_selects_a_rough_kernel_unless_one_is_given(monkeypatch, max_compared_rows):
    monkeypatch.setattr(model_selection, "MAX_COMPARED_ROWS", max_compared_rows)
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(size=150))
    X, y = x[:, None], np.cumsum(np.sqrt(np.diff(x, prepend=0)) * rng.normal(size=150))
    selected, given = (gs.KernelRidge(kernel).fit(X, y) for kernel in (None, "matern52"))
    assert selected.kernel_.base.nu < 2.5
    assert given.kernel_.base.nu == 2.5
