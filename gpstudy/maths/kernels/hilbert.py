"""The Hilbert-space approximation (Solin and Särkkä), as `pm.gp.HSGP` makes it."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import find_kernel_entry


@dataclass(frozen=True)
class HilbertBasis:
    """Sines that vanish at `boundary` to either side of `centre`, `counts` of them per input."""

    centre: Array
    boundary: Array
    counts: tuple[int, ...]

    @classmethod
    def from_inputs(cls, X: Array, boundary: Array, counts: tuple[int, ...]) -> "HilbertBasis":
        return cls((X.min(axis=0) + X.max(axis=0)) / 2, boundary, counts)

    @property
    def orders(self) -> NDArray[np.intp]:
        """Each function's order along each input. A basis with a smaller m is a leading part."""
        orders = np.indices(self.counts).reshape(len(self.counts), -1).T + 1
        return np.asarray(orders[np.argsort(orders.max(axis=1), kind="stable")])

    def evaluate_functions(self, X: Array) -> Array:
        """Return the basis functions at X, shape (len(X), function count)."""
        sines = [self._evaluate_sines(X[:, column], column) for column in range(len(self.counts))]
        if len(sines) == 1:
            return sines[0]
        factors = (values[:, order - 1] for values, order in zip(sines, self.orders.T, strict=True))
        return functools.reduce(np.multiply, factors)

    def compute_weights(self, kernel: Kernel) -> Array:
        """Return the prior standard deviation of each function's coefficient."""
        frequencies = np.pi * self.orders / (2 * self.boundary)
        density = sum(
            weight * _compute_spectral_density(nu, lengths, frequencies)
            for weight, nu, lengths in _split_matern_terms(kernel)
        )
        return np.asarray(np.sqrt(density))

    def features(self, kernel: Kernel, X: Array) -> Array:
        """Return Φ, for which ΦΦᵀ approximates the Gram matrix of `kernel` at X."""
        return self.evaluate_functions(X) * self.compute_weights(kernel)

    def _evaluate_sines(self, x: Array, column: int) -> Array:
        half_width = self.boundary[column]
        phasor = np.exp(1j * np.pi * (x - self.centre[column] + half_width) / (2 * half_width))
        # Powers of one phasor are several times as fast as a sine for each order.
        phasors = np.broadcast_to(phasor[:, None], (len(x), self.counts[column]))
        return np.asarray(np.cumprod(phasors, axis=1).imag / np.sqrt(half_width))


def get_max_lengthscales(kernel: Kernel) -> Array:
    """Return the largest length scale per input, or raise `InputError` if HSGP does not apply."""
    lengths = [lengths for _, _, lengths in _split_matern_terms(kernel)]
    return np.asarray(np.max(np.broadcast_arrays(*lengths), axis=0))


def _split_matern_terms(kernel: sk.Kernel) -> list[tuple[float, float, Array]]:
    """Return the weight, smoothness and length scales of each Matérn kernel in a sum."""
    if type(kernel) is sk.Sum:
        return _split_matern_terms(kernel.k1) + _split_matern_terms(kernel.k2)
    if type(kernel) is sk.Product:
        for factor, other in [(kernel.k1, kernel.k2), (kernel.k2, kernel.k1)]:
            if type(factor) is sk.ConstantKernel:
                return [
                    (factor.constant_value * w, nu, x) for w, nu, x in _split_matern_terms(other)
                ]
    entry = find_kernel_entry(kernel)
    # PyMC has no spectral density for Matérn 1/2.
    if (
        entry
        and entry.smoothness
        and entry.smoothness > 1
        and np.isfinite(kernel.length_scale).all()
    ):
        return [(1.0, entry.smoothness, np.asarray(kernel.length_scale, dtype=float))]
    raise InputError(f"kernel must be RBF, Matérn 3/2 or Matérn 5/2 for HSGP, not {kernel}")


def _compute_spectral_density(nu: float, lengths: Array, frequencies: Array) -> Array:
    """Return the spectral density of a Matérn kernel, or of the RBF kernel for `nu` = ∞."""
    d = frequencies.shape[1]
    volume = np.prod(np.broadcast_to(lengths, d))
    squared = np.square(frequencies * lengths).sum(axis=1)
    if nu == np.inf:
        return np.asarray((2 * np.pi) ** (d / 2) * volume * np.exp(-squared / 2))
    constant = (4 * np.pi) ** (d / 2) * special.poch(nu, d / 2) * (2 * nu) ** nu
    return np.asarray(constant * volume * (2 * nu + squared) ** -(nu + d / 2))
