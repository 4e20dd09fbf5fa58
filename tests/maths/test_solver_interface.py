"""Each implementation of the solver interface against explicit matrix inverses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process.kernels import DotProduct, Matern

import gpstudy as gs
from gpstudy.maths.learning_curve import compute_risk_at_sizes
from gpstudy.maths.solvers import selection
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.spectral import SpectralPath
from gpstudy.maths.solvers.state_space import SeriesPath
from gpstudy.maths.solvers.woodbury import Capacitance

KERNEL = Matern(0.3, nu=1.5) + DotProduct(0.5)
RHO, SIGMA = 1.3, 0.4
# Condition numbers are below 1e5, so rounding errors are below 1e-10.
CLOSE = {"rtol": 1e-8, "atol": 1e-10}
seeds, ridges = st.integers(0, 10**6), st.floats(0.01, 100)
exact_paths = pytest.mark.parametrize("path_type", [SpectralPath, SeriesPath])


def draw_inputs(seed):
    rng = np.random.default_rng(seed)
    return rng.random((12, 1)), rng.random((3, 1))


def compute_direct_risk(X, X_test, lam):
    """Return bias² at ρ = 1 and the variance at σ = 1, from the weights of KRR."""
    weights = np.linalg.solve(KERNEL(X) + lam * np.eye(len(X)), KERNEL(X, X_test)).T
    error_map = np.hstack([weights, -np.eye(len(X_test))])
    bias2 = np.trace(error_map @ KERNEL(np.vstack([X, X_test])) @ error_map.T)
    return np.array([bias2, np.square(weights).sum()]) / len(X_test)


@exact_paths
@given(seeds, ridges, st.booleans())
def test_risk_matches_the_weights_of_krr(path_type, seed, lam, in_sample):
    X, X_test = draw_inputs(seed)
    path = path_type(GramMatrix(KERNEL, X))
    risk = path.compute_risk(np.array([lam]), None if in_sample else X_test, None)
    assert_allclose(
        np.ravel(risk), compute_direct_risk(X, X if in_sample else X_test, lam), **CLOSE
    )


@exact_paths
@pytest.mark.parametrize("lam", [(SIGMA / RHO) ** 2, 2.0])
def test_prefix_risks_match_separate_fits(path_type, lam):
    (X, X_test), sizes = draw_inputs(0), [2, 7, 12]
    expected = [compute_direct_risk(X[:size], X_test, lam) @ [RHO**2, SIGMA**2] for size in sizes]
    path = path_type(GramMatrix(KERNEL, X))
    assert_allclose(path.compute_prefix_risks(lam, RHO, SIGMA, X_test, sizes), expected, **CLOSE)


@pytest.mark.parametrize("lam", [None, 0, 2.0])
def test_risk_at_sizes_matches_the_learning_curve(lam):
    X, X_test = draw_inputs(0)
    problem = gs.Problem(X, Matern(0.3, nu=0.5), RHO, SIGMA, mean=3.0)
    expected = gs.learning_curve(problem, X_test, lam).risk.sel(n=[3, 12])
    assert_allclose(compute_risk_at_sizes(problem, X_test, [3, 12], lam), expected, **CLOSE)


@exact_paths
@given(seeds, ridges)
def test_effective_dimension_is_the_trace_of_the_smoother(path_type, seed, lam):
    X, _ = draw_inputs(seed)
    expected = np.trace(np.linalg.solve(KERNEL(X) + lam * np.eye(len(X)), KERNEL(X)))
    solver = path_type(GramMatrix(KERNEL, X)).get_solver(lam)
    assert_allclose(solver.compute_effective_dimension(), expected, **CLOSE)


@exact_paths
def test_mean_of_loss_distribution_is_the_risk(path_type):
    X, _ = draw_inputs(0)
    distribution = path_type(GramMatrix(KERNEL, X)).build_training_loss_distribution(
        0.5, RHO, SIGMA, 100
    )
    assert_allclose(distribution.mean, compute_direct_risk(X, X, 0.5) @ [RHO**2, SIGMA**2], **CLOSE)


@pytest.mark.parametrize("exact_path_rows", [100, 5], ids=["spectral", "low_rank"])
@given(seeds, ridges)
def test_path_with_a_ridge_per_row_matches_the_inverse(exact_path_rows, seed, lam):
    (X, X_new), rng = draw_inputs(seed), np.random.default_rng(seed)
    y, factors, kernel = rng.normal(size=12), rng.uniform(0.2, 5, 12), Matern(0.3, nu=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "EXACT_PATH_ROWS", exact_path_rows)
        patch.setattr(selection, "_MAX_OMITTED_VARIANCE", np.inf)
        # At this ridge every row is a landmark, so the low-rank path is exact.
        path = selection.select_ridge_path(GramMatrix(kernel, X), y, 1e-12, factors)
    solver, A, cross = path.get_solver(lam), kernel(X) + np.diag(lam * factors), kernel(X_new, X)
    inverse = np.linalg.inv(A)
    residual, variance = path.compute_leave_one_out(y, np.array([lam]))
    assert_allclose(residual[:, 0], inverse @ y / inverse.diagonal(), **CLOSE)
    assert_allclose(variance[:, 0], 1 / inverse.diagonal(), **CLOSE)
    assert_allclose(solver.solve(X), inverse @ X, **CLOSE)
    assert_allclose(solver.compute_inverse_diagonal(), inverse.diagonal(), **CLOSE)
    assert_allclose(solver.log_evidence(y, 1), stats.multivariate_normal(cov=A).logpdf(y), **CLOSE)
    assert_allclose(solver.compute_posterior_mean(y), kernel(X) @ inverse @ y, **CLOSE)
    assert_allclose(solver.compute_posterior_mean(y, X_new), cross @ inverse @ y, **CLOSE)
    explained = np.diagonal(cross @ inverse @ cross.T)
    assert_allclose(solver.compute_posterior_variance(X_new), 1 - explained, **CLOSE)
    assert_allclose(solver.compute_effective_dimension(), np.trace(kernel(X) @ inverse), **CLOSE)


@given(seeds, st.integers(1, 5))
def test_truncated_capacitance_matches_the_dense_posterior(seed, feature_count):
    rng = np.random.default_rng(seed)
    features, new_features, y = rng.normal(size=(9, 5)), rng.normal(size=(3, 5)), rng.normal(size=9)
    capacitance, projection = Capacitance.from_moment(features.T @ features), y @ features
    kept, new_kept = features[:, :feature_count], new_features[:, :feature_count]
    inverse, cross = np.linalg.inv(np.eye(9) + kept @ kept.T), new_kept @ kept.T

    quadratic, log_determinant = capacitance.truncate(feature_count).update_evidence_terms(
        y @ y, 0.0, projection[:feature_count]
    )
    assert_allclose(quadratic, y @ inverse @ y, **CLOSE)
    assert_allclose(log_determinant, -np.linalg.slogdet(inverse)[1], **CLOSE)
    counts = np.array([feature_count])
    (mean,), (sd,) = capacitance.compute_nested_marginals(new_features, projection, counts)
    assert_allclose(mean, cross @ inverse @ y, **CLOSE)
    assert_allclose(sd**2, np.diagonal(new_kept @ new_kept.T - cross @ inverse @ cross.T), **CLOSE)


@pytest.mark.parametrize("lam", [0.01, 3.0, 1e12])
@pytest.mark.parametrize("rows", [[2, 7], range(12)])
def test_training_posterior_matches_the_direct_formula_at_any_ridge(lam, rows):
    (X, _), rows = draw_inputs(0), np.array(rows)
    K, path = KERNEL(X), SpectralPath(GramMatrix(KERNEL, X))
    inverse = np.linalg.inv(K + lam * np.eye(12))
    for solver in (path.get_solver(lam), path.factorize(lam)):
        assert_allclose(solver.compute_posterior_variance(), np.diag(K - K @ inverse @ K), **CLOSE)
        block = solver.compute_inverse_block(rows)
        assert_allclose(lam * block, lam * inverse[np.ix_(rows, rows)], **CLOSE)
