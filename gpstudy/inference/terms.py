"""Splitting a model's log density into its prior and its likelihood."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import MvNormalRV, NormalRV

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.simulation.graph.batches import Graphs, evaluate_graphs
from gpstudy.simulation.graph.density import convert_to_tensor, get_variable


def iter_data_arrays(graphs: Graphs) -> Iterator[tuple[Variable, Array]]:
    """Yield the constants and `pm.Data` in `graphs` that are float arrays of size above 1."""
    for leaf in graph_inputs(graphs):
        if isinstance(leaf, Constant | SharedVariable):
            value = leaf.data if isinstance(leaf, Constant) else leaf.get_value(borrow=True)
            if isinstance(value, np.ndarray) and value.size > 1 and value.dtype.kind == "f":
                yield leaf, value


def list_likelihood_potentials(model: pm.Model) -> list[TensorVariable]:
    """Return the Potentials that hold data, if `model` observes nothing (`gp.MarginalApprox`)."""
    if model.observed_RVs:
        return []
    return [potential for potential in model.potentials if any(iter_data_arrays([potential]))]


def list_prior_potentials(model: pm.Model) -> list[TensorVariable]:
    likelihood = set(list_likelihood_potentials(model))
    return [potential for potential in model.potentials if potential not in likelihood]


def list_likelihood_variables(model: pm.Model) -> list[TensorVariable]:
    return [*model.observed_RVs, *list_likelihood_potentials(model)]


def find_free_ancestors(model: pm.Model, graphs: Graphs) -> list[TensorVariable]:
    # The missing and the observed part of a multivariate variable are outputs of one node.
    nodes = {x.owner for x in ancestors(graphs)}
    return [rv for rv in model.free_RVs if rv.owner in nodes]


def read_observed_data(model: pm.Model) -> list[Array]:
    """Return the data of each observed variable, in its own shape."""
    values = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    return evaluate_graphs([convert_to_tensor(x) for x in values])


def build_slices(names: Sequence[str], arrays: Sequence[Array]) -> dict[str, slice]:
    """Return the slice of each of `arrays` in their flattened concatenation, by name."""
    ends = np.cumsum([array.size for array in arrays]).tolist()
    return {
        name: slice(end - array.size, end)
        for name, array, end in zip(names, arrays, ends, strict=True)
    }


def has_discrete_data(model: pm.Model) -> bool:
    return any(not rv.dtype.startswith("float") for rv in model.observed_RVs)


def is_normal(rv: TensorVariable) -> bool:
    return type(rv.owner.op) in (NormalRV, MvNormalRV)


def replace_potential_data(
    terms: Graphs, X: Array, y: Array | None
) -> tuple[Graphs, dict[TensorVariable, Array]]:
    """Return Potentials with an input for their data: the array equal to `y`, or the only one."""
    vectors = {
        leaf: value
        for leaf, value in iter_data_arrays(terms)
        if value.shape == (len(X),) and not (value == X.T).all(axis=1).any()
    }
    equal = {leaf: v for leaf, v in vectors.items() if y is not None and np.array_equal(v, y)}
    candidates = equal or vectors
    if len({value.tobytes() for value in candidates.values()}) != 1:
        return terms, {}
    data = pt.tensor("y", dtype="float64", shape=(len(X),))
    substitutes = [(leaf, data.astype(leaf.type.dtype)) for leaf in candidates]
    array = next(iter(candidates.values())).astype(float)
    return cast(Graphs, clone_replace(list(terms), substitutes)), {data: array}


def has_function_variable(model: pm.Model, var: str) -> bool:
    """Return whether `model` has a variable `var` that is not observed."""
    is_present = var in model.named_vars or model.name_for(var) in model.named_vars
    return is_present and model[var] not in model.observed_RVs


def get_function_variable(model: pm.Model, var: str, required: bool) -> Graphs:
    """Return `[model[var]]`, or an empty list if the default f is absent and not `required`."""
    if var == "f" and not required and list_likelihood_variables(model):
        return [model[var]] if has_function_variable(model, var) else []
    variable = get_variable(model, var)
    if variable in model.observed_RVs:
        raise InputError(f"var must name the function's values, got the observed variable {var!r}")
    return [variable]
