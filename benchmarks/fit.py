"""`gs.KernelRidge` against scikit-learn's GP regressor and its grid search."""

import warnings

import numpy as np
from sklearn.datasets import make_friedman1, make_friedman3
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold

import gpstudy as gs
from benchmarks.harness import print_result, time_call, time_median


def compare_tuning(name, X, y):
    kernel = sk.ConstantKernel() * sk.Matern(np.ones(X.shape[1]), nu=2.5) + sk.WhiteKernel(0.1)
    default_seconds, _ = time_call(gs.KernelRidge().fit, X, y)
    seconds, fit = time_call(gs.KernelRidge(criterion="marginal").fit, X, y)
    with warnings.catch_warnings(action="ignore"):
        baseline_seconds, baseline = time_call(
            GaussianProcessRegressor(kernel, normalize_y=True).fit, (X - X.mean(0)) / X.std(0), y
        )
    likelihood_difference = fit.log_marginal_likelihood_ - (
        baseline.log_marginal_likelihood_value_ - len(y) * np.log(y.std())
    )
    detail = f"{seconds:.2f} s against {baseline_seconds:.1f} s"
    detail += f"; log likelihood {likelihood_difference:+.4f}"
    print_result(
        f"fit {name}, speed-up",
        baseline_seconds / default_seconds,
        f"{default_seconds:.2f} s",
        at_least=2,
    )
    print_result("  by marginal likelihood alone", baseline_seconds / seconds, detail, at_least=2)
    assert likelihood_difference > -0.01, f"log likelihood differs by {likelihood_difference}"
    return fit


def compare_ridge_search(name, X, y, kernel):
    ridges, folds = np.logspace(-5, 1, 40), KFold(5, shuffle=True, random_state=0)
    model = gs.KernelRidge(kernel, criterion="loo", ridges=ridges)
    search = GridSearchCV(
        KernelRidge(kernel="precomputed"),
        {"alpha": ridges},
        cv=folds,
        scoring="neg_mean_squared_error",
    )
    seconds, fit = time_median(lambda: model.fit(X, y))
    baseline_seconds, baseline = time_call(lambda: search.fit(kernel(X), y - y.mean()))
    rmse_ratio = fit.loo_path_[baseline.best_index_] / fit.loo_rmse_
    assert rmse_ratio < 1.02, f"expected equally good ridges, got an RMSE ratio of {rmse_ratio}"
    print_result(
        f"40 ridges on {name}, speed-up",
        baseline_seconds / seconds,
        f"{seconds:.2f} s against {baseline_seconds:.1f} s",
        at_least=30,
    )


def time_cross_validation():
    X, y = make_friedman1(200, noise=1, random_state=0)
    seconds, _ = time_median(lambda: gs.KernelRidge().fit(X, y).cv_rmse_)
    print_result("fit 200 × 10 with its validation, seconds", seconds, at_most=3)


def make_sine_data(n):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, 1))
    return X, np.sin(12 * X[:, 0]) + 0.3 * rng.normal(size=n)


def check_mauna_loa(path):
    table = gs.read_table(path, "value")
    kernel = (
        34.4**2 * sk.RBF(41.8)
        + 3.27**2 * sk.RBF(180) * sk.ExpSineSquared(1.44, 1)
        + 0.446**2 * sk.RationalQuadratic(0.957, 17.7)
        + 0.197**2 * sk.RBF(0.138)
    )
    value = (
        gs.KernelRidge(kernel, rho=1, sigma=0.0336**0.5)
        .fit(table.X, table.y)
        .log_marginal_likelihood_
    )
    print_result(
        "Mauna Loa: distance from the published −83.214",
        abs(value + 83.214),
        f"{value:.5f}",
        at_most=1e-3,
    )


def run_benchmark(options):
    if options.co2:
        check_mauna_loa(options.co2)
    tables = {name: table for name, table in options.tables.items() if len(table[1]) >= 1000}
    time_cross_validation()
    compare_tuning("one input, 1,000 rows", *make_sine_data(1000))
    tables["Friedman 1, 2,000 × 10"] = make_friedman1(2000, noise=1, random_state=0)
    tables["Friedman 3, 3,000 × 4"] = make_friedman3(3000, noise=0.1, random_state=0)
    for name, (X, y) in tables.items():
        compare_ridge_search(name, X, y, compare_tuning(name, X, y).kernel_)
