"""Nearest-neighbour search among the predecessors of a point, in a k-d tree."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.threads import create_block_executor
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.solvers.vecchia import loops

# The index that fills a set of neighbours if there are too few.
MISSING = -1
_MAX_LEAF_SIZE = 32
# The number of leaves that a search may visit, per requested neighbour. This bounds its time in
# high dimensions, where it may miss some of the nearest points.
_LEAVES_PER_NEIGHBOUR = 3
# The column to split on is chosen from about this many points of a node.
_SPLIT_SAMPLE_SIZE = 64
_QUERIES_PER_BLOCK = 512


def map_blocks[B, R](
    function: Callable[[B], R], blocks: Sequence[B], is_thread_safe: bool = True
) -> Iterator[R]:
    """Yield the result for each of `blocks` in order. None depends on the number of threads."""
    with create_block_executor() as executor:
        yield from (executor.map if is_thread_safe else map)(function, blocks)


def draw_ranks(count: int) -> RowIndices:
    """Return the position of each of `count` points in a seeded random order."""
    return np.random.default_rng(0).permutation(count)


class NeighbourTree:
    """A balanced k-d tree of `points`. Node 1 is the root, and node i has children 2i and 2i + 1.

    Attributes
    ----------
    ranks : (n,) array
        The position of each point in the order of conditioning.
    order : (n,) array
        The indices of the points, leaf by leaf, so that consecutive points share neighbours.
    """

    def __init__(self, points: Array) -> None:
        n = len(points)
        self.points, self.ranks = points, draw_ranks(n)
        leaves = _partition_points(points)
        # The copies that fill the leaves have the rank n, which no search accepts.
        leaf_ranks = np.where(leaves < n, self.ranks[leaves % n], n)
        leaves = np.take_along_axis(leaves, leaf_ranks.argsort(axis=1), axis=1)
        leaf_ranks.sort(axis=1)
        self.order = leaves[leaves < n]
        self._indices = np.append(leaves % n, MISSING).astype(np.int32)
        leaf_points = points[leaves % n]
        self._arrays = (
            leaf_points.reshape(leaves.size, -1),
            leaf_ranks.ravel(),
            np.stack([_reduce_nodes(leaf_points, np.min), _reduce_nodes(leaf_points, np.max)], 1),
            _reduce_nodes(leaf_ranks, np.min),
        )

    def find_predecessors(self, indices: RowIndices, count: int) -> loops.Integers:
        """Return the `count` nearest points of lower rank to each of the points `indices`."""
        return self._search(self.points[indices], self.ranks[indices], count)

    def find_nearest(self, queries: Array, count: int) -> loops.Integers:
        """Return the `count` nearest points to each of `queries`."""
        return self._search(queries, np.full(len(queries), len(self.points)), count)

    def _search(self, queries: Array, rank_limits: RowIndices, count: int) -> loops.Integers:
        """Return indices of shape (count, len(queries)), nearest first, filled with `MISSING`."""
        found = np.full((len(queries), count), MISSING, dtype=np.int32)
        queries, max_leaves = np.ascontiguousarray(queries), _LEAVES_PER_NEIGHBOUR * count

        def search_block(rows: slice) -> None:
            loops.search_tree(
                *self._arrays, queries[rows], rank_limits[rows], max_leaves, found[rows]
            )
            found[rows] = self._indices[found[rows]]

        list(map_blocks(search_block, split_into_blocks(len(queries), 1, _QUERIES_PER_BLOCK)))
        return found.T


def _partition_points(points: Array) -> RowIndices:
    """Return the indices in each leaf. An index i ≥ n denotes a copy of point i − n."""
    n = len(points)
    depth = ((n - 1) // _MAX_LEAF_SIZE).bit_length()
    nodes = np.arange(-(-n // 2**depth) * 2**depth)[None]
    for _ in range(depth):
        half = nodes.shape[1] // 2
        sample = points[nodes[:, :: max(2 * half // _SPLIT_SAMPLE_SIZE, 1)] % n]
        values = points[nodes % n, sample.var(axis=1).argmax(axis=1)[:, None]]
        nodes = np.take_along_axis(nodes, values.argpartition(half, axis=1), axis=1)
        nodes = nodes.reshape(-1, half)
    return nodes


def _reduce_nodes[T: np.generic](
    leaf_values: np.typing.NDArray[T], reduce: Callable[..., np.typing.NDArray[T]]
) -> np.typing.NDArray[T]:
    """Reduce `leaf_values` over the points of each node. Entry 0 repeats the root."""
    levels = [reduce(leaf_values, axis=1)]
    while len(levels[0]) > 1:
        levels.insert(0, reduce([levels[0][::2], levels[0][1::2]], axis=0))
    return np.concatenate([levels[0], *levels])
