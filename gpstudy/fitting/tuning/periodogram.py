"""Candidate periods, from the periodogram of the detrended target against each input."""

from typing import NamedTuple

import numpy as np
from scipy import fft, optimize

from gpstudy.core.validation import Array
from gpstudy.fitting.data.design import Cycle, Design
from gpstudy.fitting.data.rows import Rows

_MAX_ROWS = 5000
_MIN_DISTINCT_VALUES = 20
# With fewer cycles in the range of an input, a cycle cannot be distinguished from a smooth curve.
_MIN_CYCLES = 3
_OVERSAMPLING = 5
_BINS_PER_CYCLE = 8
_FALSE_ALARM_RATE = 0.01
_TREND_DEGREE = 3
_REFINED_HARMONICS = 3
# A cycle has at least this fraction of its mean amplitude in each third of the rows.
_MIN_RELATIVE_AMPLITUDE = 0.1


class _Peak(NamedTuple):
    """`frequency` counts cycles over the input's range. `log_p_value` allows for the search."""

    log_p_value: float
    column: int
    frequency: float


def find_cycles(design: Design, rows: Rows) -> list[Cycle]:
    """Return the most significant cycle, if any, and the cycles of which it may be a harmonic."""
    rows = rows.subsample(_MAX_ROWS)
    columns = [
        j for j in design.numeric_columns if len(np.unique(rows.X[:, j])) >= _MIN_DISTINCT_VALUES
    ]
    if not columns:
        return []
    linear = np.column_stack([np.ones(len(rows)), design.standardise(rows.X)])
    if 4 * linear.shape[1] > len(rows):
        linear = linear[:, :1]
    y = _remove_projection(rows.y, linear)
    peak = min(_find_peak(rows.X[:, column], y, column) for column in columns)
    if peak.log_p_value > np.log(_FALSE_ALARM_RATE / len(columns)):
        return []

    x = rows.X[:, peak.column]
    position = _scale_to_unit_interval(x)
    frequency = _refine_frequency(position, y, peak.frequency)
    basis = _build_basis(position, frequency)
    coefficients = np.linalg.lstsq(basis, y)[0]
    wave = basis[:, _TREND_DEGREE + 1 :] @ coefficients[_TREND_DEGREE + 1 :]
    if not _is_recurrent(position, y, wave):
        return []
    residual = y - basis @ coefficients
    frequencies = [frequency]
    for fundamental in (frequency / 2, frequency / 3):
        amplitude = residual @ np.exp(2j * np.pi * fundamental * position)
        is_significant = abs(amplitude) ** 2 > -np.log(_FALSE_ALARM_RATE) * (residual @ residual)
        if is_significant and fundamental >= _MIN_CYCLES:
            frequencies.append(fundamental)
    return [Cycle(peak.column, float(np.ptp(x) / value)) for value in frequencies]


def _find_peak(x: Array, y: Array, column: int) -> _Peak:
    """Return the highest peak below the Nyquist frequency, by an FFT of the binned residuals."""
    position, n = _scale_to_unit_interval(x), len(x)
    gaps = np.diff(np.unique(position))
    # On a grid with missing points, the small gaps equal the grid's step.
    max_frequency = min(0.5 / np.quantile(gaps, 0.1), 2 * len(gaps))
    residual = _remove_projection(y, _build_basis(position))
    bin_count = fft.next_fast_len(int(_BINS_PER_CYCLE * max_frequency) + 1, real=True)
    binned = np.bincount(np.rint(position * bin_count).astype(int), residual)
    power = np.abs(fft.rfft(binned, _OVERSAMPLING * bin_count)) ** 2
    first, last = _MIN_CYCLES * _OVERSAMPLING, int(max_frequency * _OVERSAMPLING)
    if last <= first or not residual @ residual > 1e-20 * (y @ y):
        return _Peak(0.0, column, 0.0)
    index = first + int(np.argmax(power[first:last]))
    if index == first:  # The slope of a peak at a lower frequency.
        return _Peak(0.0, column, 0.0)
    # For white noise, the fraction that one sinusoid explains has a beta distribution.
    explained = min(2 * power[index] / (n * (residual @ residual)), 1 - 1e-12)
    log_p_value = np.log(max_frequency) + (n - _TREND_DEGREE - 3) / 2 * np.log1p(-explained)
    return _Peak(float(log_p_value), column, index / _OVERSAMPLING)


def _is_recurrent(position: Array, y: Array, wave: Array) -> bool:
    """Return whether `y` follows `wave` in each third of the rows, which a single peak does not."""
    for third in np.array_split(np.argsort(position), 3):
        basis = np.column_stack([wave[third], np.vander(position[third], 3)])
        if np.linalg.lstsq(basis, y[third])[0][0] < _MIN_RELATIVE_AMPLITUDE:
            return False
    return True


def _refine_frequency(position: Array, y: Array, frequency: float) -> float:
    """Return the least-squares frequency near `frequency`."""

    def compute_squared_error(offset: float) -> float:
        residual = _remove_projection(y, _build_basis(position, frequency + offset))
        return float(residual @ residual)

    bounds = (-1 / _OVERSAMPLING, 1 / _OVERSAMPLING)
    result = optimize.minimize_scalar(compute_squared_error, bounds=bounds, options={"xatol": 1e-3})
    return frequency + float(result.x)


def _build_basis(position: Array, frequency: float | None = None) -> Array:
    """Return a polynomial trend and, with `frequency`, its first harmonics."""
    trend = np.vander(2 * position - 1, _TREND_DEGREE + 1)
    if frequency is None:
        return trend
    angles = 2 * np.pi * frequency * np.outer(position, np.arange(1, _REFINED_HARMONICS + 1))
    return np.hstack([trend, np.cos(angles), np.sin(angles)])


def _scale_to_unit_interval(x: Array) -> Array:
    return np.asarray((x - x.min()) / np.ptp(x))


def _remove_projection(y: Array, basis: Array) -> Array:
    return np.asarray(y - basis @ np.linalg.lstsq(basis, y)[0])
