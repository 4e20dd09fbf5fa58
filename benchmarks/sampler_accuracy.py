"""`gs.sample_model` against long NUTS runs, and by simulation-based calibration.

python -m benchmarks.sampler_accuracy nuts [MODEL...]
python -m benchmarks.sampler_accuracy calibration [LIKELIHOOD...] [--replicates N]
"""

import argparse
import logging
import runpy
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import special, stats

import gpstudy as gs
from benchmarks.harness import print_result
from benchmarks.sample_model import compute_min_ess, flatten_dataset, select_draws

GALLERY = Path(__file__).parents[1] / "tests" / "verification" / "gallery.py"
FALSE_ALARM_RATE = 0.001
X = np.linspace(0, 1, 20)
DATA_DISTRIBUTIONS = {
    "normal": lambda eta: stats.norm(eta, 0.3),
    "poisson": lambda eta: stats.poisson(np.exp(eta)),
    "bernoulli": lambda eta: stats.bernoulli(special.expit(eta)),
}


def add_predictor(x, intercept_mean=0.0):
    length, amplitude = pm.LogNormal("length", -1.2, 0.5), pm.HalfNormal("amplitude", 1)
    gp = pm.gp.Latent(cov_func=amplitude**2 * pm.gp.cov.Matern32(1, length))
    return pm.Normal("intercept", intercept_mean, 1) + gp.prior("f", x[:, None])


def build_hard_model(name):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 30)
    signal = np.sin(6 * x)
    with pm.Model() as model:
        if name == "rare_events":
            pm.Bernoulli("y", logit_p=add_predictor(x, -3), observed=np.isin(range(30), [7, 8]))
        elif name == "zero_counts":
            pm.Poisson("y", pm.math.exp(add_predictor(x)), observed=np.arange(30) == 20)
        elif name == "large_counts":
            rate = pm.math.exp(add_predictor(x, 7))
            pm.Poisson("y", rate, observed=rng.poisson(np.exp(7 + signal)))
        elif name == "student_t_outliers":
            y = signal + 0.2 * rng.normal(size=30) + 4 * np.isin(range(30), [4, 19])
            pm.StudentT("y", nu=3, mu=add_predictor(x), sigma=pm.HalfNormal("sigma"), observed=y)
        else:
            effects = pm.HalfCauchy("scale", 1) * pm.Normal("effects", shape=10)
            rate = pm.math.exp(pm.Normal("intercept") + effects[np.arange(30) % 10])
            pm.Poisson("y", rate, observed=rng.poisson(3, 30))
    return model


def list_model_builders():
    names = ["rare_events", "zero_counts", "large_counts", "student_t_outliers", "funnel"]
    builders = {name: partial(build_hard_model, name) for name in names}
    for name, entry in runpy.run_path(str(GALLERY))["MODELS"].items():
        builders[name] = lambda entry=entry: entry.build(False)[0]
    return builders


def time_cpu(function, *arguments, **options):
    start = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start, result


def compute_scores(ours, peer):
    """Return the differences of the means and of the sds, in Monte Carlo standard errors."""
    scores = []
    for method, statistic in [("mean", xr.Dataset.mean), ("sd", xr.Dataset.std)]:
        first, second = (flatten_dataset(statistic(x, ["chain", "draw"])) for x in (ours, peer))
        errors = np.hypot(*(flatten_dataset(az.mcse(x, method=method)) for x in (ours, peer)))
        scores.append(np.abs(first - second) / errors)
    return np.concatenate(scores)


def compare_with_nuts(name, model):
    """Print the method, the agreement and the ratio of ESS per CPU second, with warm caches."""
    if not model.free_RVs:
        print(f"{name}: no free variable")
        return
    # The fallback is `pm.sample` itself, so only the attempt before it is timed.
    with mock.patch("gpstudy.sampling.sample._sample_whole_model", lambda *x: x[4]):
        seconds, trace = time_cpu(gs.sample_model, model)
    options = {"random_seed": 0, "progressbar": False, "nuts_sampler": "nutpie", "model": model}
    options |= {"compute_convergence_checks": False, "cores": 1}
    pm.sample(1, tune=1, chains=1, **options)
    nuts_seconds, peer = time_cpu(pm.sample, **options, chains=4)
    divergences = int(peer["sample_stats"]["diverging"].sum())
    if isinstance(trace, str):
        print_result(f"{name}: fallback's extra cost", seconds / nuts_seconds, trace, at_most=0.2)
        return
    ours, peer = select_draws(trace), select_draws(peer)
    scores, (ess, nuts_ess) = compute_scores(ours, peer), map(compute_min_ess, (ours, peer))
    ratio = ess / seconds / (nuts_ess / nuts_seconds)
    detail = (
        f"{trace.attrs['method']}, {seconds:.1f} s, ESS {ess:.0f}; NUTS {nuts_seconds:.1f} s, "
        f"ESS {nuts_ess:.0f}, {divergences} divergences; ratio {ratio:.1f}"
    )
    limit = stats.norm.isf(FALSE_ALARM_RATE / 2 / len(scores))
    print_result(f"{name}: largest of {len(scores)} z-scores", scores.max(), detail, at_most=limit)


def rank_prior_draw(likelihood, rng):
    """Return the ranks of a draw from the prior among 100 posterior draws, and the method."""
    truth = {"length": rng.lognormal(-1.2, 0.5), "amplitude": abs(rng.normal())}
    distances = np.sqrt(3) * np.abs(X[:, None] - X) / truth["length"]
    K = truth["amplitude"] ** 2 * (1 + distances) * np.exp(-distances) + 1e-6 * np.eye(len(X))
    truth |= {"intercept": rng.normal(), "f": rng.multivariate_normal(0 * X, K)}
    y = DATA_DISTRIBUTIONS[likelihood](truth["intercept"] + truth["f"]).rvs(random_state=rng)
    with pm.Model() as model:
        eta = add_predictor(X)
        if likelihood == "normal":
            pm.Normal("y", eta, 0.3, observed=y)
        elif likelihood == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y)
    trace = gs.sample_model(model, draws=250, seed=int(rng.integers(2**31)))
    draws = {name: np.concatenate(trace["posterior"][name].values)[::10] for name in truth}

    def compute_quantities(values):
        distribution = DATA_DISTRIBUTIONS[likelihood]((values["intercept"] + values["f"].T).T)
        logp = distribution.logpdf if likelihood == "normal" else distribution.logpmf
        scalars = [values[name] for name in ("length", "amplitude", "intercept")]
        return np.array([*scalars, values["f"][..., 0], values["f"][..., 10], logp(y).sum(axis=-1)])

    ranks = (compute_quantities(truth) > compute_quantities(draws).T).sum(axis=0)
    return (ranks + rng.random(len(ranks))) / 101, trace.attrs["method"]


def check_calibration(likelihood, replicate_count):
    """Test the ranks for uniformity, and the distances from their middle, which show a wrong sd."""
    rng = np.random.default_rng(2)
    results = [rank_prior_draw(likelihood, rng) for _ in range(replicate_count)]
    ranks, methods = map(np.array, zip(*results, strict=True))
    values = np.hstack([ranks, np.abs(2 * ranks - 1)])
    p_values = stats.kstest(values, "uniform").pvalue
    detail = f"{replicate_count} data sets: {dict(Counter(methods.tolist()))}"
    label = f"{likelihood}: smallest of {len(p_values)} p-values"
    print_result(label, p_values.min(), detail, at_least=FALSE_ALARM_RATE / len(p_values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["nuts", "calibration"])
    parser.add_argument("names", nargs="*", help="the models or likelihoods; by default all")
    parser.add_argument("--replicates", type=int, default=150)
    arguments = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    if arguments.check == "nuts":
        builders = list_model_builders()
        for name in arguments.names or builders:
            compare_with_nuts(name, builders[name]())
    else:
        for name in arguments.names or DATA_DISTRIBUTIONS:
            check_calibration(name, arguments.replicates)
