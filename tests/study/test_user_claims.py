import ast
import runpy
from pathlib import Path

import pytest

import gpstudy as gs
from gpstudy.study import claims
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.settings.config import read_study

EXAMPLE = Path(__file__).parents[2] / "examples" / "mallows.py"


def run_edited_example(directory, old, new, name="mine.py", **problem):
    assert old in EXAMPLE.read_text()
    (directory / name).write_text(EXAMPLE.read_text().replace(old, new))
    study = {"claims": [directory / name, "views"], "problems": [{"n": 10} | problem]}
    return gs.run(study | {"replicates": 500})


def test_example_claim_passes_with_a_figure_in_forty_lines(tmp_path):
    results = gs.run(EXAMPLE.with_suffix(".toml"), tmp_path)
    assert set(results["checks"].verdict.values) == {"pass"}
    assert "The mean of Cp" in (tmp_path / "report.html").read_text()
    assert str(EXAMPLE.parent).encode() not in (tmp_path / "results.nc").read_bytes()
    assert len(EXAMPLE.read_text().splitlines()) <= 40


def test_incorrect_claim_fails(tmp_path):
    assert run_edited_example(tmp_path, "[2 * problem", "[1 * problem").attrs["verdict"] == "fail"


def test_claim_object_runs_on_the_first_default_problem():
    claim = runpy.run_path(str(EXAMPLE))["CLAIM"]
    (task,) = plan_tasks(read_study({"claims": [claim]})).tasks
    assert task.claim == "mallows-cp-estimates-the-error"
    assert task.label == "Matérn"
    assert task.runs_users_code


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hats = [", "hats = 1 / 0 + [", "mine.py, line 13: ZeroDivisionError"),
        ("Outcome(data, [check])", "data", "run must return Outcome"),
        ("[check])", "[])", "at least one check"),
        (", random=True", "", "give it random=True"),
        ("control, random", "{}, random", "has no control"),
        ('{"cp":', '{"n": 1, "cp":', "the name 'n', as its sweep does"),
        ('{"cp":', '{"z": 1j, "cp":', "real numbers or text"),
    ],
)
def test_error_in_run_is_a_user_error_and_other_claims_pass(tmp_path, old, new, message):
    results = run_edited_example(tmp_path, old, new, n=[5, 10])
    checks = results["checks"].to_dataset().to_dataframe()
    assert all(message in note for note in checks.note[checks.claim == "mine"])
    assert set(checks.verdict[checks.claim == "views"]) == {"pass"}
    assert results.attrs["verdict"] == "inconclusive"
    assert "internal_error" not in results.attrs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("data.risk, label", "data.rsik, label", "line 26: AttributeError"),
        ("data.risk, label", "data.risk[:2], label", "different lengths"),
        ("return [exhibits", "return [panel, exhibits", "a list of charts and tables"),
    ],
)
def test_error_in_show_is_reported_and_keeps_the_verdict(tmp_path, old, new, message):
    results = run_edited_example(tmp_path, old, new)
    assert results.attrs["verdict"] == "pass"
    assert message in results["chapters"]["json"].sel(chapter="mine").item()


@pytest.mark.parametrize(
    ("old", "new", "name", "message"),
    [
        ("CLAIM =", "claim =", "mine.py", "mine.py does not define CLAIM"),
        ("CLAIM = Claim", "CLAIM = dict", "mine.py", "must be a gpstudy.claims.Claim"),
        ("run=run,", "run=run, why=3,", "mine.py", "needs text"),
        ("run", "run", "views.py", "rename it"),
    ],
)
def test_invalid_claim_file_is_refused_during_planning(tmp_path, old, new, name, message):
    with pytest.raises(gs.InputError, match=message):
        run_edited_example(tmp_path, old, new, name)


def test_built_in_claims_import_the_interface_from_gpstudy_claims():
    for file in Path(claims.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module != "gpstudy.claims":
                assert not {alias.name for alias in node.names} & set(gs.claims.__all__), file
