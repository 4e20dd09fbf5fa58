import arviz as az
import numpy as np
import pymc as pm
import pytest
from gaussian_posterior import compute_gaussian_posterior
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs
from gpstudy.simulation.loading import ModelFile

MODELS = ["spectral", "latent", "marginal", "weights"]
X_TEST = [0.25, 0.8]
# Five standard errors: about one false alarm in a million per comparison.
Z = 5


def assert_within_mcse(trace, name, mean=None, sd=None):
    draws = trace["posterior"][name]
    for method, exact in {"mean": mean, "sd": sd}.items():
        if exact is not None:
            estimate = getattr(draws, method.replace("sd", "std"))(["chain", "draw"])
            mcse = az.mcse(trace, var_names=name, method=method)[name]
            assert (abs(estimate - exact) < Z * mcse).all()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_sampled_posterior_matches_exact_posterior_at_any_scale(reference, model, scale):
    problem = reference.replace(rho=1.5 * scale, sigma=0.4 * scale, y=reference.y * scale)
    trace = gs.sample_posterior(problem, model, X_TEST)
    mean, sd = gs.exact_posterior(problem, X_TEST)
    assert az.ess(trace, var_names="f")["f"].min() > 400
    assert_within_mcse(trace, "f", mean[:6], sd[:6])
    assert_within_mcse(trace, "f_test", mean[6:], sd[6:])


@pytest.mark.parametrize("model", MODELS)
def test_prior_draws_have_the_joint_covariance(reference, model):
    draws = gs.sample_prior(reference.replace(y=None), model, X_TEST, draws=20_000)
    joined = np.hstack([draws.f, draws.f_test, draws.y - draws.f])
    expected = np.zeros((14, 14))
    expected[:8, :8] = 2.25 * reference.gram(reference.with_inputs(X_TEST))
    expected[8:, 8:] = 0.16 * np.eye(6)
    errors = np.sqrt((np.outer(expected.diagonal(), expected.diagonal()) + expected**2) / 20_000)
    assert (np.abs(joined.T @ joined / 20_000 - expected) < Z * errors).all()


EDGE_CASES = {
    "timestamps": gs.Problem(1.7e9 + np.arange(5), Matern(3, nu=1.5), 1.3, 0.3, [1, 0, 2, 1, -1]),
    "repeats": gs.Problem([0, 0, 1], RBF(1), 1.3, 0.3, [0, 1, 2]),
    "close points": gs.Problem(np.linspace(0, 0.1, 200), RBF(1), 1.3, 0.3, np.cos(np.arange(200))),
    "tiny scale": gs.Problem(np.arange(9), Matern(3), 1e-3, 1e-4, 1e-3 * np.sin(np.arange(9))),
    "one input": gs.Problem([0.5], RBF(1), 1.3, 0.3, [1]),
    "features": gs.Problem(np.arange(9), DotProduct(0), 1.3, 0.3, np.arange(9)),
    "a function": gs.Problem(
        np.arange(1, 9), lambda A, B: np.minimum(A, B.T), 1.3, 0.3, np.arange(8)
    ),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("case", EDGE_CASES)
def test_model_passes_exact_verification_on_edge_case(model, case):
    result = gs.verify(
        model, EDGE_CASES[case], tolerance=1e-8 if model in ("spectral", "weights") else 0.01
    )
    assert result.verdict == "pass"
    assert result.method == "exact"


def test_hsgp_is_invariant_to_input_offset():
    shifted = EDGE_CASES["timestamps"]
    plain = shifted.replace(X=np.arange(5))
    posteriors = [
        compute_gaussian_posterior(ModelFile.find("hsgp").build(p), ["f"]) for p in (shifted, plain)
    ]
    assert_allclose(*posteriors, atol=1e-9)


def test_pm_draw_accepts_spectral_model(reference):
    model = ModelFile.find("spectral").build(reference)
    f, y = pm.draw([model["f"], model["y"]], 2000, random_seed=0, mode="FAST_COMPILE")
    assert abs(np.std(y - f) / 0.4 - 1) < Z / np.sqrt(2 * y.size)


def test_hierarchical_posterior_matches_quadrature(problem):
    offsets = np.linspace(-3, 3, 81)
    rho, sigma = (
        grid.ravel()
        for grid in np.meshgrid(problem.rho * np.exp(offsets), problem.sigma * np.exp(offsets / 2))
    )
    eigenvalues, eigenvectors = np.linalg.eigh(problem.K)
    sds = np.sqrt(np.outer(rho**2, eigenvalues) + sigma[:, None] ** 2)
    logs = (
        stats.norm.logpdf(problem.y @ eigenvectors, scale=sds).sum(axis=1)
        - np.log(rho / problem.rho) ** 2 / 2
        - np.log(sigma / problem.sigma) ** 2 / 2
    )
    weights = np.exp(logs - np.max(logs))
    weights /= weights.sum()
    trace = gs.sample_posterior(problem, "hierarchical", X_TEST, draws=2000)
    assert trace["sample_stats"]["diverging"].sum() == 0
    for name, values in {"rho": rho, "sigma": sigma}.items():
        mean = weights @ values
        assert_within_mcse(trace, name, mean, np.sqrt(weights @ (values - mean) ** 2))
    for name, inputs in {"f": None, "f_test": X_TEST}.items():
        assert_within_mcse(trace, name, weights @ gs.krr_path(problem, (sigma / rho) ** 2, inputs))


@pytest.fixture
def general_problem(reference):
    """A problem with a prior mean, a σ per row and a PyMC covariance."""
    return reference.replace(
        kernel=0.5 * pm.gp.cov.Matern52(1, ls=0.4),
        sigma=[0.1, 0.5, 0.2, 1, 0.3, 0.4],
        mean=lambda X: 2 - 3 * X[:, 0],
    )


@pytest.mark.parametrize("model", [*MODELS, "hsgp"])
def test_model_uses_prior_mean_and_noise_per_row(general_problem, model):
    built = ModelFile.find(model).build(
        general_problem, X_TEST, **({"c": 8} if model == "hsgp" else {})
    )
    # HSGP omits a tail of the spectrum, and the others have at most a jitter of 1e-12.
    atol = 1e-6 if model == "hsgp" else 1e-9
    assert_allclose(
        compute_gaussian_posterior(built, ["f", "f_test"]),
        gs.exact_posterior(general_problem, X_TEST),
        atol=atol,
    )


def test_posterior_draws_use_prior_mean_and_noise_per_row(general_problem):
    trace, (mean, sd) = gs.sample_posterior(general_problem), gs.exact_posterior(general_problem)
    assert_within_mcse(trace, "f", mean, sd)


@pytest.mark.parametrize("model", [*MODELS, "hsgp", "hierarchical"])
def test_prior_draws_use_prior_mean_and_noise_per_row(general_problem, model):
    count = 4000
    draws = gs.sample_prior(general_problem, model, X_TEST, draws=count)
    noiseless_draws = gs.sample_prior(general_problem.replace(sigma=None), model, draws=count)
    assert "y" not in noiseless_draws
    for f, X in [
        (draws.f, general_problem.X),
        (draws.f_test, X_TEST),
        (noiseless_draws.f, general_problem.X),
    ]:
        assert (
            abs(f.mean("draw") - general_problem.evaluate_mean(X)) < Z * f.std("draw") / count**0.5
        ).all()
    # The hierarchical model multiplies every σ by one log-normal factor, which the logs separate.
    logs = np.log(abs(draws.y - draws.f) / general_problem.sigma)
    expected_log = -(np.euler_gamma + np.log(2)) / 2
    assert (abs(logs.mean("draw") - expected_log) < Z * logs.std("draw") / count**0.5).all()
