"""Draws at many test inputs either work or are refused before any large allocation."""

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs

X_TEST = np.linspace(0, 1, 12_000)
DENSE_MODELS = ["spectral", "latent", "marginal", "hierarchical", "weights"]


def create_problem(kernel=None, row_count=100):
    X = np.linspace(0, 1, row_count)
    return gs.Problem(X, kernel or RBF(0.2), 1, 0.3, np.sin(X))


@pytest.mark.parametrize("sample", [gs.sample_prior, gs.sample_posterior])
@pytest.mark.parametrize("model", DENSE_MODELS)
def test_dense_model_refuses_too_many_test_inputs(sample, model):
    with pytest.raises(gs.InputError, match=r"12,100 rows.*12,000"):
        sample(create_problem(), model, X_TEST, draws=2)


@pytest.mark.parametrize("truth", [None, create_problem(RBF(0.1))])
def test_simulate_risk_refuses_too_many_joint_test_inputs(truth):
    with pytest.raises(gs.InputError, match="X with X_test has 12,100 rows"):
        gs.simulate_risk(create_problem(), X_test=X_TEST, truth=truth)


@pytest.mark.parametrize("truth", [None, create_problem(row_count=1000)])
def test_simulate_risk_refuses_too_large_cross_covariance(truth):
    problem, X_test = create_problem(row_count=1000), np.zeros(600_000)
    with pytest.raises(gs.InputError, match="X_test would need 5 GB"):
        gs.simulate_risk(problem, None, X_test, lambda X: X[:, 0], replicates=2, truth=truth)


def test_simulate_risk_with_fixed_f_accepts_many_test_inputs():
    risk = gs.simulate_risk(create_problem(), None, X_TEST, lambda X: X[:, 0], replicates=200)
    assert abs(risk.estimate - risk.exact) < 5 * risk.mcse


def test_covariance_refuses_too_large_cross_covariance():
    with pytest.raises(gs.InputError, match="cross-covariance would need 8 GB"):
        gs.Covariance(create_problem())(np.zeros((1000, 1)), np.zeros((10**6, 1)))


@pytest.mark.parametrize(
    ("model", "kernel"),
    [(None, Matern(0.2)), ("statespace", Matern(0.2)), ("weights", DotProduct())],
)
def test_linear_time_model_accepts_many_test_inputs(model, kernel):
    assert gs.sample_prior(create_problem(kernel), model, X_TEST)["f_test"].shape == (1, 12_000)
