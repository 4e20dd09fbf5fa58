"""Population spectra that are known in closed form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.validation import EPS, Array, validate_integer, validate_positive

# In standard deviations of the inputs. This length scale needs about 2,000 features.
MIN_RBF_LENGTHSCALE = 0.018


@dataclass(frozen=True)
class Population:
    """Features φ with S* = E φφᵀ = diag(μ*).

    Attributes
    ----------
    eigenvalues : (p,) array
        μ*, largest first.
    features : function
        From (n, d) inputs to Φ, shape (n, p).
    kernel_max : float
        B², the supremum of k(x, x).
    eigenfunction_max : float
        The supremum of the squared eigenfunctions, or ∞.
    """

    eigenvalues: Array
    features: Callable[[Array], Array]
    kernel_max: float
    eigenfunction_max: float = np.inf

    def moment(self, X: Array) -> Array:
        """Return S = ΦᵀΦ/n at the inputs X."""
        Phi = self.features(X)
        return Phi.T @ Phi / len(X)

    def leverage(self, lam_n: float) -> float:
        """Return an upper bound on sup‖z‖², which is L in the covariance condition."""
        lam_n = validate_positive("lam", lam_n)
        dimension = float((self.eigenvalues / (self.eigenvalues + lam_n)).sum())
        return min(self.eigenfunction_max * dimension, self.kernel_max / lam_n)


def cosine_population(alpha: float, p: int) -> Population:
    """Build the population of `PowerLawKernel(alpha, p)` for uniform inputs: μ*ⱼ = j^−α.

    Parameters
    ----------
    alpha : float
        The exponent α.
    p : int
        The number of terms.

    Examples
    --------
    >>> cosine_population(alpha=2, p=2).eigenvalues
    array([1.  , 0.25])
    """
    eigenvalues = np.arange(1.0, validate_integer("p", p) + 1) ** -validate_positive("alpha", alpha)
    features = partial(_compute_cosine_features, eigenvalues)
    return Population(eigenvalues, features, 2 * eigenvalues.sum() - 1, 2.0)


def _compute_cosine_features(eigenvalues: Array, X: Array) -> Array:
    weights = np.sqrt(2 * eigenvalues)
    weights[0] = 1
    return np.cos(np.pi * require_one_column(X) * np.arange(len(weights))) * weights


def require_one_column(X: Array) -> Array:
    """Return the inputs X of a cosine series, or raise `InputError` if X has several columns."""
    if X.shape[1] != 1:
        raise InputError(f"the power-law kernel takes one input column, not {X.shape[1]}")
    return X


def gaussian_rbf_population(lengthscale: float, scale: float = 1.0) -> Population:
    """Build the RBF population for x ~ N(0, scale²): μ*ₖ = (1 − r)rᵏ, down to rounding error.

    With u = 1/(4s²) and v = 1/(2ℓ²), r = v/(u + v + √(u² + 2uv)).

    Parameters
    ----------
    lengthscale : float
        The kernel's length ℓ.
    scale : float
        The inputs' standard deviation s.

    Examples
    --------
    >>> gaussian_rbf_population(lengthscale=1).eigenvalues[:3].round(3)
    array([0.618, 0.236, 0.09 ])
    """
    lengthscale = validate_positive("lengthscale", lengthscale)
    scale = validate_positive("scale", scale)
    if lengthscale < MIN_RBF_LENGTHSCALE * scale:
        raise InputError(
            f"lengthscale is too short: below {MIN_RBF_LENGTHSCALE * scale:g} it needs over "
            f"2,000 features, got {lengthscale:g}"
        )
    u, v = 0.25 / scale**2, 0.5 / lengthscale**2
    c = np.sqrt(u**2 + 2 * u * v)
    r = v / (u + v + c)
    p = int(np.log(EPS) / np.log(r)) + 2
    eigenvalues = (1 - r) * r ** np.arange(p)
    return Population(eigenvalues, partial(_compute_hermite_features, eigenvalues, u, c), 1.0)


def _compute_hermite_features(eigenvalues: Array, u: float, c: float, X: Array) -> Array:
    # The recurrence of normalised Hermite functions, which cannot overflow.
    t = np.sqrt(2 * c) * X[:, 0]
    values = np.zeros((len(eigenvalues) + 1, len(X)))
    values[1] = (c / u) ** 0.25 * np.exp(-(c - u) * X[:, 0] ** 2)
    for k in range(1, len(eigenvalues)):
        values[k + 1] = np.sqrt(2 / k) * t * values[k] - np.sqrt((k - 1) / k) * values[k - 1]
    return np.asarray(values[1:].T * np.sqrt(eigenvalues))
