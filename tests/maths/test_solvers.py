"""Every solver against plain linear algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process.kernels import DotProduct, Matern

import gpstudy as gs
from gpstudy.maths.solvers import low_rank
from gpstudy.maths.solvers.dense import DenseSolver
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.low_rank import LowRankPath
from gpstudy.maths.solvers.spectral import SpectralPath

# With enough landmarks for a ridge of zero, the low-rank solver is exact.
PATHS = {
    "spectral": lambda gram, y: SpectralPath(gram),
    "low rank": lambda g, y: LowRankPath(g, y, 0),
}
SOLVERS = {
    "dense": lambda gram, y, lam: DenseSolver(gram, lam),
    "a ridge per row": lambda gram, y, lam: DenseSolver(gram, lam * np.geomspace(0.1, 10, gram.n)),
    **{
        name: lambda gram, y, lam, p=path: p(gram, y).get_solver(lam)
        for name, path in PATHS.items()
    },
}
kernels = st.sampled_from([Matern(0.7, nu=0.5), DotProduct(0.5) ** 2])


def draw_data(kernel, seed, n=9):
    rng = np.random.default_rng(seed)
    return GramMatrix(kernel, rng.normal(size=(n, 2))), rng.normal(size=n), rng.normal(size=(3, 2))


@pytest.mark.parametrize("name", SOLVERS)
@given(kernels, st.integers(0, 10**6), st.floats(0.01, 100))
def test_solver_agrees_with_the_inverse(name, kernel, seed, lam):
    gram, y, X_new = draw_data(kernel, seed)
    solver = SOLVERS[name](gram, y, lam)
    A = kernel(gram.X) + np.eye(gram.n) * solver.ridge
    inverse, close = np.linalg.inv(A), {"rtol": 1e-9, "atol": 1e-9}
    for b in (y, y.copy(), gram.X):
        assert_allclose(solver.solve(b), inverse @ b, **close)
    assert_allclose(solver.compute_inverse_diagonal(), inverse.diagonal(), **close)
    assert_allclose(
        solver.log_evidence(y, 1.7), stats.multivariate_normal(cov=1.7**2 * A).logpdf(y)
    )
    for X_argument, X_eval in [(None, gram.X), (X_new, X_new)]:
        cross = kernel(X_eval, gram.X)
        for b in (y, gram.X):
            assert_allclose(
                solver.compute_posterior_mean(b, X_argument), cross @ inverse @ b, **close
            )
        variance = np.diagonal(kernel(X_eval) - cross @ inverse @ cross.T)
        assert_allclose(solver.compute_posterior_variance(X_argument), variance, **close)
    weights = np.linalg.solve(A[1:, 1:], A[1:, 0])
    residual, variance = solver.compute_leave_one_out(y)
    assert_allclose(residual[0], y[0] - weights @ y[1:], **close)
    assert_allclose(variance[0], A[0, 0] - weights @ A[1:, 0], **close)


@pytest.mark.parametrize("name", PATHS)
def test_path_leave_one_out_matches_dense_solver_at_each_ridge(name):
    gram, y, _ = draw_data(Matern(0.7, nu=0.5), 0)
    ridges = np.array([0.01, 3])
    expected = np.stack(
        [DenseSolver(gram, lam).compute_leave_one_out(y) for lam in ridges], axis=-1
    )
    assert_allclose(PATHS[name](gram, y).compute_leave_one_out(y, ridges), expected, 1e-9)


def test_checking_an_ordinary_ridge_builds_no_matrix():
    problem = gs.Problem(np.linspace(0, 1, 100_000), Matern(0.2), 1.3, 0.3)
    assert problem.validate_ridges([0.1, 1]).tolist() == [0.1, 1]


def test_low_rank_leave_one_out_includes_omitted_variance(monkeypatch):
    monkeypatch.setattr(low_rank, "MAX_LANDMARKS", 4)
    X = np.linspace(0, 1, 12)
    problem = gs.Problem(X, Matern(0.2, nu=0.5), 1.3, 0.3, np.sin(7 * X))
    path = LowRankPath(problem.gram_matrix, problem.y, 0.1)
    cross = problem.gram(X, path.landmarks)
    approximate = cross @ np.linalg.solve(problem.gram(path.landmarks), cross.T)
    explained = 1 / np.linalg.inv(approximate + 0.1 * np.eye(12)).diagonal()
    variance = path.compute_leave_one_out(problem.y, np.array([0.1])).variance[:, 0]
    assert_allclose(variance, explained + 1 - approximate.diagonal())
