"""`gs.sample_model` against quadrature in NumPy and SciPy, and as a replacement for `pm.sample`."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats
from threadpoolctl import threadpool_limits

import gpstudy as gs
from gpstudy.inference import collapsed_model, collapsed_sampler
from gpstudy.inference.collapsed_model import CollapsedModel
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.sampling.collapse import has_periodic_dependence
from gpstudy.simulation.graph.density import Density

X = np.linspace(0, 1, 12)
Y = 1 + np.sin(5 * X) + 0.3 * np.random.default_rng(0).standard_normal(12)
# About 100 means are compared, so the chance of any false alarm is below 1e-3.
MAX_Z_SCORE = 4.5


def compute_kernel(x, length):
    return np.exp(-0.5 * (np.subtract.outer(x, x) / length) ** 2)


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    assert abs(draws.mean() - expected) <= MAX_Z_SCORE * az.mcse(draws)


def assert_moments(draws, weights, means, variances=0):
    """Compare `draws` with a mixture that has `weights`, `means` and `variances`."""
    mean = np.sum(weights * means)
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, np.sum(weights * ((means - mean) ** 2 + variances)))


def integrate_normal_model(covariances, y, log_prior, noise_variance):
    """Return each grid point's posterior probability, and the mean and variance of η[0]."""
    total = covariances + np.multiply.outer(noise_variance, np.eye(len(y)))
    inverse, row = np.linalg.inv(total), covariances[..., 0, :]
    weights = special.softmax(log_prior - (y @ inverse @ y + np.linalg.slogdet(total)[1]) / 2)
    explained = np.einsum("...i,...ij,...j", row, inverse, row)
    return weights, (row * (inverse @ y)).sum(axis=-1), row[..., 0] - explained


def build_normal_model(kind):
    with pm.Model(coords={"row": list("abcdefghijkl")}) as model:
        length, sigma = pm.LogNormal("length", -1, 0.5), pm.LogNormal("sigma", -1, 0.5)
        pm.Potential("penalty", -2 * length)
        intercept, x = pm.Normal("intercept", 0, 2), pm.Data("x", X, dims="row")
        kernel = pm.gp.cov.ExpQuad(1, ls=length)
        if kind == "marginal":
            gp = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(intercept), cov_func=kernel)
            gp.marginal_likelihood("y", x[:, None], Y, sigma=sigma, dims="row")
            gp.conditional("eta", X[:1, None])
        else:
            gp = pm.gp.Latent(cov_func=kernel)
            f = gp.prior("f", x[:, None], dims="row")
            eta = pm.Deterministic("eta", intercept + f, dims="row")
            pm.Normal("y", eta, sigma, observed=Y, dims="row")
    return model


@pytest.fixture(scope="module", params=["latent", "marginal"])
def sampled(request):
    model = build_normal_model(request.param)
    return model, gs.sample_model(model, draws=250)


@pytest.fixture(autouse=True)
def _replace_pm_sample(monkeypatch):
    """Return independent draws in place of NUTS, which takes seconds to compile."""

    def sample_noise(draws, chains, model, **options):
        rng = np.random.default_rng(0)
        posterior = {rv.name: rng.normal(size=(chains, draws)) for rv in model.free_RVs}
        diverging = np.full((chains, draws), "divergent" in model.named_vars)
        return az.from_dict({"posterior": posterior, "sample_stats": {"diverging": diverging}})

    monkeypatch.setattr(pm, "sample", sample_noise)


def test_normal_posterior_matches_quadrature(sampled):
    trace, grid = sampled[1], np.linspace(-4, 2, 70)
    log_length, log_sigma = np.meshgrid(grid, grid, indexing="ij")
    covariances = np.array([4 + compute_kernel(X, np.exp(x)) + 1e-6 * np.eye(12) for x in grid])
    log_prior = -2 * (log_length + 1) ** 2 - 2 * (log_sigma + 1) ** 2 - 2 * np.exp(log_length)
    weights, means, variances = integrate_normal_model(
        covariances[:, None], Y, log_prior, np.exp(2 * log_sigma)
    )
    assert trace.attrs["method"] == "collapsed"
    assert_moments(np.log(trace["posterior"]["length"]), weights, log_length)
    assert_moments(np.log(trace["posterior"]["sigma"]), weights, log_sigma)
    assert_moments(trace["posterior"]["eta"][..., 0], weights, means, variances)


@pytest.mark.filterwarnings("ignore:Detected variables likely created by GP objects")
@pytest.mark.filterwarnings("ignore:The effect of Potentials")
def test_trace_works_with_pymc_and_arviz(sampled):
    model, trace = sampled[0], sampled[1].isel(draw=slice(10), missing_dims="ignore")
    options = {"model": model, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    assert set(trace["posterior"]) == {x.name for x in model.unobserved_RVs}
    assert trace["observed_data"]["y"].sel(row="b") == Y[1]
    assert trace["constant_data"]["x"].dims == ("row",)
    assert "length" in az.summary(trace).index
    assert np.isfinite(pm.compute_log_likelihood(trace, **options)["log_likelihood"]["y"]).all()
    predictive = pm.sample_posterior_predictive(trace, random_seed=0, **options)
    assert predictive["posterior_predictive"]["y"].shape == (4, 10, 12)


def test_repeated_draws_do_not_inflate_ess(sampled):
    draw_ids = sampled[1]["sample_stats"]["draw_id"].values.ravel()
    assert (np.diff(draw_ids) >= 0).all()
    # The estimate of an ESS from 1,000 draws has a relative sd of about 0.1.
    exact_ess = draw_ids.size**2 / np.square(np.bincount(draw_ids)).sum()
    assert az.ess(sampled[1]["posterior"]["length"].values) < 1.4 * exact_ess


def test_draws_do_not_depend_on_the_thread_count():
    with pm.Model() as model:
        f = pm.Normal("f", 0, pm.HalfNormal("scale"), shape=2)
        pm.Poisson("y", pm.math.exp(f), observed=[0, 3])
        pm.Normal("prediction", f)
    expected = gs.sample_model(model, draws=250)["posterior"].to_dataset()
    with threadpool_limits(2):
        trace = gs.sample_model(model, draws=250)
    assert trace.attrs["method"] == "collapsed-laplace"
    xr.testing.assert_equal(trace["posterior"].to_dataset(), expected)


def test_funnel_in_a_centred_group_scale_matches_quadrature():
    errors, grid = np.linspace(0.5, 1.5, 12), np.linspace(-12, 3, 1500)
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("mean", 0, 2), pm.HalfCauchy("scale", 1), shape=12)
        pm.Normal("y", effects, errors, observed=Y)
    posterior = gs.sample_model(model)["posterior"]
    covariances = 4 + np.exp(2 * grid)[:, None, None] * np.eye(12)
    total = covariances + np.diag(errors**2)
    log_prior = stats.halfcauchy.logpdf(np.exp(grid)) + grid
    weights = integrate_normal_model(total, Y, log_prior, 0)[0]
    assert_moments(np.log(posterior["scale"]), weights, grid)
    assert_mean(
        posterior["effects"][..., 0],
        weights @ (covariances[:, 0] * (Y @ np.linalg.inv(total))).sum(1),
    )


def test_deterministic_of_an_observed_variable_uses_the_data():
    with pm.Model() as model:
        f = pm.Normal("f", shape=12)
        pm.Deterministic("residual", pm.Normal("y", f, observed=Y) - f)
    posterior = gs.sample_model(model, draws=5)["posterior"]
    np.testing.assert_allclose(posterior["residual"], Y - posterior["f"])


def test_potential_that_excludes_a_region_truncates_the_posterior():
    with pm.Model() as model:
        sigma = pm.LogNormal("sigma", initval=0.5)
        pm.Potential("bound", pm.math.switch(sigma < 0.8, 0, -np.inf))
        pm.Normal("y", pm.Normal("f"), sigma, observed=Y)
    trace, grid = gs.sample_model(model), np.linspace(-3, np.log(0.8), 2000)
    weights = integrate_normal_model(np.ones((12, 12)), Y, -(grid**2) / 2, np.exp(2 * grid))[0]
    assert trace.attrs["method"] == "collapsed"
    assert_moments(np.log(trace["posterior"]["sigma"]), weights, grid)


def test_two_modes_in_the_length_get_their_masses():
    x = np.linspace(0, 1, 30)
    y = np.sin(3 * x) + 0.3 * np.sin(40 * x)
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, ls=pm.LogNormal("length", -1.5, 1.5))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma=0.15)
    trace, grid = gs.sample_model(model, draws=250), np.linspace(-8, 5, 1500)
    covariances = np.array([compute_kernel(x, np.exp(value)) for value in grid])
    log_prior = stats.norm.logpdf(grid, -1.5, 1.5)
    weights = integrate_normal_model(covariances, y, log_prior, 0.15**2 + 1e-6)[0]
    assert 0.05 < weights[grid < -2].sum() < 0.95
    assert trace.attrs["mode_count"] == 2
    assert_mean(np.log(trace["posterior"]["length"]) < -2, weights[grid < -2].sum())


def test_fixed_basis_evidence_is_exact_and_reads_no_rows():
    x = np.linspace(0, 1, 60)
    with pm.Model() as model:
        kernel = pm.LogNormal("variance") * pm.gp.cov.ExpQuad(1, ls=0.3)
        gp = pm.gp.HSGP(m=[6], c=2, cov_func=kernel)
        mu = 3 + gp.prior("f", x[:, None]) + pm.Normal("slope", 1, 2) * x
        pm.Normal("y", mu, pm.LogNormal("sigma"), observed=np.sin(x))
    collapsed = CollapsedModel(LatentGaussianModel(model).graphs)
    frequencies = np.pi * np.arange(1, 7) / 2
    basis = np.sin(np.outer(x + 0.5, frequencies))
    spectrum = np.sqrt(2 * np.pi) * 0.3 * np.exp(-0.5 * (0.3 * frequencies) ** 2)
    covariance = np.e * basis * spectrum @ basis.T + 4 * np.outer(x, x) + np.eye(60) / np.e**2
    expected = stats.multivariate_normal(3 + x, covariance).logpdf(np.sin(x))
    expected += 2 * stats.norm.logpdf(1)
    assert collapsed.row_count == 8
    assert collapsed.build_density()(np.array([[1.0, -1.0]]))[0] == pytest.approx(expected)


LIKELIHOODS = {
    "Poisson": ([0, 3], lambda f: {"mu": pm.math.exp(f)}, lambda f: stats.poisson(np.exp(f))),
    "Bernoulli": ([1, 1], lambda f: {"logit_p": f}, lambda f: stats.bernoulli(special.expit(f))),
    "Binomial": (
        [0, 1],
        lambda f: {"n": 20, "p": pm.math.sigmoid(f - 3)},
        lambda f: stats.binom(20, special.expit(f - 3)),
    ),
    "NegativeBinomial": (
        [1, 9],
        lambda f: {"mu": pm.math.exp(f), "alpha": 3},
        lambda f: stats.nbinom(3, 3 / (3 + np.exp(f))),
    ),
    "Gamma": (
        [0.2, 4.0],
        lambda f: {"alpha": 2, "beta": pm.math.exp(-f)},
        lambda f: stats.gamma(2, scale=np.exp(f)),
    ),
}


@pytest.mark.parametrize("family", LIKELIHOODS)
def test_weighted_posterior_matches_quadrature(family):
    y, build_parameters, build_distribution = LIKELIHOODS[family]
    x = np.array([0.0, 1.0])
    with pm.Model() as model:
        kernel = pm.LogNormal("scale", 0, 0.4) ** 2 * pm.gp.cov.ExpQuad(1, ls=1)
        f = pm.gp.Latent(cov_func=kernel).prior("f", x[:, None])
        getattr(pm, family)("y", **build_parameters(f), observed=y)
    trace = gs.sample_model(model, draws=250)
    grid = np.linspace(-10, 10, 161)
    log_scale, *values = np.meshgrid(np.linspace(-1.8, 1.8, 25), grid, grid)
    values = np.stack(values, axis=-1)
    standardized = values / np.exp(log_scale)[..., None]
    log_density = stats.multivariate_normal(cov=compute_kernel(x, 1)).logpdf(standardized)
    log_density = log_density.reshape(log_scale.shape)
    log_density += stats.norm.logpdf(log_scale, 0, 0.4) - 2 * log_scale
    distribution = build_distribution(values[:, :1])
    logp = distribution.logpdf if family == "Gamma" else distribution.logpmf
    log_density += logp(y).sum(axis=-1)
    weights = special.softmax(log_density)
    assert trace.attrs["method"] == "collapsed-laplace"
    assert_moments(np.log(trace["posterior"]["scale"]), weights, log_scale)
    assert_moments(trace["posterior"]["f"][..., 0], weights, values[..., 0])


def test_weights_correct_a_skewed_laplace_approximation():
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("f", 0, 1.2)), observed=0)
    draws, grid = gs.sample_model(model)["posterior"]["f"], np.linspace(-12, 6, 2000)
    weights = special.softmax(stats.norm.logpdf(grid, 0, 1.2) - np.exp(grid))
    assert abs(draws.mean() - grid[weights.argmax()]) > MAX_Z_SCORE * az.mcse(draws.values)
    assert_moments(draws, weights, grid)


def test_seed_determines_the_draws_and_the_model_is_unchanged():
    with pm.Model() as model:
        f = pm.Normal("f")
        pm.Normal("y", f, observed=1.0)
        prediction = pm.Normal("prediction", f)
        generator = prediction.owner.inputs[0].get_value(borrow=True)
        state = generator.bit_generator.state
        first, repeated, other = (gs.sample_model(draws=5, seed=x)["posterior"] for x in (1, 1, 2))
    xr.testing.assert_equal(first.to_dataset(), repeated.to_dataset())
    assert (first["prediction"] != other["prediction"]).all()
    assert list(model.named_vars) == ["f", "y", "prediction"]
    assert generator.bit_generator.state == state


@pytest.mark.parametrize(
    ("add_likelihood", "reason"),
    [
        (lambda f: pm.StudentT("y", nu=3, mu=f, observed=[0, 9]), "not log-concave"),
        (lambda f: pm.Categorical("y", logit_p=f, observed=[0, 1]), "does not factorize"),
        (lambda f: pm.MvNormal("y", f, np.eye(2), observed=[0, np.nan]), "missing entries"),
        (lambda f: pm.Poisson("y", (f + 0.1) ** 2, observed=[4, 4]), "not log-concave"),
        (
            lambda f: pm.Poisson(
                "y", pm.math.exp(pm.Normal("g", 0, 30, shape=40)), observed=[0] * 40
            ),
            "weights of the latent values",
        ),
        (
            lambda f: pm.Normal(
                "y", pm.Normal("g", 0, pm.HalfNormal("s"), shape=500), observed=np.zeros(500)
            ),
            "gradient is cheap",
        ),
        (lambda f: pm.Normal("y", f * pm.Bernoulli("b", 0.5), observed=[0, 1]), "discrete"),
        (lambda f: pm.Normal("y", f, pm.Gamma("s", 2, 2, shape=17).sum(), observed=[0, 1]), "17"),
        (lambda f: pm.Normal("z", pm.Normal("y", f, observed=[0, 1])), "observed variable"),
    ],
)
@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_unsupported_model_falls_back_with_its_reason(add_likelihood, reason):
    with pm.Model():
        add_likelihood(pm.Normal("f", shape=2))
        trace = gs.sample_model()
    assert reason in trace.attrs["reason"]
    assert trace.attrs["method"] == ("compound" if reason == "discrete" else "nuts")
    assert trace.attrs["warning"] == ""


def test_density_that_differs_from_pymc_falls_back(monkeypatch):
    compress = collapsed_model.compress_normal_term
    monkeypatch.setattr(collapsed_model, "compress_normal_term", lambda *x: 1.1 * compress(*x))
    with pm.Model():
        pm.Normal("y", pm.Normal("f"), observed=Y)
        assert "differs from PyMC's" in gs.sample_model().attrs["reason"]


@pytest.mark.parametrize(("attempt_count", "method"), [(1, "nuts"), (3, "collapsed")])
def test_poor_proposal_is_refitted_or_falls_back(monkeypatch, attempt_count, method):
    adapt = collapsed_sampler.adapt_proposal
    monkeypatch.setattr(collapsed_sampler, "_MAX_ATTEMPTS", attempt_count)

    def adapt_and_shift(*arguments):
        proposal = adapt(*arguments)
        return proposal._replace(centers=proposal.centers + 0.8)

    monkeypatch.setattr(collapsed_sampler, "adapt_proposal", adapt_and_shift)
    with pm.Model():
        pm.Normal("y", pm.Normal("f"), pm.LogNormal("sigma"), observed=Y)
        assert gs.sample_model(draws=250).attrs["method"] == method


def test_many_modes_fall_back_with_a_warning():
    with pm.Model() as model:
        mu = pm.Normal("f", 0, 0.1) + pm.math.cos(6 * pm.Normal("phase"))
        pm.Normal("y", mu, 0.3, observed=1.0)
    with pytest.warns(UserWarning, match="modes, which the chains may not all visit"):
        assert "may have missed" in gs.sample_model(model).attrs["reason"]


@pytest.mark.parametrize("is_period_free", [True, False])
def test_only_a_free_period_is_a_periodic_dependence(is_period_free):
    with pm.Model() as model:
        value = pm.LogNormal("value")
        period, length = (value, 1.0) if is_period_free else (1.0, value)
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.Periodic(1, period, length))
        gp.marginal_likelihood("y", X[:, None], Y, sigma=0.3)
    assert has_periodic_dependence(Density(model, model.free_RVs)) == is_period_free


def test_unhealthy_chains_are_warned_about_and_recorded():
    with pm.Model() as model:
        pm.Gamma("divergent", 2, 1)
    with pytest.warns(UserWarning, match="4,000 transitions diverged") as record:
        trace = gs.sample_model(model)
    assert trace.attrs["warning"] == str(record[0].message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "model must be"), ((pm.Model(),), "free variable"), ((pm.Model(), 0), "draws")],
)
def test_invalid_argument_is_refused(arguments, message):
    with pytest.raises(gs.InputError, match=message):
        gs.sample_model(*arguments)
