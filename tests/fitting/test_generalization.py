"""Fits to difficult tables, evaluated on new rows from the same distribution."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

import gpstudy as gs
from gpstudy.fitting.report.fit_summary import FitSummary


def compute_rmse(fit, X, y):
    return np.sqrt(np.mean((fit.predict(X) - y) ** 2))


def find_covered(fit, X, y, **options):
    lower, upper = fit.predict_interval(X, **options)
    return (lower <= y) & (y <= upper)


def assert_calibrated(trials):
    """Check the RMSE and coverage pooled over (fit, X_new, y_new), and return the test RMSE."""
    reported_mse = np.mean([fit.cv_rmse_**2 for fit, _, _ in trials])
    test_mse = np.mean([compute_rmse(*trial) ** 2 for trial in trials])
    assert 0.85 <= np.sqrt(reported_mse / test_mse) <= 1.3
    assert 0.85 <= np.mean([find_covered(*trial).mean() for trial in trials]) <= 0.97
    return np.sqrt(test_mse)


def make_seasonal_series(n):
    """Return a monthly series with a quadratic trend and a yearly cycle."""
    years = np.arange(n) / 12
    y = 300 + years + 0.01 * years**2 + 3 * np.sin(2 * np.pi * years) + np.cos(4 * np.pi * years)
    return 1990 + years[:, None], y + 0.2 * np.random.default_rng(0).normal(size=n)


def test_fit_finds_three_relevant_inputs_among_fifty():
    trials = []
    for rng in map(np.random.default_rng, range(2)):
        X = rng.uniform(size=(500, 50))
        y = np.sin(3 * X[:, 0]) + X[:, 1] ** 2 + X[:, 2] / 2 + 0.1 * rng.normal(size=500)
        trials.append((gs.KernelRidge().fit(X[:100], y[:100]), X[100:], y[100:]))
        assert set(np.argsort(trials[-1][0].importances_)[-3:]) == {0, 1, 2}
    assert assert_calibrated(trials) < 0.15  # The noise is 0.1, and a straight line gives 0.4.


def test_pure_noise_is_no_better_than_the_mean():
    trials = []
    for rng in map(np.random.default_rng, range(3)):
        X, y = rng.normal(size=(500, 30)), rng.normal(size=500)
        trials.append((gs.KernelRidge().fit(X[:60], y[:60]), X[60:], y[60:]))
        assert trials[-1][0].sigma_ > 0.5
    assert assert_calibrated(trials) < 1.1
    # The inputs of 60 rows explain a tenth of the sd only with low probability.
    assert np.mean([fit.cv_rmse_ / fit.y_fit_.std() for fit, _, _ in trials]) > 0.9


@pytest.mark.parametrize("repeated", [3, 150])
def test_duplicate_rows_do_not_change_the_fit(repeated):
    X, y = load_diabetes(return_X_y=True)
    rows = np.r_[:150, :repeated]
    plain, copied = gs.KernelRidge().fit(X[:150], y[:150]), gs.KernelRidge().fit(X[rows], y[rows])
    assert copied.sigma_ == pytest.approx(plain.sigma_, rel=0.01)
    assert_allclose(copied.predict(X[150:]), plain.predict(X[150:]), atol=0.02 * plain.sigma_)
    assert len(copied.loo_residuals_) == len(rows)
    assert "copies" in copied.notes_[0]


def test_nearly_copied_rows_do_not_drive_the_noise_to_zero():
    X, y = load_diabetes(return_X_y=True)
    fit = gs.KernelRidge().fit(X[np.r_[:100, :3]], np.append(y[:100], y[:3] + 0.01))
    assert fit.sigma_ == pytest.approx(gs.KernelRidge().fit(X[:100], y[:100]).sigma_, rel=0.1)


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_repeated_measurements_give_calibrated_error_for_new_units(jitter):
    """Equal inputs share a fold automatically. With `jitter`, `groups` must name the units."""
    trials, units = [], np.repeat(np.arange(40), 2)
    for rng in map(np.random.default_rng, range(3)):
        X = rng.uniform(size=(440, 4))
        y = np.sin(3 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=440)
        fit = gs.KernelRidge("matern52").fit(
            X[units] + jitter * rng.normal(size=(80, 4)),
            y[units] + 0.03 * rng.normal(size=80),
            groups=units if jitter else None,
        )
        assert fit.cv_scope_ == "new units"
        trials.append((fit, X[40:], y[40:]))
    assert_calibrated(trials)


def test_replicated_doses_give_calibrated_error_for_new_rows():
    trials, level = [], np.arange(600) % 5
    for rng in map(np.random.default_rng, range(3)):
        dose = np.array([0.0, 1, 2, 4, 8])[level, None]
        y = (np.array([0, 3, 1, 6, 2])[level] + 0.3 * rng.normal(size=600)).round(1)
        trials.append((gs.KernelRidge("matern52", 1).fit(dose[:100], y[:100]), dose[100:], y[100:]))
        assert trials[-1][0].cv_scope_ == "more rows like these"
    assert_calibrated(trials)


def test_tuning_finds_global_mode_of_sparse_seasonal_series():
    X, y = make_seasonal_series(360)
    rows = np.random.default_rng(0).choice(360, 170, replace=False)
    X, y = X[rows], y[rows]
    short, long = (
        GaussianProcessRegressor(ConstantKernel(50) * Matern(length, nu=2.5) + WhiteKernel(noise))
        .fit(X, y - y.mean())
        .log_marginal_likelihood_value_
        for length, noise in [(0.5, 0.05), (30, 5)]
    )
    assert short > long + 2
    assert gs.KernelRidge(criterion="marginal").fit(X, y).log_marginal_likelihood_ > short - 1e-3
    assert gs.KernelRidge().fit(X, y).period_ == pytest.approx(1, rel=1e-3)


def test_series_extrapolation_is_calibrated_and_validated_on_later_rows():
    X, y = make_seasonal_series(104)
    past, future = slice(-24), slice(-24, None)
    line = np.polyval(np.polyfit(X[past, 0], y[past], 1), X[future, 0])
    line_rmse = np.sqrt(np.mean((line - y[future]) ** 2))
    plain = gs.KernelRidge("matern52").fit(X[past], y[past])
    assert compute_rmse(plain, X[future], y[future]) < line_rmse / 3
    assert find_covered(plain, X[future], y[future]).mean() >= 0.85
    assert plain.outside_range(X).tolist() == [row >= 80 for row in range(104)]

    model = gs.KernelRidge("matern52", period=1)
    timed = clone(model).fit(X[past], y[past], time=X[past, 0])
    assert timed.cv_scope_ == "later rows"
    edges, errors = [40, 48, 56, 64, 72, 80], []
    for start, end in pairwise(edges):
        earlier = model.fit(X[:start], y[:start])
        errors += list(earlier.predict(X[start:end]) - y[start:end])
    # A fold scales its inputs as the whole table does, which shifts its priors slightly.
    assert timed.cv_rmse_ == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=0.05)
    assert timed.cv_rmse_ > plain.cv_rmse_


@pytest.mark.parametrize("kernel", ["linear", "quadratic"])
@pytest.mark.parametrize("criterion", ["auto", "loo"])
def test_a_polynomial_kernel_ignores_origin_and_units(kernel, criterion):
    years = np.arange(1985.0, 2025)[:, None]
    y = 0.1 * (years[:, 0] - 1985) + 0.2 * np.random.default_rng(0).normal(size=40)
    fits = [
        gs.KernelRidge(kernel, criterion=criterion).fit(X, y) for X in (years, 12 * (years - 1985))
    ]
    assert fits[0].cv_rmse_ == pytest.approx(fits[1].cv_rmse_, rel=1e-3)
    assert fits[0].cv_rmse_ < 0.25


def test_error_bars_give_precise_and_noisy_rows_their_own_intervals():
    coverages_by_noise = {0.03: [], 0.3: []}
    for rng in map(np.random.default_rng, range(3)):
        time, bar = rng.uniform(0, 10, (900, 1)), rng.choice(list(coverages_by_noise), 900)
        flux = np.sin(time[:, 0]) + bar * rng.normal(size=900)
        fit = gs.KernelRidge("matern52", 3).fit(time[:120], flux[:120], noise=bar[:120])
        covered = find_covered(fit, time[120:], flux[120:], noise=bar[120:])
        for size, coverages in coverages_by_noise.items():
            coverages.append(covered[bar[120:] == size].mean())
    for coverages in coverages_by_noise.values():
        assert 0.85 <= np.mean(coverages) <= 0.97


@pytest.mark.parametrize("resolution", [1e-9, 0.2])
def test_log_y_gives_nonnegative_calibrated_intervals(resolution):
    """The coarser resolution rounds some targets to zero."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1200, 2))
    y = np.exp(4 * X[:, 0] - 2 + 0.5 * rng.normal(size=1200))
    y = np.round(y / resolution) * resolution
    logged = gs.KernelRidge("matern52", 2, log_y=True).fit(X[:200], y[:200])
    assert logged.predict_interval(X)[0].min() >= 0
    # A coverage calibrated on 200 rows has a standard error of 0.02, and this RMSE one of 15%.
    assert find_covered(logged, X[200:], y[200:]).mean() == pytest.approx(0.9, abs=0.06)
    assert logged.cv_rmse_ == pytest.approx(compute_rmse(logged, X[200:], y[200:]), rel=0.45)


def test_negative_lower_limits_of_a_nonnegative_target_suggest_log_y():
    rng = np.random.default_rng(0)
    fit = gs.KernelRidge("matern52", 2).fit(rng.uniform(size=(40, 1)), rng.exponential(size=40))
    assert (fit.predict_interval(fit.X_fit_)[0] < 0).mean() > 0.2  # The threshold of the note.
    assert "--log-y" in " ".join(FitSummary(fit).collect_notes())


def test_fit_uses_categories_and_drops_identifiers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "name": [f"plot {row}" for row in range(400)],
            "soil": rng.choice(["clay", "sand", "loam"], 400),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.uniform(0, 90, 400), "D"),
        }
    )
    slope = frame.soil.map({"clay": -1, "sand": 0, "loam": 1})
    y = (
        2 * slope + slope * np.sin(frame.day.dt.day_of_year / 15) + rng.normal(0, 0.1, 400)
    ).to_numpy()
    fit = gs.KernelRidge("matern52").fit(frame[:90], y[:90])
    assert "'name' was left out" in fit.notes_[0]
    assert fit.importances_[0] == 0
    assert compute_rmse(fit, frame[90:], y[90:]) < 0.15  # Offsets alone would leave 0.6.
    known, unknown = frame[:5], frame[:5].assign(soil="peat")
    widths = [np.diff(fit.predict_interval(rows), axis=0) for rows in (known, unknown)]
    assert (widths[1] > 3 * widths[0]).all()
    assert not fit.outside_range(known).any()
    assert fit.outside_range(unknown).all()
    with pytest.raises(gs.InputError, match="2o"):
        gs.KernelRidge().fit(frame[:4].assign(soil=["1.5", "1.2o", "3", "4"]), y[:4])


@pytest.mark.usefixtures("stub_svg_rendering")
def test_cv_metrics_are_nan_for_four_rows():
    fit = gs.KernelRidge().fit([[0], [1], [2], [4]], [0, 1.2, 1.9, 4.1])
    assert np.isnan(fit.cv_rmse_)
    assert np.isnan(fit.cv_coverage_)
    assert "too few" in gs.report(fit).headline
