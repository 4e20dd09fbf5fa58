"""The example studies that reproduce published results."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpstudy as gs

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name):
    results = gs.run(EXAMPLES / f"{name}.toml")
    assert results.attrs["verdict"] == "pass"
    return [node.to_dataset() for node in results["claims"].leaves]


def test_sphere_harmonics_are_learned_in_order_of_degree():
    (data,) = run_example("sphere_stages")
    assert data.harmonics.values[:3].tolist() == [1, 30, 464]
    # Eigenlearning is exact only for large n, with corrections of order 1/n.
    large = data.sel(size=slice(30, None))
    margin = 4.5 * large.mcse + large.estimate / large["size"]
    assert (abs(large.estimate - large.eigenlearning) < margin).all()
    half_learned = data["size"][(data.unlearned < 0.5).argmax("size")].values
    assert half_learned[0] < 10 < half_learned[1] < 100 < half_learned[2]
    # Between stages, most of degree 1 is learned and most of degree 2 is not.
    _, first, second, *_ = data.prior_variance.values
    rest = 1 - data.prior_variance.values[:3].sum()
    assert rest + second / 2 < data.estimate.sel(size=120) < rest + second + first / 4


def test_noise_changes_the_rate():
    low_noise, *_, high_noise = curves = run_example("noise_crossover")
    for data in curves:
        slopes = np.diff(np.log([data.bias2, data.fixed]))[:, -1] / np.log(10)
        assert_allclose(slopes, [-1.5, -0.5], atol=0.03)  # The claim's own tolerance is below this.
    early = np.log10(low_noise.fixed.sel(size=316) / low_noise.fixed.sel(size=32)) / np.log10(
        316 / 32
    )
    assert -1.5 < early < -1.25
    # The leading terms (π/4)n^(−3/2) and (π/4)σ²n^(−1/2) cross at n = 1/σ².
    crossing = np.interp(
        0, np.log(low_noise["variance"] / low_noise.bias2), np.log(low_noise["size"])
    )
    assert np.exp(crossing) == pytest.approx(1 / 0.02**2, rel=0.1)
    assert (high_noise["variance"] > high_noise.bias2).all()


def test_ridgeless_error_matches_double_descent_limit():
    for data in run_example("double_descent"):
        tested = data.dropna("size", subset=["estimate"])
        n, signal = tested["size"].values, data.attrs["rho"] ** 2
        gamma = 60 / n
        limit = np.where(gamma < 1, gamma / (1 - gamma), signal * (1 - 1 / gamma) + 1 / (gamma - 1))
        # At finite size, |n − p| − 1 stands for |n − p|.
        assert (abs(tested.estimate - limit) < 4.5 * tested.mcse + limit / (abs(n - 60) - 1)).all()
        assert data["median"].idxmax() == 60
        assert (np.diff(data.at_lam_star) < 0).all()
