"""The normal distribution of function values, and the distribution of its mean squared norm."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from gpstudy.core.validation import Array
from gpstudy.maths.filters import RIDGE, SpectralFilter

type RowIndices = NDArray[np.intp]

# Up to this many inputs, a `JointNormal` holds the covariance of every pair.
MAX_ALL_PAIRS_ROWS = 2500
_SAMPLED_ROWS = 64


class Marginals(NamedTuple):
    """The mean and standard deviation of f at each of some inputs."""

    mean: Array
    sd: Array

    @property
    def is_fixed(self) -> NDArray[np.bool_]:
        """Whether the kernel fixes f at each input, as a linear kernel does at the origin."""
        return np.asarray(self.sd <= 1e-7 * self.sd.max())

    @property
    def scale(self) -> Array:
        """The standard deviations, with their median substituted where f is fixed."""
        free_sds = self.sd[~self.is_fixed]
        return np.where(self.is_fixed, np.median(free_sds) if len(free_sds) else 1.0, self.sd)


class JointNormal(NamedTuple):
    """The marginals at every input, and the covariance among the rows `select_paired_rows(n)`."""

    marginals: Marginals
    covariance: Array

    @classmethod
    def from_loadings(cls, mean: Array, loadings: Array) -> "JointNormal":
        """Return the distribution of `mean` + `loadings` @ z, for standard normal z."""
        sd = np.sqrt(np.einsum("ij,ij->i", loadings, loadings))
        paired = loadings[select_paired_rows(len(mean))]
        return cls(Marginals(mean, sd), paired @ paired.T)

    @classmethod
    def from_covariance(cls, mean: Array, covariance: Array) -> "JointNormal":
        rows = select_paired_rows(len(mean))
        sd = np.sqrt(covariance.diagonal().clip(0))
        return cls(Marginals(mean, sd), covariance[np.ix_(rows, rows)])

    @property
    def correlation(self) -> Array:
        unit = self.marginals.scale[select_paired_rows(len(self.marginals.mean))]
        return self.covariance / unit / unit[:, None]


def select_paired_rows(n: int) -> RowIndices:
    return np.arange(n) if n <= MAX_ALL_PAIRS_ROWS else sample_row_indices(n, _SAMPLED_ROWS)


def sample_row_indices(n: int, max_count: int) -> RowIndices:
    """Return up to `max_count` indices, in adjacent pairs, since those are often close in X."""
    if n <= max_count:
        return np.arange(n)
    pair_starts = np.random.default_rng(0).choice(n - 1, max_count // 2, replace=False)
    return np.union1d(pair_starts, pair_starts + 1)


class MeanDistribution(Protocol):
    """The distribution of a Monte Carlo mean, as a hypothesis test uses it."""

    @property
    def mean(self) -> float: ...

    @property
    def sd(self) -> float: ...

    def compute_interval(self, level: float) -> tuple[float, float]:
        """Return an interval that excludes the mean with probability at most `level`."""


@dataclass(frozen=True)
class SquaredNorm:
    """The distribution of the mean of `count` copies of Σ (bⱼ + √wⱼ Zⱼ)², for Zⱼ ~ N(0, 1).

    `weights` holds wⱼ and `shifts` holds bⱼ².
    """

    weights: Array
    shifts: Array
    count: int

    @classmethod
    def from_weights(cls, weights: Array, count: int) -> "SquaredNorm":
        """Return the distribution with every bⱼ zero."""
        return cls(weights, np.zeros_like(weights), count)

    @property
    def mean(self) -> float:
        return float(self.weights.sum() + self.shifts.sum())

    @property
    def sd(self) -> float:
        variance = 2 * self.weights @ self.weights + 4 * self.weights @ self.shifts
        return float(np.sqrt(variance / self.count))

    def compute_interval(self, level: float) -> tuple[float, float]:
        """Return the interval with probability `level`/2 in each tail."""
        if self.sd == 0:
            return self.mean, self.mean
        z = float(stats.norm.isf(level / 2))
        return self._compute_quantile(-z), self._compute_quantile(z)

    def _compute_quantile(self, z: float) -> float:
        # The saddlepoint t lies below the pole 1/(2 max w). Its coordinate s spans the line.
        pole = 0.5 / self.weights.max()

        def evaluate(s: float) -> tuple[float, float]:
            return self._evaluate_saddlepoint(-pole * np.expm1(-s))

        near = np.sign(z) * min(1e-1 / (self.sd * self.count * pole), 1e-1)
        far = 2 * near
        while abs(evaluate(far)[1]) < abs(z):
            far *= 2
        if abs(evaluate(near)[1]) >= abs(z):
            return evaluate(near)[0]
        return evaluate(optimize.brentq(lambda s: evaluate(s)[1] - z, near, far, xtol=1e-300))[0]

    def _evaluate_saddlepoint(self, t: float) -> tuple[float, float]:
        """Return the value whose saddlepoint is t, and its normal score r* (Barndorff-Nielsen)."""
        w, b2 = self.weights, self.shifts
        tilt = 1 / (1 - 2 * t * w)
        value = tilt @ w + tilt**2 @ b2
        curvature = 2 * tilt**2 @ w**2 + 4 * tilt**3 @ (w * b2)
        rate = (t * w * tilt + np.log1p(-2 * t * w) / 2 + 2 * t**2 * w * b2 * tilt**2).sum()
        root = np.sign(t) * np.sqrt(2 * self.count * rate)
        return float(value), float(root + np.log(t * np.sqrt(self.count * curvature) / root) / root)


@dataclass(frozen=True)
class BoundedSquaredNorm:
    """The mean of `count` copies of Σ wⱼZⱼ², knowing only Σ wⱼ and a bound on the largest wⱼ.

    Its cumulant generating function is at most that of the χ² whose weights all reach the bound.
    So that χ²'s Chernoff bounds hold for it, and its `sd` is an upper bound.
    """

    mean: float
    largest_weight: float
    count: int

    @property
    def degrees_of_freedom(self) -> float:
        return self.count * max(self.mean / self.largest_weight, 1)

    @property
    def sd(self) -> float:
        return float(self.mean * np.sqrt(2 / self.degrees_of_freedom))

    def compute_interval(self, level: float) -> tuple[float, float]:
        # With k degrees of freedom, the tail past eᵗ times the mean is below exp(−k(eᵗ − 1 − t)/2).
        rate = 2 * np.log(2 / level) / self.degrees_of_freedom
        low = optimize.brentq(lambda t: np.expm1(t) - t - rate, -2 - rate, 0)
        high = optimize.brentq(lambda t: np.expm1(t) - t - rate, 0, 2 + np.log1p(rate))
        return self.mean * np.exp(low), self.mean * np.exp(high)


def compute_training_loss_distribution(
    mu: Array,
    lam: float,
    rho: float,
    sigma: float,
    replicates: int,
    estimator: SpectralFilter = RIDGE,
) -> SquaredNorm:
    """Return the distribution of the mean in-sample loss against f under the prior.

    Its weights are wⱼ = (ρ²μⱼ(1 − g(μⱼ))² + σ²g(μⱼ)²)/n.
    """
    _, (fit_fraction,), (residual_fraction,) = estimator.compute_factors(mu, np.array([lam]))
    weights = ((residual_fraction * rho) ** 2 * mu + (sigma * fit_fraction) ** 2) / len(mu)
    return SquaredNorm.from_weights(weights, replicates)
