"""The types that a verification returns: parts, reasons and the diagnosis."""

import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from gpstudy.comparison.checks import Verdict, combine_verdicts
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import Marginals
from gpstudy.maths.problem import Problem
from gpstudy.verification.options import VariableValues


class Reason(StrEnum):
    """Why a part has its status. The values appear in JSON output; `NOTES` has the text."""

    COMPARED = "compared"
    # The part fails without a comparison of distributions.
    DATA_DIFFER = "data-differ"
    NO_OBSERVATIONS = "no-observations"
    EVALUATION_FAILED = "evaluation-failed"
    LATENT_UNUSED = "latent-unused"
    # The evidence does not decide the part.
    DATA_UNCONFIRMED = "data-unconfirmed"
    UNSTATED_HYPERPARAMETERS = "unstated-hyperparameters"
    UNSTATED_LIKELIHOOD_VARIABLES = "unstated-likelihood-variables"
    NOT_GAUSSIAN = "not-gaussian"
    UNMIXED_CHAINS = "unmixed-chains"
    TOO_FEW_DRAWS = "too-few-draws"
    TOO_MANY_DIVERGENCES = "too-many-divergences"
    SINGLE_POINT = "single-point"
    NO_PRIORS = "no-priors"
    NO_REFERENCE = "no-reference"
    # The part was not checked.
    NO_TRACE = "no-trace"
    NO_TEST_INPUTS = "no-test-inputs"
    NOT_IN_TRACE = "not-in-trace"
    PRIOR_ONLY = "prior-only"
    STATED_LIKELIHOOD = "stated-likelihood"
    DISCRETE_DATA = "discrete-data"
    MODEL_UNREADABLE = "model-unreadable"
    CONDITIONAL_FUNCTION = "conditional-function"
    NO_FUNCTION_VARIABLE = "no-function-variable"
    IMPROPER_PRIOR = "improper-prior"
    UNKNOWN_NORMALISATION = "unknown-normalisation"


# Templates for `Part.note`, which fills in `Part.detail`.
NOTES = {
    Reason.COMPARED: "{detail}",
    Reason.DATA_DIFFER: "The observed data are not the problem's y: {detail}.",
    Reason.NO_OBSERVATIONS: "The model observes nothing.",
    Reason.EVALUATION_FAILED: "The model cannot be evaluated: {detail}.",
    Reason.LATENT_UNUSED: "The model's likelihood does not depend on `{detail}`.",
    Reason.DATA_UNCONFIRMED: "log p(y) agrees, but the model's data could not be matched to the "
    "problem's y. Pass var= or X_test=, so that its posterior is compared.",
    Reason.UNSTATED_HYPERPARAMETERS: "The {detail} has hyperparameters that the problem does not "
    "state.",
    Reason.UNSTATED_LIKELIHOOD_VARIABLES: "The model's likelihood depends on {detail}, which the "
    "likelihood function must then take as an argument.",
    Reason.NOT_GAUSSIAN: "The exact check needs a Gaussian model: {detail}.",
    Reason.UNMIXED_CHAINS: "{detail}",
    Reason.TOO_FEW_DRAWS: "{detail}",
    Reason.TOO_MANY_DIVERGENCES: "{detail} Raise target_accept or reparameterise.",
    Reason.SINGLE_POINT: "One point shows no spread.",
    Reason.NO_PRIORS: "The hyperparameters were not checked, since their priors are in the "
    "model: call gs.verify(model, intended, trace=trace).",
    Reason.NO_REFERENCE: "The hyperparameters were not checked: {detail}.",
    Reason.NO_TRACE: "No trace was given.",
    Reason.NO_TEST_INPUTS: "No X_test was given.",
    Reason.NOT_IN_TRACE: "The trace does not show it.",
    Reason.PRIOR_ONLY: "With sigma=None only the prior is stated. To check y and X_test, pass "
    "likelihood=.",
    Reason.STATED_LIKELIHOOD: "With likelihood=, the posterior has no closed form. Only the "
    "location and spread of a trace's draws can be checked.",
    Reason.DISCRETE_DATA: "The problem states Gaussian noise, but the model observes counts. "
    "Set sigma=None, and pass likelihood=.",
    Reason.MODEL_UNREADABLE: "The model could not be read exactly.",
    Reason.CONDITIONAL_FUNCTION: "`{detail}` is drawn given the data, so it shows no prior.",
    Reason.NO_FUNCTION_VARIABLE: "The model has no `{detail}`. If it has one by another name, "
    "pass var=.",
    Reason.IMPROPER_PRIOR: "The model's prior is improper, so it has no p(y).",
    Reason.UNKNOWN_NORMALISATION: "The model does not observe y through a normalised density.",
}


PARTS = ("prior", "likelihood", "posterior", "correlations", "predictions", "trace")

type Aspect = Literal["data", "mean", "kernel", "amplitude", "noise", "likelihood", "predictions"]
type Status = Verdict | Literal["not checked"]


class Overlay(NamedTuple):
    """Reference and actual marginals at `X`, for a figure. A gap up to `max_gap` passes."""

    X: Array
    exact: Marginals
    actual: Marginals
    max_gap: float
    y: Array | None = None


class Part(NamedTuple):
    """One part's outcome, at the hyperparameters where it agreed worst.

    `detail` is the variable text of `note`, and is for display only. `pairs` holds exact
    and actual correlations, shape (2, pairs). A `requested` part must be checked
    for the verdict to be a pass.
    """

    status: Status
    reason: Reason
    detail: str = ""
    gap: float = np.nan
    overlay: Overlay | None = None
    pairs: Array | None = None
    requested: bool = False

    @property
    def note(self) -> str:
        """What was compared, or why nothing was."""
        return NOTES[self.reason].format(detail=self.detail)

    @property
    def is_skipped(self) -> bool:
        return self.requested and self.status == "not checked"


def decide_verdict(parts: Iterable[Part]) -> Verdict:
    """Fail if any part fails. Pass only if every checked part and every requested part passes."""
    return combine_verdicts(
        part.status for part in parts if part.requested or part.status != "not checked"
    )


class Diagnosis(NamedTuple):
    """The explanation of a check's outcome. `Verification` documents the fields."""

    text: str = ""
    differs: tuple[Aspect, ...] = ()
    cause: str | None = None
    implied_lam: float = np.nan
    ridge_explains: bool = False
    setting: dict[str, Any] | None = None
    suggested_code: str = ""


@dataclass(frozen=True, repr=False)
class Verification:
    """Whether a model or a trace is the intended Gaussian process, and if not, why not.

    Attributes
    ----------
    verdict : "pass", "fail" or "inconclusive"
    parts : dict
        For "prior", "likelihood", "posterior", "correlations", "predictions" and "trace": one of
        those verdicts, or "not checked". `details` has each part's `requested`, `status`,
        `reason`, `gap` and `note`.
    gap : float
        The largest difference in the posterior's mean or sd at any input, in exact posterior
        sds. If there is no posterior to compare, the largest gap of the other parts.
    detectable : float
        The smallest gap that fails at any input: the tolerance, plus the Monte Carlo margin in a
        sampled check.
    differs : tuple of str
        Which of "data", "mean", "kernel", "amplitude", "noise", "likelihood" and "predictions"
        differ.
    cause : str or None
        A short name for the fault, if exactly one known fault matches.
    implied_lam : float
        The ridge that comes closest to the model. `ridge_explains` says if it reproduces it.
    setting : dict or None
        For an approximation that is too coarse, the `m` and `c`, or the `Xu`, that would pass.
    draws_needed : int or None
        The draws per chain that should settle an inconclusive check.
    divergences : int
        The number of divergent transitions in the draws that were checked.
    summary, suggested_code : str
        The text of the verdict, and the intended function to write if one is missing.
        `diagnosis` joins them.
    problem : Problem
        The intended one, at the first of the hyperparameters `points`.
    hyperparameters : dict
        By name, a trace's draws and those of the reference posterior.
    """

    verdict: Verdict
    summary: str
    method: Literal["exact", "sampled"]
    tolerance: float
    detectable: float
    problem: Problem
    details: dict[str, Part] = field(compare=False)
    differs: tuple[Aspect, ...] = ()
    cause: str | None = None
    implied_lam: float = np.nan
    ridge_explains: bool = False
    setting: dict[str, Any] | None = field(default=None, compare=False)
    draws_needed: int | None = None
    points: list[VariableValues] = field(default_factory=list, compare=False)
    hyperparameters: dict[str, tuple[Array, Array]] = field(default_factory=dict, compare=False)
    divergences: int = 0
    suggested_code: str = ""

    @property
    def diagnosis(self) -> str:
        return f"{self.summary}\n\n{self.suggested_code}" if self.suggested_code else self.summary

    @property
    def parts(self) -> dict[str, Status]:
        return {name: self.details[name].status for name in PARTS}

    @property
    def gap(self) -> float:
        gaps = {name: part.gap for name, part in self.details.items() if not np.isnan(part.gap)}
        posterior_gaps = [gaps[name] for name in ("posterior", "predictions") if name in gaps]
        return float(max(posterior_gaps or gaps.values(), default=np.nan))

    def __repr__(self) -> str:
        return f"{self.verdict}: {self.diagnosis}"

    def _repr_html_(self) -> str:
        text = html.escape(self.diagnosis)
        style = "white-space:pre-wrap"
        return f'<p style="{style}"><strong>{self.verdict.capitalize()}.</strong> {text}</p>'
