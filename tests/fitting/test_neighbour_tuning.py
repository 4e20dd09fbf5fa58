"""The likelihood of rows given their neighbours, and the tuning of large tables with it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs
from gpstudy.fitting.data.design import Cycle
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model.specification import FixedParameters, Model
from gpstudy.fitting.tuning import tuner
from gpstudy.fitting.tuning.fit import _build_ridge_grid
from gpstudy.fitting.tuning.neighbours import NeighbourOptimizer
from gpstudy.fitting.tuning.optimizer import Optimizer
from gpstudy.maths.kernels.registry import RADIAL_KERNELS
from gpstudy.maths.solvers import selection

FIXED_SCALES = [{}, {"rho": 2.0}, {"sigma": 0.2}, {"rho": 2.0, "sigma": 0.2}]


def build_mixed_problem(row_count, fixed, has_error_bars, level_count=3):
    """Return a model and rows with a trend, a cycle, a category, units and one replicate."""
    rng = np.random.default_rng(0)
    X = np.column_stack(
        [rng.uniform(0, 9, (row_count, 2)), rng.integers(level_count, size=row_count)]
    )
    X[1] = X[0]
    y = np.sin(X[:, 0]) + X[:, 2] % 2 + 0.3 * rng.normal(size=row_count)
    noise = rng.uniform(0.05, 0.3, row_count) if has_error_bars else None
    model = Model.from_table(X, fixed, level_counts={2: level_count}, cycle=Cycle(0, 2.0))
    return model, Rows(X, y, np.arange(row_count) // 3, noise)


def draw_theta(optimizer):
    return np.random.default_rng(1).normal(-0.5, 0.5, len(optimizer.lower_bounds))


@pytest.mark.parametrize("kernel", [*RADIAL_KERNELS, "linear"])
@pytest.mark.parametrize("fixed", FIXED_SCALES)
@pytest.mark.parametrize("has_error_bars", [False, True])
def test_cost_and_gradient_with_all_neighbours_are_exact(kernel, fixed, has_error_bars):
    problem = build_mixed_problem(18, FixedParameters(kernel, **fixed), has_error_bars)
    optimizer = NeighbourOptimizer(*problem)
    theta = draw_theta(optimizer)
    cost, gradient = optimizer.compute_cost_and_gradient(theta)
    expected_cost, expected_gradient = Optimizer(*problem).compute_cost_and_gradient(theta)
    assert cost == pytest.approx(expected_cost, rel=1e-9)
    assert_allclose(gradient, expected_gradient, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(("level_count", "has_error_bars"), [(3, True), (600, False)])
def test_gradient_with_few_neighbours_matches_finite_differences(level_count, has_error_bars):
    problem = build_mixed_problem(150, FixedParameters("matern32"), has_error_bars, level_count)
    optimizer = NeighbourOptimizer(*problem)
    theta = draw_theta(optimizer)
    optimizer.select_rows(theta, 40)
    numeric = optimize.approx_fprime(theta, optimizer.compute_cost, 1e-6)
    assert_allclose(optimizer.compute_cost_and_gradient(theta)[1], numeric, rtol=1e-3, atol=1e-4)


def test_information_with_all_neighbours_is_the_fisher_information():
    X = np.random.default_rng(0).random((20, 2))
    model = Model.from_table(X, FixedParameters("matern52", rho=1.0), "marginal")
    likelihood = NeighbourOptimizer(model, Rows(X, X[:, 0], np.arange(20))).likelihood

    def compute_covariance(theta):
        params = likelihood.to_hyperparameters(likelihood.split(theta), 1.0)
        return model.build_kernel(params)(X) + params.row_noise * np.eye(20)

    theta = np.array([0.3, -0.2, -2.0])
    differences = [
        compute_covariance(theta + h) - compute_covariance(theta - h) for h in 1e-5 * np.eye(3)
    ]
    solved = np.linalg.solve(compute_covariance(theta), np.array(differences) / 2e-5)
    expected = np.einsum("aij,bji->ab", solved, solved) / 2
    assert_allclose(likelihood(likelihood.split(theta)).curvature, expected, 1e-6)


@pytest.fixture
def _small_limits(monkeypatch):
    """Treat a table of a few hundred rows as large."""
    monkeypatch.setattr(tuner, "MAX_TUNING_ROWS", 100)
    monkeypatch.setattr(tuner, "_SAMPLE_ROWS", 60)


def tune_table(X, y, units=None, kernel=None):
    model = Model.from_table(X, FixedParameters(kernel or "matern52"))
    rows = Rows(X, y, np.arange(len(y)) if units is None else units)
    return *tuner.tune_model(replace(model, selects_kernel=kernel is None), rows), rows


def draw_field(rng, X, kernel):
    return np.linalg.cholesky(kernel(X) + 1e-8 * np.eye(len(X))) @ rng.normal(size=len(X))


@pytest.mark.usefixtures("_small_limits")
def test_tuning_with_shared_noise_predicts_as_well_as_exact_tuning():
    rng = np.random.default_rng(0)
    X, units = rng.random((400, 3)), np.arange(400) // 4
    y = draw_field(rng, X, Matern([0.15, 0.5, 50], nu=1.5))
    y += 0.3 * rng.normal(size=100)[units] + 0.1 * rng.normal(size=400)
    model, params, rows = tune_table(X, y, units, "matern32")
    dense = Optimizer(model, rows)
    exact = dense.to_hyperparameters(dense.minimize_cost(dense.to_vector(params), 0.03)[1])
    mse, exact_mse = (tuner.compute_loo_mse(model, rows, values) for values in (params, exact))
    assert np.sqrt(mse / exact_mse) < 1.02
    # The sd of 100 unit effects has a standard error of 7%.
    assert params.rho * np.sqrt(params.shared_noise) == pytest.approx(0.3, rel=0.25)


@pytest.mark.usefixtures("_small_limits")
@pytest.mark.parametrize(
    ("kernel", "expected"), [(Matern(0.3, nu=0.5), "matern12"), (RBF(0.15), "rbf")]
)
def test_tuning_selects_the_smoothness(kernel, expected):
    rng = np.random.default_rng(0)
    X = rng.random((600, 2))
    y = draw_field(rng, X, kernel) + 0.01 * rng.normal(size=600)
    assert tune_table(X, y)[0].fixed.kernel == expected


@pytest.mark.usefixtures("_small_limits")
@pytest.mark.parametrize("amplitude", [0, 0.5])
def test_tuning_prefers_a_line_only_without_a_curve(monkeypatch, amplitude):
    monkeypatch.setattr(tuner, "MAX_TUNING_ROWS", 400)
    rng = np.random.default_rng(0)
    X = rng.random((500, 2))
    y = X[:, 0] + amplitude * np.sin(9 * X[:, 1]) + rng.normal(size=500)
    model, params, _ = tune_table(X, y, kernel="matern52")
    assert tuner.is_linear(model, params) == (amplitude == 0)


@pytest.mark.usefixtures("_small_limits")
def test_series_with_many_levels_is_as_accurate_as_the_true_model(monkeypatch):
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
    rng, kernel = np.random.default_rng(0), Matern(0.01, nu=1.5)
    x, levels = rng.random((1400, 1)), rng.integers(40, size=1400)
    y = draw_field(rng, x, kernel) + rng.normal(size=40)[levels] + 0.15 * rng.normal(size=1400)
    frame = pd.DataFrame({"x": x[:, 0], "level": pd.Categorical(levels)})
    fit = gs.KernelRidge("matern32").fit(frame[:1000], y[:1000])
    assert "nearest neighbours" in fit.approximations_[-1]
    K = kernel(x, x[:1000]) + (levels[:, None] == levels[:1000])
    best = K[1000:] @ np.linalg.solve(K[:1000] + 0.15**2 * np.eye(1000), y[:1000])
    errors = np.array([fit.predict(frame[1000:]), best]) - y[1000:]
    rmse, best_rmse = np.sqrt(np.mean(errors**2, axis=1))
    assert rmse < 1.02 * best_rmse


def test_single_default_ridge_is_the_tuned_one():
    assert _build_ridge_grid(0.3, norm=100.0, count=1).tolist() == [0.3]


def test_medium_table_is_solved_exactly_without_its_eigenvectors(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.random((300, 2)), rng.normal(size=300)
    expected = gs.KernelRidge("matern32", 0.1, 1.0, 0.3).fit(X, y)
    monkeypatch.setattr(selection, "QUICK_DENSE_ROWS", 100)
    fit = gs.KernelRidge("matern32", 0.1, 1.0, 0.3).fit(X, y)
    assert_allclose(fit.loo_residuals_, expected.loo_residuals_, atol=1e-9)
    assert fit.effective_dimension_ == pytest.approx(expected.effective_dimension_)
    assert_allclose(fit.eigenvalues_[:20], expected.eigenvalues_[:20])
    assert fit.loo_path_[len(fit.ridges_) // 2] == pytest.approx(fit.loo_rmse_, rel=0.01)
    assert "spectrum" not in vars(fit.assessment_.fit.posterior.gram)
