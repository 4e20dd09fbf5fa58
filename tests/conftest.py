import functools
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer.main
from forked_process import ForkedProcess
from hypothesis import settings
from sklearn.gaussian_process.kernels import Matern
from threadpoolctl import threadpool_limits

import gpstudy as gs
from gpstudy.cli import main
from gpstudy.core.gc_settings import configure_garbage_collection

TESTS_DIRECTORY = Path(__file__).parent
# These run first and in this order, so that no worker is left with a long file while the other is
# idle. The first compiles the state-space solver, which two workers would otherwise both do.
SLOW_PATHS = [
    "maths/test_state_space.py",
    "study/test_recovery.py",
    "verification",
    "reporting/test_pages.py",
    "test_tutorials.py",
    "test_examples.py",
    "simulation",
]
END_TO_END_FIXTURES = {"spawn", "fork", "browser", "default_study"}
# Typer rebuilds every command's parser on each call, and the tests make hundreds of calls.
get_cached_command = functools.cache(typer.main.get_command)

configure_garbage_collection()
os.environ["MPLBACKEND"] = "Agg"
# PyTensor otherwise records the call stack of each new variable, as an aid to debugging.
os.environ.setdefault("PYTENSOR_FLAGS", "traceback__limit=0")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if END_TO_END_FIXTURES.intersection(item.fixturenames):
            item.add_marker("end_to_end")
    prefixes = [str(TESTS_DIRECTORY / path) for path in SLOW_PATHS]
    items.sort(key=lambda item: [not str(item.path).startswith(prefix) for prefix in prefixes])


def pytest_collection_finish():
    # Imported modules live until exit, so no later garbage collection needs to traverse them.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _one_blas_thread():
    # Test processes share the cores, and BLAS threads that contend for them are slow.
    import scipy.linalg  # noqa: F401

    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with threadpool_limits(1):
        yield


@pytest.fixture
def reference():
    """A singular problem whose answers were computed at 50 digits."""
    X, y = [0, 0.1, 0.1, 0.35, 0.6, 1], [0.3, 0.9, 0.5, -0.2, -1.1, 0.4]
    return gs.Problem(X, Matern(0.3, nu=1.5), rho=1.5, sigma=0.4, y=y)


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    X = np.sort(rng.uniform(size=40))
    return gs.Problem(X, Matern(0.2, nu=1.5), 1.3, 0.3, np.sin(7 * X) + 0.3 * rng.normal(size=40))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(typer.main, "get_command", get_cached_command)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def stub_svg_rendering(monkeypatch):
    """Build each figure of a page, but skip its layout and SVG, which take 85% of the time."""
    monkeypatch.setattr("gpstudy.reporting.figures.render_svg", lambda figure: b"<svg/>")


@pytest.fixture
def stub_figures(monkeypatch):
    """Build no figure of a page, for tests that only repeat the figures of other tests."""
    monkeypatch.setattr("gpstudy.reporting.document.Image.render_svg", lambda image: b"<svg/>")
    monkeypatch.setattr("gpstudy.reporting.document.Image.render_pdf", lambda image: b"%PDF")


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    """Start real Python processes, and end any that a test leaves running."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY / "startup"), prepend=os.pathsep)
    processes = []

    def start_process(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path}
        # A test run in the background ignores Ctrl-C, and its children would inherit that.
        pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, text=True, **pipes | options))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Start `ForkedProcess` objects, and end any that a test leaves running."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS_DIRECTORY / "startup"), prepend=os.pathsep)
    processes = []

    def start_process(module, *arguments, cwd=tmp_path, **options):
        stderr_path = tmp_path / f"stderr-{len(processes)}.txt"
        process = ForkedProcess(module, arguments, stderr_path, cwd=cwd, **options)
        process.start()
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.join()
