"""Kinds of latent Gaussian model, each correct and with a realistic fault.

Each function takes `is_faulty` and returns the arguments of `verify`. Its decorator holds the
expected parts and diagnosis, and registers it in `MODELS` without the prefix `build_`. Each model
is built once, so tests must not change it.
"""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special, stats
from sklearn.gaussian_process.kernels import RBF, DotProduct, ExpSineSquared, Matern

import gpstudy as gs

cov = pm.gp.cov
rng = np.random.default_rng(0)
N = 30
X = np.sort(rng.uniform(0, 10, N))[:, None]
X_NEW = np.linspace(1, 6, 7)[:, None]
Y = 2.5 * np.sin(X[:, 0]) + 0.4 * rng.normal(size=N)
X3 = rng.normal(size=(N, 3))
Y3 = 2 * np.sin(X3[:, 0]) + X3[:, 1] + 0.3 * rng.normal(size=N)
AXES = [np.linspace(0, 4, 6)[:, None], np.linspace(0, 4, 5)[:, None]]
GRID = pm.math.cartesian(*AXES)
Y_GRID = 2 * np.sin(1.5 * GRID[:, 0]) + 0.5 * GRID[:, 1] + 0.3 * rng.normal(size=N)
COVARIATE = rng.normal(size=N)
EXPOSURE = rng.uniform(1, 5, N)
COUNTS = rng.poisson(EXPOSURE * np.exp(Y / 2))
GROUP = np.arange(N) % 3
X_GROUP = np.column_stack([X, GROUP])
IS_OBSERVED = np.arange(N) % 7 != 3
Y_MISSING = np.where(IS_OBSERVED, Y, np.nan)


class GalleryModel(NamedTuple):
    build: object
    checked: set
    differs: tuple
    cause: str | None
    phrase: str


MODELS = {}
LATENT = {"prior", "likelihood", "posterior", "correlations"}
STATED = {"prior", "likelihood"}


def register_model(checked, differs, cause, phrase=""):
    def register(function):
        @cache
        def build(is_faulty):
            flags = pytensor.config.change_flags(mode="FAST_COMPILE", traceback__limit=0)
            with pm.Model() as model, flags:
                intended, *options = function(is_faulty)
            return model, intended, options[0] if options else {}

        MODELS[function.__name__.removeprefix("build_")] = GalleryModel(
            build, set(checked), (differs,), cause, phrase
        )

    return register


def add_priors():
    return pm.LogNormal("ell", 0.5, 0.4), pm.HalfNormal("eta", 3), pm.HalfNormal("sigma", 1)


def build_matern52_problem(ell, eta, sigma):
    return gs.Problem(X, Matern(ell, nu=2.5), eta, sigma, y=Y)


@register_model(["likelihood"], "noise", "variance-for-sd", "`sigma` enters squared")
def build_marginal(is_faulty):
    ell, eta, sigma = add_priors()
    gp = pm.gp.Marginal(cov_func=eta**2 * cov.Matern52(1, ell))
    gp.marginal_likelihood("y", X, Y, sigma**2 if is_faulty else sigma)
    return (build_matern52_problem,)


@register_model(LATENT, "amplitude", "rho-not-squared", "`eta` enters unsquared")
def build_latent(is_faulty):
    ell, eta, sigma = add_priors()
    f = pm.gp.Latent(cov_func=(eta if is_faulty else eta**2) * cov.Matern52(1, ell)).prior("f", X)
    pm.Normal("y", f, sigma, observed=Y)
    return (build_matern52_problem,)


@register_model(LATENT, "kernel", "variable-unused", "`ell` is unused")
def build_centred_latent(is_faulty):
    ell, eta, sigma = add_priors()
    gp = pm.gp.Latent(cov_func=eta**2 * cov.Matern52(1, 1.0 if is_faulty else ell))
    pm.Normal("y", gp.prior("f", X, reparameterize=False), sigma, observed=Y)
    return (build_matern52_problem,)


@register_model(["likelihood"], "kernel", "length-inverted", "`ell` enters inverted")
def build_length_per_input(is_faulty):
    ell = pm.LogNormal("ell", 0.5, 0.5, shape=3)
    kernel = cov.ExpQuad(3, ls_inv=ell) if is_faulty else cov.ExpQuad(3, ls=ell)
    pm.gp.Marginal(cov_func=4 * kernel).marginal_likelihood("y", X3, Y3, 0.3)
    return (lambda ell: gs.Problem(X3, RBF(ell), 2, 0.3, Y3),)


@register_model(["likelihood"], "mean", "variables-swapped", "`slope` and `level` are swapped")
def build_mean_function(is_faulty):
    slope, level = pm.Normal("slope"), pm.Normal("level", 0, 10)
    mean = pm.gp.mean.Linear(*([level, slope] if is_faulty else [slope, level]))
    gp = pm.gp.Marginal(mean_func=mean, cov_func=4 * cov.Matern32(1, 2))
    gp.marginal_likelihood("y", X, Y + 5, 0.4)

    def intended(slope, level):
        return gs.Problem(X, Matern(2), 2, 0.4, Y + 5, mean=lambda x: level + slope * x[:, 0])

    return (intended,)


@register_model(["likelihood"], "noise", "error-bars-ignored")
def build_error_bars(is_faulty):
    errors, eta = np.linspace(0.2, 0.8, N), pm.HalfNormal("eta", 3)
    gp = pm.gp.Marginal(cov_func=eta**2 * cov.Matern32(1, 2))
    gp.marginal_likelihood("y", X, Y, errors.mean() if is_faulty else errors)
    return (lambda eta: gs.Problem(X, Matern(2), eta, errors, Y),)


@register_model(["likelihood"], "kernel", "variable-misused", "`rough` enters unsquared")
def build_additive(is_faulty):
    smooth, rough = pm.HalfNormal("smooth", 3), pm.LogNormal("rough", -1, 0.3)
    trend = pm.gp.Marginal(cov_func=smooth**2 * cov.ExpQuad(1, 2))
    detail = pm.gp.Marginal(cov_func=(rough if is_faulty else rough**2) * cov.Matern32(1, 0.5))
    (trend + detail).marginal_likelihood("y", X, Y, 0.4)

    def intended(smooth, rough):
        kernel = smooth**2 * cov.ExpQuad(1, 2) + rough**2 * cov.Matern32(1, 0.5)
        return gs.Problem(X, kernel, 1, 0.4, Y)

    return (intended,)


@register_model(["likelihood"], "kernel", "periodic-length", "`ell` enters doubled")
def build_periodic(is_faulty):
    ell = pm.LogNormal("ell", 0.5, 0.3)
    kernel = cov.Periodic(1, period=6.3, ls=ell if is_faulty else ell / 2)
    pm.gp.Marginal(cov_func=4 * kernel).marginal_likelihood("y", X, Y, 0.4)
    return (lambda ell: gs.Problem(X, ExpSineSquared(ell, 6.3), 2, 0.4, Y),)


@register_model(LATENT, "kernel", "hsgp", "range of lengths")
def build_hsgp(is_faulty):
    ell, eta, sigma = add_priors()
    gp = pm.gp.HSGP([10 if is_faulty else 150], c=3, cov_func=eta**2 * cov.Matern52(1, ell))
    pm.Normal("y", gp.prior("f", X), sigma, observed=Y)
    return (build_matern52_problem,)


@register_model(LATENT, "kernel", "kernel-is-matern52")
def build_centred_hsgp_on_two_inputs(is_faulty):
    kernel = (cov.Matern52 if is_faulty else cov.ExpQuad)(2, [1.2, 2.0])
    gp = pm.gp.HSGP([14, 10], c=3, parametrization="centered", cov_func=4 * kernel)
    pm.Normal("y", gp.prior("f", GRID), 0.3, observed=Y_GRID)
    return (gs.Problem(GRID, RBF([1.2, 2.0]), 2, 0.3, Y_GRID),)


@register_model(LATENT | {"predictions"}, "predictions", "basis-recentred")
def build_linearized_with_new_data(is_faulty):
    inputs = pm.Data("X", X)
    gp = pm.gp.HSGP([40], L=[15.0], cov_func=4 * cov.ExpQuad(1, 1.5))
    if is_faulty:
        inputs = inputs - (inputs.max() + inputs.min()) / 2
    basis, weights = gp.prior_linearized(inputs)
    f = pm.Deterministic("f", basis @ (pm.Normal("beta", shape=40) * weights))
    pm.Normal("y", f, 0.4, observed=pm.Data("data", Y), shape=f.shape)
    return gs.Problem(X, RBF(1.5), 2, 0.4, Y), {"set_data": {"X": X_NEW}}


@register_model(LATENT, "amplitude", "rho-squared-twice", "`eta` enters squared")
def build_periodic_hsgp(is_faulty):
    eta = pm.HalfNormal("eta", 3)
    gp = pm.gp.HSGPPeriodic(
        20, scale=eta**2 if is_faulty else eta, cov_func=cov.Periodic(1, 6.3, ls=1)
    )
    pm.Normal("y", gp.prior("f", X), 0.4, observed=Y)
    return (lambda eta: gs.Problem(X, ExpSineSquared(2, 6.3), eta, 0.4, Y),)


@register_model(["likelihood"], "kernel", "sparse", "evenly spaced")
def build_inducing_points(is_faulty):
    ell, eta, sigma = add_priors()
    gp = pm.gp.MarginalApprox("VFE", cov_func=eta**2 * cov.ExpQuad(1, ell))
    gp.marginal_likelihood("y", X, np.linspace(0, 10, 5 if is_faulty else 25)[:, None], Y, sigma)
    return (lambda ell, eta, sigma: gs.Problem(X, RBF(ell), eta, sigma, Y),)


@register_model(["likelihood"], "kernel", "inputs-swapped")
def build_marginal_kronecker(is_faulty):
    sigma, factors = pm.HalfNormal("sigma"), [4 * cov.ExpQuad(1, 1), cov.ExpQuad(1, 3)]
    order = slice(None, None, -1 if is_faulty else 1)
    pm.gp.MarginalKron(cov_funcs=factors[order]).marginal_likelihood(
        "y", AXES[order], Y_GRID, sigma
    )
    return (lambda sigma: gs.Problem(GRID, RBF([1, 3]), 2, sigma, Y_GRID),)


@register_model(LATENT, "kernel", "inputs-swapped")
def build_latent_kronecker(is_faulty):
    first, second = (3, 1) if is_faulty else (1, 3)
    gp = pm.gp.LatentKron(cov_funcs=[4 * cov.ExpQuad(1, first), cov.ExpQuad(1, second)])
    pm.Normal("y", gp.prior("f", AXES), 0.3, observed=Y_GRID)
    return (gs.Problem(GRID, RBF([1, 3]), 2, 0.3, Y_GRID),)


@register_model(["prior"], "kernel", "length-doubled", "`ell` enters doubled")
def build_poisson(is_faulty):
    ell, eta = pm.LogNormal("ell", 0.5, 0.4), pm.HalfNormal("eta", 1)
    kernel = (cov.Exponential if is_faulty else cov.Matern12)(1, ell)
    f = pm.gp.Latent(cov_func=eta**2 * kernel).prior("f", X)
    pm.Poisson("y", pt.exp(f), observed=np.exp(Y / 2).round())
    return (lambda ell, eta: gs.Problem(X, Matern(ell, nu=0.5), eta, None),)


@register_model(["prior"], "data", "distances-as-inputs")
def build_bernoulli(is_faulty):
    inputs = np.linalg.norm(X3[:, None] - X3, axis=-1) if is_faulty else X3
    gp = pm.gp.Latent(cov_func=4 * cov.ExpQuad(inputs.shape[1], 2))
    pm.Bernoulli("y", logit_p=gp.prior("f", inputs), observed=Y3 > 0)
    return (gs.Problem(X3, RBF(2), 2, None),)


@register_model(["likelihood", "predictions"], "predictions", None, "same scaling")
def build_standardised_conditional(is_faulty):
    centre, sd = X.mean(), X.std()
    Z, Z_new = (X - centre) / sd, (X_NEW - centre) / sd
    ell = pm.LogNormal("ell", -0.5, 0.4)
    gp = pm.gp.Marginal(cov_func=4 * cov.Matern52(1, ell))
    gp.marginal_likelihood("y", Z, Y, 0.4)
    gp.conditional("f_test", X_NEW if is_faulty else Z_new)
    return lambda ell: gs.Problem(Z, Matern(ell, nu=2.5), 2, 0.4, Y), {"X_test": Z_new}


@register_model(["likelihood", "predictions"], "predictions", "noise-in-f")
def build_conditional_on_new_data(is_faulty):
    ell, eta, sigma = add_priors()
    gp = pm.gp.Marginal(cov_func=eta**2 * cov.Matern52(1, ell))
    gp.marginal_likelihood("y", X, Y, sigma)
    gp.conditional("f_test", pm.Data("X_new", X[:2]), pred_noise=is_faulty)
    return build_matern52_problem, {"X_test": X_NEW, "set_data": "X_new"}


@register_model(LATENT | {"predictions"}, "noise", "noise-in-f")
def build_latent_conditional(is_faulty):
    kernel = 4 * cov.Matern32(1, 2)
    gp = pm.gp.Latent(cov_func=kernel + cov.WhiteNoise(0.4) if is_faulty else kernel)
    pm.Normal("y", gp.prior("f", X), 0.4, observed=Y)
    gp.conditional("f_test", X_NEW)
    return gs.Problem(X, Matern(2), 2, 0.4, Y), {"X_test": X_NEW}


@register_model(LATENT, "kernel", "length", "1.3 times")
def build_distinct_inputs(is_faulty):
    doses, index = np.unique(X.round()[::-1], return_inverse=True)
    sigma = pm.HalfNormal("sigma")
    f = pm.gp.Latent(cov_func=4 * cov.Matern32(1, 2.6 if is_faulty else 2)).prior(
        "f", doses[:, None]
    )
    pm.Normal("y", f[index.ravel()], sigma, observed=Y)
    return (lambda sigma: gs.Problem(X.round()[::-1], Matern(2), 2, sigma, Y),)


@register_model(["likelihood"], "kernel", None)
def build_two_outputs(is_faulty):
    inputs = np.column_stack([X, np.arange(N) % 2])
    W = pm.Normal("W", [[2], [1.5]], 0.3)

    def kernel(W, column):
        outputs = cov.Coregion(2, W=W, kappa=[0.3, 0.3], active_dims=[1])
        return cov.ExpQuad(2, 1.5, active_dims=[column]) * outputs

    pm.gp.Marginal(cov_func=kernel(W, int(is_faulty))).marginal_likelihood("y", inputs, Y, 0.4)
    return (lambda W: gs.Problem(inputs, kernel(W, 0), 1, 0.4, Y),)


@register_model(["likelihood"], "noise", "sd-for-variance", "`sigma` enters unsquared")
def build_written_by_hand(is_faulty):
    ell, eta, sigma = add_priors()
    K = eta**2 * pt.exp(-0.5 * (X - X.T) ** 2 / ell**2)
    pm.MvNormal("y", np.zeros(N), K + (sigma if is_faulty else sigma**2) * np.eye(N), observed=Y)
    return (lambda ell, eta, sigma: gs.Problem(X, RBF(ell), eta, sigma, Y),)


def add_gp(ell=2, inputs=X):
    """Add the Matérn 3/2 GP `f`, with unit amplitude."""
    return pm.gp.Latent(cov_func=cov.Matern32(inputs.shape[1], ell)).prior("f", inputs)


def build_prior_problem(y, ell=2, mean=0.0):
    return gs.Problem(X, Matern(ell), 1, None, y, mean)


@register_model(LATENT, "mean", "variable-unused", "`b` is unused")
def build_intercept_and_covariate(is_faulty):
    a, b = pm.Normal("a", 0, 5), pm.Normal("b")
    pm.Normal("y", a + (0 if is_faulty else b * COVARIATE) + add_gp(), 0.4, observed=Y)
    return (lambda a, b: gs.Problem(X, Matern(2), 1, 0.4, Y, lambda _: a + b * COVARIATE),)


@register_model(STATED, "likelihood", "exposure", "times the stated one")
def build_poisson_with_exposure(is_faulty):
    ell, a = pm.LogNormal("ell", 0.5, 0.4), pm.Normal("a", 0, 2)
    rate = pt.exp(a + add_gp(ell))
    pm.Poisson("y", rate if is_faulty else EXPOSURE * rate, observed=COUNTS)
    return lambda ell: build_prior_problem(COUNTS, ell), {
        "likelihood": lambda f, a: stats.poisson(EXPOSURE * np.exp(a + f))
    }


@register_model(STATED, "likelihood", "link-applied-twice", "inverse logit")
def build_logistic(is_faulty):
    p = pm.math.invlogit(pm.Normal("a") + add_gp())
    pm.Bernoulli("y", **{"logit_p" if is_faulty else "p": p}, observed=Y > 0)
    return lambda a: build_prior_problem(Y > 0, mean=a), {
        "likelihood": lambda f: stats.bernoulli(special.expit(f))
    }


@register_model(STATED, "likelihood", "link-swapped", "logit link, where the probit")
def build_binomial(is_faulty):
    trials, inverse_link = COUNTS + 4, pm.math.invlogit if is_faulty else pm.math.invprobit
    pm.Binomial("y", trials, inverse_link(add_gp()), observed=COUNTS)
    return build_prior_problem(COUNTS), {
        "likelihood": lambda f: pm.Binomial.dist(trials, special.ndtr(f))
    }


@register_model(STATED, "likelihood", "latent-unused", "does not depend on `f`")
def build_negative_binomial(is_faulty):
    f = pm.gp.HSGP([30], c=3, cov_func=cov.ExpQuad(1, 2)).prior("f", X)
    mu = pt.exp(1 if is_faulty else 1 + f)
    pm.NegativeBinomial("y", mu, pm.Gamma("alpha", 4, 1), observed=COUNTS)
    return gs.Problem(X, RBF(2), 1, None, COUNTS), {
        "likelihood": lambda f, alpha: stats.nbinom(alpha, alpha / (alpha + np.exp(1 + f)))
    }


@register_model(STATED, "likelihood", "precision-for-scale")
def build_student_t(is_faulty):
    scale = {"lam" if is_faulty else "sigma": pm.HalfNormal("sigma")}
    pm.StudentT("y", nu=4, mu=add_gp(), **scale, observed=Y)
    return build_prior_problem(Y), {"likelihood": lambda f, sigma: stats.t(4, f, sigma)}


@register_model(STATED, "likelihood", "rate-for-scale")
def build_waiting_times(is_faulty):
    mean = pt.exp(add_gp())
    pm.Exponential("y", mean if is_faulty else 1 / mean, observed=EXPOSURE)
    return build_prior_problem(EXPOSURE), {"likelihood": lambda f: stats.expon(scale=np.exp(f))}


@register_model(STATED, "data", "data-reordered", "another order")
def build_cox_process(is_faulty):
    counts = COUNTS.reshape(6, 5)
    f = add_gp(inputs=GRID)
    pm.Poisson("y", 0.8 * pt.exp(f), observed=(counts.T if is_faulty else counts).ravel())
    return gs.Problem(GRID, Matern(2), 1, None, COUNTS), {
        "likelihood": lambda f: pm.Poisson.dist(0.8 * np.exp(f))
    }


@register_model(STATED | {"predictions"}, "predictions", None, "given f")
def build_poisson_conditional(is_faulty):
    gp = pm.gp.Latent(cov_func=cov.Matern32(1, 2))
    pm.Poisson("y", pt.exp(gp.prior("f", X)), observed=COUNTS)
    gp.conditional("f_test", X_NEW / 10 if is_faulty else X_NEW)
    return build_prior_problem(COUNTS), {
        "X_test": X_NEW,
        "likelihood": lambda f: stats.poisson(np.exp(f)),
    }


@register_model(STATED, "kernel", None)
def build_distance_matrix(is_faulty):
    D = np.linalg.norm(X3[:, None] - X3, axis=-1)
    K = np.exp(-(D**2 if is_faulty else D) / 2) + 1e-6 * np.eye(N)
    pm.Poisson("y", pt.exp(pm.MvNormal("f", np.zeros(N), K)), observed=COUNTS)
    problem = gs.Problem(np.arange(N), cov.Coregion(1, B=np.exp(-D / 2)), 1, None, COUNTS)
    return problem, {"likelihood": lambda f: stats.poisson(np.exp(f))}


@register_model(LATENT, "kernel", None)
def build_group_effects(is_faulty):
    effects = pm.Normal("effects", 0, 0.25 if is_faulty else 0.5, shape=3)
    pm.Normal("y", add_gp() + effects[GROUP], 0.4, observed=Y)
    groups = cov.Coregion(2, B=0.5**2 * np.eye(3), active_dims=[1])
    return (gs.Problem(X_GROUP, cov.Matern32(2, 2, active_dims=[0]) + groups, 1, 0.4, Y),)


@register_model(LATENT, "kernel", None)
def build_curve_per_group(is_faulty):
    gp = pm.gp.HSGP([30], c=3, cov_func=cov.ExpQuad(1, 2))
    basis, weights = gp.prior_linearized(X)
    f = pm.Deterministic("f", (pm.Normal("beta", shape=(3, 30)) * weights) @ basis.T)
    pm.Normal("y", f[np.sort(GROUP) if is_faulty else GROUP, np.arange(N)], 0.4, observed=Y)
    groups = cov.Coregion(2, B=np.eye(3), active_dims=[1])
    return (gs.Problem(X_GROUP, cov.ExpQuad(2, 2, active_dims=[0]) * groups, 1, 0.4, Y),)


@register_model(LATENT, "noise", "variance-for-sd")
def build_missing_y(is_faulty):
    with warnings.catch_warnings(action="ignore", category=pm.exceptions.ImputationWarning):
        pm.Normal("y", add_gp(), 0.16 if is_faulty else 0.4, observed=Y_MISSING)
    return (gs.Problem(X[IS_OBSERVED], Matern(2), 1, 0.4, Y[IS_OBSERVED]),)


@register_model(["likelihood"], "amplitude", "rho-not-squared")
def build_marginal_with_missing_y(is_faulty):
    gp = pm.gp.Marginal(cov_func=(2 if is_faulty else 4) * cov.Matern32(1, 2))
    with warnings.catch_warnings(action="ignore", category=pm.exceptions.ImputationWarning):
        gp.marginal_likelihood("y", X, Y_MISSING, 0.4)
    return (gs.Problem(X[IS_OBSERVED], Matern(2), 2, 0.4, Y[IS_OBSERVED]),)


@register_model(LATENT, "amplitude", "rho-squared-twice")
def build_random_walk(is_faulty):
    sd, times = 0.25 if is_faulty else 0.5, np.arange(1.0, N + 1)
    f = pm.GaussianRandomWalk("f", sigma=sd, init_dist=pm.Normal.dist(0, sd), steps=N - 1)
    pm.Normal("y", f, 0.4, observed=Y)
    return (gs.Problem(times, lambda A, B: np.minimum(A, B.T), 0.5, 0.4, Y),)


@register_model(LATENT, "kernel", None)
def build_integrated_linear_trend(is_faulty):
    slope = pm.Normal("slope", 0, 0.3 if is_faulty else 1)
    pm.Normal("y", pm.Normal("a") + slope * X[:, 0] + add_gp(), 0.4, observed=Y)
    return (gs.Problem(X, Matern(2) + DotProduct(1), 1, 0.4, Y),)
