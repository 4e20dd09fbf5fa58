"""A model's log density as a float64 graph, with its data as inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob import transformed_conditional_logp
from pytensor.graph import Apply, Variable, rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorType, TensorVariable
from pytensor.xtensor.type import XTensorType, as_xtensor

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.simulation.graph.batches import (
    Graphs,
    ModelEvaluationError,
    evaluate_graphs,
    get_error_summary,
)

# PyTensor documents the functions that create these ops, and not their classes.
_CAST_TO_FLOAT32 = pt.dscalar().astype("float32").owner.op
_SUM_OP_TYPE = type(pt.dvector().sum().owner.op)


def get_variable(model: pm.Model, name: str) -> TensorVariable:
    """Return the variable `name` of `model`, or raise an `InputError` that lists the names."""
    try:
        return cast(TensorVariable, model[name])
    except KeyError:
        names = ", ".join(other.name for other in model.unobserved_RVs) or "none"
        raise InputError(f"the model has no variable {name!r}; its variables are {names}") from None


def find_informed_variables(model: pm.Model, also: Graphs = ()) -> list[TensorVariable]:
    """Return the free variables that the data, a potential or `also` depend on.

    The others, such as a GP's conditional, integrate out of the posterior and can be drawn
    forward from it, as `pm.sample_posterior_predictive` does.
    """
    # The missing and the observed part of a multivariate variable are outputs of one node.
    ancestor_nodes = {x.owner for x in ancestors([*model.observed_RVs, *model.potentials, *also])}
    return [rv for rv in model.free_RVs if rv.owner in ancestor_nodes]


class Density:
    """The joint log density of the variables `free` and `observed`, by default all observations.

    Attributes
    ----------
    logp : graph
        A function of `values` (unconstrained, one per free variable) and `observed`. These are
        float64 even if the model is float32.
    start : list of arrays
        PyMC's initial point, one array per value.
    data : list of arrays
        The model's own data, one array per observed variable.
    """

    def __init__(self, model: pm.Model, free: Graphs, observed: Graphs | None = None) -> None:
        observed = model.observed_RVs if observed is None else observed
        model_values = [model.rvs_to_values[rv] for rv in free]
        variables = [*free, *observed]
        inputs = [*model_values, *observed]
        tensors = [_create_input(x, x.dtype) for x in inputs]
        self._float64_inputs = {x: _create_input(x, "float64") for x in tensors if _is_float32(x)}
        self.values = [self._float64_inputs.get(x, x) for x in tensors[: len(free)]]
        self.observed = [self._float64_inputs.get(x, x) for x in tensors[len(free) :]]
        placeholders = [
            as_xtensor(new, dims=old.type.dims) if isinstance(old.type, XTensorType) else new
            for new, old in zip(tensors, inputs, strict=True)
        ]
        values = dict(zip(variables, placeholders, strict=True))
        transforms: dict[Any, Any] = {rv: model.rvs_to_transforms.get(rv) for rv in variables}
        # With only these mappings, `replace_rvs_by_values` keeps all other variables random.
        self._submodel = pm.Model(model=None)
        self._submodel.rvs_to_values.update(values)
        self._submodel.rvs_to_transforms.update(transforms)
        mappings: dict[str, Any] = {"rvs_to_values": values, "rvs_to_transforms": transforms}
        with _wrap_model_errors():
            terms = transformed_conditional_logp(variables, **mappings) if variables else []
        normalised = self._normalise_graphs(cast(Graphs, terms))
        self.prior_terms, self.observed_terms = normalised[: len(free)], normalised[len(free) :]
        self._potentials = model.potentials
        data = evaluate_graphs(_lower_xtensors([model.rvs_to_values[rv] for rv in observed]))
        self.data = [np.asarray(a, x.dtype) for a, x in zip(data, self.observed, strict=True)]
        with _wrap_model_errors():
            for placeholder, array in zip(self.observed, self.data, strict=True):
                placeholder.type.filter(array)
            point = model.initial_point(random_seed=0) if free else {}
        self.start: list[Array] = [np.asarray(point[str(x.name)], x.dtype) for x in self.values]

    @cached_property
    def logp(self) -> TensorVariable:
        return sum_terms(
            [*self.prior_terms, *self.observed_terms, *self.replace_variables(self._potentials)]
        )

    @property
    def is_continuous(self) -> bool:
        return all(value.dtype == "float64" for value in self.values)

    @property
    def flat_start(self) -> Array:
        return flatten_arrays(self.start)

    def replace_variables(self, outputs: Graphs) -> list[TensorVariable]:
        """Return the model's variables `outputs` as functions of `values` and `observed`."""
        return self._normalise_graphs(
            self._submodel.replace_rvs_by_values(outputs) if outputs else []
        )

    def _normalise_graphs(self, graphs: Graphs) -> list[TensorVariable]:
        """Return `graphs` on ordinary float64 tensors."""
        tensors = _lower_xtensors(graphs)
        return (
            _convert_to_float64(tensors, self._float64_inputs) if self._float64_inputs else tensors
        )

    def split(self, flat: Array) -> list[Array]:
        """Split the rows of `flat` into one stack per entry of `values`."""
        return split_rows(flat, self.start)


def _create_input(template: TensorVariable, dtype: str) -> TensorVariable:
    # `pt.tensor` tries to parse the name as a dtype, and raises for one with a comma.
    return cast(TensorVariable, TensorType(dtype, template.type.shape)(template.name))


def convert_to_tensor(variable: Variable) -> TensorVariable:
    """Return `variable`, which may be from `pymc.dims`, as an ordinary tensor."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


@contextmanager
def _wrap_model_errors() -> Iterator[None]:
    """Convert the errors that PyMC raises for mismatched shapes to `ModelEvaluationError`."""
    try:
        yield
    except (ValueError, TypeError, AssertionError, IndexError) as error:
        raise ModelEvaluationError(
            f"PyMC cannot evaluate the model: {get_error_summary(error)}"
        ) from error


def sum_terms(terms: Graphs) -> TensorVariable:
    """Return the sum of all entries of all `terms`."""
    return sum((pt.sum(term) for term in terms), pt.zeros(()))


def split_rows(flat: Array, templates: Sequence[Array]) -> list[Array]:
    """Split the rows of `flat` into one stack per array in `templates`, with its shape."""
    ends = np.cumsum([array.size for array in templates])
    return [
        flat[:, end - array.size : end].reshape((flat.shape[0], *array.shape))
        for end, array in zip(ends, templates, strict=True)
    ]


def flatten_arrays(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0), *(np.ravel(array) for array in arrays)])


def _lower_xtensors(graphs: Graphs) -> list[TensorVariable]:
    """Rewrite any graphs from `pymc.dims` to use ordinary tensors."""
    if not any(isinstance(x.type, XTensorType) for x in ancestors(graphs)):
        return list(graphs)
    tensors = [convert_to_tensor(graph) for graph in graphs]
    lowered = rewrite_graph(tensors, include=["lower_xtensor", "canonicalize"], clone=True)
    return cast(list[TensorVariable], lowered)


def build_flat_gradient(logp: TensorVariable, values: Graphs) -> TensorVariable:
    """Return the gradient of `logp` with respect to `values`, as one vector."""
    if not values:
        return pt.zeros(0)
    parts = cast(list[TensorVariable], pt.grad(logp, list(values), disconnected_inputs="ignore"))
    return cast(TensorVariable, pt.concatenate([part.ravel() for part in parts]))


def _is_float32(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and variable.type.dtype == "float32"


def _convert_to_float64(
    graphs: Graphs, inputs: Mapping[TensorVariable, TensorVariable]
) -> list[TensorVariable]:
    """Rebuild `graphs` on the float64 replacements in `inputs`. Constants are unchanged."""
    rebuilt: dict[Any, Any] = dict(inputs)
    for node in toposort(graphs):
        if not rebuilt.keys().isdisjoint(node.inputs):
            outputs = _rebuild_node(node, [rebuilt.get(old, old) for old in node.inputs])
            rebuilt.update(zip(node.outputs, outputs, strict=True))
    return [rebuilt.get(graph, graph) for graph in graphs]


def _rebuild_node(node: Apply, inputs: list[Any]) -> list[Variable]:
    """Apply the op of `node` to `inputs`, in float64 where the op allows it."""
    op = node.op
    float64_inputs = [x.astype("float64") if _is_float32(x) else x for x in inputs]
    if _is_float32(node.outputs[0]):
        if op == _CAST_TO_FLOAT32:
            return [float64_inputs[0].astype("float64")]
        if isinstance(op, _SUM_OP_TYPE):
            return [pt.sum(float64_inputs[0], axis=op.axis)]
    if not hasattr(getattr(op, "core_op", op), "fgraph"):
        try:
            return cast(list[Variable], op.make_node(*float64_inputs).outputs)
        except TypeError:
            pass
    # An operation with an inner graph, such as a scan, or with a fixed type, stays in float32.
    original_dtype_inputs = [
        new.astype("float32") if _is_float32(old) else new
        for old, new in zip(node.inputs, inputs, strict=True)
    ]
    return cast(list[Variable], op.make_node(*original_dtype_inputs).outputs)
