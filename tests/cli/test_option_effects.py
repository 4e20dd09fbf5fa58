"""Every option of every command but `run` changes the result, or is refused."""

import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from typer.core import TyperOption
from typer.main import get_command

import gpstudy as gs
from gpstudy.cli.app import app
from gpstudy.verification.diagnosis import bases

COMMANDS = get_command(app).commands
FAULTY_MODEL = Path(__file__).parents[2] / "examples" / "faulty_model.py"
SCRIPT = """
import numpy as np
import pymc as pm

X = np.linspace(0, 1, 8)[:, None]
with pm.Model() as model:
    f = pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, ls=0.3)).prior("f", X)
    pm.Normal("y", f, sigma=0.5, observed=np.sin(X[:, 0]))
"""
# The noise is scaled by the data, so that its description depends on --n and --seed.
SCALED_MODEL = """
import pymc as pm

def build(problem):
    with pm.Model() as model:
        f = pm.MvNormal("f", 0, problem.rho**2 * problem.K)
        pm.Normal("y", f, sigma=problem.sigma * problem.y.std(), observed=problem.y)
    return model
"""
NORMAL_SCRIPT = """
import pymc as pm

with pm.Model() as model:
    pm.Normal("y", pm.Normal("f"), observed=1.0)
"""
MODEL = {"--kernel": "matern32", "--lengthscale": 0.3, "--rho": 1, "--sigma": 0.5}
COLUMNS = {"--x": "a", "--y": "y"}
DATA = {"--data": "data.csv", "--n": 8, **COLUMNS, **MODEL}
# The arguments and options that each change starts from.
SCENARIOS = {
    "fit": (["fit", "data.csv"], COLUMNS | {"--lengthscale": 0.3}),
    "plan": (["plan", "data.csv"], COLUMNS | MODEL),
    "plan without targets": (["plan", "data.csv"], {"--x": "a"} | MODEL),
    "verify": (["verify", "model.py"], DATA),
    "describe": (["describe", "scaled_model.py"], {"--n": 8}),
    "describe a script": (["describe", "script.py"], {}),
    "sample": (["sample", "normal.py"], {"--out": "output"}),
    "hsgp": (["hsgp"], DATA),
    "report": (["report", "study"], {}),
    "init": (["init"], {}),
}
# A value that differs from the default and from each scenario's. A flag needs none.
CHANGED_VALUES = {
    "--at": 50,
    "--chains": 2,
    "--data": "other.csv",
    "--decimal": ",",
    "--draws": 77,
    "--exclude": "b",
    "--group": "unit",
    "--inputs": "other.csv",
    "--kernel": "rbf",
    "--kernel-param": "alpha=3",
    "--lengthscale": 0.5,
    "--missing": 0.125,
    "--n": 9,
    "--noise": "sd",
    "--out": "elsewhere",
    "--period": 0.1,
    "--predict": "other.csv",
    "--rho": 2,
    "--seed": 1,
    "--sigma": 0.2,
    "--target-rmse": 0.6,
    "--time": "time",
    "--tolerance": 50,
    "--trace": "study/results.nc",
    "--var": "g",
    "--x": "b",
    "--y": "z",
}
# A refusal must name the option, or else match its pattern here.
REFUSAL_PATTERNS = {
    "--data": "20 inputs",
    "--kernel-param": "alpha",
    "--no-header": "no column",
    "--trace": "trace|results.nc",
    "--var": r"\bg\b",
}
# These matter only if `verify` has to sample, which a user cannot know in advance.
SAMPLER_OPTIONS = ("--draws", "--seed")


def list_options(command):
    return [option for option in COMMANDS[command].params if isinstance(option, TyperOption)]


def format_arguments(arguments, options):
    words = [word for pair in options.items() for word in pair if word is not True]
    return [*arguments, *words]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    rng = np.random.default_rng(0)
    for name in ("data.csv", "other.csv"):
        frame = pd.DataFrame(rng.uniform(0.2, 1, (20, 4)), columns=["a", "b", "z", "sd"])
        frame.loc[0, "a"] = 0.125
        y = 3 + np.sin(6 * frame.a) + np.sin(20 * np.pi * frame.a) + 0.1 * rng.normal(size=20)
        frame = frame.assign(y=y, unit=np.arange(20) // 2, time=np.arange(20))
        frame.to_csv(directory / name, index=False)
    shutil.copy(FAULTY_MODEL, directory / "model.py")
    (directory / "normal.py").write_text(NORMAL_SCRIPT)
    (directory / "script.py").write_text(SCRIPT)
    (directory / "scaled_model.py").write_text(SCALED_MODEL)
    gs.run({"claims": "views", "problems": [{"n": 6}]}, directory / "study")
    return directory


@pytest.fixture
def run_scenario(cli, input_directory, tmp_path_factory, monkeypatch, stub_figures):
    """Return a function that runs a scenario with changed options, in a fresh directory."""
    monkeypatch.setattr(bases, "MAX_BASIS_FUNCTIONS", 32)

    def run_scenario(name, changes, existing_files=()):
        monkeypatch.chdir(tmp_path_factory.mktemp("scenario"))
        shutil.copytree(input_directory, ".", dirs_exist_ok=True)
        for path in map(Path, existing_files):
            path.parent.mkdir(exist_ok=True)
            path.write_text("A user's file.")
        arguments, options = SCENARIOS[name]
        if arguments[0] in ("fit", "plan"):
            options = {"--out": "output"} | options  # The default name is a hash of the options.
        result = cli(*format_arguments(arguments, options | changes))
        result.files = sorted(Path().rglob("*"))
        return result

    return run_scenario


def test_every_command_has_a_scenario():
    assert {arguments[0] for arguments, _ in SCENARIOS.values()} == COMMANDS.keys() - {"run"}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_option_changes_the_result_or_is_refused(run_scenario, scenario):
    options = list_options(SCENARIOS[scenario][0][0])
    baseline = run_scenario(scenario, {})
    assert baseline.status in (0, 1, 3), baseline.err
    failures = {}
    for option in options:
        name = option.opts[0]
        if name == "--overwrite" or (scenario == "verify" and name in SAMPLER_OPTIONS):
            continue
        result = run_scenario(scenario, {name: option.is_flag or CHANGED_VALUES[name]})
        if result.status in (2, 4):
            pattern = REFUSAL_PATTERNS.get(name, rf"\b{name[2:].replace('-', '_')}s?\b")
            if result.status == 4 or not re.search(f"{name}|{pattern}", result.err):
                failures[name] = result.err
        elif (result.out, result.files) == (baseline.out, baseline.files):
            failures[name] = "no effect"
    assert failures == {}

    defaults = {
        option.opts[0]: option.default
        for option in options
        if not option.is_flag and option.default is not None
    }
    if defaults:
        assert run_scenario(scenario, defaults).out == baseline.out


@pytest.mark.parametrize(
    "command",
    [
        name
        for name in COMMANDS
        if name != "run" and "overwrite" in [o.name for o in list_options(name)]
    ],
)
def test_overwrite_replaces_a_users_file(run_scenario, command):
    changes = {} if command == "init" else {"--out": "output"}
    existing_files = ["study.toml", "output/report.html"]
    assert run_scenario(command, changes, existing_files).status == 2
    result = run_scenario(command, changes | {"--overwrite": True}, existing_files)
    assert result.status in (0, 1, 3)


@pytest.mark.parametrize("name", SAMPLER_OPTIONS)
def test_sampler_option_reaches_verify(run_scenario, monkeypatch, name):
    verify = Mock(wraps=gs.verify)
    monkeypatch.setattr(gs, "verify", verify)
    run_scenario("verify", {name: CHANGED_VALUES[name]})
    assert verify.call_args.kwargs[name[2:]] == CHANGED_VALUES[name]


@pytest.mark.parametrize("command", COMMANDS)
def test_single_valued_option_given_twice_is_refused(cli, command):
    for option in list_options(command):
        if not (option.multiple or option.is_flag):
            name = option.opts[0]
            result = cli(command, name, "1", f"{name}=2")
            assert result.status == 2
            assert f"'{name}': expected one value, got 2" in result.err


@pytest.mark.parametrize("command", [["verify", "latent"], ["describe", "latent"], ["hsgp"]])
@pytest.mark.parametrize("option", [["--no-header"], ["--missing", "-9"], ["--decimal", ","]])
def test_table_option_without_data_is_refused(cli, command, option):
    assert f"{option[0]} says how to read a table" in cli(*command, *option).err
