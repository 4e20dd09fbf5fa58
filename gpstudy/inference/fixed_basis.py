"""A normal log likelihood on a fixed basis, rewritten so that its cost does not grow with n."""

from typing import cast

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from gpstudy.core.validation import Array
from gpstudy.inference.quadratic import CompiledGraph, compute_jacobians
from gpstudy.inference.structure import compute_degrees
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.simulation.graph.density import flatten_arrays

# The basis is stored and factorized once.
_MAX_BASIS_CELLS = 50_000_000


def compress_normal_term(
    mu: TensorVariable, sigma: TensorVariable, data: Array, start: dict[TensorVariable, Array]
) -> TensorVariable | None:
    """Return log N(data | mu, sigma) through sufficient statistics, or None if there are none.

    `mu` must be c + Bu for constant c and B and a short vector u, and `sigma` a scalar or constant.
    `start` has the initial value of each of their inputs.
    """
    values, initial_values = list(start), list(start.values())
    varying = compute_degrees([mu, sigma], dict.fromkeys(values, 1))
    if mu not in varying or (sigma in varying and not all(sigma.type.broadcastable)):
        return None
    coefficients = _find_coefficients(mu, values)
    evaluate_start = Batch([sigma, *coefficients], fixed=values)
    initial_sigma, *templates = (stack[0] for stack in evaluate_start(1, fixed=initial_values))
    origin = np.zeros_like(flatten_arrays(templates))
    if not 2 * len(origin) < data.size <= _MAX_BASIS_CELLS / len(origin):
        return None

    inputs = [x.type() for x in coefficients]
    rows = clone_replace([mu + pt.zeros(data.shape)], list(zip(coefficients, inputs, strict=True)))
    graph = CompiledGraph(cast(Graphs, rows), inputs, values)
    evaluate = graph.bind(initial_values, templates)
    basis = compute_jacobians(evaluate, origin, range(len(origin)))[0].T
    residual = data.ravel() - evaluate(origin[None])[0][0]
    scale, pattern = (sigma.sum(), np.ones(())) if sigma in varying else (1.0, initial_sigma)
    pattern = np.broadcast_to(pattern, data.shape).ravel()
    factor = np.linalg.qr(np.column_stack([basis, residual]) / pattern[:, None], mode="r")

    joined = pt.concatenate([x.ravel() for x in coefficients])
    errors = (pt.dot(factor[:, :-1], joined) - factor[:, -1]) / scale
    log_constant = np.log(np.sqrt(2 * np.pi) * pattern).sum()
    logp = -pt.sum(errors**2) / 2 - data.size * pt.log(pt.as_tensor(scale)) - log_constant
    return cast(TensorVariable, pt.switch(pt.gt(scale, 0), logp, -np.inf))


def _find_coefficients(output: TensorVariable, values: Graphs) -> Graphs:
    """Return the earliest variables in which `output` is affine with constant coefficients."""
    varying = compute_degrees([output], dict.fromkeys(values, 1))
    coefficients = [output]
    for node in reversed(list(toposort([output]))):
        if len(node.outputs) > 1 or node.outputs[0] not in coefficients:
            continue
        inputs = {x: x.type() for x in node.inputs if x in varying}
        isolated = node.clone_with_new_inputs([inputs.get(x, x) for x in node.inputs]).outputs
        if compute_degrees(isolated, dict.fromkeys(inputs.values(), 1)).get(isolated[0]) == 1:
            coefficients.remove(node.outputs[0])
            coefficients += [x for x in cast(Graphs, inputs) if x not in coefficients]
    return coefficients
