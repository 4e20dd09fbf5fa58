"""The distinct inputs of a kernel, and the prediction of a point from its neighbours among them."""

import numpy as np
from scipy import sparse

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.evaluation import is_sklearn_kernel
from gpstudy.maths.kernels.protocols import WithAddedFeatures
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.vecchia import conditionals
from gpstudy.maths.solvers.vecchia.loops import Integers
from gpstudy.maths.solvers.vecchia.neighbours import NeighbourTree, map_blocks

_PROBE_COUNT = 128
_CELLS_PER_PRODUCT = 2**16


class Locations:
    """The distinct inputs of the kernel of `gram`, apart from its added features.

    Rows at one location act as a single observation, so replicates use up no neighbours.

    Attributes
    ----------
    kernel, inputs
        The kernel without its added features, and its distinct inputs.
    indices : (n,) array
        The location of each row.
    """

    def __init__(self, gram: GramMatrix) -> None:
        self.gram = gram
        self._table_kernel = gram.kernel if isinstance(gram.kernel, WithAddedFeatures) else None
        self.kernel = gram.kernel if self._table_kernel is None else self._table_kernel.base
        self.is_thread_safe = is_sklearn_kernel(self.kernel)
        self.inputs, self.indices = np.unique(self.get_inputs(gram.X), axis=0, return_inverse=True)
        self._lengths = conditionals.estimate_lengths(self.kernel, self.inputs)
        self.tree = NeighbourTree(self._scale_inputs(self.inputs))

    def __len__(self) -> int:
        return len(self.inputs)

    def get_inputs(self, X: Array) -> Array:
        """Return the inputs of `kernel` for the rows X."""
        return X if self._table_kernel is None else self._table_kernel.get_base_inputs(X)

    def compute_added_features(self, X: Array) -> sparse.csr_array:
        if self._table_kernel is None:
            return sparse.csr_array((len(X), 0))
        return self._table_kernel.compute_sparse_features(X)

    def combine_noise(self, ridge: float | Array) -> Array:
        """Return the noise variance of the precision-weighted mean of each location's rows."""
        return 1 / np.bincount(self.indices, np.broadcast_to(1 / ridge, self.gram.n))

    def find_nearest(self, inputs: Array, count: int) -> Integers:
        return self.tree.find_nearest(self._scale_inputs(inputs), min(count, len(self)))

    def compute_weights(
        self,
        neighbours: Integers,
        noise: Array,
        targets: Array,
        target_noise: Array,
        low_rank: tuple[Array, Array] | None = None,
    ) -> Array:
        """Return the weights of `factorize_sets` for the inputs `targets` and their `neighbours`.

        `noise` is that of all locations. `low_rank` holds features of all locations and of the
        targets, whose inner products are subtracted from the kernel.
        """

        def compute_block(block: slice) -> Array:
            near = neighbours[:, block]
            points = np.concatenate([self.inputs[near], targets[None, block]])
            K = conditionals.evaluate_pairs(self.kernel, points)
            if low_rank is not None and low_rank[0].size:
                _subtract_inner_products(K, low_rank[0], near, low_rank[1][block])
            set_noise = np.vstack([noise[near], target_noise[block]])
            return conditionals.factorize_sets(K, set_noise, near)

        blocks = conditionals.split_sets(len(targets), len(neighbours) + 1)
        return np.hstack(list(map_blocks(compute_block, blocks, self.is_thread_safe)))

    def estimate_truncation_loss(self, ridge: float | Array, count: int) -> float:
        """Return the relative excess of a new row's variance given `count` neighbours, over 4×."""
        probes = self.inputs[self.tree.ranks < _PROBE_COUNT]
        # The nearest location is the probe itself.
        neighbours = self.find_nearest(probes, 4 * count + 1)[1:]
        noise, row_noise = self.combine_noise(ridge), np.full(len(probes), np.median(ridge))
        few, many = (
            self.compute_weights(near, noise, probes, row_noise)[-1]
            for near in (neighbours[:count], neighbours)
        )
        return float(np.mean((many / few) ** 2) - 1)

    def _scale_inputs(self, inputs: Array) -> Array:
        return np.asarray((inputs - self.inputs[0]) / self._lengths)


def _subtract_inner_products(
    K: Array, features: Array, neighbours: Integers, target_features: Array
) -> None:
    """Subtract from the packed K the inner products of the features within each set."""
    size = len(neighbours) + 1
    rows, columns = conditionals.get_pair_indices(size)
    sets = np.vstack([neighbours, np.zeros_like(neighbours, shape=K.shape[1])]).T
    products = np.empty((len(sets), size, size))
    for block in split_into_blocks(len(sets), size * features.shape[1], _CELLS_PER_PRODUCT):
        gathered = features[sets[block]]
        gathered[:, -1] = target_features[block]
        np.matmul(gathered, gathered.transpose(0, 2, 1), out=products[block])
    K -= products[:, rows, columns].T
