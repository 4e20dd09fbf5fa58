"""Checks, and the rules that turn their test outcomes into verdicts.

A check passes only if its test accepts the claim and rejects a control: an incorrect variant.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

type Verdict = Literal["pass", "fail", "inconclusive"]

VERDICT_ORDER = ("fail", "inconclusive", "pass")

# The probability that a correct study or trace gets the verdict "fail".
FALSE_ALARM_RATE = 1e-3
# Smaller p-values are reported as this bound.
MIN_P_VALUE = 1e-12
_BISECTION_COUNT = 16


@dataclass(frozen=True)
class TestOutcome:
    """The result of a test. If it compares many values, the fields describe the worst.

    `detectable` is the smallest discrepancy that the test would have rejected.
    `inconclusive_reason` is non-empty if the test allows no verdict.
    """

    rejected: bool
    estimate: float
    exact: float
    mcse: float
    detectable: float
    where: str = ""
    inconclusive_reason: str = ""


# Maps a significance level to the outcome at that level.
type Test = Callable[[float], TestOutcome]


@dataclass(frozen=True)
class Check:
    """A test of a claim, and the same test of incorrect variants, the `controls`.

    A check on exact numbers may list several controls, since one can coincide with the truth at
    particular parameters; the first that is rejected counts. A `random` check has one control,
    chosen independently of the draws.
    """

    name: str
    test: Test
    controls: Mapping[str, Test]
    relation: Literal["=", "≤", "≥"] = "="
    random: bool = False


@dataclass(frozen=True)
class Decision:
    """One row of the stored verdicts."""

    name: str
    verdict: Verdict
    estimate: float = float("nan")
    relation: str = ""
    exact: float = float("nan")
    mcse: float = float("nan")
    detectable: float = float("nan")
    level: float = 0.0
    where: str = ""
    control: str = ""
    control_rejected: bool = False
    note: str = ""
    p_value: float = float("nan")


def evaluate_checks(checks: Sequence[Check], level: float) -> list[Decision]:
    """Return a decision for each of `checks`, at the family-wise false alarm rate `level`."""
    level_per_check = level / max(1, sum(check.random for check in checks))
    return [_evaluate_check(check, level_per_check if check.random else 0.0) for check in checks]


def undecided(reason: str) -> Test:
    """Return a test that is always inconclusive, with the sentence `reason` as its note."""
    nan = float("nan")
    return lambda level: TestOutcome(False, nan, nan, 0, nan, inconclusive_reason=reason)


def get_verdict_rank(verdict: str) -> int:
    """Return the sort key of `verdict`: failures first, and passes last."""
    return VERDICT_ORDER.index(verdict)


def combine_verdicts(verdicts: Iterable[str]) -> Verdict:
    """Return the worst of `verdicts`. No verdicts at all are inconclusive."""
    distinct_verdicts = set(verdicts)
    return (
        "fail"
        if "fail" in distinct_verdicts
        else "pass"
        if distinct_verdicts == {"pass"}
        else "inconclusive"
    )


def distinct[T](wrong: Mapping[str, T], distance: Callable[[T], float], min_distance: float) -> str:
    """Return the first label in `wrong` that is `min_distance` away, or else the farthest."""
    distances = {}
    for label, variant in wrong.items():
        distances[label] = distance(variant)
        if distances[label] >= min_distance:
            return label
    return max(distances, key=distances.__getitem__)


def compute_p_value(test: Test, level: float) -> float:
    """Return the smallest level at which `test` rejects, given that it rejects at `level`.

    A test splits its level over the numbers that it compares, so this p-value is adjusted for them.
    """
    low, high = min(MIN_P_VALUE, level), level
    if test(low).rejected:
        return low
    for _ in range(_BISECTION_COUNT):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if test(middle).rejected else (middle, high)
    return high


def _evaluate_check(check: Check, level: float) -> Decision:
    outcome = check.test(level)
    rejected_control = next(
        (label for label, test in check.controls.items() if _is_rejected(test, level)), None
    )
    verdict: Verdict
    p_value = math.nan
    if outcome.inconclusive_reason:
        verdict, note = "inconclusive", outcome.inconclusive_reason
    elif outcome.rejected and check.random:
        p_value = compute_p_value(check.test, level)
        verdict, note = "fail", _describe_p_value(p_value, level)
    elif outcome.rejected:
        verdict, note = "fail", f"The discrepancy exceeds the tolerance {outcome.detectable:.2g}."
    elif rejected_control is None:
        verdict, note = "inconclusive", "The test rejected neither the claim nor its control."
    else:
        verdict, note = "pass", ""
    return Decision(
        name=check.name,
        verdict=verdict,
        estimate=outcome.estimate,
        relation=check.relation,
        exact=outcome.exact,
        mcse=outcome.mcse,
        detectable=outcome.detectable,
        level=level,
        where=outcome.where,
        control=rejected_control or next(iter(check.controls)),
        control_rejected=rejected_control is not None,
        note=note,
        p_value=p_value,
    )


def _describe_p_value(p_value: float, level: float) -> str:
    relation = "≤" if p_value <= MIN_P_VALUE else "="
    return (
        f"Rejected with p {relation} {p_value:.2g}, at this check's significance level of "
        f"{level:.2g}. A chance failure is unlikely to repeat with another seed."
    )


def _is_rejected(control: Test, level: float) -> bool:
    outcome = control(level)
    return outcome.rejected and not outcome.inconclusive_reason
