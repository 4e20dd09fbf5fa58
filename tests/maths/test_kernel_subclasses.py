"""A subclass of a known kernel may override its formula, so no shortcut applies to it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as sk

import gpstudy as gs
from gpstudy.maths.kernels.evaluation import compute_features, evaluate_diagonal, evaluate_kernel
from gpstudy.maths.kernels.hilbert import get_max_lengthscales
from gpstudy.maths.kernels.markov import find_markov_form

X = np.random.default_rng(0).uniform(1, 3, size=(40, 1))
X_TEST = np.array([[1.5], [2.5], [3.5]])


def subclass_with_warped_inputs(base):
    class Warped(base):
        def __call__(self, X, Y=None, eval_gradient=False):
            return super().__call__(X**2, None if Y is None else Y**2)

    return Warped


class ScaledRBF(sk.RBF):
    """k(x, x) = x², while the inherited `diag` returns 1."""

    def __call__(self, X, Y=None, eval_gradient=False):
        Y = X if Y is None else Y
        return super().__call__(X, Y) * (X @ Y.T)


WarpedRBF = subclass_with_warped_inputs(sk.RBF)
WarpedMatern = subclass_with_warped_inputs(sk.Matern)
WarpedSum = subclass_with_warped_inputs(sk.Sum)
SUBCLASSES = {
    "rbf": WarpedRBF(0.7),
    "matern": WarpedMatern(0.7, nu=1.5),
    "periodic": subclass_with_warped_inputs(sk.ExpSineSquared)(1.0, 2.0),
    "dot": subclass_with_warped_inputs(gs.DotKernel)(),
    "sum_operator": WarpedSum(sk.Matern(0.7), sk.Matern(2.0)),
    "scaled": ScaledRBF(0.7),
    "in_sum": sk.Matern(0.5) + WarpedMatern(0.7),
    "in_product": 2.0 * ScaledRBF(0.7) * WarpedRBF(0.7),
    "in_power": (sk.RBF(1.0) + ScaledRBF(0.7)) ** 2,
}
each_subclass = pytest.mark.parametrize("kernel", SUBCLASSES.values(), ids=SUBCLASSES)


@each_subclass
def test_gram_matrix_equals_direct_call(kernel):
    assert_allclose(evaluate_kernel(kernel, X), kernel(X, X), rtol=1e-12, atol=1e-14)


@each_subclass
def test_diagonal_equals_direct_call(kernel):
    assert_allclose(evaluate_diagonal(kernel, X), kernel(X, X).diagonal(), rtol=1e-12)


@each_subclass
def test_posterior_equals_direct_solve(kernel):
    y = np.sin(X[:, 0] ** 2)
    posterior = gs.exact_posterior(gs.Problem(X, kernel, 1.0, 0.3, y), X_TEST)
    cross = kernel(X_TEST, X)
    weights = np.linalg.solve(kernel(X, X) + 0.3**2 * np.eye(len(X)), cross.T)
    variance = (kernel(X_TEST, X_TEST) - cross @ weights).diagonal()
    assert_allclose(posterior.mean[len(X) :], y @ weights, rtol=1e-8)
    assert_allclose(posterior.sd[len(X) :], np.sqrt(variance), rtol=1e-8)


@each_subclass
def test_subclass_has_no_markov_form(kernel):
    assert find_markov_form(kernel, X) is None
    assert find_markov_form(sk.Matern(0.3) + kernel, X) is None


@each_subclass
def test_subclass_has_no_inherited_features(kernel):
    assert compute_features(kernel, X) is None


@each_subclass
def test_hsgp_refuses_subclass(kernel):
    with pytest.raises(gs.InputError, match="HSGP"):
        get_max_lengthscales(kernel)


def test_problem_keeps_attribute_set_after_construction():
    class PowerWarpedRBF(sk.RBF):
        power = 1

        def __call__(self, X, Y=None, eval_gradient=False):
            return super().__call__(X**self.power, None if Y is None else Y**self.power)

    kernel = PowerWarpedRBF(0.7)
    kernel.power = 2
    assert_allclose(gs.Problem(X, kernel, 1.0, 0.3).gram(X), kernel(X, X), atol=1e-14)


def test_white_kernel_inside_operator_subclass_is_refused():
    with pytest.raises(gs.InputError, match="WhiteKernel"):
        gs.Problem(X, WarpedSum(sk.RBF(), sk.WhiteKernel()), 1.0, 0.3)
