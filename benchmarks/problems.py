"""The problems and standard PyMC models that several benchmarks use."""

import numpy as np
import pymc as pm
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs

LENGTHSCALE, RHO, SIGMA = 0.2, 1.3, 0.1


def make_matern_problem(n, seed=0):
    """Return a Matérn 3/2 problem with uniform inputs, y from the prior and empty caches."""
    rng, kernel = np.random.default_rng(seed), Matern(LENGTHSCALE, nu=1.5)
    X = rng.uniform(size=(n, 1))
    y = np.linalg.cholesky(RHO**2 * kernel(X) + SIGMA**2 * np.eye(n)) @ rng.normal(size=n)
    return gs.Problem(X, kernel, RHO, SIGMA, y)


def add_gp_likelihood(X, y, covariance, sigma, form):
    """Add `gp.Marginal` or `gp.Latent`, as `form` selects, to the model in the context."""
    if form == "marginal":
        pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", X, y, sigma)
    else:
        pm.Normal("y", pm.gp.Latent(cov_func=covariance).prior("f", X), sigma, observed=y)


def build_latent_model(problem, sigma=None):
    """Return `gp.Latent` for a Matérn problem, with PyMC's own kernel and defaults."""
    covariance = problem.rho**2 * pm.gp.cov.Matern32(1, ls=LENGTHSCALE)
    with pm.Model() as model:
        add_gp_likelihood(problem.X, problem.y, covariance, sigma or problem.sigma, "latent")
    return model


def build_hyperprior_model(X, y, form="marginal", amplitude_power=2):
    """Return a model with priors on length scale, amplitude and noise, and its intended GP."""
    d = X.shape[1]
    with pm.Model() as model:
        ell = pm.Gamma("ell", 2, 4, shape=d if d > 1 else ())
        eta, sigma = pm.HalfNormal("eta", 3), pm.HalfNormal("sigma", 1)
        covariance = eta**amplitude_power * pm.gp.cov.Matern32(d, ls=ell)
        add_gp_likelihood(X, y, covariance, sigma, form)
    return model, lambda ell, eta, sigma: gs.Problem(X, Matern(ell, nu=1.5), eta, sigma, y)
