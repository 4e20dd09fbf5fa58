"""A sweep of 2,000 small tasks: the time to store and load it, and the speed-up on two workers."""

import tempfile
from pathlib import Path
from unittest import mock

import gpstudy as gs
from benchmarks.harness import call_in_subprocess, print_result, time_call
from benchmarks.study import measure_worker_speedup
from gpstudy.study.execution.output_directory import StudyDirectory

SMALL_TASKS = f"""
claims = ["expected-risk", "bias-variance"]
[[problems]]
n = {list(range(20, 40))}
sigma = {[step / 100 for step in range(10, 60)]}
"""


def time_run_and_storage(study, output_directory):
    """Return the seconds of the run, and the part spent writing checkpoints and results.nc."""
    storage_seconds = []

    def wrap_with_timer(method):
        return lambda *arguments: storage_seconds.append(time_call(method, *arguments)[0])

    with mock.patch.multiple(
        StudyDirectory,
        save=wrap_with_timer(StudyDirectory.save),
        finish=wrap_with_timer(StudyDirectory.finish),
    ):
        return time_call(gs.run, study, output_directory)[0], sum(storage_seconds)


def time_load(output_directory):
    seconds, results = time_call(gs.load, output_directory)
    return seconds, results["tasks"].sizes["task"]


def run_benchmark(options):
    with tempfile.TemporaryDirectory() as directory:
        study, output_directory = Path(directory, "study.toml"), str(Path(directory, "out"))
        study.write_text(SMALL_TASKS)
        total_seconds, storage_seconds = call_in_subprocess(
            time_run_and_storage, str(study), output_directory
        )
        load_seconds, task_count = call_in_subprocess(time_load, output_directory)
    assert task_count == 2000
    for name, seconds in {"storing": storage_seconds, "gs.load": load_seconds}.items():
        detail = f"{seconds:.1f} s of {total_seconds:.0f} s"
        print_result(
            f"2,000 small tasks: {name}, fraction of the run",
            seconds / total_seconds,
            detail,
            at_most=0.1,
        )
    measure_worker_speedup("2,000 small tasks", SMALL_TASKS, at_least=1.6)
