"""The linear-time posterior at very low noise, against 50-digit arithmetic."""

import functools

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import DotProduct, Matern

import gpstudy as gs
from gpstudy.core.validation import EPS
from gpstudy.maths.solvers.dense import DenseSolver
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.state_space import StateSpaceSolver

RIDGE = 1e-10
# Rounding K moves a variance of the size of the ridge by this fraction, in the dense solver too.
RTOL = EPS / RIDGE


def evaluate_matern(order, length, a, b):
    s = mp.sqrt(order) * abs(a - b) / length
    return mp.exp(-s) * sum([1, s, s * s / 3][: (order + 1) // 2])


KERNELS = {
    "1/2": (Matern(0.5, nu=0.5), functools.partial(evaluate_matern, 1, 0.5)),
    "3/2": (Matern(0.5, nu=1.5), functools.partial(evaluate_matern, 3, 0.5)),
    "5/2": (Matern(0.5, nu=2.5), functools.partial(evaluate_matern, 5, 0.5)),
    "sum": (
        Matern(0.5, nu=1.5) + 2**-20 * Matern(0.125, nu=0.5),
        lambda a, b: evaluate_matern(3, 0.5, a, b) + 2**-20 * evaluate_matern(1, 0.125, a, b),
    ),
    "5/2 with features": (
        Matern(0.5, nu=2.5) + DotProduct(1.0),
        lambda a, b: evaluate_matern(5, 0.5, a, b) + 1 + a * b,
    ),
}
UNIFORM = np.random.default_rng(0).random(16)
DESIGNS = {"pairs": np.append(UNIFORM[:8], UNIFORM[:8] + 1e-6), "short range": 0.02 * UNIFORM}


def make_test_inputs(x):
    """Inputs at, just before, just after, between and outside the training inputs."""
    outside = [*(x.min() - np.array([1e-9, 1e-4, 1e-2, 1])), x.max() + 1e-4]
    return np.concatenate([x[:1], x[:3] - 1e-7, x[:3] + 5e-7, (x[:3] + x[3:6]) / 2, outside])


def compute_reference(formula, x, y, ridges, x_test):
    """Return the posterior mean and variance at x followed by x_test."""
    with mp.workdps(50):
        inputs = [mp.mpf(value) for value in np.append(x, x_test)]
        cross = mp.matrix([[formula(a, b) for b in inputs[: len(x)]] for a in inputs])
        weights = cross * (cross[: len(x), :] + mp.diag(list(ridges))) ** -1
        variance = [
            formula(a, a) - mp.fdot(weights[i, :], cross[i, :]) for i, a in enumerate(inputs)
        ]
        return np.array(list(weights * mp.matrix(y)), float), np.array(variance, float)


@pytest.mark.parametrize("noise", ["constant", "per row"])
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("name", KERNELS)
def test_posterior_matches_mpmath(name, design, noise):
    (kernel, formula), x = KERNELS[name], DESIGNS[design]
    ridges = np.full(len(x), RIDGE)
    if noise == "per row":
        ridges[np.argsort(x)[::4]] = [1.0, 1e-3, 1e-6, 1e3]
    y = np.sin(5 * x) + np.sqrt(ridges) * np.random.default_rng(1).normal(size=len(x))
    x_test = make_test_inputs(x)
    expected_mean, expected_variance = compute_reference(formula, x, y, ridges, x_test)

    solver = StateSpaceSolver(GramMatrix(kernel, x[:, None]), ridges)
    mean = np.append(
        solver.compute_posterior_mean(y), solver.compute_posterior_mean(y, x_test[:, None])
    )
    variance = np.append(
        solver.compute_posterior_variance(), solver.compute_posterior_variance(x_test[:, None])
    )
    assert_allclose(variance, expected_variance, rtol=RTOL)
    assert_allclose((mean - expected_mean) / np.sqrt(expected_variance), 0, atol=RTOL)


def test_exact_posterior_of_long_series_matches_mpmath():
    (kernel, formula), x = KERNELS["5/2"], DESIGNS["pairs"]
    x_test, y = make_test_inputs(x), np.sin(5 * x)
    _, expected_variance = compute_reference(formula, x, y, [RIDGE] * len(x), x_test)
    # These rows select the linear-time solver, and are too distant to affect the others.
    distant = 100.0 + np.arange(2000)
    problem = gs.Problem(np.append(x, distant), kernel, 1.0, RIDGE**0.5, np.append(y, 0 * distant))
    sd = gs.exact_posterior(problem, x_test).sd[-len(x_test) :]
    assert_allclose(sd, np.sqrt(expected_variance[len(x) :]), rtol=RTOL)


@pytest.mark.parametrize("name", KERNELS)
@given(st.integers(0, 10**6), st.floats(-10, 0))
def test_variance_matches_dense_solver_at_gaps_of_any_scale(name, seed, log_ridge):
    rng, ridge = np.random.default_rng(seed), 10**log_ridge
    x = np.cumsum(10 ** rng.uniform(-9, -1, 40))
    x_test = (rng.choice(x, 20) - 10 ** rng.uniform(-10, 0, 20))[:, None]
    gram = GramMatrix(KERNELS[name][0], x[:, None])
    variance = StateSpaceSolver(gram, ridge).compute_posterior_variance(x_test)
    expected = DenseSolver(gram, ridge).compute_posterior_variance(x_test)
    # The dense solver's own error is a multiple of ε times the condition number.
    assert_allclose(variance, expected, rtol=100 * EPS * (1 + np.trace(gram.matrix) / ridge))
