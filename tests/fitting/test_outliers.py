"""Gross outliers are named and get no weight, and real structure is not mistaken for them."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gpstudy as gs
from gpstudy.fitting.commands import run_fit
from gpstudy.fitting.options import ColumnRoles, ProblemOptions


def make_table(replicate_count=1):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.uniform(size=(36 // replicate_count, 2)), replicate_count, axis=0)
    return X, 20 + 5 * np.sin(4 * X[:, 0]) + 3 * X[:, 1] + 0.3 * rng.normal(size=36)


@pytest.mark.parametrize(
    ("replicate_count", "factors"), [(1, {7: 0.1}), (1, {7: 10, 20: -10}), (3, {7: 10})]
)
def test_mistyped_rows_give_the_fit_without_them(replicate_count, factors):
    X, y = make_table(replicate_count)
    rows = list(factors)
    y[rows] *= list(factors.values())
    fit = gs.KernelRidge().fit(X, y)
    reference = gs.KernelRidge().fit(np.delete(X, rows, 0), np.delete(y, rows))
    assert fit.outlier_rows_.tolist() == rows
    # The outliers still enter the scaling of the inputs, which shifts the priors slightly.
    assert_allclose(fit.predict(X), reference.predict(X), atol=0.01 * reference.sigma_)
    assert_allclose(fit.loo_residuals_[rows], y[rows] - fit.predict(X[rows]))


@pytest.mark.usefixtures("stub_svg_rendering")
def test_command_names_the_row_and_states_both_errors(tmp_path, capsys):
    X, y = make_table()
    y[7] *= 10
    path = tmp_path / "table.csv"
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y}).to_csv(path, index=False)
    run_fit(
        path,
        ProblemOptions(y="y", kernel="matern52"),
        ColumnRoles(),
        None,
        False,
        tmp_path / "out",
        False,
        True,
    )
    result = json.loads(capsys.readouterr().out)
    (outlier,) = result["outliers"]
    assert outlier["row"] == 9  # The header is row 1.
    assert outlier["prediction"] == pytest.approx(y[7] / 10, abs=1)
    assert result["cv_rmse_without_outliers"] < 0.6
    squares = 35 * result["cv_rmse_without_outliers"] ** 2 + (y[7] - outlier["prediction"]) ** 2
    assert result["cv_rmse"] == pytest.approx(np.sqrt(squares / 36))


@pytest.mark.parametrize("shape", ["step", "peak", "heavy tail", "rare event"])
def test_real_structure_is_no_outlier(shape):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 60)
    noise = 0.01 * rng.normal(size=60)
    y = {
        "step": (x > 0.4) + noise,
        "peak": np.exp(-(((x - x[30]) / 0.015) ** 2)) + noise,
        "heavy tail": x + rng.standard_t(3, 60),
        "rare event": (np.arange(60) == 13).astype(float),
    }[shape]
    assert gs.KernelRidge().fit(x[:, None], y).outlier_rows_.size == 0


@pytest.mark.parametrize(
    ("noise", "expected_rows"), [(stats.t(2.5), []), (stats.norm(0, 1.5), [100])]
)
def test_large_residual_is_an_outlier_only_among_light_tailed_noise(noise, expected_rows):
    """The row is over three times as far off as any other, with both kinds of `noise`."""
    x = np.linspace(0, 1, 200)
    residual = np.random.default_rng(0).permutation(noise.ppf((np.arange(200) + 0.5) / 200))
    residual = residual.clip(-7, 7)
    residual[100] = 25
    fit = gs.KernelRidge("matern52", 1).fit(x[:, None], 20 * x + residual)
    assert fit.outlier_rows_.tolist() == expected_rows
