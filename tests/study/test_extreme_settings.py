"""Claims at extreme scales, where rounding error limits what they can test."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gaussian_posterior import compute_gaussian_posterior
from numpy.testing import assert_array_equal

import gpstudy as gs
from gpstudy.comparison.checks import Check, evaluate_checks
from gpstudy.comparison.gaps import compute_gaps
from gpstudy.comparison.hypothesis_tests import equal, mean_compared, mean_loss
from gpstudy.maths.distributions import SquaredNorm
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.claims import list_claim_names
from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.experiments.claim import TaskNumbers, find_claim
from gpstudy.study.experiments.incorrect_formulas import compute_incorrect_ridges
from gpstudy.study.experiments.tolerances import allow_numerical_gap, bound_numerical_gap
from gpstudy.study.report.page import build_study_report
from gpstudy.study.settings.config import read_study


def plan_claim_tasks(claim, designs=100, **problem):
    study = {"claims": [claim], "designs": designs, "problems": [problem]}
    return plan_tasks(read_study(study)).tasks


def run_claim(claim, **options):
    (task,) = plan_claim_tasks(claim, **options)
    return find_claim(claim).run(task.build_case())


@pytest.mark.parametrize("seed", [1, 12, 29, 35, 1035, 2012])
def test_no_claim_fails_at_an_extreme_setting(monkeypatch, seed):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.extremes import SAMPLED_CLAIMS, run_claims

    decisions = list(run_claims(seed, set(list_claim_names()) - set(SAMPLED_CLAIMS)))
    assert [row for row in decisions if row[1] not in ("pass", "inconclusive")] == []
    assert any(verdict == "pass" for _, verdict, _ in decisions)


def test_variance_below_rounding_error_of_bias_is_inconclusive():
    bias, variance = evaluate_checks(run_claim("bias-variance", lam=[1e7]).checks, 1e-5)
    assert bias.verdict == "pass"
    assert variance.verdict == "inconclusive"
    assert "at λ = 1e+07 is too small for double precision" in variance.note


def test_learning_curve_does_not_fail_when_bounds_are_tight():
    decisions = evaluate_checks(
        run_claim("learning-curve", designs=30, kernel="power-law", features=1).checks, 1e-5
    )
    assert [d.verdict for d in decisions] == ["inconclusive"] * 3 + ["pass"]


def test_mean_loss_rejects_wrong_value_beside_unmeasurable_one():
    exact, distributions = (
        [1.0, 1e-20],
        [SquaredNorm.from_weights(np.array([w]), 2000) for w in (1.0, 1e-20)],
    )
    for first, verdict in {1.0: "inconclusive", 1.5: "fail"}.items():
        check = mean_loss("", [first, 0], distributions, exact, {"": [4, 4e-20]}, rounding=1e-15)
        assert evaluate_checks([check], 1e-5)[0].verdict == verdict


def test_mean_compared_tolerates_only_the_stated_rounding():
    samples = np.ones((30, 1))
    assert not mean_compared(samples + 1e-13, "≤", 1, [""], 2e-13)(1e-5).rejected
    assert mean_compared(samples + 3e-13, "≤", 1, [""], 2e-13)(1e-5).rejected


def test_short_rbf_lengthscale_uses_a_pool():
    short = {"kernel": "rbf", "inputs": "gaussian", "lengthscale": 0.001, "pool": 50}
    assert run_claim("learning-curve", designs=2, **short).data.pool_size == 50


def test_ridge_unresolvable_on_new_designs_is_refused_in_planning():
    problem = {"kernel": "rbf", "inputs": "gaussian", "n": 20, "lengthscale": 1.0, "rho": 1.0}
    assert plan_claim_tasks("proposition", sigma=6.5e-6, **problem)
    with pytest.raises(gs.InputError, match="σ²/ρ² must be 0 or at least"):
        plan_claim_tasks("learning-curve", sigma=6.5e-6, **problem)


def test_naive_bound_passes_at_huge_scales():
    decisions = evaluate_checks(run_claim("naive-bound", rho=1e25, sigma=1e40).checks, 1e-5)
    assert {d.verdict for d in decisions} == {"pass"}


@pytest.mark.parametrize(
    ("sigma", "noise_factor", "expected"),
    [(5e-6, 1, "inconclusive"), (5e-6, 2, "fail"), (1e17, 1, "pass")],
)
def test_only_gap_within_numerical_bound_is_inconclusive(sigma, noise_factor, expected):
    (task, *_) = plan_claim_tasks("equivalence", kernel="linear", n=5, rho=1.0, sigma=sigma)
    problem = task.build_case().observed
    exact, jitter = gs.exact_posterior(problem), gs.Covariance(problem).jitter
    built = ModelFile.find("latent").build(problem.replace(sigma=noise_factor * sigma))
    gaps = compute_gaps(exact, compute_gaussian_posterior(built, ["f"]))
    test = allow_numerical_gap(
        partial(equal, gaps, 0), 0.01, bound_numerical_gap(problem, exact, jitter)
    )
    assert evaluate_checks([Check("", test, {"": equal(1, 0, 0)})], 0)[0].verdict == expected


def test_incorrect_ridges_give_finite_fits_at_huge_sigma():
    problem = gs.Problem([0.0], lambda A, B: 1 + A @ B.T, 1e20, 1e35, y=[1.0])
    assert all(
        np.isfinite(gs.krr(problem, lam)).all()
        for lam in compute_incorrect_ridges(problem).values()
    )


def test_untruncated_power_law_curve_matches_direct_sum():
    data = run_claim("learning-curve", designs=6, kernel="power-law", alpha=1.5, n=512).data
    # Directly, from 200,000 terms and the integral of the rest.
    mu, rest = np.arange(1.0, 200_001) ** -1.5, 2 / np.sqrt(200_000.5)
    for n in (128, 512):
        lam_n = (0.3 / 1.3) ** 2 / n
        dimension = (mu / (mu + lam_n)).sum() + rest / lam_n
        assert data.lower.sel(size=n) == pytest.approx(0.09 * dimension / n, rel=1e-5)
    ends = data.sel(size=[128, 512])
    slope = np.diff(np.log(ends.estimate)).item() / np.log(4)
    error = np.hypot(*(ends.mcse / ends.estimate).values) / np.log(4)
    tolerance = 0.005 + 4 * error
    assert tolerance < 0.1
    assert abs(slope + 0.47) < tolerance


def test_report_states_finite_rank():
    problems = [{"kernel": "power-law", "n": 8, "features": 5}, {"kernel": "power-law", "n": 8}]
    study = {"claims": ["proposition", "learning-curve"], "designs": 2, "problems": problems}
    results = gs.run(study)
    table = build_study_report(results).sections[-1].blocks[-2]
    assert [row[1] for row in table.rows] == ["power-law, α = 2.0, rank 5", "power-law, α = 2.0"]
    for claim, rank in {"proposition": "rank 64", "learning-curve": "all terms"}.items():
        task_data = [node.to_dataset() for node in results["claims"][claim].children.values()]
        (chart,) = find_claim(claim).show([TaskNumbers("P", data) for data in task_data])
        assert [panel.title for panel in chart.panels] == ["P (rank 5)", f"P ({rank})"]


@pytest.mark.parametrize("largest", [40, 80])
def test_table_sweep_has_same_test_inputs_at_every_n(tmp_path, largest):
    path = tmp_path / "table.csv"
    path.write_text("x\n" + "\n".join(map(str, range(80))))
    stated = {"data": str(path), "x": "x", "lengthscale": 5.0, "rho": 1.0, "sigma": 0.5}
    first, *others = (
        task.build_case().X_test
        for task in plan_claim_tasks("test-risk", n=[10, largest, 30], **stated)
    )
    for X_test in others:
        assert_array_equal(X_test, first)
    if largest == 40:
        assert_array_equal(first.ravel(), np.arange(40, 65))


def test_diabetes_sweep_has_same_test_inputs_at_every_n():
    small, large = plan_claim_tasks("test-risk", inputs="diabetes", lengthscale=5.0, n=[20, 60])
    assert_array_equal(small.build_case().X_test, large.build_case().X_test)
