import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gpstudy.maths.theory.curves import compute_variance_sd
from gpstudy.maths.theory.source_capacity import SourceCapacityGrid


@given(st.floats(1.05, 6), st.floats(1.05, 15), st.floats(-1, 9), st.floats(-3, 1))
def test_remainder_bounds_error_of_leading_terms(alpha, beta, log_cutoff, log_sigma):
    grid = SourceCapacityGrid(3000, alpha, beta, 1.3, 10**log_sigma)
    assume(grid.has_power_law)
    exact = sum(grid.compute_risk(log_cutoff))
    gap = abs(exact - grid.compute_leading_risk(log_cutoff).sum())
    assert gap <= grid.bound_remainder(log_cutoff) + 1e-12 * exact


@pytest.mark.parametrize(
    ("alpha", "beta", "slope"), [(2, 4, -0.747), (2, 8, -0.796), (4, 2, -0.498)]
)
def test_slope_at_the_best_ridge_has_its_reference_value(alpha, beta, slope):
    grids = [SourceCapacityGrid(n, alpha, beta, 1.0, 0.3) for n in (10**5, 10**6)]
    start, end = (sum(grid.compute_risk(grid.find_best_log_cutoff())) for grid in grids)
    assert np.log10(end / start) == pytest.approx(slope, abs=1e-3)


def test_variance_sd_matches_simulated_inverse_wishart_trace():
    X = np.random.default_rng(0).normal(size=(20_000, 25, 4))
    traces = np.trace(np.linalg.inv(X.mT @ X), axis1=1, axis2=2)
    squares = (traces - traces.mean()) ** 2
    error = squares.std() / np.sqrt(len(X))
    assert abs(squares.mean() - compute_variance_sd(25, 4, 1) ** 2) < 4.5 * error
