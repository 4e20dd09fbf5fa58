"""Forecasts from a pilot, against the test error after training at the forecast size."""

import numpy as np
import pandas as pd

import gpstudy as gs
from benchmarks.harness import print_result
from benchmarks.splits import list_splits, load_table_set


def score_band(lower, rmse, upper, outcome):
    """Score one forecast. A withheld one, which is NaN, counts as a miss of infinite width."""
    is_withheld = np.isnan(rmse)
    return {
        "relative error": np.inf if is_withheld else abs(rmse / outcome - 1),
        "band ratio": np.inf if is_withheld else upper / lower,
        "coverage": lower <= outcome <= upper,
        "above band": outcome > upper,
        "below band": outcome < lower,
    }


def score_plan(split):
    plan = gs.plan(**split.get_training_data(split.pilot_size), at=[split.forecast_size])
    edges = (plan.forecast[name].item() for name in ("lower", "rmse", "upper"))
    scores = score_band(*edges, split.measure_rmse(split.forecast_size))
    statuses = {status: plan.status == status for status in ("widened", "withheld")}
    return {"table": split.table.source.name} | scores | statuses


def summarize_scores(rows):
    medians = rows[["relative error", "band ratio"]].median()
    return pd.concat([medians, rows.select_dtypes(bool).mean()])


def summarize_by_table(rows):
    rows = pd.DataFrame(rows)
    scores = rows.groupby("table", sort=False).apply(summarize_scores)
    scores.loc["all"] = summarize_scores(rows)
    return scores


def print_scores(rows):
    scores = summarize_by_table(rows)
    print(scores.round(3).to_string())
    pooled = scores.loc["all"]
    print_result("forecast: coverage of the band", pooled["coverage"], at_least=0.85)
    print_result("forecast: median upper / lower of the band", pooled["band ratio"], at_most=3)
    print_result("forecast: median relative error", pooled["relative error"])


def run_benchmark(options):
    print_scores(map(score_plan, list_splits(load_table_set(options.table_set))))
