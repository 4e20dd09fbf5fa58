"""Fits and public results survive a pickle round trip, and their pickles hold no n × n array."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs
from gpstudy.maths.solvers import gram, low_rank, selection

# A pickle may hold this many float64 values per row. An n × n array needs at least 300.
MAX_VALUES_PER_ROW = 50
ROW_COUNT = 300


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def count_values_per_row(value, row_count):
    return len(pickle.dumps(value)) / 8 / row_count


def draw_table(row_count, column_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.random((row_count, column_count))
    return X, np.sin(6 * X).sum(axis=1) + 0.2 * rng.normal(size=row_count)


def assert_same_predictions(fit, X):
    """The restored fit may use a Cholesky factor where the original used eigenvectors."""
    expected = fit.predict(X, return_std=True)
    condition_number = 1 + len(fit.y_fit_) * fit.kernel_.diag(fit.X_fit_).max() / fit.lam_
    tolerance = 1000 * np.finfo(float).eps * condition_number
    assert_allclose(round_trip(fit).predict(X, return_std=True), expected, 0, tolerance)


def test_fit_on_a_long_series_pickles_in_linear_space():
    row_count = selection.EXACT_PATH_ROWS + 1
    X, y = draw_table(row_count, 1)
    fit = gs.KernelRidge("matern32", 0.3, rho=1.0, sigma=0.2).fit(X, y)
    assert_same_predictions(fit, X[:5] + 0.01)
    assert count_values_per_row(fit, row_count) < MAX_VALUES_PER_ROW


@pytest.mark.parametrize("noise_kind", ["even", "error_bars", "groups"])
@pytest.mark.parametrize("solver_name", ["dense", "series", "low_rank", "vecchia"])
def test_fit_predicts_the_same_after_pickling(monkeypatch, solver_name, noise_kind):
    if solver_name != "dense":
        monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
        monkeypatch.setattr(gram, "QUICK_DENSE_ROWS", 100)
        monkeypatch.setattr(low_rank, "MAX_LANDMARKS", 60)
        monkeypatch.setattr(selection, "_MAX_TRUNCATION_LOSS", -np.inf)
        monkeypatch.setattr(
            selection, "_MAX_OMITTED_VARIANCE", 0 if solver_name == "vecchia" else np.inf
        )
    X, y = draw_table(ROW_COUNT, 1 if solver_name == "series" else 2)
    arguments = {
        "even": {},
        "error_bars": {"noise": 0.05 + 0.2 * X[:, 0]},
        "groups": {"groups": np.arange(ROW_COUNT) // 2},
    }
    fit = gs.KernelRidge("matern32", 0.3).fit(X, y, **arguments[noise_kind])
    assert_same_predictions(fit, X[:5] + 0.01)
    assert count_values_per_row(fit, ROW_COUNT) < MAX_VALUES_PER_ROW


def test_low_rank_fit_keeps_its_landmarks_when_loo_changes_the_ridge(monkeypatch):
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
    X, y = draw_table(ROW_COUNT, 2)
    fit = gs.KernelRidge("rbf", 0.3, criterion="loo", ridges=[30.0]).fit(X, y)
    assert_same_predictions(fit, X[:5] + 0.01)


def test_tuned_fit_with_a_category_keeps_its_validation_error():
    X, y = draw_table(30, 1)
    frame = pd.DataFrame({"x": X[:, 0], "site": ["a", "b"] * 15})
    fit = gs.KernelRidge().fit(frame, y)
    assert_same_predictions(fit, frame[:5])
    assert round_trip(fit).cv_rmse_ == pytest.approx(fit.cv_rmse_)


@pytest.mark.parametrize("sigma", [0.2, np.linspace(0.1, 0.3, ROW_COUNT)], ids=["one", "per_row"])
def test_problem_pickles_without_its_gram_matrix_or_eigenvectors(sigma):
    X, y = draw_table(ROW_COUNT, 2)
    problem = gs.Problem(X, Matern(0.3), 1.0, sigma, y)
    eigenvalues = problem.eigenbasis.values
    assert count_values_per_row(problem, ROW_COUNT) < MAX_VALUES_PER_ROW
    assert_allclose(round_trip(problem).eigenbasis.values, eigenvalues, 0, 1e-10)
    assert_allclose(gs.krr(round_trip(problem)), gs.krr(problem))


@pytest.fixture(scope="module")
def small_problem():
    return gs.Problem([0, 0.3, 0.6, 1], RBF(0.3), rho=1, sigma=0.5, y=[1, 2, 0, 1])


@pytest.fixture(scope="module")
def small_model(small_problem):
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 0.3))
        gp.marginal_likelihood("y", small_problem.X, small_problem.y, sigma=0.5)
    return model


def test_plan_keeps_its_forecast_after_pickling():
    plan = gs.plan(*draw_table(40, 1), at=[200])
    xr.testing.assert_identical(round_trip(plan).forecast, plan.forecast)


def test_verification_keeps_its_text_after_pickling(small_model, small_problem):
    result = gs.verify(small_model, small_problem)
    assert str(round_trip(result)) == str(result)


def test_description_keeps_its_text_after_pickling(small_model, small_problem):
    description = gs.describe(small_model, small_problem.X)
    assert str(round_trip(description)) == str(description)


def test_interpolant_evaluates_the_same_after_pickling(small_problem):
    function = gs.theory.interpolant(small_problem, small_problem.y)
    assert_array_equal(round_trip(function)([0.5]), function([0.5]))


@pytest.mark.parametrize(
    "create_population",
    [
        lambda problem: gs.theory.cosine_population(alpha=2, p=4),
        lambda problem: gs.theory.gaussian_rbf_population(lengthscale=1),
        lambda problem: gs.theory.pool_population(problem),
    ],
    ids=["cosine", "gaussian_rbf", "pool"],
)
def test_population_keeps_its_features_after_pickling(small_problem, create_population):
    population, X = create_population(small_problem), small_problem.X
    assert_array_equal(round_trip(population).features(X), population.features(X))
