"""The in-sample error against f for spectra that decay as a power law.

The `power_law` functions take μⱼ = n j^−α. The `matern` functions take a Matérn kernel on [0, 1],
whose spectrum decays with α = 2ν + 1. At σ = 0, KRR at λ* interpolates f, so its error is 0.
"""

import math

import numpy as np
from scipy import integrate, special

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import validate_integer, validate_positive
from gpstudy.maths.kernels.power_law import validate_summable_exponent
from gpstudy.maths.risk import compute_prior_risk
from gpstudy.maths.theory.bounds import Bracket, compute_error_scales, validate_nonnegative


def power_law_risk(
    n: int, alpha: float, rho: float, sigma: float, lam: float | None = None
) -> float:
    """Return the exact expected in-sample error against f, for μⱼ = n j^−α.

    Parameters
    ----------
    n : int
        The number of inputs.
    alpha : float
        The exponent α.
    rho, sigma : float
        The standard deviations of the prior and of the noise.
    lam : float, optional
        The ridge λ. The default is λ* = σ²/ρ².

    Examples
    --------
    >>> round(power_law_risk(100, alpha=2, rho=1, sigma=1), 4)
    0.1422
    """
    n, alpha = validate_integer("n", n), validate_positive("alpha", alpha)
    rho, sigma = validate_positive("rho", rho), validate_nonnegative("sigma", sigma)
    ridge = _resolve_ridge(lam, rho, sigma)
    spectra = (
        n * np.arange(j.start + 1.0, j.stop + 1) ** -alpha for j in split_into_blocks(n, 1, 2**15)
    )
    return sum(
        float(compute_prior_risk(mu, np.array([ridge]), rho, sigma, n).total[0]) for mu in spectra
    )


def power_law_bound(
    n: int, alpha: float, rho: float, sigma: float, lam: float | None = None
) -> float:
    """Return the bound R ≤ ((λρ² + σ²)/n) Jα/(α − 1) with J = (n/λ)^(1/α), for α > 1.

    Without `lam`, the bound at λ*, which is half as large:
    (α/(α − 1)) n^(1/α − 1) (σ²)^(1 − 1/α) (ρ²)^(1/α).

    Parameters
    ----------
    n : int
        The number of inputs.
    alpha : float
        The exponent α.
    rho, sigma : float
        The standard deviations of the prior and of the noise.
    lam : float, optional
        The ridge λ. The default is λ* = σ²/ρ².

    Examples
    --------
    >>> round(power_law_bound(100, alpha=2, rho=1, sigma=1), 4)
    0.2
    """
    alpha, sigma = validate_summable_exponent(alpha), validate_nonnegative("sigma", sigma)
    ridge = _resolve_ridge(lam, rho, sigma)
    scale = sigma**2 if lam is None else sum(compute_error_scales(ridge, rho, sigma))
    cutoff = _compute_cutoff(n, alpha, ridge)
    return scale * cutoff / n * alpha / (alpha - 1) if scale else 0.0


def power_law_bracket(n: int, alpha: float, rho: float, sigma: float) -> Bracket:
    """Return the bounds on R from CJ − T(n) − 1 ≤ nR(λ*)/σ² ≤ CJ − T(n), C = (π/α)/sin(π/α).

    Parameters
    ----------
    n : int
        The number of inputs.
    alpha : float
        The exponent α.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> [round(end, 4) for end in power_law_bracket(100, alpha=2, rho=1, sigma=1)]
    [0.1371, 0.1471]
    """
    alpha, sigma = validate_summable_exponent(alpha), validate_nonnegative("sigma", sigma)
    cutoff = _compute_cutoff(n, alpha, _resolve_ridge(None, rho, sigma))
    if sigma == 0:
        return Bracket(0.0, 0.0)
    dimension = _compute_full_integral(alpha, cutoff) - _compute_tail_integral(n, alpha, cutoff)
    return Bracket(sigma**2 * (dimension - 1) / n, sigma**2 * dimension / n)


def power_law_correction(n: int, alpha: float, rho: float, sigma: float) -> float:
    """Return σ²(½ + T(n + ½))/n. Added to R(λ*), it gives the slope 1/α − 1 at finite n.

    Parameters
    ----------
    n : int
        The number of inputs.
    alpha : float
        The exponent α.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> round(power_law_correction(100, alpha=2, rho=1, sigma=1), 4)
    0.0149
    """
    alpha, sigma = validate_summable_exponent(alpha), validate_nonnegative("sigma", sigma)
    cutoff = _compute_cutoff(n, alpha, _resolve_ridge(None, rho, sigma))
    if sigma == 0:
        return 0.0
    return sigma**2 * (0.5 + _compute_tail_integral(n + 0.5, alpha, cutoff)) / n


def bound_correction_error(n: int, alpha: float, rho: float, sigma: float) -> float:
    """Bound the relative difference between the corrected risk and σ²CJ/n.

    The trapezoid rule on g(u) = 1/(1 + (u/J)^α) errs by at most an eighth of the variation of
    g′, which is twice its maximal slope. The last half step adds at most the same error.
    """
    cutoff = _compute_cutoff(n, alpha, _resolve_ridge(None, rho, sigma))
    inflection = (alpha - 1) / (alpha + 1)
    max_slope = alpha / cutoff * inflection ** (1 - 1 / alpha) / (1 + inflection) ** 2
    return float(max_slope / 2 / _compute_full_integral(alpha, cutoff))


def _resolve_ridge(lam: float | None, rho: float, sigma: float) -> float:
    """Return `lam`, or λ* = σ²/ρ² if it is None."""
    optimal = (validate_nonnegative("sigma", sigma) / validate_positive("rho", rho)) ** 2
    return optimal if lam is None else validate_positive("lam", lam)


def _compute_cutoff(n: int, alpha: float, lam: float) -> float:
    """Return J = (n/λ)^(1/α), the index at which μⱼ = λ."""
    n = validate_integer("n", n)
    return float((n / lam) ** (1 / alpha)) if lam else math.inf


def _compute_full_integral(alpha: float, cutoff: float) -> float:
    """Return CJ, the integral of 1/(1 + (v/J)^α) over v > 0."""
    return float(cutoff / np.sinc(1 / alpha))


def _compute_tail_integral(u: float, alpha: float, cutoff: float) -> float:
    """Return T(u), the integral of 1/(1 + (v/J)^α) over v > u."""
    q = (cutoff / u) ** alpha
    return float(u * q / (alpha - 1) * special.hyp2f1(1, 1 - 1 / alpha, 2 - 1 / alpha, -q))


def matern_risk(n: int, nu: float, lengthscale: float, rho: float, sigma: float) -> float:
    """Return R(λ*) ≈ (1/2π) ∫ S/(1 + nS/σ²) dω, for n uniform inputs on [0, 1].

    S(ω) = c(a² + ω²)^−(ν + ½) is the spectral density. The formula ignores the boundary and the
    spacing of the inputs, so it needs 1 ≪ N ≪ n.

    Parameters
    ----------
    n : int
        The number of inputs.
    nu, lengthscale : float
        The kernel's smoothness ν and length ℓ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> round(matern_risk(1000, nu=0.5, lengthscale=1, rho=1, sigma=1), 4)
    0.0224
    """
    alpha, a, log_max_ratio = _compute_matern_parameters(n, nu, lengthscale, rho, sigma)
    if math.isinf(log_max_ratio):
        return 0.0

    def compute_integrand(log_u: float) -> float:
        """Return the shrinkage factor nS/(σ² + nS) at ω = au, times du/d log u."""
        log_ratio = log_max_ratio + alpha / 2 * special.log_expit(-2 * log_u)
        return math.exp(log_u + special.log_expit(log_ratio) - min(log_max_ratio, 0))

    log_cutoff = max(log_max_ratio, 0) / alpha
    intervals = [(-math.inf, log_cutoff), (log_cutoff, math.inf)]
    total = sum(
        integrate.quad(compute_integrand, lower, upper, epsabs=0, epsrel=1e-11, limit=200)[0]
        for lower, upper in intervals
    )
    return float(sigma**2 / n * a / math.pi * total * math.exp(min(log_max_ratio, 0)))


def matern_asymptote(n: int, nu: float, lengthscale: float, rho: float, sigma: float) -> float:
    """Return the limit of `matern_risk`: (σ²/n)(nc/σ²)^(1/α)/(α sin(π/α)), with α = 2ν + 1.

    Parameters
    ----------
    n : int
        The number of inputs.
    nu, lengthscale : float
        The kernel's smoothness ν and length ℓ.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> round(matern_asymptote(200, nu=0.5, lengthscale=1, rho=1, sigma=1), 6)
    0.05
    """
    alpha, a, log_max_ratio = _compute_matern_parameters(n, nu, lengthscale, rho, sigma)
    if math.isinf(log_max_ratio):
        return 0.0
    return sigma**2 / n * a * math.exp(log_max_ratio / alpha) / (alpha * math.sin(math.pi / alpha))


def _compute_matern_parameters(
    n: int, nu: float, lengthscale: float, rho: float, sigma: float
) -> tuple[float, float, float]:
    """Return α = 2ν + 1, a = √(2ν)/ℓ, and the logarithm of nS(0)/σ²."""
    nu = validate_positive("nu", nu)
    a = math.sqrt(2 * nu) / validate_positive("lengthscale", lengthscale)
    n = validate_integer("n", n)
    ridge = _resolve_ridge(None, rho, sigma)
    signal_to_noise = n / ridge if ridge else math.inf
    log_shape = math.log(2 * math.sqrt(math.pi) / a) + math.lgamma(nu + 0.5) - math.lgamma(nu)
    return 2 * nu + 1, a, math.log(signal_to_noise) + log_shape
