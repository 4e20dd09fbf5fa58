"""PyTensor's ops as NumPy functions whose arguments may have leading batch axes.

The batch axes broadcast, and a result has those of the arguments that it depends on. An op with no
rule here runs its own `perform` once per batch entry.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorType
from scipy import special

from gpstudy.core.threads import multiply_in_threads
from gpstudy.core.validation import Array

type OpFunction = Callable[..., Any]

# PyTensor's settings and rewriters are global to the process.
compile_lock = threading.RLock()

# Ops by class name, since PyTensor documents the functions that create them and not the classes.
_UFUNCS: dict[str, np.ufunc] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "TrueDiv": np.divide},
    **{"Neg": np.negative, "Abs": np.absolute, "Sqr": np.square, "Sqrt": np.sqrt, "Pow": np.power},
    **{"Exp": np.exp, "Log": np.log, "Log1p": np.log1p, "Sin": np.sin, "Cos": np.cos},
    **{"Maximum": np.maximum, "Minimum": np.minimum, "Sigmoid": special.expit},
    **{"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal},
    **{"EQ": np.equal, "NEQ": np.not_equal, "AND": np.bitwise_and, "OR": np.bitwise_or},
}
_REDUCTIONS: dict[str, np.ufunc] = {
    **{"Sum": np.add, "Prod": np.multiply, "Max": np.maximum, "Min": np.minimum},
    **{"All": np.logical_and, "Any": np.logical_or},
}


def get_op_name(node: Apply) -> str:
    """Return the class name of the op of `node`, or of its scalar op if it is elementwise."""
    name = type(node.op).__name__
    return type(node.op.scalar_op).__name__ if name == "Elemwise" else name


def _get_ufunc(node: Apply) -> np.ufunc | None:
    """Return the ufunc that computes `node` with the same dtype, if there is one."""
    ufunc = _UFUNCS.get(get_op_name(node))
    if ufunc is None or ufunc.nin != len(node.inputs):
        return None
    dtypes = ufunc.resolve_dtypes((*(np.dtype(x.type.dtype) for x in node.inputs), None))
    return ufunc if dtypes[-1] == node.outputs[0].type.dtype else None


def get_batch_shape(value: Any, variable: Variable) -> tuple[int, ...]:
    if not isinstance(value, np.ndarray):
        return ()
    return tuple(value.shape[: value.ndim - getattr(variable.type, "ndim", 0)])


def build_op_function(node: Apply) -> OpFunction:
    """Return the function of `node`. It returns a list if the node has several outputs."""
    name = get_op_name(node)
    if type(node.op).__name__ == "Elemwise":
        function = _build_elementwise(node)
        is_static = len(node.inputs) == 1 or all(None not in x.type.shape for x in node.inputs)
        return function if is_static else _forbid_runtime_broadcasting(node, function)
    if is_vector_to_diagonal(node):
        return _create_diagonal_matrices
    return _RULES.get(name, _build_loop)(node)


def _build_perform(node: Apply) -> OpFunction:
    """Return the op's own implementation, for arguments with no batch axes."""
    op = node.op
    if get_op_name(node) in ("Scan", "IfElse"):
        return _compile_node(node)
    # `perform` relies on what this stores in the node, which must not be the user's own.
    node = Apply(op, node.inputs, [x.type() for x in node.outputs])
    op.prepare_node(node, None, None, "py")
    is_tensor = [isinstance(x.type, TensorType) for x in node.inputs]

    def perform(*arguments: Any) -> Any:
        inputs = [
            np.asarray(x) if flag else x for x, flag in zip(arguments, is_tensor, strict=True)
        ]
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, inputs, storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]

    return perform


def _compile_node(node: Apply) -> OpFunction:
    """Return a PyTensor function for an op that needs compiling, such as a scan."""
    inputs = [x.type() for x in node.inputs]
    outputs = node.clone_with_new_inputs(inputs).outputs
    # Without a C compiler, an inner graph runs in Python, with no compilation.
    with compile_lock, pytensor.config.change_flags(cxx=""):
        function = pytensor.function(inputs, outputs, mode="FAST_COMPILE", on_unused_input="ignore")

    def call_exclusively(*arguments: Any) -> Any:
        with compile_lock:
            results = function(*arguments)
        return results[0] if len(results) == 1 else results

    return call_exclusively


def _map_batches(function: OpFunction, arguments: Sequence[Any], shapes: Sequence[Any]) -> Any:
    """Call `function` once per entry of the batch `shapes` of `arguments`. Stack the results."""
    shape = np.broadcast_shapes(*shapes)
    stacks = [
        np.broadcast_to(x, shape + x.shape[len(own) :]) if own else x
        for x, own in zip(arguments, shapes, strict=True)
    ]
    results = [
        function(*(x[index] if own else x for x, own in zip(stacks, shapes, strict=True)))
        for index in np.ndindex(shape)
    ]

    def stack_values(values: Sequence[Any]) -> Array:
        stacked = np.stack(values) if len(values) > 1 else np.asarray(values[0])
        return stacked.reshape(shape + np.shape(values[0]))

    if isinstance(results[0], list):
        return [stack_values(column) for column in zip(*results, strict=True)]
    return stack_values(results)


def _build_loop(
    node: Apply, batched: OpFunction | None = None, array_count: int | None = None
) -> OpFunction:
    """Return `perform`, extended to batches by a loop.

    `batched(shapes, *arguments)` replaces the loop if only the first `array_count` arguments have
    batch `shapes`. The others are indices or lengths.
    """
    perform = _build_perform(node)

    def call(*arguments: Any) -> Any:
        shapes = list(map(get_batch_shape, arguments, node.inputs))
        if not any(shapes):
            return perform(*arguments)
        if batched is None or (array_count is not None and any(shapes[array_count:])):
            return _map_batches(perform, arguments, shapes)
        return batched(shapes[:array_count], *arguments)

    return call


def _broadcast_batches(arrays: Sequence[Any], shapes: Sequence[Any]) -> list[Array]:
    shape = np.broadcast_shapes(*shapes)
    return [
        np.broadcast_to(x, shape + np.shape(x)[len(own) :])
        for x, own in zip(arrays, shapes, strict=False)
    ]


def _build_elementwise(node: Apply) -> OpFunction:
    name, dtype = get_op_name(node), node.outputs[0].type.dtype
    if ufunc := _get_ufunc(node):
        return ufunc
    if name == "Cast":
        return lambda x: np.asarray(x, dtype)
    if name in _ELEMENTWISE_FUNCTIONS and dtype == "float64":
        function = _ELEMENTWISE_FUNCTIONS[name]
        return lambda *arguments: np.asarray(function(*arguments), dtype)
    perform = _build_perform(node)
    return lambda *arguments: perform(*np.broadcast_arrays(*arguments))


def _forbid_runtime_broadcasting(node: Apply, function: OpFunction) -> OpFunction:
    """PyTensor, unlike NumPy, broadcasts only the axes whose static length is 1."""
    dynamic_axes = [
        (index, axis - x.type.ndim)
        for index, x in enumerate(node.inputs)
        for axis, length in enumerate(x.type.shape)
        if length is None
    ]

    def call(*arguments: Array) -> Array:
        result: Array = function(*arguments)
        if any(arguments[index].shape[axis] != result.shape[axis] for index, axis in dynamic_axes):
            raise ValueError("Runtime broadcasting not allowed")
        return result

    return call if len(node.outputs) == 1 else function


def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Return `np.where`, with no copy if the condition is uniform, as a bounds check usually is."""
    count = np.count_nonzero(condition)
    if count not in (0, condition.size):
        return np.where(condition, if_true, if_false)
    chosen, shape = if_true if count else if_false, np.broadcast(condition, if_true, if_false).shape
    return chosen if chosen.shape == shape else np.broadcast_to(chosen, shape)


# PyTensor computes most of these with one Python call per entry.
_ELEMENTWISE_FUNCTIONS: dict[str, OpFunction] = {
    "Add": lambda *terms: functools.reduce(np.add, terms),
    "Mul": lambda *factors: functools.reduce(np.multiply, factors),
    "Clip": np.clip,
    "Identity": lambda x: x,
    "Softplus": lambda x: np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x))),
    "Switch": _select,
}


def _build_dimshuffle(node: Apply) -> OpFunction:
    order, ndim = node.op.new_order, node.inputs[0].type.ndim
    kept = [axis for axis in order if axis != "x"]
    dropped = [axis for axis in range(ndim) if axis not in kept]
    index = (..., *(None if axis == "x" else slice(None) for axis in order), *[0] * len(dropped))

    def shuffle_axes(x: Array) -> Array:
        extra = x.ndim - ndim
        if any(x.shape[extra + axis] != 1 for axis in dropped):
            raise ValueError(f"cannot drop axes {dropped} of an array with shape {x.shape[extra:]}")
        return x.transpose(*range(extra), *(extra + axis for axis in kept + dropped))[index]

    return shuffle_axes


def _build_reduction(node: Apply) -> OpFunction:
    ufunc, ndim = _REDUCTIONS[get_op_name(node)], node.inputs[0].type.ndim
    axes = tuple(axis - ndim for axis in (range(ndim) if node.op.axis is None else node.op.axis))
    dtype = node.outputs[0].type.dtype
    return lambda x: ufunc.reduce(x, axis=axes, dtype=dtype)


def _multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b`, with one product for the last batch axis if a matrix is shared along it."""
    if a.shape[-1] == b.shape[-2] == 1:
        return a * b
    if b.ndim > 2 and b.shape[-1] == 1 and (a.ndim == 2 or a.shape[-3] == 1):
        matrix = a if a.ndim == 2 else a[..., 0, :, :]
        return multiply_in_threads(b[..., 0], matrix.mT)[..., None]
    if a.ndim > 2 and (b.ndim == 2 or b.shape[-3] == 1):
        rows = a.reshape(*a.shape[:-3], a.shape[-3] * a.shape[-2], a.shape[-1])
        product = multiply_in_threads(rows, b if b.ndim == 2 else b[..., 0, :, :])
        return product.reshape(*product.shape[:-2], *a.shape[-3:-1], b.shape[-1])
    return multiply_in_threads(a, b)


def _build_dot(node: Apply) -> OpFunction:
    return _multiply_matrices if all(x.type.ndim == 2 for x in node.inputs) else _build_loop(node)


def _build_cholesky(node: Apply) -> OpFunction:
    loop, is_lower = _build_loop(node), node.op.lower

    def factorize(x: Array) -> Any:
        try:
            # NumPy releases the GIL, which SciPy does not.
            return np.linalg.cholesky(x, upper=not is_lower)
        except np.linalg.LinAlgError:
            return loop(x)  # This gives NaN for each matrix that is not positive definite.

    return factorize if node.inputs[0].type.dtype == "float64" else loop


def _build_solve(node: Apply) -> OpFunction:
    perform = _build_perform(node)

    def solve_columns(matrix: Array, stack: Array) -> Any:
        columns = np.moveaxis(stack, 0, -1)
        solved = perform(matrix, columns.reshape(len(columns), -1))
        return np.moveaxis(solved.reshape(columns.shape), -1, 0)

    def solve_batch(shapes: list[tuple[int, ...]], a: Array, b: Array) -> Any:
        if not shapes[1] or shapes[0][-1:] not in [(), (1,)]:
            return _map_batches(perform, [a, b], shapes)
        matrices = a[..., 0, :, :] if shapes[0] else a
        return _map_batches(solve_columns, [matrices, b], [x[:-1] for x in shapes])

    return _build_loop(node, solve_batch)


def _build_indexing(node: Apply) -> OpFunction:
    """Indices apply to leading axes, so `perform` works with the batch axes moved to the end."""
    perform, array_count = _build_perform(node), 2 if "Inc" in get_op_name(node) else 1

    def index_batch(shapes: list[tuple[int, ...]], *arguments: Any) -> Any:
        count = max(map(len, shapes))
        first, last = range(count), range(-count, 0)
        arrays = [np.moveaxis(x, first, last) for x in _broadcast_batches(arguments, shapes)]
        return np.moveaxis(perform(*arrays, *arguments[array_count:]), last, first)

    return _build_loop(node, index_batch, array_count)


def _build_reshape(node: Apply) -> OpFunction:
    return _build_loop(node, lambda shapes, x, shape: x.reshape(*shapes[0], *shape), 1)


def _build_alloc(node: Apply) -> OpFunction:
    new_axis_count = node.outputs[0].type.ndim - node.inputs[0].type.ndim

    def broadcast_batch(shapes: list[tuple[int, ...]], x: Array, *lengths: int) -> Array:
        padded = x.reshape(shapes[0] + (1,) * new_axis_count + x.shape[len(shapes[0]) :])
        return np.broadcast_to(padded, (*shapes[0], *lengths))

    return _build_loop(node, broadcast_batch, 1)


def _build_specify_shape(node: Apply) -> OpFunction:
    perform = _build_perform(node)

    def check_batch(shapes: list[tuple[int, ...]], x: Array, *lengths: Any) -> Array:
        perform(x[(0,) * len(shapes[0])], *lengths)
        return x

    return _build_loop(node, check_batch, 1)


def _build_join(node: Apply) -> OpFunction:
    axis = node.op.axis - node.outputs[0].type.ndim
    return _build_loop(node, lambda shapes, *x: np.concatenate(_broadcast_batches(x, shapes), axis))


def _build_make_vector(node: Apply) -> OpFunction:
    return _build_loop(node, lambda shapes, *x: np.stack(_broadcast_batches(x, shapes), -1))


def _build_diagonal(node: Apply) -> OpFunction:
    op, ndim = node.op, node.inputs[0].type.ndim
    return lambda x: x.diagonal(op.offset, op.axis1 - ndim, op.axis2 - ndim)


def is_vector_to_diagonal(node: Apply) -> bool:
    """Return whether `node` is `pt.diag` of a vector, whose inner graph gives slow strides."""
    return get_op_name(node) == "AllocDiag" and node.inputs[0].type.ndim == 1 and not node.op.offset


def _create_diagonal_matrices(x: Array) -> Array:
    matrices = np.zeros((*x.shape, x.shape[-1]), x.dtype)
    np.einsum("...ii->...i", matrices)[...] = x
    return matrices


def _build_cumulative(node: Apply) -> OpFunction:
    function = np.cumsum if node.op.mode == "add" else np.cumprod
    axis, dtype = node.op.axis - node.inputs[0].type.ndim, node.outputs[0].type.dtype
    return lambda x: function(x, axis, dtype)


def _build_check(node: Apply) -> OpFunction:
    """A failed parameter check gives a log density of −∞, as it does in `pm.compile`."""
    op, new_axes = node.op, (None,) * getattr(node.inputs[0].type, "ndim", 0)

    def check_conditions(value: Any, *conditions: Any) -> Any:
        if all(x.all() for x in conditions):
            return value
        if not getattr(op, "can_be_replaced_by_ninf", False):
            raise op.exc_type(op.msg)
        is_valid = np.asarray(functools.reduce(np.logical_and, conditions))
        return np.where(is_valid[(..., *new_axes)], value, -np.inf)

    return check_conditions


def _build_scalar_conversion(node: Apply) -> OpFunction:
    return lambda x: np.asarray(x)[()]


_RULES: dict[str, Callable[[Apply], OpFunction]] = {
    **dict.fromkeys(_REDUCTIONS, _build_reduction),
    **dict.fromkeys(["Solve", "SolveTriangular", "CholeskySolve"], _build_solve),
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"], _build_indexing),
    **dict.fromkeys(["IncSubtensor", "AdvancedIncSubtensor"], _build_indexing),
    **dict.fromkeys(["CheckParameterValue", "CheckAndRaise", "Assert"], _build_check),
    **dict.fromkeys(["ScalarFromTensor", "TensorFromScalar"], _build_scalar_conversion),
    "Alloc": _build_alloc,
    "Cholesky": _build_cholesky,
    "CumOp": _build_cumulative,
    "DimShuffle": _build_dimshuffle,
    "Dot": _build_dot,
    "ExtractDiag": _build_diagonal,
    "Join": _build_join,
    "MakeVector": _build_make_vector,
    "Reshape": _build_reshape,
    "SpecifyShape": _build_specify_shape,
}
