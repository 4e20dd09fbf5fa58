"""Importance sampling of a `CollapsedDensity`, and the diagnostics that accept or reject it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpstudy.core.validation import Array
from gpstudy.inference.collapsed_density import CollapsedDensity, ProgressCallback, SamplingError
from gpstudy.inference.importance_sampling import (
    MIN_PROPOSALS,
    ImportanceWeights,
    adapt_proposal,
    refit_proposal,
)
from gpstudy.inference.laplace import LatentDraws
from gpstudy.inference.modes import LaplaceApproximation

_MAX_FAILURE_RATE = 0.01
# Antithetic pairs of candidates for z at each θ.
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 4, 128
# The relative variance of the evidence estimate that the number of pairs aims for.
_TARGET_VARIANCE = 0.1
# The least efficiency, and the largest weight at which the Pareto k is ignored.
_HYPERPARAMETER_LIMITS, _LATENT_LIMITS = (0.1, 0.01), (0.01, 0.002)
_PILOT_REPEATS = 8
_MAX_ATTEMPTS = 3


class CollapsedDraws(NamedTuple):
    """The distinct draws of θ and z, and for each returned draw its row among them."""

    points: Array
    latent: Array
    log_density: Array
    indices: NDArray[np.intp]
    diagnostics: dict[str, float]


def sample_collapsed(
    density: CollapsedDensity,
    modes: list[LaplaceApproximation],
    count: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback | None = None,
) -> CollapsedDraws:
    """Return `count` draws, from `count_proposals(count)` proposals around `modes`.

    `modes` is empty if there are no hyperparameters. Raises `SamplingError` if a diagnostic fails.
    """
    centers = [laplace.mode for laplace in modes] or [np.empty(0)]
    for center in centers:
        density.require_log_concavity(center)
    density.move_start(centers[0])
    pair_count = _select_pair_count(density, centers[0], rng)

    def estimate_log_evidence(points: Array) -> Array:
        if density.is_exact:
            return density(points)
        return _replace_nan(density.draw_latent(points, pair_count, rng).log_evidence)

    proposal = adapt_proposal(estimate_log_evidence, modes, rng) if modes else None
    points, log_proposal = np.empty((count_proposals(count), 0)), np.zeros(1)
    for _ in range(_MAX_ATTEMPTS):
        if proposal is not None:
            points, log_proposal = proposal.add_wide_components().draw_points(len(points), rng)
        draws = density.draw_latent(points, pair_count, rng, report_progress)
        weights = _compute_weights(draws, log_proposal)
        joint_log_weights = (draws.log_weights - log_proposal[:, None])[weights.values > 0]
        joint = None if density.is_exact else ImportanceWeights(joint_log_weights.ravel())
        if proposal is not None and weights.has_heavy_tail(_HYPERPARAMETER_LIMITS[1]):
            # The largest weight shows where the proposal is too thin.
            proposal = proposal.add_component(points[weights.values.argmax()])
            proposal = refit_proposal(proposal, points, weights.values)
        elif joint and joint.has_heavy_tail(_LATENT_LIMITS[1]) and pair_count < _MAX_PAIR_COUNT:
            pair_count = min(8 * pair_count, _MAX_PAIR_COUNT)
        else:
            break
    diagnostics = {"efficiency": weights.efficiency}
    if joint is not None:
        _require_weights("latent values", joint, _LATENT_LIMITS)
        diagnostics |= {"latent_efficiency": joint.efficiency, "latent_pareto_k": joint.pareto_k}
    _require_weights("hyperparameters", weights, _HYPERPARAMETER_LIMITS)
    if modes:
        diagnostics["pareto_k"] = weights.pareto_k
    distinct, indices = np.unique(weights.resample_indices(count, rng), return_inverse=True)
    return CollapsedDraws(
        points[distinct], draws.values[distinct], draws.log_density[distinct], indices, diagnostics
    )


def count_proposals(count: int) -> int:
    return max(count, MIN_PROPOSALS)


def _replace_nan(log_weights: Array) -> Array:
    return np.where(np.isnan(log_weights), -np.inf, log_weights)


def _select_pair_count(density: CollapsedDensity, point: Array, rng: np.random.Generator) -> int:
    """Return the number of pairs that the weights of z at `point` call for."""
    if density.is_exact:
        return 0
    pilot = density.draw_latent(np.tile(point, (_PILOT_REPEATS, 1)), _MAX_PAIR_COUNT, rng)
    weights = ImportanceWeights(_replace_nan(pilot.log_weights).ravel())
    # The pilot is too small to judge the tail.
    _require_weights("latent values", weights, (_LATENT_LIMITS[0], 1.0))
    pair_count = (1 / weights.efficiency - 1) / (2 * _TARGET_VARIANCE)
    return int(np.clip(pair_count, _MIN_PAIR_COUNT, _MAX_PAIR_COUNT))


def _compute_weights(draws: LatentDraws, log_proposal: Array) -> ImportanceWeights:
    """Return the weights of θ. Raises `SamplingError` if too many cannot be computed."""
    log_evidence = draws.log_evidence
    is_failure = np.isnan(log_evidence) | np.isposinf(log_evidence)
    if is_failure.mean() > _MAX_FAILURE_RATE:
        raise SamplingError(
            f"the density could not be computed at {is_failure.sum():,} of {len(is_failure):,} "
            "proposed values of the hyperparameters"
        )
    return ImportanceWeights(np.where(is_failure, -np.inf, log_evidence - log_proposal))


def _require_weights(name: str, weights: ImportanceWeights, limits: tuple[float, float]) -> None:
    if failure := weights.describe_failure(*limits):
        raise SamplingError(f"the importance weights of the {name} failed: {failure}")
