import numpy as np
from arviz_stats.base import array_stats
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from gpstudy.comparison.chains import compute_mcse, compute_rhat


@settings(max_examples=40)
@given(
    chains=st.integers(1, 4),
    length=st.integers(8, 30) | st.integers(31, 1200),
    autocorrelation=st.sampled_from([-0.9, -0.3, 0, 0.5, 0.95, 1]),
    seed=st.integers(0, 1000),
)
def test_rhat_and_mcse_equal_arviz(chains, length, autocorrelation, seed):
    rng = np.random.default_rng(seed)
    draws = lfilter([1], [1, -autocorrelation], rng.normal(size=(8, chains, length)))
    draws[0] = draws[0].round()  # Ties.
    draws[1] += 3 * np.arange(chains)[:, None]  # Chains that disagree.
    draws[2] **= 3  # Heavy tails.
    draws[3, 0, 1:] = draws[3, 0, 1]  # A stuck chain.
    draws[4, 0] *= 10  # Sds that differ.
    paired = draws if chains > 1 else draws[..., length % 2 :].reshape(len(draws), 2, -1)
    with np.errstate(all="ignore"):
        expected_rhat = array_stats.rhat(paired)
        expected_mcse = [array_stats.mcse(draws, method=method) for method in ("mean", "sd")]
    np.testing.assert_allclose(compute_rhat(draws), expected_rhat, rtol=1e-9)
    np.testing.assert_allclose(compute_mcse(draws), expected_mcse, rtol=1e-9)


def test_mcse_of_independent_normal_draws_matches_closed_form():
    draws = np.random.default_rng(0).normal(size=(50, 4, 500))
    expected = 1 / np.sqrt([2000, 4000])
    # One MCSE has a relative error of about 5%, so a mean of 50 has under 1%.
    np.testing.assert_allclose(compute_mcse(draws).mean(axis=1), expected, rtol=0.04)
