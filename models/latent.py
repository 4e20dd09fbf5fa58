"""The GP through `pm.gp.Latent`, with the problem's kernel and a tiny jitter."""

from typing import Any

import pymc as pm

import gpstudy as gs
from gpstudy.simulation.graph.covariance import require_joint_covariance


def build(problem: gs.Problem, X_test: Any = None) -> pm.Model:
    require_joint_covariance(problem, X_test)
    covariance = gs.Covariance(problem)
    with pm.Model() as model:
        gp = pm.gp.Latent(mean_func=gs.Mean(problem), cov_func=covariance)
        f = gp.prior("f", problem.X, jitter=covariance.jitter)
        if problem.sigma is not None:
            pm.Normal("y", f, problem.sigma, observed=problem.y)
        if X_test is not None:
            gp.conditional("f_test", X_test, jitter=covariance.jitter)
    return model
