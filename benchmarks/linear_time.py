"""The state-space solver against celerite2 and tinygp, on Matérn 3/2 at up to n = 10⁶."""

import celerite2
import jax
import numpy as np
import tinygp
from scipy import optimize
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from benchmarks.harness import print_result, time_call
from benchmarks.problems import LENGTHSCALE, RHO, SIGMA
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.model.specification import FixedParameters, Model
from gpstudy.fitting.tuning.tuner import tune_hyperparameters

jax.config.update("jax_enable_x64", True)

REPLICATE_COUNT = 200


def sample_sorted_inputs(n, span):
    """Return `n` uniform inputs on [0, span], sorted as the baselines require."""
    return np.sort(np.random.default_rng(0).uniform(0, span, n))


def make_problem(x, y=None):
    return gs.Problem(x, Matern(LENGTHSCALE, nu=1.5), RHO, SIGMA, y)


def compare_timings(name, run_gpstudy, run_baseline, results_agree, target, repeats=5):
    """Time both functions alternately, after a warm-up call whose results must agree."""
    assert results_agree(run_gpstudy(), run_baseline()), name
    runs = np.array(
        [[time_call(run_gpstudy)[0], time_call(run_baseline)[0]] for _ in range(repeats)]
    )
    seconds, baseline_seconds = np.median(runs, axis=0)
    ratios = runs[:, 1] / runs[:, 0]
    detail = (
        f"{seconds:.3g} s against {baseline_seconds:.3g} s; {min(ratios):.1f} to {max(ratios):.1f}"
    )
    print_result(name, baseline_seconds / seconds, detail, at_least=target)


def compute_celerite_evidence(x, y, lengthscale=LENGTHSCALE, rho=RHO, sigma=SIGMA):
    process = celerite2.GaussianProcess(celerite2.terms.Matern32Term(sigma=rho, rho=lengthscale))
    process.compute(x, yerr=sigma)
    return process.log_likelihood(y)


def tune_with_celerite(x, y):
    def compute_cost(log_parameters):
        return -compute_celerite_evidence(x, y, *np.exp(log_parameters)) / len(x)

    start = np.log([1.0, y.std(), y.std() / 2])
    # With SciPy's default step and tolerances, it stops 1,000 nats below the maximum.
    options = {"eps": 1e-6, "ftol": 1e-10, "gtol": 1e-6}
    result = optimize.minimize(
        compute_cost, start, method="L-BFGS-B", bounds=[(-7, 7)] * 3, options=options
    )
    return np.exp(result.x)


def tune_with_gpstudy(x, y):
    model = Model.from_table(x[:, None], FixedParameters("matern32"), "marginal")
    tuned = tune_hyperparameters(model, Rows(x[:, None], y, np.arange(len(x))))
    return tuned.lengths.item(), tuned.rho, tuned.rho * np.sqrt(tuned.lam)


def build_tinygp_process(x, noise):
    kernel = tinygp.kernels.quasisep.Matern32(scale=LENGTHSCALE, sigma=RHO)
    return tinygp.GaussianProcess(kernel, x, diag=noise, assume_sorted=True)


@jax.jit
def compute_tinygp_posterior(x, y):
    mean, variance = build_tinygp_process(x, SIGMA**2).predict(y, return_var=True)
    return mean, jax.numpy.sqrt(variance)


@jax.jit
def simulate_tinygp_losses(x):
    f_key, noise_key = jax.random.split(jax.random.key(0))
    f = build_tinygp_process(x, 1e-10).sample(f_key, (REPLICATE_COUNT,))
    y = f + SIGMA * jax.random.normal(noise_key, f.shape)
    return ((jax.vmap(build_tinygp_process(x, SIGMA**2).predict)(y) - f) ** 2).mean(axis=1)


def run_benchmark(options):
    x = sample_sorted_inputs(10**6, span=1000)
    y = gs.sample_prior(make_problem(x)).y.values[0]
    y = y - y.mean()
    compare_timings(
        "log_evidence, n = 10⁶, against celerite2",
        lambda: gs.log_evidence(make_problem(x, y)),
        lambda: compute_celerite_evidence(x, y),
        lambda actual, baseline: abs(actual - baseline) < 0.01,  # celerite2 is approximate.
        target=3,
        repeats=15,
    )
    compare_timings(
        "posterior mean and sd, n = 10⁶, against tinygp",
        lambda: gs.exact_posterior(make_problem(x, y)),
        lambda: jax.block_until_ready(compute_tinygp_posterior(x, y)),
        # The tolerance allows for tinygp's jitter.
        lambda actual, baseline: np.allclose(actual, baseline, rtol=0, atol=1e-5),
        target=5,
    )
    short_x = sample_sorted_inputs(10**5, span=100)
    compare_timings(
        f"simulate_risk, n = 10⁵, {REPLICATE_COUNT} replicates, against tinygp",
        lambda: gs.simulate_risk(make_problem(short_x), replicates=REPLICATE_COUNT),
        lambda: np.asarray(simulate_tinygp_losses(short_x)),
        lambda actual, baseline: (
            abs(actual.estimate - baseline.mean()) < 5 * np.sqrt(2) * actual.mcse
        ),
        target=8,
    )
    compare_timings(
        "tuning length, ρ and σ, n = 10⁶, against celerite2",
        lambda: tune_with_gpstudy(x, y),
        lambda: tune_with_celerite(x, y),
        lambda actual, baseline: (
            abs(
                compute_celerite_evidence(x, y, *actual)
                - compute_celerite_evidence(x, y, *baseline)
            )
            < 1
        ),
        target=3,
        repeats=1,
    )
    # The bracket's rank is limited, so it needs inputs that span few length scales.
    narrow = make_problem(sample_sorted_inputs(10**6, span=1)).replace(rho=1, sigma=0.3)
    compare_timings(
        "expected_risk, n = 10⁶, against its 1% bracket",
        lambda: gs.expected_risk(narrow.replace(X=narrow.X)),
        lambda: gs.expected_risk(narrow.replace(X=narrow.X), rtol=0.01),
        lambda actual, bracket: bracket.lower <= actual.risk <= bracket.upper,
        target=50,
        repeats=1,
    )
