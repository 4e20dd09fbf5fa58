import numpy as np
import pymc as pm
import pytest
from gallery import MODELS, X3, X, Y, cov
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs


def test_describe_reports_dependence_on_variables():
    with pm.Model() as model:
        ell, eta, sigma = pm.Gamma("ell", 2, 1), pm.HalfNormal("eta"), pm.HalfNormal("sigma")
        pm.gp.Marginal(cov_func=eta * cov.Matern52(1, ell)).marginal_likelihood("y", X, Y, sigma)
    description = gs.describe(model, X, at={"ell": 1.5, "eta": 4, "sigma": 0.3, "ell_log__": 0})
    assert description.text.startswith(
        "Matérn 5/2 with length `ell`, ρ = √`eta`, σ = `sigma`, so the posterior mean is KRR at "
        "λ = `sigma`²/`eta`. The numbers"
    )
    assert description.kernel == "matern52"
    assert_allclose(
        [description.lengthscale, description.rho, description.sigma, description.lam],
        [1.5, 2, 0.3, 0.0225],
    )
    expected = gs.Problem(X, Matern(1.5, nu=2.5), 2, 0.3, Y)
    assert_allclose(
        gs.expected_risk(description.problem).risk, gs.expected_risk(expected).risk, 1e-6
    )
    assert_allclose(gs.log_evidence(description.problem), gs.log_evidence(expected), 1e-6)


def test_describe_gives_infinite_length_to_inactive_inputs():
    with pm.Model() as model:
        kernel = cov.Exponential(3, pm.Gamma("ell", 2, 1), active_dims=[1])
        pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", X3), 0.3, observed=Y)
    description = gs.describe(model, X3)
    assert description.kernel == "matern12"
    assert_allclose(description.lengthscale, [np.inf, 4, np.inf], 1e-5)


def test_unnamed_kernel_gives_problem_on_training_inputs_only():
    description = gs.describe(MODELS["additive"].build(False)[0], X, at={"smooth": 2, "rough": 0.5})
    expected = gs.Problem(X, 4 * RBF(2) + 0.25 * Matern(0.5), 1, 0.4)
    assert description.kernel is None
    # PyMC's jitter of 1e-6 stays in the matrix, beside σ² = 0.16.
    assert_allclose(
        gs.expected_risk(description.problem).risk, gs.expected_risk(expected).risk, 1e-4
    )
    with pytest.raises(gs.InputError, match="known only at the model's inputs"):
        gs.expected_risk(description.problem, X_test=[0.123])


def test_describe_rejects_invalid_arguments():
    model = MODELS["latent"].build(False)[0]
    with pm.Model() as heavy:
        f = pm.gp.TP(scale_func=cov.ExpQuad(1, 2), nu=4).prior("f", X)
        pm.Normal("y", f, 0.3, observed=Y)
    for arguments, message in [
        ((heavy, X), "not a Gaussian process"),
        (("latent", X), "^model must be"),
        ((model, X[:9]), "30 values, but the problem has 9"),
        ((model, X, "f", {"length": 1}), "at names 'length'"),
        ((model, X, "f", {"ell": -1}), "Invalid `at`.*'ell': -1"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            gs.describe(*arguments)


def test_var_selects_one_gp_of_a_sum():
    X = np.linspace(0, 1, 12)[:, None]
    with pm.Model() as model:
        trend = pm.gp.Latent(cov_func=pm.gp.cov.Matern52(1, ls=0.6)).prior("trend", X)
        rough = pm.gp.Latent(cov_func=pm.gp.cov.Matern12(1, ls=0.2)).prior("rough", X)
        pm.Normal("y", trend + rough, 0.3, observed=np.sin(X[:, 0]))
    assert len(gs.describe(model, X).components) == 2
    assert gs.describe(model, X, var="rough").kernel == "matern12"
