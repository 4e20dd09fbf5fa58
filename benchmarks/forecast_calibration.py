"""Fit `BAND_COEFFICIENTS` on the development tables, and test them by leaving out each table."""

import numpy as np
import pandas as pd
from sklearn.linear_model import QuantileRegressor

import gpstudy as gs
from benchmarks.forecast import print_scores, score_band
from benchmarks.splits import list_splits, load_table_set
from gpstudy.fitting.planning import forecast
from gpstudy.fitting.planning.pilot import estimate_pilot

# The band is for the true RMSE, and an outcome is measured on test rows. Their sampling error
# widens the outcomes' distribution by about 5%, so these quantiles stand for 5% and 95%.
QUANTILES = {"lower": 0.06, "upper": 0.94}


def tabulate_terms(assessment, growth, outcomes):
    """Return the band's terms at the pilot's size and at `growth` times it.

    The column "outcome" is the log of `outcomes`, the two test RMSEs, over the pilot's RMSE.
    """
    rows = assessment.fit.rows
    sizes = len(rows) * np.array([1, growth])
    pilot = estimate_pilot(assessment, rows.X, rows.units, sizes, np.random.default_rng(0))
    return pd.DataFrame(forecast.compute_band_terms(pilot)).assign(
        outcome=np.log(np.divide(outcomes, assessment.rmse)), is_extrapolated=[False, True]
    )


def measure_split(split):
    fit = gs.KernelRidge().fit(**split.get_training_data(split.pilot_size))
    outcomes = [split.measure_rmse(size) for size in (split.pilot_size, split.forecast_size)]
    terms = tabulate_terms(fit.assessment_, split.forecast_size / split.pilot_size, outcomes)
    return terms.assign(table=split.table.source.name)


def fit_coefficients(rows):
    coefficients = {}
    for edge, weights in forecast.BAND_COEFFICIENTS.items():
        regressor = QuantileRegressor(quantile=QUANTILES[edge], alpha=0, fit_intercept=False)
        regressor.fit(rows[list(weights)], rows.outcome)
        coefficients[edge] = dict(zip(weights, regressor.coef_.round(2).tolist(), strict=True))
    return coefficients


def cross_validate(rows):
    """Yield the score of each extrapolation, with coefficients from the other tables."""
    for table, tested in rows[rows.is_extrapolated].groupby("table", sort=False):
        log_edges = forecast.compute_log_edges(tested, fit_coefficients(rows[rows.table != table]))
        columns = [log_edges["lower"], log_edges["rmse"], log_edges["upper"], tested.outcome]
        for values in np.exp(np.column_stack(columns)):
            yield {"table": table} | score_band(*values)


def print_calibration(rows):
    print(f"Fitted: {fit_coefficients(rows)}\nIn use: {forecast.BAND_COEFFICIENTS}")
    print_scores(cross_validate(rows))


def run_benchmark(options):
    splits = list_splits(load_table_set("development"))
    print_calibration(pd.concat(map(measure_split, splits), ignore_index=True))
