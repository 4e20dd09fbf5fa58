"""A cause is attributed to one component, and only if the numbers single it out."""

import numpy as np
import pymc as pm
import pytest
from gallery import X, Y, cov
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs

TREND, SEASON = cov.ExpQuad(1, 3.0), cov.Periodic(1, 2.5, 0.5)
SUM_PROBLEM = gs.Problem(X, TREND + SEASON, 1, 0.4, Y)


def build_sum_model(trend, season, trend_kernel=TREND):
    with pm.Model() as model:
        f = pm.gp.HSGP([trend["m"]], c=trend["c"], cov_func=trend_kernel).prior("trend", X)
        f += pm.gp.HSGPPeriodic(season["m"], cov_func=SEASON).prior("season", X)
        pm.Normal("y", pm.Deterministic("f", f), 0.4, observed=Y)
    return model


@pytest.mark.parametrize("coarse_names", [["trend"], ["trend", "season"]])
def test_coarse_components_of_sum_get_passing_settings(coarse_names):
    coarse = {"trend": {"m": 8, "c": 1.2}, "season": {"m": 3}}
    settings = {"trend": {"m": 40, "c": 4}, "season": {"m": 20}}
    settings |= {name: coarse[name] for name in coarse_names}
    result = gs.verify(build_sum_model(**settings), SUM_PROBLEM)
    assert result.cause == "hsgp"
    assert sorted(result.setting["components"]) == sorted(coarse_names)
    assert f"component `{coarse_names[0]}`" in result.diagnosis
    corrected = build_sum_model(**settings | result.setting["components"])
    assert gs.verify(corrected, SUM_PROBLEM).verdict == "pass"


def test_wrong_kernel_in_sum_is_not_attributed_to_hsgp():
    model = build_sum_model({"m": 8, "c": 1.2}, {"m": 20}, cov.ExpQuad(1, 2.2))
    assert gs.verify(model, SUM_PROBLEM).cause is None


def test_hsgp_beside_exact_gp_on_other_column_gets_passing_setting():
    inputs = np.column_stack([np.random.default_rng(1).normal(size=len(X)), X])
    kernels = [cov.Matern32(2, 1.0, active_dims=[0]), cov.Matern52(2, 1.5, active_dims=[1])]
    problem = gs.Problem(inputs, kernels[0] + kernels[1], 1, 0.4, Y)

    def build_model(m, c):
        with pm.Model() as model:
            f = pm.gp.Latent(cov_func=kernels[0]).prior("exact", inputs)
            f += pm.gp.HSGP([m], c=c, cov_func=kernels[1]).prior("smooth", inputs)
            pm.Normal("y", pm.Deterministic("f", f), 0.4, observed=Y)
        return model

    setting = gs.verify(build_model(12, 1.5), problem).setting
    assert list(setting["components"]) == ["smooth"]
    assert gs.verify(build_model(setting["m"], setting["c"]), problem).verdict == "pass"


def test_hsgp_on_one_of_two_columns_gets_passing_setting():
    inputs = np.column_stack([X, np.arange(len(X)) % 2])
    kernel = Matern([1.5, np.inf], nu=2.5)
    problem = gs.Problem(inputs, kernel, 1, 0.4, Y, mean=lambda x: 0.5 * x[:, 1])

    def build_model(m, c):
        with pm.Model() as model:
            f = pm.gp.HSGP([m], c=c, cov_func=cov.Matern52(1, 1.5)).prior("smooth", X)
            pm.Normal("y", pm.Deterministic("f", f + 0.5 * inputs[:, 1]), 0.4, observed=Y)
        return model

    result = gs.verify(build_model(12, 1.5), problem)
    assert result.cause == "hsgp"
    assert gs.verify(build_model(**result.setting), problem).verdict == "pass"


@pytest.mark.parametrize(
    ("form", "jitter"), [("latent", 1e-4), ("latent", 4e-4), ("marginal", 1e-2)]
)
def test_jitter_of_conditional_is_diagnosed(form, jitter):
    X_test = np.linspace(-2, 14, 25)[:, None]
    with pm.Model() as model:
        if form == "latent":
            gp = pm.gp.Latent(cov_func=cov.ExpQuad(1, 1.5))
            pm.Normal("y", gp.prior("f", X), 0.3, observed=Y)
        else:
            gp = pm.gp.Marginal(cov_func=cov.ExpQuad(1, 1.5))
            gp.marginal_likelihood("y", X, Y, 0.3)
        gp.conditional("f_test", X_test, jitter=jitter)
    result = gs.verify(model, gs.Problem(X, RBF(1.5), 1, 0.3, Y), X_test=X_test)
    assert result.cause == "jitter"
    assert "scaling" not in result.diagnosis


def test_short_hsgp_length_is_not_diagnosed_as_wrong_sign():
    with pm.Model() as model:
        kernel = cov.ExpQuad(1, pm.InverseGamma("ell", 3, 2))
        pm.Normal("y", pm.gp.HSGP([50], c=2.5, cov_func=kernel).prior("f", X), 0.3, observed=Y)
    result = gs.verify(model, lambda ell: gs.Problem(X, RBF(10 * ell), 1, 0.3, Y))
    assert result.cause == "length"
    assert "sign" not in result.diagnosis
