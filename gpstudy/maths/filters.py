"""Spectral filters: the estimators f̂ = g(K)y, which predict kₓᵀg(K)K⁺y at x.

Each has one regularisation parameter λ. For the named ones, λ = 0 is the least-norm fit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from gpstudy.core.errors import InputError
from gpstudy.core.name_lookup import resolve_name
from gpstudy.core.validation import EPS, Array, make_read_only, validate_finite_array
from gpstudy.maths.spectrum import FilterFactors, compute_ridge_filter

type FilterFunction = Callable[[Array, float], ArrayLike]
type Estimator = str | FilterFunction

# Smaller values of 1 − g are set to 0, since the variance of a loss takes their fourth power.
_MIN_RESIDUAL_FRACTION = EPS**2
# The rounding error of an eigenvalue, relative to the largest.
_EIGENVALUE_ROUNDING = 32 * EPS


@dataclass(frozen=True)
class SpectralFilter:
    """An estimator f̂ = g(K)y.

    Attributes
    ----------
    name, label, formula : str
        The value of `estimator`, the name in a report, and g(μ) as text.
    compute_factors : function
        From eigenvalues and ridges to their `FilterFactors`.
    qualification : float
        The order q of 1 − g(μ) ~ (λ/μ)^q as λ → 0. The bias falls no faster than λ^q.
    """

    name: str
    label: str
    formula: str
    compute_factors: Callable[[Array, Array], FilterFactors]
    qualification: float


def _compute_iterated_ridge(mu: Array, lam: Array) -> FilterFactors:
    inverse, fit, residual = compute_ridge_filter(mu, lam)
    return FilterFactors(inverse * (1 + residual), fit * (1 + residual), residual**2)


def _compute_gradient_flow(mu: Array, lam: Array) -> FilterFactors:
    factors, is_positive = compute_ridge_filter(mu, lam), lam > 0  # Both agree at λ = 0.
    ridges = lam[is_positive, None]
    residual = np.exp(-mu / ridges)
    factors.inverse[is_positive] = special.exprel(-mu / ridges) / ridges
    factors.fit_fraction[is_positive] = -np.expm1(-mu / ridges)
    factors.residual_fraction[is_positive] = residual * (residual >= _MIN_RESIDUAL_FRACTION)
    return factors


def _compute_principal_components(mu: Array, lam: Array) -> FilterFactors:
    # An eigenvalue that equals λ is kept whatever the sign of its rounding error.
    is_kept = (mu > 0) & (mu >= lam[:, None] - _EIGENVALUE_ROUNDING * mu.max())
    return _build_factors(mu, is_kept.astype(float))


def _build_factors(mu: Array, fit_fraction: Array) -> FilterFactors:
    inverse = np.divide(fit_fraction, mu, out=np.zeros_like(fit_fraction), where=mu > 0)
    return FilterFactors(inverse, fit_fraction, 1 - fit_fraction)


RIDGE = SpectralFilter("ridge", "ridge", "μ/(μ + λ)", compute_ridge_filter, 1)
FILTERS = {
    spectral_filter.name: spectral_filter
    for spectral_filter in (
        RIDGE,
        SpectralFilter(
            "iterated-ridge", "iterated ridge", "1 − (λ/(μ + λ))²", _compute_iterated_ridge, 2
        ),
        SpectralFilter(
            "gradient-flow", "gradient flow", "1 − exp(−μ/λ)", _compute_gradient_flow, math.inf
        ),
        SpectralFilter(
            "principal-components",
            "principal components",
            "1 if μ ≥ λ, else 0",
            _compute_principal_components,
            math.inf,
        ),
    )
}


def find_filter(name: str) -> SpectralFilter:
    """Return the entry of `FILTERS` for `name`, in any letter case."""
    if not isinstance(name, str):
        raise InputError(f"estimator: expected one of {', '.join(FILTERS)}, got {name!r}")
    return FILTERS[resolve_name("estimator", name, FILTERS)]


def validate_estimator(estimator: Estimator) -> SpectralFilter:
    """Return the filter for a name in `FILTERS`, or for a function g(mu, lam)."""
    if callable(estimator):
        return SpectralFilter("g(mu, lam)", "g", "g(μ, λ)", partial(_apply, estimator), math.nan)
    if not isinstance(estimator, str):
        raise InputError(
            f"estimator: expected one of {', '.join(FILTERS)}, or a function g(mu, lam), "
            f"got a {type(estimator).__name__}"
        )
    return find_filter(estimator)


def _apply(function: FilterFunction, mu: Array, lam: Array) -> FilterFactors:
    """Return the factors of a user's `function`, which is called once per ridge."""
    return _build_factors(mu, np.array([_evaluate_filter(function, mu, float(x)) for x in lam]))


def _evaluate_filter(function: FilterFunction, mu: Array, lam: float) -> Array:
    name = f"estimator(mu, lam={lam:.3g})"
    try:
        with np.errstate(all="ignore"):
            result = function(make_read_only(mu), lam)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"{name} fails on an array mu of shape {mu.shape}: {reason}") from error
    values = validate_finite_array(f"{name} for mu from {mu.min():.3g} to {mu.max():.3g}", result)
    if values.shape not in ((), mu.shape):
        raise InputError(
            f"{name}: expected one value per eigenvalue, shape {mu.shape}, got {values.shape}"
        )
    return np.broadcast_to(values, mu.shape)
