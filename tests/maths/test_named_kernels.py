"""Every named kernel against its formula."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import DotProduct

import gpstudy as gs
from gpstudy.maths.kernels.registry import KERNELS, build_named_kernel


def evaluate_matern(nu, r):
    s = mp.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / mp.gamma(nu) * s**nu * mp.besselk(nu, s)


def sum_cosine_terms(a, b, terms):
    products = [
        mp.cos((j - 1) * mp.pi * a) * mp.cos((j - 1) * mp.pi * b) for j in range(2, terms + 1)
    ]
    return 1 + sum(2 * j**-ALPHA * product for j, product in enumerate(products, 2))


ALPHA = 1.6
FORMULAS = {
    "rbf": lambda a, b: mp.exp(-(((a - b) / 0.7) ** 2) / 2),
    "matern12": lambda a, b: evaluate_matern(0.5, abs(a - b) / 0.7),
    "matern32": lambda a, b: evaluate_matern(1.5, abs(a - b) / 0.7),
    "matern52": lambda a, b: evaluate_matern(2.5, abs(a - b) / 0.7),
    "linear": lambda a, b: 1 + a * b,
    "quadratic": lambda a, b: (1 + a * b) ** 2,
    "dot": lambda a, b: a * b,
    "ntk": lambda a, b: a * b,  # At angle zero. The ReLU network test covers another angle.
    "power-law": lambda a, b: sum_cosine_terms(a, b, 5),
}


@pytest.mark.parametrize("name", KERNELS)
def test_named_kernel_equals_its_formula(name):
    A, B = [0.15, 0.9], [0.0, 0.35, 0.8]
    problem = gs.Problem(A, build_named_kernel(name, 0.7, ALPHA, 5), 1, 1)
    expected = [[float(FORMULAS[name](a, b)) for b in B] for a in A]
    assert_allclose(problem.gram(A, B), expected, rtol=1e-13)


def test_tangent_kernel_matches_wide_relu_network():
    # Each unit a·relu(w·x) adds the product of its gradients in a and in w.
    X = np.random.default_rng(5).normal(size=(2, 3))
    w = np.random.default_rng(0).normal(size=(3, 200_000))
    a, b = X[0] @ w, X[1] @ w
    terms = a.clip(0) * b.clip(0) + X[0] @ X[1] * ((a > 0) & (b > 0))
    actual = gs.NeuralTangentKernel()(X[:2])[0, 1]
    assert abs(actual - terms.mean()) < 4.5 * terms.std() / np.sqrt(len(terms))


def test_linear_kernel_features_include_offset():
    X = np.linspace(0, 1, 12)
    problem = gs.Problem(X, DotProduct(2.5), 1, 1)
    Phi = problem.features(X)
    assert_allclose(Phi @ Phi.T, 2.5**2 + np.outer(X, X))
