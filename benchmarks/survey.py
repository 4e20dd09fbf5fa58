"""Timings of the remaining public functions and commands, at a typical size and larger ones.

To run one part: python -m benchmarks.survey functions, or ... commands.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from sklearn.datasets import make_friedman1

import gpstudy as gs
from benchmarks.harness import time_call, time_command
from benchmarks.problems import LENGTHSCALE, build_hyperprior_model, make_matern_problem

X_TEST, RIDGES = np.linspace(0, 1, 200), np.logspace(-3, 1, 40)


def verify_poisson_model(problem):
    counts = np.random.default_rng(0).poisson(np.exp(problem.y))
    covariance = problem.rho**2 * pm.gp.cov.Matern32(1, ls=LENGTHSCALE)
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=covariance).prior("f", problem.X)
        pm.Poisson("y", pm.math.exp(f), observed=counts)
    intended = problem.replace(sigma=None, y=counts)
    result = gs.verify(model, intended, likelihood=lambda f: stats.poisson(np.exp(f)))
    assert result.verdict == "pass", result


def build_latent_hyperprior_model(problem):
    return build_hyperprior_model(problem.X, problem.y, "latent")[0]


FUNCTIONS = {
    "krr": gs.krr,
    "krr_path": lambda problem: gs.krr_path(problem, RIDGES),
    "exact_posterior": gs.exact_posterior,
    "expected_risk": lambda problem: gs.expected_risk(problem, RIDGES),
    "expected_risk at X_test": lambda problem: gs.expected_risk(problem, RIDGES, X_TEST),
    "expected_risk, gradient-flow": lambda problem: gs.expected_risk(
        problem, RIDGES, estimator="gradient-flow"
    ),
    "simulate_risk, gradient-flow": lambda problem: gs.simulate_risk(
        problem, RIDGES, estimator="gradient-flow"
    ),
    "predict_learning_curve": lambda problem: gs.predict_learning_curve(
        problem, np.geomspace(2, 0.8 * problem.n, 20).astype(int)
    ),
    "simulate_risk at X_test": lambda problem: gs.simulate_risk(problem, RIDGES, X_TEST),
    "sample_prior, 1,000 draws": lambda problem: gs.sample_prior(problem, draws=1000),
    "sample_posterior": gs.sample_posterior,
    "sample_posterior, marginal": lambda problem: gs.sample_posterior(problem, "marginal"),
    "sample_posterior, hierarchical": lambda problem: gs.sample_posterior(problem, "hierarchical"),
    "verify, a trace (with sampling)": lambda problem: gs.verify(
        gs.sample_posterior(problem), problem
    ),
    "to_arviz, a trace (with sampling)": lambda problem: gs.to_arviz(gs.sample_posterior(problem)),
    "verify, a Poisson likelihood": verify_poisson_model,
    "describe, with hyperpriors": lambda problem: gs.describe(
        build_latent_hyperprior_model(problem), problem.X
    ),
    "hsgp_study": gs.hsgp_study,
}


def print_row(name, times):
    print(
        f"  {name:<34}" + "".join(f"{size:>10,}: {s:6.2f} s" for size, s in times.items()),
        flush=True,
    )


def time_functions(sizes=(200, 2000)):
    for name, factorize in {"eigh": np.linalg.eigh, "Cholesky": np.linalg.cholesky}.items():
        matrices = {n: make_matern_problem(n).K + np.eye(n) for n in sizes}
        print_row(f"{name} alone", {n: time_call(factorize, A)[0] for n, A in matrices.items()})
    for name, function in FUNCTIONS.items():
        function(make_matern_problem(20))
        print_row(name, {n: time_call(function, make_matern_problem(n))[0] for n in sizes})
    # Every proposal of the hyperparameters costs a factorisation, so large sizes take minutes.
    model = build_latent_hyperprior_model(make_matern_problem(sizes[0]))
    print_row("sample_model, with hyperpriors", {sizes[0]: time_call(gs.sample_model, model)[0]})


def time_commands():
    with tempfile.TemporaryDirectory() as directory:
        for n in (200, 2000, 100_000):
            X, y = make_friedman1(n, 5, noise=1, random_state=1)
            pd.DataFrame(X, columns=list("abcde")).assign(y=y).to_csv(Path(directory, f"{n}.csv"))
        for arguments, sizes in [
            (["fit"], (200, 2000, 100_000)),
            (["plan"], (200, 2000, 100_000)),
            (["verify", "latent", "--data"], (200, 2000)),
            (["run", "--data"], (200, 2000)),
        ]:
            runs = {
                n: time_command(*arguments, f"{n}.csv", "--y", "y", cwd=directory) for n in sizes
            }
            assert all(process.returncode == 0 for _, process in runs.values()), runs
            print_row(f"gpstudy {arguments[0]}", {n: seconds for n, (seconds, _) in runs.items()})


def run_benchmark(options):
    time_functions()
    time_commands()


if __name__ == "__main__":
    parts = {"functions": time_functions, "commands": time_commands}
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
