"""Zero and negative values on a logarithmic axis."""

import numpy as np
import pytest

import gpstudy as gs
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting import figures


def draw_axes(log, *series):
    panel = ex.Panel(title="", x_label="", y_label="", series=list(series), log=log)
    return figures.draw_panels([panel]).axes[0]


def get_hollow_points(axes):
    lines = [line for line in axes.lines if line.get_markerfacecolor() == "none"]
    return [tuple(point) for line in lines for point in line.get_xydata()]


def get_curve_points(axes):
    curve = next(line for line in axes.lines if line.get_label() == " curve")
    return [tuple(point) for point in curve.get_xydata() if np.isfinite(point).all()]


def test_zero_x_gets_a_marker_at_its_own_tick():
    axes = draw_axes("xy", ex.line([0, 0.01, 1], [5, 2, 3], "curve"))
    assert axes.get_xticklabels()[0].get_text() == "0"
    assert get_hollow_points(axes) == [(axes.get_xticks()[0], 5)]
    assert axes.get_xlim()[0] < axes.get_xticks()[0] < 0.01
    assert get_curve_points(axes) == [(0.01, 2), (1, 3)]


def test_negative_y_gets_a_marker_at_its_own_tick():
    axes = draw_axes("y", ex.line([1, 2, 3, 4], [1, 0.1, 0, -1e-17], "curve"))
    assert axes.get_yticklabels()[0].get_text() == "≤ 0"
    assert get_hollow_points(axes) == [(3, axes.get_yticks()[0]), (4, axes.get_yticks()[0])]
    assert get_curve_points(axes) == [(1, 1), (2, 0.1)]


def test_band_does_not_extend_to_zero_x():
    axes = draw_axes("x", ex.band([0, 0.01, 1], [1, 1, 1], [2, 2, 2]))
    assert axes.collections[-1].get_paths()[0].vertices[:, 0].min() == 0.01


@pytest.mark.parametrize(("log", "y"), [("y", [1, 2]), ("", [0, 2]), ("y", [0, 0])])
def test_zero_on_a_linear_axis_stays_on_the_curve(log, y):
    axes = draw_axes(log, ex.line([0, 1], y, "curve"))
    assert get_curve_points(axes) == [(0, y[0]), (1, y[1])]


def test_ridgeless_study_marks_the_exact_error_at_zero_and_at_the_other_ridge():
    problem = {"kernel": "rbf", "inputs": "sphere", "dimensions": 5, "lengthscale": 1.0}
    problem |= {"name": "A", "n": 10, "rho": 1.0, "sigma": 1.0, "lam": [0.0, 1.0]}
    results = gs.run({"claims": "test-risk", "problems": [problem]})
    exact = results["claims/test-risk/A"]["exact"].values
    axes = gs.report(results).figures()["test-risk-1"].axes[0]
    markers = [line.get_xydata() for line in axes.lines if line.get_marker() == "o"]
    assert (axes.get_xticks()[0], exact[0]) in get_hollow_points(axes)
    assert [1.0, exact[1]] in np.concatenate(markers).tolist()
