"""`predict_learning_curve` against scikit-learn on real splits, and against direct inversion."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, ShuffleSplit, cross_val_score

import gpstudy as gs
from gpstudy.core.threads import limit_blas_threads
from gpstudy.maths.held_out import predict_learning_curve

X, Y = load_diabetes(return_X_y=True)
X, Y = X[:240] / X.std(axis=0), Y[:240] - Y.mean()
SMALL = gs.Problem(X[:30], Matern(5.0), 60, 54, Y[:30])
REPEATED = SMALL.replace(X=np.repeat(X[:15], 2, axis=0))


def measure_error(estimator, inputs, y, splits):
    with limit_blas_threads():
        scores = cross_val_score(estimator, inputs, y, cv=splits, scoring="neg_mean_squared_error")
    return -scores.mean()


def create_splits(n):
    return ShuffleSplit(40, train_size=n, test_size=len(Y) - n, random_state=0)


@pytest.mark.parametrize("n", [50, 160])
@pytest.mark.parametrize(
    ("inputs", "kernel", "lam"),
    [(X, RBF(5.0), 0.8), (X, Matern(5.0), 0), (X[:, 2:4].round(), RBF(2.0), 0.8)],
    ids=["ridge", "interpolation", "repeated inputs"],
)
def test_prediction_matches_scikit_learn_on_random_splits(inputs, kernel, lam, n):
    problem = gs.Problem(inputs, kernel, 1, None, Y)
    estimator = KernelRidge(alpha=lam, kernel="precomputed")
    expected = measure_error(estimator, problem.K, Y, create_splits(n))
    # The MCSE of 40 splits is up to 2%, and the approximation's median miss is 2%.
    assert predict_learning_curve(problem, n, lam).risk.item() == pytest.approx(expected, rel=0.1)


def test_zero_ridge_above_the_rank_matches_least_squares():
    problem = gs.Problem(X[:, :4], DotProduct(0), 1, None, Y)
    expected = measure_error(LinearRegression(fit_intercept=False), problem.X, Y, create_splits(60))
    assert predict_learning_curve(problem, 60, 0).risk.item() == pytest.approx(expected, rel=0.05)


def test_zero_ridge_is_the_limit_of_small_ridges_and_infinite_at_the_rank():
    problem = gs.Problem(X[:, :4], DotProduct(0), 1, None, Y)
    risk = predict_learning_curve(problem, [2, 4, 9, 240], [0, 1e-7]).risk
    assert risk.sel(lam=0, n=4) == np.inf
    np.testing.assert_allclose(*risk.drop_sel(n=4).values, rtol=1e-5)


@pytest.mark.parametrize("lam", [0, 0.5])
def test_prediction_at_all_rows_is_the_leave_one_out_error(lam):
    estimator = KernelRidge(alpha=lam, kernel="precomputed")
    expected = measure_error(estimator, SMALL.K, SMALL.y, LeaveOneOut())
    assert predict_learning_curve(SMALL, 30, lam).risk.item() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("problem", [SMALL, REPEATED], ids=["distinct", "repeated"])
@pytest.mark.parametrize("lam", [0, 0.3, 100])
def test_prediction_matches_the_formula_by_direct_inversion(problem, lam):
    n, row_count, K = 12, problem.n, problem.K

    def invert_gram(ridge):
        return np.linalg.inv(K + ridge * np.eye(row_count))

    ridge = optimize.brentq(
        lambda ridge: np.trace((K + lam * np.eye(row_count)) @ invert_gram(ridge)) - n, 1e-6, 1e4
    )
    R = invert_gram(ridge)
    gamma = 1 - np.trace(R) ** 2 / (row_count * np.trace(R @ R))
    leave_one_out = np.mean((R @ problem.y / np.diag(R)) ** 2)
    expected = leave_one_out * (1 - gamma) / (1 - gamma * row_count / n)
    curve = predict_learning_curve(problem, n, lam)
    assert curve.effective_ridge.item() == pytest.approx(ridge, rel=1e-8)
    assert curve.risk.item() == pytest.approx(expected, rel=1e-8)


def test_sequence_of_ridges_adds_a_dimension_and_keeps_the_order():
    risk = predict_learning_curve(SMALL, [20, 5], [1.0, SMALL.lam]).risk
    assert risk.dims == ("lam", "n")
    assert risk.n.values.tolist() == [20, 5]
    np.testing.assert_allclose(risk[1], predict_learning_curve(SMALL, [20, 5]).risk)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.floats(0.01, 100), st.floats(-1e3, 1e3), st.permutations(range(30)))
def test_risk_scales_with_y_and_ignores_row_order_and_mean(n, scale, slope, order):
    inputs = SMALL.X[order]
    y = scale * SMALL.y[order] + slope * inputs[:, 0]
    changed = SMALL.replace(X=inputs, y=y, mean=lambda X: slope * X[:, 0])
    expected = scale**2 * predict_learning_curve(SMALL, n).risk.item()
    assert predict_learning_curve(changed, n).risk.item() == pytest.approx(expected, rel=1e-7)


def test_zero_ridge_is_refused_only_at_sizes_beyond_double_precision():
    problem = SMALL.replace(X=np.linspace(0, 1, 30), kernel=RBF(1.0))
    assert np.isfinite(predict_learning_curve(problem, 3, 0).risk.item())
    with pytest.raises(gs.InputError, match="at n = 20, lam = 0 is beyond double precision"):
        predict_learning_curve(problem, [3, 20], 0)


@pytest.mark.parametrize(
    ("problem", "sizes", "lam", "message"),
    [
        (SMALL, [10, 31], None, "sizes: expected integers from 1 to the problem's 30 rows, got 31"),
        (SMALL, [0.5], None, "sizes: expected integers .* got 0.5"),
        (SMALL, [0], None, "sizes"),
        (SMALL, [], None, "sizes"),
        (SMALL, [[5]], None, "sizes"),
        (SMALL, 5, -1, "lam"),
        (SMALL, 30, 1e-20, "lam = 1e-20 is too small for double precision at n = 30"),
        (SMALL, [5] * 1000, [1] * 101, "at most 100,000 pairs, got 101,000"),
        (SMALL.replace(y=None), 5, None, "y is needed"),
        (SMALL.replace(sigma=None), 5, None, "sigma must be one number"),
        (SMALL.replace(X=np.arange(12_001), y=np.zeros(12_001)), 5, None, "2 to 12,000 rows"),
        (REPEATED, 15, 0, "expected sizes below the 15 distinct inputs, got 15"),
        (X, 5, None, "problem must be a gs.Problem"),
    ],
)
def test_invalid_argument_is_refused(problem, sizes, lam, message):
    with pytest.raises(gs.InputError, match=message):
        predict_learning_curve(problem, sizes, lam)
