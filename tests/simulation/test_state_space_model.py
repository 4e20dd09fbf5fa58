"""The statespace model, and simulation through it."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs
from gpstudy.maths.distributions import compute_training_loss_distribution
from gpstudy.maths.risk import Risk, compute_exact_risk
from gpstudy.maths.solvers.markov.chain import Chain
from gpstudy.maths.solvers.state_space import SeriesPath
from gpstudy.simulation.graph.batches import Batch, evaluate_graphs
from gpstudy.simulation.graph.innovations import LongNormal
from gpstudy.simulation.graph.numpy_function import NumpyFunction
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.claims import expected_risk as claim

MATERN = Matern(0.05, nu=1.5)


@pytest.fixture
def series():
    return gs.Problem(np.random.default_rng(0).random(2500), MATERN, 1.3, 0.3, mean=4)


@pytest.mark.parametrize(
    "kernel",
    [Matern(1.0, nu=0.5), Matern(1.0, nu=2.5) + DotProduct(), 3 * MATERN + Matern(2.0, nu=0.5)],
    ids=str,
)
def test_innovations_give_the_kernels_covariance_without_jitter(kernel):
    X = np.array([0.3, 0, 1e-13, 2e-9, 0, 1e-5, 3e-5, 0.3, 0.30001, 7, 1e-200])
    problem, X_test = gs.Problem(X, kernel, 1.5, None, mean=lambda X: X[:, 0]), [0.1, 0.3, -2]
    model = ModelFile.find("statespace").build(problem, X_test)
    sizes = [variable.type.shape[0] for variable in model.free_RVs]
    units = np.split(np.eye(sum(sizes)), sizes[:1], axis=1)[: len(sizes)]
    batch = Batch([model["f"], model["f_test"]], stacked=model.free_RVs)
    root = np.hstack(batch(sum(sizes), units)) - np.append(X, X_test)
    assert_allclose(root.T @ root, 2.25 * problem.gram(problem.with_inputs(X_test)), atol=1e-13)
    gradients = pytensor.grad(model["f"][5], model.free_RVs)
    values = NumpyFunction(model.free_RVs, gradients)(*(unit[0] for unit in units))
    assert_allclose(np.concatenate(values), root[:, 5], atol=1e-14)


def test_nuts_matches_exact_posterior(reference):
    problem = reference.replace(X=reference.X[::-1], sigma=np.linspace(0.3, 0.8, 6), mean=1)
    posterior = gs.sample_posterior(problem, "statespace", X_test=[0.25]).posterior
    draws = np.concatenate([posterior.f, posterior.f_test], axis=-1).reshape(-1, 7)
    mean, sd = gs.exact_posterior(problem, [0.25])
    # Five standard errors, if the 4,000 draws have an ESS of 1,000.
    assert (abs(draws.mean(axis=0) - mean) < 5 * sd / np.sqrt(1000)).all()
    assert_allclose(draws.std(axis=0), sd, rtol=5 / np.sqrt(2000))
    assert gs.verify("statespace", reference, tolerance=1e-8).verdict == "pass"


def test_long_normal_equals_pymc_normal():
    mean, sd = np.linspace(-3, 3, 50), np.geomspace(0.1, 10, 50)
    long, plain = (kind.dist(mean, sd, shape=(4, 50)) for kind in (LongNormal, pm.Normal))
    draws = [
        pm.draw(distribution, 2, random_seed=0, mode="FAST_COMPILE")
        for distribution in (long, plain)
    ]
    assert_allclose(*draws, rtol=1e-12)
    assert_allclose(
        *evaluate_graphs([pm.logp(distribution, draws[0][0]) for distribution in (long, plain)]),
        rtol=1e-12,
    )


def test_non_matern_kernel_is_refused(reference):
    with pytest.raises(gs.InputError, match="needs Matérn"):
        gs.sample_prior(reference.replace(kernel=RBF()), "statespace")


def test_default_model_draws_series_of_a_million_rows():
    draw = gs.sample_prior(gs.Problem(np.arange(10**6), Matern(2.0, nu=0.5), 2, 0.5)).isel(draw=0)
    f, noise = draw.f.values, (draw.y - draw.f).values
    moments = [f @ f / 4, f[1:] @ f[:-1] / 4, noise @ noise * 4]
    # Each has a standard error below 0.0021.
    assert_allclose(np.divide(moments, 10**6), [1, np.exp(-0.5), 1], atol=0.01)


@pytest.mark.parametrize("X_test", [None, np.linspace(-0.1, 1, 30)])
@pytest.mark.parametrize("f", [None, lambda X: np.sin(40 * X[:, 0])])
def test_simulated_risk_matches_exact_risk(series, X_test, f):
    risk = gs.simulate_risk(series, [0.01, 10], X_test, f, replicates=1001)
    assert (risk.mcse < 0.05 * risk.exact).all()
    assert (abs(risk.estimate - risk.exact) < 5 * risk.mcse).all()
    assert "matrix" not in vars(series.gram_matrix)


def test_incorrect_state_space_form_raises_arithmetic_error(series):
    gram = series.gram_matrix
    (term,) = gram.markov_form.terms
    vars(gram)["chain"] = Chain.from_terms(
        (term._replace(rate=1.0001 * term.rate),), gram.ordering.gaps
    )
    with pytest.raises(ArithmeticError, match="disagrees with its formula"):
        gs.simulate_risk(series, replicates=2)


def test_memory_does_not_grow_with_the_replicates():
    problem = gs.Problem(np.linspace(0, 1, 10**5), MATERN, 1.3, 0.3)
    gs.simulate_risk(problem, replicates=2)
    tracemalloc.start()
    gs.simulate_risk(problem, replicates=300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * problem.n * 8 / 2


@pytest.mark.parametrize("length", [1e-4, 0.1, 100])
@pytest.mark.parametrize("lam", [1e-4, 0.05, 1e3])
@pytest.mark.parametrize("replicates", [2, 2000])
def test_loss_interval_without_eigenvalues_contains_exact_interval(
    problem, length, lam, replicates
):
    problem = problem.replace(kernel=Matern(length, nu=1.5))
    exact = compute_training_loss_distribution(problem.spectrum.values, lam, 1.3, 0.3, replicates)
    bounded = SeriesPath(problem.gram_matrix).build_training_loss_distribution(
        lam, 1.3, 0.3, replicates
    )
    assert exact.sd <= bounded.sd * (1 + 1e-12) < 3 * exact.sd
    (low, high), (exact_low, exact_high) = (
        bounded.compute_interval(1e-5),
        exact.compute_interval(1e-5),
    )
    assert low < exact_low < exact_high < high


def test_long_series_study_passes_and_rejects_incorrect_formula(monkeypatch):
    problems = [{"n": 15_000, "lengthscale": 0.01, "lam": [1.0], "claims": ["expected-risk"]}]
    study = {"replicates": 100, "problems": problems}
    assert gs.run(study).checks.verdict.values.tolist() == ["pass", "pass"]

    def compute_inflated_risk(*arguments):
        return Risk(*1.05 * np.array(compute_exact_risk(*arguments)))

    monkeypatch.setattr(claim, "compute_exact_risk", compute_inflated_risk)
    assert gs.run(study).checks.verdict.values.tolist() == ["fail", "fail"]


@pytest.mark.parametrize(
    "problem", [{}, {"claims": ["expected-risk"], "kernel": "rbf"}, {"claims": ["test-risk"]}]
)
def test_long_series_study_refuses_claims_that_need_gram_matrix(problem):
    with pytest.raises(gs.InputError, match=r"limited to 12,000.*only expected-risk"):
        gs.run({"problems": [problem | {"n": 10**6}]})


def test_study_fits_parameters_of_long_table(tmp_path):
    x = np.random.default_rng(0).random(13_000)
    y = gs.sample_prior(gs.Problem(x, MATERN, 1.3, 0.3)).y.values[0]
    np.savetxt(tmp_path / "t.csv", np.c_[x, y], delimiter=",", header="x,y", comments="")
    problem = {"data": tmp_path / "t.csv", "y": "y", "kernel": "matern32", "lam": [1.0]}
    results = gs.run({"claims": ["expected-risk"], "replicates": 100, "problems": [problem]})
    assert results.checks.verdict.values.tolist() == ["pass", "pass"]
