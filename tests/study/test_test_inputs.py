import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import gpstudy as gs
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.settings.config import read_study
from gpstudy.study.settings.setting import draw_stratified_inputs


def build_case(**problem):
    return (
        plan_tasks(read_study({"claims": "test-risk", "problems": [problem]})).tasks[0].build_case()
    )


@pytest.mark.parametrize("inputs", ["uniform", "gaussian", "sphere", "grid", "diabetes"])
def test_test_input_count_sets_both_sets_of_test_inputs(inputs):
    case = build_case(inputs=inputs, test_input_count=70)
    assert len(case.X_test) == 70
    assert len(case.X_risk) == 70


def test_default_count_is_limited_to_the_unused_rows():
    assert len(build_case(inputs="diabetes", n=400).X_risk) == 42


def test_count_above_the_unused_rows_is_refused():
    with pytest.raises(ValueError, match="test_input_count: expected at most the 42 rows"):
        build_case(inputs="diabetes", n=400, test_input_count=50)


@settings(max_examples=20, derandomize=True)
@given(count=st.integers(2, 60), dimensions=st.integers(1, 4), seed=st.integers(0, 99))
def test_stratified_inputs_have_one_value_per_quantile_interval(count, dimensions, seed):
    X = draw_stratified_inputs("gaussian", count, dimensions, np.random.default_rng(seed))
    strata = np.sort(np.floor(stats.norm.cdf(X) * count), axis=0)
    assert (strata == np.arange(count)[:, None]).all()


def test_stratified_columns_are_uncorrelated():
    X = draw_stratified_inputs("uniform", 2500, 2, np.random.default_rng(0))
    assert abs(np.corrcoef(X.T)[0, 1]) < 4 / np.sqrt(2500)


@pytest.mark.parametrize("name", ["A", "B", "C", "D"])
def test_default_test_inputs_resolve_the_error_of_a_step_function(name):
    def step(X):
        return np.where(X[:, 0] > 0.5, 1.0, -1.0)

    case = build_case(name=name, kernel="rbf", n=100)
    grid = (np.arange(2048)[:, None] + 0.5) / 2048
    estimate, reference = (
        gs.expected_risk(case.problem, X_test=X, f=step).risk.item() for X in (case.X_risk, grid)
    )
    # Only the stratum at the jump varies much, and its squared error is at most 2² out of 256.
    assert estimate == pytest.approx(reference, abs=4 / 256)
