"""Hypothesis tests on computed values and on independent replicates."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from gpstudy.comparison.checks import Check, Test, TestOutcome, distinct
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.distributions import MeanDistribution

# The relative rounding error of a sum of up to 10⁶ positive terms, and of a few operations on it.
SUM_ROUNDING = 1e4 * EPS
# The largest relative Monte Carlo or rounding error at which `mean_loss` can pass.
MAX_RELATIVE_ERROR = 0.1
MIN_REPLICATES = 30


def equal(value: ArrayLike, exact: ArrayLike, slack: ArrayLike, where: Sequence[str] = ()) -> Test:
    """Return a test that rejects if any `value` differs from `exact` by more than `slack`."""
    with np.errstate(invalid="ignore"):
        return _build_tolerance_test(np.abs(np.subtract(value, exact)), value, exact, slack, where)


def at_most(
    value: ArrayLike, bound: ArrayLike, slack: ArrayLike | None = None, where: Sequence[str] = ()
) -> Test:
    """Return a test that rejects if any `value` exceeds `bound` by more than `slack`.

    The default `slack` is the rounding error of a sum.
    """
    tolerance = SUM_ROUNDING * np.abs(bound) if slack is None else slack
    with np.errstate(invalid="ignore"):
        return _build_tolerance_test(np.subtract(value, bound), value, bound, tolerance, where)


def at_least(
    value: ArrayLike, bound: ArrayLike, where: Sequence[str] = (), slack: ArrayLike | None = None
) -> Test:
    """Return a test that rejects if any `value` is below `bound` by more than `slack`.

    The default `slack` is the rounding error of a sum.
    """
    tolerance = SUM_ROUNDING * np.abs(value) if slack is None else slack
    return _build_tolerance_test(np.subtract(bound, value), value, bound, tolerance, where)


def identity(
    name: str,
    value: ArrayLike,
    exact: ArrayLike,
    slack: ArrayLike,
    wrong: Mapping[str, ArrayLike],
    where: Sequence[str] = (),
) -> Check:
    """Return a check that `value` equals `exact`, with the `wrong` values as controls."""
    controls = {label: equal(value, variant, slack) for label, variant in wrong.items()}
    return Check(name, equal(value, exact, slack, where), controls)


def upper_bound(
    name: str,
    value: ArrayLike,
    bound: ArrayLike,
    wrong: Mapping[str, ArrayLike],
    where: Sequence[str] = (),
    slack: ArrayLike | None = None,
) -> Check:
    """Return a check that `value` is at most `bound`, with the `wrong` bounds as controls."""
    controls = {label: at_most(value, variant, slack) for label, variant in wrong.items()}
    return Check(name, at_most(value, bound, slack, where), controls, "≤")


def find_worst_excess(excess: Array, margin: Array) -> tuple[int, bool]:
    """Return the index of the largest ratio `excess` / `margin`, and whether it exceeds 1."""
    with np.errstate(all="ignore"):
        score = np.where(excess == 0, 0, excess / margin)
    # argmax returns the first NaN, which then counts as exceeding its margin.
    worst_index = int(np.argmax(score))
    return worst_index, not score[worst_index] <= 1


def _build_tolerance_test(
    excess: ArrayLike, value: ArrayLike, exact: ArrayLike, slack: ArrayLike, where: Sequence[str]
) -> Test:
    excesses, values, exacts, slacks = map(
        np.ravel, np.broadcast_arrays(excess, value, exact, slack)
    )
    worst_index, rejected = find_worst_excess(excesses, slacks)
    outcome = TestOutcome(
        rejected=rejected,
        estimate=float(values[worst_index]),
        exact=float(exacts[worst_index]),
        mcse=0.0,
        detectable=float(slacks[worst_index]),
        where=where[worst_index] if len(where) else "",
    )
    return lambda level: outcome


def mean_loss(
    name: str,
    estimate: ArrayLike,
    distributions: Sequence[MeanDistribution],
    exact: ArrayLike,
    wrong: Mapping[str, ArrayLike],
    where: Sequence[str] = (),
    rounding: ArrayLike = 0.0,
) -> Check:
    """Return a check that the Monte Carlo mean losses `estimate` equal `exact`.

    `distributions` give the shape of each sampling error, and the value under test gives its scale.
    `rounding` bounds the rounding error of each estimate. If it exceeds `MAX_RELATIVE_ERROR` of a
    value, that value is unresolved, and the check can fail but cannot pass.
    """
    means, sds = np.array(
        [[distribution.mean, distribution.sd] for distribution in distributions]
    ).T.clip(1e-300)
    estimates, relative_sds = np.ravel(estimate), sds / means
    unresolved_indices = np.flatnonzero(np.greater(rounding, MAX_RELATIVE_ERROR * np.ravel(exact)))
    intervals: dict[float, Array] = {}

    def get_inconclusive_reason(rejected: bool) -> str:
        if relative_sds.min() > MAX_RELATIVE_ERROR:
            factor = (relative_sds.min() / MAX_RELATIVE_ERROR) ** 2
            return f"Too little precision: it needs {np.ceil(factor):,.0f} times the replicates."
        if len(unresolved_indices) and not rejected:
            location = f" at {where[unresolved_indices[0]]}" if len(where) else ""
            return f"The value{location} is too small for double precision to measure."
        return ""

    def build_test(claim: ArrayLike) -> Test:
        claimed = np.broadcast_to(claim, means.shape)

        def run_test(level: float) -> TestOutcome:
            if level not in intervals:
                intervals[level] = np.array(
                    [
                        distribution.compute_interval(level / len(distributions))
                        for distribution in distributions
                    ]
                ).T
            low, high = intervals[level] / means * claimed
            margin = np.where(estimates > claimed, high - claimed, claimed - low) + rounding
            worst_index, rejected = find_worst_excess(np.abs(estimates - claimed), margin)
            return TestOutcome(
                rejected=rejected,
                estimate=float(estimates[worst_index]),
                exact=float(claimed[worst_index]),
                mcse=float(relative_sds[worst_index] * claimed[worst_index]),
                detectable=float((high - claimed + rounding)[worst_index]),
                where=where[worst_index] if len(where) else "",
                inconclusive_reason=get_inconclusive_reason(rejected),
            )

        return run_test

    resolution = relative_sds + np.maximum(np.divide(rounding, means), EPS)

    def compute_standardised_distance(variant: ArrayLike) -> float:
        larger = np.maximum(variant, exact).clip(1e-300)
        return float((np.abs(np.subtract(variant, exact)) / larger / resolution).max())

    label = distinct(wrong, compute_standardised_distance, 15)
    return Check(name, build_test(exact), {label: build_test(wrong[label])}, random=True)


def mean_compared(
    samples: Array,
    relation: str,
    bound: ArrayLike,
    where: Sequence[str],
    rounding: ArrayLike = 0.0,
    known_sd: ArrayLike = 0.0,
) -> Test:
    """Return Student's t-test that each column of `samples` has a mean =, ≤ or ≥ `bound`.

    `rounding` bounds the rounding error of each mean, which does not shrink with more samples.
    Skewed samples can underestimate their sd, so `known_sd` is a lower bound on it.
    """
    sample_count, bounds = len(samples), np.broadcast_to(bound, samples.shape[1:])
    mean = samples.mean(axis=0)
    mcse = np.maximum(samples.std(axis=0, ddof=1), known_sd) / np.sqrt(sample_count)
    excess = {"=": np.abs(mean - bounds), "≤": mean - bounds, "≥": bounds - mean}[relation]
    inconclusive_reason = (
        f"It needs at least {MIN_REPLICATES} replicates." if sample_count < MIN_REPLICATES else ""
    )

    def run_test(level: float) -> TestOutcome:
        tail_count = len(mean) * (2 if relation == "=" else 1)
        margin = stats.t.isf(level / tail_count, sample_count - 1) * mcse + rounding
        worst_index, rejected = find_worst_excess(excess, margin)
        return TestOutcome(
            rejected,
            float(mean[worst_index]),
            float(bounds[worst_index]),
            float(mcse[worst_index]),
            float(margin[worst_index]),
            where[worst_index],
            inconclusive_reason,
        )

    return run_test


def frequency(
    hits: ArrayLike, trials: int, relation: str, chance: ArrayLike, where: Sequence[str]
) -> Test:
    """Return the binomial test that the probability behind each of `hits` is = or ≤ `chance`."""
    counts, probabilities = map(np.ravel, np.broadcast_arrays(hits, chance))
    distribution = stats.binom(trials, probabilities)
    p_values = distribution.sf(counts - 1)
    if relation == "=":
        p_values = np.minimum(p_values, distribution.cdf(counts))
    worst_index = int(np.lexsort([probabilities, p_values])[0])
    inconclusive_reason = (
        f"It needs at least {MIN_REPLICATES} trials." if trials < MIN_REPLICATES else ""
    )

    def run_test(level: float) -> TestOutcome:
        tail_probability = level / len(counts) / (2 if relation == "=" else 1)
        return TestOutcome(
            bool(p_values[worst_index] <= tail_probability),
            float(counts[worst_index] / trials),
            float(probabilities[worst_index]),
            float(distribution.std()[worst_index] / trials),
            float(
                (distribution.isf(tail_probability)[worst_index] + 1) / trials
                - probabilities[worst_index]
            ),
            where[worst_index],
            inconclusive_reason,
        )

    return run_test
