"""Inference with priors on ρ and σ: the two quadratures, and the claims that use them."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs
from gpstudy.comparison.checks import evaluate_checks
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.claims import unknown_hyperparameters
from gpstudy.study.experiments.claim import find_claim
from gpstudy.study.experiments.ridge_estimates import RidgePosterior
from gpstudy.study.experiments.scale_posterior import (
    QuadratureError,
    ScalePosterior,
    find_scale_variables,
)
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.setting import Setting
from gpstudy.study.settings.values import Effort

X, X_TEST = np.array([0, 0.1, 0.1, 0.35, 0.6, 1]), np.array([[0.25], [0.8]])
PROBLEM = gs.Problem(X, Matern(0.3, nu=1.5), 1.5, 0.4, [0.3, 0.9, 0.5, -0.2, -1.1, 0.4])
U = PROBLEM.spectrum.vectors
LOG_NORMAL_PRIORS = stats.lognorm(1, scale=1.5), stats.lognorm(1, scale=0.4)
SETTING = Setting("matern32", "uniform", 30, 1.3, 0.3, 0.2)


def solve_on_grid(rho_prior, sigma_prior):
    """Return the weights of a grid of (ρ, σ), and the posterior at X and X_TEST at each node."""
    rho, sigma = (grid.ravel() for grid in np.meshgrid(*[np.geomspace(1e-4, 300, 90)] * 2))
    prior = rho[:, None, None] ** 2 * PROBLEM.kernel(PROBLEM.with_inputs(X_TEST))
    covariance = prior[:, :6, :6] + sigma[:, None, None] ** 2 * np.eye(6)
    precision, y = np.linalg.inv(covariance), PROBLEM.y
    log_evidence = -(np.linalg.slogdet(covariance)[1] + precision @ y @ y) / 2
    log_prior = rho_prior.logpdf(rho) + sigma_prior.logpdf(sigma) + np.log(rho * sigma)
    gain = prior[:, :, :6] @ precision
    return special.softmax(log_evidence + log_prior), gain @ y, prior - gain @ prior[:, :6]


def integrate_model(model, problem=PROBLEM):
    return ScalePosterior.from_model(model, find_scale_variables(model), problem)


def decide_checks(claim, model=None, **effort):
    case = Case(SETTING, 0, np.random.default_rng(0), Effort(**effort), model=model)
    return evaluate_checks(find_claim(claim).run(case).checks, 1e-4)


def edit_hierarchical_model(old, new):
    file = ModelFile.find("hierarchical")
    assert old in file.source
    return replace(file, source=file.source.replace(old, new))


def test_scale_posterior_matches_direct_solves_under_the_models_priors():
    with pm.Model() as model:
        pm.HalfNormal("rho", 2)
        pm.Deterministic("sigma", pm.math.sqrt(pm.LogNormal("variance", -2, 1)))
    priors = stats.halfnorm(scale=2), stats.lognorm(0.5, scale=np.exp(-1))
    weights, means, covariances = solve_on_grid(*priors)
    expected = np.cov(means.T, aweights=weights, ddof=0) + np.tensordot(weights, covariances, 1)
    posterior = integrate_model(model)
    for inputs, rows in [(None, slice(6)), (X_TEST, slice(6, 8))]:
        joint = posterior.compute_moments(inputs)
        assert_allclose(joint.marginals.mean, weights @ means[:, rows], atol=1e-4)
        assert_allclose(joint.covariance, expected[rows, rows], atol=1e-4)


def test_scale_posterior_finds_a_narrow_mode_outside_its_first_grid():
    with pm.Model() as model:
        pm.LogNormal("sigma", np.log(0.4), 1e-4, initval=1e7)
    joint = integrate_model(model).compute_moments()
    assert_allclose(joint.marginals, gs.exact_posterior(PROBLEM), rtol=1e-6)


def test_scale_posterior_refuses_a_sigma_per_row():
    with pm.Model() as model:
        pm.LogNormal("sigma", shape=6)
    with pytest.raises(QuadratureError, match="at most two scalar variables"):
        integrate_model(model)


def test_ridge_posterior_matches_direct_solves():
    weights, means, covariances = solve_on_grid(*LOG_NORMAL_PRIORS)
    means, covariances = means[:, :6], covariances[:, :6, :6]
    posterior = RidgePosterior(PROBLEM, (PROBLEM.y @ U)[None])
    assert_allclose(U @ posterior.mean[0], weights @ means, atol=1e-4)
    offsets = means - weights @ means
    loss_mean = (np.trace(covariances, axis1=1, axis2=2) + (offsets**2).sum(axis=1)) / 6
    spread = np.einsum("gi,gij,gj->g", offsets, covariances, offsets)
    loss_variance = (2 * (covariances**2).sum(axis=(1, 2)) + 4 * spread) / 36
    mean, variance = posterior.compute_loss_moments()
    assert mean == pytest.approx(weights @ loss_mean, rel=1e-3)
    expected_variance = weights @ (loss_variance + loss_mean**2) - (weights @ loss_mean) ** 2
    assert variance == pytest.approx(expected_variance, rel=1e-2)
    sd = np.sqrt(covariances[:, 3, 3].clip(1e-300))
    expected_cdf = weights @ stats.norm.cdf(0.3, means[:, 3], sd)
    assert posterior.compute_cdf(U[[3]], np.array([0.3])) == pytest.approx(expected_cdf, abs=1e-4)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.floats(-2.5, 2.5), st.floats(-2.5, 2.5))
def test_the_two_quadratures_agree(n, log_rho, log_sigma):
    problem, rng = PROBLEM.replace(X=np.linspace(0, 1, n), y=None), np.random.default_rng(n)
    variances = (1.5 * np.exp(log_rho)) ** 2 * problem.spectrum.values
    y = rng.normal(0, np.sqrt(variances + (0.4 * np.exp(log_sigma)) ** 2))
    with pm.Model() as model:
        pm.LogNormal("rho", np.log(1.5), 1)
        pm.LogNormal("sigma", np.log(0.4), 1)
    vectors = problem.spectrum.vectors
    mean, sd = integrate_model(model, problem.replace(y=vectors @ y)).compute_moments().marginals
    posterior = RidgePosterior(problem, y[None])
    assert_allclose(vectors @ posterior.mean[0], mean, atol=2e-3 * sd.min())
    assert posterior.compute_loss_moments()[0] == pytest.approx(np.mean(sd**2), rel=5e-3)


def test_tuned_ridges_optimize_their_criteria_by_direct_solve():
    posterior, y = RidgePosterior(PROBLEM, (PROBLEM.y @ U)[None]), PROBLEM.y

    def compute_deviance(lam):
        covariance = PROBLEM.K + lam * np.eye(6)
        scale = y @ np.linalg.solve(covariance, y) / 6
        return -stats.multivariate_normal.logpdf(y, cov=scale * covariance)

    def compute_leave_one_out_error(lam):
        others = [PROBLEM.replace(X=np.delete(X, i), y=np.delete(y, i)) for i in range(6)]
        return sum((gs.krr(others[i], lam, X[[i]])[0] - y[i]) ** 2 for i in range(6))

    for fit, criterion in [
        (posterior.fit_empirical_bayes(), compute_deviance),
        (posterior.fit_leave_one_out(), compute_leave_one_out_error),
    ]:
        lam = PROBLEM.spectrum.values[0] * (y @ U[:, 0] / fit.mean[0, 0] - 1)
        assert_allclose(U @ fit.mean[0], gs.krr(PROBLEM, lam))
        assert np.argmin([criterion(lam * np.exp(step)) for step in (0, -4, -0.5, 0.5, 4)]) == 0


def test_claim_fails_if_the_posterior_assumes_the_wrong_prior(monkeypatch):
    def build_posterior(problem, y):
        return RidgePosterior(problem.replace(sigma=10 * problem.sigma), y)

    monkeypatch.setattr(unknown_hyperparameters, "RidgePosterior", build_posterior)
    decisions = decide_checks("unknown-hyperparameters")
    assert decisions[0].verdict == "fail"
    assert decisions[-1].verdict == "fail"


def test_claim_reports_a_finding_and_converts_to_arviz():
    results = gs.run({"claims": "unknown-hyperparameters", "problems": [{"name": "P", "n": 20}]})
    assert results.attrs["verdict"] == "pass"
    assert "At n = 20, full Bayes had" in gs.report(results).sections[0].blocks[0].text
    loss = gs.to_arviz(results["claims/unknown-hyperparameters/P"])["posterior"]["loss"]
    assert loss.dims == ("chain", "draw", "tuning", "sample_size")


def test_equivalence_passes_the_hierarchical_model():
    decisions = decide_checks("equivalence", ModelFile.find("hierarchical"))
    assert decisions[0].name == "The sampled mean is KRR averaged over λ"
    assert [decision.verdict for decision in decisions] == ["pass"] * 5


def test_equivalence_fails_a_hierarchical_model_with_the_wrong_spectrum():
    model = edit_hierarchical_model("np.sqrt(basis.values)", "np.sqrt(basis.values**2)")
    decisions = decide_checks("equivalence", model)
    assert decisions[0].verdict == "fail"
    assert decisions[3].verdict == "fail"


def test_equivalence_explains_a_hyperparameter_that_it_cannot_average_over():
    model = edit_hierarchical_model('LogNormal("rho"', 'LogNormal("eta"')
    (decision,) = decide_checks("equivalence", model, draws=20)
    assert decision.verdict == "inconclusive"
    assert "priors on eta," in decision.note
