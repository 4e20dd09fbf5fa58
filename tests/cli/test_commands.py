import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpstudy as gs
from gpstudy.fitting.planning import forecast as backtest
from gpstudy.study.settings.config import read_study

pytestmark = pytest.mark.usefixtures("stub_svg_rendering")

FAULTY_MODEL = Path(__file__).parents[2] / "examples" / "faulty_model.py"
PARAMETERS = ["--kernel", "matern32", "--lengthscale", 0.2, "--rho", 1.3, "--sigma", 0.3]


@pytest.fixture
def data_file(tmp_path, problem):
    pd.DataFrame({"x": problem.X[:, 0], "y": problem.y}).to_csv(tmp_path / "data.csv")
    return "data.csv"


def test_help_and_an_invalid_study_do_not_import_numpy(spawn, tmp_path):
    (tmp_path / "bad.toml").write_text("sead = 1")
    code = (
        "import sys; from gpstudy.cli import main; main(['--help']);"
        "print(main(['run', 'bad.toml']), main(['run', '--n', '50000']), 'numpy' in sys.modules)"
    )
    assert spawn("-c", code).communicate()[0].endswith("2 2 False\n")


def test_init_writes_the_default_study_and_replaces_nothing(cli):
    assert cli("init").status == 0
    assert read_study("study.toml") == read_study(None)
    assert cli("init").status == 2


def test_run_on_a_table_fits_unspecified_parameters(cli, data_file, problem, stub_figures):
    Path("study.toml").write_text('claims = ["equivalence"]\nmodels = "spectral"')
    result = cli("run", "study.toml", "--data", data_file, "--y", "Y", "--sigma", 0.3, "--json")
    output = json.loads(result.out)
    assert result.status == 0
    assert output["verdict"] == "pass"
    assert all(check["control_rejected"] for check in output["checks"])
    setting = json.loads(gs.load(output["results"])["tasks"]["setting"].item())
    assert setting["rho"] == pytest.approx(
        gs.KernelRidge(sigma=0.3, criterion="marginal").fit(problem.X, problem.y).rho_, rel=1e-3
    )
    assert setting["sigma"] == 0.3
    assert Path(output["report"]).exists()


def test_verify_exit_status_follows_the_verdict(cli, data_file, problem):
    assert cli("verify", "latent").status == 0
    failed = cli("verify", FAULTY_MODEL, "--json", "--out", "page")
    assert failed.status == 1
    assert json.loads(failed.out)["implied_lam"] == pytest.approx(0.3**4 / 1.69, rel=1e-4)
    assert "a variance was given" in Path("page/report.html").read_text()
    verify_trace = ["verify", "trace.nc", "--data", data_file, "--y", "y", *PARAMETERS]
    for draws, status in {20: 3, 1000: 0}.items():
        gs.sample_posterior(problem, draws=draws).to_netcdf("trace.nc")
        assert cli(*verify_trace, "--out", "page").status == status
    assert "40 values" in cli(*verify_trace, "--n", 9).err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "model.py, line 1: SyntaxError"),
        ("x = 1", "defines no function build"),
        ("import sys\nsys.exit(0)", "model.py, line 2: SystemExit"),
        ("def build(problem):\n    return 1 / 0", "model.py, line 2: ZeroDivisionError"),
        ("def build(problem):\n    print('hello')", "must return a pm.Model"),
        ("import pymc as pm\nbuild = lambda problem: pm.Model()", "no variable 'f'"),
    ],
)
def test_invalid_model_file_exits_with_status_2(cli, source, message):
    Path("model.py").write_text(source)
    result = cli("verify", "model.py", "--json")
    assert result.status == 2
    assert result.out == ""
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["run", "--seed", "x"],
        ["run", "missing.toml"],
        ["run", "--rho", "-1"],
        ["run", "--workers", "2", "--scheduler", "tcp://127.0.0.1:1"],
        ["run", "--out", "data.csv"],
        ["report", "data.csv"],
        ["verify", "missing.py"],
        ["verify", "trace.nc"],
        ["verify", "latent", "--data", "data.csv"],
        ["hsgp", "--kernel", "matern12"],
        ["fit", "data.csv"],
        ["fit", "data.csv", "--y", "z"],
        ["fit", "data.csv", "--y", "y", "--sigma", "0"],
        ["fit", "data.csv", "--y", "y", "--out", "data.csv"],
        ["plan", "data.csv"],
    ],
)
def test_invalid_input_prints_one_error_line(cli, data_file, arguments):
    result = cli(*arguments)
    assert result.status == 2
    assert result.out == ""
    assert result.err.count("\n") == 1


def test_hsgp_finds_a_basis_within_tolerance(cli):
    output = json.loads(cli("hsgp", "--kernel", "rbf", "--json", "--out", "page").out)
    assert output["gap"] <= 0.01
    assert output["m"] < 40


def test_fit_predictions_match_the_library(cli, data_file, problem):
    Path("new.csv").write_text("label;X\na;0,25\nb;\nc;0,75\n")
    output = json.loads(
        cli("fit", data_file, "--y", "y", "--predict", "new.csv", "--out", "fit", "--json").out
    )
    model = gs.KernelRidge().fit(problem.X, problem.y)
    assert output["n"] == 40
    assert output["inputs"] == ["x"]
    assert output["loo_rmse"] == pytest.approx(model.loo_rmse_)
    predictions, (mean, sd) = (
        pd.read_csv("fit/predictions.csv"),
        model.predict([[0.25], [0.75]], True),
    )
    assert predictions.prediction.isna().tolist() == [False, True, False]
    expected = [mean, sd, *model.predict_interval([[0.25], [0.75]])]
    np.testing.assert_allclose(
        predictions.dropna()[["prediction", "sd", "lower", "upper"]].T, expected, 1e-5
    )
    assert output["cv_rmse"] == pytest.approx(model.cv_rmse_)
    assert output["cv_coverage"] == pytest.approx(model.cv_coverage_)
    assert (
        cli("fit", data_file, "--y", "y", "--predict", "fit/predictions.csv", "--out", "fit").status
        == 2
    )


def test_column_name_is_escaped_in_csv_and_terminal(cli, data_file):
    Path(data_file).write_text(Path(data_file).read_text().replace(",x,", ",=1+1\x1b[2J,"))
    result = cli("fit", data_file, "--y", "y", "--predict", data_file, "--out", "fit")
    assert Path("fit/predictions.csv").read_text().startswith("'=1+1")
    assert "\x1b" not in result.out


def test_plan_reports_a_forecast_or_withholds_it(cli, data_file, monkeypatch):
    output = json.loads(
        cli("plan", data_file, "--y", "y", "--at", 160, "--target-rmse", 0.01, "--json").out
    )
    (row,) = output["forecast"]
    assert row["n"] == 160
    assert output["n_needed"] is None
    assert output["reach"] == "unknown"
    assert row["lower"] < row["rmse"] < row["upper"]
    without_targets = cli(
        "plan", data_file, "--x", "x", *PARAMETERS, "--inputs", data_file, "--target-rmse", 0.31
    )
    assert without_targets.status == 0
    assert "90% range" in without_targets.out

    monkeypatch.setattr(backtest, "apply_backtest", lambda curves, *_: (curves, "withheld"))
    withheld = cli("plan", data_file, "--y", "y", "--at", 160, "--json")
    assert withheld.status == 3
    assert json.loads(withheld.out)["forecast"] == [
        {"n": 160, "lower": None, "rmse": None, "upper": None}
    ]
