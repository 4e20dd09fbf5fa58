import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from gpstudy.maths.distributions import SquaredNorm
from gpstudy.maths.risk import compute_test_loss_distributions


@pytest.mark.parametrize(
    ("terms", "count", "shift"), [(1, 200, 0), (3, 2000, 0), (5, 1, 0), (4, 1, 9), (2, 30, 0.5)]
)
@pytest.mark.parametrize("level", [1e-2, 1e-7])
def test_tail_probabilities_match_chi_squared(terms, count, shift, level):
    low, high = SquaredNorm(
        np.full(terms, 2.0), np.full(terms, 2.0 * shift), count
    ).compute_interval(level)
    exact = stats.ncx2(terms * count, terms * count * shift, scale=2 / count)
    # The saddlepoint's relative error falls as one over the degrees of freedom.
    tolerance = 0.5 / (terms * count)
    assert exact.cdf(low) == pytest.approx(level / 2, rel=tolerance)
    assert exact.sf(high) == pytest.approx(level / 2, rel=tolerance)


def test_interval_for_unequal_weights_matches_simulation():
    weights, level, trials = np.array([1, 0.2, 0.01]), 0.02, 200_000
    means = np.random.default_rng(0).chisquare(20, (trials, 3)) @ weights / 20
    low, high = SquaredNorm.from_weights(weights, 20).compute_interval(level)
    for outside in (means < low, means > high):
        assert abs(outside.mean() - level / 2) < 4 * np.sqrt(level / 2 / trials)


def test_loss_distribution_at_test_inputs_has_reference_mean(reference):
    (distribution,) = compute_test_loss_distributions(
        reference, np.array([1.0]), reference.validate_inputs([0.25, 0.8]), 100
    )
    assert distribution.mean == pytest.approx(0.7339613764656 + 0.02658266750513, rel=1e-10)


def test_shifted_distribution_has_noncentral_chi_squared_moments():
    distribution = SquaredNorm(np.full(4, 2.0), np.full(4, 6.0), 5)
    exact = stats.ncx2(20, 60, scale=2 / 5)
    assert_allclose(distribution.mean, exact.mean())
    assert_allclose(distribution.sd, exact.std())
