"""Eigenvalues n j^−α on a grid, and a truth whose squared coefficients are ρ²j^−β.

Everything is written in J = (n/λ)^(1/α), the index past which KRR's shrinkage factor is below ½.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_array_size
from gpstudy.core.validation import Array, validate_integer, validate_positive
from gpstudy.maths.filters import find_filter
from gpstudy.maths.theory.bounds import BiasVariance, validate_nonnegative


class RateExponents(NamedTuple):
    """Exponents of n: of the error at the optimal ridge, and of its two terms at a fixed ridge."""

    best: float
    bias2: float
    variance: float

    @property
    def fixed(self) -> float:
        """The exponent of the error at a fixed ridge, which is that of its slower term."""
        return max(self.bias2, self.variance)


def source_capacity_rates(alpha: float, beta: float, estimator: str = "ridge") -> RateExponents:
    """Return the exponents of n at which the error decreases.

    With s = min(β − 1, 2α), they are −s/(s + 1) at the optimal ridge, and −s/α for the squared bias
    and 1/α − 1 for the variance at a fixed ridge.

    Parameters
    ----------
    alpha, beta : float
        The exponents of the eigenvalues and of the truth's squared coefficients, both above 1.
    estimator : str
        A name that `expected_risk` takes. For "iterated-ridge", s = min(β − 1, 4α). For
        "gradient-flow" and "principal-components", s = β − 1.

    Examples
    --------
    >>> source_capacity_rates(alpha=2, beta=4)
    RateExponents(best=-0.75, bias2=-1.5, variance=-0.5)
    """
    max_exponent = 2 * find_filter(estimator).qualification * _validate_exponent("alpha", alpha)
    s = min(_validate_exponent("beta", beta) - 1, max_exponent)
    return RateExponents(-s / (s + 1), -s / alpha, 1 / alpha - 1)


def source_capacity_risk(
    n: int, alpha: float, beta: float, lam: float, rho: float, sigma: float
) -> BiasVariance:
    """Return the squared bias and the variance of the in-sample error against f on the grid.

    They are ρ² Σ j^−β (1 − tⱼ)² and (σ²/n) Σ tⱼ², for tⱼ = μⱼ/(μⱼ + λ).

    Parameters
    ----------
    n : int
        The number of inputs, and of terms.
    alpha, beta : float
        The exponents of the eigenvalues and of the truth's squared coefficients, both above 1.
    lam : float
        The ridge λ.
    rho, sigma : float
        The scale of the truth, and the standard deviation of the noise.

    Examples
    --------
    >>> [round(part, 6) for part in source_capacity_risk(1, 2, 4, lam=1, rho=2, sigma=1)]
    [1.0, 0.25]
    """
    alpha, beta = _validate_exponent("alpha", alpha), _validate_exponent("beta", beta)
    n = validate_integer("n", n)
    rho, sigma = validate_positive("rho", rho), validate_nonnegative("sigma", sigma)
    grid = SourceCapacityGrid(n, alpha, beta, rho, sigma)
    require_array_size(4 * n, "n")
    return grid.compute_risk(grid.compute_log_cutoff(validate_positive("lam", lam)))


@dataclass(frozen=True)
class SourceCapacityGrid:
    """The exact error, its leading terms in J, and a bound on their remainder."""

    n: int
    alpha: float
    beta: float
    rho: float
    sigma: float

    @cached_property
    def _log_index(self) -> Array:
        return np.log(np.arange(1.0, self.n + 1))

    @cached_property
    def _coefficients(self) -> Array:
        return np.exp(-self.beta * self._log_index)

    def compute_log_cutoff(self, lam: float) -> float:
        return math.log(self.n / lam) / self.alpha

    def compute_risk(self, log_cutoff: float) -> BiasVariance:
        odds = np.exp((self.alpha * (self._log_index - log_cutoff)).clip(max=700))
        shrinkage = 1 / (1 + odds)
        complement = odds * shrinkage
        bias2 = self.rho**2 * (complement * complement) @ self._coefficients
        return BiasVariance(float(bias2), float(self.sigma**2 * (shrinkage @ shrinkage) / self.n))

    def find_best_log_cutoff(self) -> float:
        """Return the log J of minimal error. It is at least as good as the leading terms' J."""
        bounds = (-30 / self.alpha, math.log(self.n) + 30 / self.alpha)
        result = optimize.minimize_scalar(
            lambda x: math.log(sum(self.compute_risk(x))),
            bounds=bounds,
            options={"xatol": 1e-2 / self.alpha},
        )
        if not self.has_power_law:
            return float(result.x)
        return min(
            float(result.x), self.find_leading_log_cutoff(), key=lambda x: sum(self.compute_risk(x))
        )

    @property
    def has_power_law(self) -> bool:
        """Whether the error is a power of J. At β = 2α + 1, the bias has a factor log J."""
        return not math.isclose(self.beta, 2 * self.alpha + 1)

    @property
    def _leading_terms(self) -> tuple[float, float, float]:
        """s, B and V in bias² ≈ B J^−s and variance ≈ V J."""
        alpha, excess = self.alpha, self.beta - 2 * self.alpha
        variance = self.sigma**2 / self.n * special.beta(1 / alpha, 2 - 1 / alpha) / alpha
        if excess > 1:
            return 2 * alpha, self.rho**2 * special.zeta(excess), variance
        s = self.beta - 1
        return s, self.rho**2 * special.beta(s / alpha, 2 - s / alpha) / alpha, variance

    def compute_leading_risk(self, log_cutoff: float) -> Array:
        s, bias2, variance = self._leading_terms
        return np.array([bias2 * np.exp(-s * log_cutoff), variance * np.exp(log_cutoff)])

    def find_leading_log_cutoff(self) -> float:
        s, bias2, variance = self._leading_terms
        return math.log(s * bias2 / variance) / (s + 1)

    def bound_remainder(self, log_cutoff: float) -> float:
        """Bound the difference between the exact and the leading risk, over both terms.

        The sum of a unimodal function differs from its integral by at most its maximum.
        """
        alpha, beta, n, J = self.alpha, self.beta, self.n, np.exp(log_cutoff)
        variance = 1 + n * (J / n) ** (2 * alpha) / (2 * alpha - 1)
        excess = beta - 2 * alpha
        if excess <= 0:
            bias2 = J**-beta
        elif excess < 1:
            bias2 = J ** (-2 * alpha) / (1 - excess)
        else:
            # 1 − (1 + x)⁻² ≤ (2x)^θ for any θ in [0, 1].
            theta = min(1, (excess - 1) / (2 * alpha))
            bias2 = 2**theta * special.zeta(excess - theta * alpha) * J ** (-(2 + theta) * alpha)
        bias2 += n ** (1 - beta) / (beta - 1)
        return float(self.rho**2 * bias2 + self.sigma**2 / n * variance)


def _validate_exponent(name: str, value: float) -> float:
    if (exponent := validate_positive(name, value)) <= 1:
        raise InputError(f"{name} must exceed 1, not {exponent:g}")
    return exponent
