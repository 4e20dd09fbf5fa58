"""The mapping from a table's columns to kernel coordinates and linear features."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices
from gpstudy.maths.kernels.evaluation import evaluate_diagonal, evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel

_HARMONIC_COUNT = 6
# On a log scale, zero is this many times below the smallest positive training value.
_LOG_FLOOR_RATIO = 10
# Up to this size, dense features are faster to build than sparse ones.
_MAX_DENSE_FEATURE_CELLS = 2**20


class Cycle(NamedTuple):
    column: int
    period: float


@dataclass(frozen=True, eq=False)
class Design:
    """The role of each column of X in the model.

    Attributes
    ----------
    column_means, column_sds : (d,) arrays
        Those of the transformed columns. The sd of a constant column is stored as 1.
    numeric_columns : list of int
        The indices of the numeric columns that the kernel uses.
    level_counts : dict
        The number of levels of each categorical column, by index. The code after the last level
        represents any unseen level. An identifier has 0 levels.
    interacting_columns : list of int
        The categorical columns that the kernel also uses, so that f may differ between levels.
    standardised : bool
        Whether the kernel receives standardised numeric inputs.
    log_floors : dict
        The columns that are transformed to log(max(x, floor)), with each one's floor.
    """

    column_means: Array
    column_sds: Array
    numeric_columns: list[int]
    level_counts: dict[int, int]
    interacting_columns: list[int]
    standardised: bool = False
    trend: bool = False
    cycle: Cycle | None = None
    log_floors: dict[int, float] = field(default_factory=dict)

    def take_logarithms(self, X: Array, columns: list[int]) -> "Design":
        """Return this design with `columns` on a log scale, scaled to the training inputs `X`."""
        floors = {j: float(X[X[:, j] > 0, j].min()) / _LOG_FLOOR_RATIO for j in columns}
        design = replace(self, log_floors=floors)
        logarithms = design.transform(X)[:, columns]
        means, sds = self.column_means.copy(), self.column_sds.copy()
        means[columns], sds[columns] = logarithms.mean(axis=0), logarithms.std(axis=0)
        return replace(design, column_means=means, column_sds=sds)

    def transform(self, X: Array) -> Array:
        """Return `X` with the logarithm of each column in `log_floors`."""
        if not self.log_floors:
            return X
        transformed, columns = X.copy(), list(self.log_floors)
        transformed[:, columns] = np.log(np.maximum(X[:, columns], list(self.log_floors.values())))
        return transformed

    @property
    def is_plain(self) -> bool:
        """Whether the kernel receives X unchanged, with no added features."""
        uses_all_columns = len(self.numeric_columns) == len(self.column_means)
        return uses_all_columns and not (self.standardised or self.trend or self.cycle)

    @cached_property
    def length_units(self) -> Array:
        """The unit of each lengthscale: a numeric input's sd, or 1 for a category."""
        return np.append(
            self.column_sds[self.numeric_columns], np.ones(len(self.interacting_columns))
        )

    @cached_property
    def length_indices(self) -> Indices:
        """For each kernel coordinate, the index of its input in `length_units`."""
        widths = [1] * len(self.numeric_columns)
        widths += [self.level_counts[j] + 1 for j in self.interacting_columns]
        return np.repeat(np.arange(len(widths)), widths)

    def compute_coordinates(self, X: Array) -> Array:
        """Return the kernel's inputs for `X`. Two levels of a category are at distance 1."""
        numeric_inputs = (
            self.standardise(X) if self.standardised else self.transform(X)[:, self.numeric_columns]
        )
        indicators = [self.build_indicators(X, j) / np.sqrt(2) for j in self.interacting_columns]
        coordinates = np.hstack([numeric_inputs, *indicators])
        return coordinates if coordinates.size else np.zeros((len(X), 1))

    def standardise(self, X: Array) -> Array:
        columns = self.numeric_columns
        return (self.transform(X)[:, columns] - self.column_means[columns]) / self.column_sds[
            columns
        ]

    def build_feature_blocks(self, X: Array) -> list[Array]:
        """Return blocks of similar norm: the trend, the cycle, its growth, and each category."""
        indicators = [self.build_indicators(X, j) for j in self._category_columns]
        return self._build_numeric_blocks(X) + indicators

    def build_sparse_features(self, X: Array) -> sparse.csr_array:
        """Return the blocks of `build_feature_blocks` side by side."""
        numeric = np.hstack([np.empty((len(X), 0)), *self._build_numeric_blocks(X)])
        blocks = [sparse.csr_array(numeric)]
        for column in self._category_columns:
            width = self.level_counts[column] + 1
            rows = np.flatnonzero(np.isin(X[:, column], np.arange(width)))
            entries = np.ones(len(rows)), (rows, X[rows, column].astype(int))
            blocks.append(sparse.csr_array(entries, (len(X), width)))
        return sparse.hstack(blocks, format="csr")

    @cached_property
    def feature_block_indices(self) -> Indices:
        """For each feature, the index of its block."""
        blocks = self.build_feature_blocks(np.zeros((1, len(self.column_means))))
        return np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])

    @property
    def feature_block_count(self) -> int:
        return int(self.feature_block_indices.max(initial=-1)) + 1

    @property
    def _category_columns(self) -> list[int]:
        return [column for column, count in self.level_counts.items() if count]

    def _build_numeric_blocks(self, X: Array) -> list[Array]:
        blocks = []
        if self.trend:
            # The constant column models the uncertainty of the mean.
            columns = np.column_stack([np.ones(len(X)), self.standardise(X)])
            blocks.append(columns / np.sqrt(columns.shape[1]))
        if self.cycle:
            column, period = self.cycle
            order = np.arange(1, _HARMONIC_COUNT + 1)
            angles = 2 * np.pi / period * np.outer(X[:, column] - self.column_means[column], order)
            amplitudes = 1 / order / np.linalg.norm(1 / order)
            harmonics = np.hstack([amplitudes * np.cos(angles), amplitudes * np.sin(angles)])
            growth = (X[:, [column]] - self.column_means[column]) / self.column_sds[column]
            blocks += [harmonics, growth * harmonics]
        return blocks

    def build_indicators(self, X: Array, column: int) -> Array:
        codes = np.arange(self.level_counts[column] + 1)
        return np.asarray(X[:, [column]] == codes, dtype=np.float64)


class TableKernel(sk.Kernel):  # type: ignore[misc]
    """k(a, b) = base(a, b) + Φ(a)Φ(b)ᵀ, where Φ holds the feature blocks of `design`.

    `weights` holds the prior variance of each block, in units of ρ².
    """

    def __init__(self, base: Kernel, design: Design, weights: Array) -> None:
        self.base = base
        self.design = design
        self.weights = weights

    def get_base_inputs(self, X: Array) -> Array:
        return self.design.compute_coordinates(X)

    def compute_added_features(self, X: Array) -> Array:
        """Return Φ, of shape (len(X), p)."""
        weighted = zip(self.weights, self.design.build_feature_blocks(X), strict=True)
        return np.hstack([np.empty((len(X), 0)), *(np.sqrt(w) * block for w, block in weighted)])

    def compute_sparse_features(self, X: Array) -> sparse.csr_array:
        """Return `compute_added_features`, in O(len(X)) memory for any number of levels."""
        features = self.design.build_sparse_features(X)
        features.data *= np.sqrt(self.weights)[self.design.feature_block_indices][features.indices]
        return features

    def __call__(self, X: Array, Y: Array | None = None) -> Array:
        other = None if Y is None or Y is X else self.design.compute_coordinates(Y)
        K = evaluate_kernel(self.base, self.design.compute_coordinates(X), other)
        features = self.compute_added_features(X if Y is None else Y)
        for rows in split_into_blocks(len(X), len(features)):
            K[rows] += self.compute_added_features(X[rows]) @ features.T
        return K

    def diag(self, X: Array) -> Array:
        if len(X) * len(self.design.feature_block_indices) > _MAX_DENSE_FEATURE_CELLS:
            added = self.compute_sparse_features(X).power(2).sum(axis=1)
        else:
            added = np.square(self.compute_added_features(X)).sum(axis=1)
        return np.asarray(evaluate_diagonal(self.base, self.design.compute_coordinates(X)) + added)

    def is_stationary(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"TableKernel({self.base!r}, weights={self.weights.round(3).tolist()})"
