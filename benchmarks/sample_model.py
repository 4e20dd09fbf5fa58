"""`gs.sample_model` against `pm.sample` with nutpie: ESS per second, and the posterior means.

Run single rows with `python -m benchmarks.sample_model ROW...`.
"""

import argparse
import re
import tempfile

import arviz as az
import numpy as np
import pymc as pm

import gpstudy as gs
from benchmarks.harness import call_in_subprocess, print_result, read_memory_bytes, time_call

# The GP, the likelihood, the default n and the target ratio. Where a default run of NUTS would take
# over ten minutes, the last entry is the tuning steps and the draws of a shorter one.
ROWS = {
    "latent": ("latent", "normal", 200, 300, (150, 100)),
    "marginal": ("marginal", "normal", 200, 30, None),
    "marginal-large": ("marginal", "normal", 1000, 30, (40, 40)),
    "hsgp": ("hsgp", "normal", 2000, 50, None),
    "hsgp-large": ("hsgp", "normal", 100_000, 50, (60, 30)),
    "poisson": ("latent", "poisson", 200, 50, (150, 150)),
    "bernoulli": ("latent", "bernoulli", 200, 50, (150, 150)),
}
MAX_REPEATED_SECONDS = 20
# The diagnostics use at most this many values of each variable.
MAX_VALUES = 50


def build_model(gp_kind, likelihood, n, kernel_name):
    rng = np.random.default_rng(1)
    X, covariate = np.sort(rng.random(n))[:, None], rng.standard_normal(n)
    truth = 0.5 + np.sin(8 * X[:, 0]) + 0.3 * covariate
    y = truth + 0.3 * rng.standard_normal(n)
    with pm.Model() as model:
        length, column_count = pm.LogNormal("length", -1.2, 0.5), 1 + (gp_kind == "marginal")
        kernel = getattr(pm.gp.cov, kernel_name)(column_count, length, active_dims=[0])
        kernel = pm.HalfNormal("amplitude", 1.5) ** 2 * kernel
        intercept, slope = pm.Normal("intercept", 0, 2), pm.Normal("slope")
        if gp_kind == "marginal":
            mean = pm.gp.mean.Linear(pm.math.stack([0, slope]), intercept)
            gp = pm.gp.Marginal(mean_func=mean, cov_func=kernel)
            gp.marginal_likelihood("y", np.c_[X, covariate], y, sigma=pm.HalfNormal("sigma"))
            return model
        if gp_kind == "hsgp":
            gp = pm.gp.HSGP(m=[60], c=3, cov_func=kernel)
        else:
            gp = pm.gp.Latent(cov_func=kernel)
        predictor = intercept + slope * covariate + gp.prior("f", X)
        if likelihood == "poisson":
            pm.Poisson("y", pm.math.exp(predictor), observed=rng.poisson(np.exp(truth)))
        elif likelihood == "bernoulli":
            pm.Bernoulli("y", logit_p=predictor, observed=rng.logistic(size=n) < truth)
        else:
            pm.Normal("y", predictor, pm.HalfNormal("sigma"), observed=y)
    return model


def select_draws(trace):
    """Return evenly spaced values of each variable, except the coefficients that make up f."""
    posterior = trace["posterior"].to_dataset()
    # An imputed y is mostly constant.
    selected = posterior[[x for x in posterior if not re.search("_rotated_|_coeffs|^y$", x)]]
    steps = {name: -(-size // MAX_VALUES) for name, size in selected.sizes.items()}
    return selected.thin({k: step for k, step in steps.items() if k not in ("chain", "draw")})


def flatten_dataset(dataset):
    return np.concatenate([dataset[name].values.ravel() for name in sorted(dataset.data_vars)])


def compute_min_ess(dataset):
    return flatten_dataset(az.ess(dataset)).min()


def summarize_draws(trace):
    draws = select_draws(trace)
    means, errors = (
        flatten_dataset(x).tolist() for x in (draws.mean(["chain", "draw"]), az.mcse(draws))
    )
    return {"ess": float(compute_min_ess(draws)), "means": means, "errors": errors}


def measure_sample_model(*arguments):
    """Return the first call's and a warm call's figures. Run it in a new process."""
    model = build_model(*arguments)
    cold_seconds, trace = time_call(lambda: gs.sample_model(model))
    seconds, peak_bytes = cold_seconds, read_memory_bytes()
    if cold_seconds < MAX_REPEATED_SECONDS:
        del trace
        seconds, trace = time_call(gs.sample_model, model)
    figures = {"seconds": seconds, "cold_seconds": cold_seconds, "peak_bytes": peak_bytes}
    return summarize_draws(trace) | figures | {"method": trace.attrs["method"]}


def measure_nuts(short_run, *arguments):
    """Return the figures of a default `pm.sample`, or their extrapolation from `short_run`.

    The extrapolation keeps the short run's cost of tuning, which favours NUTS.
    """
    options = {"model": build_model(*arguments), "random_seed": 0, "progressbar": False}
    options |= {"nuts_sampler": "nutpie", "compute_convergence_checks": False, "cores": 2}
    if short_run is not None and arguments[0] == "marginal":
        # With its five variables, only the first untuned trees are deeper, and they take minutes.
        options["nuts"] = {"max_treedepth": 5}
    compile_seconds, overhead = (
        time_call(pm.sample, 1, tune=1, chains=2, **options)[0] for _ in "ab"
    )
    if short_run is None:
        seconds, trace = time_call(pm.sample, chains=4, **options)
    else:
        tune, draws = short_run
        options |= {"tune": tune, "chains": 2, "discard_tuned_samples": False}
        seconds, trace = time_call(pm.sample, draws, **options)
    figures = summarize_draws(trace) | {"seconds": seconds, "peak_bytes": read_memory_bytes()}
    if short_run is not None:
        warmup, sampling = (
            int(trace[f"{x}sample_stats"]["n_steps"].sum()) for x in ("warmup_", "")
        )
        scale = 2 * (warmup + sampling * 1000 / draws) / (warmup + sampling)
        figures["run"] = (
            f"from {seconds:.0f} s for 2 × ({tune} + {draws}), ESS {figures['ess']:.0f}"
        )
        figures["seconds"] = overhead + (seconds - overhead) * scale
        figures["ess"] *= 2 * 1000 / draws
    figures["cold_seconds"] = figures["seconds"] + compile_seconds - overhead
    return figures | {"divergences": int(trace["sample_stats"]["diverging"].sum())}


def format_figures(figures):
    return (
        f"ESS {figures['ess']:.0f}, cold {figures['cold_seconds']:.1f} s, "
        f"peak {figures['peak_bytes'] / 1e9:.2f} GB"
    )


def compare_row(name, n=None, kernel_name="Matern32", has_peer=True):
    gp_kind, likelihood, default_n, target, short_run = ROWS[name]
    arguments, label = (
        (gp_kind, likelihood, n or default_n, kernel_name),
        f"{name}, n = {n or default_n:,}",
    )
    with tempfile.TemporaryDirectory() as directory:
        empty_caches = {"PYTENSOR_FLAGS": f"base_compiledir={directory}"}
        ours = call_in_subprocess(measure_sample_model, *arguments, **empty_caches)
        print_result(
            f"{label}: seconds", ours["seconds"], f"{ours['method']}, {format_figures(ours)}"
        )
        if not has_peer:
            return
        peer = call_in_subprocess(measure_nuts, short_run, *arguments, **empty_caches)
    detail = f"{format_figures(peer)}, {peer['divergences']} divergences {peer.get('run', '')}"
    print_result(f"{label}: seconds of NUTS", peer["seconds"], detail)
    ratio = ours["ess"] / ours["seconds"] / (peer["ess"] / peer["seconds"])
    print_result(f"{label}: ratio of ESS per second", ratio, at_least=target)
    scores = np.subtract(ours["means"], peer["means"]) / np.hypot(ours["errors"], peer["errors"])
    print_result(f"{label}: largest difference of means, in MCSEs", np.abs(scores).max(), at_most=4)


def run_benchmark(options):
    for name in ROWS:
        compare_row(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=list(ROWS))
    parser.add_argument("--n", type=int, help="replaces each row's number of observations")
    parser.add_argument("--kernel", default="Matern32", help="a class of pm.gp.cov")
    parser.add_argument("--no-peer", action="store_true", help="skips NUTS")
    options = parser.parse_args()
    # A subprocess cannot import the functions of `__main__`.
    from benchmarks import sample_model

    for row in options.rows:
        sample_model.compare_row(row, options.n, options.kernel, not options.no_peer)
