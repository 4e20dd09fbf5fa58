"""Execution of tasks, serially or on a Dask cluster."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.maths.spectrum import SpectrumCache
from gpstudy.study.execution.task import Task, TaskFailure, get_versions, run_task

CONNECT_TIMEOUT_SECONDS = 5
WORKER_TIMEOUT_SECONDS = 30
# A batch lasts about a second at most, and there are enough of them to keep a cluster busy.
_SMALL_TASK_CELLS = 200_000
_MAX_BATCH_SIZE = 10
_MIN_BATCH_COUNT = 200

type _TaskResults = Generator[tuple[Task, xr.DataTree | TaskFailure]]
type Map = Callable[..., Iterator[Any]]


class Executor(contextlib.ExitStack):
    """A context manager that runs tasks. A cluster is started on demand, and closed on exit.

    Attributes
    ----------
    map : callable
        The built-in `map` or, once a local cluster has started, one that runs on its workers.
    """

    def __init__(self, workers: int | None, scheduler: str | None) -> None:
        super().__init__()
        self._workers, self._scheduler = workers, scheduler
        self.map: Map = map

    def run_tasks(self, tasks: list[Task], level: float) -> _TaskResults:
        """Return a generator of each task with its result, in order of completion."""
        if tasks and self._scheduler:
            client = self.enter_context(_connect_to_scheduler(self._scheduler))
        elif tasks and self._workers:
            from gpstudy.study.execution.local_cluster import start_local_client

            client = self.enter_context(start_local_client(self._workers))
            self.map = client.get_executor(pure=False).map
        else:
            return self.enter_context(contextlib.closing(_run_serially(tasks, level)))
        return _run_on_cluster(client, tasks, level)


def _run_serially(tasks: list[Task], level: float) -> _TaskResults:
    """Run `tasks` grouped by setting, so that they share its cached eigendecomposition."""
    by_setting = defaultdict[str, list[Task]](list)
    for task in tasks:
        by_setting[task.point.label].append(task)
    spectra = SpectrumCache()
    for task in itertools.chain(*by_setting.values()):
        yield task, run_task(task, level, get_versions(), spectra)


@contextlib.contextmanager
def _connect_to_scheduler(scheduler: str) -> Iterator[Any]:
    from distributed import Client

    _require_tls_settings(scheduler)
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        timed_out = str(error).startswith("Timed out")
        reason = f"no answer in {CONNECT_TIMEOUT_SECONDS} s" if timed_out else str(error)
        if timed_out and scheduler.startswith("tls://"):
            reason += ". It may not accept the certificate of Dask's distributed.comm.tls settings"
        raise InputError(f"the scheduler at {scheduler} cannot be reached: {reason}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(
                f"the scheduler at {scheduler} has had no workers for {WORKER_TIMEOUT_SECONDS} s"
            ) from None
        yield client


def _require_tls_settings(scheduler: str) -> None:
    """Raise InputError unless Dask's TLS configuration matches the address `scheduler`."""
    import dask.config
    from distributed import Security

    if dask.config.get("distributed.client.security-loader"):
        return  # It supplies the credentials.
    try:
        security = Security()
        context = security.get_connection_args("client")["ssl_context"]
    except (OSError, ValueError) as error:
        raise InputError(f"Dask's distributed.comm.tls settings cannot be used: {error}") from None
    if scheduler.startswith("tls://") and context is None:
        raise InputError(
            f"{scheduler} needs ca-file, client.cert and client.key "
            "in Dask's distributed.comm.tls settings"
        )
    if security.require_encryption and not scheduler.startswith(("tls://", "wss://")):
        raise InputError(f"Dask's settings require encryption, but {scheduler} is not tls://")


def sort_longest_first(tasks: list[Task]) -> list[Task]:
    """Return `tasks` by descending cost for load balancing, with each setting's tasks adjacent."""
    return sorted(
        tasks, key=lambda task: (not task.is_slow, -task.point.setting.n, task.point.label)
    )


def batch_tasks(tasks: list[Task]) -> list[list[Task]]:
    """Return `tasks` in batches. Small tasks share one, which amortises the scheduler's latency."""

    def is_small(task: Task) -> bool:
        has_few_cells = task.point.setting.n * task.effort.replicates <= _SMALL_TASK_CELLS
        return has_few_cells and task.model is None and not task.is_slow

    small_tasks = [task for task in tasks if is_small(task)]
    batch_size = min(_MAX_BATCH_SIZE, 1 + len(small_tasks) // _MIN_BATCH_COUNT)
    single_batches = [[task] for task in tasks if not is_small(task)]
    return single_batches + [list(batch) for batch in itertools.batched(small_tasks, batch_size)]


def _run_batch(batch: list[Task], *arguments: Any) -> list[xr.DataTree | TaskFailure]:
    return [run_task(task, *arguments) for task in batch]


def _run_on_cluster(client: Any, tasks: list[Task], level: float) -> _TaskResults:
    from distributed import KilledWorker, as_completed

    # Each worker gets its own cache, which Dask frees when the study ends or the client dies.
    spectra = client.submit(SpectrumCache, pure=False)
    pending: dict[Any, list[Task]] = {}
    completed = as_completed(loop=client.loop)

    def submit_batch(batch: list[Task], index: int) -> None:
        arguments = (batch, level, get_versions(), spectra)
        future = client.submit(_run_batch, *arguments, pure=False, priority=-index)
        pending[future] = batch
        completed.add(future)

    for index, batch in enumerate(batch_tasks(sort_longest_first(tasks))):
        submit_batch(batch, index)
    for future in completed:
        batch = pending.pop(future)
        if future.cancelled():
            raise ConnectionError("the scheduler was lost; the same command will carry on")
        error = future.exception()
        if error is None:
            yield from zip(batch, future.result(), strict=True)
        elif len(batch) > 1:
            for task in batch:  # Retry singly, so that one task cannot fail the others.
                submit_batch([task], 0)
        elif isinstance(error, KilledWorker):
            yield batch[0], TaskFailure("Every worker that ran this task died")
        else:
            # `run_task` catches errors, so the worker failed to load the task. That is not a bug.
            yield batch[0], TaskFailure(TaskFailure.from_error(error, batch[0]).message)
        future.release()
