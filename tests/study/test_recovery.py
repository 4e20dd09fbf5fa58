"""Interrupted, concurrent and distributed runs, with real processes."""

import json
import os
import signal
import socket
import time

import psutil
import pytest
from distributed import Client, LocalCluster

import gpstudy as gs

# The model blocks while the file `block` exists, so that a test can act in the middle of a run.
BLOCKING_MODEL = """
import os, pathlib, time
import pymc as pm
from noise import FACTOR
def build(problem):
    directory = pathlib.Path({directory!r})
    (directory / f"reached-{{os.getpid()}}").touch()
    while (directory / "block").exists():
        time.sleep(0.05)
    if (directory / "fault").exists():
        raise RuntimeError("model failed")
    with pm.Model() as model:
        z = pm.Normal("z", shape=problem.n)
        f = pm.Deterministic("f", problem.rho * problem.spectrum.compute_root() @ z)
        pm.Normal("y", f, FACTOR * problem.sigma, observed=problem.y)
    return model
"""
STUDY = """
claims = ["views", "equivalence", "expected-risk"]
models = ["blocking.py"]
designs = 2
[[problems]]
n = [6, 9]
"""
RUN = ["run", "study.toml", "--out", "out"]
# The command, in a process that cannot draw, so that only its workers can.
NO_DRAWING_PROGRAM = """
import runpy
from gpstudy.reporting import figures
del figures.render_svg
runpy.run_module("gpstudy", run_name="__main__")
"""


def write_study(directory):
    (directory / "blocking.py").write_text(BLOCKING_MODEL.format(directory=str(directory)))
    (directory / "noise.py").write_text("FACTOR = 1")
    (directory / "study.toml").write_text(STUDY)
    return directory / "study.toml"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return gs.run(write_study(tmp_path_factory.mktemp("expected")))


@pytest.fixture(autouse=True)
def study(tmp_path):
    return write_study(tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def wait_for_blocked_pid(directory):
    """Return the id of the first process that reaches the model."""
    return int(wait_until(lambda: list(directory.glob("reached-*")))[0].name.split("-")[1])


def assert_same_numbers(directory, expected):
    results = gs.load(directory / "out")
    assert results.attrs["verdict"] == "pass"
    for group in ("checks", "claims", "traces"):
        for node in expected[group].leaves:
            assert node.to_dataset().equals(results[node.path].to_dataset())


@pytest.mark.usefixtures("stub_figures")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_resumes_from_its_checkpoints(fork, cli, tmp_path, expected, signal_number):
    (tmp_path / "block").touch()
    run = fork("gpstudy", *RUN)
    wait_for_blocked_pid(tmp_path)
    second = cli(*RUN, "--overwrite")
    assert second.status == 2
    assert second.err == "gpstudy: another run is writing to out\n"
    os.kill(run.pid, signal_number)
    assert "Traceback" not in run.read_stderr()
    assert run.exitcode == (130 if signal_number == signal.SIGINT else -9)
    (tmp_path / "block").unlink()
    assert cli(*RUN, "--seed", 1).status == 2
    assert cli(*RUN).err.startswith("[1/6] kept from an earlier run\n[2/6] ")
    assert_same_numbers(tmp_path, expected)
    assert not (tmp_path / "out" / ".unfinished").exists()


@pytest.mark.usefixtures("stub_figures")
def test_run_exits_with_status_2_on_full_disk_and_then_resumes(fork, cli, tmp_path, expected):
    run = fork("gpstudy", *RUN, max_file_bytes=200_000)
    last_line = run.read_stderr().splitlines()[-1]
    assert run.exitcode == 2
    assert last_line.endswith("File too large")
    assert not list((tmp_path / "out").rglob("*.partial"))
    assert cli(*RUN).err.startswith("[1/6] kept")
    assert_same_numbers(tmp_path, expected)


@pytest.mark.usefixtures("stub_figures")
def test_failed_task_is_reported_and_other_results_are_kept(cli, tmp_path, expected):
    (tmp_path / "fault").touch()
    result = cli(*RUN, "--json")
    checks = json.loads(result.out)["checks"]
    notes = [check["note"] for check in checks if check["verdict"] != "pass"]
    assert result.status == 3
    assert len(notes) == 2
    for part in ("blocking.py, line 11", "model failed", "n = 6", "seed"):
        assert part in notes[0]
    (tmp_path / "fault").unlink()
    assert cli(*RUN).err.startswith("[4/6] kept")
    assert_same_numbers(tmp_path, expected)


@pytest.mark.usefixtures("stub_figures")
def test_results_of_another_study_are_replaced_only_with_overwrite(cli, tmp_path):
    (tmp_path / "study.toml").write_text('claims = "views"\n[[problems]]')
    assert cli(*RUN).status == 0
    before = (tmp_path / "out" / "results.nc").read_bytes()
    assert cli(*RUN).err == "[1/1] kept from an earlier run\n"
    assert "--overwrite" in cli(*RUN, "--seed", 1).err
    assert (tmp_path / "out" / "results.nc").read_bytes() == before
    assert cli(*RUN, "--seed", 1, "--overwrite").status == 0
    assert gs.load(tmp_path / "out").attrs["seed"] == 1


@pytest.mark.usefixtures("stub_figures")
def test_results_are_not_reused_after_a_module_of_the_model_changes(cli, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY.replace("[6, 9]", "6").replace("designs = 2", ""))
    assert cli(*RUN).status == 0
    (tmp_path / "noise.py").write_text("FACTOR = 3")
    assert "--overwrite" in cli(*RUN).err
    assert cli(*RUN, "--overwrite").status == 1


def test_local_workers_listen_on_loopback_and_give_equal_results_and_page(spawn, study, tmp_path):
    study.write_text('claims = "equivalence"\nmodels = "blocking.py"\n[[problems]]\nn = 6')
    (tmp_path / "block").touch()
    environment = os.environ | {"MPLBACKEND": "module://needs_a_window"}
    run = spawn("-c", NO_DRAWING_PROGRAM, *RUN, "--workers", 2, env=environment)
    worker_pid = wait_for_blocked_pid(tmp_path)
    processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    (tmp_path / "block").unlink()
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 0
    assert listening == {"127.0.0.1"}
    assert worker_pid != run.pid
    assert_same_numbers(tmp_path, gs.run(study))
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert page == gs.report(gs.load(tmp_path / "out")).html()


def test_run_completes_after_a_worker_is_killed(fork, tmp_path, expected):
    cluster_directory = tmp_path / "elsewhere"
    cluster_directory.mkdir()
    (tmp_path / "block").touch()
    with LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        address = cluster.scheduler_address
        arguments = ["worker", address, "--host", "127.0.0.1", "--no-nanny", "--nthreads", 1]
        arguments += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        workers = [fork("dask", *arguments, cwd=cluster_directory) for _ in range(2)]
        with Client(address) as client:
            client.wait_for_workers(2, timeout=60)
        run = fork("gpstudy", *RUN, "--scheduler", address)
        blocked_pid = wait_for_blocked_pid(tmp_path)
        # The worker that takes over has only what it was sent.
        for name in ("blocking.py", "noise.py"):
            (tmp_path / name).unlink()
        next(worker for worker in workers if worker.pid == blocked_pid).kill()
        (tmp_path / "block").unlink()
        run.join()
    assert run.exitcode == 0
    assert_same_numbers(tmp_path, expected)


def test_unreachable_scheduler_exits_with_status_2(fork):
    patches = {"gpstudy.study.execution.executor.CONNECT_TIMEOUT_SECONDS": 0.5}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        run = fork("gpstudy", *RUN, "--scheduler", address, patches=patches)
        error = run.read_stderr()
    assert run.exitcode == 2
    assert error.count("\n") == 1
    assert "cannot be reached" in error
