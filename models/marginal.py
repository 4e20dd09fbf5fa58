"""The GP through `pm.gp.Marginal`, with the problem's kernel and a tiny jitter.

f is integrated out of the likelihood, and comes back as PyMC's conditional on y.
"""

from typing import Any

import numpy as np
import pymc as pm

import gpstudy as gs
from gpstudy.simulation.graph.covariance import require_joint_covariance


def build(problem: gs.Problem, X_test: Any = None) -> pm.Model:
    require_joint_covariance(problem, X_test)
    covariance, X, sigma = gs.Covariance(problem), problem.X, problem.sigma
    inputs, jitter = problem.with_inputs(X_test), covariance.jitter
    with pm.Model() as model:
        gp = pm.gp.Marginal(mean_func=gs.Mean(problem), cov_func=covariance)
        if sigma is None:
            prior_covariance = covariance(inputs) + jitter * np.eye(len(inputs))
            values = pm.MvNormal("values", gp.mean_func(inputs), prior_covariance)
        else:
            y = gp.marginal_likelihood("y", X, problem.y, sigma, jitter=jitter)
            # Conditioning on the variable y, and not on its data, makes prior draws right too.
            given = {"X": X, "y": y, "sigma": sigma}
            values = gp.conditional("values", inputs, given=given, jitter=jitter)
        pm.Deterministic("f", values[: problem.n])
        if X_test is not None:
            pm.Deterministic("f_test", values[problem.n :])
    return model
