"""`gpstudy run` and `gpstudy report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import xarray as xr

from gpstudy.core.errors import TaskError
from gpstudy.reporting import terminal
from gpstudy.reporting.exhibits import Table
from gpstudy.reporting.outputs import SWEEP_FILE, get_default_directory
from gpstudy.study import library
from gpstudy.study.report.summary import (
    format_headline,
    read_checks,
    sort_failures_first,
    summarize_claims,
)
from gpstudy.study.settings.config import Study

if TYPE_CHECKING:
    from gpstudy.study.execution.runner import RunOptions

_MAX_PRINTED_CHECKS = 12


def run_study(
    study: Study,
    name: str,
    out: Path | None,
    options: "RunOptions",
    command: str,
    as_json: bool,
) -> int:
    """Run `study`, print its verdicts, and return the exit status."""
    from gpstudy.study.execution.planning import plan_tasks

    with terminal.show_spinner("planning"):
        plan = plan_tasks(study)
    for note in plan.notes:
        terminal.print_message(note, stderr=as_json)
    # The default directory depends on the fingerprint, so it never holds another study.
    out = out or get_default_directory(name, plan.fingerprint)
    with terminal.show_task_progress(len(plan.tasks)) as report_progress:
        results = library.run_and_report(plan, out, options, command, report_progress)

    _print_results(results, out, study.seed, as_json)
    if "internal_error" in results.attrs:
        raise TaskError(results.attrs["internal_error"])
    return terminal.EXIT_STATUS[results.attrs["verdict"]]


def _print_results(results: xr.DataTree, out: Path, seed: int, as_json: bool) -> None:
    checks, verdict = read_checks(results), results.attrs["verdict"]
    if as_json:
        paths = {"results": str(out / "results.nc"), "report": str(out / "report.html")}
        rows = checks.drop(columns="location").to_dict("records")
        terminal.print_json({"verdict": verdict, "seed": seed, **paths, "checks": rows})
        return
    claims = summarize_claims(checks).to_numpy().tolist()
    terminal.print_table(Table(caption="", header=["Claim", "Verdict", "Checks"], rows=claims))
    not_passed = sort_failures_first(checks[checks.verdict != "pass"])
    for row in not_passed.head(_MAX_PRINTED_CHECKS).itertuples():
        terminal.print_message(
            f"{row.claim} on {row.location}: {row.name}. {row.note}", row.verdict
        )
    terminal.print_message(format_headline(checks), verdict)
    terminal.print_message(f"Report: {out / 'report.html'}")


def rebuild_report(
    results: Path,
    out: Path | None,
    overwrite: bool,
    markdown: bool,
    as_json: bool,
    *,
    pdf: bool,
    csv: bool,
) -> int:
    """Write the report of the stored `results`, and return the exit status."""
    from gpstudy.study.report.page import build_study_report

    report = build_study_report(library.load(results))
    out = out or (results if results.is_dir() else results.parent)
    with terminal.show_spinner("drawing"):
        paths = {"report": str(report.save(out, markdown, overwrite, pdf=pdf, csv=csv))}
    if pdf:
        paths["figures"] = str(out / "figures")
    if csv:
        paths["table"] = str(out / SWEEP_FILE)
    if as_json:
        terminal.print_json({"verdict": report.verdict, **paths})
        return 0
    for name, path in paths.items():
        terminal.print_message(f"{name.capitalize()}: {path}")
    return 0
