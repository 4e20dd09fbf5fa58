"""Long series are exact and tuned on all rows, and other long tables stay near the exact fit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.fitting.tuning.optimizer import Optimizer
from gpstudy.maths.solvers import gram, low_rank, selection
from gpstudy.maths.solvers.state_space import StateSpaceSolver


def draw_rough_series(n, seed=0):
    """Return unsorted training and test rows, with a lengthscale of six row spacings."""
    x = np.random.default_rng(seed).uniform(0, n, n + 2000)
    problem = gs.Problem(x, Matern(6.0, nu=1.5), rho=1.0, sigma=0.2)
    draw = gs.sample_prior(problem, seed=seed).isel(draw=0)
    return x[:n, None], draw.y.values[:n], x[n:, None], draw.y.values[n:]


def compute_rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def test_a_rough_series_with_its_true_parameters_is_exact():
    X, y, X_new, _ = draw_rough_series(12_000)
    fit = gs.KernelRidge("matern32", 6.0, rho=1.0, sigma=0.2).fit(X, y)
    assert fit.approximations_ == []
    # Rows more than 20 lengths away have a correlation below 1e-13, so a dense solve on a
    # subset is a valid reference.
    near, inside = X[:, 0] < 620, X_new[X_new[:, 0] < 500]
    part = gs.Problem(X[near], Matern(6.0, nu=1.5), 1.0, 0.2, y[near], mean=y.mean())
    expected = np.array(gs.exact_posterior(part, inside))[:, near.sum() :]
    assert_allclose(fit.predict(inside, return_std=True), expected, atol=1e-9)


def test_tuning_on_all_rows_finds_short_lengthscale():
    X, y, X_new, y_new = draw_rough_series(40_000)
    fit = gs.KernelRidge("matern32", criterion="marginal").fit(X, y)
    truth = gs.Problem(X, Matern(6.0, nu=1.5), 1.0, 0.2, y, mean=y.mean())
    # Twice the gain over the truth is χ² with three degrees of freedom.
    assert 0 <= fit.log_marginal_likelihood_ - gs.log_evidence(truth) < 10
    assert compute_rmse(fit.predict(X_new), y_new) < 1.01 * compute_rmse(
        gs.krr(truth, X_test=X_new), y_new
    )
    assert fit.approximations_ == []


def test_a_plan_takes_the_shape_of_a_series_curve_from_all_its_inputs():
    X = draw_rough_series(24_000)[0]
    model = gs.KernelRidge("matern32", 6.0, rho=1.0, sigma=0.2)
    plan = gs.plan(X[:3000], at=[6000, 20_000], inputs=X[3000:], model=model)
    for n, forecast in zip([6000, 20_000], plan.forecast.rmse.values, strict=True):
        sd = gs.exact_posterior(
            gs.Problem(X[:n], Matern(6.0, nu=1.5), 1, 0.2, np.zeros(n)), X[n:]
        ).sd
        # 4,000 new inputs measure the error to about 1%, and the curve is interpolated.
        assert forecast == pytest.approx(np.sqrt(np.mean(sd[n:] ** 2) + 0.2**2), rel=0.04)


@pytest.mark.parametrize("error_bars", [False, True])
def test_series_with_trend_cycle_and_categories_matches_dense_solver(monkeypatch, error_bars):
    rng = np.random.default_rng(0)
    t, site = rng.uniform(0, 40, 240), rng.integers(3, size=240)
    bars = rng.uniform(0.05, 0.4, 240)
    y = np.sin(t / 1.5) + 0.1 * t + np.cos(2 * np.pi * t) + site + bars * rng.normal(size=240)
    frame = pd.DataFrame({"t": t, "site": np.array(["a", "b", "c"])[site]})
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
    monkeypatch.setattr(gram, "QUICK_DENSE_ROWS", 100)
    fit = gs.KernelRidge(period=1.0).fit(frame, y, noise=bars if error_bars else None)
    assert type(fit.assessment_.fit.posterior.solver) is StateSpaceSolver
    mean, sd = fit.predict(frame[:9], return_std=True)
    model, rows = fit.assessment_.fit.model, fit.assessment_.fit.rows

    monkeypatch.undo()
    sigma = np.hypot(fit.sigma_, bars) if error_bars else fit.sigma_
    problem = gs.Problem(rows.X, fit.kernel_, fit.rho_, sigma, y, fit.mean_)
    exact = gs.exact_posterior(problem)
    assert_allclose(mean, exact.mean[:9], atol=1e-8)
    assert_allclose(sd, exact.sd[:9], atol=1e-8)
    assert fit.log_marginal_likelihood_ == pytest.approx(gs.log_evidence(problem))
    assert fit.effective_dimension_ == pytest.approx(np.sum((exact.sd / sigma) ** 2))
    dense = Optimizer(model, rows)
    theta = dense.to_vector(fit.assessment_.fit.params)
    assert dense.compute_cost(theta) - dense.minimize_cost(theta)[0] < 0.1


@pytest.mark.parametrize("columns", [2, 4])
def test_neighbours_keep_accuracy_when_rank_is_too_low(monkeypatch, columns):
    X = np.random.default_rng(0).random((1200, columns)) * np.geomspace(1, 100, columns)
    lengths = np.geomspace(1, 100, columns) * (0.08 if columns == 2 else 0.5)
    draw = gs.sample_prior(gs.Problem(X, Matern(lengths, nu=1.5), 1, 0.1)).isel(draw=0)

    def evaluate_fit(rows):
        fit = gs.KernelRidge("matern32", lengths, 1.0, 0.1).fit(X[:rows], draw.y.values[:rows])
        return compute_rmse(fit.predict(X[700:]), draw.f.values[700:]), fit.approximations_

    subset_rmse = evaluate_fit(500)[0]
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 500)
    monkeypatch.setattr(low_rank, "MAX_LANDMARKS", 150)
    full_rmse, notes = evaluate_fit(700)
    assert "nearest neighbours" in notes[0]
    monkeypatch.setattr(selection, "_MAX_OMITTED_VARIANCE", np.inf)
    monkeypatch.setattr(selection, "_MAX_TRUNCATION_LOSS", -np.inf)
    assert full_rmse < 1.05 * subset_rmse
    assert evaluate_fit(700)[0] > 1.05 * subset_rmse
