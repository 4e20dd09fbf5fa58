"""A sweep's exponent, table, plots and exports."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import gpstudy as gs
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Figure, Report, Section
from gpstudy.study.experiments.exponents import fit_slope, predict_exponent
from gpstudy.study.report.sweep_page import build_sweep_panels, select_metric
from gpstudy.study.settings.setting import Setting

SIZES = [20, 40, 80]
STUDY = {
    "claims": "spectral-bound",
    "problems": [
        {"name": "=a/b", "kernel": ["matern32", "dot"], "inputs": "gaussian", "n": SIZES},
        {"name": "Noise", "sigma": [0.1, 1], "lam": [0.01, 1]},
        {"name": "Alone"},
    ],
}


@pytest.fixture(scope="module")
def results():
    return gs.run(STUDY)


def read_rates(results):
    return results["rates"].to_dataset().to_dataframe()


def test_mean_over_designs_matches_chi_squared_integral(results):
    # With one Gaussian feature, the error at λ* is σ²/(λ* + χ²ₙ) on average over test inputs.
    rates = read_rates(results).query("swept.str.contains('dot')")
    lam = (0.3 / 1.3) ** 2
    exact = [stats.chi2(n).expect(lambda s: 0.09 / (lam + s)) for n in SIZES]
    assert (abs(rates.test_error - exact) < 4 * rates.test_error_mcse).all()
    row, slope = rates.iloc[0], np.polyfit(np.log(SIZES), np.log(exact), 1)[0]
    assert abs(row.exponent - slope) < 2 * (row.exponent_high - row.exponent)
    assert row.predicted_exponent == -1
    assert row.designs == 100


def test_slope_interval_has_nominal_coverage_with_nested_designs():
    rng, sizes, trials = np.random.default_rng(0), np.array([10, 40, 160]), 300
    slope, covered = np.polyfit(np.log(sizes), -np.log(sizes - 2.0), 1)[0], 0
    for _ in range(trials):
        errors = 1 / np.square(rng.normal(size=(30, 160))).cumsum(axis=1)[:, sizes - 1]
        fit = fit_slope(list(sizes), errors)
        covered += fit.low <= slope <= fit.high
    assert abs(covered / trials - 0.95) < 3.5 * np.sqrt(0.95 * 0.05 / trials)


@pytest.mark.parametrize(
    ("setting", "is_table", "exponent"),
    [
        ({"kernel": "power-law", "alpha": 4}, False, -0.75),
        ({"kernel": "power-law", "features": 8}, False, -1),
        ({"kernel": "matern12"}, False, -0.5),
        ({"kernel": "matern12"}, True, np.nan),
        ({"kernel": "matern12", "dimensions": 3}, False, -0.25),
        ({"kernel": "matern12", "dimensions": 2, "inputs": "sphere"}, False, -0.5),
        ({"kernel": "matern12", "truth_kernel": "rbf"}, False, np.nan),
        ({"kernel": "matern12", "truth_sigma": 1.0}, False, -0.5),
        ({"kernel": "power-law", "alpha": 4, "truth_alpha": 2.0}, False, -0.25),
        ({"kernel": "power-law", "truth_alpha": 8.0}, False, -0.5),
        ({"kernel": "power-law", "truth_f": "step.py"}, False, np.nan),
        ({"kernel": "linear", "test_inputs": "gaussian"}, False, np.nan),
        ({"kernel": "mine.py"}, False, np.nan),
        ({"kernel": "rbf"}, False, np.nan),
    ],
)
def test_predicted_exponent_follows_kernel_inputs_and_truth(setting, is_table, exponent):
    np.testing.assert_equal(predict_exponent(Setting(**setting), is_table).exponent, exponent)


def test_grid_error_matches_power_law_risk_at_each_listed_ridge():
    problem = {"kernel": "power-law", "inputs": "grid", "n": [8, 32], "lam": [0.01, 5]}
    table = gs.sweep_table(gs.run(STUDY | {"designs": 20, "problems": [problem]}))
    rates = table.pivot_table("value", ["lam", "n"], "quantity")
    for (lam, n), row in rates.dropna(subset="test_error").iterrows():
        exact = gs.theory.power_law_risk(n, 2, 1.3, 0.3, lam)
        assert abs(row.test_error - exact) < 5 * row.test_error_mcse
    assert rates.test_error.count() == 4


def test_rate_uses_truth_and_test_inputs():
    # One feature x, almost no ridge, and the noise σ₀: the error is σ₀² E z² / (n − 2).
    problem = {"kernel": "dot", "inputs": "gaussian", "n": [20, 40], "sigma": 0.01}
    problem |= {"truth": {"sigma": 2.0}, "test_inputs": "uniform"}
    rates = read_rates(gs.run({"claims": "views", "problems": [problem]}))
    assert (abs(rates.test_error - 4 / 3 / (rates.n - 2)) < 4 * rates.test_error_mcse).all()
    assert rates.predicted_exponent.isna().all()


def test_size_without_test_rows_is_skipped_with_a_note():
    problem = {"inputs": "diabetes", "lengthscale": 5, "n": [10, 20, 442]}
    results = gs.run(STUDY | {"designs": 5, "problems": [problem]})
    assert read_rates(results).test_error.notna().tolist() == [True, True, False]
    (section,) = [s for s in gs.report(results).sections if s.name == "sweep-1"]
    assert "n = 442 leaves none" in section.blocks[0].text


def test_sweep_table_has_each_task_value_once(results):
    table = gs.sweep_table(results)
    assert not table.drop(columns=["value", "verdict"]).duplicated().any()
    assert table.value.notna().all()
    for label, query in {
        "=a∕b: dot, n = 40": "problem == '=a/b' and kernel == 'dot' and n == 40",
        "Noise: σ = 1": "sigma == 1",
        "Alone": "problem == 'Alone'",
    }.items():
        rows = table.query(f"{query} and quantity == 'risk'")
        task = results["claims/spectral-bound"][label]
        np.testing.assert_array_equal(rows[["lam", "value"]].T, [task["lam"], task["risk"]])
        assert set(rows.verdict) == {"pass"}
    with pytest.raises(gs.InputError, match="run or load"):
        gs.sweep_table("results.nc")


def test_each_numeric_key_gets_a_panel_with_other_keys_fixed():
    keys = {"kernel": ["a", "b"], "width": [1, 10, 100], "depth": [1, 2]}
    data = xr.Dataset({"score": (list(keys), np.arange(12.0).reshape(2, 3, 2))}, keys)
    data["verdict"] = xr.full_like(data.score, "pass", "U4")
    width, depth = build_sweep_panels(select_metric(data, []).values, "T", "score")
    assert width.x_label == "Width"
    assert width.title == "T (depth = 1)"
    assert depth.title == "T (width = 10)"
    assert width.series[2].label == "b"
    assert width.series[2].y == [6, 8, 10]


def test_each_setting_is_plotted_at_its_own_bayes_ridge():
    results = gs.run({"claims": "spectral-bound", "problems": [{"name": "P", "sigma": [0.1, 1]}]})
    plotted = select_metric(results["sweeps/spectral-bound/P"].to_dataset(), [])
    tasks = results["claims/spectral-bound"].children.values()
    assert plotted.choices == ["at λ*"]
    np.testing.assert_array_equal(plotted.values, [task["risk"].min() for task in tasks])


def test_metric_is_nan_where_swept_n_has_no_value():
    estimate = (("n", "size"), [[1, np.nan], [2, np.nan]])
    data = xr.Dataset({"estimate": estimate, "verdict": ("n", ["pass"] * 2)})
    data = data.assign_coords(n=[10, 20], size=[10, 20])
    np.testing.assert_array_equal(select_metric(data, []).values, [1, np.nan])


def test_results_without_rates_report_no_exponent(results):
    report = gs.report(results.drop_nodes("rates"))
    assert "findings" not in [section.name for section in report.sections]
    assert "no average over designs" in report.sections[0].blocks[0].text


def test_exports_are_kept_until_results_change(cli, stub_figures):
    gs.run(STUDY | {"designs": 2}, "out")
    assert cli("report", "out", "--pdf").status == 0
    assert cli("report", "out", "--csv").status == 0
    assert cli("report", "out").status == 0
    saved, table = pd.read_csv("out/sweep.csv"), gs.sweep_table(gs.load("out"))
    np.testing.assert_allclose(saved.value, table.value, rtol=1e-12)
    assert set(saved.problem) == {"'=a/b", "Noise", "Alone"}
    assert Path("out/figures/sweep-1-1.pdf").exists()
    Path("out/sweep.csv").write_text("mine")
    assert cli("report", "out", "--csv").status == 2
    gs.run(STUDY | {"problems": [{}]}, "out", overwrite=True)
    assert not Path("out/figures").exists()
    assert Path("out/sweep.csv").read_text() == "mine"


def test_pdf_has_only_vector_graphics_and_embedded_fonts(tmp_path):
    x = np.arange(1000)
    panel = ex.Panel(title="λ*", x_label="x", y_label="y", series=[ex.points(x, x)])
    report = Report(
        "", "", [Section("a", "", [Figure.from_chart(ex.Chart(caption="", panels=[panel]))])]
    )
    report.save(tmp_path, pdf=True)
    content = (tmp_path / "figures/a-1.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert not re.search(rb"/Subtype /(Type3|Image)", content)
    with pytest.raises(gs.InputError, match="study"):
        report.save(tmp_path, csv=True)
