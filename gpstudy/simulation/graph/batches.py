"""Evaluation of a PyMC graph for many draws in NumPy, without compiling machine code."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor import TensorVariable

from gpstudy.core.errors import InputError
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.simulation.graph.numpy_function import NumpyFunction
from gpstudy.simulation.graph.numpy_ops import compile_lock

type Graphs = Sequence[TensorVariable]

# From the row count, the stacks and a random generator to one array per output.
type BoundBatch = Callable[[int, Sequence[Array], np.random.Generator | None], list[Array]]

# Rows per block if each has its own matrix, such as a covariance. This bounds the memory.
_MAX_MATRIX_ROWS = 8
_log = logging.getLogger(__name__)


class ModelEvaluationError(InputError):
    """The model's graph raised an error when PyMC evaluated it."""


def get_error_summary(error: Exception) -> str:
    """Return the first line of `error`, without the graph description that PyTensor appends."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def wrap_evaluation_errors() -> Iterator[None]:
    """Convert an error from evaluating a model's graph to a `ModelEvaluationError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {get_error_summary(error)}"
        raise ModelEvaluationError(
            f"PyMC cannot evaluate or draw from the model: {reason}"
        ) from error


def evaluate_graphs(outputs: Graphs) -> list[Array]:
    """Return the values of `outputs`, which have no inputs."""
    return [np.array(stack[0]) for stack in Batch(outputs)(1, rng=np.random.default_rng(0))]


class Batch:
    """Evaluates `outputs` for a stack of values of `stacked` and one value of each of `fixed`.

    Any other random variable that the outputs depend on is drawn, once per row of the stack.
    `StackedBatch` does the work if it supports the graph, and otherwise `SequentialBatch`.
    The results may be read-only views.
    """

    def __init__(self, outputs: Graphs, stacked: Graphs = (), fixed: Graphs = ()) -> None:
        self._sequential_batch = SequentialBatch(outputs, stacked, fixed)
        self._stacked_batch: StackedBatch | None = None
        try:
            self._stacked_batch = StackedBatch(outputs, stacked, fixed)
        except NotImplementedError:
            pass
        except Exception:
            _log.debug("The graph cannot be stacked", exc_info=True)

    @property
    def is_stacked(self) -> bool:
        """Whether all rows are computed at once."""
        return self._stacked_batch is not None

    def __call__(
        self,
        row_count: int,
        stacked: Sequence[Array] = (),
        fixed: Sequence[Array] = (),
        rng: np.random.Generator | None = None,
    ) -> list[Array]:
        """Return one array per output, each with `row_count` rows."""
        return self.bind(fixed)(row_count, stacked, rng)

    def bind(self, fixed: Sequence[Array]) -> BoundBatch:
        """Return the function for `fixed`, which computes what depends only on them once."""
        stacked_batch = self._stacked_batch
        bind_once = None if stacked_batch is None else cache(lambda: stacked_batch.bind(fixed))

        def evaluate(
            row_count: int, stacked: Sequence[Array], rng: np.random.Generator | None
        ) -> list[Array]:
            if bind_once is not None:
                try:
                    return bind_once()(row_count, stacked, rng)
                except InputError as error:
                    raise ModelEvaluationError(get_error_summary(error)) from None
                except MemoryError:
                    raise
                except Exception:
                    # The sequential evaluation shows whether the model or the stacking is at fault.
                    _log.debug("The stacked graph failed", exc_info=True)
            return self._sequential_batch(row_count, stacked, fixed, rng)

        return evaluate


class StackedBatch:
    """The fast path of `Batch`. Raises `NotImplementedError` for draws that it cannot stack."""

    def __init__(self, outputs: Graphs, stacked: Graphs, fixed: Graphs) -> None:
        self._ndims = [output.ndim for output in outputs]
        inputs: list[Variable] = [pt.lscalar(), *stacked]
        generators = _find_generators(outputs, [*stacked, *fixed])
        self._has_matrices = _has_varying_matrices(outputs, [*stacked, *generators], fixed)
        self._generator_count = 0
        if generators:
            from gpstudy.simulation.graph.stacking import stack_graph

            inputs, fixed, outputs, self._generator_count = stack_graph(outputs, stacked, fixed)
        self._function = NumpyFunction(inputs, outputs, fixed)

    def bind(self, fixed: Sequence[Array]) -> BoundBatch:
        function = self._function.bind(*fixed)

        def evaluate_block(
            block: slice, stacked: Sequence[Array], rng: np.random.Generator | None
        ) -> list[Array]:
            row_count = block.stop - block.start
            generators = [] if rng is None else rng.spawn(self._generator_count)
            values = function(row_count, *generators, *(stack[block] for stack in stacked))
            return [
                _broadcast_rows(np.asarray(value), row_count, ndim)
                for value, ndim in zip(values, self._ndims, strict=True)
            ]

        def evaluate(
            row_count: int, stacked: Sequence[Array], rng: np.random.Generator | None
        ) -> list[Array]:
            block_size = _MAX_MATRIX_ROWS if self._has_matrices else row_count
            blocks = split_into_blocks(row_count, 1, block_size)
            results = [evaluate_block(block, stacked, rng) for block in blocks]
            if len(results) == 1:
                return results[0]
            return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]

        return evaluate


def _find_generators(outputs: Graphs, inputs: Graphs) -> list[SharedVariable]:
    return [
        leaf
        for leaf in graph_inputs(outputs, blockers=inputs)
        if isinstance(leaf, SharedVariable)
        and isinstance(leaf.get_value(borrow=True), np.random.Generator)
    ]


def _has_varying_matrices(outputs: Graphs, sources: Sequence[Variable], fixed: Graphs) -> bool:
    """Return whether any matrix in the graph of `outputs` depends on `sources`."""
    varying = set(sources)
    for node in toposort(outputs, blockers=[*sources, *fixed]):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    shapes = [getattr(x.type, "shape", ()) for x in varying.difference(sources)]
    return any(sum(length != 1 for length in shape) > 1 for shape in shapes)


def _broadcast_rows(value: Array, row_count: int, ndim: int) -> Array:
    """Broadcast `value`, whose last `ndim` axes are one row, to `row_count` rows."""
    shape = (row_count, *value.shape[value.ndim - ndim :])
    return value if value.shape == shape else np.broadcast_to(value, shape)


class SequentialBatch:
    """The reference path of `Batch`. It calls a `pm.compile` function per row, like `pm.draw`."""

    def __init__(self, outputs: Graphs, stacked: Graphs = (), fixed: Graphs = ()) -> None:
        self._outputs = list(outputs)
        self._inputs = [*stacked, *fixed]
        self._thread_state = threading.local()

    def __call__(
        self,
        row_count: int,
        stacked: Sequence[Array] = (),
        fixed: Sequence[Array] = (),
        rng: np.random.Generator | None = None,
    ) -> list[Array]:
        if not hasattr(self._thread_state, "function"):
            self._compile_function()
        results = []
        for row in range(row_count):
            # PyMC does not advance a generator that passes through a conversion, as in `pymc.dims`.
            for generator in self._thread_state.generators:
                if rng is None:
                    raise TypeError("a graph with random variables needs an rng")
                generator.set_value(rng.spawn(1)[0], borrow=True)
            results.append(self._evaluate_row([*(stack[row] for stack in stacked), *fixed]))
        columns = list(zip(*results, strict=True))
        for output, column in zip(self._outputs, columns, strict=True):
            if len({value.shape for value in column}) > 1:
                raise ModelEvaluationError(
                    f"the shape of {output} in the model changes from draw to draw"
                )
        return [np.stack(column) if row_count > 1 else column[0][None] for column in columns]

    def _compile_function(self) -> None:
        """Compile this thread's function, with new generators so that the model's are unchanged."""
        inputs = {old: old.type() for old in self._inputs}
        generators = {
            leaf: SharedVariable(leaf.type, np.random.default_rng(0), strict=False)
            for leaf in _find_generators(self._outputs, self._inputs)
        }
        # Without a C compiler, the inner graph of a scan runs in Python, with no compilation.
        with compile_lock, pytensor.config.change_flags(cxx=""):
            self._thread_state.function = pm.compile(
                list(inputs.values()),
                clone_replace(self._outputs, [*inputs.items(), *generators.items()]),
                mode="FAST_COMPILE",
                on_unused_input="ignore",
                allow_input_downcast=True,
            )
        self._thread_state.generators = list(generators.values())

    def _evaluate_row(self, arguments: list[Array]) -> list[Array]:
        # An invalid argument is an internal error, and must not become a ModelEvaluationError.
        for variable, argument in zip(self._inputs, arguments, strict=True):
            variable.type.filter(argument, allow_downcast=True)
        with wrap_evaluation_errors(), np.errstate(all="ignore"):
            return [np.array(value) for value in self._thread_state.function(*arguments)]
