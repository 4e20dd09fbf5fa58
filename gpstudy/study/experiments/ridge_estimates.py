"""Posteriors of f for many data sets at once, when ρ and σ have log-normal priors with log sd 1.

All arrays are in the eigenbasis of K, with one row per replicate. Given λ, the evidence depends on
y through Q = Σ yⱼ² λ/(μⱼ + λ) alone, so a node of the integral over σ costs O(1).
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.spectrum import compute_ridge_filter

# log λ has the prior sd √8. The prior has a mass of 4e-8 beyond 5.5 of them.
_LOG_RIDGE_HALF_WIDTH = 5.5 * np.sqrt(8)
_MAX_LOG_RIDGE_STEP = 0.5
# The nodes of log σ given λ, in sds from its mode. Its right tail is the heavier one.
_SIGMA_NODES = np.arange(-4.0, 7.0)
_NEWTON_STEP_COUNT = 6


class Fit(NamedTuple):
    """KRR at one ridge per replicate: its `mean`, and the posterior `variances` that it implies."""

    mean: Array
    variances: Array


def fit_known_scales(mu: Array, y: Array, lam: Array, sigma: Array) -> Fit:
    """Return the posterior of f if each replicate's `lam` and `sigma` are taken as known."""
    fit_fraction = compute_ridge_filter(mu, lam).fit_fraction
    return Fit(fit_fraction * y, sigma[:, None] ** 2 * fit_fraction)


class RidgePosterior:
    """The posterior of (λ, σ) given each row of `y`, on a grid, and the estimators that use it.

    The priors' medians are the scales of `problem`.
    """

    def __init__(self, problem: TextbookProblem, y: Array) -> None:
        self._problem, self._y = problem, y
        # The Fisher information on log λ is at most n/8, so the step is about its least sd.
        self._stride = int(np.ceil(_MAX_LOG_RIDGE_STEP / (1.25 * np.sqrt(8 / problem.n))))
        step = _MAX_LOG_RIDGE_STEP / self._stride
        self._log_ratios = np.arange(-_LOG_RIDGE_HALF_WIDTH, _LOG_RIDGE_HALF_WIDTH, step)
        self._lam = problem.lam * np.exp(self._log_ratios)
        _, self._fit_fraction, self._residual_fraction = compute_ridge_filter(
            problem.spectrum.values, self._lam
        )
        self._quadratic = y**2 @ self._residual_fraction.T
        self._log_determinant = -np.log(self._residual_fraction).sum(axis=1)
        self._sigma, self._weights = self._build_nodes()
        self._ridge_weights = self._weights.sum(axis=0)

    def _build_nodes(self) -> tuple[Array, Array]:
        """Return σ and the posterior weights, each of shape (σ node, replicate, ridge).

        With u = log(σ/σ₀) and t = log(λ/λ₀), log(ρ/ρ₀) is u − t/2.
        """
        n, t = self._problem.n, self._log_ratios
        q = self._quadratic / self._problem.sigma**2
        mode = np.log(q / n) / 2
        for _ in range(_NEWTON_STEP_COUNT):
            # Newton's method on the log density, which is concave in u.
            scaled = q * np.exp(-2 * mode)
            curvature = 2 * scaled + 2
            mode += ((scaled - n - 2 * mode + t / 2) / curvature).clip(-1, 1)
        sd = curvature**-0.5
        u = mode + sd * _SIGMA_NODES[:, None, None]
        ratio = np.exp(u)
        log_weights = np.log(sd) - self._log_determinant / 2 - t**2 / 8
        log_weights = log_weights - u * (n + u - t / 2) - q / (2 * ratio**2)
        return self._problem.sigma * ratio, special.softmax(log_weights, axis=(0, 2))

    @cached_property
    def _mean_residual_fraction(self) -> Array:
        return self._ridge_weights @ self._residual_fraction

    @property
    def mean(self) -> Array:
        """The posterior mean of f, which is KRR averaged over the posterior of λ."""
        return np.asarray((self._ridge_weights @ self._fit_fraction) * self._y)

    def compute_loss_moments(self) -> tuple[Array, Array]:
        """Return the posterior mean and variance of the in-sample error of `mean`, per replicate.

        The first is the mean posterior variance of f. Given λ and σ, n times the error is
        Σ (dⱼ + √vⱼ Zⱼ)², for the conditional variances v and the offsets d of the conditional mean.
        """
        h, r, mean_r = self._fit_fraction, self._residual_fraction, self._mean_residual_fraction

        def sum_squared_offsets(factors: Array) -> Array:
            squares = self._y**2
            cross_term = (squares * mean_r) @ (factors * r).T
            total = squares @ (factors * r**2).T - 2 * cross_term
            return np.asarray(total + (squares * mean_r**2) @ factors.T).clip(0)

        weighted = self._weights * self._sigma**2
        sigma2, sigma4 = weighted.sum(axis=0), (weighted * self._sigma**2).sum(axis=0)
        offsets, dimension = sum_squared_offsets(np.ones_like(h)), h.sum(axis=1)
        first = (sigma2 * dimension + self._ridge_weights * offsets).sum(axis=1)
        second = (
            sigma4 * (dimension**2 + 2 * (h**2).sum(axis=1))
            + sigma2 * (2 * dimension * offsets + 4 * sum_squared_offsets(h))
            + self._ridge_weights * offsets**2
        ).sum(axis=1)
        return first / self._problem.n, (second - first**2) / self._problem.n**2

    def compute_cdf(self, readout: Array, values: Array) -> Array:
        """Return each replicate's posterior probability that `readout` · f is below `values`."""
        means = (readout * self._y) @ self._fit_fraction.T
        scores = (values[:, None] - means) / np.sqrt(readout**2 @ self._fit_fraction.T)
        return np.asarray((self._weights * special.ndtr(scores / self._sigma)).sum(axis=(0, 2)))

    def fit_empirical_bayes(self) -> Fit:
        """Return KRR at the ridge of greatest marginal likelihood."""
        deviance = self._problem.n * np.log(self._quadratic) + self._log_determinant
        return self._fit_at(deviance.argmin(axis=1))

    def fit_leave_one_out(self) -> Fit:
        """Return KRR at the ridge of least leave-one-out error, among a coarser grid."""
        U, errors = self._problem.spectrum.vectors, []
        squared_vectors = U**2
        for fraction in self._residual_fraction[:: self._stride]:
            residuals = self._y @ (U * fraction / (squared_vectors @ fraction)[:, None]).T
            errors.append(np.einsum("ij,ij->i", residuals, residuals))
        return self._fit_at(self._stride * np.argmin(errors, axis=0))

    def _fit_at(self, indices: RowIndices) -> Fit:
        """Return KRR at the ridges `indices`, with the σ of greatest marginal likelihood there."""
        sigma = np.sqrt(self._quadratic[np.arange(len(indices)), indices] / self._problem.n)
        return fit_known_scales(self._problem.spectrum.values, self._y, self._lam[indices], sigma)
