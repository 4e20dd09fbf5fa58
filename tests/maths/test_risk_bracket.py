import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern

import gpstudy as gs
from gpstudy.maths import expected_risk as bracket


def assert_bracket_contains_risk(problem, lam, rtol):
    result, exact = gs.expected_risk(problem, lam, rtol=rtol), gs.expected_risk(problem, lam).risk
    for risk in (exact, result.risk):
        assert (result.lower <= risk).all()
        assert (risk <= result.upper).all()
    assert (result.upper - result.lower <= rtol * result.lower).all()


@given(
    st.integers(1, 300),
    st.sampled_from([RBF(0.3), Matern(0.5, nu=1.5), Matern(2, nu=0.5), DotProduct(1) ** 2]),
    st.floats(-3, 2),
    st.sampled_from([0.3, 0.01]),
)
def test_bracket_contains_exact_risk_at_any_ridge(n, kernel, log_lam, rtol):
    problem = gs.Problem(np.random.default_rng(n).normal(size=n), kernel, 1.3, 0.3)
    assert_bracket_contains_risk(problem, 10**log_lam, rtol)


def test_bracket_uses_low_rank_without_gram_matrix():
    problem = gs.Problem(np.random.default_rng(0).uniform(size=50_000), Matern(0.2, nu=2.5), 1, 0.3)
    assert gs.expected_risk(problem, rtol=0.01).attrs["rank"] < 200
    assert "matrix" not in vars(problem.gram_matrix)


def test_bracket_accounts_for_isolated_inputs():
    # Each far input is a block of K on its own, so the exact risk is a sum over two parts.
    rng, far = np.random.default_rng(0), 10.0 * np.arange(1, 61)
    dense = gs.Problem(rng.uniform(size=40_000), RBF(0.2), 1, 0.3)
    inner = gs.expected_risk(dense, rtol=1e-5).risk.item()
    exact = (inner * dense.n + len(far) * 0.09 / 1.09) / (dense.n + len(far))
    result = gs.expected_risk(dense.replace(X=rng.permutation(np.append(dense.X, far))), rtol=0.01)
    assert result.lower <= exact * (1 + 1e-5)
    assert exact * (1 - 1e-5) <= result.upper <= 1.01 * result.lower


def test_slow_decay_raises_error_with_valid_bracket(monkeypatch):
    monkeypatch.setattr(bracket, "MAX_RANK", 80)
    problem = gs.Problem(
        np.random.default_rng(0).uniform(size=(600, 5)), Matern(0.3, nu=0.5), 1, 0.3
    )
    with pytest.raises(gs.BracketTooWide, match=r"decays too slowly.*between") as caught:
        gs.expected_risk(problem, rtol=0.01)
    assert caught.value.result.lower <= gs.expected_risk(problem).risk <= caught.value.result.upper


@pytest.mark.parametrize("ratio", [0.01, 0.3, 0.5, 1, 2, 2.5, 100])
def test_slope_range_matches_finite_differences(problem, ratio):
    lam = ratio * problem.lam
    mu = lam * np.append(0, np.geomspace(1e-7, 1e7, 40_000))
    slopes = np.diff((lam**2 * 1.3**2 * mu + 0.3**2 * mu**2) / (mu + lam) ** 2) / np.diff(mu)
    min_slope, max_slope = bracket._compute_slope_range(problem, np.array([lam]))
    # The grid's steps of 0.08% find a smooth extreme to about their square.
    assert_allclose(min_slope, slopes.min(), 1e-5, 1e-10)
    assert_allclose(max_slope, slopes.max(), 1e-5, 1e-10)
