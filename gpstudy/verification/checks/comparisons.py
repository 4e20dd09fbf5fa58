"""Comparing draws with their expected moments, within Monte Carlo error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import stats

from gpstudy.comparison.chains import SD_INDEX, ChainSummary
from gpstudy.comparison.checks import FALSE_ALARM_RATE, Test, TestOutcome, Verdict
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array
from gpstudy.inference.inputs import list_row_mappings
from gpstudy.maths.distributions import JointNormal, Marginals, RowIndices, select_paired_rows
from gpstudy.maths.problem import Problem
from gpstudy.verification.options import ProblemFactory
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.result import NOTES, Overlay, Reason

# A trace passes only if a gap this large, in standard deviations, would have been detected.
MAX_DETECTABLE_GAP = 0.2
# Divergences only warn of a bias, which the comparison measures. Above this fraction of the
# draws, the MCSE is not trusted for a pass. A correct Latent GP with hyperpriors can have 5%.
MAX_DIVERGENT_FRACTION = 0.1
# The means and sds of f, of predictions and of hyperparameters, and the correlations.
_TEST_LEVEL = FALSE_ALARM_RATE / 7
# Each draw costs a solve, and this many are usually conclusive.
_INITIAL_DRAW_COUNT = 2000
_MAX_PAIRED_INPUTS = 50
_MEAN_PROBE_COUNT = 10


@dataclass(frozen=True)
class Comparison:
    """`gaps` and margins are in standard deviations. A margin bounds Monte Carlo error.

    `compute_margins` takes a false-alarm level. `fails_without_mixing` marks a gap that no
    autocorrelation can explain.
    """

    gaps: Array
    compute_margins: Callable[[float], Array]
    chains: ChainSummary
    tolerance: float
    fails_without_mixing: bool = False

    @cached_property
    def margins(self) -> Array:
        return self.compute_margins(_TEST_LEVEL)

    @property
    def detectable(self) -> float:
        return self.tolerance + float(self.margins.max()) if self.chains.has_mixed else np.inf

    @property
    def _limit(self) -> float:
        return max(MAX_DETECTABLE_GAP, 2 * self.tolerance)

    def _find_sampler_reason(self, is_rejected: bool) -> Reason | None:
        """Return why the state of the chains leaves a test with this result undecided."""
        chains = self.chains
        if not chains.has_mixed:
            return Reason.UNMIXED_CHAINS
        max_divergences = MAX_DIVERGENT_FRACTION * chains.chain_count * chains.draw_count
        if chains.divergence_count > max_divergences and not is_rejected:
            return Reason.TOO_MANY_DIVERGENCES
        return None

    @property
    def _is_rejected(self) -> bool:
        return self.fails_without_mixing or not (self.gaps <= self.tolerance + self.margins).all()

    @property
    def reason(self) -> Reason:
        if self.fails_without_mixing:
            return Reason.COMPARED
        is_decided = self._is_rejected or self.detectable <= self._limit
        by_precision = Reason.COMPARED if is_decided else Reason.TOO_FEW_DRAWS
        return self._find_sampler_reason(self._is_rejected) or by_precision

    @property
    def verdict(self) -> Verdict:
        if self.reason is not Reason.COMPARED:
            return "inconclusive"
        return "fail" if self._is_rejected else "pass"

    @property
    def draws_needed(self) -> int | None:
        """Margins fall as 1/√draws, and are themselves uncertain, so this aims a fifth lower."""
        chains = self.chains
        is_mixing_slowly = self.reason is Reason.UNMIXED_CHAINS and chains.draws_needed
        if self.reason is not Reason.TOO_FEW_DRAWS and not is_mixing_slowly:
            return None
        excess = min(float(self.margins.max()) / (0.8 * (self._limit - self.tolerance)), 100)
        return max(chains.draws_needed or 0, 100 * math.ceil(chains.draw_count * excess**2 / 100))

    def format_detail(self, reason: Reason) -> str:
        """Return the figures behind an inconclusive `reason`."""
        chains = self.chains
        if reason is Reason.UNMIXED_CHAINS:
            return chains.failure_reason
        if reason is Reason.TOO_MANY_DIVERGENCES:
            draw_count = chains.chain_count * chains.draw_count
            return (
                f"There were {chains.divergence_count:,} divergences in "
                f"{draw_count:,} draws, above {MAX_DIVERGENT_FRACTION:.0%}."
            )
        return (
            f"The draws could hide a gap of {self.detectable:.3g} sds, and a pass needs one of "
            f"{self._limit:g} to show."
        )

    def apply_sampler_rule(self, test: Test) -> Test:
        """Return `test` of these draws, made inconclusive where `_find_sampler_reason` says so."""

        def run_test(level: float) -> TestOutcome:
            outcome = test(level)
            reason = self._find_sampler_reason(outcome.rejected)
            if reason is None or outcome.inconclusive_reason:
                return outcome
            note = NOTES[reason].format(detail=self.format_detail(reason))
            return replace(outcome, inconclusive_reason=note)

        return run_test


def compare_moments(z: Array, exact: Marginals, tree: xr.DataTree, tolerance: float) -> Comparison:
    """Compare the mean and sd of each quantity in `z`, of shape (chain, draw, quantity)."""
    chains = ChainSummary.from_draws(z, tree, exact)
    gaps = np.abs(np.subtract(chains.marginals, exact)) / exact.scale
    is_far = not chains.has_mixed and _exceeds_single_draw_error(z, exact, tolerance)
    return Comparison(
        gaps, lambda level: chains.compute_margins(level) / exact.scale, chains, tolerance, is_far
    )


def _exceeds_single_draw_error(z: Array, exact: Marginals, tolerance: float) -> bool:
    """Return whether, for some quantity, every chain's mean is off by more than one draw can be.

    A mean of standard normals has P(|mean| > t) ≤ 2 exp(−t²/2) under any dependence.
    """
    errors = (z.mean(axis=1) - exact.mean) / exact.scale
    bound = tolerance + math.sqrt(2 * math.log(2 * z.shape[-1] / _TEST_LEVEL))
    return bool(((errors > bound).all(axis=0) | (errors < -bound).all(axis=0)).any())


def compare_correlations(
    first: Array, second: Array, exact: Array, tree: xr.DataTree, tolerance: float
) -> tuple[Comparison, Array]:
    """Compare the correlation of each pair of quantities with `exact`, and return its estimate.

    Half the difference of two standardised quantities has the variance (1 − r)/2. So r is
    tested through an sd, which has ArviZ's Monte Carlo error.
    """
    sign = np.where(exact < 0, -1, 1)
    contrast = (_standardize_draws(first) - sign * _standardize_draws(second)) / 2
    expected = Marginals(np.zeros(len(exact)), np.sqrt((1 - np.abs(exact)) / 2))
    chains = ChainSummary.from_draws(contrast, tree, expected)
    # Standardising by the draws' own sd changes the error by this factor.
    error_factor = (1 + np.abs(exact)) / np.sqrt(2)
    actual = chains.marginals.sd
    # A difference of squares is the difference times the sum, which turns both into gaps.
    total = actual + expected.sd
    comparison = Comparison(
        np.abs(actual - expected.sd) * total,
        lambda level: chains.compute_margins(level)[SD_INDEX] * error_factor * total,
        chains,
        tolerance,
    )
    return comparison, sign * (1 - 2 * actual**2)


def compare_samples(
    draws: Array, reference: Array, tree: xr.DataTree, tolerance: float
) -> Comparison:
    """Compare two sets of chains on the normal scores of their pooled ranks."""
    size = draws.shape[-1]
    pooled = np.concatenate([draws.reshape(-1, size), reference.reshape(-1, size)])
    scores = stats.norm.ppf((stats.rankdata(pooled, axis=0) - 0.5) / len(pooled))
    draw_scores, reference_scores = np.split(scores, [draws.size // size])
    standard = Marginals(np.zeros(size), np.ones(size))
    chains = ChainSummary.from_draws(draw_scores.reshape(draws.shape), tree, standard)
    reference_chains = ChainSummary.from_draws(
        reference_scores.reshape(reference.shape), xr.DataTree(), standard
    )
    unit = reference_chains.marginals.scale
    gaps = np.abs(np.subtract(chains.marginals, reference_chains.marginals)) / unit
    return Comparison(
        gaps,
        lambda level: (
            np.hypot(chains.compute_margins(level), reference_chains.compute_margins(level)) / unit
        ),
        chains,
        tolerance,
    )


def _standardize_draws(draws: Array) -> Array:
    return np.asarray((draws - draws.mean(axis=(0, 1))) / draws.std(axis=(0, 1)).clip(1e-300))


class FunctionCheck(NamedTuple):
    """`correlations` is None if no two inputs have one to test. `pairs` is as in `Part`."""

    moments: Comparison
    overlay: Overlay
    correlations: Comparison | None
    pairs: Array | None


class _StandardizedDraws(NamedTuple):
    z: Array
    exact: Marginals
    correlation: Array


def check_function(
    name: str,
    f: Array,
    values: dict[str, Array],
    problem_factory: ProblemFactory,
    X_test: Array | None,
    tree: xr.DataTree,
    tolerance: float,
) -> FunctionCheck:
    """Compare each draw of `f` with the exact posterior at its own hyperparameter `values`.

    `f` and `values` have shape (chain, draw, ...). `f` is at `X_test`, or at X if that is None.
    """
    median_reference = ReferenceMoments(
        problem_factory({key: np.median(x, axis=(0, 1)) for key, x in values.items()})
    )
    joint = _get_joint_posterior(median_reference, X_test)
    X = median_reference.problem.X if X_test is None else X_test
    f = expand_to_rows(name, f, X, joint.marginals)
    f = _restore_mean(f, values, problem_factory, X_test)
    first, second = select_pairs(joint)

    def compare_draws(stride: int) -> FunctionCheck:
        if values:
            thinned = {key: x[:, ::stride] for key, x in values.items()}
            standardized = _standardize_by_posterior(
                f[:, ::stride], thinned, problem_factory, X_test, first, second
            )
        else:
            standardized = _StandardizedDraws(f, joint.marginals, joint.correlation[first, second])
        moments = compare_moments(standardized.z, standardized.exact, tree, tolerance)
        y = median_reference.problem.y if X_test is None and not values else None
        overlay = Overlay(X, standardized.exact, moments.chains.marginals, moments.detectable, y)
        if not len(first):
            return FunctionCheck(moments, overlay, None, None)
        rows = select_paired_rows(len(X))
        correlations, actual = compare_correlations(
            standardized.z[..., rows[first]],
            standardized.z[..., rows[second]],
            standardized.correlation,
            tree,
            tolerance,
        )
        return FunctionCheck(
            moments, overlay, correlations, np.array([standardized.correlation, actual])
        )

    stride = max(f.shape[0] * f.shape[1] // _INITIAL_DRAW_COUNT, 1) if values else 1
    result = compare_draws(stride)
    undecided = result.moments.draws_needed or (
        result.correlations and result.correlations.draws_needed
    )
    return compare_draws(1) if stride > 1 and undecided else result


def _restore_mean(
    f: Array, values: dict[str, Array], problem_factory: ProblemFactory, X_test: Array | None
) -> Array:
    """Add the stated mean to the draws `f`, if they are closer to the posterior with it."""

    def build_problem(draw: tuple[int, ...]) -> Problem:
        return problem_factory({key: x[draw] for key, x in values.items()})

    def get_mean(problem: Problem) -> Array:
        return problem.prior_mean if X_test is None else problem.evaluate_mean(X_test)

    draws = list(np.ndindex(f.shape[:2]))
    error_decrease = 0.0
    for draw in draws[:: max(len(draws) // _MEAN_PROBE_COUNT, 1)]:
        if (problem := build_problem(draw)).has_mean:
            exact = ReferenceMoments(problem).compute_posterior_marginals(X_test)
            errors = (f[draw] - exact.mean + np.outer([0, 1], get_mean(problem))) / exact.scale
            error_decrease += np.subtract(*np.square(errors).sum(axis=1))
    if not error_decrease > 0:
        return f
    means: Array = np.reshape([get_mean(build_problem(draw)) for draw in draws], f.shape)
    return f + means


def expand_to_rows(name: str, f: Array, X: Array, exact: Marginals) -> Array:
    """Return `f` with shape (chain, draw, row), expanded if it is at the distinct inputs only."""
    f = f.reshape(*f.shape[:2], -1)
    mean = f.mean(axis=(0, 1))
    index = min(
        list_row_mappings(name, f.shape[-1], X),
        key=lambda index: np.square(mean[index] - exact.mean).sum(),
    )
    return f if f.shape[-1] == len(X) else f[..., index]


def _get_joint_posterior(reference: ReferenceMoments, X_test: Array | None) -> JointNormal:
    return reference.posterior if X_test is None else reference.compute_predictions(X_test)


def select_pairs(joint: JointNormal) -> tuple[RowIndices, RowIndices]:
    """Pair a sample of inputs with their most correlated input, and with a random one."""
    strength, rng = np.abs(joint.correlation), np.random.default_rng(0)
    is_constant = joint.marginals.is_fixed[select_paired_rows(len(joint.marginals.mean))]
    # The difference of perfectly correlated inputs has no variance to estimate.
    strength[(strength > 0.9999) | is_constant | is_constant[:, None]] = -1
    first = np.tile(rng.permutation(len(strength))[:_MAX_PAIRED_INPUTS], 2)
    second = strength[first].argmax(axis=1)
    second[len(first) // 2 :] = rng.integers(len(strength), size=len(first) // 2)
    usable = strength[first, second] >= 0
    return first[usable], second[usable]


def _standardize_by_posterior(
    f: Array,
    values: dict[str, Array],
    problem_factory: ProblemFactory,
    X_test: Array | None,
    first: RowIndices,
    second: RowIndices,
) -> _StandardizedDraws:
    """Standardize each draw by its own posterior, under which it is standard normal."""
    z, correlation, sd = np.empty(f.shape), np.zeros(len(first)), np.zeros(f.shape[-1])
    with limit_blas_threads():
        for draw in np.ndindex(f.shape[:2]):
            distribution = _get_joint_posterior(
                ReferenceMoments(problem_factory({key: x[draw] for key, x in values.items()})),
                X_test,
            )
            unit = distribution.marginals.scale
            z[draw] = (f[draw] - distribution.marginals.mean) / unit
            sd += distribution.marginals.sd / unit
            paired = unit[select_paired_rows(len(unit))]
            correlation += distribution.covariance[first, second] / (paired[first] * paired[second])
    count = f.shape[0] * f.shape[1]
    return _StandardizedDraws(z, Marginals(0 * sd, sd / count), correlation / count)
