"""The hoisted log density and its gradient against the model's own."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from gaussian_posterior import compute_gaussian_posterior
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs
from gpstudy.comparison.gaps import compute_max_gap
from gpstudy.simulation.graph.density import Density, build_flat_gradient, find_informed_variables
from gpstudy.simulation.graph.density_template import hoist_parameters
from gpstudy.simulation.graph.numpy_function import NumpyFunction
from gpstudy.simulation.loading import ModelFile

X = np.array([0.0, 0.4, 0.7, 1.5])
Y = np.array([0.3, 0.9, -0.5, 1.2])


def add_transformed_variables():
    top = pm.HalfNormal("top", 2)
    inside = pm.Uniform("inside", -1, top)
    weights = pm.Dirichlet("weights", [1, 2, 3, 4])
    pm.StudentT("y", 4, mu=inside * weights + pm.ZeroSumNormal("z", shape=4), observed=Y)


def add_potential_and_data():
    slope = pm.Laplace("slope", 0, 1.7)
    pm.Potential("tilt", -((slope - pm.Data("centre", 0.3)) ** 4) / 7)
    pm.Poisson("y", pm.math.exp(slope * pm.Data("x", X)), observed=pm.Data("counts", [2, 0, 1, 5]))


def add_missing_values():
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Normal("mean") * X, 0.7, observed=np.where(X == 0.4, np.nan, Y))


def add_partly_observed_vector():
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.MvNormal("y", pm.Normal("m") * X, np.eye(4) + 1, observed=np.where(X == 0, np.nan, Y))


def add_mixture_and_censoring():
    mean = pm.Normal("mean")
    pm.NormalMixture("y", [0.3, 0.7], mu=[mean, -2 * mean], sigma=[1, 2], observed=Y)
    pm.Censored("clipped", pm.Normal.dist(mean), 0, 1, observed=Y.clip(0, 1))


def add_gp_with_unknown_lengthscale():
    covariance = pm.gp.cov.Matern52(1, pm.Gamma("length", 3, 3))
    pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", X[:, None], Y, 0.4)


@pytest.mark.parametrize(
    "add_variables",
    [
        add_transformed_variables,
        add_potential_and_data,
        add_missing_values,
        add_partly_observed_vector,
        add_mixture_and_censoring,
        add_gp_with_unknown_lengthscale,
    ],
)
@pytensor.config.change_flags(mode="FAST_COMPILE", cxx="")
def test_hoisted_density_and_gradient_equal_pymc(add_variables):
    with pm.Model() as model:
        add_variables()
    # Independent missing values are drawn forward, and the missing part of a vector is not.
    assert (
        find_informed_variables(model)
        == model.free_RVs[: 1 if add_variables is add_missing_values else None]
    )
    density = Density(model, model.free_RVs)
    template, graphs = hoist_parameters(density)
    parameters = NumpyFunction(density.observed, graphs)(*density.data)
    gradient = build_flat_gradient(template.logp, template.values)
    evaluate_template = NumpyFunction(
        template.values + template.parameters, [template.logp, gradient]
    )
    expected_logp = model.compile_logp()
    expected_gradient = model.compile_dlogp()
    rng = np.random.default_rng(0)
    for _ in range(3):
        values = [np.asarray(start + rng.normal(size=start.shape)) for start in density.start]
        point = {x.name: value for x, value in zip(density.values, values, strict=True)}
        logp, slope = evaluate_template(*values, *parameters)
        assert np.isfinite(logp)
        # Hoisting only reorders arithmetic, and nothing here has a condition number over 1e3.
        assert_allclose(logp, expected_logp(point), rtol=1e-10)
        assert_allclose(slope, expected_gradient(point), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("sigma", [0.3, 0.2])
def test_float32_model_is_verified_by_exact_method(sigma):
    problem = gs.Problem(X, RBF(0.3), 1.0, 0.3, Y)
    with pytensor.config.change_flags(floatX="float32"):
        with pm.Model() as model:
            f = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 0.3)).prior("f", X[:, None])
            pm.Normal("y", f, sigma, observed=Y)
        result = gs.verify(model, problem)
    assert result.verdict == ("pass" if sigma == 0.3 else "fail")
    assert result.method == "exact"


@pytest.mark.parametrize("X_test", [[8.0], [-40.0, 0.1]])
def test_hsgp_boundary_covers_the_test_inputs(X_test):
    inputs = np.linspace(-5, 5, 30)
    problem = gs.Problem(inputs, RBF(1.5), 1.0, 0.3, np.sin(inputs))
    model = ModelFile.find("hsgp").build(problem, X_test, m=40)
    posterior = compute_gaussian_posterior(model, ["f", "f_test"])
    assert compute_max_gap(gs.exact_posterior(problem, X_test), posterior) < 0.01


def test_hsgp_refuses_test_inputs_beyond_max_basis_size(reference):
    with pytest.raises(gs.InputError, match="X_test lies so far"):
        gs.sample_prior(reference, "hsgp", [1e6])
