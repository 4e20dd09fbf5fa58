"""The examples run, and the docs cover the public names."""

import inspect
import re
import runpy
import tomllib
from pathlib import Path

import pytest

import gpstudy as gs
from gpstudy.study.claims import list_claim_names
from gpstudy.study.experiments.incorrect_formulas import build_incorrect_formulas_chapter

ROOT = Path(__file__).parents[1]
EXPECTED_OUTPUT = {
    "fix_faulty_model": r"fail: .*a variance was given.*\npass: ",
    "inspect_results": r"r_hat",
    "learning_curve": r"RBF.*at n = 1,000",
    "marginal_script": r"ρ = √`eta`.*\nfail: .*`eta` enters unsquared",
    "plan_sample_size": r"Measured with 350 rows: 5\d",
    "sweep_ridge": r"Best ridge 0\.0533; σ²/ρ² is 0\.0533",
    "verify_equivalence": r"weights +pass",
}


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "name", sorted({p.stem for p in ROOT.glob("examples/*.py")} - {"faulty_model", "mallows"})
)
def test_example_prints_expected_output(name, tmp_path, monkeypatch, capsys, stub_svg_rendering):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(EXPECTED_OUTPUT[name], capsys.readouterr().out)


def test_theory_page_covers_every_claim_function_and_incorrect_formula():
    text = (ROOT / "docs" / "theory.md").read_text("utf-8").replace("\\*", "*")
    examples = [row[2] for row in build_incorrect_formulas_chapter().exhibits[0].rows]
    expected = [*list_claim_names(), *gs.theory.__all__, *examples]
    assert [entry for entry in expected if entry not in text] == []


@pytest.mark.parametrize("name", gs.__all__)
def test_library_page_covers_public_name(name):
    assert hasattr(gs, name)
    assert f"gs.{name}" in (ROOT / "docs" / "library.md").read_text("utf-8")


def test_documented_calls_use_real_parameter_names():
    text = (ROOT / "docs" / "library.md").read_text("utf-8")
    calls = re.findall(r"`gs\.(\w+)\(([\w=., ]+)\)", text)
    assert len(calls) > 15
    unknown = [
        f"{function}: {parameter}"
        for function, arguments in calls
        for parameter in re.findall(r"(?:^|, )(\w+)", arguments)
        if parameter not in inspect.signature(getattr(gs, function)).parameters
    ]
    assert unknown == []


def test_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("gpstudy/**/*.py")}
    assert set(listed) == found | {"gpstudy_models"}
