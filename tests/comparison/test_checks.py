import numpy as np
import pytest
from scipy import stats

from gpstudy.comparison.checks import Check, combine_verdicts, evaluate_checks
from gpstudy.comparison.hypothesis_tests import (
    frequency,
    identity,
    mean_compared,
    mean_loss,
    upper_bound,
)
from gpstudy.maths.distributions import SquaredNorm


@pytest.mark.parametrize(
    ("value", "control", "verdict"),
    [
        (1.0, 2.0, "pass"),
        (1.1, 2.0, "fail"),
        (np.nan, 2.0, "fail"),
        (np.inf, 2.0, "fail"),
        (1.0, 1.0, "inconclusive"),
    ],
)
def test_pass_needs_agreement_and_a_rejected_control(value, control, verdict):
    check = identity("", [1.0, value], 1.0, 1e-3, {"wrong": control})
    assert evaluate_checks([check], 1e-3)[0].verdict == verdict


def test_bound_is_one_sided():
    checks = [upper_bound("", value, 2.0, {"wrong": 0.5}) for value in (1.0, 2.0, 2.001)]
    verdicts = [decision.verdict for decision in evaluate_checks(checks, 1e-3)]
    assert verdicts == ["pass", "pass", "fail"]


def test_combined_verdict_is_the_worst():
    assert combine_verdicts(["pass", "inconclusive", "fail"]) == "fail"
    assert combine_verdicts(["pass", "inconclusive"]) == "inconclusive"
    assert combine_verdicts([]) == "inconclusive"


def test_levels_of_random_checks_sum_to_false_alarm_rate():
    test = frequency(50, 100, "=", 0.5, [""])
    checks = [Check("", test, {"": test}, random=True)] * 4 + [identity("", 1, 1, 0, {"": 2})]
    assert sum(decision.level for decision in evaluate_checks(checks, 1e-3)) == pytest.approx(1e-3)


@pytest.mark.parametrize(("tail", "verdict"), [(0.6e-5, "pass"), (0.4e-5, "fail")])
def test_skewed_mean_is_tested_at_exact_level(tail, verdict):
    distribution = SquaredNorm.from_weights(np.ones(1), 400)
    for estimate in (stats.chi2.isf(tail, 400) / 400, stats.chi2.ppf(tail, 400) / 400):
        check = mean_loss("", estimate, [distribution], 1.0, {"wrong": 9.0})
        assert evaluate_checks([check], 1e-5)[0].verdict == verdict


def test_too_few_replicates_never_pass():
    check = mean_loss("", 1.0, [SquaredNorm.from_weights(np.ones(1), 20)], 1.0, {"wrong": 1e6})
    assert evaluate_checks([check], 1e-3)[0].verdict == "inconclusive"


@pytest.mark.parametrize("relation", ["=", "≤", "≥"])
def test_t_test_has_nominal_false_alarm_rate(relation):
    samples = np.random.default_rng(0).normal(size=(1500, 40, 2))
    rejection_count = sum(mean_compared(s, relation, 0, ["", ""])(0.1).rejected for s in samples)
    assert stats.binomtest(rejection_count, 1500, 1 - 0.95**2).pvalue > 1e-4


def evaluate_random_test(test):
    (decision,) = evaluate_checks([Check("", test, {"": test}, random=True)], 5e-4)
    return decision


def test_failed_mean_loss_reports_the_chi_squared_p_value():
    distribution, estimate = SquaredNorm.from_weights(np.ones(100), 2000), 98.7
    decision = evaluate_random_test(
        mean_loss("", estimate, [distribution], 100.0, {"": 400.0}).test
    )
    expected = 2 * stats.chi2.cdf(2000 * estimate, 200_000)
    assert decision.p_value == pytest.approx(expected, rel=1e-3)
    assert f"p = {expected:.2g}" in decision.note


def test_p_value_is_adjusted_for_the_number_of_comparisons():
    samples = np.random.default_rng(0).normal(size=(100, 2)) + np.array([0.6, 0])
    decision = evaluate_random_test(mean_compared(samples, "=", 0, ["", ""]))
    expected = 2 * stats.ttest_1samp(samples[:, 0], 0).pvalue
    assert decision.p_value == pytest.approx(expected, rel=1e-3)


def test_failed_frequency_reports_the_binomial_p_value():
    decision = evaluate_random_test(frequency(75, 100, "=", 0.5, [""]))
    assert decision.p_value == pytest.approx(stats.binomtest(75, 100).pvalue, rel=1e-3)


def test_tiny_p_value_is_reported_as_a_bound():
    assert "p ≤ 1e-12" in evaluate_random_test(frequency(100, 100, "=", 0.5, [""])).note


def test_failed_exact_check_reports_its_tolerance():
    (decision,) = evaluate_checks([identity("", 1.1, 1.0, 0.02, {"": 2.0})], 1e-3)
    assert decision.note == "The discrepancy exceeds the tolerance 0.02."
