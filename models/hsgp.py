"""PyMC's Hilbert-space approximation, for RBF, Matérn 3/2 and Matérn 5/2 kernels and their sums.

`m` is the number of basis functions per input, and `c` is how many times wider than the inputs
the boundary is. `gpstudy hsgp` finds the smallest setting that meets a tolerance. Where X_test
lies beyond the inputs, the boundary moves out as far, and `m` grows in proportion.
"""

from typing import Any

import numpy as np
import pymc as pm

import gpstudy as gs
from gpstudy.maths.kernels.hilbert import get_max_lengthscales

# The limit on the number of basis functions when X_test widens the boundary.
MAX_BASIS_SIZE = 8192


def build(
    problem: gs.Problem, X_test: Any = None, m: int | None = None, c: float | None = None
) -> pm.Model:
    with pm.Model() as model:
        gp = build_hsgp(problem, m, c, X_test)
        f = gp.prior("f", problem.X)
        if problem.sigma is not None:
            pm.Normal("y", f, problem.sigma, observed=problem.y)
        if X_test is not None:
            gp.conditional("f_test", X_test)
    return model


def build_hsgp(
    problem: gs.Problem, m: int | None, c: float | None, X_test: Any = None
) -> pm.gp.HSGP:
    """Build the HSGP. The defaults are about 512 basis functions and a margin of 2 lengthscales."""
    dimensions = problem.X.shape[1]
    lengthscales = get_max_lengthscales(problem.kernel)
    covariance = gs.Covariance(problem).to_pymc()
    radius = np.ptp(problem.X, axis=0) / 2
    if dimensions > 3 or radius.min() == 0:
        raise gs.InputError("X must have one to three columns for HSGP, none of them constant")
    m = m or round(512 ** (1 / dimensions))
    c = c or 1 + 2 * float((lengthscales / radius).max())
    boundary = c * radius + _compute_extrapolation_distance(problem, X_test)
    # The highest frequency is proportional to m / boundary, and it sets the accuracy.
    basis_sizes = np.round(m * boundary / (c * radius))
    if basis_sizes.prod() > max(MAX_BASIS_SIZE, m**dimensions):
        raise gs.InputError(
            f"X_test lies so far from X that HSGP would need over {MAX_BASIS_SIZE:,} basis "
            "functions: use nearer inputs, or the spectral model"
        )
    return pm.gp.HSGP(
        m=basis_sizes.astype(int).tolist(),
        L=list(boundary),
        mean_func=gs.Mean(problem),
        cov_func=covariance,
    )


def _compute_extrapolation_distance(problem: gs.Problem, X_test: Any) -> Any:
    """Return how far `X_test` lies outside the range of X, in each column."""
    inputs = problem.with_inputs(X_test)
    below = problem.X.min(axis=0) - inputs.min(axis=0)
    above = inputs.max(axis=0) - problem.X.max(axis=0)
    return np.maximum(below, above)
