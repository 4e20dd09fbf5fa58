"""The claim `held-out-curve`: its measurements, verdicts, fitted exponents and report."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge

import gpstudy as gs
from gpstudy.comparison.checks import evaluate_checks
from gpstudy.core.threads import limit_blas_threads
from gpstudy.study.claims import held_out_curve
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.spectral_decay import fit_eigenvalue_decay, fit_label_decay
from gpstudy.study.experiments.table_splits import draw_training_rows, measure_held_out_errors
from gpstudy.study.settings.case import Case, TableRows
from gpstudy.study.settings.config import read_study
from gpstudy.study.settings.setting import Setting
from gpstudy.study.settings.values import Effort

DIABETES = {"inputs": "diabetes", "kernel": "rbf", "lengthscale": 5, "rho": 60, "sigma": 54}


def create_rows(row_count, noise=0.3, dimensions=2):
    rng = np.random.default_rng(0)
    X = rng.random((row_count, dimensions))
    return TableRows(X, np.sin(6 * X).sum(axis=1) + noise * rng.normal(size=row_count))


def run_claim(rows, n=20, sigma=0.3):
    setting = Setting("matern32", "table", n, 1.0, sigma, 0.5)
    case = Case(setting, 0, np.random.default_rng(0), Effort(designs=20), rows)
    with limit_blas_threads():
        outcome = held_out_curve.CLAIM.run(case)
    return outcome.data, evaluate_checks(outcome.checks, 1e-5)[0]


def test_measured_error_matches_scikit_learn_on_the_same_splits():
    X, y = create_rows(43)
    errors = []
    for rows in draw_training_rows(43, 17, np.random.default_rng(1)):
        fit = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(X[rows], y[rows])
        errors.append(np.mean(np.delete(fit.predict(X) - y, rows) ** 2))
    measured = measure_held_out_errors(RBF(1.0)(X), y, 0.1, 17, 1, np.random.default_rng(1))
    assert measured.item() == pytest.approx(np.mean(errors), rel=1e-10)


def test_training_sets_of_one_shuffle_cover_all_rows_equally():
    counts = np.bincount(draw_training_rows(50, 40, np.random.default_rng(0)).ravel())
    assert counts.tolist() == [4] * 50


@pytest.mark.parametrize(
    ("sigma", "dimensions", "control"),
    [
        (0.05, 8, "Eigenlearning on the table as a population"),
        (3, 2, "The error without the noise σ²"),
    ],
)
def test_claim_passes_and_rejects_a_control(sigma, dimensions, control):
    _, decision = run_claim(create_rows(150, sigma, dimensions), sigma=sigma)
    assert decision.verdict == "pass"
    assert decision.control == control


def test_underprediction_with_little_noise_in_two_dimensions_is_inconclusive():
    _, decision = run_claim(create_rows(150, 0.05), sigma=0.05)
    assert decision.verdict == "inconclusive"
    assert decision.exact < 0.8 * decision.estimate


@pytest.mark.parametrize("factor", [0.7, 1.3])
def test_wrong_prediction_is_inconclusive_and_not_a_failure(monkeypatch, factor):
    predict = held_out_curve.predict_learning_curve
    monkeypatch.setattr(held_out_curve, "predict_learning_curve", lambda *a: factor * predict(*a))
    _, decision = run_claim(create_rows(150))
    assert decision.verdict == "inconclusive"
    assert "times the measured error" in decision.note


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        (create_rows(40), "the table has only 40 rows"),
        (create_rows(70)._replace(y=np.zeros(70)), "The measured error is 0"),
    ],
)
def test_table_with_nothing_to_check_is_inconclusive(rows, note):
    data, decision = run_claim(rows)
    assert decision.verdict == "inconclusive"
    assert note in decision.note
    assert held_out_curve.CLAIM.show([("Table", data)])[-1].rows[0][2] == "–"


@pytest.mark.parametrize(("n", "expected"), [(20, 80), (100, 125)])
def test_large_table_is_sampled_to_the_rows_that_n_needs(monkeypatch, n, expected):
    monkeypatch.setattr(held_out_curve, "_SAMPLED_ROWS", 80)
    assert run_claim(create_rows(5000), n)[0].row_count == expected


@pytest.mark.parametrize("problem", [{}, DIABETES | {"truth": {"sigma": 1}}])
def test_claim_is_refused_without_real_labels(problem):
    with pytest.raises(gs.InputError, match="with its labels y, and no truth"):
        plan_tasks(read_study({"claims": "held-out-curve", "problems": [problem]}))


def test_eigenvalue_fit_recovers_alpha():
    assert fit_eigenvalue_decay(3 * np.arange(1, 201) ** -2.5).exponent == pytest.approx(2.5)


@pytest.mark.parametrize("beta", [1.5, 3.0])
def test_label_fit_recovers_beta_despite_noise(beta):
    variances = (np.arange(1, 501) / 60) ** -beta + 1
    draws = np.random.default_rng(0).chisquare(1, (20, 500))
    fitted = [fit_label_decay(variances * draw).exponent for draw in draws]
    assert np.mean(fitted) == pytest.approx(beta, abs=4 * np.std(fitted) / np.sqrt(len(fitted)))


def test_pure_noise_has_no_beta():
    assert np.isnan(fit_label_decay(np.random.default_rng(0).chisquare(1, 500)).exponent)


@pytest.fixture(scope="module")
def sweep_results():
    problem = DIABETES | {"n": [30, 100]}
    return gs.run({"claims": ["test-risk", "held-out-curve"], "designs": 5, "problems": [problem]})


@pytest.fixture(scope="module")
def sections(sweep_results):
    return {section.name: section for section in gs.report(sweep_results).sections}


def test_sweep_of_n_leads_with_the_held_out_finding(sections):
    assert sections["findings"].blocks[0].lead == "The error on real labels is predictable."


def test_sweep_of_n_leads_with_the_predicted_and_measured_curve(sections):
    assert sections["sweep-1"].blocks[0].caption == (
        "The quantity “estimate” of held-out-curve, at the swept n. "
        "Points are measured, and lines are predicted."
    )


@pytest.mark.parametrize(
    "attribute", [{"part": "Mine"}, {"uses_targets": True}, {"describe_methods": str}]
)
def test_users_claim_with_a_report_attribute_is_refused(attribute):
    claim = replace(gs.claims.Claim(title="Mine", statement="", run=print), **attribute)
    with pytest.raises(gs.InputError, match=f"sets {next(iter(attribute))}, which has no effect"):
        plan_tasks(read_study({"claims": [claim], "problems": [{}]}))
