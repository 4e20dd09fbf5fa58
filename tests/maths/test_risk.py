import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern
from sklearn.kernel_ridge import KernelRidge

import gpstudy as gs
from gpstudy.core import limits
from gpstudy.maths.solvers import spectral

X_TEST = [0.25, 0.8]


def test_risk_matches_reference_values(reference):
    lam = [0.01, reference.lam, 1]
    training, test = gs.expected_risk(reference, lam), gs.expected_risk(reference, lam, X_TEST)
    assert_allclose(training.bias2, [0.000455935243646, 0.0138626026704, 0.3563905633481], 1e-10)
    assert_allclose(
        training["variance"], [0.1266622741536, 0.1008312934488, 0.03212619097922], 1e-10
    )
    assert_allclose(test.bias2, [0.4299302510398, 0.4392788318396, 0.7339613764656], 1e-10)
    assert_allclose(test["variance"], [0.1022548926493, 0.08478588379043, 0.02658266750513], 1e-10)


def test_posterior_matches_reference_values(reference):
    mean = [
        0.3842552708004,
        0.6271324039525,
        0.6271324039525,
        -0.1893853091756,
        -0.9969234759924,
        0.343720470571,
    ]
    sd = [
        0.3497938790541,
        0.2606533136677,
        0.2606533136677,
        0.3720538614581,
        0.3785494808026,
        0.3849721208063,
    ]
    assert_allclose(gs.exact_posterior(reference), [mean, sd], 1e-10)


@pytest.mark.parametrize("sigma", [0.3, 30])
def test_posterior_matches_scikit_learn(problem, sigma):
    kernel = ConstantKernel(problem.rho**2) * problem.kernel
    sklearn_fit = GaussianProcessRegressor(kernel, alpha=sigma**2, optimizer=None).fit(
        problem.X, problem.y
    )
    expected = sklearn_fit.predict(problem.with_inputs(X_TEST), return_std=True)
    assert_allclose(gs.exact_posterior(problem.replace(sigma=sigma), X_TEST), expected, atol=1e-11)


@pytest.mark.parametrize("X_test", [None, X_TEST])
def test_both_solvers_match_scikit_learn_over_seven_decades(problem, X_test):
    ridges = np.logspace(-5, 2, 8)
    cross = problem.K if X_test is None else problem.gram(X_test, problem.X)
    for lam, along_path in zip(ridges, gs.krr_path(problem, ridges, X_test), strict=True):
        expected = (
            KernelRidge(lam, kernel="precomputed").fit(problem.K.copy(), problem.y).predict(cross)
        )
        atol = 1e-14 * problem.gram_matrix.norm / min(lam, 1)
        assert_allclose(along_path, expected, atol=atol)
        assert_allclose(gs.krr(problem, lam, X_test), expected, atol=atol)


@pytest.mark.parametrize("X_test", [None, X_TEST])
def test_risk_of_fixed_truth_matches_smoother_matrix(problem, X_test):
    X_eval = problem.X if X_test is None else problem.validate_inputs(X_test)
    smoother = problem.gram(X_eval, problem.X) @ np.linalg.inv(problem.K + 0.2 * np.eye(problem.n))
    risk = gs.expected_risk(problem, 0.2, X_test, np.cos)
    assert_allclose(risk.bias2, np.mean((smoother @ np.cos(problem.X) - np.cos(X_eval)) ** 2), 1e-9)
    assert_allclose(risk["variance"], problem.sigma**2 * np.sum(smoother**2) / len(X_eval), 1e-9)
    assert risk.equals(gs.expected_risk(problem, 0.2, X_test, np.cos(problem.with_inputs(X_test))))


def test_truth_without_values_at_test_inputs_is_refused(problem):
    with pytest.raises(ValueError, match=r"^f .* 42 values"):
        gs.expected_risk(problem, X_test=X_TEST, f=problem.y)


@pytest.mark.parametrize("lam", [-1, np.nan, [], [[1.0]], 1e-30])
def test_error_for_invalid_ridge_names_the_argument(problem, lam):
    with pytest.raises(ValueError, match=r"^lam "):
        gs.expected_risk(problem, lam)


def test_repeated_inputs_need_no_jitter():
    problem = gs.Problem([0, 0, 1], RBF(1e-3), 1, 1e-3, [0, 1, 2])
    lam = problem.lam
    assert_allclose(gs.krr(problem), [1 / (2 + lam), 1 / (2 + lam), 2 / (1 + lam)], 1e-9)


def test_risk_is_accurate_for_close_inputs_and_smooth_kernel():
    problem = gs.Problem(np.linspace(0, 0.1, 200), RBF(1), 1.3, 0.1)
    trace = np.trace(np.linalg.solve(problem.K + problem.lam * np.eye(200), problem.K))
    assert_allclose(gs.expected_risk(problem).risk, 0.01 * trace / 200, 1e-9)


def test_risk_of_one_input_matches_closed_form():
    assert_allclose(gs.expected_risk(gs.Problem([3.0], RBF(), 2, 1)).risk, 0.8)


def test_constant_column_does_not_change_risk():
    plain, padded = (gs.Problem(X, RBF(), 2, 1) for X in ([0, 1], [[0, 7], [1, 7]]))
    assert_allclose(gs.expected_risk(padded).risk, gs.expected_risk(plain).risk)


def test_risk_at_tiny_noise_matches_mpmath():
    x, z = np.linspace(0, 1, 10), 0.55
    problem = gs.Problem(x, DotProduct(1) ** 2, 1, 1e-5)
    with mp.workdps(50):
        K = mp.matrix([[(1 + mp.mpf(a) * b) ** 2 for b in x] for a in x])
        k = mp.matrix([(1 + mp.mpf(a) * z) ** 2 for a in x])
        exact = float((1 + mp.mpf(z) ** 2) ** 2 - (k.T * (K + 1e-10 * mp.eye(10)) ** -1 * k)[0])
    risk = gs.expected_risk(problem, X_test=[z])
    assert risk.bias2 >= 0
    assert_allclose(risk.risk, exact, rtol=10 * 2.2e-16 * problem.gram_matrix.norm / problem.lam)
    with pytest.raises(ValueError, match="too small for double precision"):
        gs.expected_risk(problem.replace(X=100 * x))


@given(
    st.lists(st.floats(-3, 3), min_size=1, max_size=12),
    st.sampled_from([RBF(0.7), Matern(0.5, nu=0.5), DotProduct(1)]),
    st.floats(0.05, 5),
    st.floats(1e-6, 1e6),
    st.sampled_from([None, X_TEST]),
)
def test_risk_is_minimal_at_bayes_ridge_and_quadratic_in_scale(X, kernel, sigma, scale, X_test):
    problem = gs.Problem(X, kernel, 1.3, sigma)
    lam = problem.lam * np.array([1, 0.1, 0.8, 1.25, 10])
    risk = gs.expected_risk(problem, lam, X_test).risk.values
    assert risk[0] <= risk.min() * (1 + 1e-9)
    scaled = problem.replace(rho=1.3 * scale, sigma=sigma * scale)
    assert_allclose(gs.expected_risk(scaled, lam, X_test).risk, scale**2 * risk, 1e-9)


def test_learning_curve_is_the_risk_of_each_prefix(problem):
    curve = gs.learning_curve(problem, X_TEST).risk
    for n in (1, 2, 17, 40):
        prefix = problem.replace(X=problem.X[:n], y=None)
        assert_allclose(curve.sel(n=n), gs.expected_risk(prefix, X_test=X_TEST).risk[0], 1e-10)


def test_posterior_mean_is_accurate_at_huge_noise(problem):
    noisy = problem.replace(sigma=1e12)
    assert_allclose(gs.krr(noisy), problem.K @ problem.y / noisy.lam, 1e-12)


def test_bias_of_fixed_truth_sums_over_blocks(monkeypatch):
    monkeypatch.setattr(
        spectral, "split_into_blocks", lambda rows, width: limits.split_into_blocks(rows, 1, 2)
    )
    X = np.linspace(0, 1, 12)
    problem = gs.Problem(X, Matern(0.2, nu=0.5), 1.3, 0.3)
    X_test = np.linspace(0.05, 0.9, 5)
    weights = np.linalg.solve(problem.K + 0.1 * np.eye(12), problem.gram(X, X_test))
    risk = gs.expected_risk(problem, 0.1, X_test, f=np.cos(5 * np.append(X, X_test)))
    assert_allclose(risk.bias2, np.square(np.cos(5 * X) @ weights - np.cos(5 * X_test)).mean())


def test_posterior_sd_equals_prior_sd_at_huge_noise(problem):
    # The data reduce the variance by a fraction of about ‖K‖ρ²/σ², which is below rounding.
    assert_allclose(gs.exact_posterior(problem.replace(sigma=1e9)).sd, 1.3, rtol=1e-12)


def test_krr_path_above_size_limit_is_refused(problem):
    with pytest.raises(gs.InputError, match="limited to 4 GB"):
        gs.krr_path(problem, np.ones(10**5), np.zeros(10**4))
