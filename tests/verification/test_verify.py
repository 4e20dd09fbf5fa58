import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, Matern

import gpstudy as gs
from gpstudy.simulation.loading import ModelFile
from gpstudy.verification.diagnosis.faults import FAULTS

cov = pm.gp.cov


def build_stock_model(problem, kernel=None, scale=None, sigma=None, form="latent", name="f"):
    """A model with PyMC's own kernel and defaults, and perhaps a fault."""
    covariance = (scale or problem.rho**2) * (
        kernel or cov.Matern32(1, ls=problem.kernel.length_scale)
    )
    sigma = sigma or problem.sigma
    with pm.Model() as model:
        if form == "marginal":
            gp = pm.gp.Marginal(cov_func=covariance)
            gp.marginal_likelihood("y", problem.X, problem.y, sigma)
            gp.conditional(name, problem.X)
        else:
            f = pm.gp.Latent(cov_func=covariance).prior(
                name, problem.X, reparameterize=form == "latent"
            )
            pm.Normal("y", f, sigma, observed=problem.y)
    return model


def sample_exact_trace(problem, draws=1000, chains=4, name="f"):
    """Independent draws from a problem's posterior, with no part of gpstudy involved."""
    smoother = np.linalg.solve(problem.K + problem.lam * np.eye(problem.n), problem.K)
    f = np.random.default_rng(0).multivariate_normal(
        smoother @ problem.y, problem.sigma**2 * (smoother + smoother.T) / 2, (chains, draws)
    )
    return xr.DataTree.from_dict({"posterior": xr.Dataset({name: (("chain", "draw", "i"), f)})})


@pytest.mark.parametrize("form", ["latent", "centred", "marginal"])
def test_stock_models_pass_exactly_and_are_left_unchanged(problem, form):
    model = build_stock_model(problem, form=form, name="a b")
    before = model.str_repr(), list(model.named_vars), model.initial_point(0)
    result = gs.verify(model, problem, var="a b")
    assert result.verdict == "pass"
    assert result.method == "exact"
    assert 0 < result.gap < 1e-3
    assert result.implied_lam == pytest.approx(problem.lam, rel=1e-4)
    np.testing.assert_equal(
        (model.str_repr(), list(model.named_vars), model.initial_point(0)), before
    )
    assert gs.verify(model, problem, var="a b", tolerance=result.gap / 2).verdict == "fail"


def test_additive_model_with_unrelated_variable_passes(problem):
    two_parts = problem.replace(kernel=problem.kernel + RBF(1.0))
    with pm.Model() as model:
        parts = [
            pm.gp.Latent(cov_func=problem.rho**2 * kernel).prior(
                name, pm.Data(f"X_{name}", problem.X)
            )
            for name, kernel in {
                "rough": cov.Matern32(1, ls=0.2),
                "smooth": cov.ExpQuad(1, ls=1),
            }.items()
        ]
        f = pm.Deterministic("f", sum(parts))
        pm.Normal("y", f, problem.sigma, observed=problem.y)
        pm.Poisson("counts", pm.math.exp(f))
    result = gs.verify(model, two_parts)
    assert result.verdict == "pass"
    assert result.method == "exact"


@pytest.mark.parametrize("form", ["latent", "marginal"])
@pytest.mark.parametrize(
    ("fault", "lam", "cause"),
    [
        ({"sigma": 0.3**2}, 0.3**4 / 1.69, "variance-for-sd"),
        ({"scale": 1.3}, 0.09 / 1.3, "rho-not-squared"),
        ({"scale": 1.69 / 40}, 0.09 / 1.69 * 40, "ridge-times-n"),
        ({"sigma": 0.3 / 40**0.5}, 0.09 / 1.69 / 40, "ridge-over-n"),
        ({"sigma": 0.37}, 0.37**2 / 1.69, None),
    ],
)
def test_wrong_ridge_reports_implied_lam_and_cause(problem, form, fault, lam, cause):
    result = gs.verify(build_stock_model(problem, form=form, **fault), problem)
    assert result.verdict == "fail"
    assert result.cause == cause
    assert result.ridge_explains is True
    assert result.implied_lam == pytest.approx(lam, rel=1e-4)


@pytest.mark.parametrize(
    ("expected", "actual", "cause"),
    [
        (RBF(0.2), cov.ExpQuad(1, ls=12.5), "gamma-as-length"),
        (Matern(0.2, nu=0.5), cov.Exponential(1, ls=0.2), "length-doubled"),
        (ExpSineSquared(0.8, 0.9), cov.Periodic(1, period=0.9, ls=0.8), "periodic-length"),
        (Matern(0.2, nu=1.5), cov.Matern52(1, ls=0.2), "kernel-is-matern52"),
        (Matern(0.2, nu=1.5), cov.Matern32(1, ls=0.27), "length"),
        (Matern(0.2, nu=1.5), cov.RatQuad(1, alpha=0.5, ls=0.05), None),
    ],
)
def test_no_ridge_explains_a_wrong_kernel(problem, expected, actual, cause):
    result = gs.verify(build_stock_model(problem, actual), problem.replace(kernel=expected))
    assert result.verdict == "fail"
    assert result.cause == cause
    assert result.ridge_explains is False
    assert "the kernel differs" in result.diagnosis


@pytest.mark.parametrize("cause", ["no-data", "broadcast"])
def test_missing_or_broadcast_data_are_diagnosed(problem, cause):
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=1.69 * cov.Matern32(1, ls=0.2)).prior("f", problem.X)
        if cause == "broadcast":
            pm.Normal("y", f[:, None], 0.3, observed=np.tile(problem.y, (40, 1)))
    assert gs.verify(model, problem).cause == cause


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_model_with_named_dimensions_passes(problem):
    import pymc.dims as pmd

    root = pmd.as_xtensor(problem.rho * problem.spectrum.compute_root(), dims=("i", "j"))
    with pm.Model(coords={"i": range(40), "j": range(40)}) as model:
        f = pmd.Deterministic("f", (root * pmd.Normal("z", dims="j")).sum("j"))
        pmd.Normal("y", f, 0.3, observed=pmd.as_xtensor(problem.y, dims=("i",)))
    assert gs.verify(model, problem, tolerance=1e-8).verdict == "pass"


def test_indistinguishable_faults_give_no_cause(problem):
    # With ρ = √n, leaving ρ² out is the same as dividing the kernel by n.
    problem = problem.replace(rho=40**0.5)
    result = gs.verify(build_stock_model(problem, scale=1.0), problem)
    assert result.cause is None
    assert "several causes" in result.diagnosis


@pytest.mark.parametrize(("rho", "sigma"), [(1.3, 1e-3), (1.0, 1e-3), (1e-3, 1e-4)])
def test_default_jitter_fails_if_noise_is_small(problem, rho, sigma):
    problem = problem.replace(rho=rho, sigma=sigma)
    problem = problem.replace(y=gs.sample_prior(problem).y[0])
    result = gs.verify(build_stock_model(problem), problem)
    assert result.verdict == "fail"
    assert result.cause == "jitter"


@pytest.mark.parametrize(("n", "offset"), [(5, 1.7e9), (40, 1.7e9), (40, 1.7e7)])
def test_timestamp_inputs_fail_with_advice(n, offset):
    problem = gs.Problem(offset + np.arange(n), Matern(3, nu=1.5), 1.3, 0.3, np.sin(np.arange(n)))
    result = gs.verify(build_stock_model(problem), problem)
    assert result.verdict == "fail"
    assert "timestamps" in result.diagnosis


@pytest.mark.parametrize(("m", "c"), [(6, 2.0), (200, 1.2)])
def test_coarse_hsgp_fails_with_cause_hsgp(problem, m, c):
    with pm.Model() as model:
        f = pm.gp.HSGP([m], c=c, cov_func=1.69 * cov.Matern32(1, ls=0.2)).prior("f", problem.X)
        pm.Normal("y", f, 0.3, observed=problem.y)
    result = gs.verify(model, problem)
    assert result.verdict == "fail"
    assert result.cause == "hsgp"
    assert f"{result.gap:.3g} posterior sds" in result.diagnosis


def test_hsgp_study_finds_smallest_passing_setting(problem):
    study = gs.hsgp_study(problem, 0.02, c=[1.2, 2, 5])
    m, c = study.attrs["m"], study.attrs["c"]
    assert np.isnan(study.least_m.sel(c=1.2))
    for size, verdict in {m: "pass", m - 1: "fail"}.items():
        with pm.Model() as model:
            f = pm.gp.HSGP([size], c=c, cov_func=1.69 * cov.Matern32(1, ls=0.2)).prior(
                "f", problem.X
            )
            pm.Normal("y", f, 0.3, observed=problem.y)
        assert gs.verify(model, problem, tolerance=0.02).verdict == verdict


def test_hsgp_study_gap_matches_pymc_model_on_two_inputs(problem):
    X = np.random.default_rng(0).uniform(size=(problem.n, 2))
    problem = problem.replace(X=X, kernel=RBF([0.4, 0.9]))
    gap = gs.hsgp_study(problem, c=[3]).gap.sel(c=3)
    for m in gap.m.values[[0, 3]]:
        model = ModelFile.find("hsgp").build(problem, m=int(m), c=3.0)
        assert float(gap.sel(m=m)) == pytest.approx(gs.verify(model, problem).gap, rel=1e-6)


@pytest.mark.parametrize("deviation", ["student", "far bound", "bent f"])
def test_non_gaussian_model_is_sampled(reference, deviation):
    with pm.Model() as model:
        z = pm.Normal("z", shape=5)
        g = 1.5 * (reference.spectrum.compute_root() @ z)
        pm.Deterministic("f", g + 0.5 * g**2 if deviation == "bent f" else g)
        if deviation == "student":
            pm.StudentT("y", nu=500, mu=g, sigma=0.4, observed=reference.y)
        else:
            pm.Normal("y", g, 0.4, observed=reference.y)
        if deviation == "far bound":
            pm.Potential("bound", pm.math.switch(abs(z).max() < 50, 0, -np.inf))
    result = gs.verify(model, reference)
    assert result.method == "sampled"
    assert "not the Gaussian model of this problem" in result.diagnosis
    assert (result.verdict == "pass") == (deviation in ("student", "far bound"))


def test_nuts_trace_passes_from_netcdf_file(problem, tmp_path):
    with build_stock_model(problem):
        trace = pm.sample(random_seed=0, progressbar=False, compute_convergence_checks=False)
    trace.to_netcdf(tmp_path / "trace.nc")
    result = gs.verify(tmp_path / "trace.nc", problem)
    assert result.verdict == "pass"
    assert result.gap < result.detectable < 0.5


def test_faulty_trace_fails_with_expected_cause(problem):
    result = gs.verify(
        sample_exact_trace(problem.replace(sigma=0.09), name="mu"), problem, var="mu"
    )
    assert result.verdict == "fail"
    assert result.cause == "variance-for-sd"


def test_one_chain_can_pass(problem):
    assert gs.verify(sample_exact_trace(problem, chains=1, draws=1001), problem).verdict == "pass"


@pytest.mark.parametrize("defect", ["short", "apart", "stuck", "sticky", "divergent"])
def test_poorly_mixed_trace_is_inconclusive(problem, defect):
    trace = sample_exact_trace(problem, draws=20 if defect == "short" else 1000)
    f = trace["posterior"]["f"].values
    if defect == "apart":
        f[0] += 0.2
    elif defect == "stuck":
        f[:] = gs.krr(problem)
    elif defect == "sticky":
        f[:] = np.repeat(f[:, :8], 125, axis=1)
    elif defect == "divergent":
        trace["sample_stats"] = xr.Dataset(
            {"diverging": (("chain", "draw"), np.tri(4, 1000, 200) > 0)}
        )
    result = gs.verify(trace, problem)
    assert result.verdict == "inconclusive"
    assert (result.draws_needed is None) == (defect in ("stuck", "divergent"))
    with pytest.raises(AssertionError, match="inconclusive"):
        gs.testing.assert_equivalent(trace, problem)


def test_verify_rejects_invalid_subject(problem, reference):
    for subject, options, message in [
        (sample_exact_trace(reference), {}, "f has 6 values, but the problem has 40"),
        (build_stock_model(reference), {}, "f has 6 values"),
        (sample_exact_trace(problem), {"var": "g"}, "no variable 'g'"),
        (3, {}, "^subject "),
        ("latent", {"tolerance": 0}, "^tolerance "),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.verify(subject, problem, **options)


def test_docs_list_every_known_fault():
    text = (Path(__file__).parents[2] / "docs" / "verify.md").read_text()
    names = [fault.name for fault in FAULTS if not fault.name.startswith("kernel-is-")]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_docs_example_prints_documented_output(capsys):
    text = (Path(__file__).parents[2] / "docs" / "verify.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", text, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == shown
