"""`verify` with `likelihood=`. The gallery has the usual families and mistakes."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from gallery import COUNTS, EXPOSURE, IS_OBSERVED, X, Y, add_gp, build_prior_problem
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.gaussian_process.kernels import RBF

import gpstudy as gs
from gpstudy.verification.checks.likelihood import compute_logp_gap
from gpstudy.verification.reference.stated_likelihood import stack_distributions
from gpstudy.verification.result import Reason

PROBLEM = build_prior_problem(COUNTS)


@pytest.fixture(autouse=True)
def _skip_compilation():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def build_poisson(f):
    return stats.poisson(np.exp(f))


def build_model(observed=COUNTS):
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(add_gp()), observed=observed)
    return model


def test_one_changed_count_fails():
    result = gs.verify(build_model(COUNTS + np.eye(30)[3]), PROBLEM, likelihood=build_poisson)
    assert result.details["likelihood"].reason is Reason.DATA_DIFFER
    assert result.cause is None


@pytest.mark.parametrize(("frequency", "expected"), [(0.6, "pass"), (6, "fail")])
def test_hsgp_is_checked_at_lengths_of_intended_posterior(frequency, expected):
    # The basis resolves lengths from about 0.6 to 5, and this prior spans 0.04 to 27.
    inputs = np.linspace(0, 10, 60)[:, None]
    y = np.random.default_rng(0).poisson(np.exp(3 + np.sin(frequency * inputs[:, 0])))
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, pm.LogNormal("ell", 0, 2))
        f = pm.gp.HSGP([60], c=3, cov_func=kernel).prior("f", inputs)
        pm.Poisson("y", pm.math.exp(3 + f), observed=y)
    result = gs.verify(
        model, lambda ell: gs.Problem(inputs, RBF(ell), 1, None, y, 3), likelihood=build_poisson
    )
    lengths = np.array([point["ell"] for point in result.points])
    assert result.verdict == expected, result
    assert np.all(np.abs(np.log(lengths * frequency / 2)) < np.log(2))


def test_data_split_in_another_order_pass():
    with pm.Model() as model:
        rate = pm.math.exp(add_gp())
        pm.Poisson("late", rate[10:], observed=COUNTS[10:])
        pm.Poisson("early", rate[:10], observed=COUNTS[:10])
    gs.testing.assert_equivalent(model, PROBLEM, likelihood=build_poisson)


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_missing_counts_pass_against_observed_rows():
    problem = PROBLEM.replace(X=X[IS_OBSERVED], y=COUNTS[IS_OBSERVED])
    model = build_model(np.ma.array(COUNTS, mask=~IS_OBSERVED))
    gs.testing.assert_equivalent(model, problem, likelihood=build_poisson)


def test_mean_may_be_stated_apart_from_log_exposure():
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(1 + np.log(EXPOSURE) + add_gp()), observed=COUNTS)
    gs.testing.assert_equivalent(
        model, PROBLEM.replace(mean=1), likelihood=lambda f: stats.poisson(EXPOSURE * np.exp(f))
    )


def test_absent_constant_mean_fails_and_is_not_told_from_exposure():
    result = gs.verify(build_model(), PROBLEM.replace(mean=1), likelihood=build_poisson)
    assert result.verdict == "fail"
    assert result.cause is None
    assert "leaves out the problem's mean" in result.diagnosis


def test_saturated_probabilities_pass():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=40 + 10 * add_gp(), observed=Y > 0)
    gs.testing.assert_equivalent(
        model,
        PROBLEM.replace(y=Y > 0),
        likelihood=lambda f: stats.bernoulli(special.expit(40 + 10 * f)),
    )


def test_faults_in_both_prior_and_likelihood_are_reported():
    result = gs.verify(
        build_model(), PROBLEM.replace(rho=2), likelihood=lambda f: stats.poisson(3 * np.exp(f))
    )
    assert result.differs == ("amplitude", "likelihood")
    assert result.cause == "rho-missing"
    assert "Check the exposure" in result.diagnosis


def test_other_family_fails_without_cause():
    result = gs.verify(
        build_model(), PROBLEM, likelihood=lambda f: stats.nbinom(3, 3 / (3 + np.exp(f)))
    )
    assert result.parts["likelihood"] == "fail"
    assert result.cause is None


def test_unstated_dispersion_is_inconclusive_and_prior_alone_passes():
    with pm.Model() as model:
        mu = pm.math.exp(add_gp())
        pm.NegativeBinomial("y", mu, pm.Exponential("alpha", 1), observed=COUNTS)
    result = gs.verify(model, PROBLEM, likelihood=build_poisson)
    assert result.verdict == "inconclusive"
    assert "depends on `alpha`" in result.diagnosis
    assert gs.verify(model, PROBLEM.replace(y=None)).verdict == "pass"


def test_script_likelihood_is_checked(cli, tmp_path):
    (tmp_path / "script.py").write_text("""
import gpstudy as gs, numpy as np, pymc as pm
from scipy import stats
X, y, kernel = np.arange(4.0)[:, None], [1, 0, 3, 2], pm.gp.cov.Matern32(1, 2)
with pm.Model() as model:
    pm.Poisson("y", pm.math.exp(pm.gp.Latent(cov_func=kernel).prior("f", X)), observed=y)
problem = gs.Problem(X, kernel, 1, None, y)
likelihood = lambda f: stats.poisson(2 * np.exp(f))
""")
    result = cli("verify", "script.py", "--json")
    assert result.status == 1
    assert '"exposure"' in result.out


@pytest.mark.parametrize(
    ("problem", "likelihood", "message"),
    [
        (PROBLEM, stats.poisson(1), "likelihood must be a function of f"),
        (PROBLEM, lambda f, b: None, "takes 'b', but the model has no such variable"),
        (PROBLEM.replace(sigma=1), build_poisson, "must have sigma=None"),
        (PROBLEM.replace(y=None), build_poisson, "y is needed"),
    ],
)
def test_invalid_likelihood_arguments_are_rejected(problem, likelihood, message):
    with pytest.raises(gs.InputError, match=message):
        gs.verify(build_model(), problem, likelihood=likelihood)


@pytest.mark.parametrize(
    ("distribution", "message"),
    [(np.ones(30), "got a ndarray"), (stats.poisson(np.ones(4)), r"has shape \(30,\)")],
)
def test_invalid_distribution_is_rejected(distribution, message):
    with pytest.raises(gs.InputError, match=message):
        stack_distributions([distribution], COUNTS)


def test_composite_pymc_distribution_matches_scipy():
    stated = stack_distributions([pm.ZeroInflatedPoisson.dist(0.7, EXPOSURE)], COUNTS)
    expected = np.log(0.3 * (COUNTS == 0) + 0.7 * stats.poisson.pmf(COUNTS, EXPOSURE))
    np.testing.assert_allclose(stated.compute_logp()[0], expected)


@given(st.floats(1e-3, 0.05), st.integers(1, 400))
def test_gap_measures_shared_shift_in_standard_errors(shift, row_count):
    residuals = np.linspace(-4, 4, 9)[:, None] * np.ones(row_count)
    actual, expected = stats.norm.logpdf(residuals + shift), stats.norm.logpdf(residuals)
    assert 0.5 < compute_logp_gap(actual, expected, row_count) / (shift * row_count**0.5) < 1
