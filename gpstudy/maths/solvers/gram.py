"""A kernel's Gram matrix on a set of inputs, with the cached results that solvers share."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gpstudy.core.limits import QUICK_DENSE_ROWS, require_dense_size, split_into_blocks
from gpstudy.core.validation import EPS, Array, make_read_only
from gpstudy.maths.kernels import evaluation
from gpstudy.maths.kernels.markov import MarkovForm, Ordering, find_markov_form
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.validation import compute_valid_gram
from gpstudy.maths.spectrum import (
    Spectrum,
    SpectrumCache,
    compute_eigenvalues,
    compute_min_ridge,
    compute_spectrum,
    require_resolvable,
)

if TYPE_CHECKING:
    from gpstudy.maths.solvers.markov.chain import Chain


class GramMatrix:
    """K = k(X, X). Every attribute is computed on first use, so n may be any size.

    `spectra` is an optional cache of eigendecompositions.
    """

    def __init__(self, kernel: Kernel, X: Array, spectra: SpectrumCache | None = None) -> None:
        self.kernel = kernel
        self.X = X
        self.n = len(X)
        self.spectra = spectra
        self._orderings: list[Ordering] = []

    def __getstate__(self) -> dict[str, object]:
        """Omit every cached value: some are n × n, and the Markov form holds closures."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        } | {"_orderings": []}

    def with_kernel(self, kernel: Kernel) -> "GramMatrix":
        """Return the matrix of `kernel` on the same inputs, sharing their sort order."""
        other = GramMatrix(kernel, self.X, self.spectra)
        other._orderings = self._orderings
        return other

    def for_inputs(self, X: Array) -> "GramMatrix":
        """Return the matrix of the same kernel on the inputs X."""
        return self if X is self.X else GramMatrix(self.kernel, X, self.spectra)

    @cached_property
    def matrix(self) -> Array:
        require_dense_size(self.n)
        return make_read_only(compute_valid_gram(self.kernel, self.X))

    @cached_property
    def diagonal(self) -> Array:
        return make_read_only(evaluation.evaluate_diagonal(self.kernel, self.X))

    @cached_property
    def norm(self) -> float:
        """A bound on the largest eigenvalue: the largest absolute row sum."""
        if self.is_long_series:
            magnitudes = np.abs(self.added_features)
            markov = self.ordering.unsort(self.chain.compute_row_sums())
            return float((markov + magnitudes.sum(axis=1) @ magnitudes).max())
        blocks = split_into_blocks(self.n, 16 * self.n)
        return max(float(np.abs(self.matrix[rows]).sum(axis=1).max()) for rows in blocks)

    @cached_property
    def solved_norm(self) -> float:
        """The `norm` of a long series without its features, which the solver never adds to K."""
        return float(self.chain.compute_row_sums().max())

    @cached_property
    def spectrum(self) -> Spectrum:
        return compute_spectrum(self.matrix, self.spectra)

    @cached_property
    def eigenvalues(self) -> Array:
        """The eigenvalues of K, largest first, computed without the eigenvectors."""
        return (
            self.spectrum.values if "spectrum" in vars(self) else compute_eigenvalues(self.matrix)
        )

    @cached_property
    def markov_form(self) -> MarkovForm | None:
        """The kernel as Matérn terms along one input plus a few features, or None."""
        return find_markov_form(self.kernel, self.X)

    @property
    def is_long_series(self) -> bool:
        """Whether the state-space solver applies, and is faster than a dense one."""
        return self.n > QUICK_DENSE_ROWS and self.markov_form is not None

    @cached_property
    def ordering(self) -> Ordering:
        """The sort order of the inputs along the column of `find_markov_form`."""
        positions = self.known_markov_form.position(self.X)
        for known in self._orderings:
            if np.array_equal(known.positions, positions):
                return known
        ordering = Ordering(positions)
        self._orderings[:] = [ordering]
        return ordering

    @cached_property
    def chain(self) -> "Chain":
        """The Matérn terms of the `find_markov_form`, as steps along the `ordering`."""
        from gpstudy.maths.solvers.markov.chain import Chain  # This loads Numba.

        return Chain.from_terms(self.known_markov_form.terms, self.ordering.gaps)

    @cached_property
    def added_features(self) -> Array:
        """The features of the `find_markov_form`, shape (features, n)."""
        return np.ascontiguousarray(self.known_markov_form.features(self.X).T)

    @property
    def known_markov_form(self) -> MarkovForm:
        if self.markov_form is None:
            raise TypeError(f"expected a kernel with a Markov form, got {self.kernel!r}")
        return self.markov_form

    def evaluate_cross(self, X_new: Array) -> Array:
        """Return k(X_new, X), shape (len(X_new), n)."""
        return evaluation.evaluate_kernel(self.kernel, X_new, self.X)

    def multiply_cross(self, X_new: Array, weights: Array) -> Array:
        """Return k(X_new, X) @ weights, evaluating the kernel in blocks of rows."""
        return np.concatenate(
            [
                self.evaluate_cross(X_new[rows]) @ weights
                for rows in split_into_blocks(len(X_new), self.n)
            ]
        )

    def features(self) -> Array:
        """Return Φ with K = ΦΦᵀ: the kernel's own features, or else a square root of K."""
        known = evaluation.compute_features(self.kernel, self.X)
        return self.spectrum.compute_root() if known is None else known

    def require_resolvable(self, lam: float, name: str = "lam") -> None:
        """Raise `InputError` if `lam` is below the rounding error of K."""
        if not self.can_resolve(lam):
            require_resolvable(lam, self.norm, name)

    def can_resolve(self, lam: float) -> bool:
        # n times the largest diagonal entry bounds the norm, so most ridges pass without K.
        if lam >= compute_min_ridge(self.n * self.diagonal.max()):
            return True
        return lam >= compute_min_ridge(self.norm)

    def estimate_solve_rounding(self, lam: float) -> float:
        """Return a bound on the relative rounding error of a solve with K + λI."""
        return float(100 * EPS * (np.sqrt(self.n) + self.norm / lam))
