"""Properties of draws and exact posteriors that their means and marginal sds do not show."""

import numpy as np
import pymc as pm
import pytest
from gaussian_posterior import compute_gaussian_posterior
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.core import limits
from gpstudy.inference import quadratic as pinning
from gpstudy.simulation.graph.batches import Batch
from gpstudy.simulation.loading import ModelFile

X, X_TEST = np.array([0.1, 0.3, 0.8]), np.array([0.2, 0.5, 0.55, 1.2])
PROBLEM = gs.Problem(X, Matern(0.3, nu=1.5), 1.3, 0.4)
DRAWS = 20_000


def assert_covariance(draws, exact):
    """Assert that each second moment of `draws` is within five standard errors of `exact`."""
    error = np.sqrt((np.outer(exact.diagonal(), exact.diagonal()) + exact**2) / len(draws))
    assert np.abs((draws.T @ draws / len(draws) - exact) / error).max() < 5


def test_monte_carlo_error_is_the_standard_error_of_the_mean():
    result = gs.simulate_risk(PROBLEM, [0.1, 1.0], replicates=3)
    assert_allclose(result.mcse, stats.sem(result.loss, axis=0))


def test_no_replicate_is_repeated_across_blocks():
    loss = gs.simulate_risk(PROBLEM, replicates=10_000).loss.values
    assert len(np.unique(loss)) == 10_000


def test_stacked_multivariate_normal_has_its_covariance():
    covariance = np.array([[1.0, 1.8], [1.8, 4.0]])
    batch = Batch([pm.MvNormal.dist(np.zeros(2), covariance)])
    assert batch.is_stacked
    assert_covariance(batch(DRAWS, rng=np.random.default_rng(0))[0], covariance)


@pytest.mark.parametrize("name", ["spectral", "hierarchical"])
def test_f_and_f_test_have_the_kernels_joint_covariance(name):
    model = ModelFile.find(name).build(PROBLEM, X_TEST)
    outputs = [model["f"], model["f_test"]] + ([model["rho"]] if name == "hierarchical" else [])
    f, f_test, *drawn_rho = Batch(outputs)(DRAWS, rng=np.random.default_rng(0))
    rho = drawn_rho[0][:, None] if drawn_rho else PROBLEM.rho
    assert_covariance(np.hstack([f, f_test]) / rho, PROBLEM.gram(np.append(X, X_TEST)))


def test_hierarchical_priors_are_standard_log_normal():
    model = ModelFile.find("hierarchical").build(PROBLEM)
    draws = Batch([model["rho"], model["sigma"]])(DRAWS, rng=np.random.default_rng(0))
    assert_covariance(np.log(np.column_stack(draws) / [1.3, 0.4]), np.eye(2))


def test_exact_posterior_is_correct_with_blockwise_hessian(monkeypatch):
    monkeypatch.setattr(
        pinning, "split_into_blocks", lambda rows, *_: limits.split_into_blocks(rows, 1, 2)
    )
    problem = PROBLEM.replace(y=[0.3, -0.5, 1.0])
    posterior = compute_gaussian_posterior(ModelFile.find("spectral").build(problem), ["f"])
    assert_allclose(posterior, gs.exact_posterior(problem), rtol=1e-9)
