"""A kernel whose eigenvalues decay as a given power."""

import functools
from typing import Any

import numpy as np
from scipy import special
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array, validate_integer, validate_positive
from gpstudy.maths.populations import Population, cosine_population, require_one_column

# The cosine series has a cusp at u = 0 but is smooth in log u, so it is interpolated in log u.
_PIECES_PER_UNIT = 32
_DEGREE = 7
# Distances below e⁻⁴⁶, about 1e-20, are clipped to that value.
_LOG_RANGE = 46
# Blocks of this size stay in the processor's cache.
_BLOCK_CELLS = 2**13


def sum_cosine_series(alpha: float, u: Array) -> Array:
    """Return Σ (m + 1)^−α cos(mπu) over all m ≥ 0 at each u, to rounding error, for α > 1.

    This is the real part of a Lerch transcendent. Near α = 1 the series converges too slowly, so
    it is evaluated as an integral and interpolated by piecewise polynomials.
    """
    distance = np.abs(u - 2 * np.rint(u / 2))  # The sum is even, with period 2.
    position = np.log(distance.clip(np.exp(1e-9 - _LOG_RANGE))) * -_PIECES_PER_UNIT
    piece = position.astype(np.intp)
    offset = 2 * (position - piece) - 1
    highest, *others = _fit_polynomials(alpha)
    value: Array = highest.take(piece)
    for coefficients in others:  # Horner's rule.
        value *= offset
        value += coefficients.take(piece)
    value[distance == 0] = special.zeta(alpha)
    return value


@functools.lru_cache(maxsize=16)
def _fit_polynomials(alpha: float) -> Array:
    """Return each piece's Chebyshev interpolant, highest power first: (degree + 1, pieces)."""
    offsets = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    pieces = np.arange(_LOG_RANGE * _PIECES_PER_UNIT)
    positions = pieces + (offsets[:, None] + 1) / 2
    values = [_integrate_series(alpha, np.exp(-row / _PIECES_PER_UNIT)) for row in positions]
    return np.linalg.solve(np.vander(offsets), np.array(values))


def _integrate_series(alpha: float, u: Array) -> Array:
    """Return E Re 1/(1 − e^(iπu − t)) for t ~ Gamma(α), since E e^(−mt) = (m + 1)^−α.

    The trapezoid rule in log t converges geometrically, and every term is positive.
    """
    step = 2.0 ** np.floor(np.log2(min(0.125, 0.5 / np.sqrt(alpha))))
    # Further below the mode, the integrand is negligible even for the smallest distance.
    min_log_ratio = -2 * _LOG_RANGE / alpha - 2
    log_ratio = np.arange(np.floor(min_log_ratio), 4, step)  # Of t to α.
    weights = np.exp(alpha * (log_ratio - np.expm1(log_ratio)))
    t = alpha * np.exp(log_ratio)
    gap = -np.expm1(-t)
    angular_term = 2 * np.sin(np.pi * u / 2)[:, None] ** 2 * np.exp(-t)
    return np.asarray(
        (weights * (gap + angular_term) / (gap**2 + 2 * angular_term)).sum(axis=1) / weights.sum()
    )


class PowerLawKernel(sk.Kernel):  # type: ignore[misc]
    """k(x, x′) = Σ_{j≤p} j^−α φⱼ(x)φⱼ(x′) on [0, 1], with φ₁ = 1 and φⱼ = √2 cos((j − 1)πx).

    Uniform inputs give the population eigenvalues j^−α. The grid (i − ½)/n with p = n gives a
    Gram matrix with the eigenvalues n j^−α.

    Parameters
    ----------
    alpha : float
        The exponent α.
    p : int or None
        The number of terms. None sums them all, which needs α > 1.

    Examples
    --------
    >>> origin = np.zeros((1, 1))
    >>> round(PowerLawKernel(2, 2)(origin).item(), 6)
    1.5
    >>> round(PowerLawKernel(2, None)(origin).item(), 6)  # π²/3 − 1
    2.289868
    """

    def __init__(self, alpha: float = 2.0, p: int | None = 128) -> None:
        self.alpha = alpha
        self.p = p

    @property
    def eigenvalues(self) -> Array:
        """The weights j^−α, shape (p,), for a finite p."""
        return self.build_population().eigenvalues

    def features(self, X: Array) -> Array:
        """Return Φ, shape (n, p), with K = ΦΦᵀ, for a finite p."""
        return self.build_population().features(X)

    def build_population(self) -> Population:
        """Return the population spectrum for uniform inputs, for a finite p."""
        return cosine_population(self.alpha, validate_integer("p", self.p))

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Any:
        Y = X if Y is None else Y
        if self.p is None:
            K = np.empty((len(X), len(Y)))
            for rows in split_into_blocks(len(X), len(Y), _BLOCK_CELLS):
                K[rows] = self._sum_all_terms(require_one_column(X)[rows], require_one_column(Y).T)
        else:
            K = self.features(X) @ self.features(Y).T
        return (K, np.empty((*K.shape, 0))) if eval_gradient else K

    def diag(self, X: Array) -> Array:
        if self.p is None:
            return self._sum_all_terms(require_one_column(X), X).ravel()
        return np.asarray(np.square(self.features(X)).sum(axis=1))

    def is_stationary(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"PowerLawKernel(alpha={self.alpha:g}, p={self.p})"

    def _sum_all_terms(self, a: Array, b: Array) -> Array:
        # 2 cos a cos b = cos(a − b) + cos(a + b), which counts the constant term twice.
        alpha = validate_summable_exponent(self.alpha)
        return sum_cosine_series(alpha, a - b) + sum_cosine_series(alpha, a + b) - 1


def validate_summable_exponent(alpha: float) -> float:
    """Return `alpha` as a float, or raise `InputError` if Σ j^−α diverges."""
    exponent = validate_positive("alpha", alpha)
    if exponent <= 1:
        raise InputError(f"alpha must exceed 1, or the eigenvalues have no finite sum; got {alpha}")
    return exponent
