import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import Ridge

import gpstudy as gs
from gpstudy import theory

spectra = st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=20)
scales = st.floats(1e-2, 1e2)


@given(spectra, scales, scales, scales)
def test_spectral_bounds_are_ordered(mu, lam, rho, sigma):
    risk, slack = sum(theory.training_risk(mu, lam, rho, sigma)), 1 + 1e-12
    lower, upper = theory.spectral_bracket(mu, lam, rho, sigma)
    assert lower / slack <= risk
    assert risk <= upper * slack
    assert upper <= theory.spectral_bound(mu, lam, rho, sigma) * slack


def test_sharp_loose_bounds_are_attained_where_mu_is_lambda():
    problem = gs.Problem([0.0], lambda A, B: np.full((len(A), len(B)), 3.0), 1, 0.5)
    risk = gs.expected_risk(problem, 3, f=[2.0])
    bounds = theory.loose_bounds([3], 3, 0.5, theory.squared_norm(problem, [2.0]), sharp=True)
    assert_allclose(bounds, [risk.bias2.item(), risk["variance"].item()])
    assert_allclose(theory.naive_bound([3, 1], 0.5, 9), [2 * 0.5 * 3 * 2 / 2, 0.5 * 2 / 3])


def test_norm_and_interpolant_are_correct_for_singular_gram_matrix(reference):
    f = reference.K @ reference.y
    assert theory.squared_norm(reference, f) == pytest.approx(f @ reference.y)
    assert_allclose(
        theory.interpolant(reference, f)([0.5]), reference.gram([0.5], reference.X) @ reference.y
    )
    assert theory.squared_norm(reference, reference.y) == np.inf


def test_bound_refuses_arguments_that_violate_its_premise(reference):
    infinite_norm = theory.squared_norm(reference, reference.y)
    for message, call in [
        ("outside the range", lambda: theory.loose_bounds([1], 1, 1, infinite_norm)),
        ("outside the range", lambda: theory.naive_bound([1], 1, infinite_norm)),
        ("outside the range", lambda: theory.interpolant(reference, reference.y)),
        ("alpha must exceed 1", lambda: theory.power_law_bound(100, 1.0, 1, 1)),
        ("alpha must exceed 1", lambda: theory.power_law_bracket(100, 0.5, 1, 1)),
        ("below 10L", lambda: theory.condition_failure_bound(99, 5, 10)),
        ("negative eigenvalue", lambda: theory.effective_dimension([1, -0.1], 1)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_power_law_kernel_has_its_spectrum_on_the_grid():
    problem = gs.Problem((np.arange(30) + 0.5) / 30, gs.PowerLawKernel(1.5, 30), 1.3, 0.3)
    assert_allclose(problem.gram_matrix.eigenvalues, 30 * np.arange(1, 31) ** -1.5, 1e-12)
    assert_allclose(theory.power_law_risk(30, 1.5, 1.3, 0.3), gs.expected_risk(problem).risk[0])


@given(st.integers(1, 3000), st.floats(1.05, 10), st.floats(0.03, 3))
def test_power_law_error_lies_in_its_bracket(n, alpha, sigma):
    lower, upper = theory.power_law_bracket(n, alpha, 1, sigma)
    assert lower <= theory.power_law_risk(n, alpha, 1, sigma) <= upper
    assert upper <= theory.power_law_bound(n, alpha, 1, sigma)


@pytest.mark.parametrize(("alpha", "tolerance"), [(1.5, 1e-6), (2, 1e-6), (4, 1e-6), (8, 2e-3)])
def test_corrected_risk_has_asymptotic_slope(alpha, tolerance):
    sizes = [10**power for power in range(2, 7)]
    risk = np.array([theory.power_law_risk(n, alpha, 1, 0.1) for n in sizes])
    corrected = risk + [theory.power_law_correction(n, alpha, 1, 0.1) for n in sizes]
    assert np.polyfit(np.log(sizes), np.log(corrected), 1)[0] == pytest.approx(
        1 / alpha - 1, abs=tolerance
    )


def test_feature_ridge_equals_scikit_learn():
    Phi, y = np.random.default_rng(0).normal(size=(9, 4)), np.arange(9.0)
    assert_allclose(
        theory.feature_ridge(Phi, y, 0.7), Ridge(0.7, fit_intercept=False).fit(Phi, y).coef_
    )


def test_parameter_risk_equals_kernel_risk_on_exact_quadrature():
    population, X = theory.cosine_population(2, 12), np.random.default_rng(0).uniform(size=(9, 1))
    by_kernel = gs.expected_risk(
        gs.Problem(X, gs.PowerLawKernel(2, 12), 1.3, 0.3), 0.2, (np.arange(12) + 0.5) / 12
    )
    by_features = theory.parameter_risk(
        population.moment(X), population.eigenvalues, 9, 0.2, 1.3, 0.3
    )
    assert_allclose(by_features, [by_kernel.bias2.item(), by_kernel["variance"].item()], 1e-10)


def test_hermite_features_give_the_rbf_kernel_and_its_spectrum():
    population = theory.gaussian_rbf_population(0.8, scale=1.5)
    X = np.linspace(-4, 4, 9)[:, None]
    assert_allclose(population.features(X) @ population.features(X).T, RBF(0.8)(X), atol=1e-12)
    nodes, weights = np.polynomial.hermite_e.hermegauss(150)
    root = np.sqrt(weights / weights.sum())
    spectrum = np.linalg.eigvalsh(root[:, None] * RBF(0.8)(1.5 * nodes[:, None]) * root)[::-1]
    assert_allclose(population.eigenvalues[:8], spectrum[:8], 1e-9)


@given(st.integers(0, 10**6), st.integers(1, 30))
def test_proposition_bound_holds_at_minimal_ridge(seed, n):
    mu = np.arange(1, 7) ** -2.0
    Phi = np.random.default_rng(seed).normal(size=(n, 6)) * np.sqrt(mu)
    S = Phi.T @ Phi / n
    min_lam_n = theory.least_lam_n(S, mu)
    if min_lam_n > 0:
        assert np.linalg.eigvalsh(2 * S + min_lam_n * np.eye(6) - np.diag(mu))[0] == pytest.approx(
            0, abs=1e-12
        )
    arguments = n, n * max(min_lam_n, 1e-4), 1.3, 0.3
    sharp = theory.proposition_bound(mu, *arguments, sharp=True)
    assert sum(theory.parameter_risk(S, mu, *arguments)) <= sharp
    assert sharp <= theory.proposition_bound(mu, *arguments)


def test_sufficient_n_meets_failure_probability_for_gaussian_features():
    mu, lam_n, rng = np.arange(1, 11) ** -2.0, 0.02, np.random.default_rng(0)
    dimension, leverage = theory.effective_dimension(mu, lam_n), theory.gaussian_leverage(mu, lam_n)
    n = theory.sufficient_n(dimension, leverage, 0.05)
    assert n == pytest.approx(6.52 * leverage * np.log(dimension / 0.05), abs=1)
    assert theory.condition_failure_bound(n, dimension, leverage) <= 0.05
    designs = rng.normal(size=(100, n, 10)) * np.sqrt(mu)
    assert np.mean([theory.least_lam_n(Phi.T @ Phi / n, mu) > lam_n for Phi in designs]) <= 0.05


def test_eigenlearning_is_the_least_squares_formula_without_a_ridge():
    # With p features and no ridge, the mean test error is σ²p/(n − p) for large n.
    assert theory.eigenlearning(np.ones(50), 200, 1e-9, 1, 0.5) == pytest.approx(0.25 * 50 / 150)
