"""The report's ArviZ figure and table of the losses."""

from pathlib import Path

import numpy as np
import pytest

import gpstudy as gs
from gpstudy.study.report.loss_figure import build_loss_blocks


@pytest.fixture
def results():
    return gs.load(Path(__file__).parents[1] / "data" / "format-1.nc")


def test_figure_marks_the_formula_at_lam_star(results):
    axes = gs.report(results).figures()["expected-risk-2"].axes[0]
    (line,) = [line for line in axes.lines if line.get_label() == "Formula"]
    assert line.get_xdata()[0] == results["claims/expected-risk/Tiny"]["exact"][1]


def test_table_summarizes_the_losses_at_lam_star(results):
    loss = results["claims/expected-risk/Tiny"]["loss"][:, 1]
    (row,) = build_loss_blocks(results, "expected-risk")[1].rows
    assert row[2].value == pytest.approx(float(loss.mean()))
    assert row[4:] == pytest.approx(np.quantile(loss, [0.055, 0.945]), rel=0.05)


def test_constant_losses_get_no_figure(results):
    results["claims/expected-risk/Tiny"]["loss"].values[:] = 0
    assert build_loss_blocks(results, "expected-risk") == []
