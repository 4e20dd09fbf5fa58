"""The eigendecomposition of a Gram matrix, and what double precision can resolve in it."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gpstudy.core.errors import InputError
from gpstudy.core.hashing import hash_array
from gpstudy.core.validation import EPS, Array

# Rounding moves K by about ε‖K‖, so a ridge this many times larger keeps about four digits.
_RESOLUTION = 1e4
# Smaller matrices are quick to decompose again, and would evict the large ones.
_MIN_CACHED_ROWS = 500
# The cache holds 2.4 GB at most, which is two decompositions at the dense limit.
_MAX_CACHE_ENTRIES = 6
_MAX_CACHE_CELLS = 3e8
# SciPy saves two copies of K, but holds the GIL, and its threads and NumPy's compete for 0.1 s at
# each switch.
_MIN_IN_PLACE_ROWS = 3000


@dataclass(frozen=True)
class Spectrum:
    """K = U diag(μ) Uᵀ.

    Attributes
    ----------
    values : (n,) array
        μ, largest first. Those that do not exceed `floor` are exactly zero.
    vectors : (n, n) array
        U, one eigenvector per column.
    floor : float
        The size of rounding error in an eigenvalue.
    """

    values: Array
    vectors: Array
    floor: float

    @property
    def rank(self) -> int:
        """The number of eigenvalues above rounding error."""
        return int(np.count_nonzero(self.values))

    def compute_root(self) -> Array:
        """Return R, shape (n, rank), with K = RRᵀ. A zero K gives one column of zeros."""
        column_count = max(self.rank, 1)
        return self.vectors[:, :column_count] * np.sqrt(self.values[:column_count])


class FilterFactors(NamedTuple):
    """g(μ)/μ, g(μ) and 1 − g(μ) for an estimator g(K)y, each of shape (ridges, eigenvalues).

    For KRR, they are 1/(μ + λ), μ/(μ + λ) and λ/(μ + λ).
    """

    inverse: Array
    fit_fraction: Array
    residual_fraction: Array

    def compute_error_reduction(self, rho: float, sigma: float) -> Array:
        """Return c such that the error at z under the prior is ρ²k(z, z) − Σ cⱼ(uⱼᵀk_z)²."""
        return (rho**2 * (1 + self.residual_fraction) - sigma**2 * self.inverse) * self.inverse


def compute_ridge_filter(mu: Array, lam: Array) -> FilterFactors:
    """Return KRR's factors for each ridge and eigenvalue. At μ = λ = 0, the fitted part is 0."""
    total = mu + lam[:, None]
    inverse = np.divide(1, total, out=np.zeros_like(total), where=total > 0)
    return FilterFactors(inverse, mu * inverse, np.where(total > 0, lam[:, None] * inverse, 1))


class SpectrumCache:
    """An LRU cache of large decompositions, which the claims on one setting share."""

    def __init__(self) -> None:
        self._entries: dict[str, Spectrum] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty cache."""
        return SpectrumCache, ()

    def get_or_compute(self, K: Array) -> Spectrum:
        key = hash_array(K)
        spectrum = self._entries.get(key) or _decompose(K)
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = spectrum
            while len(self._entries) > _MAX_CACHE_ENTRIES or self._count_cells() > _MAX_CACHE_CELLS:
                del self._entries[next(iter(self._entries))]
        return spectrum

    def _count_cells(self) -> int:
        return sum(spectrum.vectors.size for spectrum in self._entries.values())


def compute_spectrum(K: Array, cache: SpectrumCache | None = None) -> Spectrum:
    """Decompose a symmetric K, or raise `InputError` if it is not positive semi-definite."""
    if cache is None or len(K) < _MIN_CACHED_ROWS:
        return _decompose(K)
    return cache.get_or_compute(K)


def _decompose(K: Array) -> Spectrum:
    # Negating sorts the largest first with no reversed view, which would slow every product.
    if len(K) < _MIN_IN_PLACE_ROWS:
        values, vectors = np.linalg.eigh(-K)
    else:
        # The transpose is the same matrix, in the order that LAPACK can overwrite.
        values, vectors = linalg.eigh(-K.T, driver="evd", overwrite_a=True, check_finite=False)
    values, floor = _zero_rounding_errors(-values)
    values.flags.writeable = vectors.flags.writeable = False
    return Spectrum(values, vectors, floor)


def compute_eigenvalues(K: Array) -> Array:
    """Return the `values` of `compute_spectrum`, at half its cost."""
    return _zero_rounding_errors(np.linalg.eigvalsh(K)[::-1])[0]


def require_resolvable(lam: float, norm: float, name: str = "lam") -> None:
    """Raise `InputError` if `lam` is below the rounding error of a matrix with this `norm`."""
    if lam < compute_min_ridge(norm):
        raise InputError(
            f"{name} = {lam:.3g} is too small for double precision beside a Gram matrix of norm "
            f"{norm:.3g}. The least usable ridge is {compute_min_ridge(norm):.3g}: raise sigma or "
            "rescale the inputs"
        )


def compute_min_ridge(norm: float) -> float:
    """Return the smallest ridge that float64 resolves when added to a matrix with this `norm`."""
    return _RESOLUTION * EPS * norm


def clip_variance(variance: Array, prior: float) -> Array:
    """Clip `variance` at 0. Raise `InputError` if it is negative beyond rounding of `prior`."""
    if variance.min() < -1e-4 * abs(prior):
        raise InputError(
            "kernel is not positive semi-definite on X with X_test: "
            f"it gives the variance {variance.min():.3g}"
        )
    return variance.clip(0)


def _zero_rounding_errors(values: Array) -> tuple[Array, float]:
    unit = EPS * float(np.abs(values).max())
    min_value = float(values[-1])
    if min_value < -1000 * len(values) * unit:
        raise InputError(
            "kernel is not positive semi-definite: "
            f"its Gram matrix has the eigenvalue {min_value:.3g}"
        )
    # Rounding errors have either sign, so the most negative eigenvalue estimates their size.
    floor = max(8 * unit, -3 * min_value)
    return np.where(values > floor, values, 0.0), floor
