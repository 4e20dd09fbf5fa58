"""`var` may omit terms of the linear predictor, and variables may have any name."""

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from gallery import X_NEW, X, Y, add_gp, cov
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.verification.options import build_model_factory

PROBLEM = gs.Problem(X, Matern(2), 1, 0.4, Y)


@pytest.fixture(autouse=True)
def _skip_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def draw_posterior(problem, rng):
    """Return independent posterior draws of f, with shape (chain, draw, row)."""
    gain = np.linalg.solve(problem.K + problem.lam * np.eye(problem.n), problem.K).T
    mean = problem.prior_mean + gain @ (problem.y - problem.prior_mean)
    return rng.multivariate_normal(mean, problem.K - gain @ problem.K, (4, 1000))


def test_predictions_may_omit_integrated_intercept():
    with pm.Model() as model:
        gp = pm.gp.Latent(cov_func=cov.Matern32(1, 2))
        pm.Normal("y", pm.Normal("a", 0, 2) + gp.prior("f", X), 0.4, observed=Y)
        gp.conditional("f_test", X_NEW)
    result = gs.verify(model, PROBLEM.replace(kernel=Matern(2) + 4), X_test=X_NEW)
    assert result.verdict == "pass"
    assert "linear predictor" in result.details["prior"].note


def test_var_that_is_no_term_of_predictor_fails():
    with pm.Model() as model:
        g = pm.gp.Latent(cov_func=cov.Matern32(1, 2)).prior("g", X)
        pm.Deterministic("f", g[::-1])
        pm.Normal("y", 3 + g, 0.4, observed=Y)
    assert gs.verify(model, PROBLEM.replace(mean=3)).verdict == "fail"


def test_trace_may_omit_stated_mean():
    problem = PROBLEM.replace(mean=3)
    f = draw_posterior(problem, np.random.default_rng(0))
    for omitted, expected in [(3, "pass"), (2, "fail")]:
        trace = xr.Dataset({"f": (("chain", "draw", "row"), f - omitted)})
        assert gs.verify(trace, problem).verdict == expected


def test_trace_gets_omitted_terms_from_model():
    with pm.Model() as model:
        pm.Normal("y", 2 + pm.MvNormal("f", np.ones(30), PROBLEM.K), 0.4, observed=Y)
    problem = PROBLEM.replace(mean=3)
    f = draw_posterior(problem, np.random.default_rng(0)) - 2
    trace = xr.Dataset({"f": (("chain", "draw", "row"), f)})
    assert gs.verify(model, problem, trace=trace).verdict == "pass"


def test_any_variable_name_passes():
    with pm.Model("sub") as model:
        kernel = cov.Matern32(1, pm.Gamma("ℓ", 4, 2))
        sigma = pm.HalfNormal("hsgp(x, m=10)_sigma")
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("f", X, Y, sigma)

    def intended(ℓ, **values):  # noqa: E741
        return PROBLEM.replace(kernel=Matern(ℓ), sigma=values["sub::hsgp(x, m=10)_sigma"])

    assert gs.verify(model, intended).verdict == "pass"


def test_values_exclude_gaussian_parts_of_var_and_predictions():
    with pm.Model() as model:
        f = add_gp(pm.math.exp(pm.Normal("log_ell")))
        pm.Normal("y", pm.Normal("a") + f, pm.HalfNormal("sigma"), observed=Y)
        pm.Normal("f_test", f[:2])
    assert build_model_factory(lambda **values: PROBLEM, model).names == ["log_ell", "a", "sigma"]
