"""The default model's likelihood, posterior and folds, against direct computation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.fitting.data.design import Cycle
from gpstudy.fitting.data.rows import Rows, find_repeats
from gpstudy.fitting.model.specification import FixedParameters, Model
from gpstudy.fitting.tuning import tuner
from gpstudy.fitting.tuning.optimizer import Optimizer
from gpstudy.fitting.validation import make_folds
from gpstudy.maths.kernels.registry import RADIAL_KERNELS
from gpstudy.maths.solvers import selection


def make_mixed_table(n=36):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": rng.uniform(0, 9, n), "kind": rng.choice(list("abc"), n)})
    groups, noise = np.arange(n) // 3, rng.uniform(0.05, 0.3, n)
    y = np.sin(frame.t) + (frame.kind == "b") + rng.normal(0, 0.3, n)[groups]
    return frame, y.to_numpy() + noise * rng.normal(size=n), groups, noise


def compute_covariance(fit, X, groups, noise):
    """Return the covariance of the targets, computed directly from the fitted hyperparameters."""
    params, design = fit.assessment_.fit.params, fit.assessment_.fit.model.design
    t, same_kind = (X[:, 0] - design.column_means[0]) / design.column_sds[0], X[:, [1]] == X[:, 1]
    distance = np.hypot((X[:, [0]] - X[:, 0]) / params.lengths[0], ~same_kind / params.lengths[1])
    K = Matern(nu=2.5)(distance.reshape(-1, 1), [[0]]).reshape(distance.shape)
    K += params.weights[0] * (1 + np.outer(t, t)) / 2 + params.weights[1] * same_kind
    K += params.shared_noise * (groups[:, None] == groups) + params.row_noise * np.eye(len(X))
    return params.rho**2 * K + np.diag(noise**2)


@pytest.mark.parametrize("kernel", [*RADIAL_KERNELS, "linear"])
@pytest.mark.parametrize("fixed", [{}, {"rho": 2.0}, {"sigma": 0.2}, {"rho": 2.0, "sigma": 0.2}])
@pytest.mark.parametrize("error_bars", [False, True])
def test_gradient_matches_finite_differences(kernel, fixed, error_bars):
    frame, y, groups, noise = make_mixed_table(18)
    X = np.column_stack([frame.t, pd.factorize(frame.kind)[0]])
    X[1] = X[0]
    fixed_parameters = FixedParameters(kernel, **fixed)
    model = Model.from_table(X, fixed_parameters, level_counts={1: 3}, cycle=Cycle(0, 2.0))
    optimizer = Optimizer(model, Rows(X, y, groups, noise if error_bars else None))
    theta = np.random.default_rng(1).normal(-0.5, 0.5, len(optimizer.lower_bounds))
    numeric = optimize.approx_fprime(theta, optimizer.compute_cost, 1e-6)
    assert_allclose(optimizer.compute_cost_and_gradient(theta)[1], numeric, rtol=1e-3, atol=1e-4)


def test_posterior_with_categories_units_and_error_bars_matches_direct_solve():
    frame, y, groups, noise = make_mixed_table()
    fit = gs.KernelRidge().fit(frame[:30], y[:30], groups=groups[:30], noise=noise[:30])
    C = compute_covariance(fit, fit.encode_inputs(frame), groups, noise)
    C_train, cross = C[:30, :30], C[30:, :30]
    mean, sd = fit.predict(frame[30:], return_std=True)
    assert_allclose(mean, fit.mean_ + cross @ np.linalg.solve(C_train, y[:30] - fit.mean_), 1e-8)
    variance = np.diag(C[30:, 30:] - cross @ np.linalg.solve(C_train, cross.T))
    assert_allclose(sd**2 + fit.sigma_**2 + noise[30:] ** 2, variance, 1e-8)
    density = stats.multivariate_normal(np.full(30, fit.mean_), C_train).logpdf(y[:30])
    assert fit.log_marginal_likelihood_ == pytest.approx(density)

    loo = fit.assessment_.fit.posterior.cross_validate_units(np.arange(3, 9))
    others = np.r_[:3, 6:30]
    weights = np.linalg.solve(C_train[np.ix_(others, others)], C_train[others, 3:6])
    centred = y[:30] - fit.mean_
    assert_allclose(loo.residual[:3], centred[3:6] - centred[others] @ weights, 1e-7)
    variance = np.diag(C_train[3:6, 3:6] - C_train[3:6, others] @ weights)
    assert_allclose(fit.rho_**2 * loo.variance[:3], variance, 1e-7)


@pytest.mark.parametrize("criterion", ["auto", "loo"])
def test_held_out_prediction_does_not_depend_on_its_target(criterion):
    frame, y, groups, _ = make_mixed_table(24)

    def predict_held_out(y):
        held_out = (
            gs.KernelRidge(criterion=criterion).fit(frame, y, groups=groups).assessment_.held_out
        )
        return pd.Series(y[held_out.indices] - held_out.residual, held_out.indices).sort_index()

    original, perturbed = predict_held_out(y), predict_held_out(y + 5 * (groups == 0))
    assert_allclose(perturbed[:3], original[:3], atol=1e-6)
    assert not np.allclose(perturbed[3:], original[3:], atol=0.01)


def test_folds_are_tuned_lazily_and_only_for_small_tables(monkeypatch):
    calls, tune = [], tuner.prefer_linear_model
    monkeypatch.setattr(
        tuner, "prefer_linear_model", lambda *arguments: calls.append(1) or tune(*arguments)
    )
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(320, 1))
    y = np.sin(5 * X[:, 0]) + 0.1 * rng.normal(size=320)
    short = gs.KernelRidge().fit(X[:30], y[:30])
    short.predict(X, return_std=True)
    assert len(calls) == 1
    assert short.cv_rmse_ != short.loo_rmse_
    short.predict_interval(X)
    assert len(calls) == 11
    long = gs.KernelRidge().fit(X, y)
    assert long.cv_rmse_ == pytest.approx(long.loo_rmse_)
    assert len(calls) == 12


def test_large_fit_supports_groups_and_error_bars(monkeypatch):
    frame, y, groups, noise = make_mixed_table(150)
    exact = gs.KernelRidge("matern52", 2.0).fit(frame, y, groups=groups, noise=noise)
    assert exact.cv_rmse_ > 0  # This is computed on first use, so before the limit changes.
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
    large = gs.KernelRidge("matern52", 2.0).fit(frame, y, groups=groups, noise=noise)
    assert "use all rows" in large.approximations_[0]
    mean, sd = exact.predict(frame, return_std=True)
    assert np.sqrt(np.mean(((large.predict(frame) - mean) / sd) ** 2)) < 1
    # The RMSE over 50 units has a standard error of 10%.
    assert large.cv_rmse_ == pytest.approx(exact.cv_rmse_, rel=0.1)


@given(st.integers(0, 999), st.integers(2, 40), st.booleans())
def test_folds_never_split_a_unit_or_train_on_the_future(seed, unit_count, timed):
    rng = np.random.default_rng(seed)
    units, time = rng.integers(unit_count, size=50), rng.integers(20, size=50).astype(float)
    rows = Rows(np.zeros((50, 1)), np.zeros(50), units, time=time if timed else None)
    folds = make_folds(rows, 10)
    tested = np.concatenate([fold.test for fold in folds])
    assert len(set(tested)) == len(tested)
    if not timed:
        assert len(tested) == 50
    for train, test in folds:
        assert not set(units[train]) & set(units[test])
        if timed:
            assert time[train].max() < time[test].min()


def test_replicates_equal_by_chance_are_not_merged():
    rng = np.random.default_rng(0)
    X = np.repeat(rng.uniform(size=(200, 2)), 3, axis=0)
    for y in (rng.poisson(2, 600), rng.uniform(size=600) < 0.02):
        assert (find_repeats(X, y.astype(float)).originals == np.arange(600)).all()


def test_factorial_design_is_distinguished_from_units_with_binary_inputs():
    rng = np.random.default_rng(0)
    grid = np.indices((3, 3, 3)).reshape(3, -1).T
    for inputs, is_designed in [(grid, True), (rng.integers(2, size=(27, 10)), False)]:
        X = np.repeat(inputs, 3, axis=0).astype(float)
        assert find_repeats(X, rng.normal(size=81)).is_designed == is_designed
