"""`python -m MODULE` in a fork of a server process, which imports PyMC and Dask only once.

A new interpreter spends about 5 s on those imports. A fork draws no figures and does not run
`atexit` handlers, and its environment variables are the server's. Use the `spawn` fixture to test
any of those.
"""

import multiprocessing
import os
import resource
import runpy
import signal
import sys
from unittest import mock

# The server skips a module that it cannot import, so these affect only the speed.
PRELOADED_MODULES = [
    "pytest",
    "distributed.cli.dask_worker",
    "gpstudy.cli",
    "gpstudy.simulation.draws.native",
    "gpstudy.study.claims.equivalence",
    "gpstudy.study.claims.expected_risk",
    "gpstudy.study.commands",
    "gpstudy.study.execution.runner",
    "gpstudy.study.report.page",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


class ForkedProcess(CONTEXT.Process):
    """Runs `module` with `arguments` in `cwd`, and writes its standard error to `stderr_path`.

    `patches` maps dotted names to the values that they have in the process.
    """

    def __init__(self, module, arguments, stderr_path, *, cwd, patches=None, max_file_bytes=None):
        super().__init__()
        self._argv = [module, *map(str, arguments)]
        self._stderr_path = stderr_path
        self._cwd = cwd
        self._patches = patches or {}
        self._max_file_bytes = max_file_bytes

    def run(self):
        os.chdir(self._cwd)
        with self._stderr_path.open("w") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A test run in the background ignores Ctrl-C, and its children would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self._max_file_bytes,) * 2)
        patches = {"gpstudy.reporting.document.Image.render_svg": lambda image: b"<svg/>"}
        for name, value in (patches | self._patches).items():
            mock.patch(name, value).start()
        sys.argv = self._argv
        runpy.run_module(self._argv[0], run_name="__main__")

    def read_stderr(self):
        """Wait for the process to exit, and return its standard error."""
        self.join()
        return self._stderr_path.read_text()
