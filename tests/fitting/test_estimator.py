"""`gs.KernelRidge` against scikit-learn and direct computation, and its argument validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, ExpSineSquared, WhiteKernel

import gpstudy as gs
from gpstudy.fitting.report.fit_summary import compute_coverage, estimate_decay
from gpstudy.fitting.tuning import model_selection, tuner
from gpstudy.maths.solvers import selection


def make_table(n=80, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, 2))
    return X, 5 + np.sin(6 * X[:, 0]) + X[:, 1] ** 2 + 0.1 * rng.normal(size=n)


def test_estimator_passes_all_scikit_learn_checks(spawn, monkeypatch):
    # The array API check runs only if this is set before SciPy loads.
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    code = (
        "import gpstudy; from sklearn.utils.estimator_checks import check_estimator;"
        "print({check['status'] for check in check_estimator(gpstudy.KernelRidge())})"
    )
    assert spawn("-c", code).communicate()[0] == "{'passed'}\n"


@pytest.mark.parametrize("kernel", ["matern32", "matern52", "rbf"])
def test_marginal_likelihood_maximum_matches_scikit_learn(kernel):
    X, y = make_table()
    fit = gs.KernelRidge(kernel, criterion="marginal").fit(X, y)
    start = ConstantKernel() * fit.kernel_.clone_with_theta([0, 0]) + WhiteKernel(0.1)
    reference = GaussianProcessRegressor(start).fit(X, y - y.mean())
    assert fit.log_marginal_likelihood_ == pytest.approx(
        reference.log_marginal_likelihood_value_, abs=1e-4
    )


def test_kernel_object_is_used_unchanged():
    (X, y), new = make_table(), make_table(5, 1)[0]
    X, new, kernel = X[:, :1], new[:, :1], 3 * RBF(2) * ExpSineSquared(1.4, 1) + RBF(0.2)
    fit = gs.KernelRidge(kernel, rho=1, sigma=0.2).fit(X, y)
    reference = GaussianProcessRegressor(kernel, alpha=0.04, optimizer=None).fit(X, y - y.mean())
    assert fit.log_marginal_likelihood_ == pytest.approx(reference.log_marginal_likelihood_value_)
    mean, sd = reference.predict(new, return_std=True)
    assert_allclose(fit.predict(new, return_std=True), [mean + y.mean(), sd], 1e-8)


def test_leave_one_out_matches_refitting():
    X, y = make_table(20)
    fit = gs.KernelRidge("rbf", 0.4, criterion="loo", ridges=np.logspace(-4, 1, 12)).fit(X, y)
    centred, errors = y - y.mean(), []
    for lam in fit.ridges_:
        others = [
            gs.Problem(np.delete(X, i, 0), RBF(0.4), 1, 1, np.delete(centred, i)) for i in range(20)
        ]
        errors.append([centred[i] - gs.krr(p, lam, X[[i]])[0] for i, p in enumerate(others)])
    rmse = np.sqrt(np.mean(np.square(errors), axis=1))
    assert_allclose(fit.loo_path_, rmse, 1e-8)
    assert fit.lam_ == fit.ridges_[np.argmin(rmse)]


def test_fit_is_invariant_to_units_and_offsets():
    X, y = make_table()
    rescaled = X * [1e4, 1e-3] + [1.7e9, 0]
    plain, scaled = gs.KernelRidge().fit(X, y), gs.KernelRidge().fit(rescaled, 1e6 * y - 3e9)
    assert_allclose(
        (scaled.predict(rescaled) + 3e9) / 1e6, plain.predict(X), atol=1e-3 * plain.sigma_
    )


def test_constant_target_is_reproduced_and_constant_input_is_ignored():
    X, y = make_table()
    assert_allclose(gs.KernelRidge().fit(X, np.full(80, 3.0)).predict(X), 3)
    padded = np.column_stack([X, np.full(80, 0.1)])
    assert_allclose(
        gs.KernelRidge().fit(padded, y).loo_rmse_, gs.KernelRidge().fit(X, y).loo_rmse_, 1e-3
    )


@pytest.mark.parametrize(("criterion", "tolerance"), [("marginal", 1e-3), ("auto", 0.1)])
def test_randomly_alternating_target_is_fitted_as_noise(criterion, tolerance):
    y = np.random.default_rng(0).normal(size=40)
    y[1::2] = -y[::2]
    fit = gs.KernelRidge(criterion=criterion).fit(np.arange(40.0)[:, None], y)
    assert fit.sigma_ == pytest.approx(y.std(), rel=tolerance)


def test_large_table_is_approximated_with_a_note(monkeypatch):
    (X, y), new = make_table(600), make_table(50, 1)[0]
    exact = gs.KernelRidge("rbf", 0.5, rho=1, sigma=0.1).fit(X, y)
    monkeypatch.setattr(selection, "EXACT_PATH_ROWS", 300)
    monkeypatch.setattr(tuner, "MAX_TUNING_ROWS", 200)
    low_rank = gs.KernelRidge("rbf", 0.5, rho=1, sigma=0.1).fit(X, y)
    assert exact.approximations_ == []
    assert len(low_rank.eigenvalues_) < 100
    mean, sd = exact.predict(new, return_std=True)
    assert (
        np.abs(np.subtract(low_rank.predict(new, return_std=True), [mean, sd])) < 0.1 * sd
    ).all()
    assert low_rank.loo_rmse_ == pytest.approx(exact.loo_rmse_, rel=1e-3)
    assert low_rank.log_marginal_likelihood_ == pytest.approx(
        exact.log_marginal_likelihood_, abs=0.5
    )
    monkeypatch.setattr(model_selection, "MAX_COMPARED_ROWS", 200)
    assert "nearest neighbours" in gs.KernelRidge().fit(X, y).approximations_[0]


@pytest.mark.parametrize(
    "options",
    [
        {"rho": -1},
        {"sigma": 0},
        {"lengthscale": [1, 2, 3]},
        {"kernel": "x"},
        {"criterion": "x"},
        {"criterion": ["auto"]},
        {"log_y": "yes"},
        {"period": 1},
        {"period": {5: 1}},
        {"period": {0: -1}},
    ],
)
def test_error_names_the_invalid_option(options):
    with pytest.raises(gs.InputError, match=f"^(unknown )?{next(iter(options))} "):
        gs.KernelRidge(**options).fit(*make_table(10))


def test_coverage_detects_incorrect_noise_level():
    X, y = make_table(300)
    narrow, correct, wide = (
        compute_coverage(gs.KernelRidge("rbf", 0.5, 1, sigma).fit(X, y).assessment_)
        for sigma in (0.05, 0.1, 0.2)
    )
    assert narrow.is_too_narrow.all()
    assert (correct.observed >= correct.low).all()
    assert (correct.observed <= correct.high).all()
    assert (wide.observed > wide.high).all()


def test_decay_exponent_matches_known_spectrum():
    X = (np.arange(200)[:, None] + 0.5) / 200
    fit = gs.KernelRidge(gs.PowerLawKernel(3, 200), rho=1, sigma=0.1).fit(X, X[:, 0])
    assert estimate_decay(fit).exponent == pytest.approx(3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": np.arange(10.0)}, "one column per input"),
        ({"X": np.full((10, 2), np.nan)}, "NaN"),
        ({"X": [[{}, 1]] * 10}, "must be a string or a real number"),
        ({"X": [["a", 1]] * 10}, "could not convert"),
        ({"X": None}, "X"),
        ({"y": np.arange(9)}, "inconsistent numbers"),
        ({"y": ["a"] * 10}, "could not convert"),
        ({"groups": [1] * 10}, "one unit"),
        ({"groups": [1, 2]}, "one per row"),
        ({"groups": [1, 2, None] + [3] * 7}, "missing"),
        ({"noise": np.zeros(10)}, "^noise must be positive"),
        ({"time": np.ones(10)}, "same in every row"),
    ],
)
def test_invalid_data_raise_one_line_error(changes, message):
    X, y = make_table(10)
    with pytest.raises(gs.InputError, match=message) as error:
        gs.KernelRidge().fit(**{"X": X, "y": y} | changes)
    assert "\n" not in str(error.value)


def test_third_positional_argument_is_rejected():
    with pytest.raises(TypeError, match="positional"):
        gs.KernelRidge().fit(*make_table(10), np.ones(10))


def test_invalid_interval_arguments_and_negative_log_target_raise():
    X, y = make_table(10)
    fit = gs.KernelRidge().fit(X, y)
    for request in [{"level": 90}, {"noise": 0.1}, {"X": X[:, :1]}]:
        with pytest.raises(gs.InputError):
            fit.predict_interval(**{"X": X} | request)
    with pytest.raises(gs.InputError, match="positive target"):
        gs.KernelRidge(log_y=True).fit(X, -y)


def test_fully_specified_model_keeps_its_own_intervals():
    X, y = make_table(30)
    X, y, new = np.vstack([X, X[:3]]), np.append(y, y[:3]), make_table(5, 1)[0] + 1
    fit = gs.KernelRidge("rbf", 0.4, rho=2, sigma=0.3).fit(X, y)
    reference = GaussianProcessRegressor(4 * RBF(0.4), alpha=0.09, optimizer=None).fit(
        X, y - y.mean()
    )
    mean, sd = reference.predict(new, return_std=True)
    half_width = 1.6448536 * np.hypot(sd, 0.3)
    assert_allclose(fit.predict_interval(new), y.mean() + mean + [-half_width, half_width], 1e-7)
