"""Running a plan, and resuming from the checkpoints of an earlier run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.core.validation import validate_integer
from gpstudy.reporting.outputs import Page
from gpstudy.study.execution.assembly import assemble_results
from gpstudy.study.execution.executor import Executor, Map
from gpstudy.study.execution.output_directory import StudyDirectory
from gpstudy.study.execution.planning import TaskPlan
from gpstudy.study.execution.task import TaskFailure

MAX_WORKERS = 256

# Called with the number of tasks finished, and the name of the last one.
type ProgressCallback = Callable[[int, str], None]
# Starts rendering the figures through a `map`, and returns a function that finishes the page.
type PageStarter = Callable[[xr.DataTree, Map], Callable[[], Page]]


@dataclass(frozen=True)
class RunOptions:
    """Where tasks run, and whether output may be replaced. These do not affect the results."""

    workers: int | None = None
    scheduler: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.scheduler, str | None):
            raise InputError(f"scheduler must be an address, not a {type(self.scheduler).__name__}")
        if self.workers is not None and self.scheduler is not None:
            raise InputError("give either workers or scheduler, not both")
        if self.workers is not None and validate_integer("workers", self.workers) > MAX_WORKERS:
            raise InputError(f"workers is limited to {MAX_WORKERS}; use a scheduler for more")


def run_plan(
    plan: TaskPlan,
    output_directory: Path | None,
    options: RunOptions,
    command: str,
    report_progress: ProgressCallback,
    start_page: PageStarter,
) -> xr.DataTree:
    """Run the tasks that `output_directory` lacks, and write the results and the report there."""
    executor = Executor(options.workers, options.scheduler)
    if output_directory is None:
        with executor:
            return assemble_results(
                plan, _collect_task_results(plan, None, executor, report_progress), command
            )
    directory = StudyDirectory(output_directory, plan, options.overwrite)
    with directory.acquire_lock(), executor:
        if (results := directory.load_reusable_results()) is not None:
            report_progress(len(plan.tasks), "kept from an earlier run")
            finish_page = start_page(results, executor.map)
        else:
            results = assemble_results(
                plan, _collect_task_results(plan, directory, executor, report_progress), command
            )
            # Workers render while this process writes. Results are written even if the page fails.
            try:
                finish_page = start_page(results, executor.map)
            finally:
                directory.finish(results)
        directory.write_page(finish_page(), results)
    return results


def _collect_task_results(
    plan: TaskPlan,
    directory: StudyDirectory | None,
    executor: Executor,
    report_progress: ProgressCallback,
) -> dict[str, xr.DataTree | TaskFailure]:
    results: dict[str, xr.DataTree | TaskFailure] = {}
    if directory is not None:
        checkpoints = {task.identity: directory.load_task_result(task) for task in plan.tasks}
        results |= {identity: tree for identity, tree in checkpoints.items() if tree is not None}
        if results:
            report_progress(len(results), "kept from an earlier run")
    remaining = [task for task in plan.tasks if task.identity not in results]
    for task, result in executor.run_tasks(remaining, plan.level):
        if directory is not None and not isinstance(result, TaskFailure):
            directory.save(task, result)
        results[task.identity] = result
        report_progress(len(results), f"{task.claim} on {task.label}")
    return results
