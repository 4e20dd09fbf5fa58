"""Expanding the graph of a covariance matrix into a sum of products of covariance matrices."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorType, TensorVariable
from pytensor.tensor.random.basic import MvNormalRV

from gpstudy.core.validation import Array
from gpstudy.inference.inputs import VariableSizeError, list_row_mappings
from gpstudy.inference.structure import compute_degrees
from gpstudy.inference.terms import find_free_ancestors
from gpstudy.maths.distributions import RowIndices
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.simulation.graph.density import flatten_arrays
from gpstudy.verification.diagnosis.evidence import select_compared_rows

# Relative to the largest covariance. PyMC's own kernels are this exact at a distance of zero.
MAX_MISFIT = 1e-5
# A larger constant on the diagonal is counted as noise.
_MAX_JITTER = 1e-2
_MAX_KRONECKER_FACTORS = 3
_MAX_WARPED_COLUMNS = 10

type _NodeValues = dict[TensorVariable, Array]


class Product(NamedTuple):
    """`scale` times the elementwise product of `matrices`, among the compared rows."""

    scale: float
    matrices: list[Array]


class Expansion(NamedTuple):
    """A covariance as `products`, plus `white_variance` for each row, plus `jitter`.

    `scalars` holds the scalar values in its graph, which include any period or offset.
    """

    products: list[Product]
    white_variance: Array | None = None
    jitter: float = 0.0
    scalars: Array = np.empty(0)


class CovarianceGraph:
    """The matrix `root` at the rows `index`, split where its graph adds or multiplies kernels.

    `values` are those of `variables`, at a point where no two of them coincide.
    """

    def __init__(
        self, root: TensorVariable, index: RowIndices, variables: Graphs, values: Sequence[Array]
    ) -> None:
        self._nodes = list(dict.fromkeys(_iter_operands(root)))
        self._index, self._variables = index, variables
        scalars = [
            x
            for x in cast(Graphs, list(ancestors([root], blockers=variables)))
            if isinstance(x.type, TensorType) and all(x.type.broadcastable)
        ]
        rows = index[select_compared_rows(len(index))]
        entries = [(rows[:, None], rows), (index, index)]
        outputs = [_select_entries(node, *x) for node in self._nodes for x in entries]
        self._shapes = [np.broadcast(*x).shape for x in entries]
        self._batch = Batch([*outputs, *scalars], fixed=variables)
        _, self._matrices, _ = self._evaluate(values)
        is_white = {node: not x[rows[:, None] != rows].any() for node, x in self._matrices.items()}
        terms = self._expand(root)
        self._white = [term for term in terms if any(is_white[node] for node in term)]
        self._terms = [term for term in terms if term not in self._white]
        self._is_scalar = {node: not np.ptp(matrix) for node, matrix in self._matrices.items()}
        # PyMC adds the jitter last, and only its shape depends on the variables.
        varying = compute_degrees([root], dict.fromkeys(variables, 1))
        self._may_have_jitter = bool(self._white) and varying.keys().isdisjoint(self._white[-1])

    def read(
        self, values: Sequence[Array], loadings: Array | None = None, includes_noise: bool = False
    ) -> Expansion:
        """Return the terms at `values`, scaled to the covariance `loadings` @ `loadings`.T."""
        scalars, matrices, diagonals = self._evaluate(values)
        trace = diagonals[self._nodes[0]].sum()
        scale = 1.0 if loadings is None else float(np.square(loadings).sum() / trace)
        products = [
            Product(
                scale * float(np.prod([matrices[x][0, 0] for x in term if self._is_scalar[x]])),
                [matrices[x] for x in term if not self._is_scalar[x]],
            )
            for term in self._terms
        ]
        whites = [np.prod([diagonals[x] for x in term], axis=0) for term in self._white]
        has_jitter = self._may_have_jitter and len(whites) > includes_noise
        jitter = whites.pop().max() if has_jitter and whites[-1].max() <= _MAX_JITTER else 0.0
        white_variance = scale * np.sum(whites, axis=0) if whites else None
        return Expansion(products, white_variance, scale * float(jitter), np.unique(scalars))

    def list_inputs(self, values: Sequence[Array]) -> list[Array]:
        """Return the narrow matrices in the graph, from first to last. One holds warped inputs."""
        stacks = self._input_batch(1, fixed=values)
        return [x[0, self._index] for x in stacks if x.shape[1] == self._index.max() + 1]

    @cached_property
    def _input_batch(self) -> Batch:
        nodes = toposort(self._nodes[:1], blockers=self._variables)
        matrices = [
            x
            for x in dict.fromkeys(x for node in nodes for x in node.inputs)
            if isinstance(x, TensorVariable) and x.ndim == 2 and x.dtype.startswith("float")
            if (x.type.shape[1] or np.inf) <= _MAX_WARPED_COLUMNS
        ]
        return Batch([pt.zeros((0, 0)), *matrices], fixed=self._variables)

    def _evaluate(self, values: Sequence[Array]) -> tuple[Array, _NodeValues, _NodeValues]:
        """Return the scalars, and each node's matrix among the compared rows and its diagonal."""
        stacks, count = self._batch(1, fixed=values), 2 * len(self._nodes)
        matrices, diagonals = (
            {
                x: np.broadcast_to(y[0], shape)
                for x, y in zip(self._nodes, stacks[i:count:2], strict=True)
            }
            for i, shape in enumerate(self._shapes)
        )
        return flatten_arrays(stacks[count:]), matrices, diagonals

    def _expand(self, node: TensorVariable) -> list[list[TensorVariable]]:
        """Return the factors of each term. The parts of one kernel's formula stay together."""
        operands = _get_operands(node)
        if not operands or not all(_is_covariance(self._matrices[x]) for x in operands):
            return [[node]]
        sums = [self._expand(operand) for operand in operands]
        if node.owner.op == pt.add:
            return list(itertools.chain(*sums))
        return [list(itertools.chain(*terms)) for terms in itertools.product(*sums)]


class KroneckerGraph:
    """The product of `factors`, each a function of one axis of a grid."""

    def __init__(self, factors: list[CovarianceGraph]) -> None:
        self._factors = factors

    def read(self, values: Sequence[Array], loadings: Array, includes_noise: bool) -> Expansion:
        """Return the terms as `CovarianceGraph.read` does, without the factors' white noise."""
        expansions = [factor.read(values) for factor in self._factors]
        products = [
            Product(math.prod(x.scale for x in terms), [m for x in terms for m in x.matrices])
            for terms in itertools.product(*(x.products for x in expansions))
        ]
        compared = loadings[select_compared_rows(len(loadings))]
        actual = compared @ compared.T
        ones = np.ones_like(actual)
        total = np.sum([x.scale * np.prod([ones, *x.matrices], axis=0) for x in products], axis=0)
        scale = float(np.vdot(np.triu(total, 1), actual) / np.vdot(np.triu(total, 1), total))
        noise = np.full(len(loadings), np.mean(actual.diagonal() - scale * total.diagonal()))
        return Expansion(
            [x._replace(scale=scale * x.scale) for x in products],
            noise if includes_noise else None,
            scalars=np.unique(np.concatenate([x.scalars for x in expansions])),
        )

    def list_inputs(self, values: Sequence[Array]) -> list[Array]:
        return [x for factor in self._factors for x in factor.list_inputs(values)]


class CovarianceMatrices:
    """The covariance matrices in the graph of `model`, at the `values` of `variables`."""

    def __init__(self, model: pm.Model, variables: Graphs, values: Sequence[Array]) -> None:
        roots = [
            x
            for x in _list_covariance_nodes(model)
            if set(find_free_ancestors(model, [x])) <= set(variables)
        ]
        stacks = Batch(roots, fixed=variables)(1, fixed=values) if roots else []
        self._matrices = {root: stack[0] for root, stack in zip(roots, stacks, strict=True)}
        self._variables, self._values = variables, values

    def find_graph(self, X: Array, loadings: Array) -> CovarianceGraph | None:
        """Return the graph of a matrix that is proportional to the covariance of `loadings`."""
        rows = select_compared_rows(len(X))
        actual = loadings[rows] @ loadings[rows].T
        misfits = [
            (_compute_misfit(matrix[np.ix_(index[rows], index[rows])], actual), root, index)
            for root, matrix in self._matrices.items()
            for index in _iter_row_mappings(len(matrix), X)
        ]
        matches = [x for x in misfits if x[0] <= MAX_MISFIT]
        return self._build_graph(*min(matches, key=lambda x: x[0])[1:]) if matches else None

    def find_kronecker_graph(self, loadings: Array) -> KroneckerGraph | None:
        """Return a Kronecker product that is proportional to that covariance, off the diagonal."""
        rows = select_compared_rows(len(loadings))
        actual = np.triu(loadings[rows] @ loadings[rows].T, 1)
        for count in range(2, _MAX_KRONECKER_FACTORS + 1):
            for roots in itertools.permutations(self._matrices, count):
                shape = [len(self._matrices[root]) for root in roots]
                if math.prod(shape) != len(loadings):
                    continue
                indices = dict(zip(roots, np.indices(shape).reshape(count, -1), strict=True))
                factors = [self._matrices[x][np.ix_(i[rows], i[rows])] for x, i in indices.items()]
                if _compute_misfit(np.triu(np.prod(factors, axis=0), 1), actual) <= MAX_MISFIT:
                    return KroneckerGraph([self._build_graph(*x) for x in indices.items()])
        return None

    def _build_graph(self, root: TensorVariable, index: RowIndices) -> CovarianceGraph:
        return CovarianceGraph(root, index, self._variables, self._values)


def _compute_misfit(candidate: Array, actual: Array) -> float:
    with np.errstate(all="ignore"):
        difference = candidate / candidate.max() - actual / actual.max()
    return float(np.nan_to_num(np.abs(difference).max(), nan=np.inf))


def _list_covariance_nodes(model: pm.Model) -> list[TensorVariable]:
    """Return the matrices that are factorized or passed to a multivariate normal."""
    nodes = []
    for variable in ancestors([*model.basic_RVs, *model.deterministics]):
        if (node := variable.owner) is None:
            continue
        if isinstance(node.op, MvNormalRV):
            nodes.append(cast(Graphs, node.op.dist_params(node))[1])
        elif type(node.op).__name__ == "KroneckerNormalRV":
            nodes += node.op.dist_params(node)[2:]
        elif type(getattr(node.op, "core_op", node.op)).__name__ == "Cholesky":
            nodes.append(node.inputs[0])
    # A `size` argument adds leading axes of length 1 to the covariance.
    return [x for x in dict.fromkeys(map(_remove_leading_axes, nodes)) if x.ndim == 2]


def _remove_leading_axes(matrix: TensorVariable) -> TensorVariable:
    is_expanded = (
        matrix.ndim > 2 and matrix.owner and type(matrix.owner.op).__name__ == "DimShuffle"
    )
    return cast(TensorVariable, matrix.owner.inputs[0]) if is_expanded else matrix


def _iter_row_mappings(size: int, X: Array) -> Iterator[RowIndices]:
    """Yield the indices from `size` values, at the distinct rows of X or of a column, to rows."""
    for inputs in [X] if size == len(X) else [X, *X.T[:, :, None]]:
        with suppress(VariableSizeError):
            yield from list_row_mappings("f", size, inputs)


def _select_entries(node: TensorVariable, rows: RowIndices, columns: RowIndices) -> TensorVariable:
    """Return entries of `node` as a matrix, in a shape that broadcasts to that of the indices."""
    if all(node.type.broadcastable):
        return cast(TensorVariable, node.squeeze())
    matrix = pt.shape_padleft(node, 2 - node.ndim)
    is_one_row, is_one_column = matrix.type.broadcastable
    return cast(TensorVariable, matrix[rows * (not is_one_row), columns * (not is_one_column)])


def _get_operands(node: TensorVariable) -> Graphs:
    is_combination = node.owner is not None and node.owner.op in (pt.add, pt.mul)
    return cast(Graphs, node.owner.inputs) if is_combination else []


def _iter_operands(node: TensorVariable) -> Iterator[TensorVariable]:
    yield node
    for operand in _get_operands(node):
        yield from _iter_operands(operand)


def _is_covariance(matrix: Array) -> bool:
    """Return whether `matrix` is symmetric and satisfies the Cauchy-Schwarz inequality."""
    variance = matrix.diagonal().astype(float)
    bound = np.sqrt(np.outer(variance, variance).clip(0)) * (1 + MAX_MISFIT)
    return bool(
        variance.min() >= 0 and np.allclose(matrix, matrix.T) and (np.abs(matrix) <= bound).all()
    )
