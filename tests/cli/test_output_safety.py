"""Commands keep users' files, store no private path, remove stale pages and report bugs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpstudy as gs
from gpstudy.fitting import commands as fitting_commands
from gpstudy.reporting import figures
from gpstudy.reporting.outputs import MANIFEST_FILE
from gpstudy.study.report import page as study_page
from gpstudy.study.storage.results import load_tree, serialize_tree
from gpstudy.verification.diagnosis import bases

PARAMETERS = ["--kernel", "rbf", "--lengthscale", 0.2, "--rho", 1.3, "--sigma", 0.3]
FIT = ["fit", "data.csv", "--y", "y", *PARAMETERS]
FIT_WITH_OTHER_SIGMA = [*FIT[:-2], "--sigma", 0.5]
RUN = ["run", "study.toml", "--out", "out"]
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1.nc"


@pytest.fixture(autouse=True)
def _create_inputs(cli, problem, monkeypatch, stub_figures):
    monkeypatch.delattr(figures, "render_svg")
    monkeypatch.setattr(bases, "MAX_BASIS_FUNCTIONS", 64)
    pd.DataFrame({"x": problem.X[:, 0], "y": problem.y}).to_csv("data.csv", index=False)
    Path("study.toml").write_text('claims = "views"\n[[problems]]\nn = 6')
    Path("out").mkdir()


def list_file_names(directory):
    return {path.name for path in Path(directory).iterdir()} - {".gpstudy.lock", MANIFEST_FILE}


@pytest.mark.parametrize(
    "command",
    [
        FIT,
        ["plan", "data.csv", "--x", "x", *PARAMETERS],
        ["hsgp", "--data", "data.csv", "--y", "y", *PARAMETERS],
        ["verify", "spectral", "--data", "data.csv", "--y", "y", *PARAMETERS],
        ["run", "study.toml"],
        ["report", FORMAT_1],
    ],
)
def test_command_does_not_replace_a_user_page_without_overwrite(cli, command):
    Path("out/report.html").write_text("mine")
    refused = cli(*command, "--out", "out")
    assert refused.status == 2
    assert refused.err.count("\n") == 1
    assert "--overwrite" in refused.err
    assert list_file_names("out") == {"report.html"}
    assert Path("out/report.html").read_text() == "mine"
    assert cli(*command, "--out", "out", "--overwrite").status == 0
    assert Path("out/report.html").read_text() != "mine"


def test_init_replaces_a_file_only_with_overwrite(cli):
    assert "--overwrite" in cli("init").err
    assert cli("init", "--overwrite").status == 0


def test_predictions_are_removed_with_their_page_unless_edited(cli):
    predict = [*FIT, "--out", "out", "--predict", "data.csv"]
    assert cli(*predict).status == 0
    assert cli(*FIT_WITH_OTHER_SIGMA, "--out", "out", "--predict", "data.csv").status == 0
    as_input = cli("fit", "out/predictions.csv", "--y", "sd", "--out", "out", "--overwrite")
    assert "is an input" in as_input.err
    assert cli(*FIT, "--out", "out").status == 0
    assert list_file_names("out") == {"report.html"}
    cli(*predict)
    Path("out/predictions.csv").write_text("edited")
    assert cli(*predict).status == 2
    assert cli(*FIT, "--out", "out").status == 0
    assert Path("out/predictions.csv").read_text() == "edited"


@pytest.mark.parametrize(
    "command",
    [
        ["plan", "data.csv", "--x", "x", *PARAMETERS],
        ["hsgp", "--data", "data.csv", "--y", "y", *PARAMETERS],
        ["run", "study.toml"],
        ["report", FORMAT_1, "--markdown"],
    ],
)
def test_outputs_of_another_command_are_removed_only_with_overwrite(cli, command):
    cli(*FIT, "--out", "out", "--predict", "data.csv")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    refused = cli(*command, "--out", "out")
    assert refused.status == 2
    assert "holds outputs of `fit`" in refused.err
    assert "predictions.csv" in refused.err
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    assert cli(*command, "--out", "out", "--overwrite").status == 0
    assert "predictions.csv" not in list_file_names("out")
    assert cli(*command, "--out", "out").status == 0


def test_two_runs_of_a_study_write_equal_manifests(cli):
    for name in ("first", "second"):
        cli(*RUN, "--overwrite")
        cli("report", "out", "--markdown", "--out", name)
    assert Path("first", MANIFEST_FILE).read_text() == Path("second", MANIFEST_FILE).read_text()


def test_checkpoint_directory_symlink_is_refused(cli):
    Path("target").mkdir()
    Path("out/.unfinished").symlink_to(Path("target").resolve())
    refused = cli(*RUN)
    assert refused.status == 2
    assert ".unfinished must be a directory, but is a symbolic link" in refused.err


def test_default_directory_depends_on_the_inputs(cli):
    def get_report_path(*command):
        return json.loads(cli(*command, "--json").out)["report"]

    first = get_report_path(*FIT)
    assert get_report_path(*FIT) == first
    others = {
        get_report_path(*FIT_WITH_OTHER_SIGMA),
        get_report_path(*FIT, "--predict", "data.csv"),
    }
    Path("data.csv").write_text(Path("data.csv").read_text() + "0.5,0.5\n")
    assert len({first, get_report_path(*FIT), *others}) == 4


def test_run_removes_only_its_own_files(cli):
    user_files = [
        ".draft.partial",
        ".lock",
        ".DS_Store",
        ".unfinished/.DS_Store",
        ".unfinished/a/b.npz",
    ]
    for name in user_files:
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    assert cli(*RUN).status == 0
    assert cli("report", "out", "--markdown").status == 0
    assert cli(*RUN).status == 0
    assert "report.md" in list_file_names("out")
    for name in ("results.nc", "report.html"):
        Path("out", name).chmod(0o600)
    assert cli(*RUN, "--seed", 1, "--overwrite").status == 0
    assert not {"report.md", "figures"} & list_file_names("out")
    assert all(Path("out", name).read_text() == "mine" for name in user_files)
    for name in ("results.nc", "report.html"):
        assert Path("out", name).stat().st_mode & 0o777 == 0o600


def test_page_is_not_written_beside_the_results_of_another_study(cli):
    cli(*RUN)
    for command in (["report", FORMAT_1], ["report", FORMAT_1, "--markdown"], FIT):
        assert "does not show" in cli(*command, "--out", "out", "--overwrite").err
    shutil.copy("out/results.nc", "copy.nc")
    assert cli("report", "copy.nc", "--out", "out").status == 0


def test_outputs_contain_no_directory_names(cli, tmp_path):
    home = tmp_path / "Secret Client"
    home.mkdir()
    shutil.copy("data.csv", home)
    (home / "m.py").write_text(f"def build(problem):\n    open({str(home / 'gone.txt')!r})")
    (home / "s.toml").write_text('claims = ["views", "equivalence"]\nmodels = "m.py"')
    data = f"--data={home / 'data.csv'}"
    assert (
        cli("run", home / "s.toml", data, "--y", "y", *PARAMETERS, "--out", home / "out").status
        == 3
    )
    cli("report", home / "out", "--markdown")
    assert gs.load(home / "out").attrs["command"].startswith("gpstudy run s.toml --data=data.csv")
    for name in ("results.nc", "report.html", "report.md"):
        content = (home / "out" / name).read_bytes()
        assert b"gone.txt" in content
        for directory_name in ("Secret", "Client", tmp_path.name, str(tmp_path.parent)):
            assert directory_name.encode() not in content


@pytest.mark.parametrize("out", [[], ["--out", "out"]])
def test_model_reruns_after_a_file_that_it_reads_changes(cli, out):
    # Arrow opens the file in C, so no Python audit hook observes it.
    Path("m.py").write_text(
        "import pyarrow.csv, gpstudy_models.spectral as spectral\n"
        "def build(problem):\n"
        "    factor = pyarrow.csv.read_csv('factor.csv')[0][0].as_py()\n"
        "    return spectral.build(problem.replace(sigma=factor * problem.sigma))"
    )
    Path("study.toml").write_text('claims = "equivalence"\nmodels = "m.py"\n[[problems]]\nn = 6')
    for factor, status in [(1, 0), (3, 1)]:
        Path("factor.csv").write_text(f"factor\n{factor}\n")
        assert cli("run", "study.toml", *out).status == status


def test_edited_results_are_not_replaced(cli):
    Path("m.py").write_text("build = print")
    Path("study.toml").write_text(
        'claims = ["views", "equivalence"]\nmodels = "m.py"\ndesigns = 2\n[[problems]]\nn = [5, 6]'
    )
    assert cli(*RUN).status == 3
    assert cli(*RUN).status == 3
    xr.Dataset({"mine": 1}).to_netcdf("out/results.nc", "a", group="notes", engine="h5netcdf")
    assert "has been edited" in cli(*RUN).err
    assert "notes" in gs.load("out").children


@pytest.mark.parametrize("error", [ValueError, KeyError, np.linalg.LinAlgError, OSError])
def test_internal_error_exits_with_status_4(cli, monkeypatch, error):
    def raise_error(*arguments, **options):
        raise error("oops")

    monkeypatch.setattr(fitting_commands, "build_fit_report", raise_error)
    monkeypatch.setattr(study_page, "Section", raise_error)
    for result in (cli(*FIT), cli("report", FORMAT_1, "--out", "out")):
        assert result.status == 4
        assert result.err.count("\n") == 1
        assert "internal error" in result.err
    monkeypatch.setenv("GPSTUDY_TRACEBACK", "1")
    assert "in raise_error" in cli(*FIT).err


def test_corrupt_results_are_reported_as_damaged(cli):
    corruptions = [
        lambda tree: tree.attrs.pop("notes"),
        lambda tree: tree.attrs.update(study="{"),
        lambda tree: tree["checks"].__delitem__("mcse"),
        lambda tree: tree["chapters"]["json"].values.fill("{}"),
    ]
    intact = load_tree(FORMAT_1)
    for corrupt in corruptions:
        corrupt(tree := intact.copy(deep=True))
        with pytest.raises(gs.InputError, match="is damaged"):
            gs.report(tree)
    Path("bad.nc").write_bytes(serialize_tree(tree))
    assert cli("report", "bad.nc").err == "gpstudy: bad.nc is damaged: a chapter cannot be read\n"


def test_input_error_in_a_model_file_is_printed_with_its_line(cli):
    Path("m.py").write_text("import gpstudy as gs\nraise gs.InputError('give me more rows')")
    assert cli("verify", "m.py").err == "gpstudy: m.py, line 2: give me more rows\n"


def test_table_options_apply_to_every_input_file(cli):
    rows = [f"0,{100 + 40 * i};{i % 3},500" for i in range(20)]
    Path("t.txt").write_text("\n".join([*rows, "7777;1,000"]))
    table = [
        "--y",
        2,
        "--no-header",
        "--missing",
        7777,
        "--missing",
        "?",
        "--decimal",
        ",",
        *PARAMETERS,
    ]
    assert cli("fit", "t.txt", *table, "--predict", "t.txt", "--out", "out").status == 0
    predicted_inputs = pd.read_csv("out/predictions.csv")["1"]
    np.testing.assert_allclose(predicted_inputs, [*(0.1 + 0.04 * np.arange(20)), np.nan])
    expected_note = "20 rows used, 1 left out"
    assert cli("plan", "t.txt", *table, "--inputs", "t.txt").out.count(expected_note) == 2
    for command in (["hsgp"], ["verify", "spectral"], ["run", "study.toml"]):
        assert expected_note in cli(*command, "--data", "t.txt", *table).out
    keys = {"data": "t.txt", "y": 2, "header": False, "missing": 7777, "decimal": ","}
    assert expected_note in gs.run({"claims": "views", "problems": [keys]}).attrs["notes"]
    assert "need data" in cli("run", "--no-header").err
