"""A PyTensor graph as a sequence of NumPy calls, with no rewriting and no compilation."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pytensor import OpFromGraph
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType

from gpstudy.core.validation import Array
from gpstudy.simulation.graph.numpy_ops import (
    OpFunction,
    build_op_function,
    get_batch_shape,
    get_op_name,
    is_vector_to_diagonal,
)

# A step runs once, once per `bind`, or once per call.
_CONSTANT_STAGE, _FIXED_STAGE, _CALL_STAGE = range(3)
# Larger constants are merged only if they are the same object.
_MAX_COMPARED_SIZE = 8
# For smaller arrays, an allocation costs less than the attempt to avoid it.
_MIN_REUSED_SIZE = 2000


class _Step(NamedTuple):
    """One call. `arguments`, `results` and `expired` are indices into the list of all values."""

    function: OpFunction
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    stage: int
    expired: tuple[int, ...] = ()


class NumpyFunction:
    """`outputs` as a function of `fixed` and `inputs`. It can be called from several threads.

    Arguments may have leading batch axes, which broadcast. An output has the batch axes of the
    arguments that it depends on. Subgraphs that do not depend on `inputs`, such as a Cholesky
    factor, are computed once per `bind`. Those that depend on no argument, such as an HSGP's
    basis, are computed once, and so later changes to a `pm.Data` have no effect.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        fixed: Sequence[Variable] = (),
    ) -> None:
        self._fixed, self._inputs = list(fixed), list(inputs)
        builder = _StepBuilder([_FIXED_STAGE] * len(fixed) + [_CALL_STAGE] * len(inputs))
        indices = {x: index for index, x in enumerate([*fixed, *inputs])}
        self._outputs = builder.add_graph(outputs, indices)
        self._initial_values = builder.values
        steps = _schedule_steps(builder.steps, self._outputs)
        self._stages = [[x for x in steps if x.stage == stage] for stage in range(3)]

    @cached_property
    def _constants(self) -> list[Any]:
        return _run_steps(self._stages[_CONSTANT_STAGE], list(self._initial_values))

    def bind(self, *fixed_values: Any) -> Callable[..., list[Array]]:
        """Return the function of `inputs` alone. Its results may be views of other arrays."""
        bound, count = list(self._constants), len(self._fixed)
        bound[:count] = _convert_arguments(self._fixed, fixed_values)
        _run_steps(self._stages[_FIXED_STAGE], bound)

        def call(*arguments: Any) -> list[Array]:
            values = list(bound)
            values[count : count + len(arguments)] = _convert_arguments(self._inputs, arguments)
            _run_steps(self._stages[_CALL_STAGE], values)
            return [values[index] for index in self._outputs]

        return call

    def __call__(self, *arguments: Any) -> list[Array]:
        """Return the outputs for the values of `fixed`, followed by those of `inputs`."""
        return self.bind(*arguments[: len(self._fixed)])(*arguments[len(self._fixed) :])


def _convert_arguments(variables: Sequence[Variable], values: Sequence[Any]) -> list[Any]:
    return [
        np.asarray(value, x.type.dtype) if isinstance(x.type, TensorType) else value
        for x, value in zip(variables, values, strict=True)
    ]


def _run_steps(steps: Iterable[_Step], values: list[Any]) -> list[Any]:
    with np.errstate(all="ignore"):
        for function, arguments, results, _, expired in steps:
            result = function(*[values[index] for index in arguments])
            if len(results) == 1:
                values[results[0]] = result
            else:
                values[results[0] : results[-1] + 1] = result
            for index in expired:
                values[index] = None
    return values


class _StepBuilder:
    """Converts nodes to steps, and merges those that apply one op to the same values."""

    def __init__(self, input_stages: list[int]) -> None:
        self.values: list[Any] = [None] * len(input_stages)
        self.steps: list[_Step] = []
        self._stages = input_stages
        self._known: dict[Hashable, tuple[int, ...]] = {}

    def add_graph(self, outputs: Sequence[Variable], indices: dict[Variable, int]) -> list[int]:
        """Return the indices of `outputs`, given the `indices` of the graph's inputs."""

        def get_index(x: Variable) -> int:
            if x not in indices:
                if not isinstance(x, Constant | SharedVariable):
                    raise TypeError(f"the graph depends on {x}, which is not among its inputs")
                value = x.data if isinstance(x, Constant) else x.get_value(borrow=True)
                indices[x] = self._add_constant(value)
            return indices[x]

        for node in toposort(outputs, blockers=list(indices)):
            results = self._add_node(node, tuple(map(get_index, node.inputs)))
            for output, index in zip(node.outputs, results, strict=True):
                indices.setdefault(output, index)
        return list(map(get_index, outputs))

    def _add_constant(self, value: Any) -> int:
        is_small = isinstance(value, np.ndarray) and value.size <= _MAX_COMPARED_SIZE
        key = (value.dtype, value.shape, value.tobytes()) if is_small else id(value)
        if key not in self._known:
            self._known[key] = (len(self.values),)
            self.values.append(value)
            self._stages.append(_CONSTANT_STAGE)
        return self._known[key][0]

    def _add_step(self, function: OpFunction, arguments: Sequence[int], count: int = 1) -> int:
        """Add a step with `count` results, and return the index of the first."""
        stage = max((self._stages[index] for index in arguments), default=_CONSTANT_STAGE)
        results = tuple(range(len(self.values), len(self.values) + count))
        self.steps.append(_Step(function, tuple(arguments), results, stage))
        self.values += [None] * count
        self._stages += [stage] * count
        return results[0]

    def _add_shape(self, variable: Variable, index: int) -> int:
        """Add the shape of `variable`, which needs no evaluation of it if the shape is static."""
        if None not in variable.type.shape:
            return self._add_constant(np.array(variable.type.shape, np.int64))
        ndim = variable.type.ndim
        return self._add_step(lambda x: np.array(x.shape[x.ndim - ndim :], np.int64), [index])

    def _add_node(self, node: Apply, arguments: tuple[int, ...]) -> Sequence[int]:
        key = (node.op, arguments)
        if key not in self._known:
            self._known[key] = tuple(self._convert_node(node, arguments))
        return self._known[key]

    def _convert_node(self, node: Apply, arguments: tuple[int, ...]) -> Sequence[int]:
        op, name = node.op, get_op_name(node)
        if name == "ViewOp":
            return arguments
        if name == "Shape":
            return [self._add_shape(node.inputs[0], arguments[0])]
        if name == "Second":
            shape = self._add_shape(node.inputs[0], arguments[0])
            return [self._add_step(_fill_shape, [shape, arguments[1]])]
        if isinstance(op, OpFromGraph) and not is_vector_to_diagonal(node):
            inner_indices = dict(zip(op.inner_inputs, arguments, strict=True))
            return self.add_graph(op.inner_outputs, inner_indices)
        function = _build_blockwise(node) if name == "Blockwise" else build_op_function(node)
        first = self._add_step(function, arguments, len(node.outputs))
        return range(first, first + len(node.outputs))


def _fill_shape(shape: Array, value: Array) -> Array:
    return np.broadcast_to(value, np.broadcast_shapes(tuple(shape), value.shape))


def _build_blockwise(node: Apply) -> OpFunction:
    """The batch axes of a `Blockwise` are further batch axes of its core op."""
    op, count = node.op, node.op.batch_ndim(node)
    inputs = [x.type.clone(shape=x.type.shape[count:])() for x in node.inputs]
    outputs = op.core_op.make_node(*inputs).outputs
    function = NumpyFunction(inputs, outputs).bind()

    def call(*arguments: Array) -> Any:
        shapes = list(map(get_batch_shape, arguments, inputs))
        # An argument that is the same for all entries may be an index, which takes no batch axes.
        # Other axes of length 1 are dropped, so that the last axis is one worth stacking.
        batch = np.broadcast_shapes(*shapes)
        long_axes = [axis for axis in range(-len(batch), 0) if batch[axis] != 1]
        cores = []
        for x, shape in zip(arguments, shapes, strict=True):
            lengths = [shape[axis] for axis in long_axes if -axis <= len(shape)]
            lengths = [] if math.prod(lengths) == 1 else lengths
            cores.append(x.reshape((*lengths, *x.shape[len(shape) :])))
        results = []
        for x, output in zip(function(*cores), outputs, strict=True):
            core = np.shape(x)[np.ndim(x) - output.type.ndim :]
            stack = np.broadcast_to(x, (*(batch[axis] for axis in long_axes), *core))
            results.append(stack.reshape(batch + core))
        return results[0] if len(results) == 1 else results

    return call


def _schedule_steps(steps: list[_Step], outputs: list[int]) -> list[_Step]:
    """Return the steps that `outputs` need. Each frees or reuses the values that it reads last."""
    producers = {index: step for step in steps for index in step.results}
    # A ufunc returns a new array. Any other step may return a view of its argument.
    viewed = {
        x for step in steps if not isinstance(step.function, np.ufunc) for x in step.arguments
    }
    kept = {
        x
        for step in steps
        for x in step.arguments
        if x in producers and producers[x].stage < step.stage
    }
    needed, scheduled = set(outputs), []
    for step in reversed(steps):
        if needed.isdisjoint(step.results):
            continue
        expired = tuple(x for x in set(step.arguments) - needed - kept if x in producers)
        needed.update(step.arguments)
        reusable = [
            x for x in expired if isinstance(producers[x].function, np.ufunc) and x not in viewed
        ]
        function = step.function
        if reusable and isinstance(function, np.ufunc):
            function = _overwrite_argument(function, step.arguments.index(reusable[0]))
        scheduled.append(step._replace(function=function, expired=expired))
    return scheduled[::-1]


def _overwrite_argument(ufunc: np.ufunc, index: int) -> OpFunction:
    """Return `ufunc`, writing to its argument `index` if that has the result's shape and dtype."""
    keeps_float64 = "d" * ufunc.nin + "->d" in ufunc.types

    def call(*arguments: Array) -> Any:
        target = arguments[index]
        is_large = target.size >= _MIN_REUSED_SIZE and target.dtype == np.float64
        if is_large and keeps_float64 and np.broadcast(*arguments).shape == target.shape:
            return ufunc(*arguments, out=target)
        return ufunc(*arguments)

    return call
