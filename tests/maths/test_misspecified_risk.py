"""The risk under another truth, at any ridge including λ = 0, against explicit weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs

rng = np.random.default_rng(5)
X, Z = rng.normal(size=(9, 3)), rng.normal(size=(4, 3))
X[6] = X[2]
KERNELS = {"matern": Matern(1.5, nu=0.5), "dot": gs.DotKernel(), "ntk": gs.NeuralTangentKernel()}


def evaluate_truth(X):
    return np.sin(X[:, 0]) + X[:, 1]


def compute_direct_risk(problem, lam, X_test, f, truth, n=9):
    """Return bias² and the variance from the first n rows, by a pseudo-inverse."""
    A, X_eval = X[:n], X[:n] if X_test is None else X_test
    inverse = np.linalg.pinv(problem.kernel(A) + np.diag(np.broadcast_to(lam, 9)[:n]), rcond=1e-11)
    W = problem.kernel(X_eval, A) @ inverse
    contrast, X_joint = np.hstack([W, -np.eye(len(X_eval))]), np.vstack([A, X_eval])
    bias2 = np.square(
        contrast @ ((f or truth.evaluate_mean)(X_joint) - problem.evaluate_mean(X_joint))
    ).mean()
    if f is None:
        bias2 += truth.rho**2 * np.diag(contrast @ truth.kernel(X_joint) @ contrast.T).mean()
    return bias2, (W**2 @ np.broadcast_to(truth.sigma, 9)[:n] ** 2).mean()


def test_misspecified_risk_matches_reference_values(reference):
    truth = reference.replace(kernel=Matern(0.2, nu=0.5), rho=1.2, sigma=0.5)
    for X_test, expected in [
        (None, [0.024904136450, 0.157548896014]),
        ([0.25, 0.8], [1.017985665819, 0.132477943423]),
    ]:
        risk = gs.expected_risk(reference, X_test=X_test, truth=truth)
        assert_allclose(risk.bias2, expected[0], rtol=1e-10)
        assert_allclose(risk.variance, expected[1], rtol=1e-10)


@pytest.mark.parametrize("f", [None, evaluate_truth])
@pytest.mark.parametrize("is_misspecified", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_risk_and_learning_curve_match_explicit_weights(kernel, is_misspecified, f):
    problem = gs.Problem(X, KERNELS[kernel], 1.3, 0.4, mean=0.5)
    other = problem.replace(
        kernel=RBF(2), rho=0.8, sigma=np.linspace(0.2, 1, 9), mean=evaluate_truth
    )
    options, truth = ({"truth": other}, other) if is_misspecified else ({}, problem)
    for lam in (0, 0.3):
        for X_test in (None, Z):
            risk = gs.expected_risk(problem, lam, X_test, f, **options).isel(lam=0)
            expected = compute_direct_risk(problem, lam, X_test, f, truth)
            assert_allclose(risk.bias2, expected[0], 1e-8, 1e-11)
            assert_allclose(risk.variance, expected[1], 1e-8, 1e-11)
        curve = gs.learning_curve(problem, Z, lam, f, **options)
        expected = [compute_direct_risk(problem, lam, Z, f, truth, n) for n in range(1, 10)]
        assert_allclose(np.transpose([curve.bias2, curve.variance]), expected, 1e-8, 1e-11)


@pytest.mark.parametrize("lam", [None, 0.3])
def test_curve_with_sigma_per_row_matches_explicit_weights(lam):
    problem = gs.Problem(X, Matern(1.5), 1.3, np.linspace(0.2, 1, 9))
    curve, ridge = gs.learning_curve(problem, Z, lam), lam or problem.lam
    expected = [compute_direct_risk(problem, ridge, Z, None, problem, n) for n in range(1, 10)]
    assert_allclose(np.transpose([curve.bias2, curve.variance]), expected, 1e-9)


def test_full_rank_ridgeless_curve_matches_explicit_weights():
    problem = gs.Problem(X[:6], Matern(1.5), 1.3, 0.4)
    expected = [sum(compute_direct_risk(problem, 0, Z, None, problem, n)) for n in range(1, 7)]
    assert_allclose(gs.learning_curve(problem, Z, 0).risk, expected, 1e-9)


@pytest.mark.parametrize(("X_test", "f"), [(None, None), (Z, None), (Z, evaluate_truth)])
@pytest.mark.parametrize("is_misspecified", [False, True])
def test_simulation_agrees_with_the_formula(X_test, f, is_misspecified):
    problem = gs.Problem(X, gs.DotKernel(), 1.3, 0.4)
    truth = (
        problem.replace(kernel=RBF(2), sigma=np.linspace(0.2, 1, 9), mean=1)
        if is_misspecified
        else None
    )
    risk = gs.simulate_risk(
        problem, [0, 0.5] if is_misspecified else 0, X_test, f, 8000, truth=truth
    )
    assert (abs(risk.estimate - risk.exact) < 4.5 * risk.mcse).all()
    assert (risk.mcse < 0.03 * risk.exact).all()


@given(st.floats(0.1, 5), st.floats(0.05, 3), st.floats(0, 3))
def test_true_model_has_the_lowest_risk(length, sigma, lam):
    truth = gs.Problem(X, Matern(length), 1.0, sigma)
    misspecified = gs.expected_risk(
        truth.replace(kernel=KERNELS["ntk"]), round(lam, 3), Z, truth=truth
    )
    assert misspecified.risk.item() >= gs.expected_risk(truth, X_test=Z).risk.item()


def test_krr_at_zero_is_least_squares_of_least_norm():
    y = np.arange(9.0)
    for n in (2, 9):
        fitted = gs.krr(gs.Problem(X[:n], gs.DotKernel(), 1, 1, y[:n]), 0, Z)
        assert_allclose(fitted, Z @ np.linalg.lstsq(X[:n], y[:n])[0], 1e-10)


@pytest.mark.parametrize(
    ("inputs", "kernel"),
    [
        (np.linspace(0, 1, 50), RBF(0.3)),
        (np.linspace(0, 1, 50), lambda A, B: RBF(0.3)(A, B)),
        (np.linspace(0, 1, 5), RBF(2000)),
        (1.7e9 + np.arange(5.0), DotProduct()),
    ],
)
def test_zero_ridge_is_refused_if_numerical_rank_is_ambiguous(inputs, kernel):
    with pytest.raises(gs.InputError, match="beyond double precision"):
        gs.expected_risk(gs.Problem(inputs, kernel, 1, 1), 0)


@pytest.mark.parametrize(
    "truth", ["text", gs.Problem(Z, RBF(), 1, 1), gs.Problem(X, RBF(), 1, None)]
)
def test_error_for_invalid_truth_names_the_argument(truth):
    for call in (gs.expected_risk, gs.simulate_risk, gs.learning_curve):
        with pytest.raises(gs.InputError, match=r"^truth "):
            call(gs.Problem(X, RBF(), 1, 1), X_test=Z, truth=truth)
