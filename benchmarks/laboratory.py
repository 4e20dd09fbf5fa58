"""The default fit's stated errors, intervals and suspect rows, on simulated laboratory tables."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import gpstudy as gs
from benchmarks.harness import print_result

TABLE_COUNT = 12
TEST_ROWS = 500


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def split_table(X, y, training_count):
    return Split(X[:training_count], y[:training_count], X[training_count:], y[training_count:])


def make_dilution_series(rng, dose_count, replicate_count):
    """Return a Hill curve over four decades with noise of sd 2, tested between the doses."""
    measured = np.repeat(np.geomspace(1, 1e4, dose_count), replicate_count)
    dose = np.append(measured, 10 ** rng.uniform(0, 4, TEST_ROWS))
    response = 100 / (1 + (10 ** rng.uniform(1, 3) / dose) ** rng.uniform(0.7, 1.5))
    return split_table(dose[:, None], response + 2 * rng.normal(size=len(dose)), len(measured))


def make_replicated_recipes(rng):
    """Return 30 settings of four inputs with 12 replicates each, tested at new settings."""
    X = np.vstack([np.repeat(rng.uniform(size=(30, 4)), 12, 0), rng.uniform(size=(TEST_ROWS, 4))])
    y = np.sin(rng.uniform(4, 7) * X[:, 0]) * np.cos(3 * X[:, 1]) + X[:, 2] / 2
    return split_table(X, y + 0.05 * rng.normal(size=len(y)), 360)


def make_ordered_log(rng, input_correlation, drift_correlation):
    """Return 100 rows with autoregressive inputs and drift, tested on the next 20."""

    def draw_series(correlation):
        innovations = np.sqrt(1 - correlation**2) * rng.normal(size=120)
        innovations[0] = rng.normal()
        return signal.lfilter([1], [1, -correlation], innovations)

    X = np.column_stack([draw_series(input_correlation) for _ in range(2)])
    y = np.sin(X[:, 0]) + X[:, 1] / 2 + 0.5 * draw_series(drift_correlation)
    return split_table(X, y + 0.05 * rng.normal(size=120), 100)


GENERATORS = {
    "12 doses × 3": (
        partial(make_dilution_series, dose_count=12, replicate_count=3),
        "new settings",
    ),
    "6 doses × 3": (partial(make_dilution_series, dose_count=6, replicate_count=3), "new settings"),
    "10 doses × 1": (partial(make_dilution_series, dose_count=10, replicate_count=1), None),
    "30 recipes × 12": (make_replicated_recipes, "new settings"),
    "log, independent inputs": (
        partial(make_ordered_log, input_correlation=0, drift_correlation=0.98),
        "later rows",
    ),
    "log, slow inputs": (
        partial(make_ordered_log, input_correlation=0.99, drift_correlation=0.98),
        "later rows",
    ),
}


def score_fit(fit, split, scope):
    lower, upper = fit.predict_interval(split.X_test)
    return {
        "stated": fit.cv_rmse_by_scope_.get(scope, fit.cv_rmse_),
        "test": np.sqrt(np.mean((fit.predict(split.X_test) - split.y_test) ** 2)),
        "coverage": np.mean((lower <= split.y_test) & (split.y_test <= upper)),
    }


def measure_scope(make_split, scope, table_count):
    """Return the stated and test RMSE, and the coverage, of each simulated table."""
    splits = (make_split(np.random.default_rng(seed)) for seed in range(table_count))
    return pd.DataFrame(
        score_fit(gs.KernelRidge().fit(split.X, split.y), split, scope) for split in splits
    )


def measure_selection_bias(table_count):
    """Return stated over test RMSE at 300 rows, the fewest at which folds reuse the selection.

    Each table needs a log scale and a period. Dividing each RMSE by that of its rows' noise removes
    most of the sampling error.
    """
    ratios = []
    for rng in map(np.random.default_rng, range(table_count)):
        X = np.column_stack([10 ** rng.uniform(0, 4, 2300), rng.uniform(0, 100, 2300)])
        noise = 0.3 * rng.normal(size=2300)
        y = 5 / (1 + 100 / X[:, 0]) + np.sin(rng.uniform(1, 3) * X[:, 1]) + noise
        fit = gs.KernelRidge().fit(X[:300], y[:300])
        assert not fit.assessment_.held_out.tunings, "expected the folds to reuse the selection"
        test_mse = np.mean((fit.predict(X[300:]) - y[300:]) ** 2) / np.mean(noise[300:] ** 2)
        ratios.append(np.sqrt(fit.cv_rmse_**2 / np.mean(noise[:300] ** 2) / test_mse))
    return np.array(ratios)


def measure_flag_rate(table_count, error):
    """Return the fraction of tables with a suspect row.

    The noise is Student-t(3) if `error` is 0, or else normal with one row off by `error` sds.
    """
    flags = []
    for rng in map(np.random.default_rng, range(table_count)):
        X = rng.uniform(size=(60, 1))
        noise = rng.normal(size=60) if error else rng.standard_t(3, 60)
        noise[0] += error
        fit = gs.KernelRidge("matern52").fit(X, np.sin(4 * X[:, 0]) + 0.1 * noise)
        flags.append(fit.outlier_rows_.size > 0)
    return np.mean(flags)


def run_benchmark(options, table_count=TABLE_COUNT):
    for name, (make_split, scope) in GENERATORS.items():
        scores = measure_scope(make_split, scope, table_count)
        print(name)
        print_result("test RMSE", np.sqrt(np.mean(scores.test**2)))
        print_result("stated RMSE", np.sqrt(np.mean(scores.stated**2)))
        print_result("stated over test RMSE, median", (scores.stated / scores.test).median())
        detail = f"{scores.coverage.min():.2f} to {scores.coverage.max():.2f}"
        print_result("coverage, mean", scores.coverage.mean(), detail, at_least=0.85)
    ratios = measure_selection_bias(table_count)
    detail = f"standard error {ratios.std(ddof=1) / np.sqrt(table_count):.3f}"
    print_result("stated over test RMSE with one selection, 300 rows", ratios.mean(), detail)
    print_result("suspect row in Student-t(3) noise", measure_flag_rate(10 * table_count, 0))
    print_result("suspect row with an error of 20 sds", measure_flag_rate(2 * table_count, 20))
