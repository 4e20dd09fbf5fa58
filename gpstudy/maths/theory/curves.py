"""Learning curves: the mean test error over random designs, from the population spectrum."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from gpstudy.core.errors import InputError
from gpstudy.core.validation import (
    EPS,
    Array,
    validate_finite_array,
    validate_integer,
    validate_positive,
)
from gpstudy.maths.spectrum import compute_ridge_filter
from gpstudy.maths.theory.bounds import (
    BiasVariance,
    Bracket,
    compute_error_scales,
    effective_dimension,
    validate_nonnegative,
    validate_weighted_spectrum,
)


def learning_curve_bounds(
    mu_star: ArrayLike,
    n: int,
    lam: float,
    rho: float,
    sigma: float,
    kernel_max: float,
    *,
    multiplicity: ArrayLike | None = None,
) -> Bracket:
    """Return bounds on the mean test error over independent designs, if k(x, x) ≤ `kernel_max`.

    The upper bound is (1 + B²/λ) max(λρ², σ²) N*/n. The lower bound is σ²N*/n with N* taken
    at λ*: it holds for every ridge, since λ* is optimal. It is also an upper bound on the
    in-sample error against f at λ*.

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
    kernel_max : float
        B², a bound on k(x, x).
    multiplicity : array, optional
        How often each eigenvalue counts. The default is once.

    Examples
    --------
    >>> learning_curve_bounds([3, 1], n=4, lam=4, rho=1, sigma=2, kernel_max=4)
    Bracket(lower=1.25, upper=2.5)
    """
    mu, counts = validate_weighted_spectrum("mu_star", mu_star, multiplicity)
    n, lam = validate_integer("n", n), validate_positive("lam", lam)
    rho, sigma = validate_positive("rho", rho), validate_nonnegative("sigma", sigma)
    optimal_ridge = (sigma / rho) ** 2 / n
    optimal_dimension = effective_dimension(mu, optimal_ridge, multiplicity=counts) if sigma else 0
    dimension = effective_dimension(mu, lam / n, multiplicity=counts)
    inflation = 1 + validate_positive("kernel_max", kernel_max) / lam
    return Bracket(
        sigma**2 * optimal_dimension / n,
        inflation * max(compute_error_scales(lam, rho, sigma)) * dimension / n,
    )


def risk_floor(
    mu_star: ArrayLike, n: int, rho: float, *, multiplicity: ArrayLike | None = None
) -> float:
    """Return ρ² Σ_{j>n} μ*ⱼ, a lower bound on the test error of any design of n inputs.

    Parameters
    ----------
    mu_star : (p,) array
        The population's eigenvalues.
    n : int
        The number of inputs.
    rho : float
        The standard deviation of the prior.
    multiplicity : array, optional
        How often each eigenvalue counts. The default is once.

    Examples
    --------
    >>> risk_floor([1, 0.5, 0.25], n=1, rho=2)
    3.0
    """
    mu, counts = validate_weighted_spectrum("mu_star", mu_star, multiplicity)
    beyond_n = (counts.cumsum() - validate_integer("n", n, 0)).clip(0, counts)
    return validate_positive("rho", rho) ** 2 * float(beyond_n @ mu)


def eigenlearning(
    mu_star: ArrayLike,
    n: ArrayLike,
    lam: float,
    rho: float,
    sigma: float,
    *,
    multiplicity: ArrayLike | None = None,
    coefficients: ArrayLike | None = None,
) -> float | Array:
    """Approximate the mean test error. The approximation has no error bound.

    With lⱼ = μ*ⱼ/(μ*ⱼ + κ), κ from n = Σ lⱼ + λ/κ, and γ = Σ lⱼ²/n, it is
    (Σ vⱼ²(1 − lⱼ)² + σ²γ)/(1 − γ) for a target with the coefficients vⱼ.

    Parameters
    ----------
    mu_star : (p,) array
        The population's eigenvalues.
    n : int or array of int
        The number of inputs. An array gives an array.
    lam : float
        The ridge λ, which may be 0.
    rho, sigma : float
        The standard deviations of the prior and of the noise.
    multiplicity : array, optional
        How often each eigenvalue counts, with its coefficient. The default is once.
    coefficients : (p,) array, optional
        vⱼ, along eigenfunctions of mean square 1. The default is the prior's vⱼ² = ρ²μ*ⱼ.

    Examples
    --------
    >>> round(eigenlearning([1, 0.5, 0.25], n=10, lam=1, rho=1, sigma=1), 4)
    0.3046
    >>> eigenlearning([1, 0.5], [1, 10], 1, rho=1, sigma=1, coefficients=[0, 2]).round(2)
    array([3.2 , 0.35])
    """
    mu, counts = validate_weighted_spectrum("mu_star", mu_star, multiplicity)
    squared_coefficients = validate_positive("rho", rho) ** 2 * mu
    if coefficients is not None:
        order = np.argsort(-validate_finite_array("mu_star", mu_star).ravel(), kind="stable")
        coefficient_array = np.atleast_1d(validate_finite_array("coefficients", coefficients))
        if coefficient_array.shape != mu.shape:
            raise InputError(
                f"coefficients must hold {len(mu)} numbers, one per value of mu_star, "
                f"but has shape {coefficient_array.shape}"
            )
        squared_coefficients = np.square(coefficient_array[order])
    if validate_finite_array("n", n).ndim > 1:
        raise InputError(f"n must be an integer or a sequence of them, but has shape {np.shape(n)}")
    lam, noise_variance = (
        validate_nonnegative("lam", lam),
        validate_nonnegative("sigma", sigma) ** 2,
    )
    errors = []
    for size in np.atleast_1d(n).tolist():
        kappa = solve_effective_ridge(mu, counts, validate_integer("n", size), lam)
        _, (shrinkage,), (complement,) = compute_ridge_filter(mu, np.array([kappa]))
        if kappa == 0:
            shrinkage = shrinkage.round()  # μ·(1/μ) can round to below 1.
        gamma = counts @ shrinkage**2 / size
        total = (counts * squared_coefficients) @ complement**2 + noise_variance * gamma
        # At λ = 0 and n = rank, γ = 1. The fit is then exact if y has no unlearnable part.
        at_peak = math.inf if total > 0 else 0.0
        errors.append(float(total / (1 - gamma)) if gamma < 1 else at_peak)
    return np.array(errors) if np.ndim(n) else errors[0]


def solve_effective_ridge(mu: Array, counts: Array, n: int, lam: float) -> float:
    """Solve n = Σ μ*ⱼ/(μ*ⱼ + κ) + λ/κ for κ."""
    if lam == 0 and n >= counts @ (mu > 0):
        return 0.0

    def compute_residual(log_kappa: float) -> float:
        kappa = np.exp(log_kappa)
        return float(counts @ (mu / (mu + kappa)) + lam / kappa - n)

    lower = np.log(lam / n) - 1 if lam else np.log(mu[mu > 0].min() * EPS)
    upper = np.log((lam + counts @ mu) / n) + 1
    return float(np.exp(optimize.brentq(compute_residual, lower, upper)))


def double_descent_risk(n: int, p: int, rho: float, sigma: float) -> BiasVariance:
    """Return the mean test error at λ = 0, for x ~ N(0, I) and k(x, x′) = x·x′/p.

    bias² = ρ² max(0, 1 − n/p) and variance = σ² min(n, p)/(|n − p| − 1). The variance is infinite
    where |n − p| ≤ 1, unless σ = 0.

    Parameters
    ----------
    n, p : int
        The numbers of rows and of input columns.
    rho, sigma : float
        The standard deviations of the prior and of the noise.

    Examples
    --------
    >>> double_descent_risk(n=5, p=10, rho=1, sigma=1)
    BiasVariance(bias2=0.5, variance=1.25)
    """
    gap = abs(validate_integer("n", n) - validate_integer("p", p))
    noise_variance = validate_nonnegative("sigma", sigma) ** 2
    at_peak = math.inf if noise_variance else 0.0
    variance = noise_variance * min(n, p) / (gap - 1) if gap > 1 else at_peak
    return BiasVariance(validate_positive("rho", rho) ** 2 * max(0.0, 1 - n / p), variance)


def compute_variance_sd(n: int, p: int, sigma: float) -> float:
    """Return the sd over designs of the variance in `double_descent_risk`, for |n − p| > 3.

    That variance is σ² times the trace of an inverse Wishart matrix.
    """
    gap = abs(n - p)
    return sigma**2 * math.sqrt(2 * min(n, p) * (max(n, p) - 1) / (gap * (gap - 3))) / (gap - 1)
