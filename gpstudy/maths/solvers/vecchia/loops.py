"""The compiled loops: the tree search, and linear algebra on many small matrices at once.

The last axis of an array indexes the independent sets of a block, so that the innermost loop is
vectorised. A symmetric or triangular matrix is packed: entry (i, j ≤ i) is at i(i + 1)/2 + j.
"""

from typing import Any

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.solvers.markov.compiling import compile_inline, compile_recursion

type Integers = np.typing.NDArray[np.integer[Any]]
# An index starts as `np.int64`, since Numba would compile a callee again for a literal.
type Index = Any


@compile_inline
def _insert_sorted(
    keys: Array, values: Integers, start: Index, stop: Index, key: float, value: int
) -> Index:
    """Insert into the sorted `keys[start:stop]`, and return the new stop. The largest may drop."""
    index = min(stop, len(keys) - 1)
    if index < start or (index < stop and key >= keys[index]):
        return stop
    while index > start and keys[index - 1] > key:
        keys[index], values[index] = keys[index - 1], values[index - 1]
        index -= 1
    keys[index], values[index] = key, value
    return min(stop + 1, len(keys))


@compile_inline
def _measure_box(boxes: Array, node: int, queries: Array, query: int) -> float:
    """Return the squared distance from a query to the bounding box of `node`."""
    total = 0.0
    for column in range(queries.shape[1]):
        x = queries[query, column]
        gap = x - min(max(x, boxes[node, 0, column]), boxes[node, 1, column])
        total += gap * gap
    return total


@compile_recursion
def search_tree(
    points: Array,
    ranks: Integers,
    boxes: Array,
    min_ranks: Integers,
    queries: Array,
    rank_limits: Integers,
    max_leaves: int,
    found: Integers,
) -> None:
    """Write to `found` the indices of the `points` nearest to each query, among lower ranks.

    The search visits the leaves in order of distance, and stops after `max_leaves` of them.
    """
    leaf_count, count = len(min_ranks) // 2, found.shape[1]
    leaf_size = len(points) // leaf_count
    distances, nearest = np.empty(count), np.empty(count, np.int64)
    bounds, queue = np.empty(max_leaves), np.empty(max_leaves, np.int64)
    for query in range(len(queries)):
        limit, radius, found_count = rank_limits[query], np.inf, np.int64(0)
        bounds[0], queue[0], head, tail = 0.0, 1, np.int64(0), np.int64(1)
        while head < tail and bounds[head] < radius:
            node = queue[head]
            head += 1
            while node < leaf_count:
                node, other = 2 * node, 2 * node + 1
                if min_ranks[node] >= limit:
                    node = other
                elif min_ranks[other] < limit:
                    near = _measure_box(boxes, node, queries, query)
                    far = _measure_box(boxes, other, queries, query)
                    if far < near:
                        node, other, far = other, node, near
                    if far < radius:
                        tail = _insert_sorted(bounds, queue, head, tail, far, other)
            first = (node - leaf_count) * leaf_size
            for index in range(first, first + leaf_size):
                if ranks[index] >= limit:
                    break
                distance = 0.0
                for column in range(points.shape[1]):
                    gap = points[index, column] - queries[query, column]
                    distance += gap * gap
                if distance < radius:
                    found_count = _insert_sorted(
                        distances, nearest, np.int64(0), found_count, distance, index
                    )
                    if found_count == count:
                        radius = distances[count - 1]
        for index in range(found_count):
            found[query, index] = nearest[index]


@compile_recursion
def add_squared_distances(columns: Array, squares: Array) -> None:
    """Add to the packed `squares` those among the points `columns`, of shape (d, size, sets)."""
    for i in range(columns.shape[1]):
        for j in range(i):
            pair = i * (i + 1) // 2 + j
            for column in range(len(columns)):
                for s in range(columns.shape[2]):
                    gap = columns[column, i, s] - columns[column, j, s]
                    squares[pair, s] += gap * gap


@compile_recursion
def factorize_sets(K: Array, noise: Array, weights: Array) -> None:
    """Overwrite K with the Cholesky factor L of K + diag(noise), with its diagonal inverted.

    `weights` receives the last row of L⁻¹. A point with infinite noise gets the weight zero.
    """
    size, set_count = noise.shape
    total = np.empty(set_count)
    for i in range(size):
        row = i * (i + 1) // 2
        for j in range(i + 1):
            other = j * (j + 1) // 2
            for s in range(set_count):
                total[s] = K[row + j, s]
            for k in range(j):
                for s in range(set_count):
                    total[s] -= K[row + k, s] * K[other + k, s]
            if j < i:
                for s in range(set_count):
                    total[s] *= K[other + j, s]
            else:
                for s in range(set_count):
                    total[s] = 1 / np.sqrt(max(total[s], 0.0) + noise[i, s])
            for s in range(set_count):
                K[row + j, s] = total[s]
    for i in range(size - 1, -1, -1):
        for s in range(set_count):
            total[s] = 1.0 if i == size - 1 else 0.0
        for j in range(i + 1, size):
            for s in range(set_count):
                total[s] -= K[j * (j + 1) // 2 + i, s] * weights[j, s]
        for s in range(set_count):
            weights[i, s] = total[s] * K[i * (i + 3) // 2, s]


@compile_recursion
def solve_lower(factor: Array, vectors: Array) -> None:
    """Multiply `vectors`, of shape (count, size, sets), by the L⁻¹ of `factorize_sets` in place."""
    count, size, set_count = vectors.shape
    total = np.empty(set_count)
    for index in range(count):
        for i in range(size):
            row = i * (i + 1) // 2
            for s in range(set_count):
                total[s] = vectors[index, i, s]
            for j in range(i):
                for s in range(set_count):
                    total[s] -= factor[row + j, s] * vectors[index, j, s]
            for s in range(set_count):
                vectors[index, i, s] = total[s] * factor[row + i, s]


@compile_recursion
def add_length_derivatives(columns: Array, slopes: Array, weights: Array, result: Array) -> None:
    """Add (∂K/∂log ℓ) @ `weights` for each column, where ∂K/∂log ℓ = `slopes`·(x − x′)²."""
    column_count, size, set_count = columns.shape
    entry = np.empty(set_count)
    for column in range(column_count):
        for i in range(size):
            for j in range(i):
                pair = i * (i + 1) // 2 + j
                for s in range(set_count):
                    gap = columns[column, i, s] - columns[column, j, s]
                    entry[s] = slopes[pair, s] * gap * gap
                for s in range(set_count):
                    result[column, i, s] += entry[s] * weights[j, s]
                for s in range(set_count):
                    result[column, j, s] += entry[s] * weights[i, s]


@compile_recursion
def add_sparse_products(
    starts: Integers,
    columns: Integers,
    values: Array,
    sets: Integers,
    vectors: Array,
    result: Array,
) -> None:
    """Add to `result[i, s]` the product of row `sets[i, s]` of a CSR matrix with `vectors[s]`."""
    for s in range(sets.shape[1]):
        for i in range(len(sets)):
            total = 0.0
            for entry in range(starts[sets[i, s]], starts[sets[i, s] + 1]):
                total += values[entry] * vectors[s, columns[entry]]
            result[i, s] += total
