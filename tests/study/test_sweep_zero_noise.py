"""A sweep over σ plots its point at σ = 0, where λ* is 0."""

import pytest

import gpstudy as gs
from gpstudy.study.report.sweep_page import select_metric
from gpstudy.study.report.sweep_table import read_sweeps


def test_sweep_over_sigma_selects_the_zero_ridge_at_zero_noise():
    problem = {"name": "Noise", "n": 8, "sigma": [0, 0.3]}
    results = gs.run({"claims": "test-risk", "replicates": 100, "problems": [problem]})
    data = read_sweeps(results)["Noise"]["test-risk"]
    selected = select_metric(data, []).values.sel(sigma=0).item()
    assert selected == pytest.approx(data.estimate.sel(sigma=0, lam=0).item())
