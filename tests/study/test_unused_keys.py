"""Every study key, and every option of `gpstudy run`, takes effect or is refused."""

import functools
import json
import runpy
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import typer.main

import gpstudy as gs
from gpstudy.cli.app import app
from gpstudy.study.claims import list_claim_names
from gpstudy.study.execution.key_usage import get_read_keys
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.claim import find_claim
from gpstudy.study.settings.config import (
    ProblemSweep,
    Study,
    TruthSweep,
    read_default_text,
    read_study,
)
from gpstudy.study.settings.values import Effort

ROOT = Path(__file__).parents[2]
SCHEMA_KEYS = [
    *(f"study.{key}" for key in Study.model_fields),
    *(f"problem.{key}" for key in ProblemSweep.model_fields),
    *(f"truth.{key}" for key in TruthSweep.model_fields),
]
# For each key, a value other than its default.
CHANGED_VALUES = {
    "study.seed": 1,
    "study.claims": ["norm-monotone"],
    "study.models": ["weights"],
    "study.replicates": 70,
    "study.draws": 30,
    "study.chains": 3,
    "study.designs": 3,
    "study.fits": 3,
    "study.problems": [{"n": 9}],
    "problem.name": "Other",
    "problem.kernel": "matern12",
    "problem.inputs": "gaussian",
    "problem.dimensions": 2,
    "problem.n": 9,
    "problem.lengthscale": 0.7,
    "problem.alpha": 3.0,
    "problem.rho": 2.0,
    "problem.sigma": 0.7,
    "problem.lam": [0.5],
    "problem.features": 5,
    "problem.truth": {"sigma": 0.9},
    "problem.test_inputs": "gaussian",
    "problem.test_input_count": 7,
    "problem.pool": 20,
    "problem.estimator": "gradient-flow",
    "problem.claims": ["norm-monotone"],
    "problem.data": "other.csv",
    "problem.x": ["a"],
    "problem.y": "b",
    "problem.header": False,
    "problem.missing": 0.25,
    "problem.decimal": ",",
    "truth.kernel": "matern12",
    "truth.lengthscale": 0.7,
    "truth.alpha": 3.0,
    "truth.rho": 2.0,
    "truth.sigma": 0.7,
    "truth.f": np.sin,
}
SCALES = {"lengthscale": 0.4, "rho": 1.0, "sigma": 0.5}
BASE_STUDIES = {
    "views": {"claims": "views", "problems": [{"n": 8}]},
    "bound": {"claims": "spectral-bound", "problems": [{"n": 8, "kernel": "power-law"}]},
    "table": {"claims": "views", "problems": [{"data": "table.csv", "y": "y", **SCALES}]},
}
# A small problem for each claim that does not apply to the default one.
CLAIM_PROBLEMS = {
    "power-law": {"kernel": "power-law", "inputs": "grid"},
    "source-capacity": {"kernel": "power-law", "inputs": "grid", "truth": {"alpha": 4.0}},
    "misspecified": {"truth": {"kernel": "matern12"}},
    "double-descent": {"kernel": "dot", "inputs": "gaussian", "dimensions": 12, "n": 24},
    "smoothness": {"dimensions": 2},
    "held-out-curve": {"inputs": "diabetes"},
}
SMALL_EFFORT = Effort(replicates=50, draws=20, chains=2, designs=2, fits=2)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["table.csv", "other.csv"]):
        rows = np.random.default_rng(seed).random((12, 3))
        rows[0, 0] = 0.25
        np.savetxt(name, rows, "%.4f", ",", header="a,b,y", comments="")


def build_plan(claims=None, problem=None, **keys):
    return plan_tasks(read_study({"claims": claims, "problems": [problem or {}]} | keys))


def change_key(study, schema_key):
    section, key = schema_key.split(".")
    change = {key: CHANGED_VALUES[schema_key]}
    if section == "study":
        return study | change
    change = {"truth": change} if section == "truth" else change
    return study | {"problems": [study["problems"][0] | change]}


def compute_numbers(claim, case):
    """Use one generator for every case, since a changed task seed is no effect of a key."""
    outcome = find_claim(claim).run(replace(case, rng=np.random.default_rng(0)))
    tests = [test for check in outcome.checks for test in (check.test, *check.controls.values())]
    return outcome.data, [repr(test(1e-3)) for test in tests]


def are_equal(first, second):
    return first[0].equals(second[0]) and first[1] == second[1]


def compute_study_numbers(study):
    (task,) = plan_tasks(read_study(study)).tasks
    return compute_numbers(task.claim, task.build_case())


@functools.cache
def compute_base_numbers(base):
    return compute_study_numbers(BASE_STUDIES[base])


@pytest.mark.parametrize("base", BASE_STUDIES)
def test_unchanged_study_gives_equal_numbers(base):
    assert are_equal(compute_base_numbers(base), compute_study_numbers(BASE_STUDIES[base]))


@pytest.mark.parametrize("base", BASE_STUDIES)
@pytest.mark.parametrize("schema_key", SCHEMA_KEYS)
def test_changed_key_changes_the_result_or_is_refused(base, schema_key):
    try:
        (task,) = plan_tasks(read_study(change_key(BASE_STUDIES[base], schema_key))).tasks
    except gs.InputError:
        return
    assert not are_equal(compute_base_numbers(base), compute_numbers(task.claim, task.build_case()))


def change_case(case, key):
    if key in Effort._fields:
        return replace(case, effort=case.effort._replace(**{key: CHANGED_VALUES[f"study.{key}"]}))
    value = CHANGED_VALUES[f"problem.{key}" if key != "truth_sigma" else "truth.sigma"]
    setting = replace(case.setting, **{key: tuple(value) if key == "lam" else value})
    return replace(case, setting=setting)


@pytest.mark.parametrize("name", list_claim_names())
def test_claim_declares_exactly_the_keys_that_change_its_outcome(name):
    claim = find_claim(name)
    case = build_plan(name, {"n": 10} | CLAIM_PROBLEMS.get(name, {})).tasks[0].build_case()
    small_setting = replace(case.setting, pool=30, test_input_count=10, lam=(0.1,))
    case = replace(case, effort=SMALL_EFFORT, setting=small_setting)
    keys = [*Effort._fields, "rho", "sigma", "lam", "pool", "test_input_count"]
    # A key that breaks a premise of the claim leaves the claim out.
    for key in ("test_inputs", "truth_sigma", "estimator"):
        if all(premise.holds(change_case(case, key)) for premise in claim.list_premises()):
            keys.append(key)
    declared = [key for key in keys if key in get_read_keys(claim, change_case(case, key))]
    original, undeclared_case = compute_numbers(name, case), case
    for key in set(keys) - set(declared):
        undeclared_case = change_case(undeclared_case, key)
    assert are_equal(original, compute_numbers(name, undeclared_case))
    changed = {key: compute_numbers(name, change_case(case, key)) for key in declared}
    assert [key for key in declared if are_equal(original, changed[key])] == []


RUN_OPTIONS = [
    parameter.opts[0]
    for parameter in typer.main.get_command(app).commands["run"].params
    if parameter.opts[0].startswith("--")
]
OPTION_VALUES = {
    "--data": ["other.csv"],
    "--y": ["b"],
    "--x": ["a"],
    "--kernel": ["matern12"],
    "--kernel-param": ["alpha=3"],
    "--lengthscale": [0.7],
    "--rho": [2],
    "--sigma": [0.7],
    "--n": [9],
    "--no-header": [],
    "--missing": [0.25],
    "--decimal": [","],
    "--seed": [1],
}
# These choose where tasks run and where output goes. They have tests of their own, here and in
# test_execution.py, and must not change a number.
EXECUTION_OPTIONS = {"--out", "--overwrite", "--json", "--workers", "--scheduler"}


def run_command(cli, options, output_directory):
    Path("study.toml").write_text('claims = "views"')
    arguments = [word for option, values in options.items() for word in (option, *values)]
    return cli("run", "study.toml", *arguments, "--out", output_directory)


@pytest.mark.parametrize("option", sorted(set(RUN_OPTIONS) - EXECUTION_OPTIONS))
def test_changed_option_changes_the_result_or_is_refused(cli, monkeypatch, option):
    numbers = []

    def record_numbers(study, *arguments, **keywords):
        (task,) = plan_tasks(study).tasks
        numbers.append(compute_numbers(task.claim, task.build_case()))
        return 0

    monkeypatch.setattr("gpstudy.study.commands.run_study", record_numbers)
    options = {"--data": ["table.csv"], "--y": ["y"]}
    options |= {f"--{key}": [value] for key, value in SCALES.items()}
    assert run_command(cli, options, "out").status == 0
    status = run_command(cli, options | {option: OPTION_VALUES[option]}, "out").status
    assert status == 2 or not are_equal(*numbers)


def test_output_options_take_effect(cli, stub_figures):
    assert run_command(cli, {"--n": [6]}, "out").status == 0
    assert run_command(cli, {"--n": [7]}, "out").status == 2
    result = run_command(cli, {"--n": [7], "--overwrite": [], "--json": []}, "out")
    assert json.loads(result.out)["results"] == str(Path("out", "results.nc"))


@pytest.mark.parametrize(
    ("claim", "problem", "message"),
    [
        ("expected-risk", {"alpha": [1.5, 4.0]}, "alpha, which matern32 does not take"),
        ("expected-risk", {"kernel": "ntk", "lengthscale": 3.0}, "which ntk does not take"),
        ("expected-risk", {"kernel": np.inner, "lengthscale": 3.0}, "lengthscale = 3.0 has no"),
        ("prior-norm", {"lam": [0.0]}, r"lam = 0.0 has no effect: .*\(prior-norm\)"),
        ("spectral-bound", {"lam": [0.0]}, "lam = 0.0 has no effect"),
        ("learning-curve", {"kernel": "power-law", "pool": 50}, "pool = 50 has no effect"),
        ("power-law", {"kernel": "power-law", "inputs": "grid", "features": 5}, "features = 5"),
        ("extension", {"truth": {"rho": 2.0}}, "truth.rho = 2.0 has no effect"),
        ("views", {"test_inputs": "table.csv", "dimensions": 3, "test_input_count": 5}, "count"),
        ("expected-risk", {"data": "table.csv", "x": "a", "y": "y", **SCALES}, "y = y has no"),
        ("expected-risk", {"claims": ["expected-risk", "test-risk"]}, "lists 'test-risk'"),
        ("expected-risk", {"claims": ["test-risk"]}, "test-risk|no problem checks"),
    ],
)
def test_key_with_no_effect_is_refused(claim, problem, message):
    with pytest.raises(gs.InputError, match=message):
        build_plan(claim, problem)


@pytest.mark.parametrize(
    ("claim", "problem"),
    [
        ("expected-risk", {"alpha": 2, "test_inputs": "uniform", "test_input_count": 256}),
        ("expected-risk", {"kernel": "linear", "lengthscale": 0.2, "header": True, "pool": 300}),
        ("expected-risk", {"inputs": "diabetes", "dimensions": 1, "truth": {"alpha": 2}}),
        ("expected-risk", {"kernel": ["rbf", "power-law"], "alpha": [1.5, 4], "lengthscale": 1}),
        ("expected-risk", {"inputs": ["diabetes", "uniform"], "dimensions": 2}),
        ("misspecified", {"truth": {"kernel": "power-law"}, "alpha": 3}),
        ("spectral-bound", {"lam": [0, 0.1]}),
        ("learning-curve", {"n": [10, 20], "lam": 0}),
    ],
)
def test_key_is_accepted_at_its_default_or_if_one_setting_reads_it(claim, problem):
    assert {task.claim for task in build_plan(claim, problem, draws=1000).tasks} == {claim}


@pytest.mark.parametrize("claim", list_claim_names())
def test_file_from_init_runs_with_any_one_claim(claim):
    study = read_study(tomllib.loads(read_default_text()) | {"claims": claim}).replace(seed=1)
    assert {task.claim for task in plan_tasks(study).tasks} == {claim}


def test_edited_problem_from_init_is_refused_only_if_it_does_not_run():
    study = tomllib.loads(read_default_text()) | {"claims": "expected-risk"}
    study["problems"][0]["n"] = 33
    assert plan_tasks(read_study(study)).tasks[0].point.setting.n == 33
    study["problems"][2]["n"] = 33
    with pytest.raises(gs.InputError, match="Quadratic: claims lists 'views'"):
        plan_tasks(read_study(study))


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda p: p.stem)
def test_example_study_is_accepted(path):
    assert plan_tasks(read_study(path)).tasks


def test_users_claim_reads_every_key_unless_it_declares_some():
    claim = runpy.run_path(str(ROOT / "examples" / "mallows.py"))["CLAIM"]
    assert build_plan([claim], {"alpha": 3, "pool": 9}, fits=7).tasks
    declaring = replace(claim, reads=("replicates", "lam"))
    assert build_plan([declaring], {"lam": 1}, replicates=70).tasks
    with pytest.raises(gs.InputError, match="fits = 7 has no effect"):
        build_plan([declaring], fits=7)
