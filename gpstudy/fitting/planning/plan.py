"""`gs.plan` and its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.base import clone

from gpstudy.core.conversion import get_time_kinds
from gpstudy.core.defaults import TABLE_KERNEL
from gpstudy.core.errors import InputError
from gpstudy.core.validation import (
    Array,
    get_column_names,
    validate_inputs,
    validate_integer,
    validate_new_inputs,
    validate_positive,
)
from gpstudy.fitting.data.rows import Indices, Scope
from gpstudy.fitting.estimator import KernelRidge
from gpstudy.fitting.model.specification import Model, validate_fixed_parameters
from gpstudy.fitting.planning import forecast
from gpstudy.fitting.planning.curve_shape import count_usable_rows
from gpstudy.fitting.planning.forecast import EDGES, Forecast, Status
from gpstudy.fitting.planning.pilot import NoiseLimit, estimate_noise_limit, estimate_pilot
from gpstudy.maths.kernels.protocols import Kernel

type Reach = Literal["reached", "unknown", "impossible"]

_MIN_ROWS = 16
_MIN_UNITS = 4
_MAX_SIZE = 10**9


@dataclass(frozen=True)
class Plan:
    """A forecast of the RMSE on new observations, with a 90% band. NaN means that it is withheld.

    Attributes
    ----------
    forecast, curve : Dataset
        `rmse`, `lower` and `upper` over `n`: at the sizes asked for, and on a fine grid.
    reach : str or None
        "reached" if the band's upper edge meets `target_rmse`. "impossible" if `noise_evidence`
        puts the noise above it. Otherwise "unknown", or None without a target.
    n_needed_band : tuple
        The sizes at which the band's lower and upper edges reach the target, or None if never.
        The second is the size to budget on. `n_needed` is the size for the median forecast.
    supported_rmse : float
        An upper limit on the RMSE with unlimited rows: the minimum of the band's upper edge.
    noise_floor, noise_band
        The error that no amount of data removes, and its limits. The lower limit is 0 unless
        `noise_evidence` names replicates, error bars or a given σ.
    scope : str
        The population of the error: "more rows like these", "new units", "later rows" or
        "later rows of new units".
    status : str
        The backtest's outcome: "passed", "widened", "withheld" or "no targets".
    backtest : Dataset or None
        Forecasts of the pilot's own error, `measured`, from random halves of it.
    """

    n: int
    forecast: xr.Dataset = field(repr=False)
    curve: xr.Dataset = field(repr=False)
    target_rmse: float | None
    reach: Reach | None
    n_needed: int | None
    n_needed_band: tuple[int | None, int | None]
    supported_rmse: float
    noise_floor: float
    noise_band: tuple[float, float]
    noise_evidence: str | None
    scope: Scope
    status: Status
    backtest: xr.Dataset | None = field(repr=False)
    notes: list[str] = field(repr=False)
    approximations: list[str] = field(repr=False)


class _ForecastResult(NamedTuple):
    """The forecast and its evidence, independent of the requested sizes and target."""

    n: int
    curves: Forecast
    limit: NoiseLimit
    status: Status
    backtest: xr.Dataset | None
    scope: Scope
    notes: list[str]
    approximations: list[str]


def plan(
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    at: Sequence[int] | None = None,
    target_rmse: float | None = None,
    inputs: ArrayLike | None = None,
    model: KernelRidge | None = None,
    seed: int = 0,
    groups: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    time: ArrayLike | None = None,
) -> Plan:
    """Forecast the RMSE on new observations at other sample sizes, from a pilot.

    Parameters
    ----------
    X, y : array or DataFrame, and array
        The pilot. Without y, `model` must give the kernel, its length, ρ and σ.
    at : sequence of int, optional
        The numbers of rows to forecast. The default is 1, 2 and 4 times the pilot's.
    target_rmse : float, optional
        The RMSE for which to find the required number of rows.
    inputs : array or DataFrame, optional
        More rows like X, without targets. They make the curve's shape exact up to their number.
    model : KernelRidge, optional
        An unfitted regressor, for the kernel, a period, a log scale and any known parameters.
    seed : int
        Seeds the random subsets of rows, in the curve's shape and in the backtest.
    groups, noise, time : (n,) arrays, optional
        As for `KernelRidge.fit`. With `groups`, further rows are new units of the same size.

    Examples
    --------
    >>> import numpy as np, gpstudy as gs
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(size=60)
    >>> y = np.sin(6 * x) + 0.1 * rng.normal(size=60)
    >>> plan = gs.plan(x, y, at=[240], target_rmse=0.05)
    >>> round(plan.forecast.rmse.item(), 1), plan.reach
    (0.1, 'unknown')
    """
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    if model is not None and not isinstance(model, KernelRidge):
        raise InputError(f"model must be a gs.KernelRidge, got {type(model).__name__}")
    regressor = KernelRidge() if model is None else clone(model)
    pilot = X if isinstance(X, pd.DataFrame) and y is not None else validate_inputs("X", X)
    n = len(pilot)
    if at is not None and not isinstance(at, Iterable):
        raise InputError(f"at must be a list of sizes, got {at!r}")
    requested_sizes = sorted(
        {validate_integer("at", size) for size in ([n, 2 * n, 4 * n] if at is None else at)}
    )
    if not requested_sizes or requested_sizes[-1] > _MAX_SIZE:
        raise InputError(
            f"at must hold one or more sizes of at most {_MAX_SIZE:,}, got {requested_sizes}"
        )
    target = None if target_rmse is None else validate_positive("target_rmse", target_rmse)
    sizes = np.union1d(np.geomspace(1, _MAX_SIZE, 181).round(), [n, *requested_sizes])

    if y is None:
        if any(value is not None for value in (groups, noise, time)):
            raise InputError("groups, noise and time need y")
        if inputs is not None:
            kinds = get_time_kinds(X)
            X_extra = validate_new_inputs(
                "inputs", inputs, pilot.shape[1], get_column_names(X), kinds
            )
            pilot = np.vstack([pilot, X_extra])
        return _build_plan(
            _forecast_without_targets(regressor, n, pilot, sizes, rng), requested_sizes, target
        )
    _require_min_rows(n)
    regressor.fit(pilot, y, groups=groups, noise=noise, time=time)
    X_extra = (
        np.empty((0, pilot.shape[1]))
        if inputs is None
        else _encode_extra_inputs(regressor, X, inputs)
    )
    return _build_plan(
        _forecast_with_targets(regressor, X_extra, sizes, rng), requested_sizes, target
    )


def _forecast_without_targets(
    regressor: KernelRidge, n: int, X: Array, sizes: Array, rng: np.random.Generator
) -> _ForecastResult:
    _require_min_rows(len(X))
    fixed = validate_fixed_parameters(
        TABLE_KERNEL if regressor.kernel is None else regressor.kernel,
        regressor.lengthscale,
        regressor.rho,
        regressor.sigma,
        X,
        regressor.kernel_params,
    )
    if fixed.tunes_lengths or not (fixed.rho and fixed.sigma):
        raise InputError("without y, give the kernel with its lengthscale, and rho and sigma")
    if regressor.period is not None or regressor.log_y:
        raise InputError("period and log_y need y")
    kernel = Model.from_table(X, fixed).build_base_kernel()
    curves = forecast.forecast_known_model(kernel, fixed.rho, fixed.sigma, X, sizes, rng)
    limit = NoiseLimit(fixed.sigma, "the given σ")
    scope: Scope = "more rows like these"
    approximations = _describe_shape_subsample(kernel, X, np.arange(len(X)))
    return _ForecastResult(n, curves, limit, "no targets", None, scope, [], approximations)


def _forecast_with_targets(
    regressor: KernelRidge, X_extra: Array, sizes: Array, rng: np.random.Generator
) -> _ForecastResult:
    assessment = regressor.assessment_
    rows = assessment.fit.rows
    _require_min_rows(len(rows))
    if np.ptp(rows.y) == 0:
        raise InputError("y is constant, so there is no error to forecast")
    if rows.unit_count < _MIN_UNITS:
        raise InputError(
            f"the pilot must have at least {_MIN_UNITS} units, got {rows.unit_count} units"
        )
    plain_noise = rows.noise is None and not assessment.scale.logarithmic
    known_noise = assessment.fit.model.fixed.sigma if plain_noise else None
    backtest = forecast.run_backtest(assessment, known_noise, rng)

    sizes = np.union1d(sizes, [len(rows), forecast.MAX_UPPER_GROWTH * len(rows)])
    extra_units = rows.units.max() + 1 + np.arange(len(X_extra))
    X, units = np.vstack([rows.X, X_extra]), np.append(rows.units, extra_units)
    pilot = estimate_pilot(assessment, X, units, sizes, rng)
    curves = forecast.forecast_pilot(pilot, known_noise)
    band, status = forecast.apply_backtest(curves.band, backtest, len(rows))
    curves = curves._replace(band=band)
    approximations = (
        _describe_shape_subsample(regressor.kernel_, X, units) + regressor.approximations_
    )
    if len(rows) > forecast.MAX_BACKTEST_ROWS:
        approximations.append(
            f"The backtest uses {forecast.MAX_BACKTEST_ROWS:,} random rows of {len(rows):,}."
        )
    notes = list(regressor.notes_)
    if outlier_values := [f"{value:g}" for value in regressor.y_fit_[regressor.outlier_rows_]]:
        notes.append(
            f"The forecast excludes suspect rows, with the targets {', '.join(outlier_values)}. "
            "`fit` gives their row numbers."
        )
    limit, scope = estimate_noise_limit(assessment), regressor.cv_scope_
    return _ForecastResult(len(rows), curves, limit, status, backtest, scope, notes, approximations)


def _build_plan(result: _ForecastResult, requested_sizes: list[int], target: float | None) -> Plan:
    """Evaluate `result` at `requested_sizes`, and find the sizes that reach `target`."""
    limit = result.limit
    curve = result.curves.band.clip(limit.rmse).map(_make_non_increasing)
    floor = max(result.curves.floor, limit.rmse)
    max_floor = floor if result.curves.is_floor_known else float(curve.upper[-1])
    if result.status == "withheld":
        curve = curve * np.nan
    impossible = target is not None and target <= limit.rmse
    needed = {
        name: None if impossible else find_required_size(curve[name], target) for name in EDGES
    }
    reach: Reach | None = None
    if impossible:
        reach = "impossible"
    elif target is not None:
        reach = "unknown" if needed["upper"] is None else "reached"
    return Plan(
        n=result.n,
        forecast=curve.sel(n=requested_sizes),
        curve=curve,
        target_rmse=target,
        reach=reach,
        n_needed=needed["rmse"],
        n_needed_band=(needed["lower"], needed["upper"]),
        supported_rmse=float(curve.upper[-1]),
        noise_floor=floor,
        noise_band=(limit.rmse, max_floor),
        noise_evidence=limit.evidence,
        scope=result.scope,
        status=result.status,
        backtest=result.backtest,
        notes=result.notes,
        approximations=result.approximations,
    )


def find_required_size(rmse: xr.DataArray, target: float | None) -> int | None:
    """Return the smallest n at which the decreasing curve `rmse` is at most `target`, or None."""
    if target is None or not rmse[-1] <= target:
        return None
    log_n = np.interp(-np.log(target), -np.log(rmse.values), np.log(rmse.n.values))
    return int(np.ceil(np.exp(log_n) * (1 - 1e-12)))


def _make_non_increasing(edge: xr.DataArray) -> xr.DataArray:
    """Return the smallest non-increasing upper bound on `edge`: expected error falls with n."""
    running_max = np.maximum.accumulate(edge.values[::-1])
    return edge.copy(data=running_max[::-1])


def _encode_extra_inputs(regressor: KernelRidge, X: ArrayLike, inputs: ArrayLike) -> Array:
    columns, encoding = get_column_names(X), regressor.encoding_
    if columns is None or not (encoding.levels or encoding.typed_times):
        column_count = regressor.n_features_in_
        return validate_new_inputs("inputs", inputs, column_count, columns, get_time_kinds(X))
    if not isinstance(inputs, pd.DataFrame) or not set(columns) <= set(inputs.columns):
        raise InputError(f"inputs must be a DataFrame with the columns {columns}")
    return regressor.encode_inputs(inputs[columns])


def _require_min_rows(n: int) -> None:
    if n < _MIN_ROWS:
        raise InputError(f"X must have at least {_MIN_ROWS} rows, counting copies once, got {n}")


def _describe_shape_subsample(kernel: Kernel, X: Array, units: Indices) -> list[str]:
    used_count, n = count_usable_rows(kernel, X, units), len(X)
    return (
        []
        if used_count == n
        else [f"The curve's shape comes from {used_count:,} random rows of {n:,}."]
    )
