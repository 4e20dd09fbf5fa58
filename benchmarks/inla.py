"""`gs.sample_model` against `fit_INLA` of pymc-extras, on a count model written as that needs.

Run it with `python -m benchmarks.inla [N]`.
"""

import sys

import numpy as np
import pymc as pm
from pymc_extras.inference import fit_INLA

import gpstudy as gs
from benchmarks.harness import print_result, time_call
from benchmarks.sample_model import compute_min_ess, select_draws


def build_model(n):
    """Return the model, and the precision of its latent variable f."""
    rng = np.random.default_rng(1)
    X = np.sort(rng.random(n))[:, None]
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern32(1, pm.LogNormal("length", -1.2, 0.5))
        K = pm.HalfNormal("amplitude", 1.5) ** 2 * kernel(X) + 1e-4 * np.eye(n)
        precision = pm.math.matrix_inverse(K)
        f = pm.MvNormal("f", np.zeros(n), tau=precision)
        pm.Poisson("y", pm.math.exp(f), observed=rng.poisson(np.exp(0.5 + np.sin(8 * X[:, 0]))))
    return model, precision


def compare_with_inla(n):
    model, precision = build_model(n)
    seconds, trace = time_call(gs.sample_model, model)
    ess = compute_min_ess(select_draws(trace))
    print_result(f"n = {n}: seconds", seconds, f"{trace.attrs['method']}, ESS {ess:.0f}")
    # On two cores, fit_INLA ended in a segmentation fault.
    options = {"model": model, "chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
    for _ in range(2):  # The first call fills the compile cache.
        overhead, _ = time_call(fit_INLA, model["f"], precision, draws=1, tune=1, **options)
    peer_seconds, trace = time_call(fit_INLA, model["f"], precision, draws=200, tune=200, **options)
    peer_ess = compute_min_ess(select_draws(trace))
    detail = f"{peer_seconds:.0f} s, of which set-up {overhead:.0f} s, ESS {peer_ess:.0f}"
    print_result("ratio of ESS per second", ess / seconds / (peer_ess / peer_seconds), detail)


if __name__ == "__main__":
    compare_with_inla(int(sys.argv[1]) if sys.argv[1:] else 15)
