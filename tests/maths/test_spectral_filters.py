"""The risk of each spectral filter, against implementations that use no eigendecomposition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg
from sklearn.decomposition import TruncatedSVD
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs
from gpstudy.maths.filters import FILTERS
from gpstudy.maths.learning_curve import compute_risk_at_sizes

X = np.random.default_rng(0).random((12, 1))
X_TEST = np.array([[0.1], [0.55], [1.2]])
PROBLEM = gs.Problem(X, Matern(0.3, nu=1.5), rho=1.5, sigma=0.4)
TRUTH = PROBLEM.replace(kernel=Matern(0.2, nu=0.5), rho=1.2, sigma=0.7)
RIDGES = [0.02, 0.3, 40.0]
SOURCES = {"prior": {}, "fixed": {"f": lambda X: np.sin(9 * X[:, 0])}, "truth": {"truth": TRUTH}}


def solve_ridge(K, lam):
    return np.linalg.inv(K + lam * np.eye(len(K)))


def solve_ridge_twice(K, lam):
    """Add a ridge fit of the first fit's residuals."""
    first = solve_ridge(K, lam)
    return first + first @ (np.eye(len(K)) - K @ first)


def integrate_gradient_flow(K, lam):
    """Solve A′ = I − KA from A = 0 up to t = 1/λ, by a block matrix exponential."""
    n = len(K)
    generator = np.block([[-K, np.eye(n)], [np.zeros((n, 2 * n))]])
    return linalg.expm(generator / lam)[:n, n:]


def invert_truncated_svd(K, lam):
    count = int((linalg.svdvals(K) >= lam).sum())
    if count == 0:
        return np.zeros_like(K)
    svd = TruncatedSVD(count, algorithm="arpack", random_state=0).fit(K)
    return svd.components_.T / svd.singular_values_ @ svd.components_


# Each returns the matrix A of the prediction kₓᵀAy.
REFERENCES = {
    "ridge": solve_ridge,
    "iterated-ridge": solve_ridge_twice,
    "gradient-flow": integrate_gradient_flow,
    "principal-components": invert_truncated_svd,
}


def compute_reference_risk(problem, name, lam, X_test, f=None, truth=None):
    truth, targets = truth or problem, problem.X if X_test is None else X_test
    weights = problem.kernel(targets, problem.X) @ REFERENCES[name](problem.K, lam)
    error_map, inputs = np.hstack([weights, -np.eye(len(targets))]), np.vstack([problem.X, targets])
    moment = np.outer(f(inputs), f(inputs)) if f else truth.rho**2 * truth.kernel(inputs)
    bias2 = np.trace(error_map @ moment @ error_map.T)
    return np.array([bias2, truth.sigma**2 * np.square(weights).sum()]) / len(targets)


@pytest.mark.parametrize("X_test", [None, X_TEST], ids=["training", "test"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", FILTERS)
def test_expected_risk_matches_independent_implementation(name, source, X_test):
    risk = gs.expected_risk(PROBLEM, RIDGES, X_test, estimator=name, **SOURCES[source])
    expected = [compute_reference_risk(PROBLEM, name, x, X_test, **SOURCES[source]) for x in RIDGES]
    np.testing.assert_allclose(np.transpose([risk.bias2, risk.variance]), expected, rtol=1e-8)


@pytest.mark.parametrize("kernel", [DotProduct(), RBF(2.0)], ids=["rank 2", "nearly singular"])
@pytest.mark.parametrize("name", FILTERS)
def test_risk_on_singular_gram_matches_independent_implementation(name, kernel):
    problem = PROBLEM.replace(kernel=kernel)
    risk = gs.expected_risk(problem, 0.3, X_TEST, estimator=name, **SOURCES["fixed"])
    expected = compute_reference_risk(problem, name, 0.3, X_TEST, **SOURCES["fixed"])
    assert risk.risk.item() == pytest.approx(expected.sum(), rel=1e-6)


@pytest.mark.parametrize("X_test", [None, X_TEST], ids=["training", "test"])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", ["gradient-flow", "principal-components"])
def test_simulated_risk_matches_independent_implementation(name, source, X_test):
    risk = gs.simulate_risk(PROBLEM, 0.3, X_test, estimator=name, **SOURCES[source])
    expected = compute_reference_risk(PROBLEM, name, 0.3, X_test, **SOURCES[source]).sum()
    assert risk.exact.item() == pytest.approx(expected)
    assert risk.estimate.item() == pytest.approx(expected, abs=4.5 * risk.mcse.item())


@pytest.mark.parametrize("X_test", [None, X_TEST], ids=["training", "test"])
def test_function_gives_the_losses_of_the_named_estimator(X_test):
    def compute_losses(estimator):
        return gs.simulate_risk(PROBLEM, RIDGES, X_test, replicates=5, estimator=estimator).loss

    actual = compute_losses(lambda mu, lam: 1 - np.exp(-mu / lam))
    np.testing.assert_allclose(actual, compute_losses("gradient-flow"), rtol=1e-9)


@pytest.mark.parametrize("name", FILTERS)
def test_zero_ridge_is_the_least_norm_fit(name):
    actual = gs.expected_risk(PROBLEM, 0, X_TEST, estimator=name).risk
    np.testing.assert_allclose(actual, gs.expected_risk(PROBLEM, 0, X_TEST).risk)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 10])
def test_principal_components_keeps_an_eigenvalue_equal_to_the_ridge(count):
    problem = gs.Problem((np.arange(20) + 0.5) / 20, gs.PowerLawKernel(2, 20), rho=1, sigma=1)
    risk = gs.expected_risk(problem, 20 / count**2, estimator="principal-components")
    assert risk.variance.item() == pytest.approx(count / 20)


def test_risk_at_sizes_uses_the_first_rows():
    actual = compute_risk_at_sizes(
        PROBLEM, X_TEST, [5, 12], 0.3, truth=TRUTH, estimator=FILTERS["gradient-flow"]
    )
    expected = [
        compute_reference_risk(PROBLEM.replace(X=X[:n]), "gradient-flow", 0.3, X_TEST, truth=TRUTH)
        for n in (5, 12)
    ]
    np.testing.assert_allclose(actual, np.sum(expected, axis=1))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(-4, 3), st.floats(0, 3), st.lists(st.floats(-5, 5), min_size=12, max_size=12))
def test_gradient_flow_is_within_169_percent_of_ridge(log_lam, sigma, f):
    problem = PROBLEM.replace(sigma=round(sigma, 3))
    flow, ridge = (
        gs.expected_risk(problem, 10**log_lam, f=np.round(f, 3), estimator=name).risk.item()
        for name in ("gradient-flow", "ridge")
    )
    assert flow <= 1.69 * ridge


@pytest.mark.parametrize(
    ("name", "s"), [("ridge", 4), ("iterated-ridge", 8), ("gradient-flow", 11)]
)
def test_rate_saturates_at_the_qualification(name, s):
    assert gs.theory.source_capacity_rates(2, 12, name).best == -s / (s + 1)


@pytest.mark.parametrize("function", [gs.expected_risk, gs.simulate_risk])
@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        ("gradient_flow", "nearest valid one is 'gradient-flow'"),
        (None, "estimator: expected one of ridge, .* got a NoneType"),
        (lambda mu: mu, r"estimator\(mu, lam=0.0711\) fails .* TypeError"),
        (lambda mu, lam: mu[:2], r"one value per eigenvalue, shape \(12,\), got \(2,\)"),
        (lambda mu, lam: mu / 0, "must be finite"),
    ],
)
def test_invalid_estimator_is_refused(function, estimator, message):
    with pytest.raises(gs.InputError, match=message):
        function(PROBLEM, estimator=estimator)


def test_rtol_is_refused_for_another_estimator():
    with pytest.raises(gs.InputError, match="ridge only, got estimator = gradient-flow"):
        gs.expected_risk(PROBLEM, rtol=0.01, estimator="gradient-flow")


@pytest.mark.parametrize("function", [gs.expected_risk, gs.simulate_risk])
def test_series_past_the_dense_limit_is_refused_for_another_estimator(function):
    with pytest.raises(gs.InputError, match=r"gradient-flow needs .* 12,000 rows, got 12,001"):
        function(PROBLEM.replace(X=np.arange(12_001.0)), estimator="gradient-flow")
