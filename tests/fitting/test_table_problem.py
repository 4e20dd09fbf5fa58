"""The parameters that `run` and `verify` fit to a table."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from gpstudy.fitting.tuning.table_problem import tune_stationary


def test_stationary_fit_matches_scikit_learn_and_ignores_duplicates():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(60, 1))
    y = 5 + 3 * X[:, 0] + np.sin(9 * X[:, 0]) + 0.1 * rng.normal(size=60)
    start = ConstantKernel() * Matern(0.3, nu=1.5) + WhiteKernel(0.1)
    variance, length, noise = np.exp(
        GaussianProcessRegressor(start).fit(X, y - y.mean()).kernel_.theta
    )
    fit = tune_stationary(X, y, "matern32")
    assert fit.lengthscale.item() == pytest.approx(length, rel=0.01)
    assert fit.rho == pytest.approx(variance**0.5, rel=0.01)
    assert fit.sigma == pytest.approx(noise**0.5, rel=0.01)
    assert fit.mean == pytest.approx(y.mean())
    copied = tune_stationary(X[np.r_[:60, :9]], y[np.r_[:60, :9]], "matern32")
    assert copied.sigma == pytest.approx(fit.sigma, rel=1e-3)
