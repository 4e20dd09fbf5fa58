"""PyMC covariances as kernels, and the HSGP basis, against PyMC's own matrices."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, Matern

import gpstudy as gs
from gpstudy.maths.kernels.hilbert import HilbertBasis

cov = pm.gp.cov


@pytest.mark.parametrize(
    ("covariance", "is_converted"),
    [
        (cov.ExpQuad(2, ls=[0.3, 2]), True),
        (4 * cov.Matern52(2, ls_inv=2) + cov.Constant(0.5), True),
        (cov.Matern32(2, 0.4, active_dims=[1]) * cov.ExpQuad(2, 3, active_dims=[0]), True),
        (cov.Exponential(2, 0.4), True),
        (cov.Periodic(2, period=0.7, ls=0.5) * 2 + cov.Linear(2, c=0.5), False),
        (cov.Kron([cov.ExpQuad(1, 0.3), cov.Matern52(1, 0.9)]), False),
    ],
)
def test_gram_matrix_matches_pymc(covariance, is_converted):
    X = np.random.default_rng(0).random((7, 2))
    problem = gs.Problem(X, covariance, 1, 0.3)
    # PyMC takes the distance from a point to itself as 1e-6 lengths.
    atol = 1e-6 if isinstance(covariance, cov.Exponential) else 1e-10
    assert_allclose(problem.K, covariance(X).eval(mode="FAST_COMPILE"), rtol=0, atol=atol)
    assert_allclose(problem.gram_matrix.diagonal, problem.K.diagonal())
    assert hasattr(problem.kernel, "get_params") == is_converted


def test_invalid_pymc_covariance_is_refused(problem):
    for covariance, message in [
        (cov.ExpQuad(1, pm.HalfNormal.dist()), "random variable"),
        (cov.Periodic(1, period=pm.HalfNormal.dist(), ls=1), "random variable"),
        (cov.ExpQuad(1, 1) + cov.WhiteNoise(0.1), "noise belongs in sigma"),
        (cov.ExpQuad(2, 1), "input_dim = 2"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            problem.replace(kernel=covariance)


def test_pymc_mean_function_is_evaluated(problem):
    assert_allclose(problem.replace(mean=pm.gp.mean.Linear([2], 1)).evaluate_mean([3]), 7)


def test_hilbert_basis_matches_pymc_hsgp():
    X = np.random.default_rng(0).random((6, 2))
    problem = gs.Problem(X, 2 * Matern([0.3, 0.5], nu=2.5) + RBF(0.7), 1, None)
    gp = pm.gp.HSGP([5, 7], L=[1.5, 2.0], cov_func=gs.Covariance(problem).to_pymc())
    functions, weights = (part.eval(mode="FAST_COMPILE") for part in gp.prior_linearized(X))
    features = HilbertBasis.from_inputs(X, np.array([1.5, 2.0]), (5, 7)).features(problem.kernel, X)
    assert_allclose(features @ features.T, functions * weights**2 @ functions.T, 1e-12)
