"""ArviZ's functions work with their defaults on the result of `gs.to_arviz`."""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs

DATA = Path(__file__).parent / "data"
X = np.linspace(0, 1, 30)
Y = np.sin(5 * X) + np.random.default_rng(1).normal(0, 0.5, 30)
PROBLEM = gs.Problem(X, RBF(0.4), rho=1.0, sigma=0.5, y=Y)
UNEQUAL_NOISE = PROBLEM.replace(sigma=np.linspace(0.3, 0.9, 30), mean=0.5)
MODEL_SOURCE = """
import numpy as np
import pymc as pm
import gpstudy as gs

def build(problem):
    X, y, covariance = problem.X, problem.y, gs.Covariance(problem)
    with pm.Model() as model:
        {}
    return model
"""
# These leave NUTS nothing to sample, so that nothing is compiled.
FIXED_F = "f = pm.Deterministic('f', pm.math.constant(np.sin(5 * X[:, 0])))"
MARGINAL = (
    "gp = pm.gp.Marginal(cov_func=covariance); gp.marginal_likelihood('y', X, y, {}); "
    "gp.conditional('f', X)"
)


@pytest.fixture(scope="module")
def trace():
    return gs.to_arviz(gs.sample_posterior(PROBLEM))


def sample_model_file(tmp_path, statements):
    path = tmp_path / "model.py"
    path.write_text(MODEL_SOURCE.format(statements))
    return gs.sample_posterior(PROBLEM, path, draws=100)


@pytest.mark.parametrize(("replicates", "chain_count"), [(200, 4), (50, 2), (75, 3), (101, 1)])
def test_losses_keep_every_replicate_in_order(replicates, chain_count):
    risk = gs.simulate_risk(PROBLEM, [0.1, 1], replicates=replicates)
    loss = gs.to_arviz(risk)["posterior"]["loss"]
    assert loss.dims == ("chain", "draw", "lam")
    assert_array_equal(loss, risk.loss.values.reshape(chain_count, -1, 2))


def test_arviz_summarizes_and_plots_losses():
    risk = gs.simulate_risk(PROBLEM, [0.1, 1])
    losses = gs.to_arviz(risk)
    assert_allclose(az.summary(losses, round_to="none")["mean"], risk.estimate)
    # ArviZ estimates an autocorrelation that is 0, which moves its MCSE by a few percent.
    assert_allclose(az.mcse(losses)["loss"], risk.mcse, rtol=0.15)
    assert_array_equal(losses["constant_data"]["exact"], risk.exact)
    assert len(az.plot_dist(losses).viz["figure"].item().axes) == 2
    assert len(az.plot_forest(losses).viz["figure"].item().axes) == 2
    plt.close("all")


@pytest.mark.parametrize("model", ["spectral", "marginal", "hierarchical"])
def test_log_likelihood_matches_scipy_with_noise_per_row(model):
    converted = gs.to_arviz(gs.sample_posterior(UNEQUAL_NOISE, model, draws=50))
    f, sd = converted["posterior"]["f"].values, UNEQUAL_NOISE.sigma
    if model == "hierarchical":
        sd = converted["posterior"]["sigma"].values[..., None] * sd / stats.gmean(sd)
    assert_allclose(converted["log_likelihood"]["y"], stats.norm.logpdf(Y, f, sd))
    noise = (converted["posterior_predictive"]["y"].values - f) / sd
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-5


def test_loo_matches_refitting_without_each_row(trace):
    expected = []
    for row in range(len(X)):
        others = PROBLEM.replace(X=np.delete(X, row), y=np.delete(Y, row))
        mean, sd = (moment[-1] for moment in gs.exact_posterior(others, X[[row]]))
        expected.append(stats.norm.logpdf(Y[row], mean, np.hypot(sd, 0.5)))
    # The Monte Carlo error of the log of a mean of importance weights.
    weights = np.exp(-trace["log_likelihood"]["y"])
    mcse = az.mcse(weights.to_dataset())["y"] / weights.mean(["chain", "draw"])
    assert (np.abs(az.loo(trace, pointwise=True).elpd_i - expected) < 5 * mcse).all()


def test_compare_ranks_the_true_noise_first(trace):
    noisier = gs.to_arviz(gs.sample_posterior(PROBLEM.replace(sigma=3.0), draws=200))
    assert list(az.compare({"noisier": noisier, "true": trace}).index) == ["true", "noisier"]


@pytest.mark.parametrize("plot", [az.plot_ppc_dist, az.plot_ppc_pit, az.plot_loo_pit])
def test_predictive_check_draws_one_panel(trace, plot):
    assert len(plot(trace.isel(draw=slice(200))).viz["figure"].item().axes) == 1
    plt.close("all")


def test_conversion_is_seeded_idempotent_and_leaves_its_argument_unchanged():
    original = gs.sample_posterior(PROBLEM, draws=10)
    converted = gs.to_arviz(original)
    assert "log_likelihood" not in original.children
    assert converted.equals(gs.to_arviz(original))
    assert converted.equals(gs.to_arviz(converted, seed=1))
    assert not converted.equals(gs.to_arviz(original, seed=1))


def test_student_t_model_gets_its_own_likelihood(tmp_path):
    statements = f"{FIXED_F}; pm.StudentT('y', nu=3, mu=f, sigma=0.2, observed=y)"
    converted = gs.to_arviz(sample_model_file(tmp_path, statements))
    distribution = stats.t(3, np.sin(5 * X), 0.2)
    assert_allclose(converted["log_likelihood"]["y"][1, 2], distribution.logpdf(Y), rtol=1e-6)
    quantiles = distribution.cdf(converted["posterior_predictive"]["y"]).ravel()
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-5


@pytest.mark.parametrize(
    ("statements", "sd"),
    [
        (f"{FIXED_F}; pm.Normal('y', f, problem.sigma, observed=y)", 0.5),
        (f"{FIXED_F}; pm.Normal('y', f, 0.7, observed=y); pm.HalfNormal('sigma')", 0.7),
        (MARGINAL.format("problem.sigma"), 0.5),
        (MARGINAL.format("pm.Deterministic('sigma', pm.math.constant(0.7))"), 0.7),
    ],
)
def test_model_file_gets_its_own_noise(tmp_path, statements, sd):
    converted = gs.to_arviz(sample_model_file(tmp_path, statements))
    expected = stats.norm.logpdf(Y, converted["posterior"]["f"], sd)
    assert_allclose(converted["log_likelihood"]["y"], expected, atol=1e-5)


def test_unknown_noise_warns_and_gives_no_log_likelihood(tmp_path):
    original = sample_model_file(tmp_path, MARGINAL.format(0.7))
    with pytest.warns(UserWarning, match="does not record its model's noise"):
        assert "log_likelihood" not in gs.to_arviz(original).children


def test_stored_trace_keeps_hyperparameters_and_data(tmp_path):
    study = {"claims": "equivalence", "models": "hierarchical", "draws": 20}
    in_memory = gs.run(study | {"problems": [{"name": "P", "n": 8}]})
    in_memory.to_netcdf(tmp_path / "results.nc", engine="h5netcdf")
    results = gs.load(tmp_path)
    task = results["claims/equivalence/P, hierarchical"]
    converted = gs.to_arviz(task)
    assert set(converted["posterior"].data_vars) == {"f", "f_test", "rho", "sigma", "lam"}
    assert_array_equal(converted["observed_data"]["y"], task["y"][:8])
    assert_array_equal(converted["constant_data"]["X"], task["X"][:8])
    assert_array_equal(converted["constant_data"]["X_test"], task["X"][8:])
    assert converted.equals(gs.to_arviz(results["traces/P, hierarchical"]))


@pytest.mark.parametrize("name", ["format-1.nc", "format-1-release-0.2.nc"])
def test_results_of_earlier_releases_convert(name):
    results = gs.load(DATA / name)
    risk, task = results["claims/expected-risk/Tiny"], results["claims/equivalence/Tiny, spectral"]
    assert_allclose(az.summary(gs.to_arviz(risk), round_to="none")["mean"], risk["estimate"])
    converted = gs.to_arviz(task)
    expected = stats.norm.logpdf(task["y"][:4], converted["posterior"]["f"], 0.3)
    assert_allclose(converted["log_likelihood"]["y"], expected)


def test_earlier_hierarchical_trace_gains_its_data_but_no_log_likelihood():
    results = gs.load(DATA / "format-1-release-0.2.nc")
    with pytest.warns(UserWarning, match="does not record"):
        converted = gs.to_arviz(results["traces/Tiny, hierarchical"])
    assert set(converted.children) == {
        "posterior",
        "sample_stats",
        "observed_data",
        "constant_data",
    }


@pytest.mark.parametrize(
    ("path", "message"),
    [("/", "Pass one task, such as results"), ("claims/calibration/Tiny", "has neither")],
)
def test_group_without_draws_is_refused(path, message):
    with pytest.raises(gs.InputError, match=message):
        gs.to_arviz(gs.load(DATA / "format-1.nc")[path])


@pytest.mark.parametrize("result", [None, np.ones(3), xr.Dataset({"risk": ("lam", [1.0])})])
def test_other_argument_is_refused(result):
    with pytest.raises(gs.InputError, match=r"^result: expected"):
        gs.to_arviz(result)


def test_traces_of_two_claims_on_one_problem_are_both_stored():
    def build_claim(value):
        def run_experiment(case):
            draws = xr.Dataset({"f": (("chain", "draw", "point"), np.full((2, 4, 1), value))})
            check = gs.claims.identity("One is one", 1, 1, 0, {"Two": 2})
            return gs.claims.Outcome(
                xr.Dataset(), [check], xr.DataTree.from_dict({"posterior": draws})
            )

        return gs.claims.Claim(title=f"Draws {value}", statement="None.", run=run_experiment)

    results = gs.run({"claims": [build_claim(1), build_claim(2)], "problems": [{"n": 4}]})
    with pytest.warns(UserWarning, match="does not record"):
        converted = [gs.to_arviz(task) for task in results["claims"].leaves]
    assert sorted(int(trace["posterior"]["f"].max()) for trace in converted) == [1, 2]
