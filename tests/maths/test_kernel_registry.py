"""One entry defines a named kernel for studies, the fitter, the commands and `describe`."""

import itertools
import json

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import gpstudy as gs
from gpstudy.maths.kernels import registry
from gpstudy.maths.kernels.registry import (
    LENGTHSCALE,
    KernelParameter,
    index_parameters,
    parse_assignments,
)


def evaluate_cauchy_profile(r, tail):
    base = 1 + r**2 / (2 * tail)
    return base**-tail, base ** (-tail - 1)


class CauchyKernel(sk.StationaryKernelMixin, sk.NormalizedKernelMixin, sk.Kernel):
    """scikit-learn's `RationalQuadratic`, with one length per input."""

    def __init__(self, length_scale, tail):
        self.length_scale = length_scale
        self.tail = tail

    def __call__(self, X, Y=None):
        distances = cdist(X / self.length_scale, (X if Y is None else Y) / self.length_scale)
        return evaluate_cauchy_profile(distances, self.tail)[0]


CAUCHY = registry.NamedKernel(
    "cauchy",
    "Cauchy",
    build=lambda lengthscale, tail: CauchyKernel(lengthscale, tail),
    matches=lambda kernel: type(kernel) is CauchyKernel,
    parameters=index_parameters(LENGTHSCALE, KernelParameter("tail", 1.0, "Tail", upper=100)),
    profile=evaluate_cauchy_profile,
)
RNG = np.random.default_rng(0)
X = RNG.random((40, 1))
Y = np.sin(8 * X[:, 0]) + 0.2 * RNG.normal(size=len(X))


@pytest.fixture(autouse=True)
def register_cauchy_kernel():
    registry.register_kernel(CAUCHY)
    yield
    del registry.KERNELS["cauchy"]
    registry.RADIAL_KERNELS.remove("cauchy")
    registry.TABLE_KERNELS.remove("cauchy")


def run_study(**keys):
    problem = {"kernel": "cauchy", "inputs": "grid", "n": 20, "rho": 1.0, "sigma": 0.5} | keys
    return gs.run({"claims": ["expected-risk"], "replicates": 100, "problems": [problem]})


def test_study_sweeps_both_parameters():
    results = run_study(lengthscale=[0.1, 0.4], tail=[0.5, 3.0], lam=[0.25])
    risks = gs.sweep_table(results).query("quantity == 'exact'").set_index(["lengthscale", "tail"])
    grid = (np.arange(20)[:, None] + 0.5) / 20
    for length, tail in itertools.product([0.1, 0.4], [0.5, 3.0]):
        # At λ = σ²/ρ², the risk is σ² times the effective dimension over n.
        mu = np.linalg.eigvalsh(sk.RationalQuadratic(length, tail)(grid))
        assert_allclose(risks["value"][length, tail], 0.25 * np.mean(mu / (mu + 0.25)), rtol=1e-10)


def test_study_refuses_value_outside_declared_range():
    with pytest.raises(gs.InputError, match=r"tail must be .* at most 100, got 101"):
        run_study(tail=101)


def test_fitter_reaches_maximum_likelihood_of_sklearn():
    fit = gs.KernelRidge("cauchy", criterion="marginal", kernel_params={"tail": 0.5}).fit(X, Y)
    kernel = 1.0 * sk.RationalQuadratic(0.3, 0.5, alpha_bounds="fixed") + sk.WhiteKernel(0.1)
    expected = GaussianProcessRegressor(kernel).fit(X, Y - Y.mean())
    assert_allclose(fit.log_marginal_likelihood_, expected.log_marginal_likelihood_value_, 1e-5)
    # The likelihood is quadratic at its maximum, so the length has half as many digits.
    assert_allclose(fit.lengthscale_, expected.kernel_.k1.k2.length_scale, rtol=1e-5**0.5)


@pytest.mark.parametrize(("kernel_params", "tail"), [(None, 1.0), ({"tail": 3}, 3.0)])
def test_fitter_uses_given_or_default_parameter(kernel_params, tail):
    fit = gs.KernelRidge("cauchy", 0.2, 1.0, 0.2, kernel_params=kernel_params).fit(X, Y)
    reference = GaussianProcessRegressor(
        sk.RationalQuadratic(0.2, tail), alpha=0.04, optimizer=None
    )
    expected = Y.mean() + reference.fit(X, Y - Y.mean()).predict(X + 0.01)
    assert_allclose(fit.predict(X + 0.01), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "kernel_params", "message"),
    [
        ("rbf", {"tail": 2}, "kernel rbf takes lengthscale, got 'tail'"),
        ("cauchy", {"tail": 0}, "tail must be a finite number greater than 0"),
        ("cauchy", {"tail": True}, "tail must be a finite number"),
        ("cauchy", {"lengthscale": 2}, "must not contain 'lengthscale'"),
        ("cauchy", 2, "must be a dictionary"),
        (sk.RBF(), {"tail": 2}, "requires a kernel name"),
    ],
)
def test_fitter_refuses_invalid_kernel_params(kernel, kernel_params, message):
    with pytest.raises(gs.InputError, match=message):
        gs.KernelRidge(kernel, kernel_params=kernel_params).fit(X, Y)


def test_fit_command_takes_kernel_parameter(cli, stub_figures):
    pd.DataFrame({"x": X[:, 0], "y": Y}).to_csv("table.csv", index=False)
    options = ["--kernel", "cauchy", "--kernel-param", "tail=0.1", "--json"]
    output = json.loads(cli("fit", "table.csv", "--y", "y", *options).out)
    expected = gs.KernelRidge("cauchy", kernel_params={"tail": 0.1}).fit(X, Y)
    assert_allclose(output["rho"], expected.rho_, rtol=1e-4)


def test_describe_recognises_kernel_at_default_parameters():
    with pm.Model() as model:
        pm.gp.Latent(cov_func=pm.gp.cov.RatQuad(1, alpha=1.0, ls=0.3)).prior("f", X)
    assert gs.describe(model, X).kernel == "cauchy"


def test_assignments_are_parsed_as_numbers():
    assert parse_assignments(["tail = 0.5", "features=8"]) == {"tail": 0.5, "features": 8}


@pytest.mark.parametrize("assignments", [["tail"], ["tail=x"], ["tail=1", "tail=2"]])
def test_malformed_assignments_are_refused(assignments):
    with pytest.raises(gs.InputError, match="--kernel-param expects"):
        parse_assignments(assignments)


@pytest.mark.parametrize(
    ("name", "inputs", "dimensions", "exponent"),
    [
        ("matern32", "uniform", 2, 2.5),
        ("matern12", "sphere", 3, 1.5),
        ("ntk", "sphere", 3, 1.5),
        ("rbf", "uniform", 1, np.inf),
        ("power-law", "uniform", 1, 3.0),
    ],
)
def test_entry_predicts_eigenvalue_decay(name, inputs, dimensions, exponent):
    decay = registry.KERNELS[name].predict_decay({"alpha": 3.0}, inputs, dimensions)
    assert decay.exponent == exponent
