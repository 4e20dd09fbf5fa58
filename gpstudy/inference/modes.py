"""The modes of the hyperparameters' log posterior, and their Laplace approximations.

There are few hyperparameters, so derivatives are finite differences.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.spatial.distance import cdist

from gpstudy.core.validation import Array
from gpstudy.inference.hyperparameters import HyperparameterPrior

# From rows of unconstrained points to their log densities.
type LogDensity = Callable[[Array], Array]

# The drop in log density at the finite-difference step, which is a fifth of an sd.
_TARGET_DROP = 0.02


class LaplaceApproximation(NamedTuple):
    mode: Array
    log_density: float
    covariance: Array

    @property
    def log_mass(self) -> float:
        return float(self.log_density + np.linalg.slogdet(2 * np.pi * self.covariance)[1] / 2)


def find_modes(
    density: LogDensity, prior: HyperparameterPrior, rng: np.random.Generator, max_starts: int
) -> list[LaplaceApproximation]:
    """Return the distinct modes from up to `max_starts` optimizations, by decreasing mass.

    The list is empty if `density` is not finite at any trial point.
    """
    start, scale = prior.start, estimate_prior_scale(prior)
    count = 10 * max_starts * len(start)
    offsets = np.vstack([0 * start, 1.5 * rng.standard_normal((count, len(start)))])
    log_densities = density(start + scale * offsets)
    if not np.isfinite(log_densities).any():
        return []
    # Topographical multistart: start from the points that exceed their nearest neighbours.
    nearest = np.argsort(cdist(offsets, offsets), axis=1)[:, 1 : len(start) + 4]
    local_maxima = np.flatnonzero(
        np.isfinite(log_densities) & (log_densities >= log_densities[nearest].max(axis=1))
    )
    modes: list[LaplaceApproximation] = []
    for index in local_maxima[np.argsort(-log_densities[local_maxima])][:max_starts]:
        mode, log_density = _maximize_density(density, start + scale * offsets[index], scale)
        is_new = all(_is_distinct_mode(density, mode, log_density, other) for other in modes)
        if is_new or log_density > modes[0].log_density + 0.1:
            covariance = _estimate_covariance(density, mode, log_density, scale)
            laplace = LaplaceApproximation(mode, log_density, covariance)
            modes = [*modes, laplace] if is_new else [laplace, *modes[1:]]
    return sorted(modes, key=lambda laplace: -laplace.log_mass)


def estimate_prior_scale(prior: HyperparameterPrior) -> Array:
    """Return each variable's prior sd from the curvature at the initial point, or else 1."""
    start = prior.start
    steps = 0.01 * np.eye(len(start))
    logp = prior(np.vstack([start, start + steps, start - steps]))[0]
    with np.errstate(all="ignore"):
        curvature = (2 * logp[0] - logp[1:].reshape(2, -1).sum(axis=0)) / 0.01**2
        return np.where(np.isfinite(curvature) & (curvature > 1e-9), curvature**-0.5, 1.0)


def _maximize_density(density: LogDensity, start: Array, scale: Array) -> tuple[Array, float]:
    """Return the best point that L-BFGS evaluates, and its log density."""
    step = 1e-5
    perturbations = np.vstack([0 * start, step * np.eye(len(start))])
    visited: list[tuple[Array, float]] = []

    def compute_cost(offset: Array) -> tuple[float, Array]:
        log_densities = density(start + scale * (offset + perturbations))
        visited.append((start + scale * offset, float(log_densities[0])))
        if not np.isfinite(log_densities).all():  # The line search needs a finite cost.
            return 1e3 + 2 * abs(visited[0][1]), np.zeros(len(start))
        return -log_densities[0], (log_densities[0] - log_densities[1:]) / step

    options = {"maxiter": 100, "gtol": 0.01, "ftol": 1e-9, "maxls": 10}
    optimize.minimize(compute_cost, 0 * start, jac=True, method="L-BFGS-B", options=options)
    return max(visited, key=lambda visit: visit[1])


def _is_distinct_mode(
    density: LogDensity, mode: Array, log_density: float, other: LaplaceApproximation
) -> bool:
    between = mode + np.linspace(0.15, 0.85, 5)[:, None] * (other.mode - mode)
    return bool(density(between).min() < min(log_density, other.log_density) - 0.05)


def _estimate_covariance(
    density: LogDensity, mode: Array, log_density: float, scale: Array
) -> Array:
    steps = scale / 20
    for attempt in range(6):
        ends = density(mode + np.vstack([np.diag(steps), -np.diag(steps)])).reshape(2, -1)
        # A mode may lie on the edge of the support.
        ends = np.where(np.isfinite(ends), ends, ends[::-1])
        drop = np.clip(log_density - ends.mean(axis=0), _TARGET_DROP / 100, 100 * _TARGET_DROP)
        if attempt == 5 or (np.abs(np.log(drop / _TARGET_DROP)) < 1).all():
            break
        steps = steps * np.sqrt(_TARGET_DROP / drop)
    # The curvature in units of those steps.
    precision = np.diag(2 * drop)
    for i, j in itertools.combinations(range(len(mode)), 2):
        joint_step = np.where(np.isin(np.arange(len(mode)), [i, j]), steps, 0)
        joint_drop = log_density - density(np.array([mode + joint_step, mode - joint_step])).mean()
        precision[i, j] = precision[j, i] = np.nan_to_num(joint_drop - drop[i] - drop[j], posinf=0)
    values, vectors = np.linalg.eigh(precision)
    values = values.clip(_TARGET_DROP / 250)
    return np.asarray(vectors / values @ vectors.T * np.outer(steps, steps))
