"""A model or a trace passes only if it observes the problem's y."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs
from gpstudy.verification.checks.observed_data import find_row_order
from gpstudy.verification.result import Reason

# On a regular grid, y, −y and y reversed all have the same density.
X = np.linspace(0, 10, 16)[:, None]
Y = np.sin(X[:, 0]) + 0.2 * X[:, 0] + 0.3 * np.random.default_rng(0).normal(size=16)
PROBLEM = gs.Problem(X, RBF(1.5), 1, 0.3, Y)
SHUFFLE = np.random.default_rng(1).permutation(16)
REVERSE = np.arange(16)[::-1]


@pytest.fixture(autouse=True)
def _skip_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def build_model(form, y, inputs=X, scale=1.0):
    """Build a model with no variable `f`, unless `form` is "latent"."""
    covariance, sigma = scale**2 * pm.gp.cov.ExpQuad(1, 1.5), 0.3 * scale
    with pm.Model() as model:
        if form == "marginal":
            pm.gp.Marginal(cov_func=covariance).marginal_likelihood("y", inputs, y, sigma)
        elif form == "potential":
            gp = pm.gp.MarginalApprox("FITC", cov_func=covariance)
            gp.marginal_likelihood("y", inputs, np.linspace(-1, 11, 24)[:, None], y, sigma)
        elif form == "matrix":
            K = scale**2 * PROBLEM.kernel(inputs)
            pm.MvNormal("y", pt.zeros(16), K + sigma**2 * np.eye(16), observed=y)
        else:
            name = "f" if form == "latent" else "g"
            pm.Normal("y", pm.gp.Latent(cov_func=covariance).prior(name, inputs), sigma, observed=y)
    return model


@pytest.mark.parametrize("form", ["marginal", "potential", "matrix", "latent", "unnamed latent"])
@pytest.mark.parametrize("y", [Y[::-1], -Y, -Y[::-1]], ids=["reversed", "negated", "both"])
def test_other_data_with_equal_density_fail(form, y):
    result = gs.verify(build_model(form, y.copy()), PROBLEM)
    assert result.verdict == "fail"
    assert result.details["likelihood"].reason is Reason.DATA_DIFFER
    assert result.differs == ("data",)


@pytest.mark.parametrize(
    ("y", "inputs", "scale"),
    [(Y, X[REVERSE], 1), (2 * Y[REVERSE], X, 2), (Y[REVERSE][SHUFFLE], X[SHUFFLE], 1)],
    ids=["inputs reversed", "rescaled", "shuffled"],
)
def test_reversed_pairing_fails_under_another_transformation(y, inputs, scale):
    result = gs.verify(build_model("marginal", y, inputs, scale), PROBLEM)
    assert result.details["likelihood"].reason is Reason.DATA_DIFFER


def test_one_altered_value_is_located():
    y = Y + 0.01 * (np.arange(16) == 5)
    result = gs.verify(build_model("marginal", y), PROBLEM)
    assert result.verdict == "fail"
    assert "1 of 16 values differ, first at index 5" in result.diagnosis


@pytest.mark.parametrize(
    ("form", "y", "inputs", "scale"),
    [
        ("marginal", Y[REVERSE], X[REVERSE], 1),
        ("marginal", Y[SHUFFLE], X[SHUFFLE], 1),
        ("marginal", 2 * Y[SHUFFLE], X[SHUFFLE], 2),
        ("marginal", Y.round(4), X, 1),
        ("matrix", Y[SHUFFLE], X[SHUFFLE], 1),
        ("potential", Y, X, 1),
    ],
)
def test_same_data_in_another_order_or_unit_pass(form, y, inputs, scale):
    assert gs.verify(build_model(form, y, inputs, scale), PROBLEM).verdict == "pass"


def test_negated_data_pass_if_f_undoes_the_sign():
    with build_model("unnamed latent", -Y) as model:
        pm.Deterministic("f", -model["g"])
    assert gs.verify(model, PROBLEM).verdict == "pass"


def test_unrecognised_data_without_f_are_inconclusive():
    values, vectors = np.linalg.eigh(PROBLEM.K)
    with pm.Model() as model:
        pm.Normal("rotated", 0, np.sqrt(values + 0.09), observed=Y @ vectors)
    result = gs.verify(model, PROBLEM)
    assert result.verdict == "inconclusive"
    assert result.details["likelihood"].reason is Reason.DATA_UNCONFIRMED


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.permutations(range(8)))
def test_row_order_restores_pairs_with_repeated_inputs(permutation):
    inputs, y = np.repeat(np.arange(4.0), 2)[:, None], Y[:8]
    order = find_row_order([inputs[permutation]], inputs, y[permutation], y)
    if order is None:
        np.testing.assert_array_equal(inputs[permutation], inputs)
    else:
        np.testing.assert_array_equal(y[permutation][order], y)


def build_trace(sampled_y, observed):
    gain = np.linalg.solve(PROBLEM.K + 0.09 * np.eye(16), PROBLEM.K)
    rng = np.random.default_rng(0)
    f = rng.multivariate_normal(gain @ sampled_y, 0.045 * (gain + gain.T), (4, 500))
    groups = {
        "posterior": xr.Dataset({"f": (("chain", "draw", "row"), f)}),
        "observed_data": xr.Dataset({"obs": ("row", observed)}),
    }
    return xr.DataTree.from_dict(groups)


@pytest.mark.parametrize("observed", [Y, np.exp(Y), Y[SHUFFLE], Y.round(5)])
def test_trace_of_transformed_data_passes_if_f_agrees(observed):
    assert gs.verify(build_trace(Y, observed), PROBLEM).verdict == "pass"


@pytest.mark.parametrize("y", [-Y, Y[::-1], Y + 0.01 * (np.arange(16) == 5)])
def test_trace_of_other_data_fails(y):
    result = gs.verify(build_trace(y, y), PROBLEM)
    assert result.details["trace"].reason is Reason.DATA_DIFFER
    assert result.differs == ("data",)


@pytest.mark.parametrize(("observed", "status"), [(Y, "pass"), (Y[::-1], "fail")])
def test_hyperparameter_trace_is_checked_against_the_data(observed, status):
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 1.5))
        gp.marginal_likelihood("y", X, Y, pm.HalfNormal("sigma"))
    # Exact draws of sigma, by quadrature in the eigenbasis of K.
    values, vectors = np.linalg.eigh(PROBLEM.K)
    grid = np.linspace(0.05, 2, 4000)
    variances = values + grid[:, None] ** 2
    weights = np.exp(-((np.log(variances) + (Y @ vectors) ** 2 / variances).sum(1) + grid**2) / 2)
    sigma = np.random.default_rng(0).choice(grid, (4, 1000), p=weights / weights.sum())
    groups = {
        "posterior": xr.Dataset({"sigma": (("chain", "draw"), sigma)}),
        "observed_data": xr.Dataset({"y": ("row", observed)}),
    }
    trace = xr.DataTree.from_dict(groups)
    result = gs.verify(model, lambda sigma: PROBLEM.replace(sigma=sigma), trace=trace)
    assert result.verdict == status
