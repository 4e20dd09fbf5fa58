import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs
from gpstudy import theory
from gpstudy.maths.kernels.power_law import sum_cosine_series
from gpstudy.maths.theory.populations import (
    build_squared_power_law_kernel,
    compute_population_risks,
    compute_untruncated_spectrum,
)


@pytest.mark.parametrize("alpha", [1.001, 1.5, 2, 3, 8, 100])
def test_series_is_a_polylogarithm(alpha):
    u = np.array([1e-15, 3e-7, -0.013, 0.31, 0.97, 1.0, 1.6])
    with mp.workdps(25):
        turns = [mp.expjpi(mp.mpf(x)) for x in u]
        exact = [float(mp.re(mp.polylog(mp.mpf(alpha), z) / z)) for z in turns]
    assert_allclose(sum_cosine_series(alpha, u), exact, rtol=5e-15)
    assert_allclose(
        sum_cosine_series(alpha, np.array([0.0, 2.0])), float(mp.zeta(alpha)), rtol=1e-15
    )


def test_untruncated_kernel_is_limit_of_truncated_kernel():
    X = np.array([[0.0], [0.2], [0.2], [0.77], [1.0], [-2.4]])
    untruncated, truncated = gs.PowerLawKernel(4, None), gs.PowerLawKernel(4, 20_000)
    assert_allclose(untruncated(X), truncated(X), atol=2 / (3 * 20_000**3) + 1e-14, rtol=0)
    assert_allclose(untruncated.diag(X), untruncated(X).diagonal(), rtol=1e-15)
    with pytest.raises(gs.InputError, match="alpha must exceed 1"):
        gs.Problem(X, gs.PowerLawKernel(1, None), 1, 1)


@pytest.mark.parametrize("lam_n", [1e-14, 1e-6, 0.1, 1e6])
def test_effective_dimension_has_its_closed_form_at_alpha_two(lam_n):
    mu, counts = compute_untruncated_spectrum(2.0, 100)
    with mp.workdps(30):
        angle = mp.pi / mp.sqrt(lam_n)
        exact = float((angle * mp.coth(angle) - 1) / 2)
    assert_allclose(theory.effective_dimension(mu, lam_n, multiplicity=counts), exact, 1e-12)


@pytest.mark.parametrize("alpha", [1.001, 1.5, 6])
def test_tail_is_a_hurwitz_zeta_function(alpha):
    mu, counts = compute_untruncated_spectrum(alpha, 700)
    for n in [0, 700]:
        floor = theory.risk_floor(mu, n, 1, multiplicity=counts)
        with mp.workdps(50):
            assert_allclose(floor, float(mp.zeta(alpha, n + 1)), 1e-12)


def test_population_risk_matches_truncated_feature_risk():
    X, lam = np.random.default_rng(0).uniform(size=(7, 1)), np.array([0.2])
    problem = gs.Problem(X, gs.PowerLawKernel(6, None), 1.3, 0.3)
    risk = compute_population_risks(
        problem.spectrum, build_squared_power_law_kernel(6)(X), np.pi**6 / 945, lam, 1.3, 0.3
    )
    finite = theory.cosine_population(6, 300)  # It omits 1e-13 of the trace.
    exact = theory.parameter_risk(finite.moment(X), finite.eigenvalues, 7, 0.2, 1.3, 0.3)
    assert_allclose(np.ravel(risk), exact, 1e-10)
