"""The test error of a given design, its bound, and the bound's premise S* ≼ 2S + λₙI.

With z = (S* + λₙI)^(−1/2) φ(x) and M = E zzᵀ, `leverage` is any L with E[‖z‖² zzᵀ] ≼ L·M, and
`dimension` is N* = tr M.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.validation import (
    Array,
    validate_finite_array,
    validate_inputs,
    validate_integer,
    validate_positive,
    validate_spectrum,
    validate_vector,
)
from gpstudy.maths.filters import RIDGE, SpectralFilter
from gpstudy.maths.risk import Risk
from gpstudy.maths.solvers.dense import solve_ridge_system
from gpstudy.maths.spectrum import compute_min_ridge, compute_spectrum
from gpstudy.maths.theory.bounds import (
    BiasVariance,
    compute_error_scales,
    effective_dimension,
    validate_nonnegative,
    validate_sharp,
)

# The exponent of the matrix Chernoff bound in `condition_failure_bound`.
_CHERNOFF_RATE = (1 - math.log(2)) / 2


def feature_ridge(features: ArrayLike, y: ArrayLike, lam: float) -> Array:
    """Return β̂ = (S + λₙI)⁻¹Φᵀy/n, with S = ΦᵀΦ/n for the (n, p) `features` Φ.

    Parameters
    ----------
    features : (n, p) array
        Φ, one row per input.
    y : (n,) array
        The observations.
    lam : float
        The ridge λ.

    Examples
    --------
    >>> feature_ridge([[1], [1], [1]], [1, 2, 3], lam=1)
    array([1.5])
    """
    Phi = validate_inputs("features", features)
    n = len(Phi)
    return solve_ridge_system(
        Phi.T @ Phi / n, validate_positive("lam", lam) / n, validate_vector("y", y, n) @ Phi / n
    )


def _validate_second_moments(S: ArrayLike, S_star: ArrayLike) -> tuple[Array, Array]:
    """Return `S` and `S_star` as symmetric matrices of one size. A 1-D argument is a diagonal."""
    matrices = []
    for name, value in (("S", S), ("S_star", S_star)):
        array = np.atleast_1d(validate_finite_array(name, value))
        matrix = np.diag(array) if array.ndim == 1 else array
        requirement = f"{name} must be a symmetric matrix, or its diagonal"
        if matrix.shape != (len(matrix),) * 2:
            raise InputError(f"{requirement}, but has shape {array.shape}")
        if np.abs(matrix - matrix.T).max() > 1e-8 * np.abs(matrix).max():
            raise InputError(f"{requirement}, but differs from its transpose")
        matrices.append(matrix)
    if matrices[0].shape != matrices[1].shape:
        raise InputError(f"S has shape {matrices[0].shape}, but S_star has {matrices[1].shape}")
    return matrices[0], matrices[1]


def parameter_risk(
    S: ArrayLike, S_star: ArrayLike, n: int, lam: float, rho: float, sigma: float
) -> BiasVariance:
    """Return the squared bias and the variance of the test error, from second moments.

    bias² = λₙ²ρ² tr(A⁻¹S*A⁻¹) and variance = (σ²/n) tr(A⁻¹SA⁻¹S*), with A = S + λₙI.

    Parameters
    ----------
    S, S_star : (p, p) or (p,) array
        The features' second moments in the sample and the population, or their diagonals.
    n : int
        The number of inputs.
    lam : float
        The ridge λ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> parameter_risk(S=[1], S_star=[2], n=4, lam=4, rho=1, sigma=1)
    BiasVariance(bias2=0.5, variance=0.125)
    """
    sample, population = _validate_second_moments(S, S_star)
    ridge = np.array([validate_positive("lam", lam)])
    rho, sigma = validate_positive("rho", rho), validate_nonnegative("sigma", sigma)
    risk = compute_parameter_risks(sample, population, validate_integer("n", n), ridge, rho, sigma)
    return BiasVariance(float(risk.bias2[0]), float(risk.variance[0]))


def compute_parameter_risks(
    S: Array,
    S_star: Array,
    n: int,
    lam: Array,
    rho: float,
    sigma: float,
    estimator: SpectralFilter = RIDGE,
) -> Risk:
    """Return `parameter_risk` at each ridge in `lam`, from one eigendecomposition of `S`.

    `estimator` must depend on μ/λ only, as the named ones do.
    """
    spectrum, lam_n = compute_spectrum(S), lam / n
    population_diagonal = np.einsum("ij,ij->j", spectrum.vectors, S_star @ spectrum.vectors).clip(0)
    mu = spectrum.values
    if lam.min() == 0:
        # λ = 0 is accepted only if K has no eigenvalue this small, so these are rounding errors.
        mu = np.where(mu > compute_min_ridge(mu[0]) / 10, mu, 0)
    inverse, shrinkage, complement = estimator.compute_factors(mu, lam_n)
    return Risk(
        rho**2 * complement**2 @ population_diagonal,
        sigma**2 / n * (shrinkage * inverse) @ population_diagonal,
    )


def proposition_bound(
    mu_star: ArrayLike, n: int, lam: float, rho: float, sigma: float, *, sharp: bool = False
) -> float:
    """Return the bound 4(λₙρ² + σ²/n) Σ min(1, μ*ⱼ/λₙ) on the test error, if S* ≼ 2S + λₙI.

    `sharp` gives 2 max(λₙρ², σ²/n) N*. The premise holds if λₙ ≥ `least_lam_n`(S, S*).

    Parameters
    ----------
    mu_star : (p,) array
        The population's eigenvalues.
    n : int
        The number of inputs.
    lam : float
        The ridge λ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.
    sharp : bool
        Whether to give the sharper form.

    Examples
    --------
    >>> proposition_bound([3, 1], n=4, lam=4, rho=1, sigma=2, sharp=True)
    2.5
    """
    scales, spectrum = compute_error_scales(lam, rho, sigma), validate_spectrum("mu_star", mu_star)
    lam_n = validate_positive("lam", lam) / validate_integer("n", n)
    if validate_sharp(sharp):
        return 2 * max(scales) * effective_dimension(spectrum, lam_n) / n
    return 4 * sum(scales) * float(np.minimum(1, spectrum / lam_n).sum()) / n


def least_lam_n(S: ArrayLike, S_star: ArrayLike) -> float:
    """Return the smallest λₙ at which S* ≼ 2S + λₙI: max(0, largest eigenvalue of S* − 2S).

    Parameters
    ----------
    S, S_star : (p, p) or (p,) array
        The features' second moments in the sample and the population, or their diagonals.

    Examples
    --------
    >>> least_lam_n([1, 0.125], [1, 0.5])
    0.25
    """
    sample, population = _validate_second_moments(S, S_star)
    return max(0.0, float(np.linalg.eigvalsh(population - 2 * sample)[-1]))


def condition_failure_bound(n: int, dimension: float, leverage: float) -> float:
    """Bound P(the premise fails) by N* exp(−(1 − ln 2) n/(2L)), for n ≥ 10L independent inputs.

    Parameters
    ----------
    n : int
        The number of inputs.
    dimension : float
        N*, the population's effective dimension at λₙ.
    leverage : float
        Any L with E[‖z‖² zzᵀ] ≼ L E zzᵀ, for z = (S* + λₙI)^(−1/2) φ(x).

    Examples
    --------
    >>> round(condition_failure_bound(500, dimension=5, leverage=10), 4)
    0.0023
    """
    leverage = validate_positive("leverage", leverage)
    if validate_integer("n", n) < 10 * leverage:
        raise InputError(f"n = {n} is below 10L = {10 * leverage:.4g}, where the guarantee starts")
    return min(
        1.0, validate_positive("dimension", dimension) * math.exp(-_CHERNOFF_RATE * n / leverage)
    )


def sufficient_n(dimension: float, leverage: float, delta: float = 0.05) -> int:
    """Return n ≥ L max(10, 6.52 ln(N*/δ)), at which the premise fails with probability ≤ δ.

    Parameters
    ----------
    dimension : float
        N*, the population's effective dimension at λₙ.
    leverage : float
        Any L with E[‖z‖² zzᵀ] ≼ L E zzᵀ, for z = (S* + λₙI)^(−1/2) φ(x).
    delta : float
        The failure probability δ.

    Examples
    --------
    >>> sufficient_n(dimension=5, leverage=10)
    301
    """
    delta = validate_positive("delta", delta)
    if delta >= 1:
        raise InputError(f"delta must be a probability below 1, not {delta:g}")
    multiple = max(10, math.log(validate_positive("dimension", dimension) / delta) / _CHERNOFF_RATE)
    return math.ceil(validate_positive("leverage", leverage) * multiple)


def gaussian_leverage(mu_star: ArrayLike, lam_n: float) -> float:
    """Return L = N* + 2‖M‖ for Gaussian features.

    Parameters
    ----------
    mu_star : (p,) array
        The population's eigenvalues.
    lam_n : float
        λₙ = λ/n.

    Examples
    --------
    >>> gaussian_leverage([3, 1], lam_n=1)
    2.75
    """
    mu, lam_n = validate_spectrum("mu_star", mu_star), validate_positive("lam_n", lam_n)
    return effective_dimension(mu, lam_n) + 2 * float(mu[0] / (mu[0] + lam_n))
