"""`LatentGaussianModel` against covariances, densities and integrals computed directly."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import integrate, stats
from sklearn.gaussian_process.kernels import Matern

from gpstudy.inference.collapsed_model import CollapsedModel
from gpstudy.inference.gaussian import ExactConditioner
from gpstudy.inference.latent_model import LatentGaussianModel

X = np.linspace(0, 5, 8)[:, None]
Y = np.sin(X[:, 0])
COUNTS = np.arange(8) % 5
GROUP = np.arange(8) % 3
K = Matern(2)(X) + 1e-6 * np.eye(8)


@pytest.fixture(autouse=True, scope="module")
def _skip_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@pytest.fixture(scope="module")
def count_model(_skip_compilation):
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern32(1, pm.math.exp(pm.Normal("log_ell")))
        gp = pm.gp.Latent(cov_func=kernel)
        effects = pm.Normal("effects", pm.Normal("a", 1, 3), pm.HalfNormal("tau"), shape=3)
        mu = 2 * pm.math.exp(gp.prior("f", X) + effects[GROUP])
        pm.NegativeBinomial("y", mu, pm.Exponential("alpha", 1), observed=COUNTS)
        pm.Normal("forgotten", shape=2)
        gp.conditional("f_test", X[:2] + 0.1)
    return LatentGaussianModel(model)


@pytest.fixture(scope="module")
def conditional(count_model):
    values = {"log_ell": np.log(2), "tau": 0.5, "alpha": 4}
    return count_model.condition(count_model.prior.build_point(values))


def test_variables_are_classified_by_structure(count_model):
    assert count_model.hyperparameters == ["log_ell", "tau", "alpha"]
    assert count_model.latent == ["a", "effects", "f_rotated_"]
    assert count_model.unused == ["forgotten"]
    assert count_model.predictions == ["f_test"]


def test_jacobians_give_each_variables_covariance(conditional):
    expected = {
        "a": np.full((8, 8), 9),
        "effects": 0.25 * (GROUP[:, None] == GROUP),
        "f_rotated_": K,
    }
    for name, jacobian in conditional.jacobians.items():
        np.testing.assert_allclose(jacobian @ jacobian.T, expected[name], atol=1e-5)
    np.testing.assert_allclose(conditional.offset, 1)


def test_likelihood_matches_scipy(count_model, conditional):
    p = 4 / (4 + 2 * np.exp(Y))
    assert count_model.likelihoods[0].family == "NegativeBinomial"
    np.testing.assert_allclose(conditional.compute_parameters(Y)["y"]["p"], p)
    actual = conditional.compute_log_likelihood(Y[None])[0]
    np.testing.assert_allclose(actual, stats.nbinom(4, p).logpmf(COUNTS))


def compute_log_evidence(latent_model):
    return CollapsedModel(latent_model.graphs).build_density()(np.empty((1, 0)))[0]


@pytest.mark.parametrize("is_marginal", [False, True])
def test_evidence_is_exact_for_normal_likelihood(is_marginal):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 2) * np.ones(8)
        if is_marginal:
            pm.MvNormal("y", mean, K + 0.09 * np.eye(8), observed=Y)
        else:
            pm.Normal("y", pm.MvNormal("f", mean, K), 0.3, observed=Y)
    expected = stats.multivariate_normal(cov=K + 4 + 0.09 * np.eye(8)).logpdf(Y)
    actual = compute_log_evidence(LatentGaussianModel(model))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_poisson_evidence_is_within_laplace_error_of_quadrature():
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Normal("a")), observed=[400])
    expected, _ = integrate.quad(
        lambda a: stats.norm.pdf(a) * stats.poisson.pmf(400, np.exp(a)), 5, 7
    )
    actual = compute_log_evidence(LatentGaussianModel(model))
    # The error of Laplace's method is of order 1/count.
    assert actual == pytest.approx(np.log(expected), abs=1 / 400)


def test_affine_scan_is_latent_and_product_of_normals_is_not():
    with pm.Model() as model:
        walk = pytensor.scan(
            lambda step, state: 0.5 * state + step,
            pm.Normal("steps", shape=8),
            np.float64(0),
            return_updates=False,
        )
        pm.Normal("y", pm.Normal("scale") * walk, pm.math.exp(pm.Normal("log_sigma")), observed=Y)
    assert LatentGaussianModel(model).latent == ["steps"]


def test_fixed_variable_is_a_hyperparameter():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * X[:, 0], observed=Y)
    assert LatentGaussianModel(model, fixed=["a"]).hyperparameters == ["a"]


def test_quadratic_potential_has_a_predictor():
    with pm.Model() as model:
        f = pm.MvNormal("f", np.zeros(8), K) + pm.Normal("a")
        pm.Potential("fit", pm.logp(pm.Normal.dist(f, 0.3), Y))
    expected = stats.multivariate_normal(cov=K + 1 + 0.09 * np.eye(8)).logpdf(Y)
    actual = ExactConditioner(LatentGaussianModel(model)).bind().log_evidence
    assert LatentGaussianModel(model).latent == ["f", "a"]
    assert actual == pytest.approx(expected, abs=1e-6)


def test_normal_variable_in_any_kronecker_factor_is_a_hyperparameter():
    with pm.Model() as model:
        factors = [K[:2, :2], pm.math.exp(pm.Normal("log_variance")) * K[:4, :4]]
        pm.KroneckerNormal("y", np.zeros(8), covs=factors, sigma=0.3, observed=Y)
    assert LatentGaussianModel(model).hyperparameters == ["log_variance"]


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
@pytest.mark.parametrize("form", ["vector", "batch", "kronecker"])
def test_missing_entries_of_multivariate_data_are_integrated_out(form):
    y, inner = np.append(Y[:7], np.nan), K[:4, :4] + 0.1 * np.eye(4)
    covariance = np.kron(np.eye(2), inner)
    with pm.Model() as model:
        if form == "vector":
            pm.MvNormal("y", np.zeros(8), covariance, observed=y)
        elif form == "batch":
            pm.MvNormal("y", np.zeros(4), inner, observed=y.reshape(2, 4))
        else:
            factors = [np.eye(2), K[:4, :4]]
            pm.KroneckerNormal("y", np.zeros(8), covs=factors, sigma=0.1**0.5, observed=y)
    latent_model = LatentGaussianModel(model)
    expected = stats.multivariate_normal(cov=covariance[:7, :7]).logpdf(Y[:7])
    assert compute_log_evidence(latent_model) == pytest.approx(expected)
    assert ExactConditioner(latent_model).bind().log_evidence == pytest.approx(expected)
