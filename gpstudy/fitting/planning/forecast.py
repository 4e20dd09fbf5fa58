"""A forecast learning curve with its calibrated band, and its backtest inside the pilot."""

from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Rows
from gpstudy.fitting.planning.curve_shape import compute_expected_errors, shuffle_units
from gpstudy.fitting.planning.pilot import Pilot, estimate_pilot
from gpstudy.fitting.tuning.fit import fit_rows
from gpstudy.fitting.validation import LEVEL, Assessment, compute_normal_multiplier
from gpstudy.maths.kernels.protocols import Kernel

type Status = Literal["passed", "widened", "withheld", "no targets"]
type Coefficients = dict[str, dict[str, float]]

# The band is calibrated up to this multiple of the pilot's size.
TESTED_GROWTH = 4
# Unless σ is given, the upper edge is constant beyond this multiple. The error does not rise with
# n, so that value remains an upper limit.
MAX_UPPER_GROWTH = TESTED_GROWTH**2
EDGES = ("lower", "rmse", "upper")
# The log of each edge over the pilot's RMSE is linear in the terms of `compute_band_terms`.
# `python -m benchmarks forecast_calibration` fits these coefficients by quantile regression.
BAND_COEFFICIENTS: Coefficients = {
    "lower": {"standard_error": -2.49, "tuning_cost": -0.63, "log_change": 1.5, "aliasing": -59.78},
    "upper": {"standard_error": 2.16, "rare_errors": 1.31, "log_change": 0.78},
}
# The sd of the log decay rate, when the kernel is assumed to be correct.
_RATE_SD_KNOWN = 0.1
_MAX_SIGNAL_RATIO = 1e4

MAX_BACKTEST_ROWS = 1000
_BACKTEST_SPLITS = 2
_BACKTEST_FOLDS = 5
# The forecast is withheld above this ratio of the measured to the forecast error.
_MAX_ERROR_RATIO = 10


class Forecast(NamedTuple):
    """`band` has `lower`, `rmse` and `upper` over n. `floor` is the asymptote of `rmse`."""

    band: xr.Dataset
    floor: float
    is_floor_known: bool = False


def forecast_known_model(
    kernel: Kernel, rho: float, sigma: float, X: Array, sizes: Array, rng: np.random.Generator
) -> Forecast:
    """Forecast for a model that is assumed true, so that only extrapolation is uncertain."""
    X, units = shuffle_units(kernel, X, np.arange(len(X)), rng)
    errors = rho**2 * compute_expected_errors(
        kernel, X, units, np.append(sizes, len(X)), (sigma / rho) ** 2
    )
    log_decay = np.log(errors[:-1] / errors[-1])
    factor = np.exp(compute_normal_multiplier(LEVEL) * _RATE_SD_KNOWN)
    edges = {
        name: np.sqrt(sigma**2 + errors[-1] * np.exp(_scale_decrease(log_decay, power)))
        for name, power in {"lower": factor, "rmse": 1, "upper": 1 / factor}.items()
    }
    return Forecast(_build_band(edges, sizes), sigma, is_floor_known=True)


def forecast_pilot(pilot: Pilot, known_noise: float | None) -> Forecast:
    """Forecast from `pilot`. With `known_noise`, every edge tends to that σ."""
    if known_noise:
        band = _build_band(_decay_to_noise(pilot, known_noise), pilot.sizes)
        return Forecast(band, known_noise, is_floor_known=True)
    terms = compute_band_terms(pilot)
    log_edges = compute_log_edges(terms, BAND_COEFFICIENTS)
    if (frozen := log_edges["upper"][pilot.sizes >= MAX_UPPER_GROWTH * pilot.n]).size:
        log_edges["upper"] = log_edges["upper"].clip(frozen[0])
    edges = {name: np.sqrt(pilot.mse) * np.exp(edge) for name, edge in log_edges.items()}
    noise_fraction = (1 - pilot.tuning_fraction) * (1 - pilot.shape.reducible_fraction)
    return Forecast(_build_band(edges, pilot.sizes), float(np.sqrt(pilot.mse * noise_fraction)))


def compute_band_terms(pilot: Pilot) -> dict[str, Array]:
    """Return the terms of the band over `pilot.sizes`, each on the scale of the log RMSE.

    log_change
        The forecast relative to the pilot's error. The cost of tuning decays as 1/n.
    standard_error
        The sampling error of the pilot's error.
    tuning_cost
        The pilot's error relative to that at its final hyperparameters.
    rare_errors
        A small, precisely fitted pilot can lack the few rows that dominate the real error.
    aliasing
        A small pilot can mistake structure for noise.
    """
    fraction, decay = pilot.shape
    growth = pilot.sizes / pilot.n
    change = (1 - pilot.tuning_fraction) * (1 - fraction + fraction * decay)
    change += pilot.tuning_fraction / growth
    signal_ratio = pilot.variance / pilot.mse
    # With very few rows, the fit tends to the target's mean, which bounds its error.
    change = np.minimum(change, max(1, 2 * signal_ratio))
    log_signal_ratio = np.log(np.clip(signal_ratio, 1, _MAX_SIGNAL_RATIO)) / 2
    ones = np.ones(len(growth))
    return {
        "log_change": np.log(change) / 2,
        "standard_error": ones / np.sqrt(2 * pilot.dof),
        "tuning_cost": -ones * np.log1p(-pilot.tuning_fraction) / 2,
        "rare_errors": ones * log_signal_ratio / np.sqrt(pilot.sample_count),
        "aliasing": _compute_ramp(growth) * pilot.aliasing / pilot.sample_count,
    }


def compute_log_edges(terms: dict[str, Array], coefficients: Coefficients) -> dict[str, Array]:
    """Return the log of `lower`, `rmse` and `upper`, relative to the pilot's RMSE."""
    log_edges = {"rmse": terms["log_change"]}
    for edge, weights in coefficients.items():
        offset = sum(weights[name] * terms[name] for name in weights if name != "log_change")
        log_edges[edge] = _scale_decrease(terms["log_change"], weights["log_change"]) + offset
    return log_edges


def _decay_to_noise(pilot: Pilot, sigma: float) -> dict[str, Array]:
    """Return edges that start as the calibrated ones do, and whose excess over `sigma` decays."""
    at_pilot_size = pilot._replace(
        sizes=np.array([pilot.n]), shape=pilot.shape._replace(decay=np.ones(1))
    )
    log_starts = compute_log_edges(compute_band_terms(at_pilot_size), BAND_COEFFICIENTS)
    edges = {}
    for name, log_start in log_starts.items():
        power = 1 if name == "rmse" else BAND_COEFFICIENTS[name]["log_change"]
        excess = (pilot.mse * np.exp(2 * log_start) - sigma**2).clip(0)
        mse = sigma**2 + excess * np.exp(_scale_decrease(np.log(pilot.shape.decay), power))
        edges[name] = np.sqrt(np.minimum(mse, np.maximum(sigma**2 + excess, 2 * pilot.variance)))
    return edges


def _scale_decrease(log_change: Array, factor: float) -> Array:
    """Multiply the negative values of `log_change`, which are extrapolated, by `factor`."""
    return np.where(log_change < 0, factor * log_change, log_change)


def _compute_ramp(growth: Array) -> Array:
    """Return weights that rise from 0 at the pilot's size to 1 at `TESTED_GROWTH` times it."""
    return np.asarray((np.log(growth) / np.log(TESTED_GROWTH)).clip(0, 1))


def _build_band(edges: dict[str, Array], sizes: Array) -> xr.Dataset:
    return xr.Dataset({name: ("n", edges[name]) for name in EDGES}, {"n": sizes.astype(int)})


def run_backtest(
    full: Assessment, known_noise: float | None, rng: np.random.Generator
) -> xr.Dataset:
    """Forecast the error of `full` from random halves, each tuned and validated separately."""
    if len(full.fit.rows) > MAX_BACKTEST_ROWS:
        full = _refit_rows(full, full.fit.rows.subsample(MAX_BACKTEST_ROWS))
    rows = full.fit.rows
    n, bands = len(rows), []
    for _ in range(_BACKTEST_SPLITS):
        for units in np.array_split(rng.permutation(np.unique(rows.units)), 2):
            half = rows.take(np.flatnonzero(np.isin(rows.units, units)))
            assessment = _refit_rows(full, half)
            if assessment.held_out is None:
                continue
            pilot = estimate_pilot(assessment, half.X, half.units, np.array([n]), rng)
            bands.append(forecast_pilot(pilot, known_noise).band.isel(n=0, drop=True))
    if not bands or full.held_out is None:
        raise InputError(
            f"the backtest needs more rows per unit or time, got {n} in {rows.unit_count} units"
        )
    return xr.concat(bands, "split").assign(measured=full.rmse, n_from=n // 2, n_to=n)


def apply_backtest(band: xr.Dataset, backtest: xr.Dataset, n: int) -> tuple[xr.Dataset, Status]:
    """Return `band`, widened if `backtest` failed, and the status of the forecast."""
    measured = backtest.measured
    if ((backtest.lower <= measured) & (measured <= backtest.upper)).mean() > 0.5:
        return band, "passed"
    if (measured / backtest.rmse).median() > _MAX_ERROR_RATIO:
        return band, "withheld"
    # Each edge moves by the factor that would have covered the measured error in every half.
    lower_factor = float((measured / backtest.lower).min().clip(1 / _MAX_ERROR_RATIO, 1))
    upper_factor = float((measured / backtest.upper).max().clip(1, _MAX_ERROR_RATIO))
    ramp = _compute_ramp(band.n.values / n)
    widened = band.assign(
        lower=band.lower * lower_factor**ramp, upper=band.upper * upper_factor**ramp
    )
    return widened, "widened"


def _refit_rows(full: Assessment, rows: Rows) -> Assessment:
    return Assessment(fit_rows(full.fit.specification, rows), _BACKTEST_FOLDS)
