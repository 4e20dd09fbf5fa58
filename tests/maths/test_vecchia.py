"""The Vecchia solver against a plain implementation, and against the dense solver."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern, RationalQuadratic

from gpstudy.fitting.data.design import Design, TableKernel
from gpstudy.maths.solvers import selection, woodbury
from gpstudy.maths.solvers.dense import DenseSolver
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.low_rank import Nystrom
from gpstudy.maths.solvers.vecchia import conditionals, neighbours, solver
from gpstudy.maths.solvers.vecchia.locations import Locations
from gpstudy.maths.solvers.vecchia.neighbours import MISSING, NeighbourTree
from gpstudy.maths.solvers.vecchia.solver import VecchiaPath

# Condition numbers are below 1e5, so rounding errors are below 1e-10.
CLOSE = {"rtol": 1e-8, "atol": 1e-9}
seeds = st.integers(0, 10**6)
KERNELS = {
    "matern12": Matern([0.3, 2.0], nu=0.5),
    "rbf": RBF(0.4),
    "sum_and_product": 2 * Matern(0.5, nu=1.0) * RationalQuadratic() + DotProduct(0.5) ** 2,
    "function": lambda A, B: np.exp(-cdist(A, B, "cityblock")),
}


def build_table_kernel(base, X):
    """Return `base` on the first two columns, plus a trend and the levels of the third column."""
    design = Design(X.mean(axis=0), X.std(axis=0), [0, 1], {2: 3}, [], trend=True)
    return TableKernel(base, design, np.array([0.5, 2.0]))


def draw_inputs(rng, row_count):
    return np.column_stack([rng.random((row_count, 2)), rng.integers(3, size=row_count)])


def build_path(gram, rank, neighbour_count, lam, factors=1.0):
    locations = Locations(gram)
    nystrom = Nystrom.from_candidates(locations.kernel, locations.inputs, rank) if rank else None
    return VecchiaPath(locations, nystrom, lam, factors, neighbour_count)


def compute_reference_covariance(C, distances, ranks, counts):
    """Return the covariance under which point i depends only on `counts[i]` near predecessors."""
    whitening = np.zeros_like(C)
    for i, count in enumerate(counts):
        earlier = np.flatnonzero(ranks < ranks[i])
        near = earlier[np.argsort(distances[i, earlier])[:count]]
        weights = np.linalg.solve(C[np.ix_(near, near)], C[near, i])
        whitening[i, i], whitening[i, near] = 1, -weights
        whitening[i] /= np.sqrt(C[i, i] - C[i, near] @ weights)
    return np.linalg.inv(whitening.T @ whitening)


@given(seeds, st.integers(1, 200), st.integers(1, 3), st.integers(3, 8))
def test_tree_finds_the_nearest_predecessors(seed, row_count, column_count, count):
    points = np.random.default_rng(seed).normal(size=(row_count, column_count))
    tree = NeighbourTree(points)
    found = tree.find_predecessors(np.arange(row_count), count).T
    distances = np.where(tree.ranks < tree.ranks[:, None], cdist(points, points), np.inf)
    distances = np.column_stack([distances, np.full((row_count, count), np.inf)])
    expected = np.where(np.isinf(np.sort(distances)), MISSING, np.argsort(distances))
    assert_array_equal(found, expected[:, :count])


def test_bounded_search_in_high_dimensions_returns_distinct_near_points():
    points = np.random.default_rng(0).normal(size=(4000, 30))
    queries = points[:50] + 0.5
    found = NeighbourTree(points).find_nearest(queries, 10).T
    distances = cdist(queries, points)
    assert all(len(set(row) - {MISSING}) == 10 for row in found)
    # The search visits a quarter of the points, so a random quarter would give ranks up to 40.
    assert (np.take_along_axis(distances, found, 1) <= np.sort(distances)[:, [40]]).all()


@pytest.mark.parametrize("rank", [0, 4])
@given(seeds, st.floats(0.01, 10))
def test_solver_matches_the_plain_vecchia_covariance(rank, seed, lam):
    rng, base, n = np.random.default_rng(seed), Matern(0.4, nu=1.5), 30
    points, y = draw_inputs(rng, n + 1), rng.normal(size=n)
    points[:n] = points[np.argsort(points[:n, 0])]  # This is the order of the locations.
    kernel, X, X_new = build_table_kernel(base, points), points[:n], points[n:]
    path = build_path(GramMatrix(kernel, X), rank, 3, lam)
    low_rank = path.compute_low_rank(points[:, :2])
    remainder = base(points[:, :2]) - low_rank @ low_rank.T + lam * np.eye(n + 1)
    A = compute_reference_covariance(
        remainder,
        cdist(points[:, :2], points[:, :2]),
        np.append(path.locations.tree.ranks, n),
        [3] * n + [6],
    )
    A += kernel(points) + lam * np.eye(n + 1) - remainder
    inverse, actual = np.linalg.inv(A[:n, :n]), path.get_solver(lam)
    assert_allclose(actual.solve(X), inverse @ X, **CLOSE)
    assert_allclose(actual.compute_log_determinant(), -np.linalg.slogdet(inverse)[1], **CLOSE)
    assert_allclose(actual.compute_inverse_diagonal(), inverse.diagonal(), **CLOSE)
    assert_allclose(actual.compute_posterior_mean(y, X_new), A[n, :n] @ inverse @ y, **CLOSE)
    variance = A[n, n] - lam - A[n, :n] @ inverse @ A[n, :n]
    assert_allclose(actual.compute_posterior_variance(X_new), variance, **CLOSE)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("has_features", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_solver_with_all_neighbours_is_exact_for_replicates_and_row_noise(
    monkeypatch, name, has_features, rank
):
    monkeypatch.setattr(solver, "_PANEL_WIDTH", 4)
    monkeypatch.setattr(solver, "_ROWS_PER_BLOCK", 10)
    monkeypatch.setattr(solver, "_ROWS_PER_BATCH", 10)
    monkeypatch.setattr(woodbury, "_MAX_SPARSE_DENSITY", 1.1 if name == "rbf" else 0)
    rng = np.random.default_rng(0)
    X, y, factors = draw_inputs(rng, 24), rng.normal(size=24), rng.uniform(0.2, 5, 24)
    X[:8, :2] = X[[8, 8, 8, 9, 9, 10, 11, 12], :2]
    X_new = np.vstack([draw_inputs(rng, 3), X[:1]])
    gram = GramMatrix(build_table_kernel(KERNELS[name], X), X)
    if not has_features:
        gram, X_new = GramMatrix(KERNELS[name], X[:, :2]), X_new[:, :2]
    actual = build_path(gram, rank, 24, 0.1, factors).get_solver(0.3)
    expected = DenseSolver(gram, 0.3 * factors)
    for method, arguments in [
        ("solve", [X]),
        ("compute_evidence_terms", [y]),
        ("compute_leave_one_out", [y]),
        ("compute_effective_dimension", []),
        ("compute_posterior_mean", [y]),
        ("compute_posterior_mean", [X, X_new]),
        ("compute_posterior_variance", []),
        ("compute_posterior_variance", [X_new]),
        ("compute_explained_variance", [X_new]),
    ]:
        values = (getattr(item, method)(*arguments) for item in (actual, expected))
        assert_allclose(*values, **CLOSE, err_msg=method)


def test_error_against_the_dense_solver_falls_as_neighbours_are_added():
    rng, kernel, lam = np.random.default_rng(0), Matern(0.1, nu=1.5), 0.01
    points = rng.random((700, 2))
    gram, X_new = GramMatrix(kernel, points[:600]), points[600:]
    A = gram.matrix + lam * np.eye(600)
    y, dense = np.linalg.cholesky(A) @ rng.normal(size=600), DenseSolver(gram, lam)
    mean, sd = (
        dense.compute_posterior_mean(y, X_new),
        dense.compute_posterior_variance(X_new) ** 0.5,
    )
    divergences, errors = [], []
    for count in (2, 8, 32):
        actual = build_path(gram, 0, count, lam).get_solver(lam)
        # The trace term of the KL divergence vanishes for a Vecchia approximation.
        divergences.append((actual.compute_log_determinant() - dense.compute_log_determinant()) / 2)
        errors.append(
            np.sqrt(np.mean(((actual.compute_posterior_mean(y, X_new) - mean) / sd) ** 2))
        )
    assert (np.diff(divergences) < 0).all()
    assert (np.diff(errors) < 0).all()
    assert 0 < divergences[-1] < 1
    # An error of 0.05 sds adds 0.1% to the RMSE.
    assert errors[-1] < 0.05


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = draw_inputs(rng, 600), rng.normal(size=600)
    gram = GramMatrix(build_table_kernel(Matern(0.3), X), X)
    monkeypatch.setattr(solver, "_ROWS_PER_BLOCK", 100)

    def compute_results(thread_count):
        monkeypatch.setattr(
            neighbours, "create_block_executor", lambda: ThreadPoolExecutor(thread_count)
        )
        actual = build_path(gram, 20, 30, 0.1).get_solver(0.1)
        variance = actual.compute_posterior_variance(draw_inputs(np.random.default_rng(1), 600))
        return np.concatenate([*actual.compute_leave_one_out(y), variance])

    assert_array_equal(compute_results(1), compute_results(3))


def test_lengths_of_a_composite_kernel_are_proportional_to_its_lengthscales():
    inputs = np.random.default_rng(0).random((50, 3)) * [1, 1000, 1]
    lengths = conditionals.estimate_lengths(3 * RBF([0.02, 300, np.inf]), inputs)
    # The steps are 26% apart, and interpolating between them errs by far less than that.
    assert lengths[1] / lengths[0] == pytest.approx(15_000, rel=0.02)
    assert lengths[2] == np.inf


@pytest.mark.parametrize(
    ("kernel", "lam", "has_neighbours", "has_low_rank"),
    [
        (Matern(0.02, nu=0.5), 0.01, True, False),
        (RBF(0.5), 1.0, False, True),
        (2 * Matern(0.02, nu=0.5), 0.01, True, True),
    ],
    ids=["rough", "smooth", "composite"],
)
def test_selection_uses_neighbours_a_low_rank_or_both(
    monkeypatch, kernel, lam, has_neighbours, has_low_rank
):
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
    monkeypatch.setattr("gpstudy.maths.solvers.low_rank.MAX_LANDMARKS", 50)
    X = np.random.default_rng(0).random((300, 2))
    (note,) = selection.select_ridge_path(GramMatrix(kernel, X), X[:, 0], lam).approximation_notes
    assert ("neighbours" in note) == has_neighbours
    assert ("rank-" in note) == has_low_rank


def test_level_that_the_landmarks_would_miss_keeps_its_effect(monkeypatch):
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 100)
    monkeypatch.setattr("gpstudy.maths.solvers.low_rank._MAX_CANDIDATES", 40)
    X = draw_inputs(np.random.default_rng(0), 300)
    X[:, 2] = np.arange(300) == 0
    gram, y = GramMatrix(build_table_kernel(RBF(1.0), X), X), 5 * X[:, 2]
    solvers = selection.select_ridge_path(gram, y, 1.0).get_solver(1.0), DenseSolver(gram, 1.0)
    assert_allclose(*(item.compute_posterior_mean(y, X[:1]) for item in solvers), rtol=0.01)
