"""`describe` splits a model into components, and writes an intended function that passes."""

import json
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from gallery import AXES, GRID, X, Y, cov
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared

import gpstudy as gs
from gpstudy.verification.describing.describe import ModelDescriber
from gpstudy.verification.describing.intended_code import UnsupportedModelError

GROUPS = np.arange(len(X)) % 4
COVARIATE = np.random.default_rng(3).normal(size=len(X))
COUNTS = np.exp(Y / 2).round().astype(int)


def load_intended_function(describer, **arrays):
    exec(describer.write_intended_function(arrays), arrays)
    return arrays["intended"]


def list_kernels(description):
    return [[factor.kernel for factor in x.factors] for x in description.components]


def test_sum_of_products_is_split_into_components_with_their_variables():
    with pm.Model() as model:
        names = ["eta", "period", "smooth", "decay", "alpha", "medium"]
        medians = [1.5, 2.5, 1.0, 20.0, 2.0, 1.2]
        eta, period, smooth, decay, alpha, medium = (
            pm.LogNormal(name, np.log(x), 0.1) for name, x in zip(names, medians, strict=True)
        )
        kernel = eta**2 * cov.Periodic(1, period, smooth) * cov.Matern52(1, decay)
        kernel += 0.25 * cov.RatQuad(1, alpha, medium) + 9 * cov.ExpQuad(1, 5.0)
        noise = cov.WhiteNoise(0.4) + 0.04 * cov.Matern32(1, 0.3)
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X, Y, noise)
    describer = ModelDescriber(model, X, "f", {"period": 2.0, "alpha": 3.0})
    description = describer.build_description()
    seasonal, irregular, trend, _ = description.components
    expected = [["periodic", "matern52"], ["rational-quadratic"], ["rbf"], ["matern32"]]
    assert list_kernels(description) == expected
    assert seasonal.variables == ["eta", "smooth", "period", "decay"]
    assert seasonal.factors[1].variables == ["decay"]
    assert_allclose(seasonal.factors[0].parameters["period"], 2.0)
    assert_allclose(irregular.factors[0].parameters["alpha"], 3.0, 1e-5)
    assert_allclose(trend.rho, 3.0, 1e-5)
    assert_allclose(description.sigma, 0.4)
    assert description.warnings == []
    assert gs.verify(model, load_intended_function(describer, X=X, y=Y)).verdict == "pass"


def test_separate_gps_groups_and_covariates_are_components():
    inputs = np.column_stack([X, GROUPS, COVARIATE])
    with pm.Model() as model:
        f = pm.gp.HSGP([40], c=4, cov_func=4 * cov.ExpQuad(1, 2.0)).prior("trend", X)
        f += pm.gp.HSGPPeriodic(15, cov_func=cov.Periodic(1, 2.5, 1.0)).prior("season", X)
        f += pm.Normal("site", 0, pm.HalfNormal("tau"), shape=4)[GROUPS]
        f += pm.Normal("a") + pm.Normal("b") * COVARIATE
        pm.Normal("y", pm.Deterministic("f", f), 0.4, observed=Y)
    describer = ModelDescriber(model, inputs, "f", None)
    description = describer.build_description()
    components = {x.name: x for x in description.components}
    assert {name: x.factors[0].kernel for name, x in components.items()} == {
        "trend": "rbf",
        "season": "periodic",
        "site": "groups",
        "b": "dot",
    }
    assert components["trend"].approximation == "an HSGP with m = 40 and c = 4"
    assert components["site"].variables == ["tau"]
    assert components["site"].factors[0].columns == [1]
    assert description.mean == "`a` + `b`·X[:, 2]"
    assert description.warnings == []
    problem = load_intended_function(describer, X=inputs, y=Y)(tau=0.7, a=1, b=2)
    expected = 4 * RBF(2)(X) + ExpSineSquared(2, 2.5)(X) + 0.49 * (GROUPS[:, None] == GROUPS)
    assert_allclose(problem.rho**2 * problem.K, expected, atol=1e-5)
    assert_allclose(problem.prior_mean, 1 + 2 * COVARIATE)


def test_independent_curves_are_a_product_with_groups():
    grid = np.linspace(0, 10, 10)[:, None]
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=cov.ExpQuad(1, 2.0)).prior("f", grid, n_outputs=3)
        pm.Normal("y", f.ravel(), 0.4, observed=Y)
    description = gs.describe(model, pm.math.cartesian(np.arange(3), grid))
    assert list_kernels(description) == [["rbf", "groups"]]
    assert description.kernel is None


def test_count_model_with_any_variable_names_is_described():
    with pm.Model("sub") as model:
        kernel = cov.Matern52(1, pm.Gamma("hsgp(x, m=10)_ℓ", 4, 2))
        f = pm.gp.Latent(cov_func=kernel).prior("f", X)
        mean = pm.math.exp(pm.Normal("a") + f)
        pm.NegativeBinomial("y", mu=mean, alpha=pm.Exponential("alpha"), observed=COUNTS)
    describer = ModelDescriber(model, X, "sub::f", None)
    description = describer.build_description()
    assert description.components[0].variables == ["sub::hsgp(x, m=10)_ℓ"]
    assert description.mean == "`sub::a`"
    assert description.likelihood == "NegativeBinomial"
    assert description.link == "log"
    intended = load_intended_function(describer, X=X)
    assert gs.verify(model, intended, var="sub::f").verdict == "pass"


@pytest.mark.parametrize(
    ("inverse_link", "expected"),
    [(pm.math.invprobit, "probit"), (lambda f: pm.math.invlogit(pm.math.invlogit(f)), None)],
)
def test_link_is_identified_numerically(inverse_link, expected):
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=cov.Matern52(1, 2.0)).prior("f", X)
        pm.Bernoulli("y", inverse_link(f + 0.5), observed=Y > 0)
    description = gs.describe(model, X)
    assert description.link == expected
    assert description.mean == "0.5"
    assert_allclose(description.rho, 1.0, 1e-5)


def test_warped_kernel_is_named_with_variables_of_its_warp():
    with pm.Model() as model:
        inner = cov.Matern52(1, pm.Gamma("ell", 4, 4))
        kernel = cov.WarpedInput(1, inner, lambda x, c: (x + c) ** 0.5, pm.HalfNormal("shift"))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X, Y, 0.4)
    description = gs.describe(model, X)
    (component,) = description.components
    assert component.text == "Matérn 5/2 on transformed inputs with length `ell`, ρ = 1"
    assert component.variables == ["ell", "shift"]
    assert description.kernel is None


@pytest.mark.parametrize("form", ["latent", "marginal"])
def test_kronecker_product_is_split_into_its_factors(form):
    with pm.Model() as model:
        factors = [4 * cov.Matern32(1, pm.Gamma("ell", 4, 2)), cov.Matern52(1, 3)]
        if form == "latent":
            pm.Normal("y", pm.gp.LatentKron(cov_funcs=factors).prior("f", AXES), 0.3, observed=Y)
        else:
            pm.gp.MarginalKron(cov_funcs=factors).marginal_likelihood("y", AXES, Y, 0.3)
    describer = ModelDescriber(model, GRID, "f", None)
    assert list_kernels(describer.build_description()) == [["matern32", "matern52"]]
    assert gs.verify(model, load_intended_function(describer, X=GRID, y=Y)).verdict == "pass"


def test_coregionalised_model_gets_function_that_verifies():
    inputs = np.column_stack([X, GROUPS])
    with pm.Model() as model:
        W, kappa = pm.Normal("W", 1, 0.1, shape=(4, 1)), pm.Gamma("kappa", 20, 20)
        outputs = cov.Coregion(2, W, kappa * np.ones(4), active_dims=[1])
        kernel = 2 * cov.ExpQuad(2, 1.5, active_dims=[0]) * outputs
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", inputs, Y, 0.4)
    describer = ModelDescriber(model, inputs, "f", None)
    assert "B=W @ W.T + kappa * np.eye(4)," in describer.write_intended_function(
        {"X": inputs, "y": Y}
    )
    assert gs.verify(model, load_intended_function(describer, X=inputs, y=Y)).verdict == "pass"


def test_random_walk_is_split_from_its_initial_value():
    times = np.arange(len(Y))[:, None]
    with pm.Model() as model:
        initial = pm.Normal.dist(0, 100)
        f = pm.GaussianRandomWalk("f", 0, pm.HalfNormal("step"), init_dist=initial, shape=len(Y))
        pm.Normal("y", f, 0.4, observed=Y)
    describer = ModelDescriber(model, times, "f", None)
    texts = [x.text for x in describer.build_description().components]
    assert texts == ["a constant, ρ = 100", "a random walk, ρ = `step`"]
    assert gs.verify(model, load_intended_function(describer, X=times, y=Y)).verdict == "pass"


def test_increments_scaled_by_time_are_brownian_motion():
    with pm.Model() as model:
        increments = pm.Normal("z", 0, 2 * np.diff(X[:, 0], prepend=0) ** 0.5)
        pm.Normal("y", increments.cumsum(), 0.4, observed=Y)
    assert gs.describe(model, X).components[1].text == "Brownian motion, ρ = 2"


def test_unrecognised_kernel_is_not_named_and_gets_no_code():
    with pm.Model() as model:
        ell = pm.Gamma("ell", 4, 4)
        kernel = cov.Gibbs(1, lambda x: ell + x / 5)
        pm.gp.Marginal(cov_func=kernel + cov.Matern32(1, 2.0)).marginal_likelihood("f", X, Y, 0.4)
    describer = ModelDescriber(model, X, "f", None)
    description = describer.build_description()
    assert list_kernels(description) == [[None, None], ["matern32"]]
    assert description.components[0].variables == ["ell"]
    with pytest.raises(UnsupportedModelError, match="no recognised formula"):
        describer.write_intended_function({"X": X, "y": Y})


def test_command_prints_warnings_and_function_that_verifies(cli):
    source = (Path(__file__).parents[2] / "examples" / "marginal_script.py").read_text()
    source = source.replace("def problem", "def other").replace('"ell", 2, 1', '"ell", 20, 0.2')
    Path("script.py").write_text(source)
    output = json.loads(cli("describe", "script.py", "--json").out)
    assert [x["code"] for x in output["warnings"]] == ["lengthscale-prior"]
    assert output["components"][0]["factors"][0]["kernel"] == "matern52"
    text = cli("describe", "script.py").out
    assert "Warning, lengthscale-prior" in text
    assert "only guards against later changes" in text
    Path("pasted.py").write_text(f"{source}\n{text[text.index('from sklearn') :]}")
    assert cli("verify", "pasted.py").status == 0
