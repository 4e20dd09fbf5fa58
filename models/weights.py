"""Bayesian ridge, β ~ N(0, ρ²I), on the kernel's features or else on a square root of K."""

from typing import Any

import pymc as pm

import gpstudy as gs

JITTER_FREE = True


def build(problem: gs.Problem, X_test: Any = None) -> pm.Model:
    features = problem.features(problem.with_inputs(X_test))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, problem.rho, shape=features.shape[1])
        f = pm.Deterministic("f", problem.prior_mean + features[: problem.n] @ beta)
        if problem.sigma is not None:
            pm.Normal("y", f, problem.sigma, observed=problem.y)
        if X_test is not None:
            pm.Deterministic("f_test", problem.evaluate_mean(X_test) + features[problem.n :] @ beta)
    return model
