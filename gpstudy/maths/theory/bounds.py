"""The in-sample error against f as a function of the spectrum of K, and its bounds."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.validation import (
    Array,
    validate_finite_array,
    validate_nonnegative_array,
    validate_positive,
    validate_spectrum,
)
from gpstudy.maths.risk import compute_prior_risk


class Bracket(NamedTuple):
    """A lower and an upper bound."""

    lower: float
    upper: float


class BiasVariance(NamedTuple):
    """The squared bias and the variance of an expected error, or a bound on each."""

    bias2: float
    variance: float


class TunedBound(NamedTuple):
    """A bound, and the ridge at which it holds."""

    bound: float
    lam: float


def validate_nonnegative(name: str, value: ArrayLike) -> float:
    """Convert `value` to one float that is at least 0."""
    array = validate_nonnegative_array(name, value)
    if array.size != 1:
        raise InputError(f"{name} must be one number, got {array.size} values")
    return float(array[0])


def compute_error_scales(lam: float, rho: float, sigma: float) -> tuple[float, float]:
    """Return λρ² and σ², the scales of the bias and the variance. They are equal at λ*."""
    bias_scale = validate_positive("lam", lam) * validate_positive("rho", rho) ** 2
    return bias_scale, validate_nonnegative("sigma", sigma) ** 2


def validate_sharp(sharp: bool) -> bool:
    """Return `sharp` as a bool. Other types are refused, since the string "False" is truthy."""
    if not isinstance(sharp, bool | np.bool_):
        raise InputError(f"sharp must be True or False, not {sharp!r}")
    return bool(sharp)


def validate_weighted_spectrum(
    name: str, mu: ArrayLike, multiplicity: ArrayLike | None
) -> tuple[Array, Array]:
    """Return the eigenvalues `mu` in descending order, and the multiplicity of each."""
    spectrum = validate_spectrum(name, mu)
    if multiplicity is None:
        return spectrum, np.ones(len(spectrum))
    counts = np.atleast_1d(validate_finite_array("multiplicity", multiplicity))
    if counts.shape != spectrum.shape or counts.min() < 0:
        raise InputError(
            f"multiplicity must hold {len(spectrum)} non-negative counts, one per value of {name}, "
            f"but has shape {counts.shape} and minimum {counts.min():g}"
        )
    return spectrum, counts[np.argsort(-validate_finite_array(name, mu).ravel(), kind="stable")]


def _validate_squared_norm(norm2: float) -> float:
    if isinstance(norm2, float) and norm2 == np.inf:
        raise InputError("norm2 is infinite: f lies outside the range of K, so no bound holds")
    value = validate_finite_array("norm2", norm2)
    if value.size != 1 or value.item() < 0:
        raise InputError(f"norm2 must be a non-negative scalar, not {norm2!r}")
    return float(value.item())


def effective_dimension(
    mu: ArrayLike, lam: float, *, multiplicity: ArrayLike | None = None
) -> float:
    """Return N = Σ μⱼ/(μⱼ + λ). For N*, pass the population's spectrum and λₙ.

    Parameters
    ----------
    mu : (n,) array
        The eigenvalues of K, zeros included.
    lam : float
        The ridge λ.
    multiplicity : array, optional
        How often each eigenvalue counts. The default is once.

    Examples
    --------
    >>> effective_dimension([3, 1], lam=1)
    1.25
    """
    spectrum, counts = validate_weighted_spectrum("mu", mu, multiplicity)
    return float((counts * spectrum / (spectrum + validate_positive("lam", lam))).sum())


def training_risk(mu: ArrayLike, lam: float, rho: float, sigma: float) -> BiasVariance:
    """Return the squared bias and the variance of the in-sample error against f.

    bias² = (λ²ρ²/n) Σ μⱼ/(μⱼ + λ)² and variance = (σ²/n) Σ μⱼ²/(μⱼ + λ)², with n = len(mu).

    Parameters
    ----------
    mu : (n,) array
        The eigenvalues of K, zeros included.
    lam : float
        The ridge λ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> training_risk([3, 1], lam=1, rho=2, sigma=1)
    BiasVariance(bias2=0.875, variance=0.40625)
    """
    spectrum, ridge = validate_spectrum("mu", mu), np.array([validate_positive("lam", lam)])
    rho, sigma = validate_positive("rho", rho), validate_nonnegative("sigma", sigma)
    risk = compute_prior_risk(spectrum, ridge, rho, sigma, len(spectrum))
    return BiasVariance(float(risk.bias2[0]), float(risk.variance[0]))


def loose_bounds(
    mu: ArrayLike, lam: float, sigma: float, norm2: float, *, sharp: bool = False
) -> BiasVariance:
    """Return the bounds bias² ≤ λ‖f‖²_K/n and variance ≤ σ² tr K/(nλ).

    `sharp` divides both by 4, which μ = λ attains.

    Parameters
    ----------
    mu : (n,) array
        The eigenvalues of K, zeros included.
    lam : float
        The ridge λ.
    sigma : float
        The standard deviation of the noise.
    norm2 : float
        ‖f‖²_K.
    sharp : bool
        Whether to give the sharper form.

    Examples
    --------
    >>> loose_bounds([3, 1], lam=1, sigma=1, norm2=8)
    BiasVariance(bias2=4.0, variance=2.0)
    """
    spectrum, lam = validate_spectrum("mu", mu), validate_positive("lam", lam)
    divisor = len(spectrum) * (4 if validate_sharp(sharp) else 1)
    variance = validate_nonnegative("sigma", sigma) ** 2 * float(spectrum.sum()) / lam
    return BiasVariance(lam * _validate_squared_norm(norm2) / divisor, variance / divisor)


def naive_bound(mu: ArrayLike, sigma: float, norm2: float, *, sharp: bool = False) -> TunedBound:
    """Return the minimal sum of the loose bounds, 2σ‖f‖_K √(tr K)/n, at λ = σ√(tr K)/‖f‖_K.

    Parameters
    ----------
    mu : (n,) array
        The eigenvalues of K, zeros included.
    sigma : float
        The standard deviation of the noise.
    norm2 : float
        ‖f‖²_K.
    sharp : bool
        Whether to give the sharper form.

    Examples
    --------
    >>> naive_bound([3, 1], sigma=1, norm2=16)
    TunedBound(bound=8.0, lam=0.5)
    """
    norm2 = _validate_squared_norm(norm2)
    if norm2 == 0:
        raise InputError("norm2 must be positive, not 0: for f = 0, no finite ridge is optimal")
    spectrum, sigma = validate_spectrum("mu", mu), validate_nonnegative("sigma", sigma)
    trace = validate_positive("the sum of mu", spectrum.sum())
    bound = 2 * sigma * math.sqrt(norm2 * trace) / len(spectrum)
    return TunedBound(
        bound / 4 if validate_sharp(sharp) else bound, sigma * math.sqrt(trace / norm2)
    )


def spectral_bound(mu: ArrayLike, lam: float, rho: float, sigma: float) -> float:
    """Return the bound R ≤ ((λρ² + σ²)/n) Σ min(1, μⱼ/λ).

    Parameters
    ----------
    mu : (n,) array
        The eigenvalues of K, zeros included.
    lam : float
        The ridge λ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> spectral_bound([3, 0.5], lam=1, rho=2, sigma=1)
    3.75
    """
    spectrum, lam = validate_spectrum("mu", mu), validate_positive("lam", lam)
    return sum(compute_error_scales(lam, rho, sigma)) * float(np.minimum(1, spectrum / lam).mean())


def spectral_bracket(mu: ArrayLike, lam: float, rho: float, sigma: float) -> Bracket:
    """Return the bounds min(λρ², σ²) N/n ≤ R ≤ max(λρ², σ²) N/n. Both equal R at λ*.

    Parameters
    ----------
    mu : (n,) array
        The eigenvalues of K, zeros included.
    lam : float
        The ridge λ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> spectral_bracket([3, 1], lam=1, rho=2, sigma=1)
    Bracket(lower=0.625, upper=2.5)
    """
    scales = compute_error_scales(lam, rho, sigma)
    dimension_per_input = effective_dimension(mu, lam) / np.size(mu)
    return Bracket(min(scales) * dimension_per_input, max(scales) * dimension_per_input)
