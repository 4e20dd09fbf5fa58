"""The column options of `gpstudy fit` and `gpstudy plan`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy.reporting.document import Report


@pytest.fixture
def plots(cli, monkeypatch):
    """Write plots.csv, and skip page rendering, which is slow and is tested elsewhere."""
    monkeypatch.setattr(
        Report,
        "write_html",
        lambda _, output_directory, files: write_files(output_directory, files),
    )
    rng, n = np.random.default_rng(0), 48
    frame = pd.DataFrame(
        {
            "sample": [f"S{row}" for row in range(n)],
            "plot": [f"P{row % 12}" for row in range(n)],
            "day": pd.date_range("2024-01-01", periods=n).strftime("%Y-%m-%d"),
            "feed": rng.choice(["None", "=high", "low"], n),
            "sd": rng.uniform(0.1, 0.5, n).round(2),
        }
    )
    wave = np.sin(2 * np.pi * np.arange(n) / 7)
    frame["mass"] = (5 + wave + (frame.feed == "low") + frame.sd * rng.normal(size=n)).round(3)
    frame.to_csv("plots.csv", index=False)
    return frame


def write_files(output_directory, files):
    for name, content in files.items():
        Path(name).write_bytes(content)
    return Path("report.html")


def test_fit_options_match_library_arguments(cli, plots):
    options = "--group plot --time DAY --noise sd --period 7 --log-y --json"
    result = json.loads(
        cli("fit", "plots.csv", "--y", "mass", "--predict", "plots.csv", *options.split()).out
    )
    X = plots[["day", "feed"]].assign(day=pd.to_datetime(plots.day))
    model = gs.KernelRidge(period=7, log_y=True)
    model.fit(X, plots.mass, groups=plots["plot"], noise=plots.sd, time=X.day)
    assert result["n"] == 48
    assert result["inputs"] == ["day", "feed"]
    assert result["cv_scope"] == "later rows of new units"
    assert result["loo_rmse"] == pytest.approx(model.loo_rmse_, rel=1e-4)
    assert result["cv_rmse"] == pytest.approx(model.cv_rmse_, rel=1e-4)
    assert result["cv_rmse"] < result["line_rmse"]
    written = pd.read_csv("predictions.csv")
    assert_allclose(written[["lower", "upper"]].T, model.predict_interval(X, noise=plots.sd), 1e-4)


def test_predictions_have_unique_column_names_and_escaped_text(cli, plots):
    Path("new.csv").write_text("sd,feed\n0.2,=HIGH\n0.2,7\n0.2,\n9,low\n")
    result = cli(
        "fit", "plots.csv", "--y", "mass", "--x", "sd", "--x", "feed", "--predict", "new.csv"
    )
    written = pd.read_csv("predictions.csv")
    outputs = ["prediction", "fit_sd", "lower", "upper", "outside_range"]
    assert list(written) == ["sd", "feed", *outputs]
    assert written.feed[0] == "'=HIGH"
    assert written.outside_range.fillna("").tolist() == [False, True, "", True]
    assert "'sd' looks like an error bar" in result.out


def test_plan_uses_groups_and_error_bars(cli, plots):
    options = "--group plot --noise sd --period 7 --target-rmse 0.1 --inputs plots.csv --json"
    result = json.loads(cli("plan", "plots.csv", "--y", "mass", *options.split()).out)
    assert result["reach"] == "impossible"
    assert result["noise_evidence"] == "the error bars"
    assert result["scope"] == "new units"
    assert "'sample' was left out" in result["notes"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--group field", "no column 'field'"),
        ("--group mass", "different columns"),
        ("--noise feed", "is text"),
        ("--time feed", "is text"),
        ("--period -1", "period must be positive"),
        ("--x sd --time day --period 7", "add it with --x"),
        ("--x feed --period 7", "which input cycles"),
        ("--noise sd --loo", "takes no noise"),
        ("--x sample", "identifier"),
    ],
)
def test_fit_rejects_invalid_column_options(cli, plots, options, message):
    result = cli("fit", "plots.csv", "--y", "mass", *options.split())
    assert result.status == 2
    assert result.err.count("\n") == 1
    assert message in result.err
