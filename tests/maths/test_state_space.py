"""The state-space solver against dense algebra, and against 60-digit arithmetic."""

import pickle

import mpmath as mp
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs
from gpstudy.maths.solvers import gram as gram_module
from gpstudy.maths.solvers.dense import DenseSolver
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.markov.compiling import compile_recursion
from gpstudy.maths.solvers.selection import build_exact_solver
from gpstudy.maths.solvers.state_space import StateSpaceSolver

# Each size of state is compiled once, so the tests use only these kernels.
KERNELS = {
    "1/2": lambda length: Matern(length, nu=0.5),
    "3/2": lambda length: 2.5 * Matern(length, nu=1.5),
    "5/2 with a trend": lambda length: Matern(length, nu=2.5) + 0.1 * DotProduct(2.0) + 3,
    "sum": lambda length: 2 * (Matern(length / 9, nu=0.5) * 0.3 + Matern(length, nu=1.5)),
}


def compute_all_outputs(solver, y, X_new):
    columns = np.column_stack([y, y**2])
    return [
        *(solver.solve(b) for b in (y, columns)),
        *(
            solver.compute_posterior_mean(b, X)
            for b, X in [(y, None), (y, X_new), (columns, X_new)]
        ),
        *(solver.compute_posterior_variance(X) for X in (None, X_new, X_new[:2])),
        *solver.compute_leave_one_out(y),
        solver.compute_explained_variance(X_new),
        solver.compute_quadratic_form(y),
        solver.compute_log_determinant(),
        solver.log_evidence(y, 1.7),
    ]


@pytest.mark.parametrize("name", KERNELS)
@given(st.integers(0, 10**6), st.integers(1, 60), st.floats(-3, 2), st.floats(-3, 3), st.booleans())
def test_state_space_solver_matches_dense_solver(name, seed, n, log_length, log_ridge, is_per_row):
    rng = np.random.default_rng(seed)
    X = rng.choice(rng.normal(size=n), (n, 1))  # Unsorted, with repeats.
    X_new = np.vstack([X[:1], rng.normal(scale=2, size=(4, 1))])
    gram, y = GramMatrix(KERNELS[name](10**log_length), X), rng.normal(size=n)
    ridge = 10**log_ridge * (rng.uniform(1, 30, n) if is_per_row else 1)
    actual, dense = (
        compute_all_outputs(kind(gram, ridge), y, X_new) for kind in (StateSpaceSolver, DenseSolver)
    )
    for value, expected in zip(actual, dense, strict=True):
        assert_allclose(value, expected, rtol=0, atol=1e-9 * max(np.abs(expected).max(), 1e-3))


@pytest.mark.parametrize("order", [1, 3, 5])
@pytest.mark.parametrize("ridge", [1e-14, 1e-7, 1e9])
def test_solver_is_accurate_at_nearly_equal_inputs(order, ridge):
    x = np.cumsum([0, 1e-12, 0, 1e-9, 1e-6, 1e-4, 0.22, 0.29, 1e-7, 1e-3, 0.51, 400])
    y = np.sin(x) + np.sqrt(ridge) * np.random.default_rng(0).normal(size=len(x))
    with mp.workdps(60):
        s = [[mp.sqrt(order) * abs(mp.mpf(a) - mp.mpf(b)) for a in x] for b in x]
        K = mp.matrix(s).apply(lambda s: mp.exp(-s) * sum([1, s, s * s / 3][: (order + 1) // 2]))
        A = K + ridge * mp.eye(len(x))
        S = K * A**-1
        diagonal = np.array([S[i, i] for i in range(len(x))])
        squares = sum((S * S)[i, i] for i in range(len(x)))
        log_determinant, mean = float(mp.log(mp.det(A))), list(map(float, S * mp.matrix(y)))
        traces = [float(diagonal.sum() - squares), float(squares)]
    solver = StateSpaceSolver(GramMatrix(Matern(1.0, nu=order / 2), x[:, None]), ridge)
    assert_allclose(solver.compute_log_determinant(), log_determinant, rtol=1e-9)
    assert_allclose(solver.compute_posterior_mean(y), mean, rtol=0, atol=1e-9)
    assert_allclose(solver.compute_posterior_variance(), ridge * diagonal.astype(float), rtol=1e-6)
    assert_allclose(solver.compute_traces(), traces, rtol=1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_public_functions_match_dense_path(name, monkeypatch):
    rng = np.random.default_rng(1)
    X, y, X_test, lam = rng.random(80), rng.normal(size=80), [0.3, 1.2, -0.1], [1e-3, 0.2, 1e4]

    def compute_results():
        problem = gs.Problem(X, KERNELS[name](0.2), 1.3, 0.4, y, mean=lambda X: 2 * X[:, 0])
        risks = [
            gs.expected_risk(problem, lam, test, f)[["bias2", "variance"]].to_dataarray()
            for test in (None, X_test)
            for f in (None, lambda X: np.cos(9 * X[:, 0]))
        ]
        per_row_problem = problem.replace(sigma=0.1 + X)
        values = [
            gs.krr_path(problem, lam, X_test),
            gs.krr(per_row_problem),
            gs.log_evidence(per_row_problem),
        ]
        return problem, [*risks, *values, *gs.exact_posterior(per_row_problem, X_test)]

    dense, expected = compute_results()
    monkeypatch.setattr(gram_module, "QUICK_DENSE_ROWS", 0)
    problem, values = compute_results()
    for value, dense_value in zip(values, expected, strict=True):
        assert_allclose(value, dense_value, rtol=1e-8)
    assert problem.gram_matrix.norm == pytest.approx(dense.gram_matrix.norm, rel=1e-12)
    assert "matrix" not in vars(problem.gram_matrix)


def test_timestamp_offset_does_not_change_results():
    seconds = np.random.default_rng(0).permutation(30_000) * 0.25
    y = np.sin(seconds / 40)
    near, far = (gs.Problem(seconds + t, Matern(30, nu=1.5), 1, 0.1, y) for t in (0, 1.7e9))
    assert gs.log_evidence(far) == gs.log_evidence(near)
    assert_allclose(gs.krr(far, X_test=[1.7e9 + 0.125]), gs.krr(near, X_test=[0.125]), rtol=1e-14)


def test_risk_of_million_points_matches_infinite_grid():
    # Szegő: the eigenvalues on a grid follow the spectral density, here that of an AR(1) process.
    problem = gs.Problem(np.arange(10**6), Matern(50, nu=0.5), rho=1.5, sigma=0.7)
    a, angles = np.exp(-1 / 50), np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
    mu = (1 - a**2) / (1 - 2 * a * np.cos(angles) + a**2)
    risk = gs.expected_risk(problem, 3.0)
    limit = gs.theory.training_risk(mu, 3.0, 1.5, 0.7)
    assert_allclose([risk.bias2.item(), risk.variance.item()], limit, rtol=1e-4)  # Edges: 50/n.


def test_only_long_series_with_markov_form_select_state_space():
    X = np.random.default_rng(0).random((2001, 2))
    matern = Matern(0.1, nu=1.5)
    for kernel, inputs, expected in [
        (matern, X[:, :1], True),
        (Matern([np.inf, 0.1], nu=1.5), X, True),
        (matern, X[1:, :1], False),
        (matern, X, False),
        (Matern([np.inf, 0.1]) + Matern([0.1, np.inf]), X, False),
        (matern * matern, X[:, :1], False),
        (matern * DotProduct(), X[:, :1], False),
        (matern + RBF(), X[:, :1], False),
        (matern + -0.1 * DotProduct(), X[:, :1], False),
        (Matern(0.1, nu=2.0), X[:, :1], False),
    ]:
        assert GramMatrix(kernel, inputs).is_long_series == expected, kernel


def test_repeated_solves_select_state_space_for_shorter_series():
    X = np.random.default_rng(0).random((400, 2))
    small_gram = GramMatrix(Matern([np.inf, 0.1], nu=1.5), X)
    dense, repeated = (
        build_exact_solver(small_gram, 0.1),
        build_exact_solver(small_gram, 0.1, repeated=True),
    )
    assert type(dense) is DenseSolver
    assert type(repeated) is StateSpaceSolver
    assert_allclose(repeated.compute_log_determinant(), dense.compute_log_determinant())


def test_problem_shares_ordering_and_pickles_after_use():
    rng = np.random.default_rng(0)
    problem = gs.Problem(rng.random(3000), Matern(0.1, nu=1.5), 1, 0.3, rng.normal(size=3000))
    evidence = gs.log_evidence(problem)
    other = problem.replace(kernel=Matern(0.2, nu=0.5))
    assert other.gram_matrix.ordering is problem.gram_matrix.ordering
    assert gs.log_evidence(pickle.loads(pickle.dumps(problem))) == evidence


def test_only_ill_conditioned_series_are_refused():
    x = np.linspace(0, 1000, 20_000)
    kernel = Matern(5.0, nu=2.5) + DotProduct()
    assert_allclose(gs.krr(gs.Problem(x, kernel, 1, 0.01, 3 * x)), 3 * x, atol=1e-3)
    with pytest.raises(gs.InputError, match="too small for double precision"):
        gs.krr(gs.Problem(x, kernel, 1, 1e-6, x))
    with pytest.raises(gs.InputError, match="centre and rescale"):
        gs.krr(gs.Problem(x + 1e16, kernel + 1e30, 1, 0.1, x))


def test_code_is_compiled_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "IPythonCacheLocator")

    def double(x):
        return 2 * x

    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert compile_recursion(double)(4) == 8


def test_small_problem_does_not_load_numba(spawn):
    program = """
import sys, gpstudy as gs
from sklearn.gaussian_process.kernels import Matern
problem = gs.Problem(range(50), Matern(3.0), 1, 0.3, range(50))
gs.exact_posterior(problem), gs.expected_risk(problem)
print("numba" in sys.modules)
"""
    assert spawn("-c", program).communicate()[0].strip() == "False"


def test_solver_is_accurate_with_large_collinear_features():
    x = np.linspace(0, 1, 50)
    y, matern = np.sin(5 * x) + 1e4, Matern(0.1, nu=1.5)
    twice, once = (
        StateSpaceSolver(GramMatrix(kernel, x[:, None]), 1e-3)
        for kernel in (matern + 1e14 + 1e14, matern + 2e14)
    )
    assert_allclose(twice.compute_evidence_terms(y), once.compute_evidence_terms(y), rtol=1e-8)
    assert_allclose(
        twice.compute_posterior_mean(y, np.array([[2.0]])),
        once.compute_posterior_mean(y, np.array([[2.0]])),
    )
