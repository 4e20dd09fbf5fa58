"""Finding the invariant parts of a graph, so that a loop over its variables evaluates them once."""

from collections.abc import Sequence

from pytensor.graph import Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor import TensorVariable


def find_invariants(
    outputs: Sequence[Variable], variables: Sequence[Variable]
) -> list[TensorVariable]:
    """Return the maximal tensor subgraphs of `outputs` that do not depend on `variables`."""
    varying = set(variables)
    candidates: list[Variable] = []
    for node in toposort(outputs, blockers=variables):
        if not varying.isdisjoint(node.inputs):
            candidates.extend(node.inputs)
            varying.update(node.outputs)
    invariants = dict.fromkeys(x for x in [*candidates, *outputs] if x not in varying)
    return [x for x in walk(invariants, _get_non_tensor_inputs) if isinstance(x, TensorVariable)]


def _get_non_tensor_inputs(variable: Variable) -> list[Variable]:
    """Return the inputs of a non-tensor, such as the scalar condition of a parameter check."""
    if isinstance(variable, TensorVariable) or variable.owner is None:
        return []
    return list(variable.owner.inputs)
