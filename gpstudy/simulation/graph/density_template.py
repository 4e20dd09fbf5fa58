"""A log density as a template and its parameters, so that one compilation serves all data.

This module uses undocumented parts of PyTensor, and only `draws.native` imports it.
"""

from dataclasses import dataclass
from typing import cast

import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, FunctionGraph, Variable, rewrite_graph
from pytensor.graph.basic import Constant, equal_computations
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.graph.traversal import graph_inputs, variable_depends_on
from pytensor.tensor import TensorVariable
from pytensor.tensor.rewriting.basic import local_useless_alloc
from pytensor.tensor.type import TensorType

from gpstudy.simulation.graph.batches import Graphs, evaluate_graphs
from gpstudy.simulation.graph.density import Density
from gpstudy.simulation.graph.hoisting import find_invariants


@dataclass(frozen=True)
class DensityTemplate:
    """A log density as a function of `values` and `parameters`, arrays of any length."""

    logp: TensorVariable
    values: list[TensorVariable]
    parameters: list[TensorVariable]

    def matches(self, other: "DensityTemplate") -> bool:
        """Return whether `other` is the same computation on inputs of the same types."""
        inputs: list[Variable] = [*self.values, *self.parameters]
        other_inputs: list[Variable] = [*other.values, *other.parameters]
        return (
            len(self.values) == len(other.values)
            and [x.type for x in inputs] == [x.type for x in other_inputs]
            and bool(equal_computations([self.logp], [other.logp], inputs, other_inputs))
        )


def hoist_parameters(density: Density) -> tuple[DensityTemplate, list[TensorVariable]]:
    """Return the template of `density`, and its parameters as graphs of `density.observed`.

    Anything that does not depend on a free variable, such as the Cholesky factor of a fixed kernel,
    is then computed once per data set and not once per gradient.
    """
    shared = [leaf for leaf in graph_inputs([density.logp]) if isinstance(leaf, SharedVariable)]
    tensors = [leaf for leaf in shared if _is_tensor(leaf)]
    (frozen,) = clone_replace([density.logp], [(x, pt.constant(x.get_value())) for x in tensors])
    logp = _simplify_logp(frozen, density.values)
    invariants = find_invariants([logp], density.values)
    parameters = [subgraph for subgraph in invariants if _is_parameter(subgraph, density.observed)]
    structure = [
        subgraph for subgraph in invariants if subgraph.owner and subgraph not in set(parameters)
    ]
    inputs = {old: _create_input_of_any_length(old) for old in [*density.values, *parameters]}
    folded = dict(zip(structure, map(pt.constant, evaluate_graphs(structure)), strict=True))
    (template_logp,) = clone_replace(
        [logp], [*inputs.items(), *folded.items()], rebuild_strict=False
    )
    template = DensityTemplate(
        cast(TensorVariable, template_logp),
        [inputs[value] for value in density.values],
        [inputs[parameter] for parameter in parameters],
    )
    return template, parameters


def _simplify_logp(logp: Variable, values: Graphs) -> Variable:
    def multiply_by_reciprocal(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
        """Replace a division by an invariant with a faster product by its hoisted reciprocal."""
        numerator, denominator = node.inputs
        if not variable_depends_on(numerator, values) or variable_depends_on(denominator, values):
            return None
        return [(numerator * pt.reciprocal(pt.cast(denominator, "float64"))).astype(node.out.dtype)]

    # PyMC broadcasts each term to its own shape, which would make the template depend on n.
    rewrites = out2in(local_useless_alloc, node_rewriter([pt.true_div])(multiply_by_reciprocal))
    return cast(Variable, rewrite_graph(logp, include=(), custom_rewrite=rewrites, clone=True))


def _is_tensor(subgraph: Variable) -> bool:
    return isinstance(subgraph.type, TensorType)


def _is_parameter(subgraph: TensorVariable, observed: Graphs) -> bool:
    leaves = list(graph_inputs([subgraph]))
    if not set(observed).isdisjoint(leaves):
        return True
    if not subgraph.dtype.startswith("float"):
        return False
    # Exponents and factors such as 2 and −½ stay in the template, where the compiler can use them.
    if len(leaves) == 1 and isinstance(leaves[0], Constant) and leaves[0].data.size == 1:
        return abs(leaves[0].data.item()) not in (0, 0.5, 1, 2, 3)
    return True


def _create_input_of_any_length(old: TensorVariable) -> TensorVariable:
    shape = tuple(1 if size == 1 else None for size in old.type.shape)
    return pt.tensor(dtype=old.dtype, shape=shape)
