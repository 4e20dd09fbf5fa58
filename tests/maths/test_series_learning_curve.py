"""The learning curve of a series at every size, against one direct solve per size."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

import gpstudy as gs
from gpstudy.core.limits import QUICK_DENSE_ROWS
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.state_space import SeriesPath


def solve_risk_terms(kernel, X, X_test, lam):
    K, cross = kernel(X), kernel(X, X_test)
    weights = np.linalg.solve(K + lam * np.eye(len(X)), cross)
    bias2 = kernel.diag(X_test) + (weights * (K @ weights - 2 * cross)).sum(axis=0)
    return bias2.mean(), np.square(weights).sum(axis=0).mean()


@pytest.mark.parametrize("has_features", [False, True])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), log_lam=st.floats(-4, 4), log_length=st.floats(-2, 1))
def test_prefix_terms_match_direct_solves(has_features, seed, log_lam, log_length):
    rng, lam, kernel = np.random.default_rng(seed), 10**log_lam, Matern(10**log_length, nu=1.5)
    kernel = kernel + ConstantKernel() if has_features else kernel
    # Rounding repeats inputs, and some test inputs lie outside their range.
    X, X_test = rng.uniform(size=(15, 1)).round(1), rng.uniform(-1, 2, size=(6, 1)).round(1)
    expected = [solve_risk_terms(kernel, X[:n], X_test, lam) for n in range(1, 16)]
    actual = SeriesPath(GramMatrix(kernel, X)).compute_prefix_terms(lam, X_test)
    # The condition number is at most 30 / 1e-4.
    assert_allclose(np.transpose(actual), expected, rtol=1e-8, atol=1e-10)


def test_learning_curve_of_long_series_forms_no_gram_matrix():
    rng, kernel = np.random.default_rng(0), Matern(0.2, nu=1.5)
    X, X_test = rng.uniform(size=(QUICK_DENSE_ROWS + 1, 1)), rng.uniform(size=(5, 1))
    problem = gs.Problem(X, kernel, rho=1.3, sigma=0.1)
    curve = gs.learning_curve(problem, X_test, lam=0.5).sel(n=200)
    bias2, variance = solve_risk_terms(kernel, X[:200], X_test, 0.5)
    assert_allclose(curve.bias2, 1.3**2 * bias2, rtol=1e-9)
    assert_allclose(curve.variance, 0.1**2 * variance, rtol=1e-9)
    assert "matrix" not in vars(problem.gram_matrix)
