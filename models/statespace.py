"""A Matérn GP on one input as a Markov process, where a draw or a gradient costs O(n).

In sorted order, each input has one standard normal innovation z: the part of f there that earlier
inputs do not predict. Features that are added to the kernel have standard normal coefficients.
"""

from typing import Any

import pymc as pm

import gpstudy as gs
from gpstudy.core.limits import QUICK_DENSE_ROWS
from gpstudy.simulation.graph.innovations import LongNormal, build_markov_process

JITTER_FREE = True


def build(problem: gs.Problem, X_test: Any = None) -> pm.Model:
    inputs = problem.with_inputs(X_test)
    gram = problem.gram_matrix.for_inputs(inputs)
    if gram.markov_form is None:
        raise gs.InputError(
            "the statespace model needs Matérn 1/2, 3/2 or 5/2 on one input, or a sum of those "
            "and a few features"
        )
    Normal = LongNormal if gram.n > QUICK_DENSE_ROWS else pm.Normal
    with pm.Model() as model:
        z = Normal("z", shape=gram.n)
        values = build_markov_process(gram, z, problem.rho)
        if gram.markov_form.feature_count:
            beta = pm.Normal("beta", shape=gram.markov_form.feature_count)
            values += (problem.rho * beta) @ gram.added_features
        if problem.has_mean:
            values += problem.evaluate_mean(inputs)
        f = pm.Deterministic("f", values[: problem.n])
        if problem.sigma is not None:
            Normal("y", f, problem.sigma, observed=problem.y, shape=problem.n)
        if X_test is not None:
            pm.Deterministic("f_test", values[problem.n :])
    return model
