"""Errors and intervals for replicates, later rows and uneven noise, and the response panels."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy.fitting.noise_profile import estimate_effective_count
from gpstudy.fitting.report.fit_page import build_fit_report
from gpstudy.fitting.report.fit_summary import FitSummary
from gpstudy.fitting.report.response_panels import build_response_chart


def find_covered(fit, X, y):
    lower, upper = fit.predict_interval(X)
    return (lower <= y) & (y <= upper)


def test_replicates_give_errors_at_measured_and_new_settings():
    rng = np.random.default_rng(0)
    X = np.repeat(rng.uniform(size=(14, 3)), 3, axis=0)
    y = np.sin(9 * X).sum(axis=1) + 0.05 * rng.normal(size=42)
    errors = gs.KernelRidge("matern52", 0.3).fit(X, y).cv_rmse_by_scope_
    # The mean of two replicates predicts the third. With 28 degrees of freedom, the SE is 13%.
    assert errors["measured settings"] == pytest.approx(0.05 * np.sqrt(1.5), rel=0.4)
    assert errors["new settings"] > 10 * errors["measured settings"]


def test_coarse_series_states_the_error_between_its_settings():
    rng = np.random.default_rng(0)
    x = np.append(np.repeat(np.linspace(0, 1, 7), 8), rng.uniform(size=1000))
    y = np.sin(5 * x) + 0.05 * rng.normal(size=len(x))
    fit = gs.KernelRidge("rbf").fit(x[:56, None], y[:56])
    test_rmse = np.sqrt(np.mean((fit.predict(x[56:, None]) - y[56:]) ** 2))
    # With 49 degrees of freedom, the SE of the noise is 10%, and that of the coverage is 4%.
    assert fit.cv_rmse_by_scope_["new settings"] == pytest.approx(test_rmse, rel=0.3)
    assert find_covered(fit, x[56:, None], y[56:]).mean() > 0.78


@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_effective_count_matches_the_design_effect(correlation):
    rng, units = np.random.default_rng(0), np.repeat(np.arange(2000), 5)
    values = np.sqrt(correlation) * rng.normal(size=2000)[units]
    values += np.sqrt(1 - correlation) * rng.normal(size=10_000)
    expected = 10_000 / (1 + 4 * correlation)
    assert estimate_effective_count(values, units) == pytest.approx(expected, rel=0.1)  # 3 SEs.


def test_caption_gives_the_standard_error_of_the_rmse():
    rng = np.random.default_rng(0)
    fit = gs.KernelRidge("rbf", 1, 1, 1).fit(rng.uniform(size=(200, 1)), rng.normal(size=200))
    caption = FitSummary(fit).build_errors_table().caption
    samples = rng.choice(fit.assessment_.errors, (1000, 200))
    bootstrap = np.sqrt(np.mean(samples**2, axis=1)).std() / fit.cv_rmse_
    percent = int(re.search(r"standard error is about (\d+)%", caption)[1])
    assert percent == pytest.approx(100 * bootstrap, abs=0.9)  # Rounding, and 3 Monte Carlo SEs.


def test_replicate_residuals_match_refitting_without_the_row():
    rng = np.random.default_rng(0)
    units = np.repeat(np.arange(20), 2)
    X = rng.uniform(size=(20, 1))[units]
    y = np.sin(4 * X[:, 0]) + 0.3 * rng.normal(size=20)[units] + 0.1 * rng.normal(size=40)
    fit = gs.KernelRidge().fit(X, y).assessment_.fit
    assert fit.params.shared_noise > 0
    refitted = type(fit.posterior)(fit.model, fit.rows.take(np.arange(1, 40)), fit.params)
    residual = fit.posterior.remove_unit_effects(fit.loo.residual)[0]
    assert residual == pytest.approx(y[0] - refitted.predict_mean(X[:1])[0])


def test_drift_in_row_order_gives_an_error_for_later_rows():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(88, 1))
    y = np.sin(4 * X[:, 0]) + np.arange(88) / 60 + 0.05 * rng.normal(size=88)
    model = gs.KernelRidge("matern52", lengthscale=0.5)
    fit = model.fit(X[:80], y[:80])
    later_rmse = np.sqrt(np.mean((fit.predict(X[80:]) - y[80:]) ** 2))
    # The drift keeps growing, so the folds see on average three quarters of the final error.
    assert fit.cv_rmse_by_scope_["later rows"] == pytest.approx(0.75 * later_rmse, rel=0.2)
    assert find_covered(fit, X[80:], y[80:]).mean() >= 0.75
    for order in (rng.permutation(80), np.argsort(y[:80])):
        assert model.fit(X[order], y[order]).cv_rmse_by_scope_ == {}


def test_intervals_hold_in_both_halves_when_noise_grows():
    coverages = []
    for rng in map(np.random.default_rng, range(4)):
        X = rng.uniform(size=(2300, 1))
        y = (1 + 5 * X[:, 0]) * (1 + 0.1 * rng.normal(size=2300))
        fit = gs.KernelRidge("matern52", lengthscale=1).fit(X[:300], y[:300])
        is_covered, is_high = find_covered(fit, X[300:], y[300:]), X[300:, 0] > 0.5
        coverages.append([is_covered[~is_high].mean(), is_covered[is_high].mean()])
    assert_allclose(np.mean(coverages, axis=0), 0.905, atol=0.055)


@pytest.mark.usefixtures("stub_svg_rendering")
def test_page_opens_with_the_response_to_each_important_input():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.uniform(size=30), "unused": rng.uniform(size=30)})
    X["site"] = rng.choice(["north", "south"], 30)
    y = 6 * X.a + 2 * (X.site == "south") + 0.05 * rng.normal(size=30)
    summary = FitSummary(gs.KernelRidge("matern52", 3).fit(X, y))
    numeric, category = build_response_chart(summary).panels
    points, _, curve = numeric.series
    assert np.polyfit(curve.x, curve.y, 1)[0] == pytest.approx(6, abs=0.15)
    assert_allclose(points.y, np.interp(points.x, curve.x, curve.y), atol=0.2)
    assert category.x_names == ["north", "south"]
    assert np.diff(category.series[1].y) == pytest.approx(2, abs=0.1)
    assert build_fit_report(summary).sections[0].title == "The response"
