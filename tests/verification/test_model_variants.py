"""`verify` on model variants beyond the gallery: means, units, data containers, approximations."""

import textwrap
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytest
from gallery import MODELS, X_NEW, N, X, Y, add_priors, build_matern52_problem, cov
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs

FIXED = gs.Problem(X, Matern(2), 2, 0.4, Y)
KERNEL = 4 * cov.Matern32(1, 2)


@pytest.fixture(autouse=True)
def _skip_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def build_model(form, y=Y, sigma=0.4, inputs=X, **gp):
    with pm.Model() as model:
        if form == "marginal":
            pm.gp.Marginal(cov_func=KERNEL, **gp).marginal_likelihood("y", inputs, y, sigma)
        else:
            f = pm.gp.Latent(cov_func=KERNEL, **gp).prior("f", inputs)
            pm.Normal("y", f, sigma, observed=y)
    return model


parametrize_forms = pytest.mark.parametrize("form", ["marginal", "latent"])


@parametrize_forms
def test_suggested_function_for_unstated_hyperpriors_passes(form):
    model = MODELS[form].build(False)[0]
    result = gs.verify(model, build_matern52_problem(2, 2, 0.4))
    assert result.verdict == "inconclusive"
    assert result.method == "exact"
    scope = {"gs": gs, "Matern": Matern, "X": X, "y": Y}
    exec(textwrap.dedent(result.diagnosis.partition("\n\n")[2]), scope)
    assert gs.verify(model, scope["intended"]).verdict == "pass"
    assert (
        gs.verify(model, lambda ell: build_matern52_problem(ell, 2, 0.4)).verdict == "inconclusive"
    )


def test_hierarchical_log_scale_variable_with_potential_passes():
    with pm.Model() as model:
        ell = pm.Deterministic("ell", pm.math.exp(pm.Normal("log_ell", pm.Normal("centre"), 0.3)))
        pm.Potential("penalty", -ell)
        pm.gp.Marginal(cov_func=4 * cov.Matern52(1, ell)).marginal_likelihood("y", X, Y, 0.4)
    assert gs.verify(model, lambda ell: build_matern52_problem(ell, 2, 0.4)).verdict == "pass"
    assert "`log_ell`" in gs.verify(model, FIXED).diagnosis


def test_checked_points_follow_posterior_instead_of_prior():
    # Most of this prior is on lengths that the basis cannot resolve.
    with pm.Model() as model:
        gp = pm.gp.HSGP([60], c=4, cov_func=4 * cov.ExpQuad(1, pm.LogNormal("ell", -3, 3)))
        pm.Normal("y", gp.prior("f", X), 0.4, observed=Y)
    result = gs.verify(model, lambda ell: gs.Problem(X, RBF(ell), 2, 0.4, Y))
    lengths = [point["ell"] for point in result.points]
    assert result.verdict == "pass"
    assert 1 < min(lengths) < 0.8 * max(lengths) < 3


@parametrize_forms
def test_mean_and_error_bars_pass_only_if_stated(form):
    errors = np.linspace(0.2, 0.8, N)
    for model, stated, differs, cause in [
        (
            build_model(form, mean_func=pm.gp.mean.Linear([0.5], 1)),
            {"mean": lambda x: 1 + x[:, 0] / 2},
            "mean",
            "mean-not-stated",
        ),
        (build_model(form, sigma=errors), {"sigma": errors}, "noise", "error-bars-not-stated"),
    ]:
        assert gs.verify(model, FIXED.replace(**stated)).verdict == "pass"
        result = gs.verify(model, FIXED)
        assert result.verdict == "fail"
        assert result.differs == (differs,)
        assert result.cause == cause
    assert gs.verify(build_model(form), FIXED.replace(mean=3)).cause == "mean-missing"


@parametrize_forms
@pytest.mark.parametrize(
    ("y", "differs", "cause"),
    [
        (Y[:, None], "data", "broadcast"),
        (Y - Y.mean(), "mean", "centred-y"),
        ((Y - Y.mean()) / Y.std(), "data", "scaled-y"),
        (Y[::-1], "data", None),
    ],
)
def test_transformed_data_fail_with_expected_cause(form, y, differs, cause):
    result = gs.verify(build_model(form, y), FIXED)
    assert result.verdict == "fail"
    assert result.differs == (differs,)
    assert result.cause == cause


def test_reparameterized_models_pass():
    with pm.Model() as standardised:
        g = pm.gp.Latent(cov_func=KERNEL * (1 / 9)).prior("g", X)
        pm.Deterministic("f", 5 + 3 * g)
        pm.Normal("y", g, 0.4 / 3, observed=(Y - 5) / 3)
    with pm.Model() as with_potential:
        f = pm.gp.Latent(cov_func=KERNEL).prior("f", X)
        pm.Potential("fit", -(((Y - f) / 0.4) ** 2).sum() / 2)
    with pm.Model() as logged:
        f = pm.gp.Latent(cov_func=KERNEL).prior("f", X)
        pm.LogNormal("y", f, 0.4, observed=np.exp(Y))
    assert set(gs.verify(standardised, FIXED.replace(mean=5)).parts.values()) == {
        "pass",
        "not checked",
    }
    for model, likelihood in [(with_potential, "pass"), (logged, "not checked")]:
        result = gs.verify(model, FIXED)
        assert result.verdict == "pass"
        assert result.parts["likelihood"] == likelihood


def test_unstated_intercept_is_named_in_diagnosis():
    with pm.Model() as model:
        gp = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(pm.Normal("b", 0, 2)), cov_func=KERNEL)
        gp.marginal_likelihood("y", X, Y, 0.4)
    assert "also has `b`" in gs.verify(model, FIXED).diagnosis
    assert gs.verify(model, lambda b: FIXED.replace(mean=b)).verdict == "pass"
    assert gs.verify(model, FIXED.replace(kernel=Matern(2) + 1)).verdict == "pass"


@parametrize_forms
@pytest.mark.parametrize("count", [7, N])
def test_changed_data_container_fails_as_inputs_changed(form, count):
    with pm.Model() as model:
        inputs = pm.Data("X", X)
        if form == "marginal":
            pm.gp.Marginal(cov_func=KERNEL).marginal_likelihood("y", inputs, Y, 0.4)
        else:
            pm.Normal(
                "y", pm.gp.HSGP([200], c=4, cov_func=KERNEL).prior("f", inputs), 0.4, observed=Y
            )
        pm.set_data({"X": np.linspace(0, 9, count)[:, None]})
    result = gs.verify(model, FIXED)
    assert result.verdict == "fail"
    assert result.differs == ("data",)
    assert result.cause == "inputs-changed"


def test_set_data_fails_latent_predictions_and_leaves_model_unchanged():
    with pm.Model(coords={"row": range(N)}) as model:
        inputs = pm.Data("x", X[:, 0], dims="row")
        f = pm.gp.Latent(cov_func=KERNEL).prior("f", inputs[:, None], dims="row")
        pm.Normal("y", f, 0.4, observed=pm.Data("data", Y, dims="row"), dims="row")
    # Its coefficients belong to the rows, so they mean nothing at other inputs.
    for new in (X_NEW[:, 0], X[::-1, 0]):
        result = gs.verify(model, FIXED, set_data={"x": new})
        assert result.parts["posterior"] == "pass"
        assert result.parts["predictions"] == "fail"
    np.testing.assert_equal(model["x"].get_value(), X[:, 0])


def test_model_with_independent_f_fails_correlations():
    mean, sd = gs.exact_posterior(FIXED)
    with build_model("marginal") as model:
        pm.Normal("f", mean, sd)
    result = gs.verify(model, FIXED)
    assert [result.parts[name] for name in ("posterior", "correlations")] == ["pass", "fail"]
    assert "diag=True" in result.diagnosis


def test_count_model_against_gaussian_problem_is_inconclusive():
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=KERNEL).prior("f", X)
        pm.Poisson("y", pm.math.exp(f), observed=np.ones(N))
    result = gs.verify(model, FIXED)
    assert result.verdict == "inconclusive"
    assert result.parts["prior"] == "pass"
    assert "sigma=None" in result.diagnosis


@pytest.mark.parametrize("name", ["spectral", "latent", "marginal", "weights"])
def test_built_in_models_pass_with_mean_error_bars_or_prior_only(name):
    wide = FIXED.replace(mean=np.cos, sigma=np.linspace(0.2, 0.8, N))
    assert gs.verify(name, wide).parts["predictions"] == "pass"
    assert gs.verify(name, wide.replace(sigma=None)).parts["prior"] == "pass"


def test_model_file_predictions_are_checked_by_default(tmp_path):
    source = Path(gs.__file__).resolve().parents[1] / "models" / "latent.py"
    (tmp_path / "m.py").write_text(
        source.read_text().replace('"f_test", X_test', '"f_test", X_test / 2')
    )
    assert gs.verify(tmp_path / "m.py", FIXED).differs == ("predictions",)


@pytest.mark.parametrize("name", ["hsgp", "inducing_points"])
def test_advised_approximation_setting_passes(name):
    model, intended, _ = MODELS[name].build(True)
    setting = gs.verify(model, intended).setting
    with pm.Model() as corrected:
        ell, eta, sigma = add_priors()
        if name == "hsgp":
            gp = pm.gp.HSGP([setting["m"]], c=setting["c"], cov_func=eta**2 * cov.Matern52(1, ell))
            pm.Normal("y", gp.prior("f", X), sigma, observed=Y)
        else:
            gp = pm.gp.MarginalApprox("VFE", cov_func=eta**2 * cov.ExpQuad(1, ell))
            gp.marginal_likelihood("y", X, setting["Xu"], Y, sigma)
    gs.testing.assert_equivalent(corrected, intended)


def test_coarse_prior_linearized_is_diagnosed_as_hsgp():
    with pm.Model() as model:
        basis, weights = pm.gp.HSGP([6], c=2, cov_func=KERNEL).prior_linearized(X)
        f = pm.Deterministic("f", basis @ (pm.Normal("beta", shape=6) * weights))
        pm.Normal("y", f, 0.4, observed=Y)
    result = gs.verify(model, FIXED)
    assert result.cause == "hsgp"
    assert "m = 6 and c = 2," in result.diagnosis


def test_hsgp_is_verified_above_dense_row_limit():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(0, 10, (13_000, 1))
    y = np.sin(inputs[:, 0]) + rng.normal(size=13_000)
    with pm.Model() as model:
        f = pm.gp.HSGP([90], c=3, cov_func=cov.Matern52(1, 4)).prior("f", inputs)
        pm.Normal("y", f, 1, observed=y)
    problem = gs.Problem(inputs, Matern(4, nu=2.5), 1, 1, y)
    result = gs.verify(model, problem)
    assert result.verdict == "pass"
    assert "sampled inputs" in result.details["correlations"].note
    assert gs.verify(model, problem.replace(rho=2)).cause == "rho-missing"


@pytest.mark.parametrize(
    ("specification", "options", "message"),
    [
        (None, {}, "problem is needed"),
        ("matern", {}, "^problem must be"),
        (lambda length: FIXED, {}, "takes 'length', but the model has no such variable"),
        (lambda ell: 1 / 0, {}, "fails at ell = .*ZeroDivisionError"),
        (lambda ell: ell, {}, "result must be a gs.Problem"),
        (build_matern52_problem, {"var": "mu"}, "no variable 'mu'"),
        (build_matern52_problem, {"X_test": X_NEW}, "no variable 'f_test'"),
        (build_matern52_problem, {"set_data": {"X": X_NEW}}, "set_data needs X_test"),
        (build_matern52_problem, {"set_data": "X", "X_test": X_NEW}, "pm.Data are none"),
        (build_matern52_problem, {"trace": 3}, "^trace must be"),
    ],
)
def test_verify_rejects_invalid_problem_or_options(specification, options, message):
    with pytest.raises(gs.InputError, match=message):
        gs.verify(MODELS["latent"].build(False)[0], specification, **options)
