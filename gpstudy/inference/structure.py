"""Finding a model's Gaussian latent variables and linear predictors by analysis of its graph."""

import math
from collections.abc import Collection, Sequence
from typing import cast

import numpy as np
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorVariable

from gpstudy.simulation.graph.batches import Graphs

# The polynomial degree of each variable that is not constant. It is infinite for a non-polynomial.
type Degrees = dict[Variable, float]

# Ops by class name, since PyTensor documents the functions that create them and not the classes.
_SHAPE_OPS = {"Shape", "Shape_i"}
_PRODUCT_OPS = {"Mul", "Dot", "BatchedDot", "StructuredDot", "Convolve1d"}
# For each linear op, the inputs in which it is jointly linear.
_LINEAR_INPUTS = {
    **dict.fromkeys(["Add", "Sub", "Neg", "Identity", "ViewOp", "DeepCopyOp"], slice(None)),
    **dict.fromkeys(["Join", "MakeVector", "DimShuffle", "ExtractDiag"], slice(None)),
    **dict.fromkeys(["TrueDiv", "Sum", "CumOp", "Alloc", "Split", "Repeat"], slice(1)),
    **dict.fromkeys(["RFFTOp", "IRFFTOp", "DenseFromSparse"], slice(1)),
    **dict.fromkeys(["Reshape", "JoinDims", "SplitDims", "SpecifyShape"], slice(1)),
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"], slice(1)),
    **dict.fromkeys(["IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"], slice(2)),
    **dict.fromkeys(["Solve", "SolveTriangular", "CholeskySolve"], slice(1, 2)),
    **dict.fromkeys(["Switch", "IfElse"], slice(1, None)),
}
# These return the value of one input. The others give a shape or a parameter check.
_VALUE_INPUT = {"Second": 1, "CheckParameterValue": 0, "CheckAndRaise": 0, "Assert": 0}


def compute_degrees(outputs: Sequence[Variable], input_degrees: Degrees) -> Degrees:
    """Return an upper bound on the degree of each non-constant variable in `outputs`."""
    degrees = dict(input_degrees)
    for node in toposort(outputs):
        inputs = [degrees.get(x, 0) for x in node.inputs]
        if any(inputs):
            results = zip(node.outputs, _compute_output_degrees(node, inputs), strict=True)
            degrees.update({x: degree for x, degree in results if degree})
    return degrees


def _compute_output_degrees(node: Apply, inputs: list[float]) -> list[float]:
    op = getattr(node.op, "core_op", node.op)
    if isinstance(op, Scan):
        return [_compute_scan_degree(op, inputs)] * len(node.outputs)
    if hasattr(op, "inner_outputs") and not hasattr(op, "ndim_supp"):  # A subgraph, not a draw.
        inner = compute_degrees(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        return [inner.get(x, 0) for x in op.inner_outputs]
    return [_compute_op_degree(node, inputs)] * len(node.outputs)


def _compute_scan_degree(op: Scan, inputs: list[float]) -> float:
    """Return the degree of a loop whose step is jointly affine in its state and varying inputs."""
    mappings = op.get_oinp_iinp_iout_oout_mappings()
    varying = [
        x
        for index, x in enumerate(op.inner_inputs)
        if inputs[mappings["outer_inp_from_inner_inp"][index]]
        or mappings["outer_out_from_inner_inp"][index] != -1
    ]
    degrees = compute_degrees(op.inner_outputs, dict.fromkeys(varying, 1))
    is_affine = not inputs[0] and all(degrees.get(x, 0) <= 1 for x in op.inner_outputs)
    return max(inputs) if is_affine else math.inf


def _compute_op_degree(node: Apply, inputs: list[float]) -> float:
    op = getattr(node.op, "core_op", node.op)
    op = op.scalar_op if type(op).__name__ == "Elemwise" else op
    name = type(op).__name__
    if name in _SHAPE_OPS:
        return 0
    if name in _VALUE_INPUT:
        return inputs[_VALUE_INPUT[name]]
    if name in _PRODUCT_OPS:
        return sum(inputs)
    if name == "Cast" and node.outputs[0].type.dtype.startswith("float"):
        return inputs[0]
    if name == "Sqr" or (name == "Pow" and _is_constant_two(node.inputs[1])):
        return 2 * inputs[0]
    linear_indices = range(len(inputs))[_LINEAR_INPUTS.get(name, slice(0))]
    is_linear = all(index in linear_indices for index, degree in enumerate(inputs) if degree)
    return max(inputs) if is_linear else math.inf


def _is_constant_two(x: Variable) -> bool:
    if x.owner is not None and type(x.owner.op).__name__ == "DimShuffle":
        return _is_constant_two(x.owner.inputs[0])
    return isinstance(x, Constant) and bool(np.all(x.data == 2))


def find_predictor(output: TensorVariable, latent: Collection[Variable]) -> TensorVariable | None:
    """Return the last affine function of `latent` on every path from `latent` to `output`.

    Returns None if there is no such variable, or if `output` does not depend on `latent`.
    """
    degrees = compute_degrees([output], dict.fromkeys(latent, 1))
    cut: set[Variable] = {output} if output in degrees else set()
    for node in reversed(list(toposort([output]))):
        if len(cut) == 1 and degrees[next(iter(cut))] == 1:
            break
        if not cut.isdisjoint(node.outputs):
            cut = cut - set(node.outputs) | (degrees.keys() & set(node.inputs))
    return cast(TensorVariable, cut.pop()) if len(cut) == 1 else None


def select_latent_values(
    candidates: Graphs,
    prior_terms: dict[TensorVariable, TensorVariable],
    max_degrees: Degrees,
    likelihoods: Graphs,
) -> list[TensorVariable]:
    """Return a maximal subset of `candidates` that is Gaussian given the other values.

    `candidates` are tried in order, and are keys of `prior_terms`. The graphs in `max_degrees`
    must stay within their degree, and each of `likelihoods` must be constant or have a predictor.
    """

    def is_latent_set(values: Sequence[TensorVariable]) -> bool:
        graphs = [*prior_terms.values(), *max_degrees, *likelihoods]
        degrees = compute_degrees(graphs, dict.fromkeys(values, 1))
        return (
            all(degrees.get(term, 0) == 2 * (x in values) for x, term in prior_terms.items())
            and all(degrees.get(x, 0) <= limit for x, limit in max_degrees.items())
            and all(find_predictor(x, values) is not None for x in likelihoods if x in degrees)
        )

    latent: list[TensorVariable] = []
    # The mean of a latent variable becomes eligible once that variable is selected.
    previous_count = -1
    while len(latent) > previous_count:
        previous_count = len(latent)
        for value in candidates:
            if value not in latent and is_latent_set([*latent, value]):
                latent.append(value)
    return latent
