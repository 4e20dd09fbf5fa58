"""`simulate_risk` and `learning_curve` against scikit-learn and himalaya."""

import numpy as np
import pymc as pm
from himalaya.kernel_ridge._random_search import _decompose_kernel_ridge
from scipy import linalg
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.kernel_ridge import KernelRidge

from benchmarks.harness import print_result, time_call, time_median
from benchmarks.problems import build_latent_model, make_matern_problem
from gpstudy import learning_curve, simulate_risk

REPLICATE_COUNT = 2000


def sample_baseline_prior(problem):
    prior = pm.sample_prior_predictive(
        REPLICATE_COUNT, model=build_latent_model(problem), var_names=["f", "y"], random_seed=0
    )
    return (
        prior["prior"]["f"].values[0].T,
        prior["prior_predictive"]["y"].values[0].T,
        problem.kernel(problem.X),
    )


def compute_sklearn_losses(f, y, K, ridges):
    """Fit all replicates at once on a precomputed kernel. The residual is λ times the weights."""
    fits = (KernelRidge(lam, kernel="precomputed").fit(K, y) for lam in ridges)
    return np.array([np.mean((y - fit.alpha * fit.dual_coef_ - f) ** 2, axis=0) for fit in fits])


def compute_himalaya_losses(f, y, K, ridges):
    """Use one decomposition for all ridges, through himalaya's cross-validation helper.

    Its public solver decomposes K again for each ridge.
    """
    steps = _decompose_kernel_ridge(K, ridges, Ktest=K, n_alphas_batch=1)
    return np.array([np.mean((smoother[0] @ y - f) ** 2, axis=0) for smoother, _ in steps])


def compare_ridge_sweep(max_n=2000):
    # Warm up at another size, so that any size-specific compilation is included in the timing.
    simulate_risk(make_matern_problem(50))
    sample_baseline_prior(make_matern_problem(50))
    # Timings vary by a third, so take the median of five calls, each the first at its size.
    times = []
    for n in range(max_n - 4, max_n + 1):
        problem = make_matern_problem(n)
        ridges = problem.lam * np.logspace(-1, 3, 40)
        seconds, risk = time_call(simulate_risk, problem, ridges, replicates=REPLICATE_COUNT)
        times.append(seconds)
    median_seconds = np.median(times)
    sampling_seconds, draws = time_call(sample_baseline_prior, problem)
    baseline_seconds = {}
    for name, solve in {
        "scikit-learn": compute_sklearn_losses,
        "himalaya": compute_himalaya_losses,
    }.items():
        seconds, losses = time_call(solve, *draws, ridges)
        assert (abs(losses.mean(axis=1) - risk.estimate) < 5 * np.sqrt(2) * risk.mcse).all()
        baseline_seconds[name] = sampling_seconds + seconds
    lapack_seconds = time_median(lambda: linalg.eigh(problem.K, driver="evd"))[0]
    baselines_text = "; ".join(
        f"{name} {seconds:.1f} s" for name, seconds in baseline_seconds.items()
    )
    times_text = ", ".join(f"{seconds:.2f}" for seconds in times)
    detail = (
        f"{median_seconds:.2f} s, the median of {times_text}; "
        f"eigh alone {lapack_seconds:.2f} s; {baselines_text}"
    )
    print_result(
        "simulate_risk, speed-up over the faster baseline",
        min(baseline_seconds.values()) / median_seconds,
        detail,
        at_least=20,
    )


def compare_learning_curve(input_count, n=4000):
    """One input selects the state-space solver, and more select the dense one."""
    X, X_test = np.split(np.random.default_rng(1).uniform(size=(n + 1000, input_count)), [n])
    problem = make_matern_problem(n).replace(X=X)
    sizes = np.linspace(0, n, 31)[1:].astype(int)

    def compute_baseline_curve():
        model = GaussianProcessRegressor(
            problem.rho**2 * problem.kernel, alpha=problem.sigma**2, optimizer=None
        )
        sds = [
            model.fit(X[:size], problem.y[:size]).predict(X_test, return_std=True)[1]
            for size in sizes
        ]
        return np.mean(np.square(sds), axis=1)

    median_seconds, result = time_median(
        lambda: learning_curve(problem.replace(X=problem.X), X_test)
    )
    baseline_seconds, expected = time_call(compute_baseline_curve)
    np.testing.assert_allclose(result.risk.sel(n=sizes), expected, rtol=1e-6)
    A, B = problem.K + problem.lam * np.eye(n), problem.gram(problem.X, X_test)
    lapack_seconds = time_median(
        lambda: linalg.solve_triangular(
            linalg.cholesky(A, check_finite=False), B, check_finite=False
        )
    )[0]
    detail = (
        f"{median_seconds:.2f} s, Cholesky and solve alone {lapack_seconds:.2f} s; "
        f"scikit-learn {baseline_seconds:.1f} s"
    )
    name = f"learning_curve, d = {input_count}, speed-up"
    print_result(name, baseline_seconds / median_seconds, detail, at_least=8)


def run_benchmark(options):
    compare_ridge_sweep()
    compare_learning_curve(input_count=1)
    compare_learning_curve(input_count=3)
