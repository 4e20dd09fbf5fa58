"""The definition of a claim. Each module of `claims/` defines one, as `CLAIM`."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import xarray as xr

from gpstudy.comparison.checks import Check
from gpstudy.maths.filters import RIDGE
from gpstudy.reporting.exhibits import Chapter, Exhibit, Panel
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.settings.case import Case

# The keys of `Case.X_test` and `Case.X_risk`, for `Claim.reads`.
TEST_INPUT_KEYS = ("test_inputs", "test_input_count")


class Outcome(NamedTuple):
    """An experiment's stored data, its checks, and its posterior draws if it sampled."""

    data: xr.Dataset
    checks: list[Check]
    trace: xr.DataTree | None = None


class TaskNumbers(NamedTuple):
    """A task's label and stored data. `data.attrs` holds its setting and `lam_star`."""

    label: str
    data: xr.Dataset


class Need(NamedTuple):
    """A condition on a `Case`. Messages put `description` after the words "it needs"."""

    holds: Callable[[Case], bool]
    description: str


class Topic(NamedTuple):
    """The subject of a finding. A report has one finding per topic, in order of `position`."""

    position: float
    name: str


class Finding(NamedTuple):
    """A result for the opening section of a report.

    `heading` has no final full stop, so that a `FindingClause` can extend it. `problem` is the
    label of the problem that `text` describes, if there is only one.
    """

    heading: str
    text: str
    panel: Panel
    caption: str
    problem: str = ""


class FindingBuilder(NamedTuple):
    """Builds a claim's finding from the data of all its tasks, if each has `variables`."""

    topic: Topic
    variables: set[str]
    build: Callable[[list[xr.Dataset]], Finding]


class FindingClause(NamedTuple):
    """Extends the heading of the finding on `topic`, if this claim passed on its problem."""

    topic: Topic
    text: str


class SweepMetric(NamedTuple):
    """The variable that a sweep plots. The lowest values of `priority` are plotted first.

    With `is_error`, it is an error against f, and the label and caption say where f comes from.
    `prediction` names a variable to draw as the line, in place of one that joins the points. With
    `leads_size_sweep`, a sweep over n puts this plot and the claim's finding first.
    """

    variable: str
    label: str
    priority: float = math.inf
    is_error: bool = True
    prediction: str = ""
    leads_size_sweep: bool = False


ANY_PROBLEM = Need(lambda case: True, "any problem")
MATCHED_TRUTH = Need(
    lambda case: case.setting.is_matched, "data from the fitted model, and not another truth"
)
RIDGE_ESTIMATOR = Need(lambda case: case.estimator is RIDGE, "the estimator ridge")
POSITIVE_NOISE = Need(lambda case: case.setting.sigma > 0, "a positive sigma")
SAME_INPUTS = Need(
    lambda case: not case.setting.is_shifted,
    "test inputs from the distribution of the training inputs",
)


# The topics that more than one claim, or a sweep, can report on.
RIDGE_TOPIC = Topic(2, "ridge")
RATE_TOPIC = Topic(3, "rate")

# The attributes of `Claim` that a report reads from built-in claims only.
REPORT_ATTRIBUTES = ("uses_targets", "part", "finding", "sweep_metric", "describe_methods")


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A statement, the experiment that checks it, and how to show the result.

    Attributes
    ----------
    title, statement, why : str
        The text of its section in a report.
    formulas : list of str
        In LaTeX.
    run : function
        From a `Case` to an `Outcome`.
    show : function
        From the data of up to six settings to a list of charts and tables.
    supports_estimators, supports_zero_noise : bool
        Whether `run` uses `case.estimator`, and whether it is valid at σ = 0. If not, ridge and a
        positive σ are premises.
    needs : Need
        The kind of problem that the claim is about.
    assumes : tuple of Need
        Its premises. A study notes each problem that violates one.
    runs_by_default : function
        Whether it runs on a case when the study names no claims.
    reads : collection of str, or a function from a `Case` to one, optional
        The study keys that `run` reads, besides those that define `case.problem`. A study is
        refused if it sets a key that no claim reads. None stands for every key.
    ignores : collection of str
        The keys of `case.problem`, such as `sigma`, that the outcome does not depend on.
    position : float
        Its sort key in a report.
    per_model : bool
        Whether it runs once for each PyMC model, which is then `case.model`.
    select_models : function
        With `per_model`, from the study's models to those that it runs on. None in the result
        stands for a task with no `case.model`.
    is_slow : bool
        Whether workers start its tasks first.
    linear_time : bool
        Whether it needs no Gram matrix for a state-space kernel on one input column, so that n
        may exceed the limit for dense solvers.
    uses_targets : bool
        Whether it fits a table's targets. If not, its section says that f and y are simulated.
    part : str
        The heading that its section appears under. Parts are in order of their first claims.
    finding : FindingBuilder or FindingClause, optional
        What it adds to the opening section of a report if it passes.
    sweep_metric : SweepMetric, optional
        What a sweep plots. By default, a variable is selected by its name.
    describe_methods : function
        From a stored study's keys to a sentence for the Methods section.

    Notes
    -----
    A report is built from stored results, and runs none of the user's code. So a user's claim
    is refused if it sets `uses_targets` or an attribute after it.
    """

    title: str
    statement: str
    run: Callable[[Case], Outcome]
    show: Callable[[Sequence[TaskNumbers]], list[Exhibit]] = lambda results: []
    formulas: list[str] = field(default_factory=list)
    why: str = ""
    supports_estimators: bool = False
    supports_zero_noise: bool = False
    needs: Need = ANY_PROBLEM
    assumes: tuple[Need, ...] = (MATCHED_TRUTH,)
    runs_by_default: Callable[[Case], bool] = lambda case: True
    reads: Collection[str] | Callable[[Case], Collection[str]] | None = None
    ignores: Collection[str] = ()
    position: float = math.inf
    per_model: bool = False
    select_models: Callable[[list[ModelFile]], Sequence[ModelFile | None]] = list
    is_slow: bool = False
    linear_time: bool = False
    uses_targets: bool = False
    part: str = ""
    finding: FindingBuilder | FindingClause | None = None
    sweep_metric: SweepMetric | None = None
    describe_methods: Callable[[Mapping[str, Any]], str] = lambda study: ""

    def list_premises(self) -> list[Need]:
        """Return `assumes`, with the premises on the estimator and the noise."""
        premises = list(self.assumes)
        if not self.supports_estimators:
            premises.append(RIDGE_ESTIMATOR)
        if not self.supports_zero_noise:
            premises.append(POSITIVE_NOISE)
        return premises

    def build_chapter(self, name: str, results: Sequence[TaskNumbers]) -> Chapter:
        return Chapter(
            name=name,
            title=self.title,
            statement=self.statement,
            formulas=self.formulas,
            why=self.why,
            exhibits=self.show(results) if results else [],
        )


def find_claim(name: str) -> Claim:
    """Return the built-in claim called `name`."""
    claim: Claim = import_module(f"gpstudy.study.claims.{name.replace('-', '_')}").CLAIM
    return claim


def get_positive_ridge_keys(case: Case) -> tuple[str, ...]:
    """Return `Claim.reads` for a claim that skips λ = 0: `lam`, unless it holds only 0."""
    return ("lam",) if any(case.setting.lam or ()) else ()


def at_each(symbol: str, values: Iterable[float]) -> list[str]:
    """Return a label such as "λ = 0.01" for each of `values`, for a test's `where`."""
    return [f"{symbol} = {v:,}" if isinstance(v, int) else f"{symbol} = {v:.3g}" for v in values]
