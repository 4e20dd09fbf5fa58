"""The sampling error from a finite set of test inputs, and coverage at each input."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.claim import find_claim
from gpstudy.study.experiments.input_sampling import (
    compute_pointwise_risk,
    describe_test_inputs,
    estimate_sampling_error,
)
from gpstudy.study.settings.case import Case, TableRows
from gpstudy.study.settings.config import read_study
from gpstudy.study.settings.setting import Setting

SEED_COUNT = 200


def evaluate_step(X):
    return 1.0 * (X[:, 0] > 0.5)


def build_case(seed=0, rows=None, test_rows=None, **setting):
    rng = np.random.default_rng(seed)
    return Case(Setting(**setting), seed, rng, rows=rows, test_rows=test_rows)


def compute_step_errors(X, X_test):
    """Return scikit-learn's bias, error sd and posterior sd at X_test, for the step function."""
    kernel = 1.3**2 * RBF(0.2)
    regressor = GaussianProcessRegressor(kernel, alpha=0.3**2, optimizer=None)
    weights, posterior_sd = regressor.fit(X, np.eye(len(X))).predict(X_test, return_std=True)
    bias = weights @ evaluate_step(X) - evaluate_step(X_test)
    return bias, 0.3 * np.linalg.norm(weights, axis=1), posterior_sd[:, 0]


@pytest.mark.parametrize("dimensions", [1, 3])
def test_standard_error_is_at_least_the_sd_over_test_inputs(dimensions):
    cases = [build_case(seed, dimensions=dimensions) for seed in range(SEED_COUNT)]
    X = cases[0].problem.X
    bias, error_sd, _ = compute_step_errors(X, np.vstack([case.X_risk for case in cases]))
    errors = (bias**2 + error_sd**2).reshape(SEED_COUNT, -1)
    stated = [estimate_sampling_error(case, row) for case, row in zip(cases, errors, strict=True)]
    ratio = np.sqrt(np.mean(np.square(stated))) / errors.mean(axis=1).std(ddof=1)
    assert ratio > 1 - 4 / np.sqrt(2 * SEED_COUNT)


def test_standard_error_of_a_linear_function_is_a_known_multiple_of_the_sd():
    # In strata of width δ, the variance is δ²/12 and the mean squared difference δ²(1 + 1/6).
    case = build_case(test_input_count=4000)
    sd = 1 / np.sqrt(12 * 4000**3)
    stated = estimate_sampling_error(case, case.X_risk[:, 0])
    assert stated / sd == pytest.approx(np.sqrt(7), rel=4 / np.sqrt(4000))


def test_pointwise_risk_is_the_expected_risk_at_each_input():
    case = build_case(n=15, lam=(0.0, 1.0), kernel="matern12", test_input_count=4)
    expected = [gs.expected_risk(case.problem, case.lam, z[None]).risk for z in case.X_risk]
    assert_allclose(compute_pointwise_risk(case), np.transpose(expected), rtol=1e-9)


def test_table_of_test_inputs_has_no_sampling_error():
    case = build_case(test_inputs="far.csv", test_rows=np.array([[2.0], [3.0]]))
    assert estimate_sampling_error(case, np.array([1.0, 5.0])) == 0


@pytest.mark.parametrize(
    ("n", "expected"), [(20, "40 unused table rows"), (60, "256 points between training rows")]
)
def test_description_names_the_origin_of_table_test_inputs(n, expected):
    rows = TableRows(np.arange(60.0)[:, None], None)
    assert describe_test_inputs(build_case(rows=rows, inputs="table.csv", n=n)) == expected


def test_coverage_at_each_input_matches_scikit_learn():
    problem = {"kernel": "rbf", "n": 100, "lengthscale": 0.2, "truth": evaluate_step}
    (task,) = plan_tasks(read_study({"claims": "misspecified", "problems": [problem]})).tasks
    case = replace(task.build_case(), setting=replace(task.point.setting, lam=(1.0,)))
    data = find_claim("misspecified").run(case).data
    bias, error_sd, posterior_sd = compute_step_errors(case.problem.X, case.X_risk)
    half_width, error = stats.norm.isf(0.05) * posterior_sd, stats.norm(bias, error_sd)
    expected = error.cdf(half_width) - error.cdf(-half_width)
    assert_allclose(data.test_coverage, expected, atol=1e-7)
    assert data.lowest_coverage.sel(inputs_at="new") == pytest.approx(expected.min(), abs=1e-7)
