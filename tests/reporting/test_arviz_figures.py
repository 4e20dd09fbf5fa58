import numpy as np
import pytest

from gpstudy.reporting.arviz_figures import compute_ecdf_band, plot_calibration


@pytest.mark.parametrize("sample_size", [50, 200])
def test_band_has_its_nominal_simultaneous_coverage(sample_size):
    replicate_count = 20_000
    x, lower, upper = compute_ecdf_band(sample_size)
    samples = np.sort(np.random.default_rng(0).random((replicate_count, sample_size)))
    ecdfs = np.array([np.searchsorted(sample, x) for sample in samples]) / sample_size
    coverage = np.mean(np.all((lower <= ecdfs) & (ecdfs <= upper), axis=1))
    assert coverage == pytest.approx(0.99, abs=4 * np.sqrt(0.99 * 0.01 / replicate_count))


def test_calibration_curve_is_drawn_on_the_grid_of_the_band():
    ranks = np.random.default_rng(0).random(40)
    curve = plot_calibration("Ranks", list(ranks)).axes[0].lines[-1]
    x, _, _ = compute_ecdf_band(len(ranks))
    np.testing.assert_allclose(curve.get_xdata(), x)
    np.testing.assert_allclose(curve.get_ydata(), np.mean(ranks <= x[:, None], axis=1) - x)
