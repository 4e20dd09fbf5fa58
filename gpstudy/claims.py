"""What a claim is written with. The built-in claims import the same names. See docs/claims.md."""

from gpstudy.comparison.checks import Check, Test, distinct, undecided
from gpstudy.comparison.hypothesis_tests import (
    SUM_ROUNDING,
    at_least,
    at_most,
    equal,
    frequency,
    identity,
    mean_compared,
    mean_loss,
    upper_bound,
)
from gpstudy.maths.distributions import SquaredNorm
from gpstudy.reporting import exhibits
from gpstudy.study.experiments.claim import (
    MATCHED_TRUTH,
    SAME_INPUTS,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    at_each,
)
from gpstudy.study.settings.case import Case

__all__ = [
    "MATCHED_TRUTH",
    "SAME_INPUTS",
    "SUM_ROUNDING",
    "Case",
    "Check",
    "Claim",
    "Need",
    "Outcome",
    "SquaredNorm",
    "TaskNumbers",
    "Test",
    "at_each",
    "at_least",
    "at_most",
    "distinct",
    "equal",
    "exhibits",
    "frequency",
    "identity",
    "mean_compared",
    "mean_loss",
    "undecided",
    "upper_bound",
]
