"""Vectorisation of a random graph over draws, for the operations that are known to allow it.

This module uses undocumented parts of PyTensor. If it fails, `Batch` uses `SequentialBatch`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc, AllocDiag, ExtractDiag, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random import basic as distributions
from pytensor.tensor.random.type import RandomType, random_generator_type
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.tensor.type_other import NoneTypeT

from gpstudy.core.errors import InputError

type Graphs = Sequence[TensorVariable]

# Each is tested against `pm.draw`. A subclass may draw differently, so types must match exactly.
STACKABLE_DISTRIBUTIONS = {
    distributions.ExponentialRV,
    distributions.GammaRV,
    distributions.HalfNormalRV,
    distributions.LogNormalRV,
    distributions.MvNormalRV,
    distributions.NormalRV,
    distributions.PoissonRV,
    distributions.UniformRV,
}
_ARITHMETIC_OPS = (
    *(Elemwise, CAReduce, Dot, Blockwise),
    *(DimShuffle, ViewOp, Join, MakeVector, AllocDiag, ExtractDiag),
)
# Their first input is an array, and the others are shapes or indices, which must not be random.
_SHAPE_OPS = (AdvancedSubtensor, Alloc, Reshape, SpecifyShape, Subtensor)

_require_definite = CheckAndRaise(
    InputError, "the model has a covariance that is not positive definite"
)
_require_scale = CheckAndRaise(InputError, "the model has a normal whose sigma is negative")


class StackedGraph(NamedTuple):
    """A graph that computes all rows at once.

    `inputs` are the row count, the random generators and the stacks, in that order.
    """

    inputs: list[Variable]
    fixed: Graphs
    outputs: Graphs
    generator_count: int


def _is_stackable_draw(node: Apply) -> bool:
    """Return whether the op's exact type is listed, or defines `is_stackable` itself."""
    return type(node.op) in STACKABLE_DISTRIBUTIONS or "is_stackable" in vars(type(node.op))


def _can_stack(outputs: Graphs, stacked: Graphs, fixed: Graphs) -> bool:
    """Return whether `stack_graph` supports every random variable and every op applied to one."""
    nodes = list(toposort(outputs, blockers=[*stacked, *fixed]))
    generators = [x for node in nodes for x in node.inputs if isinstance(x.type, RandomType)]
    if len(set(generators)) < len(generators):
        return False
    varying: set[Variable] = set(stacked)
    for node in nodes:
        if any(isinstance(x.type, RandomType) for x in node.inputs):
            is_stackable = _is_stackable_draw(node) and node.op.size_param(node) not in varying
        elif varying.isdisjoint(node.inputs) or isinstance(node.op, Shape | Shape_i):
            continue
        elif isinstance(node.op, _SHAPE_OPS):
            is_stackable = varying.isdisjoint(node.inputs[1:])
        else:
            is_stackable = isinstance(node.op, _ARITHMETIC_OPS) or hasattr(
                node.op, "gufunc_signature"
            )
        if not is_stackable:
            return False
        varying.update(node.outputs)
    return True


def stack_graph(outputs: Graphs, stacked: Graphs, fixed: Graphs) -> StackedGraph:
    """Add a leading axis of rows to `outputs` and `stacked`, or raise `NotImplementedError`."""
    if not _can_stack(outputs, stacked, fixed):
        raise NotImplementedError("the graph has a draw, or an op on one, that cannot be stacked")
    row_count = pt.lscalar("row_count")
    stacks = [pt.tensor(dtype=old.dtype, shape=(None, *old.type.shape)) for old in stacked]
    fixed_inputs = [old.type() for old in fixed]
    replacements: dict[Variable, Variable] = dict(
        zip([*stacked, *fixed], [*stacks, *fixed_inputs], strict=True)
    )
    generators = []
    for node in toposort(outputs, blockers=list(replacements)):
        if _is_stackable_draw(node):
            generators.append(random_generator_type())
            draw = _stack_random_variable(node, row_count, generators[-1], replacements)
            replacements[node.outputs[1]] = draw.astype(node.outputs[1].type.dtype)
    return StackedGraph(
        inputs=[row_count, *generators, *stacks],
        fixed=fixed_inputs,
        outputs=cast(Graphs, vectorize_graph(list(outputs), replacements)),
        generator_count=len(generators),
    )


def _stack_random_variable(
    node: Apply,
    row_count: TensorVariable,
    generator: Variable,
    replacements: dict[Variable, Variable],
) -> Any:
    """Return the random variable of `node`, with a leading axis of independent draws."""
    op = node.op
    size = op.size_param(node)
    first, *others = cast(Graphs, vectorize_graph(list(op.dist_params(node)), replacements))
    shape = node.outputs[1].type.shape
    zero, one = pt.constant(0.0), pt.constant(1.0)

    def build_draws(op: Any, size: Variable, *parameters: Variable) -> TensorVariable:
        # `op.make_node` would run a graph rewrite to infer the static shape, which takes 10 ms.
        draws = pt.tensor(dtype=op.dtype, shape=(None, *shape))
        Apply(op, [generator, size, *parameters], [generator.type(), draws])
        return draws

    has_shared_covariance = type(op) is distributions.MvNormalRV and others[0].ndim == 2
    if has_shared_covariance and op.method == "cholesky" and len(shape) == 1:
        # One matrix product is ten times as fast as PyTensor's einsum.
        root = pt.linalg.cholesky(others[0])
        root = cast(TensorVariable, _require_definite(root, pt.isfinite(root).all()))
        size = pt.stack([row_count, root.shape[0]])
        return first + build_draws(distributions.NormalRV(dtype=op.dtype), size, zero, one) @ root.T
    if isinstance(size.type, NoneTypeT):
        # The parameters set the shape, so the first of them carries the number of rows.
        original_ndim = op.dist_params(node)[0].ndim
        first = first + pt.zeros((row_count, *[1] * original_ndim), first.dtype)
    else:
        lengths = cast(TensorVariable, vectorize_graph(size, replacements)).ravel()
        size = pt.stack([row_count, *(lengths[axis] for axis in range(op.batch_ndim(node)))])
        if type(op) is distributions.NormalRV:  # NumPy draws much faster with scalar parameters.
            sigma = _require_scale(others[0], ~pt.any(others[0] < 0))
            return first + sigma * build_draws(op, size, zero, one)
    return build_draws(op, size, first, *others)
