"""A user's claim, wrapped so that its errors are reported as input errors of its own tasks."""

import contextlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr
from pydantic import ValidationError

from gpstudy.comparison.checks import Check
from gpstudy.core.errors import InputError
from gpstudy.reporting.exhibits import Chart, Exhibit, RankPlot, Table
from gpstudy.reporting.redaction import redact_paths
from gpstudy.study.claims import list_claim_names
from gpstudy.study.experiments.claim import REPORT_ATTRIBUTES, Claim, Need, Outcome, TaskNumbers
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.user_code import PythonObject, UserCode, is_user_code

# The names of a report's other sections.
_RESERVED_NAMES = ("findings", "notation", "slips", "sampling", "methods")


def get_claim_name(source: str | PythonObject) -> str:
    """Return the name of `source` in results and reports: a file's stem, or an object's title."""
    if not is_user_code(source):
        return str(source)
    text = source.label.lower() if isinstance(source, PythonObject) else Path(source).stem
    name = re.sub(r"\W+", "-", text).strip("-") or "claim"
    if name in (*list_claim_names(), *_RESERVED_NAMES):
        raise InputError(f"your claim is named {name!r}, which gpstudy reserves: rename it")
    return name


def load_claim(code: UserCode, swept: Collection[str] = ()) -> Claim:
    """Return the claim in `code`, with functions that raise InputError and validate their results.

    `swept` holds the names of the swept dimensions, which the claim's data must not use.
    """
    claim = code.load()
    if not isinstance(claim, Claim):
        origin = f"CLAIM in {Path(code.file.path).name}" if code.file else "a claim"
        raise InputError(f"{origin} must be a gpstudy.claims.Claim, not a {type(claim).__name__}")
    _require_no_report_attributes(claim)
    call = partial(_call_user_code, code)
    try:
        claim.build_chapter("", [])
        needs = [
            Need(partial(call, need.holds), need.description)
            for need in (claim.needs, *claim.assumes)
        ]
    except (ValidationError, AttributeError, TypeError):
        raise InputError(
            f"the claim {claim.title!r} needs text for its title, statement and why, a list of "
            "formulas, a Need as needs, and a tuple of them as assumes"
        ) from None

    def run(case: Case) -> Outcome:
        outcome = _validate_outcome(call(claim.run, case), swept)
        return outcome._replace(checks=[_wrap_check(check, call) for check in outcome.checks])

    def show(results: Sequence[TaskNumbers]) -> list[Exhibit]:
        try:
            return _validate_exhibits(call(claim.show, results))
        except InputError as error:
            message = redact_paths(str(error), [code.file.directory] if code.file else [])
            caption = "The claim's figures could not be made."
            return [Table(caption=caption, header=["Error"], rows=[[message]])]

    reads = partial(call, claim.reads) if callable(claim.reads) else claim.reads
    return replace(claim, run=run, show=show, needs=needs[0], assumes=tuple(needs[1:]), reads=reads)


def _require_no_report_attributes(claim: Claim) -> None:
    """Reject an attribute that would have no effect, since a report runs no user code."""
    for name in REPORT_ATTRIBUTES:
        if getattr(claim, name) != getattr(Claim, name):
            raise InputError(
                f"the claim {claim.title!r} sets {name}, which has no effect: a report reads it "
                "from built-in claims only. Remove it"
            )


def _call_user_code(code: UserCode, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with code.file.wrap_user_code() if code.file else contextlib.nullcontext():
            return function(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{type(error).__name__}: {error}".splitlines()[0]) from error


def _wrap_check(check: Check, call: Callable[..., Any]) -> Check:
    # A check with random=False gets no share of the false-alarm rate, so it could not reject.
    if not check.random and call(check.test, 0.5).mcse > 0:
        raise InputError(f"the check {check.name!r} tests random numbers, so give it random=True")
    controls = {label: partial(call, test) for label, test in check.controls.items()}
    return replace(check, test=partial(call, check.test), controls=controls)


def _validate_exhibits(exhibits: object) -> list[Exhibit]:
    if not isinstance(exhibits, list) or not all(
        isinstance(exhibit, Chart | Table | RankPlot) for exhibit in exhibits
    ):
        raise InputError("show must return a list of charts and tables")
    for chart in (exhibit for exhibit in exhibits if isinstance(exhibit, Chart)):
        if not chart.panels:
            raise InputError("a chart needs at least one panel")
        for series in (series for panel in chart.panels for series in panel.series):
            if len({len(series.x), len(series.y), len(series.low), len(series.high)} - {0}) > 1:
                raise InputError(f"the series {series.label!r} has x and y of different lengths")
    return exhibits


def _validate_outcome(outcome: object, swept: Collection[str]) -> Outcome:
    if not (isinstance(outcome, Outcome) and isinstance(outcome.data, xr.Dataset)):
        raise InputError("run must return Outcome(data, checks), with an xarray Dataset as data")
    checks = outcome.checks
    if not (isinstance(checks, list | tuple) and checks):
        raise InputError("run must return a list of at least one check")
    for check in checks:
        if not isinstance(check, Check):
            raise InputError(f"each check must be a Check, not a {type(check).__name__}")
        if not check.controls:
            raise InputError(f"the check {check.name!r} has no control, so it could never pass")
    for name in [*outcome.data.variables, *outcome.data.dims]:
        if not (isinstance(name, str) and re.fullmatch(r"\w[^/]*", name)):
            raise InputError(f"the name {name!r} in the claim's data cannot be stored")
        if name in (*swept, "verdict"):
            raise InputError(f"the claim's data use the name {name!r}, as its sweep does")
    for name, variable in outcome.data.variables.items():
        if variable.dtype.kind not in "bfiuU":
            raise InputError(f"{name} in the claim's data must hold real numbers or text")
    return outcome._replace(data=outcome.data.drop_attrs())
