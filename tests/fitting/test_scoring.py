"""Fisher scoring on the dense likelihood, against finite differences and L-BFGS-B."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpstudy.fitting.data.design import Cycle
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model import likelihood
from gpstudy.fitting.model.specification import FixedParameters, Model
from gpstudy.fitting.tuning.optimizer import DEFAULT_TOLERANCE, Optimizer
from gpstudy.fitting.tuning.scoring import Derivatives, run_scoring


@pytest.mark.parametrize("kernel", ["matern12", "matern52", "linear"])
@pytest.mark.parametrize("fixed", [{}, {"rho": 2.0}, {"sigma": 0.2}, {"rho": 2.0, "sigma": 0.2}])
@pytest.mark.parametrize("has_error_bars", [False, True])
def test_curvature_is_the_average_information(monkeypatch, kernel, fixed, has_error_bars):
    monkeypatch.setattr(likelihood.Likelihood, "has_curvature", True)
    rng, n = np.random.default_rng(0), 18
    X = np.column_stack([rng.uniform(0, 9, n), rng.integers(3, size=n)])
    X[1] = X[0]
    y, units = np.sin(X[:, 0]) + 0.3 * rng.normal(size=n), np.arange(n) // 3
    noise = rng.uniform(0.05, 0.3, n) if has_error_bars else None
    parameters = FixedParameters(kernel, **fixed)
    model = Model.from_table(X, parameters, level_counts={1: 3}, cycle=Cycle(0, 2.0))
    optimizer = Optimizer(model, Rows(X, y, units, noise))
    theta = rng.normal(-0.5, 0.5, len(optimizer.lower_bounds))
    is_profiled = not (fixed or has_error_bars)

    def compute_covariance(step):
        """The last entry of `step` changes log ρ."""
        params = optimizer.to_hyperparameters(theta + step[:-1])
        rho = (optimizer.to_hyperparameters(theta) if is_profiled else params).rho
        A = model.build_kernel(params)(X) + params.row_noise * np.eye(n)
        A += params.shared_noise * (units[:, None] == units)
        return (rho * np.exp(step[-1])) ** 2 * A + (np.diag(noise**2) if has_error_bars else 0)

    covariance = compute_covariance(np.zeros(len(theta) + 1))
    steps = 1e-5 * np.eye(len(theta) + 1)
    derivatives = np.array([compute_covariance(h) - compute_covariance(-h) for h in steps]) / 2e-5
    products = derivatives @ np.linalg.solve(covariance, y - y.mean())
    information = products @ np.linalg.solve(covariance, products.T) / 2
    expected, coupling = information[:-1, :-1], information[-1, :-1]
    if is_profiled:
        expected = expected - np.outer(coupling, coupling) / information[-1, -1]
    actual = optimizer.likelihood(optimizer.likelihood.split(theta)).curvature
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


def test_scoring_reaches_the_mode_of_lbfgs_on_a_misspecified_table(monkeypatch):
    rng, n = np.random.default_rng(0), 200
    X = rng.uniform(size=(n, 4))
    y = np.sign(X[:, 0] - X[:, 1]) + X[:, 2] * rng.standard_t(3, n) / 4
    optimizer = Optimizer(Model.from_table(X, FixedParameters()), Rows(X, y, np.arange(n)))
    start = optimizer.build_vector(2, 1, 0.1)
    expected_cost, _ = optimizer.minimize_cost(start, 1e-8)
    monkeypatch.setattr(likelihood, "MAX_SEARCH_ROWS", n - 1)
    _, cost, _ = optimizer.run_scoring(start, DEFAULT_TOLERANCE)
    # A tenth of a unit of log density is far below the hyperparameters' sampling error.
    assert cost == pytest.approx(expected_cost, abs=0.1)


def test_secants_correct_a_wrong_curvature_and_bounds_hold():
    hessian, center = np.diag([1.0, 100.0, 5.0]), np.array([3.0, -1.0, 9.0])
    visited = []

    def differentiate(theta):
        visited.append(theta)
        gradient = hessian @ (theta - center)
        return Derivatives(gradient @ (theta - center) / 2, gradient, 20 * np.eye(3))

    bounds = np.full(3, -5.0), np.full(3, 5.0)
    _, _, theta = run_scoring(differentiate, np.zeros(3), bounds, 1e-12)
    assert_allclose(theta, [3, -1, 5], atol=1e-4)
    assert np.abs(visited).max() <= 5
