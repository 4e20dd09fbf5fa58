"""The time that `verify` takes on standard PyMC models, both correct and faulty."""

import numpy as np
import pymc as pm
from scipy import stats
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from benchmarks.harness import call_in_subprocess, print_result, read_memory_bytes, time_call
from benchmarks.problems import build_hyperprior_model, build_latent_model, make_matern_problem
from gpstudy import verify


def measure_hsgp(n, hyperpriors):
    """Return the seconds, the peak memory in GB and the verdict, for 200 basis functions."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n, 1))
    y = np.sin(4 * X[:, 0]) + 3 * rng.normal(size=n)
    with pm.Model() as model:
        ell = pm.LogNormal("ell", 0, 0.2) if hyperpriors else 1.0
        gp = pm.gp.HSGP([200], c=4, cov_func=pm.gp.cov.Matern32(1, ls=ell))
        pm.Normal("y", gp.prior("f", X), 3, observed=y)

    def make_intended(ell=1.0):
        return gs.Problem(X, Matern(ell, nu=1.5), 1, 3, y)

    seconds, result = time_call(verify, model, make_intended if hyperpriors else make_intended())
    detail = f"{result.verdict}, gap {result.gap:.2g}, cause {result.cause}"
    return seconds, read_memory_bytes() / 1e9, detail


def measure_counts(X):
    """Return the seconds for a negative binomial model with four hyperparameters."""
    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(6 * X[:, 0])))
    with pm.Model() as model:
        kernel = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.Matern32(1, pm.Gamma("ell", 2, 4))
        mean = pm.math.exp(pm.Normal("a", 0, 3) + pm.gp.Latent(cov_func=kernel).prior("f", X))
        pm.NegativeBinomial("y", mean, pm.Gamma("alpha", 2, 0.1), observed=y)

    def make_intended(ell, eta):
        return gs.Problem(X, Matern(ell, nu=1.5), eta, None, y)

    def likelihood(f, a, alpha):
        return stats.nbinom(alpha, alpha / (alpha + np.exp(a + f)))

    seconds, result = time_call(lambda: verify(model, make_intended, likelihood=likelihood))
    assert result.verdict == "pass", result
    return seconds


def run_benchmark(options):
    verify("latent", make_matern_problem(20))
    for n, limit in {200: 5, 2000: 20}.items():
        problem = make_matern_problem(n)
        for name, intended, sigma, expected_cause in [
            ("a correct model", problem, None, None),
            ("a variance for an sd", problem, 0.01, "variance-for-sd"),
            (
                "an incorrect length scale",
                problem.replace(kernel=problem.kernel.clone_with_theta([-1.3])),
                None,
                "length",
            ),
        ]:
            seconds, result = time_call(
                verify, build_latent_model(problem, sigma), intended.replace(X=intended.X)
            )
            assert result.cause == expected_cause, result
            assert result.verdict == ("fail" if expected_cause else "pass"), result
            print_result(f"{name} at n = {n:,}, s", seconds, f"gap {result.gap:.2g}", at_most=limit)
    problem = make_matern_problem(200)
    for form in ("marginal", "latent"):
        for name, amplitude_power in {"correct": 2, "with ρ unsquared": 1}.items():
            seconds, result = time_call(
                verify, *build_hyperprior_model(problem.X, problem.y, form, amplitude_power)
            )
            assert result.cause == (None if amplitude_power == 2 else "rho-not-squared"), result
            print_result(f"hyperpriors at n = 200: {form}, {name}, s", seconds, at_most=5)
    print_result("hyperpriors at n = 200: counts, s", measure_counts(problem.X), at_most=5)
    model = build_hyperprior_model(problem.X, problem.y)[0]
    print_result("hyperpriors against one Problem, s", time_call(verify, model, problem)[0])
    print_result("describe, s", time_call(gs.describe, model, problem.X)[0])
    for name, hyperpriors in {"fixed": False, "with a prior on its length": True}.items():
        seconds, peak_memory, detail = call_in_subprocess(measure_hsgp, 100_000, hyperpriors)
        print_result(f"an HSGP at n = 100,000, {name}, s", seconds, detail, at_most=30)
        print_result("  peak memory, GB", peak_memory, at_most=2)
