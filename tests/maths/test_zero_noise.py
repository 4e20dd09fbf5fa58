"""σ = 0 works where the result is defined, and is refused elsewhere."""

import inspect

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs

X = np.linspace(0, 1, 8)[:, None]
X_TEST = np.array([[0.2], [0.65], [1.3]])
KERNEL = Matern(0.3, nu=1.5)
PROBLEM = gs.Problem(X, KERNEL, rho=1.5, sigma=0, y=np.sin(5 * X[:, 0]))
LINEAR_PROBLEM = PROBLEM.replace(kernel=DotProduct(), y=1 + 2 * X[:, 0])
THEORY_ARGUMENTS = {
    **{"mu": [3, 1], "mu_star": [3, 1, 0.5], "S": [1, 2], "S_star": [2, 1], "n": 2, "p": 9},
    **{"lam": 0.5, "rho": 1.5, "norm2": 2, "kernel_max": 5},
    **{"alpha": 2, "beta": 4, "nu": 1.5, "lengthscale": 0.3},
}


def predict_with_sklearn(n=8):
    regressor = GaussianProcessRegressor(1.5**2 * KERNEL, alpha=0, optimizer=None)
    return regressor.fit(X[:n], PROBLEM.y[:n]).predict(X_TEST, return_std=True)


def test_posterior_matches_sklearn():
    posterior = np.array(gs.exact_posterior(PROBLEM, X_TEST))
    np.testing.assert_allclose(posterior[:, 8:], predict_with_sklearn())
    np.testing.assert_allclose(posterior[:, :8], [PROBLEM.y, np.zeros(8)])


def test_krr_matches_sklearn():
    np.testing.assert_allclose(gs.krr(PROBLEM, X_test=X_TEST), predict_with_sklearn()[0])


def test_log_evidence_matches_scipy():
    expected = stats.multivariate_normal(cov=1.5**2 * KERNEL(X)).logpdf(PROBLEM.y)
    assert gs.log_evidence(PROBLEM) == pytest.approx(expected)


def test_learning_curve_is_the_posterior_variance():
    expected = [np.square(predict_with_sklearn(n)[1]).mean() for n in range(1, 9)]
    np.testing.assert_allclose(gs.learning_curve(PROBLEM, X_TEST).risk, expected)


def test_learning_curve_of_rank_two_kernel_is_zero_from_two_rows():
    np.testing.assert_allclose(gs.learning_curve(LINEAR_PROBLEM, X_TEST).risk[1:], 0, atol=1e-9)


def test_learning_curve_at_a_positive_ridge_is_the_bias_with_noise():
    expected = gs.learning_curve(PROBLEM.replace(sigma=1), X_TEST, 0.1).bias2
    np.testing.assert_allclose(gs.learning_curve(PROBLEM, X_TEST, 0.1).risk, expected)


@pytest.mark.parametrize("truth", [None, PROBLEM], ids=["own", "given"])
def test_simulated_risk_is_the_posterior_variance(truth):
    risk = gs.simulate_risk(PROBLEM, X_test=X_TEST, truth=truth)
    expected = np.square(predict_with_sklearn()[1]).mean()
    assert risk.exact.item() == pytest.approx(expected)
    assert risk.estimate.item() == pytest.approx(expected, abs=4.5 * risk.mcse.item())


def test_bracket_contains_the_risk():
    problem = gs.Problem(np.linspace(0, 1, 400), Matern(0.3, nu=2.5), rho=1.5, sigma=0)
    bracket = gs.expected_risk(problem, 0.1, rtol=0.01)
    assert bracket.lower <= gs.expected_risk(problem, 0.1).risk <= bracket.upper


def test_prior_draw_of_y_equals_f():
    draws = gs.sample_prior(PROBLEM, draws=3)
    np.testing.assert_allclose(draws.y, draws.f, atol=1e-14)


def test_posterior_on_singular_gram_extends_a_line():
    mean = gs.exact_posterior(LINEAR_PROBLEM, X_TEST).mean
    np.testing.assert_allclose(mean[8:], 1 + 2 * X_TEST[:, 0])


@pytest.mark.parametrize(
    "name",
    [
        x
        for x in gs.theory.__all__
        if "sigma" in inspect.signature(getattr(gs.theory, x)).parameters
    ],
)
def test_formula_equals_its_limit_of_small_noise(name):
    function = getattr(gs.theory, name)
    arguments = {
        key: THEORY_ARGUMENTS[key]
        for key, parameter in inspect.signature(function).parameters.items()
        if key != "sigma" and parameter.default is parameter.empty
    }
    expected = function(sigma=1e-12, **arguments)
    np.testing.assert_allclose(function(sigma=0, **arguments), expected, atol=1e-9)


def test_eigenlearning_is_exact_for_isotropic_features():
    actual = gs.theory.eigenlearning([1 / 49] * 49, [7, 49, 60], 0, rho=2, sigma=0)
    np.testing.assert_allclose(actual, [4 * (1 - 7 / 49), 0, 0])


@pytest.mark.parametrize("problem", [PROBLEM, lambda: PROBLEM], ids=["problem", "function"])
def test_verify_refuses_zero_noise(problem):
    with pm.Model() as model:
        pm.Normal("y", pm.MvNormal("f", np.zeros(8), PROBLEM.K), 0.1, observed=PROBLEM.y)
    with pytest.raises(gs.InputError, match="sigma must be positive to sample or verify"):
        gs.verify(model, problem)


def test_double_descent_has_no_peak():
    assert gs.theory.double_descent_risk(10, 10, rho=1, sigma=0) == (0, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.sample_posterior(PROBLEM), "sigma must be positive to sample"),
        (lambda: gs.hsgp_study(PROBLEM), "sigma must be positive to sample"),
        (lambda: gs.log_evidence(LINEAR_PROBLEM), "nonsingular K, got rank 2 for 8 rows"),
        (lambda: gs.exact_posterior(LINEAR_PROBLEM.replace(y=PROBLEM.y)), "in the range of K"),
        (lambda: gs.expected_risk(PROBLEM.replace(kernel=RBF(9))), "sigma²/rho² = 0 is beyond"),
        (lambda: gs.expected_risk(PROBLEM, rtol=0.1), "rtol needs a positive lam"),
        (lambda: PROBLEM.replace(sigma=np.arange(8)), "or 0 in all, got 0 at index 0"),
    ],
)
def test_undefined_result_is_refused(call, message):
    with pytest.raises(gs.InputError, match=message):
        call()
