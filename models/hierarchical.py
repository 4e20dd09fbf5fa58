"""The GP with ρ and σ unknown, in the eigenbasis of K, where a gradient costs O(n).

Each has a log-normal prior whose median is the problem's value, and whose log has sd 1.
With a σ per row, `sigma` is their geometric mean, and their ratios are known.
"""

from typing import Any

import numpy as np
import pymc as pm

import gpstudy as gs
from gpstudy.simulation.graph.covariance import require_joint_covariance

JITTER_FREE = True


def build(problem: gs.Problem, X_test: Any = None) -> pm.Model:
    require_joint_covariance(problem, X_test)
    if problem.sigma is not None:
        problem.require_sigma()  # A log-normal prior needs a positive median.
    basis, mean = problem.eigenbasis, problem.prior_mean
    observed = None if problem.y is None else basis.to_coordinates(problem.y - mean)
    # Use a centred parametrisation only for the coefficients that the data determine.
    # A fully centred or fully non-centred one makes a funnel with ρ.
    lam = np.inf if basis.sigma is None else (basis.sigma / problem.rho) ** 2
    centring = basis.values / (basis.values + lam)
    with pm.Model() as model:
        rho = pm.LogNormal("rho", np.log(problem.rho), 1)
        prior_sd = pm.math.exp(centring * pm.math.log(rho / problem.rho))
        z = pm.Normal("coefficients", 0, prior_sd) / prior_sd
        f_rotated = rho * z * np.sqrt(basis.values)
        pm.Deterministic("f", mean + f_rotated @ basis.vectors.T)
        if basis.sigma is not None:
            sigma = pm.LogNormal("sigma", np.log(basis.sigma), 1)
            pm.Deterministic("lam", (sigma / rho) ** 2)
            y_rotated = pm.Normal("y_rotated", f_rotated, sigma, observed=observed)
            pm.Deterministic("y", mean + y_rotated @ basis.vectors.T)
        if X_test is not None:
            loadings, remainder = basis.compute_extension(X_test)
            z_test = pm.Normal("z_test", shape=len(X_test))
            deviation = rho * (z @ loadings.T + z_test @ remainder.T)
            pm.Deterministic("f_test", problem.evaluate_mean(X_test) + deviation)
    return model
