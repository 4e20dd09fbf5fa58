"""The study key `estimator`, σ = 0 in a study, and `learning-curve` at any ridge."""

from dataclasses import replace

import numpy as np
import pytest

import gpstudy as gs
from gpstudy.comparison.checks import combine_verdicts, evaluate_checks
from gpstudy.maths.filters import FILTERS
from gpstudy.study.claims import spectral_filters
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.execution.rates import compute_rate_rows
from gpstudy.study.experiments import ridge_curves
from gpstudy.study.settings.config import read_study


def build_plan(claims, designs=100, **problem):
    study = {"claims": claims, "designs": designs, "problems": [{"n": 12} | problem]}
    return plan_tasks(read_study(study))


def run_claim(claim, **keys):
    """Return the case, the stored data and the verdict."""
    (task,) = build_plan(claim, **keys).tasks
    case = task.build_case()
    outcome = task.load_definition().run(case)
    decisions = evaluate_checks(outcome.checks, 1e-5)
    return case, outcome.data, combine_verdicts(decision.verdict for decision in decisions)


def scale_risk(function):
    def compute_scaled(*arguments):
        risk = function(*arguments)
        return risk._make(1.2 * part for part in risk)

    return compute_scaled


@pytest.mark.parametrize("estimator", ["gradient-flow", "principal-components"])
def test_test_risk_uses_the_estimator(estimator):
    case, data, verdict = run_claim("test-risk", estimator=estimator, test_input_count=9)
    expected = gs.expected_risk(case.problem, case.lam, case.X_risk, estimator=estimator).risk
    assert verdict == "pass"
    np.testing.assert_allclose(data.exact, expected)


def test_expected_risk_sweeps_estimator_and_noise():
    problem = {
        "n": 12,
        "estimator": ["ridge", "principal-components"],
        "sigma": [0, 0.3],
        "lam": 99,
    }
    results = gs.run({"claims": "expected-risk", "problems": [problem]})
    exact = results["sweeps/expected-risk/Problem 1"].exact.sel(lam=99, sigma=0)
    assert results.attrs["verdict"] == "pass"
    assert exact.sel(estimator="principal-components") == pytest.approx(1.3**2)
    assert exact.sel(estimator="ridge") < 0.99 * 1.3**2


def test_bias_variance_passes_where_no_component_is_kept():
    _, data, verdict = run_claim("bias-variance", estimator="principal-components", lam=[1e3])
    assert verdict == "pass"
    assert data["variance"].sel(lam=1e3) == 0


def test_claim_about_ridge_runs_only_on_ridge():
    plan = build_plan(["optimal-ridge", "test-risk"], estimator=["ridge", "Gradient-Flow"])
    estimators = [t.point.setting.estimator for t in plan.tasks if t.claim == "optimal-ridge"]
    assert estimators == ["ridge"]
    assert "optimal-ridge, as it needs the estimator ridge" in plan.notes[0]


def test_default_estimator_keeps_the_task_seed():
    (explicit,) = build_plan("test-risk", estimator="ridge").tasks
    assert explicit.seed == build_plan("test-risk").tasks[0].seed


def test_rates_use_the_estimator():
    plan = build_plan("test-risk", 2, n=[5, 9], estimator=["principal-components"], lam=1e3)
    errors = [row["test_error"] for row in compute_rate_rows(plan.tasks)]
    assert errors == pytest.approx([1.3**2] * 2)  # No component is kept, so the fit is 0.


@pytest.mark.parametrize(
    ("claim", "problem", "message"),
    [
        ("equivalence", {"estimator": "gradient-flow"}, "needs the estimator ridge"),
        ("test-risk", {"estimator": "lasso"}, "estimator: unknown estimator 'lasso'"),
        ("expected-risk", {"estimator": "gradient-flow", "n": 20_000}, "at most 12,000 rows"),
        ("equivalence", {"sigma": 0}, "needs a positive sigma"),
        ("optimal-ridge", {"sigma": 0}, "needs a positive sigma"),
        ("spectral-bound", {"sigma": 0, "lam": 0}, "needs a positive sigma or a positive lam"),
        ("learning-curve", {"truth": {"kernel": "rbf"}}, "needs f from the fitted prior"),
    ],
)
def test_claim_is_refused_where_it_is_undefined(claim, problem, message):
    with pytest.raises(gs.InputError, match=message):
        build_plan(claim, **problem)


def test_spectral_filters_measures_saturation():
    _, data, verdict = run_claim("spectral-filters", lam=[0.5])
    assert verdict == "pass"
    np.testing.assert_allclose(data.bias_exponent, [[4, 4], [7, 8], [7, 11], [7, 11]], atol=0.02)


@pytest.mark.parametrize("fault", ["formula", "qualification", "bound"])
def test_spectral_filters_fails_on_a_fault(monkeypatch, fault):
    if fault == "formula":
        faulty = scale_risk(spectral_filters.compute_exact_risk)
        monkeypatch.setattr(spectral_filters, "compute_exact_risk", faulty)
    elif fault == "qualification":
        faulty = replace(FILTERS["gradient-flow"], qualification=2)
        monkeypatch.setitem(FILTERS, "gradient-flow", faulty)
    else:
        monkeypatch.setattr(spectral_filters, "PRIOR_BOUND", 1.2)
    assert run_claim("spectral-filters", estimator="gradient-flow", lam=[0.5])[2] == "fail"


@pytest.mark.parametrize(
    ("claim", "problem"),
    [
        ("bias-variance", {}),
        ("bias-variance", {"lam": 0}),
        ("expected-risk", {"lam": 0}),
        ("loose-bounds", {}),
        ("spectral-bound", {}),
        ("test-risk", {"test_input_count": 9}),
        ("test-risk", {"test_input_count": 9, "kernel": "linear"}),
        ("spectral-filters", {"estimator": "gradient-flow", "lam": 0}),
        ("double-descent", {"kernel": "dot", "inputs": "gaussian", "dimensions": 14, "designs": 3}),
    ],
)
def test_claim_passes_without_noise(claim, problem):
    _, data, verdict = run_claim(claim, sigma=0, **problem)
    assert verdict == "pass"
    assert np.isfinite(data.get("exact", 0)).all()


def test_noiseless_learning_curve_matches_the_closed_form():
    # The least-norm fit learns n of p isotropic directions.
    _, data, verdict = run_claim(
        "learning-curve", kernel="dot", inputs="sphere", dimensions=8, n=4, sigma=0, designs=30
    )
    expected = 1.3**2 * (1 - data["size"] / 8) / 8
    assert verdict == "pass"
    assert (abs(data.estimate - expected) < 4.5 * data.mcse + 0.01 * expected).all()


def test_learning_curve_stores_kappa_and_learnability():
    _, data, verdict = run_claim("learning-curve", kernel="power-law", n=4, lam=2, designs=30)
    kappa = data.kappa.sel(size=data.checked_size)
    sizes = (data.multiplicity * data.learnability).sum("mode") + data.lam / kappa
    assert verdict == "pass"
    np.testing.assert_allclose(sizes, [data.checked_size] * 2)


def test_learning_curve_of_zero_truth_has_only_variance():
    keys = {"n": 1, "pool": 20, "designs": 2, "lam": 1, "kernel": "rbf", "lengthscale": 1e4}
    _, data, verdict = run_claim("learning-curve", truth=lambda X: 0, **keys)
    assert verdict == "pass"
    assert data.estimate_by_lam.sel(lam=1).item() == pytest.approx(0.3**2 / 4)


def test_learning_curve_of_fixed_truth_fails_on_a_wrong_formula(monkeypatch):
    faulty = scale_risk(ridge_curves.compute_exact_risk)
    monkeypatch.setattr(ridge_curves, "compute_exact_risk", faulty)
    assert run_claim("learning-curve", truth=np.sin, pool=30, designs=2)[2] == "fail"


def test_unresolvable_learning_curve_is_inconclusive():
    keys = {"kernel": "rbf", "inputs": "gaussian", "lengthscale": 2, "n": 30, "designs": 2}
    _, data, verdict = run_claim("learning-curve", sigma=0, **keys)
    assert verdict == "inconclusive"
    assert np.isfinite(data.estimate).all()
