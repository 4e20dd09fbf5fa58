"""The minimum ESS of f per second, against `gp.Latent` with nutpie, at n = 1,000."""

import tempfile

import arviz as az
import numpy as np
import nutpie  # noqa: F401  Keeps its import time out of both measurements.
import pymc as pm

from benchmarks.harness import call_in_subprocess, print_result, time_call
from benchmarks.problems import build_latent_model, make_matern_problem
from gpstudy import sample_posterior, verify

# The first data set gives the first call. The baseline's are slow, and vary little.
DATA_SET_COUNTS = {"gpstudy": 4, "baseline": 2}


def sample_baseline(problem):
    return pm.sample(
        1000,
        chains=4,
        model=build_latent_model(problem),
        nuts_sampler="nutpie",
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )


SAMPLERS = {"gpstudy": sample_posterior, "baseline": sample_baseline}


def measure_sampler(name, data_set_count):
    """Return the seconds and minimum ESS for each data set, sampled in one process."""
    problems = [make_matern_problem(1000, seed) for seed in range(data_set_count)]
    runs = [time_call(SAMPLERS[name], problem) for problem in problems]
    verdicts = {verify(trace, p).verdict for p, (_, trace) in zip(problems, runs, strict=True)}
    # The baseline has too few effective draws for a pass.
    assert verdicts <= ({"pass", "inconclusive"} if name == "baseline" else {"pass"}), verdicts
    return [(seconds, az.ess(trace, var_names="f")["f"].min().item()) for seconds, trace in runs]


def measure_samplers(data_set_counts, cache_directory):
    """Return a list per sampler, with the seconds and the ESS of each data set."""
    flags = {"PYTENSOR_FLAGS": f"base_compiledir={cache_directory}"}
    return [call_in_subprocess(measure_sampler, *item, **flags) for item in data_set_counts.items()]


def run_benchmark(options):
    with tempfile.TemporaryDirectory() as cache_directory:
        cold = measure_samplers(dict.fromkeys(SAMPLERS, 1), cache_directory)
        warm = measure_samplers(DATA_SET_COUNTS, cache_directory)
    for name, sampler_runs, target in [
        ("first call with an empty compile cache", cold, 400),
        ("first call in a process", [runs[:1] for runs in warm], 400),
        ("a further data set, median", [runs[1:] for runs in warm], 1000),
    ]:
        medians = [np.median(runs, axis=0) for runs in sampler_runs]
        rate, baseline_rate = (ess / seconds for seconds, ess in medians)
        detail = " against ".join(f"{ess:.0f} in {seconds:.2f} s" for seconds, ess in medians)
        print_result(f"ESS/s ratio, {name}", rate / baseline_rate, detail, target)
