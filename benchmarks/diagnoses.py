"""The rates of false alarms and of incorrect causes in `verify`.

Problems are drawn at random. The method's constants were set on seeds below `FIRST_SEED`.
"""

from collections import Counter

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs
from benchmarks.harness import print_result
from benchmarks.problems import add_gp_likelihood, build_hyperprior_model
from gpstudy.simulation.draws.nuts import SamplingSchedule
from gpstudy.simulation.draws.posterior import sample_model

FIRST_SEED = 2000
KERNELS = {
    "matern32": (lambda lengthscale: Matern(lengthscale, nu=1.5), pm.gp.cov.Matern32),
    "matern52": (lambda lengthscale: Matern(lengthscale, nu=2.5), pm.gp.cov.Matern52),
    "rbf": (RBF, pm.gp.cov.ExpQuad),
}


def sample_problem(rng, shape=None):
    n, d = shape or (int(rng.integers(20, 60)), int(rng.choice([1, 1, 2])))
    rho = np.exp(rng.uniform(-1, 1.5))
    setting = {
        "kernel": str(rng.choice(list(KERNELS))),
        "lengthscale": np.exp(rng.uniform(-2, -0.5)) * d,
        "rho": rho,
        "sigma": rho * np.exp(rng.uniform(-2, 0)),
    }
    X = rng.uniform(size=(n, d))
    prior = gs.Problem(
        X, KERNELS[setting["kernel"]][0](setting["lengthscale"]), rho, setting["sigma"]
    )
    y = rng.multivariate_normal(np.zeros(n), rho**2 * prior.K + prior.sigma**2 * np.eye(n))
    return prior.replace(y=y), setting


def build_model(problem, kernel, lengthscale, rho, sigma, form="latent"):
    covariance = rho**2 * KERNELS[kernel][1](problem.X.shape[1], ls=lengthscale)
    with pm.Model() as model:
        add_gp_likelihood(problem.X, problem.y, covariance, sigma, form)
    return model


def sample_fault(rng, setting):
    """Return changes to `setting`, and the causes that describe them, which may be none."""
    factor = np.exp(rng.choice([-1, 1]) * rng.uniform(0.1, 1.2))
    other_kernel = str(rng.choice([name for name in KERNELS if name != setting["kernel"]]))
    faults = [
        ({"sigma": setting["sigma"] ** 2}, ["variance-for-sd"]),
        ({"sigma": setting["sigma"] ** 0.5}, ["sd-for-variance"]),
        ({"rho": setting["rho"] ** 0.5}, ["rho-not-squared"]),
        ({"rho": 1.0}, ["rho-missing"]),
        ({"kernel": other_kernel}, [f"kernel-is-{other_kernel}"]),
        ({"lengthscale": 1 / setting["lengthscale"]}, ["length-inverted", "length"]),
        ({"lengthscale": factor * setting["lengthscale"]}, ["length"]),
        ({"rho": factor * setting["rho"]}, []),
        ({"sigma": factor * setting["sigma"]}, []),
        ({"rho": factor * setting["rho"], "sigma": setting["sigma"] / factor}, []),
        ({"lengthscale": factor * setting["lengthscale"], "rho": setting["rho"] / factor}, []),
        ({"kernel": other_kernel, "sigma": factor * setting["sigma"]}, []),
    ]
    return faults[rng.integers(len(faults))]


def build_sum_case(rng, problem, setting, changes):
    """Return a model and a problem with a second GP, which the model approximates by an HSGP."""
    dimensions, lengthscale = problem.X.shape[1], rng.uniform(0.3, 0.6)
    is_coarse = not changes
    second = problem.rho**2 * pm.gp.cov.ExpQuad(dimensions, lengthscale, active_dims=[0])
    m, c = (int(rng.integers(3, 8)), 1.2) if is_coarse else (40, 6.0)
    actual = setting | changes
    first = actual["rho"] ** 2 * KERNELS[actual["kernel"]][1](dimensions, actual["lengthscale"])
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=first).prior("first", problem.X)
        f += pm.gp.HSGP([m], c=c, cov_func=second).prior("second", problem.X)
        pm.Normal("y", pm.Deterministic("f", f), actual["sigma"], observed=problem.y)
    lengths = [lengthscale, *[np.inf] * (dimensions - 1)]
    return model, problem.replace(kernel=problem.kernel + RBF(lengths))


def sample_count_faults(rng, row_count, factor):
    """Return a stated likelihood, a function that adds it to a model, and faults.

    A fault is the changed arguments of that function, and the causes that describe it.
    """
    exposure, alpha = rng.uniform(1.5, 8, row_count), rng.choice([np.inf, rng.uniform(2, 10)])

    def likelihood(f):
        mean = exposure * np.exp(f)
        return (
            stats.poisson(mean) if alpha == np.inf else stats.nbinom(alpha, alpha / (alpha + mean))
        )

    def observe(f, y, mean=lambda f: exposure * pt.exp(f), alpha=alpha):
        if alpha == np.inf:
            return pm.Poisson("y", mean(f), observed=y)
        return pm.NegativeBinomial("y", mu=mean(f), alpha=alpha, observed=y)

    faults = [
        ({"mean": pt.exp}, ["exposure"]),
        ({"mean": lambda f: pt.exp(f + exposure)}, ["exposure"]),
        ({"mean": lambda f: exposure * pt.softplus(f)}, ["link-swapped"]),
        ({"mean": lambda f: exposure * pt.exp(pt.exp(f / 4))}, []),
        ({"mean": lambda f: exposure + pt.exp(f)}, []),
        ({"alpha": rng.uniform(2, 10) if alpha == np.inf else 1 / alpha}, []),
        ({"alpha": 30 * factor if alpha == np.inf else np.inf}, []),
    ]
    return likelihood, observe, faults


def sample_binomial_faults(rng, row_count, factor):
    trials = rng.choice([1, 12])

    def observe(f, y, link=pm.math.invlogit, trials=trials):
        return pm.Binomial("y", trials, link(f), observed=y)

    faults = [
        ({"link": lambda f: pm.math.invlogit(pm.math.invlogit(f))}, ["link-applied-twice"]),
        ({"link": pm.math.invprobit}, ["link-swapped"]),
        ({"link": lambda f: -pt.expm1(-pt.exp(f))}, ["link-swapped"]),
        ({"link": lambda f: 0.02 + 0.96 * pm.math.invlogit(f)}, []),
        ({"link": lambda f: pm.math.invprobit(f / 1.7)}, ["link-swapped"]),
        ({"trials": trials + 1}, []),
    ]
    return lambda f: stats.binom(trials, special.expit(f)), observe, faults


def sample_student_faults(rng, row_count, factor):
    nu, sigma = rng.uniform(2, 10), np.exp(rng.uniform(-1.5, 1))

    def observe(f, y, nu=nu, sigma=sigma):
        return pm.StudentT("y", nu=nu, mu=f, sigma=sigma, observed=y)

    faults = [
        ({"sigma": sigma**-0.5}, ["precision-for-scale"]),
        ({"sigma": sigma**-2}, ["precision-for-scale"]),
        ({"sigma": sigma**2}, ["variance-for-sd"]),
        ({"sigma": sigma**0.5}, ["sd-for-variance"]),
        ({"sigma": factor * sigma}, []),
        ({"nu": factor * nu}, []),
        ({"nu": sigma, "sigma": nu}, []),
    ]
    return lambda f: stats.t(nu, f, sigma), observe, faults


def sample_gamma_faults(rng, row_count, factor):
    shape = rng.uniform(1, 6)

    def observe(f, y, rate=lambda f: pt.exp(-f), shape=shape):
        return pm.Gamma("y", shape, rate(f), observed=y)

    faults = [
        ({"rate": pt.exp}, ["rate-for-scale"]),
        ({"rate": lambda f: 1 / pt.softplus(f)}, ["link-swapped"]),
        ({"rate": lambda f: shape * pt.exp(-f)}, []),
        ({"shape": factor * shape}, []),
    ]
    return lambda f: stats.gamma(shape, scale=np.exp(f)), observe, faults


def sample_likelihood_case(rng):
    """Return a faulty model, its problem, its stated likelihood and the causes that describe it."""
    problem, setting = sample_problem(rng)
    rho, factor = np.exp(rng.uniform(-1, 0.5)), np.exp(rng.choice([-1, 1]) * rng.uniform(0.1, 1.2))
    setting["rho"], f = rho, rho * rng.multivariate_normal(np.zeros(problem.n), problem.K)
    samplers = [
        sample_count_faults,
        sample_binomial_faults,
        sample_student_faults,
        sample_gamma_faults,
    ]
    likelihood, observe, faults = samplers[rng.integers(len(samplers))](rng, problem.n, factor)
    y = likelihood(f).rvs(random_state=rng)
    prior_changes, prior_causes = sample_fault(rng, setting)
    is_prior_fault = rng.random() < 0.2 and "sigma" not in prior_changes
    actual = setting | prior_changes if is_prior_fault else setting
    kernel = KERNELS[actual["kernel"]][1](problem.X.shape[1], actual["lengthscale"])
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=actual["rho"] ** 2 * kernel).prior("f", problem.X)
        faults += [
            ({"y": rng.permutation(y)}, ["data-reordered"]),
            ({"f": pt.zeros(problem.n)}, ["latent-unused"]),
            ({"f": f[::-1]}, ["data-reordered"]),
            ({"f": factor * f}, []),
        ]
        changes, causes = (
            ({}, prior_causes) if is_prior_fault else faults[rng.integers(len(faults))]
        )
        observe(**{"f": f, "y": y} | changes)
    return model, problem.replace(rho=rho, sigma=None, y=y), likelihood, causes


def sample_trace(model, names, rng, draws=1000, chains=4):
    return sample_model(model, names, SamplingSchedule(draws, chains), rng)


def count_verdicts(seed_count, form):
    verdicts = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        rng = np.random.default_rng([seed, 0])
        # A model with hyperpriors is recompiled for each shape.
        problem, setting = sample_problem(rng, None if form == "fixed" else (30, 1))
        if form == "fixed":
            result = gs.verify(sample_trace(build_model(problem, **setting), ["f"], rng), problem)
        else:
            model, intended = build_hyperprior_model(problem.X, problem.y, form)
            names = ["ell", "eta", "sigma", *(["f"] if form == "latent" else [])]
            result = gs.verify(model, intended, trace=sample_trace(model, names, rng), seed=seed)
        verdicts[result.verdict] += 1
    return verdicts


def count_diagnoses(seed_count, sampled, first_seed=FIRST_SEED):
    outcomes = Counter()
    for seed in range(first_seed, first_seed + seed_count):
        rng = np.random.default_rng([seed, 1])
        problem, setting = sample_problem(rng)
        changes, expected_causes = sample_fault(rng, setting)
        form = "latent" if sampled else rng.choice(["latent", "marginal", "sum"])
        if form == "sum":
            if rng.random() < 1 / 3:
                changes, expected_causes = {}, ["hsgp"]
            subject, problem = build_sum_case(rng, problem, setting, changes)
        else:
            subject = build_model(problem, **setting | changes, form=form)
        if sampled:
            subject = sample_trace(
                subject, ["f"], rng, *[(100, 2), (1000, 2), (1000, 4)][rng.integers(3)]
            )
        result = gs.verify(subject, problem)
        outcomes[classify_outcome(seed, result, expected_causes)] += 1
    return outcomes


def count_likelihood_diagnoses(seed_count, first_seed):
    outcomes = Counter()
    for seed in range(first_seed, first_seed + seed_count):
        model, problem, likelihood, causes = sample_likelihood_case(
            np.random.default_rng([seed, 2])
        )
        outcomes[
            classify_outcome(seed, gs.verify(model, problem, likelihood=likelihood), causes)
        ] += 1
    return outcomes


def classify_outcome(seed, result, expected_causes):
    if result.cause in expected_causes:
        return "correct cause"
    if result.cause is not None or result.verdict == "pass":
        print(f"    seed {seed}: expected {expected_causes}, got {result}")
    return f"{result.verdict} with no cause" if result.cause is None else "incorrect cause"


def run_benchmark(options):
    for form, count in {"fixed": 200, "marginal": 30, "latent": 10}.items():
        verdicts = count_verdicts(count, form)
        print_result(
            f"correct traces failed, of {count}: {form}", verdicts["fail"], str(dict(verdicts))
        )
    for name, outcomes in {
        "models with normal noise": count_diagnoses(160, False, 6000),
        "models with likelihood=": count_likelihood_diagnoses(240, 6000),
        "traces": count_diagnoses(300, True),
    }.items():
        percentage = 100 * outcomes["incorrect cause"] / outcomes.total()
        print_result(
            f"incorrect causes among {outcomes.total()} faulty {name}, %",
            percentage,
            str(dict(outcomes)),
            at_most=1,
        )
