"""Each built-in claim passes on correct formulas, and fails on mutated ones."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import gpstudy as gs
from gpstudy.comparison.checks import combine_verdicts, evaluate_checks
from gpstudy.maths import theory
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.claims import list_claim_names
from gpstudy.study.experiments import calibration_ranks
from gpstudy.study.experiments.claim import find_claim
from gpstudy.study.settings.case import Case, TableRows
from gpstudy.study.settings.setting import Setting
from gpstudy.study.settings.values import Effort

BASE_SETTING = Setting("matern32", "uniform", 30, 1.3, 0.3, 0.2)
SETTINGS_BY_CLAIM = {
    "power-law": Setting("power-law", "grid", 40, 1.3, 0.3, 0.2, alpha=1.5),
    "proposition": Setting("power-law", "uniform", 1024, 1.3, 0.3, 0.2, features=16),
    "covariance-condition": Setting("power-law", "uniform", 40, 1.3, 0.3, 0.2, features=16),
    "learning-curve": Setting("rbf", "gaussian", 40, 1.3, 0.3, 1.0),
    "misspecified": replace(BASE_SETTING, truth_kernel="matern12", truth_sigma=0.4),
    "smoothness": Setting("matern32", "uniform", 30, 1.3, 1.0, 0.04),
    "source-capacity": Setting("power-law", "grid", 30, truth_alpha=4.0),
    "double-descent": Setting("dot", "gaussian", 30, dimensions=14),
    "unknown-hyperparameters": BASE_SETTING,
    "spectral-filters": BASE_SETTING,  # test_estimator_claims.py tests it.
}
GENERAL_CLAIMS = [
    name
    for name in list_claim_names()
    if name not in (*SETTINGS_BY_CLAIM, "calibration", "held-out-curve")
]
EDGE_SETTINGS = {
    "ρ = σ = 1": replace(BASE_SETTING, rho=1.0, sigma=1.0),
    "tiny scale": replace(BASE_SETTING, rho=1e-3, sigma=1e-4),
    "large scale": replace(BASE_SETTING, rho=1e5, sigma=3e4),
    "nearly singular": replace(BASE_SETTING, kernel="rbf", n=200, lengthscale=1.0),
    "low rank": replace(BASE_SETTING, kernel="linear", inputs="gaussian"),
    "mostly noise": replace(BASE_SETTING, sigma=5.0),
    "almost no noise": replace(BASE_SETTING, kernel="matern52", sigma=1e-3),
    "one ridge": replace(BASE_SETTING, lam=(0.09 / 1.69,)),
}


def decide_checks(name, setting=None, **options):
    case = Case(
        setting or SETTINGS_BY_CLAIM.get(name, BASE_SETTING), 0, np.random.default_rng(0), **options
    )
    return evaluate_checks(find_claim(name).run(case).checks, 1e-5)


def compute_verdict(name, setting=None, **options):
    return combine_verdicts(
        decision.verdict for decision in decide_checks(name, setting, **options)
    )


def test_built_in_claims_have_consecutive_positions():
    assert sorted(find_claim(name).position for name in list_claim_names()) == list(range(1, 25))


@pytest.mark.parametrize("setting", EDGE_SETTINGS)
@pytest.mark.parametrize("name", GENERAL_CLAIMS)
def test_claim_passes_at_edge_settings(name, setting):
    assert [d for d in decide_checks(name, EDGE_SETTINGS[setting]) if d.verdict != "pass"] == []


@pytest.mark.parametrize("name", GENERAL_CLAIMS)
def test_repeated_timestamps_pass_and_one_input_never_fails(name):
    X = 1.7e9 + np.repeat(np.arange(12.0), 2)[:, None]
    setting = replace(BASE_SETTING, inputs="table", n=24, lengthscale=3.0)
    assert compute_verdict(name, setting, rows=TableRows(X, np.sin(np.arange(24.0)))) == "pass"
    assert compute_verdict(name, replace(BASE_SETTING, n=1)) != "fail"


def scale_result(factor):
    """Return a decorator that multiplies a result, or each of its elements, by `factor`."""

    def wrap(function):
        def call_scaled(*arguments, **options):
            original = function(*arguments, **options)
            if not isinstance(original, tuple):
                return original * factor
            parts = [part * factor for part in original]
            return original._make(parts) if hasattr(original, "_make") else parts

        return call_scaled

    return wrap


def shrink_with_set_size(function):
    return lambda problem, sets, f: function(problem, sets, lambda T: f(T) * len(T) ** -0.1)


@pytest.mark.parametrize(
    ("name", "formula", "fault"),
    [
        ("views", "feature_ridge", scale_result(1.0001)),
        ("norm-monotone", "compute_subset_norms", shrink_with_set_size),
        ("extension", "compute_subset_norms", shrink_with_set_size),
        ("bias-variance", "compute_exact_risk", scale_result(1.1)),
        ("loose-bounds", "loose_bounds", scale_result(0.01)),
        ("naive-bound", "loose_bounds", scale_result(0.99)),
        ("prior-norm", "compute_squared_norms", scale_result(1.1)),
        ("equivalence", "exact_posterior", scale_result(1.00001)),
        ("calibration", "draw_prior", lambda f: lambda *a: [1.5 * part for part in f(*a)]),
        ("expected-risk", "compute_exact_risk", scale_result(1.1)),
        ("optimal-ridge", "simulate_losses", lambda f: lambda p, lam, *a: f(p, 1.25 * lam, *a)),
        ("spectral-bound", "spectral_bracket", scale_result(0.99)),
        ("power-law", "power_law_bracket", scale_result(1.01)),
        ("test-risk", "compute_exact_risk", scale_result(1.0001)),
        ("proposition", "proposition_bound", scale_result(0.45)),
        ("covariance-condition", "least_lam_n", lambda f: lambda S, mu: f(S / 3, mu)),
        ("learning-curve", "learning_curve_bounds", scale_result(0.7)),
        ("misspecified", "compute_misspecified_risk", scale_result(1.1)),
        ("misspecified", "interval_coverage", scale_result(0.85)),
        ("smoothness", "matern_risk", scale_result(1.03)),
        ("source-capacity", "source_capacity_rates", scale_result(1.01)),
        ("source-capacity", "source_capacity_risk", scale_result(1.1)),
        ("double-descent", "double_descent_risk", lambda f: lambda n, *a: f(n + 1, *a)),
        ("double-descent", "double_descent_risk", lambda f: lambda *a: f(*a[:3], 1.1 * a[3])),
    ],
)
def test_claim_fails_when_its_formula_is_mutated(monkeypatch, name, formula, fault):
    module = import_module(f"gpstudy.study.claims.{name.replace('-', '_')}")
    owner = next(each for each in (module, theory, calibration_ranks) if hasattr(each, formula))
    monkeypatch.setattr(owner, formula, fault(getattr(owner, formula)))
    assert compute_verdict(name) == "fail"


@pytest.mark.parametrize(
    "name", ["misspecified", "smoothness", "source-capacity", "double-descent"]
)
def test_claim_beyond_the_lecture_passes(name):
    assert compute_verdict(name) == "pass"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smoothness", {"kernel": "matern52", "lengthscale": 5.0}),
        ("source-capacity", {"truth_alpha": 5.0}),
        ("source-capacity", {"truth_alpha": 1.05}),
    ],
)
def test_preasymptotic_rate_is_inconclusive(name, changes):
    assert compute_verdict(name, replace(SETTINGS_BY_CLAIM[name], **changes)) == "inconclusive"


def test_proposition_is_inconclusive_if_premise_never_holds():
    decisions = decide_checks("proposition", replace(SETTINGS_BY_CLAIM["proposition"], n=4))
    assert {d.verdict for d in decisions} == {"inconclusive"}
    assert {d.note[:22] for d in decisions} == {"The premise never held"}


@pytest.mark.parametrize("draws", [3, 20])
def test_short_chains_never_pass(draws):
    assert compute_verdict("equivalence", effort=Effort(draws=draws)) == "inconclusive"


def test_sampled_mean_fails_when_ridge_is_25_percent_too_large():
    original = ModelFile.find("spectral")
    noisier = """
right_build = build


def build(problem, X_test=None):
    return right_build(problem.replace(sigma=problem.sigma * 1.25**0.5), X_test)
"""
    mutated = replace(original, source=original.source + noisier)
    assert decide_checks("equivalence", model=mutated)[0].verdict == "fail"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("n", [40, 400])
def test_bias_variance_passes_for_rank_one_kernel(n, seed):
    # On positive inputs in one dimension, the NTK has rank 1.
    case = Case(Setting("ntk", n=n, sigma=0.1), seed, np.random.default_rng(seed))
    decisions = evaluate_checks(find_claim("bias-variance").run(case).checks, 1e-5)
    assert [decision.verdict for decision in decisions] == ["pass", "pass"]


def test_bias_variance_does_not_scale_a_given_truth():
    problem = {"kernel": "ntk", "truth": lambda X: 1e-4 * X[:, 0]}
    results = gs.run({"claims": "bias-variance", "problems": [problem]})
    assert results.attrs["verdict"] == "inconclusive"
