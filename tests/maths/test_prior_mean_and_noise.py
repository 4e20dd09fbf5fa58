"""A prior mean and a σ per row, against a direct solve."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs

CLOSE = {"rtol": 1e-9, "atol": 1e-9}


def evaluate_trend(X):
    return 3 - 2 * X[:, 0]


@given(
    st.integers(0, 10**6),
    st.sampled_from([0.0, 7.5, evaluate_trend]),
    st.sampled_from([0.0, 2.0]),
    st.floats(0.1, 10),
)
def test_posterior_and_evidence_match_direct_solve(seed, mean, log_sigma_sd, rho):
    rng, kernel = np.random.default_rng(seed), Matern([0.5, 2], nu=1.5)
    X, y, sigma = rng.random((12, 2)), rng.normal(size=9), np.exp(log_sigma_sd * rng.normal(size=9))
    sigma = sigma.clip(0.05)
    problem = gs.Problem(X[:9], kernel, rho, sigma, y, mean)
    m = mean(X) if callable(mean) else np.full(12, mean)
    prior = rho**2 * kernel(X)
    y_covariance = prior[:9, :9] + np.diag(sigma**2)
    gain = np.linalg.solve(y_covariance, prior[:9]).T
    expected = m + gain @ (y - m[:9]), np.sqrt(np.diag(prior - gain @ prior[:9]))
    assert_allclose(gs.exact_posterior(problem, X[9:]), expected, **CLOSE)
    assert_allclose([*gs.krr(problem), *gs.krr(problem, X_test=X[9:])], expected[0], **CLOSE)
    evidence = stats.multivariate_normal(m[:9], y_covariance).logpdf(y)
    assert_allclose(gs.log_evidence(problem), evidence, **CLOSE)
    risk = gs.learning_curve(problem, X[9:]).risk[-1]
    assert_allclose(risk, np.mean(expected[1][9:] ** 2), **CLOSE)
    ridge_fit = m + kernel(X, X[:9]) @ np.linalg.solve(kernel(X[:9]) + 0.2 * np.eye(9), y - m[:9])
    assert_allclose(gs.krr(problem, 0.2, X), ridge_fit, **CLOSE)
    assert_allclose(gs.krr_path(problem, [0.2], X)[0], ridge_fit, **CLOSE)
    assert_allclose(gs.krr_path(problem, [0.2])[0], ridge_fit[:9], **CLOSE)


def test_risks_and_norms_are_taken_around_the_mean(problem):
    shifted = problem.replace(mean=evaluate_trend)
    for call in (gs.expected_risk, gs.simulate_risk):
        centred_risk = call(problem, X_test=[0.3], f=np.cos)
        shifted_risk = call(shifted, X_test=[0.3], f=lambda X: np.cos(X[:, 0]) + evaluate_trend(X))
        assert_allclose(shifted_risk.to_dataarray(), centred_risk.to_dataarray(), 1e-9)
    f = problem.K @ problem.y
    assert_allclose(
        gs.theory.squared_norm(shifted, f + evaluate_trend(problem.X)), f @ problem.y, 1e-7
    )
    assert_allclose(gs.theory.interpolant(shifted, evaluate_trend(problem.X))([5.0]), -7)


@pytest.mark.parametrize("sigma", [None, np.linspace(0.1, 1, 40)])
def test_risk_requires_one_sigma(problem, sigma):
    for call in (gs.expected_risk, gs.simulate_risk):
        with pytest.raises(gs.InputError, match=f"sigma must be one number for {call.__name__}"):
            call(problem.replace(sigma=sigma))


@pytest.mark.parametrize("call", [gs.krr, gs.exact_posterior, gs.log_evidence, gs.sample_posterior])
def test_posterior_requires_problem_with_sigma(problem, call):
    with pytest.raises(gs.InputError, match="prior alone"):
        call(problem.replace(sigma=None))
    with pytest.raises(gs.InputError, match=r"must be a gs\.Problem"):
        call("problem")


@pytest.mark.parametrize("mean", ["a", [1, 2], np.nan, lambda X: X[:2, 0], lambda X: X[:, 5]])
def test_error_for_invalid_mean_names_the_argument(problem, mean):
    with pytest.raises(gs.InputError, match=r"^mean "):
        problem.replace(mean=mean)
