"""`reference_posterior` against `pm.sample` on `gp.Marginal`, in effective draws per second.

The baseline's time excludes compilation. At n = 1,000 it makes a short run, and its time also
excludes tuning.
"""

import arviz as az
import numpy as np
import pymc as pm
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from benchmarks.harness import print_result, time_call
from benchmarks.problems import build_hyperprior_model

HYPERPARAMETERS = ["ell", "eta", "sigma"]
STATISTICS_GROUPS = ["sample_stats", "warmup_sample_stats"]


def make_data(n, d):
    rng = np.random.default_rng([n, d])
    X = rng.uniform(size=(n, d))
    covariance = 1.3**2 * Matern(np.linspace(0.3, 0.3 * d, d), nu=1.5)(X) + 0.3**2 * np.eye(n)
    return X, np.linalg.cholesky(covariance) @ rng.normal(size=n)


def compute_min_ess(trace):
    """Return the minimum bulk ESS, capped at the number of distinct draws."""
    ess = az.ess(trace, var_names=HYPERPARAMETERS)
    distinct_count = len(np.unique(trace["posterior"]["sigma"]))
    return min(distinct_count, *(float(ess[name].min()) for name in HYPERPARAMETERS))


def measure_baseline(model, n):
    """Return the effective draws per second of `pm.sample`, and its trace."""
    short_run = {"draws": 100, "tune": 100} if n > 200 else {}
    trace = pm.sample(
        model=model, random_seed=0, progressbar=False, discard_tuned_samples=False, **short_run
    )
    seconds = trace["posterior"].attrs["sampling_time"]
    if short_run:
        sampling_steps, tuning_steps = (
            float(trace[group]["n_steps"].sum()) for group in STATISTICS_GROUPS
        )
        seconds *= sampling_steps / (sampling_steps + tuning_steps)
    return compute_min_ess(trace) / seconds, trace


def run_benchmark(options):
    gs.reference_posterior(*build_hyperprior_model(*make_data(400, 1)), draws=10)
    for n, d in [(200, 1), (200, 3), (1000, 1), (1000, 3)]:
        model, intended = build_hyperprior_model(*make_data(n, d))
        seconds, actual = time_call(gs.reference_posterior, model, intended)
        rate, (baseline_rate, baseline) = (
            compute_min_ess(actual) / seconds,
            measure_baseline(model, n),
        )
        for name in HYPERPARAMETERS:
            means = [
                trace["posterior"][name].mean(["chain", "draw"]) for trace in (actual, baseline)
            ]
            error = np.hypot(
                *(az.mcse(trace, var_names=name)[name] for trace in (actual, baseline))
            )
            assert (abs(means[0] - means[1]) < 5 * error).all()
        detail = f"{rate * seconds:,.0f} in {seconds:.1f} s, against {baseline_rate:.3g} per second"
        print_result(
            f"ESS per second over pm.sample's, n = {n:,}, d = {d}", rate / baseline_rate, detail, 30
        )
