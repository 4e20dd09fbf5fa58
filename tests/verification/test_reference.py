"""The reference posterior against quadrature, which uses no part of gpstudy."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from gallery import X_NEW, N, X, Y
from scipy import special, stats
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared

import gpstudy as gs
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.verification.checks import trace as trace_checks
from gpstudy.verification.options import LikelihoodFactory, build_model_factory
from gpstudy.verification.reference.stated_posterior import StatedPosterior


def build_problem(ell, sigma):
    return gs.Problem(X, RBF(ell), 2, sigma, Y)


def assert_moments(trace, name, weights, values, within):
    """Compare the draws of `name` with a mixture of means `values` and variances `within`."""
    mean, draws = weights @ values, trace["posterior"][name]
    sd = np.sqrt(weights @ ((values - mean) ** 2 + within))
    for method, actual, exact in [("mean", draws.mean, mean), ("sd", draws.std, sd)]:
        error = az.mcse(trace, var_names=name, method=method)[name]
        assert (abs(actual(["chain", "draw"]) - exact) < 5 * error).all()


def test_reference_posterior_matches_quadrature():
    with pm.Model() as model:
        pm.Gamma("ell", 3, 1.5), pm.HalfNormal("sigma", 1)
    ell, sigma = (
        x.ravel() for x in np.meshgrid(np.linspace(0.5, 3.5, 90), np.linspace(0.15, 1.2, 70))
    )
    both = np.vstack([X, X_NEW])
    K = 4 * np.exp(-((both - both.T) ** 2) / (2 * ell[:, None, None] ** 2))
    C = K[:, :N, :N] + sigma[:, None, None] ** 2 * np.eye(N)
    inverse = np.linalg.inv(C)
    logs = -(Y @ inverse @ Y + np.linalg.slogdet(C)[1]) / 2
    logs += stats.gamma(3, scale=1 / 1.5).logpdf(ell) + stats.halfnorm.logpdf(sigma)
    weights = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    gain = K[:, N:, :N] @ inverse
    variances = 4 - np.einsum("gij,gij->gi", gain, K[:, N:, :N])

    trace = gs.reference_posterior(model, build_problem, X_NEW, draws=500)
    assert az.ess(trace)["ell"] > 800
    for name, values, within in [
        ("ell", ell, 0),
        ("sigma", sigma, 0),
        ("f_test", gain @ Y, variances),
    ]:
        assert_moments(trace, name, weights, values, within)


def test_same_seed_gives_same_draws():
    with pm.Model() as model:
        pm.HalfNormal("sigma")
    first, again = (
        gs.reference_posterior(model, lambda sigma: build_problem(2, sigma), draws=5) for _ in "ab"
    )
    assert first.equals(again)


def test_multimodal_or_high_dimensional_posterior_raises_no_reference():
    with pm.Model() as model:
        pm.Normal("slope", 0, 2), pm.LogNormal("many", shape=17), pm.LogNormal("period", 1, 0.7)
    grid = np.arange(24.0)
    for function, message in [
        (
            lambda slope: build_problem(2, 0.4).replace(
                y=Y + 3 * X[:, 0], mean=lambda x: slope**2 * x
            ),
            "several modes",
        ),
        # A cycle of 4, actual at whole numbers, is also one of 4/3 or 8.
        (
            lambda period: gs.Problem(
                grid, ExpSineSquared(1, period), 1, 0.5, np.sin(np.pi * grid / 2)
            ),
            "several modes",
        ),
        (lambda many: build_problem(many.mean(), 0.4), "17 free numbers"),
    ]:
        with pytest.raises(gs.NoReference, match=message):
            gs.reference_posterior(model, function)
    with pytest.raises(gs.InputError, match="must be a function"):
        gs.reference_posterior(model, build_problem(2, 0.4))


COUNTS = np.array([1, 7])


def build_poisson(f, a):
    return stats.poisson(np.exp(a + f))


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda f, a: pm.Poisson.dist(np.exp(a + f)),
        lambda f, a: build_poisson(f, float(a)),
        lambda f, a: build_poisson(np.array([f[0], f[1]]), a),
    ],
)
def test_likelihood_that_does_not_broadcast_gives_the_same_density(likelihood):
    with pm.Model() as model:
        pm.Normal("a")
    factory = build_model_factory(gs.Problem([0, 1], RBF(1), 1, None, COUNTS), model)
    actual, expected = (
        StatedPosterior(
            HyperparameterPrior(model, ["a"]), factory, LikelihoodFactory(x, model, "f"), 2
        )(np.array([[0.0], [1.0]]))
        for x in (likelihood, build_poisson)
    )
    assert np.isfinite(expected).all()
    assert actual == pytest.approx(expected, abs=1e-5)


def test_reference_under_a_stated_likelihood_matches_quadrature():
    with pm.Model() as model:
        pm.Normal("a", 0.5, 0.7)
    problem = gs.Problem([0, 1], RBF(1), 1, None, COUNTS)
    trace = gs.reference_posterior(model, problem, [0.4], draws=250, likelihood=build_poisson)
    a, *f = (x.ravel() for x in np.meshgrid(*[np.linspace(-5, 5, 51)] * 3))
    f, K = np.transpose(f), RBF(1)([[0], [1], [0.4]])
    logs = stats.norm.logpdf(a, 0.5, 0.7) + stats.multivariate_normal(cov=K[:2, :2]).logpdf(f)
    weights = special.softmax(logs + stats.poisson.logpmf(COUNTS, np.exp(a[:, None] + f)).sum(1))
    gain = np.linalg.solve(K[:2, :2], K[2, :2])
    for name, values, within in [
        ("a", a, 0),
        ("f", f, 0),
        ("f_test", f @ gain, 1 - gain @ K[2, :2]),
    ]:
        assert_moments(trace, name, weights, values, within)


def test_reference_refuses_a_likelihood_that_is_not_log_concave():
    problem = gs.Problem([0, 1], RBF(1), 1, None, [0, 5])
    with pytest.raises(gs.NoReference, match="not log-concave"):
        gs.reference_posterior(pm.Model(), problem, likelihood=lambda f: stats.t(3, f, 0.1))


def test_verify_judges_the_trace_of_a_count_model(monkeypatch):
    references, sample_reference = {}, trace_checks.sample_reference

    def sample_reference_once(posterior, test_inputs, length, *arguments):
        if length not in references:
            references[length] = sample_reference(posterior, test_inputs, length, *arguments)
        return references[length]

    # The reference does not depend on the trace, and takes most of the time.
    monkeypatch.setattr(trace_checks, "sample_reference", sample_reference_once)
    x, counts = X[::5], np.array([0, 4, 9, 2, 1, 5])
    with pm.Model() as model:
        kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.ExpQuad(1, 2)
        f = pm.gp.Latent(cov_func=kernel).prior("f", x)
        pm.Poisson("y", 2 * pm.math.exp(f), observed=counts)
    posterior = gs.sample_model(model, draws=1500)["posterior"].to_dataset()
    for shift, verdict in [(0, "pass"), (0.2, "fail")]:
        result = gs.verify(
            model,
            lambda eta: gs.Problem(x, RBF(2), eta, None, counts),
            trace=xr.Dataset({"eta": posterior["eta"], "f": posterior["f"] + shift}),
            likelihood=lambda f: stats.poisson(2 * np.exp(f)),
        )
        assert result.details["trace"].status == verdict
        assert result.verdict == verdict
