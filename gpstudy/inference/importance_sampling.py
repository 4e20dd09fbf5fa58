"""Importance sampling of hyperparameters, with an adaptive mixture of Student-t proposals."""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from numpy.typing import NDArray
from scipy import special

from gpstudy.core.validation import Array
from gpstudy.inference.modes import LaplaceApproximation, LogDensity

MAX_VARIABLES = 16
# Fewer proposals than this could not show that the proposal misses a tail.
MIN_PROPOSALS = 1000
_MAX_PARETO_K = 0.7
_DEGREES_OF_FREEDOM = 7
_MAX_ADAPTATIONS = 6
_SUFFICIENT_EFFICIENCY = 0.7
_EM_STEPS = 5
# Added to each component's probability, so that a minor mode keeps receiving proposals.
_PROBABILITY_OFFSET = 0.05
# This share of the proposals is wider by this factor, which bounds the weights in the tails.
_WIDE_PROBABILITY, _WIDE_SCALE = 0.06, 2.0


class ImportanceWeights:
    """The normalized weights of independent proposals, and their diagnostics."""

    def __init__(self, log_weights: Array) -> None:
        self.values: Array = special.softmax(log_weights)

    @property
    def efficiency(self) -> float:
        """Kish's effective sample size, per proposal."""
        return float(1 / np.square(self.values).sum() / len(self.values))

    @cached_property
    def pareto_k(self) -> float:
        # ArviZ warns of a constant tail, for which k is not finite.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            # The proposals are independent, so their relative efficiency is 1.
            return float(array_stats.pareto_khat(self.values[None], r_eff=1, tail="right"))

    def has_heavy_tail(self, max_tail_weight: float) -> bool:
        """k describes only the shape of the tail, so it counts when the tail also has weight."""
        return bool(self.values.max() > max_tail_weight) and not self.pareto_k <= _MAX_PARETO_K

    def describe_failure(self, min_efficiency: float, max_tail_weight: float) -> str:
        """Return the expected and actual diagnostics if the proposal fits poorly, or else ""."""
        if self.efficiency >= min_efficiency and not self.has_heavy_tail(max_tail_weight):
            return ""
        return (
            f"expected an efficiency of at least {min_efficiency:.0%} and a Pareto k of at most "
            f"{_MAX_PARETO_K}, got {self.efficiency:.1%} and {self.pareto_k:.2f}"
        )

    def resample_indices(self, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Resample systematically. Copies are adjacent, so ArviZ's ESS counts them as one."""
        positions = (rng.random() + np.arange(count)) / count
        return np.asarray(np.searchsorted(np.cumsum(self.values)[:-1], positions))


class Proposal(NamedTuple):
    """A mixture of multivariate Student-t distributions. Each field has one row per component."""

    probabilities: Array
    centers: Array
    shapes: Array

    def draw_points(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return `count` independent points, and the log density of each."""
        labels = rng.choice(len(self.centers), count, p=self.probabilities)
        scales = np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        steps = scales * rng.standard_normal((count, self.centers.shape[1]))
        points = self.centers[labels] + np.matvec(np.linalg.cholesky(self.shapes)[labels], steps)
        return points, self.compute_log_density(points)

    def compute_log_density(self, points: Array) -> Array:
        return np.asarray(np.logaddexp.reduce(self.compute_log_terms(points)))

    def compute_log_terms(self, points: Array) -> Array:
        """Return the log of each component's probability times its density at `points`."""
        nu, size = _DEGREES_OF_FREEDOM, self.centers.shape[1]
        log_constant = special.gammaln((nu + size) / 2) - special.gammaln(nu / 2)
        log_volumes = np.linalg.slogdet(np.pi * nu * self.shapes)[1] / 2
        log_peaks = np.log(self.probabilities) + log_constant - log_volumes
        drops = (nu + size) / 2 * np.log1p(self.compute_squared_distances(points) / nu)
        return np.asarray(log_peaks[:, None] - drops)

    def compute_squared_distances(self, points: Array) -> Array:
        offsets = points - self.centers[:, None]
        whitened = np.linalg.solve(np.linalg.cholesky(self.shapes), offsets.mT)
        return np.asarray(np.square(whitened).sum(axis=1))

    def add_wide_components(self) -> "Proposal":
        return Proposal(
            np.outer([1 - _WIDE_PROBABILITY, _WIDE_PROBABILITY], self.probabilities).ravel(),
            np.concatenate([self.centers, self.centers]),
            np.concatenate([self.shapes, _WIDE_SCALE**2 * self.shapes]),
        )

    def add_component(self, center: Array) -> "Proposal":
        """Return the mixture with a copy of its nearest component at `center`."""
        nearest = self.compute_log_terms(center[None]).argmax()
        return Proposal(
            np.append(0.8 * self.probabilities, 0.2),
            np.vstack([self.centers, center]),
            np.concatenate([self.shapes, self.shapes[[nearest]]]),
        )


def adapt_proposal(
    density: LogDensity, modes: list[LaplaceApproximation], rng: np.random.Generator
) -> Proposal:
    """Fit a mixture to weighted points, starting with one component per mode.

    While the efficiency is low, each round adds a component at the point of largest weight. All
    rounds' points are kept, and weighted as draws from the mixture of all rounds' proposals.
    """
    probabilities = special.softmax([laplace.log_mass for laplace in modes]) + _PROBABILITY_OFFSET
    proposal = Proposal(
        probabilities / probabilities.sum(),
        np.array([laplace.mode for laplace in modes]),
        np.array([1.2 * laplace.covariance for laplace in modes]),
    )
    size = len(modes[0].mode)
    count, sources = 80 * (size + 1) * len(modes), list[Proposal]()
    points, log_densities = np.empty((0, size)), np.empty(0)
    for _ in range(_MAX_ADAPTATIONS):
        sources.append(proposal.add_wide_components())
        new_points, log_proposal = sources[-1].draw_points(count, rng)
        points = np.vstack([points, new_points])
        log_densities = np.append(log_densities, density(new_points))
        new_weights = ImportanceWeights(log_densities[-count:] - log_proposal)
        if not new_weights.efficiency > 0:  # The density is zero at every new point.
            break
        is_sufficient = new_weights.efficiency > _SUFFICIENT_EFFICIENCY
        if not is_sufficient:
            proposal = proposal.add_component(new_points[new_weights.values.argmax()])
        log_mixture = np.logaddexp.reduce([x.compute_log_density(points) for x in sources])
        proposal = refit_proposal(proposal, points, special.softmax(log_densities - log_mixture))
        if is_sufficient:
            break
    return proposal


def refit_proposal(proposal: Proposal, points: Array, weights: Array) -> Proposal:
    """Return `proposal` after some expectation-maximization steps on the weighted `points`."""
    # Truncated weights, so that one outlier cannot dominate the update.
    weights = weights.clip(max=len(points) ** -0.5)
    for _ in range(_EM_STEPS):
        proposal = _update_components(proposal, points, weights)
    return proposal


def _update_components(proposal: Proposal, points: Array, weights: Array) -> Proposal:
    nu, size = _DEGREES_OF_FREEDOM, points.shape[1]
    memberships = special.softmax(proposal.compute_log_terms(points), axis=0) * weights + 1e-300
    masses = memberships.sum(axis=1)
    shares = memberships / masses[:, None]
    # A Student-t is a scale mixture of normals. These are the points' expected precisions.
    scaled = shares * (nu + size) / (nu + proposal.compute_squared_distances(points))
    centers = scaled @ points / scaled.sum(axis=1, keepdims=True)
    offsets = points - centers[:, None]
    shapes = (offsets.mT * scaled[:, None]) @ offsets
    # Few effective points leave a shape close to what it was.
    steps = 1 / (1 + 4 * size * np.square(shares).sum(axis=1))[:, None, None]
    probabilities = masses / masses.sum() + _PROBABILITY_OFFSET
    return Proposal(
        probabilities / probabilities.sum(), centers, steps * shapes + (1 - steps) * proposal.shapes
    )
