"""The Markov form of a kernel, and the sort order of the inputs along its one dimension."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.limits import MAX_ARRAY_CELLS, MAX_MARKOV_FEATURES, MAX_MARKOV_STATES
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.evaluation import compute_features
from gpstudy.maths.kernels.protocols import Kernel, WithAddedFeatures
from gpstudy.maths.kernels.registry import find_kernel_entry

type InputTransform = Callable[[Array], Array]


class MaternTerm(NamedTuple):
    """One Matérn kernel along a `column`. Its state decays at `rate` per unit of that input."""

    states: int
    rate: float
    variance: float
    column: int


@dataclass(frozen=True)
class MarkovForm:
    """A kernel as the sum of its `terms` along `position`, plus ΦΦᵀ for Φ = `features`."""

    terms: tuple[MaternTerm, ...]
    position: InputTransform
    feature_blocks: tuple[InputTransform, ...]
    feature_count: int

    @property
    def variance(self) -> float:
        """k(x, x), without the features."""
        return sum(term.variance for term in self.terms)

    def features(self, X: Array) -> Array:
        """Return Φ, shape (len(X), feature_count)."""
        return np.hstack([np.empty((len(X), 0)), *(block(X) for block in self.feature_blocks)])


def find_markov_form(kernel: Kernel, X: Array) -> MarkovForm | None:
    """Return the form of `kernel` on inputs like X, or None if it has none within the limits."""
    base: Kernel = kernel
    base_inputs: InputTransform = np.asarray
    blocks: list[InputTransform] = []
    if isinstance(kernel, WithAddedFeatures):
        base, base_inputs = kernel.base, kernel.get_base_inputs
        blocks.append(kernel.compute_added_features)
    probe, terms = base_inputs(X[:1]), []
    for variance, part in _split_terms(base):
        if term := _to_markov_term(part, variance, probe.shape[1]):
            terms.append(term)
        elif variance >= 0 and (part is None or compute_features(part, probe) is not None):
            blocks.append(_create_feature_block(part, variance, base_inputs))
        else:
            return None
    feature_count = sum(block(X[:1]).shape[1] for block in blocks)
    # The solver holds up to five arrays of the features' size.
    if feature_count > MAX_MARKOV_FEATURES or 5 * feature_count * len(X) > MAX_ARRAY_CELLS:
        return None
    if (
        len({term.column for term in terms}) != 1
        or sum(t.states for t in terms) > MAX_MARKOV_STATES
    ):
        return None
    # A canonical order of terms, so that a + b and b + a share their compiled code and their draws.
    ordered = tuple(sorted(terms, reverse=True))
    return MarkovForm(
        ordered, lambda X: base_inputs(X)[:, terms[0].column], tuple(blocks), feature_count
    )


def _split_terms(kernel: sk.Kernel) -> list[tuple[float, Kernel | None]]:
    """Split `kernel` into (coefficient, kernel) summands. None represents the constant 1."""
    if type(kernel) is sk.ConstantKernel:
        return [(float(kernel.constant_value), None)]
    if type(kernel) is sk.Sum:
        return _split_terms(kernel.k1) + _split_terms(kernel.k2)
    if type(kernel) is sk.Product:
        left, right = _split_terms(kernel.k1), _split_terms(kernel.k2)
        for factor, other in [(left, right), (right, left)]:
            if all(part is None for _, part in factor):
                constant = sum(variance for variance, _ in factor)
                return [(constant * variance, part) for variance, part in other]
    return [(1.0, kernel)]


def _to_markov_term(kernel: sk.Kernel, variance: float, dimensions: int) -> MaternTerm | None:
    entry = find_kernel_entry(kernel)
    if entry is None or entry.state_space is None or variance <= 0:
        return None
    lengths = np.broadcast_to(np.ravel(kernel.length_scale), dimensions)
    # An input with an infinite length is ignored.
    columns = np.flatnonzero(np.isfinite(lengths))
    if len(columns) != 1:
        return None
    states, rate = entry.state_space
    return MaternTerm(states, rate / abs(float(lengths[columns[0]])), variance, int(columns[0]))


def _create_feature_block(
    kernel: Kernel | None, variance: float, base_inputs: InputTransform
) -> InputTransform:
    def compute_block(X: Array) -> Array:
        columns = (
            np.ones((len(X), 1)) if kernel is None else compute_features(kernel, base_inputs(X))
        )
        return np.asarray(np.sqrt(variance) * columns)

    return compute_block


class Ordering:
    """The permutation that sorts 1-D `positions`. Kernels on the same inputs share it.

    Attributes
    ----------
    gaps : (n,) array
        Each sorted point's distance from its predecessor. The first is infinite.
    ranks : (n,) array or None
        Each point's index in sorted order, or None if `positions` is already sorted.
    """

    def __init__(self, positions: Array) -> None:
        self.positions = positions
        self._order = self.ranks = None
        if (positions[1:] < positions[:-1]).any():
            self._order = np.argsort(positions)
            self.ranks = np.empty_like(self._order)
            self.ranks[self._order] = np.arange(len(positions))
        ordered = self.sort(positions)
        self.gaps = np.empty(len(positions))
        self.gaps[0] = np.inf
        # Subtracting before any scaling keeps the distances between timestamps exact.
        np.subtract(ordered[1:], ordered[:-1], out=self.gaps[1:])

    def sort[T: np.generic](self, values: NDArray[T]) -> NDArray[T]:
        """Permute the last axis of `values` from the original order to the sorted order."""
        return values if self._order is None else values.take(self._order, axis=-1)

    def unsort(self, values: Array) -> Array:
        """Permute the last axis of `values` from the sorted order to the original order."""
        return values if self.ranks is None else values.take(self.ranks, axis=-1)
