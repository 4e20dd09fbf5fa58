"""Candidate inputs for a log scale, screened by additive polynomial regression."""

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.fitting.data.design import Design
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.tuning.tuner import MAX_LOW_DIMENSION

# The ratio of an input's maximum to its smallest positive value, from which a log scale is tried.
_MIN_RATIO = 30
_MIN_DISTINCT_VALUES = 3
_MAX_ROWS = 1000
# The regression uses the inputs that correlate most with the target.
_MAX_INPUTS = 20
_MIN_ROWS_PER_INPUT = 8
_DEGREE = 3
_MIN_LOG_LIKELIHOOD_GAIN = 1.0


def find_log_columns(design: Design, rows: Rows) -> list[int]:
    """Return the inputs that span decades, and whose logarithms improve an additive regression.

    A cubic is a poor test for a sigmoid. So if it rejects all of them in a table with few inputs,
    where comparing the full models is cheap, all are returned.
    """
    rows = rows.subsample(_MAX_ROWS)
    X, y = rows.X, rows.y - rows.y.mean()
    cyclic_column = design.cycle.column if design.cycle else None
    eligible = [j for j in design.numeric_columns if j != cyclic_column and _spans_decades(X[:, j])]
    if not eligible or not y.any():
        return []
    logged_design = design.take_logarithms(X, eligible)
    raw, logged = design.standardise(X), logged_design.standardise(X)
    correlations = np.maximum(np.abs(y @ raw), np.abs(y @ logged))
    used = np.argsort(-correlations)[: min(_MAX_INPUTS, len(y) // _MIN_ROWS_PER_INPUT)]

    # Backward elimination: an input returns to its own scale unless that loses likelihood.
    inputs, columns = logged[:, used], []
    log_likelihood = _compute_log_likelihood(inputs, y)
    for position, index in enumerate(used):
        if design.numeric_columns[index] not in eligible:
            continue
        reverted = inputs.copy()
        reverted[:, position] = raw[:, index]
        reverted_log_likelihood = _compute_log_likelihood(reverted, y)
        if log_likelihood - reverted_log_likelihood > _MIN_LOG_LIKELIHOOD_GAIN:
            columns.append(design.numeric_columns[index])
        else:
            inputs, log_likelihood = reverted, reverted_log_likelihood
    has_few_inputs = len(design.numeric_columns) <= MAX_LOW_DIMENSION
    return eligible if has_few_inputs and not columns else sorted(columns)


def _spans_decades(values: Array) -> bool:
    """Return whether `values` are nonnegative, span `_MIN_RATIO`, and are less skewed as logs."""
    positive = values[values > 0]
    if values.min() < 0 or len(np.unique(positive)) < _MIN_DISTINCT_VALUES:
        return False
    if positive.max() < _MIN_RATIO * positive.min():
        return False
    return abs(_compute_skewness(np.log(positive))) < _compute_skewness(positive)


def _compute_skewness(values: Array) -> float:
    return float(np.mean(((values - values.mean()) / values.std()) ** 3))


def _compute_log_likelihood(inputs: Array, y: Array) -> float:
    """Return the profile log likelihood of a sum of polynomials, up to a constant."""
    powers = [inputs**degree for degree in range(1, _DEGREE + 1)]
    basis = np.column_stack([np.ones(len(y)), *powers])
    residual = y - basis @ np.linalg.lstsq(basis, y)[0]
    return float(-len(y) / 2 * np.log(residual @ residual / (y @ y) + 1e-20))
