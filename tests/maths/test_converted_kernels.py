"""PyMC covariances of one input that become scikit-learn kernels."""

import numpy as np
import pytest
from pymc.gp import cov
from sklearn.gaussian_process.kernels import Kernel

from gpstudy.maths.kernels.from_pymc import convert_pymc_covariance


@pytest.mark.parametrize(
    "covariance", [cov.Periodic(1, period=0.7, ls=0.5), 2 * cov.RatQuad(1, alpha=1.5, ls_inv=3)]
)
def test_converted_kernel_matches_pymc(covariance):
    X = np.linspace(0, 2, 7)[:, None]
    kernel = convert_pymc_covariance(covariance, X)
    assert isinstance(kernel, Kernel)
    np.testing.assert_allclose(kernel(X), covariance(X).eval(mode="FAST_COMPILE"), rtol=1e-10)
