"""Optimisations of task execution, none of which may change a result."""

import gc
import json
import os
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_limits

import gpstudy as gs
from gpstudy.comparison.checks import evaluate_checks
from gpstudy.maths import spectrum
from gpstudy.study.execution import executor
from gpstudy.study.execution import task as task_module
from gpstudy.study.execution.executor import sort_longest_first
from gpstudy.study.execution.local_cluster import assign_cores, start_local_client
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.report import page as study_page
from gpstudy.study.settings.config import read_study


def test_thread_count_does_not_change_results():
    study = {"claims": ["calibration", "test-risk"], "fits": 50, "replicates": 20_000}
    with threadpool_limits(3):
        threaded = gs.run(study | {"problems": [{"n": 8}]})
    assert threaded["claims"].equals(gs.run(study | {"problems": [{"n": 8}]})["claims"])


def test_claims_on_one_setting_share_one_eigendecomposition(monkeypatch):
    sizes, decompose = [], spectrum._decompose
    monkeypatch.setattr(spectrum, "_decompose", lambda K: sizes.append(len(K)) or decompose(K))
    study = {"replicates": 200, "designs": 2, "problems": [{"n": [500, 501, 502]}]}
    both = gs.run(study | {"claims": ["expected-risk", "bias-variance"]})
    assert [size for size in sizes if size >= 500] == [500, 501, 502]
    alone = gs.run(study | {"claims": ["bias-variance"]})
    assert sizes.count(502) == 2
    assert both["claims/bias-variance"].equals(alone["claims/bias-variance"])


def test_cached_spectrum_is_read_only(problem):
    for array in (problem.spectrum.values, problem.spectrum.vectors):
        with pytest.raises(ValueError, match="read-only"):
            np.negative(array, out=array)


def test_tasks_are_sorted_longest_first():
    study = {"claims": ["views", "calibration", "test-risk"], "problems": [{"n": [5, 7]}]}
    tasks = sort_longest_first(plan_tasks(read_study(study)).tasks)
    assert [(task.claim, task.point.setting.n) for task in tasks] == [
        ("calibration", 7),
        ("calibration", 5),
        ("views", 7),
        ("test-risk", 7),
        ("views", 5),
        ("test-risk", 5),
    ]


def test_small_tasks_are_batched_and_fail_independently(monkeypatch):
    study = {"claims": ["views", "calibration"], "problems": [{"n": [5, 6, 7, 8, 500]}]}
    tasks = plan_tasks(read_study(study)).tasks
    assert {len(batch) for batch in executor.batch_tasks(tasks)} == {1}
    monkeypatch.setattr(executor, "_MIN_BATCH_COUNT", 2)
    assert [len(batch) for batch in executor.batch_tasks(tasks)] == [1] * 6 + [3, 1]

    def run_task(task, *arguments):
        if task.point.setting.n == 7:
            raise ImportError("not on this worker")
        return task.identity

    monkeypatch.setattr(executor, "run_task", run_task)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, set_as_default=False, **local) as client:
        results = list(executor._run_on_cluster(client, tasks, 0.001))
    failure = task_module.TaskFailure("ImportError: not on this worker", internal=False)
    assert len(results) == len(tasks)
    assert {task.identity: result for task, result in results} == {
        task.identity: failure if task.point.setting.n == 7 else task.identity for task in tasks
    }


def test_results_are_stored_if_rendering_the_page_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(study_page, "build_study_report", lambda results: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gs.run({"claims": ["views"], "problems": [{}]}, tmp_path)
    assert gs.load(tmp_path).attrs["verdict"] == "pass"


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError("lost"), 4), (gs.InputError("lost"), 3), (MemoryError(), 3)]
)
def test_only_a_gpstudy_bug_in_a_task_is_an_internal_error(
    cli, tmp_path, monkeypatch, stub_figures, error, status
):
    def fail_once(checks, level):
        monkeypatch.setattr(task_module, "evaluate_checks", evaluate_checks)
        raise error

    monkeypatch.setattr(task_module, "evaluate_checks", fail_once)
    (tmp_path / "study.toml").write_text('claims = "views"\ndesigns = 2\n[[problems]]\nn = [5, 6]')
    result = cli("run", "study.toml", "--out", "out", "--json")
    verdicts = [check["verdict"] for check in json.loads(result.out)["checks"]]
    assert result.status == status
    assert verdicts[0] == "inconclusive"
    assert set(verdicts[1:]) == {"pass"}
    assert ("internal error" in result.err) == (status == 4)
    assert ("n = 5 raised KeyError" in result.err) == (status == 4)
    rerun = cli("run", "study.toml", "--out", "out")
    assert rerun.status == 0
    assert rerun.err[:10] == "[1/2] kept"


def test_cores_are_partitioned_only_if_the_worker_count_divides_them():
    assert [assign_cores({0, 2, 4, 6}, index, 2) for index in (0, 1)] == [{0, 4}, {2, 6}]
    assert assign_cores({0, 1, 2}, 1, 2) == {0, 1, 2}
    assert assign_cores({0, 1, 2}, 5, 6) == {0, 1, 2}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinities")
def test_affinity_is_set_in_workers_and_unchanged_in_the_caller():
    cores, environment = os.sched_getaffinity(0), dict(os.environ)
    with start_local_client(2) as client:
        affinities = [
            client.submit(os.sched_getaffinity, 0, workers=[name], pure=False).result()
            for name in (0, 1)
        ]
    assert affinities == [assign_cores(cores, index, 2) for index in (0, 1)]
    assert os.sched_getaffinity(0) == cores
    assert dict(os.environ) == environment


def test_worker_frees_its_spectrum_cache_after_a_study():
    def count_caches():
        gc.collect()
        return sum(type(x) is spectrum.SpectrumCache for x in gc.get_objects())

    study = {"claims": "expected-risk", "replicates": 50, "problems": [{"n": 500}]}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    before = count_caches()
    # The worker is a thread of this process, so its objects can be counted.
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        gs.run(study, scheduler=cluster.scheduler_address)
        deadline = time.monotonic() + 20
        while count_caches() > before:
            assert time.monotonic() < deadline
