"""A study's output directory: its lock, its checkpoints, and the reuse of stored results."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.reporting.files import remove_if_empty, remove_partial_files, require_real_directory
from gpstudy.reporting.outputs import HTML_FILE, RESULTS_FILE, OutputDirectory, Page, compute_run_id
from gpstudy.study.execution.planning import TaskPlan
from gpstudy.study.execution.task import Task
from gpstudy.study.storage.checkpoints import load_checkpoint, save_checkpoint
from gpstudy.study.storage.results import load_results, serialize_tree
from gpstudy.study.storage.schema import compute_names_checksum

# A checkpoint's path is .unfinished/<plan fingerprint>/<prefix of the task's identity>.npz.
_IDENTITY_LENGTH = 24
_FINGERPRINT_GLOB = "[0-9a-f]" * 64
_IDENTITY_GLOB = "[0-9a-f]" * _IDENTITY_LENGTH
# Each unlink can block for milliseconds, so they run concurrently.
_UNLINK_THREADS = 16


class StudyDirectory:
    """The output directory `path` of the run of `plan`."""

    def __init__(self, path: Path, plan: TaskPlan, overwrite: bool) -> None:
        tables = [Path(table) for problem in plan.study.problems for table in problem.tables]
        self._outputs = OutputDirectory(path, "run", overwrite, tables)
        self._path = path
        self._plan = plan
        self._checkpoint_root = path / ".unfinished"

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's lock. The operating system releases it if the process dies."""
        self._outputs.require_available_names(HTML_FILE)
        for directory in [self._checkpoint_root, *self._checkpoint_root.glob(_FINGERPRINT_GLOB)]:
            require_real_directory(directory)
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._path / ".gpstudy.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another run is writing to {self._path}") from None
        with lock:
            for directory in [self._path, *self._checkpoint_root.glob(_FINGERPRINT_GLOB)]:
                remove_partial_files(directory)
            yield

    def load_reusable_results(self) -> xr.DataTree | None:
        """Return this plan's complete stored results, or None if tasks have to run.

        Without `overwrite`, raise InputError if running would replace other or edited results.
        """
        file = self._path / RESULTS_FILE
        if file.is_dir():
            raise InputError(f"{file} is a directory; move it, or choose another --out")
        if self._outputs.overwrite:
            return None
        if any(path.parent.name != self._plan.fingerprint for path in self._list_checkpoints()):
            raise self._build_mismatch_error()
        if not os.path.lexists(file):
            return None
        try:
            stored = load_results(file)
        except InputError as error:
            raise InputError(f"{error}. Pass --overwrite to replace it") from None
        if stored.attrs["fingerprint"] != self._plan.fingerprint:
            raise self._build_mismatch_error()
        if all(map(_is_reusable, self._plan.tasks)) and not stored.attrs["crashed_tasks"]:
            return stored
        if file.is_symlink():
            raise InputError(f"{file} is a link. Pass --overwrite to replace it")
        if stored.attrs.get("names_checksum") != compute_names_checksum(stored):
            raise InputError(f"{file} has been edited. Pass --overwrite to replace it")
        return None

    def load_task_result(self, task: Task) -> xr.DataTree | None:
        """Return the checkpoint of `task`, or None if it is missing, corrupt or not reusable."""
        return load_checkpoint(self._get_checkpoint_path(task)) if _is_reusable(task) else None

    def save(self, task: Task, result: xr.DataTree) -> None:
        if _is_reusable(task):
            save_checkpoint(result, self._get_checkpoint_path(task))

    def finish(self, results: xr.DataTree) -> None:
        """Write `results`, and delete the checkpoints unless failed tasks have to be rerun."""
        self._outputs.write_results(serialize_tree(results))
        obsolete = self._list_checkpoints()
        if results.attrs["crashed_tasks"]:
            obsolete = [path for path in obsolete if path.parent.name != self._plan.fingerprint]
        with ThreadPoolExecutor(_UNLINK_THREADS) as pool:
            list(pool.map(Path.unlink, obsolete))
        for directory in [*self._checkpoint_root.glob(_FINGERPRINT_GLOB), self._checkpoint_root]:
            remove_if_empty(directory)

    def write_page(self, page: Page, results: xr.DataTree) -> None:
        self._outputs.write_page(HTML_FILE, page, {}, compute_run_id(results.attrs))

    def _build_mismatch_error(self) -> InputError:
        return InputError(
            f"{self._path} holds results of a different study, or of other data, models or "
            "versions. Pass --overwrite to replace them, or choose another --out"
        )

    def _list_checkpoints(self) -> list[Path]:
        """Return the checkpoints of all studies. Files with other names are not gpstudy's."""
        return list(self._checkpoint_root.glob(f"{_FINGERPRINT_GLOB}/{_IDENTITY_GLOB}.npz"))

    def _get_checkpoint_path(self, task: Task) -> Path:
        return (
            self._checkpoint_root
            / self._plan.fingerprint
            / f"{task.identity[:_IDENTITY_LENGTH]}.npz"
        )


def _is_reusable(task: Task) -> bool:
    """Return whether `task` runs no user code, whose inputs cannot be fingerprinted."""
    return not task.runs_users_code
