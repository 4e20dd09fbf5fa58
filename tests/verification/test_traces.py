"""Traces with hyperparameters, and the other forms that draws come in."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from gallery import X_NEW, N, X, Y, cov
from scipy import stats
from sklearn.gaussian_process.kernels import Matern

import gpstudy as gs

FIXED = gs.Problem(X, Matern(2), 1.3, 0.4, Y)


def build_problem(sigma):
    return FIXED.replace(sigma=sigma)


def sample_posterior_f(problem, rng, shape, inputs=X):
    """From the problem's posterior, by plain linear algebra."""
    K, cross = problem.rho**2 * problem.kernel(X), problem.rho**2 * problem.kernel(inputs, X)
    gain = cross @ np.linalg.inv(K + problem.sigma**2 * np.eye(N))
    covariance = problem.rho**2 * problem.kernel(inputs) - gain @ cross.T
    return rng.multivariate_normal(gain @ Y, (covariance + covariance.T) / 2, shape, method="eigh")


def build_trace(**variables):
    dims = {name: ("chain", "draw", f"{name}_at")[: np.ndim(x)] for name, x in variables.items()}
    return xr.DataTree.from_dict(
        {"posterior": xr.Dataset({n: (dims[n], x) for n, x in variables.items()})}
    )


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=1.69 * cov.Matern32(1, 2)).prior("f", X)
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=Y)
    return model


@pytest.fixture(scope="module")
def joint():
    """Exact draws of σ, from a fine grid, each with its own f."""
    rng, grid = np.random.default_rng(0), np.linspace(0.15, 1.2, 400)
    logs = [
        stats.multivariate_normal(cov=1.69 * FIXED.K + s**2 * np.eye(N)).logpdf(Y) for s in grid
    ]
    weights = np.exp(logs) * stats.halfnorm.pdf(grid)
    sigma, f = rng.choice(grid, (2, 700), p=weights / weights.sum()), np.empty((2, 700, N))
    for value in np.unique(sigma):
        f[sigma == value] = sample_posterior_f(build_problem(value), rng, (sigma == value).sum())
    return sigma, f


def test_correct_trace_passes_and_report_plots_reference(model, joint):
    result = gs.testing.assert_equivalent(
        model, build_problem, trace=build_trace(sigma=joint[0], f=joint[1])
    )
    assert result.parts["trace"] == "pass"
    assert result.detectable <= 0.2
    assert {"trace-1", "prior-1", "posterior-1"} <= gs.report(result).figures().keys()


def test_wrong_hyperparameters_fail_only_trace_part(model, joint):
    result = gs.verify(model, build_problem, trace=build_trace(sigma=1.07 * joint[0]))
    assert [part for part, status in result.parts.items() if status == "fail"] == ["trace"]
    assert "`sigma` has the median" in result.diagnosis


def test_each_draw_of_f_is_compared_at_its_hyperparameters(joint):
    sigma, f = (x[:, :400] for x in joint)
    result = gs.verify(build_trace(sigma=2 * sigma, f=f), build_problem)
    assert result.verdict == "fail"
    assert "own hyperparameters" in result.diagnosis


def test_hyperparameters_need_priors_and_intended_function(joint):
    sigma, f = joint
    assert "priors are in the model" in gs.verify(build_trace(sigma=sigma), build_problem).diagnosis
    result = gs.verify(build_trace(sigma=sigma, f=f), build_problem(0.9))
    assert result.verdict == "inconclusive"
    assert "def intended(sigma)" in result.diagnosis


def test_short_faulty_trace_neither_passes_nor_gets_wrong_cause():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        for wrong in (FIXED.replace(rho=1.3**0.5), FIXED.replace(kernel=Matern(2.6))):
            result = gs.verify(build_trace(f=sample_posterior_f(wrong, rng, (2, 100))), FIXED)
            assert result.verdict != "pass"
            assert result.cause in (None, "length")


def test_noise_near_known_fault_gets_no_cause():
    rng = np.random.default_rng(0)
    for factor, cause in [(1, "variance-for-sd"), (1.06, None)]:
        wrong = FIXED.replace(sigma=factor * 0.4**2)
        assert (
            gs.verify(build_trace(f=sample_posterior_f(wrong, rng, (2, 500))), FIXED).cause == cause
        )


def test_trace_with_draws_needed_passes():
    rng = np.random.default_rng(0)
    needed = gs.verify(build_trace(f=sample_posterior_f(FIXED, rng, (2, 200))), FIXED).draws_needed
    assert (
        gs.verify(build_trace(f=sample_posterior_f(FIXED, rng, (2, needed))), FIXED).verdict
        == "pass"
    )


def test_independent_draws_fail_correlations():
    mean, sd = gs.exact_posterior(FIXED)
    result = gs.verify(build_trace(f=np.random.default_rng(0).normal(mean, sd, (4, 500, N))), FIXED)
    assert [result.parts[name] for name in ("posterior", "correlations")] == ["pass", "fail"]


@pytest.mark.parametrize(("shift", "status"), [(0, "pass"), (0.5, "fail")])
def test_trace_predictions_are_compared_at_test_inputs(shift, status):
    f_test = sample_posterior_f(FIXED, np.random.default_rng(0), (4, 500), X_NEW + shift)
    assert gs.verify(build_trace(f_test=f_test), FIXED, X_test=X_NEW).parts["predictions"] == status


def test_dataset_array_and_extracted_traces_pass():
    trace = build_trace(f=sample_posterior_f(FIXED, np.random.default_rng(0), (4, 600)))
    trace["posterior"] = (
        trace["posterior"].to_dataset().assign_coords(chain=range(4), draw=range(600))
    )
    some = az.extract(trace, num_samples=2001, random_seed=0)
    for form in (trace["posterior"], trace["posterior"]["f"], az.extract(trace), some):
        assert gs.verify(form, FIXED).verdict == "pass"
    trace["sample_stats"] = xr.Dataset({"diverging": (("chain", "draw"), np.eye(4, 600) > 0)})
    assert "divergences" in gs.verify(trace["posterior"], FIXED).diagnosis


def test_single_point_is_compared_with_posterior_mean():
    mode = {"sigma": np.array(0.5), "sigma_log__": np.log(0.5), "f": gs.krr(build_problem(0.5))}
    result = gs.verify(mode, build_problem)
    assert result.verdict == "inconclusive"
    assert "shows no spread" in result.diagnosis
    assert gs.verify(mode | {"f": 0.8 * mode["f"]}, build_problem).verdict == "fail"


def test_mean_field_draws_fail_with_advi_note():
    mean, sd = gs.exact_posterior(FIXED)
    result = gs.verify(
        build_trace(f=np.random.default_rng(0).normal(mean, 0.6 * sd, (1, 2000, N))), FIXED
    )
    assert result.verdict == "fail"
    assert result.cause is None
    assert "ADVI" in result.diagnosis
