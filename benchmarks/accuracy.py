"""The error estimate and intervals of `gs.KernelRidge`, against its results on test rows."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import gpstudy as gs
from benchmarks.harness import print_result
from benchmarks.splits import SPLIT_COUNT, list_splits, load_table_set

MAX_TEST_ROWS = 1000


def build_baseline():
    numeric_columns = make_column_selector(dtype_include="number")
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((StandardScaler(), numeric_columns), remainder=encoder)
    return make_pipeline(columns, RidgeCV(np.logspace(-4, 4, 17)))


def score_split(table, train, test, model=None, **fit_options):
    X, y = table.X, table.y
    fit = (model or gs.KernelRidge()).fit(X.iloc[train], y[train], **fit_options)
    lower, upper = fit.predict_interval(X.iloc[test])
    predicted = fit.predict(X.iloc[test])
    ridge = build_baseline().fit(X.iloc[train], y[train])
    is_covered = (lower <= y[test]) & (y[test] <= upper)
    low_half, high_half = np.array_split(np.argsort(predicted, kind="stable"), 2)
    return {
        "table": table.source.name,
        "estimated": fit.cv_rmse_**2,
        "test": np.mean((predicted - y[test]) ** 2),
        "ridge": np.mean((ridge.predict(X.iloc[test]) - y[test]) ** 2),
        "coverage": is_covered.mean(),
        "low half": is_covered[low_half].mean(),
        "high half": is_covered[high_half].mean(),
    }


def score_pilot(split, model=None):
    """Score a fit to the pilot of `split` on the other rows."""
    table = split.table
    train, test = np.split(split.order, [split.pilot_size])
    groups = None if table.groups is None else table.groups[train]
    return score_split(table, train, test[:MAX_TEST_ROWS], model, groups=groups)


def score_later_rows(table):
    """Yield scores for predicting 10% beyond each of several origins, given the period."""
    time = table.X[table.source.time].to_numpy()
    for size in np.linspace(0.45, 0.9, SPLIT_COUNT) * len(time):
        train, test = np.arange(int(size)), np.arange(int(size), int(1.1 * size))
        model = gs.KernelRidge(period=table.source.period)
        yield score_split(table, train, test, model, time=time[train])


def score_extrapolation(table, rng):
    """Yield scores for both tails of the numeric input most correlated with the target."""
    numeric_columns = table.X.select_dtypes("number")
    numeric_columns = numeric_columns.loc[:, numeric_columns.nunique() > 10]
    if numeric_columns.empty:
        return
    values = numeric_columns[numeric_columns.corrwith(pd.Series(table.y)).abs().idxmax()].to_numpy()
    for signed_values in (values, -values):
        is_inside = signed_values < np.quantile(signed_values, 0.85)
        train = rng.permutation(np.flatnonzero(is_inside))[:150]
        groups = None if table.groups is None else table.groups[train]
        yield score_split(table, train, np.flatnonzero(~is_inside)[:MAX_TEST_ROWS], groups=groups)


def pool_scores(rows):
    means = pd.DataFrame(rows).groupby("table", sort=False).mean()
    return pd.DataFrame(
        {
            "estimated / test": np.sqrt(means.estimated / means.test),
            "coverage": means.coverage,
            "low half": means["low half"],
            "high half": means["high half"],
            "test / RidgeCV": np.sqrt(means.test / means.ridge),
        }
    )


def print_scores(title, rows):
    scores = pool_scores(rows)
    print(f"{title}\n{scores.round(3).to_string()}")
    estimate_ratio = scores["estimated / test"]
    print_result("estimated over test RMSE, minimum", estimate_ratio.min(), at_least=0.85)
    print_result("estimated over test RMSE, maximum", estimate_ratio.max(), at_most=1.3)
    for name in ("coverage", "low half", "high half"):
        detail = f"mean {scores[name].mean():.3f}"
        print_result(f"{name}, minimum", scores[name].min(), detail, at_least=0.85)
        print_result(f"{name}, maximum", scores[name].max(), at_most=0.96)
    print_result("error over RidgeCV's, maximum", scores["test / RidgeCV"].max(), at_most=1.1)


def run_benchmark(options):
    tables, rng = load_table_set(options.table_set), np.random.default_rng(0)
    print_scores("Random splits", map(score_pilot, list_splits(tables)))
    series = [table for table in tables if table.source.time]
    print_scores("Later rows", [row for table in series for row in score_later_rows(table)])
    scores = pool_scores([row for table in tables for row in score_extrapolation(table, rng)])
    print(f"Beyond the range\n{scores.coverage.round(3).to_string()}")
    print_result("coverage beyond the range, mean", scores.coverage.mean(), at_least=0.85)
