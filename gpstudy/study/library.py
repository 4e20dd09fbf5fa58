"""`gs.run` and `gs.load`."""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from gpstudy.reporting.files import validate_flag, validate_path
from gpstudy.study.execution.validation import load_study
from gpstudy.study.report.summary import format_headline, read_checks, summarize_claims
from gpstudy.study.storage.results import load_results

if TYPE_CHECKING:
    from gpstudy.study.execution.planning import TaskPlan
    from gpstudy.study.execution.runner import ProgressCallback, RunOptions


class StudyResults(xr.DataTree):
    """A DataTree whose HTML representation, in a notebook, starts with the verdicts."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        tree: str = super()._repr_html_()  # type: ignore[no-untyped-call]
        if "checks" not in self.children:
            return tree
        checks = read_checks(self)
        table = summarize_claims(checks).to_html(index=False, border=0)
        data = f"<details><summary>Data</summary>{tree}</details>"
        return f"<p>{html.escape(format_headline(checks))}</p>{table}{data}"


def run(
    study: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
) -> xr.DataTree:
    """Run a study, and return its results.

    Parameters
    ----------
    study : path or dict, optional
        A study file, or the same keys in a dictionary. The default study if omitted.
    out : path, optional
        A directory for `results.nc` and `report.html`. An interrupted run resumes from it.
    seed : int, optional
        Replaces the study's seed.
    workers, scheduler : optional
        Start a local Dask cluster of this size, or use the scheduler at this address.
    overwrite : bool
        Replace results that are already in `out`, and a `report.html` that is not gpstudy's.

    Examples
    --------
    >>> import gpstudy as gs
    >>> gs.run({"claims": "views", "problems": [{"n": 10}]}).attrs["verdict"]
    'pass'
    """
    validated_study = load_study(study, {} if seed is None else {"seed": seed})
    output_directory = None if out is None else validate_path("out", out)

    from gpstudy.study.execution.planning import plan_tasks
    from gpstudy.study.execution.runner import RunOptions

    options = RunOptions(workers, scheduler, validate_flag("overwrite", overwrite))
    plan = plan_tasks(validated_study)
    command = 'gs.run(json.loads(gs.load("results.nc").attrs["study"]))'
    return _as_results(
        run_and_report(plan, output_directory, options, command, lambda finished_count, name: None)
    )


def run_and_report(
    plan: "TaskPlan",
    output_directory: Path | None,
    options: "RunOptions",
    command: str,
    report_progress: "ProgressCallback",
) -> xr.DataTree:
    """Call `run_plan` with the study's report as its page."""
    from gpstudy.study.execution.runner import run_plan
    from gpstudy.study.report import page

    return run_plan(
        plan,
        output_directory,
        options,
        command,
        report_progress,
        lambda results, map_function: page.build_study_report(results).start_rendering(
            map_function
        ),
    )


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read a `results.nc`, or the one in a directory. Loading runs no code.

    Parameters
    ----------
    path : path
        The file, or its directory.

    Examples
    --------
    >>> import tempfile
    >>> import gpstudy as gs
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = gs.run({"claims": "views", "problems": [{"n": 10}]}, out=directory)
    ...     gs.load(directory).attrs["verdict"]
    'pass'
    """
    return _as_results(load_results(validate_path("path", path)))


def _as_results(tree: xr.DataTree) -> xr.DataTree:
    # Building a new root would copy every group below it, several times.
    tree.__class__ = StudyResults
    return tree
