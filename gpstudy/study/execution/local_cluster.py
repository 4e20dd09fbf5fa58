"""A Dask cluster on this machine, open only to its own processes, for long, CPU-bound tasks."""

import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from typing import Any

import dask.config
from distributed import Client, LocalCluster, WorkerPlugin

from gpstudy.core.gc_settings import configure_garbage_collection

_LOOPBACK = "127.0.0.1"
_DASK_CONFIG = {
    # The status servers ask for no certificate, and would show logs and tasks to any account.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # These samplers feed a dashboard that is not shown, and take the GIL from the tasks.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "1s",
    # No task waits behind a long one while another worker is free.
    "distributed.scheduler.worker-saturation": 1.0,
    # Dask's default makes malloc hand each array back to the system, and fault it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}


@contextlib.contextmanager
def start_local_client(workers: int) -> Iterator[Any]:
    """Yield a client of `workers` new processes, which terminate on exit."""
    with (
        _restore_environment(),
        # Workers import from this directory, so no other account may have access.
        tempfile.TemporaryDirectory(prefix="gpstudy-") as temporary_directory,
        dask.config.set(_DASK_CONFIG | {"temporary-directory": temporary_directory}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=None,
            host=_LOOPBACK,
            # Every connection needs a certificate that is made for this cluster alone.
            security=True,
            # Even with no dashboard there is a status server, by default on every interface.
            dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            plugins=[_WorkerSetup(workers)],
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextlib.contextmanager
def _restore_environment() -> Iterator[None]:
    """On exit, remove the thread limits that Dask adds to os.environ for its workers."""
    original_names = set(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_names:
            del os.environ[name]


def assign_cores(cores: set[int], index: int, workers: int) -> set[int]:
    """Return the cores of worker `index`, or all `cores` if they cannot be split evenly."""
    return cores if len(cores) % workers else set(sorted(cores)[index::workers])


class _WorkerSetup(WorkerPlugin):
    """Configures each worker process on startup, including a restarted one."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def setup(self, worker: Any) -> None:
        # Ctrl-C reaches the workers too. They ignore it, and the parent process stops them.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        configure_garbage_collection()
        # Figures are drawn outside the main thread, where a window cannot be made.
        with contextlib.suppress(ImportError):  # Only the figures need matplotlib.
            import matplotlib as mpl

            mpl.use("agg")
        # nutpie starts threads for each fit, which would compete for the other workers' cores.
        if hasattr(os, "sched_setaffinity"):
            cores = assign_cores(os.sched_getaffinity(0), int(worker.name), self._workers)
            os.sched_setaffinity(0, cores)
