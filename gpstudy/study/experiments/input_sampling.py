"""The sampling error of a mean over a finite set of test inputs, which the MCSE excludes."""

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.reporting.text import format_count
from gpstudy.study.settings.case import Case


def estimate_sampling_error(case: Case, values: Array) -> Array:
    """Return a conservative standard error of the mean of `values` over `case.X_risk`, last axis.

    A table of `test_inputs` is used whole, so it has none. One input gives NaN.
    """
    input_count = values.shape[-1]
    if case.test_rows is not None or input_count < 2:
        return np.full(values.shape[:-1], np.nan if case.test_rows is None else 0.0)
    if case.X_risk.shape[1] > 1 or _has_table_test_inputs(case):
        # For a Latin hypercube, this is an upper bound.
        return np.asarray(values.std(axis=-1, ddof=1) / np.sqrt(input_count - 1))
    # With one input per stratum, adjacent strata estimate the variance within a stratum.
    differences = np.diff(values[..., np.argsort(case.X_risk[:, 0])])
    return np.asarray(np.sqrt(np.square(differences).mean(axis=-1) / (2 * input_count)))


def compute_pointwise_risk(case: Case) -> Array:
    """Return the expected error under the prior, shape (len(case.lam), len(case.X_risk))."""
    problem, lam = case.problem, case.lam
    mu, rho2 = problem.spectrum.values, problem.rho**2
    cross = problem.gram(case.X_risk, problem.X) @ problem.spectrum.vectors
    factors = case.estimator.compute_factors(mu, lam)
    explained = factors.compute_error_reduction(problem.rho, problem.sigma)
    return np.asarray(
        rho2 * evaluate_diagonal(problem.kernel, case.X_risk) - explained @ cross.T**2
    )


def describe_test_inputs(case: Case) -> str:
    """Return the number and origin of `case.X_risk`, such as "256 sampled inputs"."""
    count, n = len(case.X_risk), case.setting.largest_n or case.setting.n
    if case.test_rows is not None:
        return f"{format_count(count, 'row')} of {case.setting.test_inputs}"
    if case.rows is None or not _has_table_test_inputs(case):
        return format_count(count, "sampled input")
    if np.array_equal(case.X_risk, case.rows.X[n : n + count]):
        return format_count(count, "unused table row")
    return f"{format_count(count, 'point')} between training rows"


def _has_table_test_inputs(case: Case) -> bool:
    return case.rows is not None and case.setting.test_inputs is None
