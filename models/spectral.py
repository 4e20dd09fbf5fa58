"""The GP in the eigenbasis of K, where the posterior is diagonal and a gradient costs O(n).

With K = U diag(μ) Uᵀ, f = mean + ρU√μ z for standard normal z. Rotating y by U keeps the noise
white. `problem.eigenbasis` first whitens the noise if σ differs by row.
"""

from typing import Any

import numpy as np
import pymc as pm

import gpstudy as gs
from gpstudy.simulation.graph.covariance import require_joint_covariance

JITTER_FREE = True
# nutpie learns a diagonal Gaussian's scales within a few dozen steps.
TUNE = 150


def build(problem: gs.Problem, X_test: Any = None) -> pm.Model:
    require_joint_covariance(problem, X_test)
    basis, mean = problem.eigenbasis, problem.prior_mean
    observed = None if problem.y is None else basis.to_coordinates(problem.y - mean)
    with pm.Model() as model:
        z = pm.Normal("z", shape=problem.n)
        f_rotated = pm.Deterministic("f_rotated", problem.rho * np.sqrt(basis.values) * z)
        pm.Deterministic("f", mean + f_rotated @ basis.vectors.T)
        if basis.sigma is not None:
            y_rotated = pm.Normal("y_rotated", f_rotated, basis.sigma, observed=observed)
            pm.Deterministic("y", mean + y_rotated @ basis.vectors.T)
        if X_test is not None:
            loadings, remainder = basis.compute_extension(X_test)
            z_test = pm.Normal("z_test", shape=len(X_test))
            deviation = problem.rho * (z @ loadings.T + z_test @ remainder.T)
            pm.Deterministic("f_test", problem.evaluate_mean(X_test) + deviation)
    return model
