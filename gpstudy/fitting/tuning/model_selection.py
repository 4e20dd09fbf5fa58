"""Selection of log-scaled inputs, a period and the kernel's smoothness, by penalised evidence."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpstudy.core.threads import limit_threads_if_small
from gpstudy.core.validation import Array
from gpstudy.fitting.data.design import Cycle
from gpstudy.fitting.data.rows import Indices, Rows, label_distinct_rows
from gpstudy.fitting.model.specification import Hyperparameters, Model
from gpstudy.fitting.tuning import tuner
from gpstudy.fitting.tuning.log_scales import find_log_columns
from gpstudy.fitting.tuning.optimizer import DEFAULT_TOLERANCE, Optimizer
from gpstudy.fitting.tuning.periodogram import find_cycles
from gpstudy.fitting.tuning.series import select_series_rows

# The log evidence that each departure from the default model must gain. A period must also gain
# log n, for the number of frequencies that were searched.
_PENALTY = 3.0
# Candidates are compared once a step gains less log evidence than this.
_COMPARISON_TOLERANCE = 0.03
_INITIAL_CYCLE_WEIGHTS = (1.0, 0.1)
# A few settings carry little evidence, so a log scale is also accepted if it reduces the
# leave-one-out MSE to this fraction.
_DECISIVE_MSE_RATIO = 0.5
_MIN_ROWS = 4
_MIN_ROWS_TO_SELECT_KERNEL = 12
# A larger table's candidates are compared on a sample.
MAX_COMPARED_ROWS = 500
_SAMPLE_ROWS = 200
# A kernel that is selected on a sample is confirmed on this many rows.
_CONFIRMATION_ROWS = 1000
# Each sequence leads away from the default smoothness, and is followed while the evidence rises.
_ROUGHER_KERNELS = ("matern32", "matern12")
_SMOOTHER_KERNELS = ("rbf",)


class Tuning(NamedTuple):
    """A selected model and its hyperparameters."""

    model: Model
    params: Hyperparameters


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A model at the parameter vector `theta`, where its negative log posterior is `cost`."""

    optimizer: Optimizer
    cost: float
    theta: Array

    @property
    def model(self) -> Model:
        return self.optimizer.model

    @cached_property
    def params(self) -> Hyperparameters:
        return self.optimizer.to_hyperparameters(self.theta)

    @cached_property
    def loo_mse(self) -> float:
        return _compute_setting_mse(Tuning(self.model, self.params), self.optimizer.rows)

    def refine_model(self, model: Model) -> "_Candidate":
        """Return `model`, which must have the same parameters, at the mode nearest to `theta`."""
        optimizer = Optimizer(model, self.optimizer.rows)
        return _Candidate(optimizer, *optimizer.minimize_cost(self.theta, _COMPARISON_TOLERANCE))

    def add_cycle(self, cycle: Cycle) -> "_Candidate":
        """Return this model with `cycle`, in place of any cycle that it has."""
        model = replace(self.model, design=replace(self.model.design, cycle=cycle))
        if self.model.design.cycle:
            return self.refine_model(model)
        if model.length_count <= tuner.MAX_LOW_DIMENSION:
            return _search_model(model, self.optimizer.rows)
        optimizer = Optimizer(model, self.optimizer.rows)
        # The cycle's block and its growth follow the trend's block.
        weights = np.insert(self.params.weights, 1, _INITIAL_CYCLE_WEIGHTS)
        start = optimizer.to_vector(self.params._replace(weights=weights))
        return _Candidate(optimizer, *optimizer.minimize_cost(start, _COMPARISON_TOLERANCE))

    def select_better(self, other: "_Candidate", penalty: float = _PENALTY) -> "_Candidate":
        """Return `other` if it gains `penalty` in log evidence and predicts at least as well.

        The evidence alone can favour a model that only explains heteroscedastic noise.
        """
        is_better = other.cost + penalty < self.cost and other.loo_mse <= self.loo_mse
        return other if is_better else self


def _compute_setting_mse(tuning: Tuning, rows: Rows) -> float:
    """Return the leave-one-out MSE, with the replicates of a setting held out together.

    Replicates predict each other under any model, so they would hide the error between settings.
    """
    if rows.unit_count == len(rows):
        rows = replace(rows, units=label_distinct_rows(rows.X))
    return tuner.compute_loo_mse(tuning.model, rows, tuning.params._replace(mean=rows.y.mean()))


def _search_model(model: Model, rows: Rows, tolerance: float = _COMPARISON_TOLERANCE) -> _Candidate:
    optimizer = Optimizer(model, rows)
    return _Candidate(optimizer, *tuner.search_modes(optimizer, tolerance))


def select_model(specification: Model, rows: Rows, start: Tuning | None = None) -> Tuning:
    """Select what `specification` leaves open, and tune the result on `rows`.

    `start` is the result for a large table that contains `rows`. The selection is repeated as for
    that table, and if it gives the same design, the tuning begins at `start`.
    """
    model = specification
    is_open = model.has_priors and model.fixed.tunes_lengths and len(rows) >= _MIN_ROWS
    selects_kernel = is_open and model.selects_kernel and len(rows) >= _MIN_ROWS_TO_SELECT_KERNEL
    is_series = select_series_rows(model, rows) is not None
    if is_open:
        cycles = [] if model.design.cycle else find_cycles(model.design, rows)
        log_columns = find_log_columns(model.design, rows)
        if start is None and len(rows) <= MAX_COMPARED_ROWS and not is_series:
            with limit_threads_if_small(len(rows)):
                best = _select_design(model, rows, rows.X, log_columns, cycles)
                if selects_kernel:
                    best = _select_kernel(best, _ROUGHER_KERNELS, _SMOOTHER_KERNELS)
                return Tuning(best.model, tuner.prefer_linear_model(best.optimizer, best.params))
        if cycles or log_columns:
            sample = rows.subsample(_SAMPLE_ROWS)
            model = _select_design(model, sample, rows.X, log_columns, cycles).model
    start_params = start.params if start and _has_same_design(model, start.model) else None
    tuning = Tuning(*tuner.tune_model(model, rows, start_params))
    # Above `MAX_TUNING_ROWS`, `tune_model` selects the kernel unless the table is a series.
    if selects_kernel and (is_series or len(rows) <= tuner.MAX_TUNING_ROWS):
        return _select_kernel_locally(tuning, rows)
    return tuning


def _has_same_design(first: Model, second: Model) -> bool:
    """Return whether the same inputs of both models are on a log scale, and have a cycle."""
    cyclic_columns = {model.design.cycle and model.design.cycle.column for model in (first, second)}
    has_same_scales = first.design.log_floors.keys() == second.design.log_floors.keys()
    return has_same_scales and len(cyclic_columns) == 1


def _select_design(
    model: Model, rows: Rows, X: Array, log_columns: list[int], cycles: list[Cycle]
) -> _Candidate:
    """Select among `log_columns` and `cycles` on `rows`. `X` holds the inputs of all rows."""
    if log_columns:
        logged = _search_model(
            replace(model, design=model.design.take_logarithms(X, log_columns)), rows
        )
        has_few_inputs = model.length_count <= tuner.MAX_LOW_DIMENSION
        default = _search_model(model, rows) if has_few_inputs else logged.refine_model(model)
        is_decisive = logged.loo_mse < _DECISIVE_MSE_RATIO * default.loo_mse
        best = default.select_better(
            logged, -_PENALTY if is_decisive else _PENALTY * len(log_columns)
        )
    else:
        best = _search_model(model, rows, _COMPARISON_TOLERANCE if cycles else DEFAULT_TOLERANCE)
    penalty = _PENALTY + float(np.log(len(rows)))
    for cycle in cycles:
        if cycle.column not in best.model.design.log_floors:
            has_cycle = best.model.design.cycle is not None
            best = best.select_better(best.add_cycle(cycle), _PENALTY if has_cycle else penalty)
    return best


def _select_kernel(default: _Candidate, *sequences: tuple[str, ...]) -> _Candidate:
    for names in sequences:
        best = default
        for name in names:
            fixed = default.model.fixed._replace(kernel=name)
            candidate = best.refine_model(replace(default.model, fixed=fixed))
            if best.select_better(candidate) is best:
                break
            best = candidate
        if best is not default:
            return best
    return default


def _select_kernel_locally(default: Tuning, rows: Rows) -> Tuning:
    """Return `default`, or a rougher kernel that is selected on neighbouring rows of a large table.

    A random sample would not show the smoothness at the spacing of the rows.
    """
    if default.params.lengths is None or tuner.is_linear(*default):
        return default
    nearest = _find_central_rows(default, rows.X, _CONFIRMATION_ROWS)
    optimizer = Optimizer(default.model, rows.take(nearest[:_SAMPLE_ROWS]))
    with limit_threads_if_small(_SAMPLE_ROWS):
        theta = optimizer.to_vector(default.params)
        local = _Candidate(optimizer, *optimizer.minimize_cost(theta, _COMPARISON_TOLERANCE))
        best = _select_kernel(local, _ROUGHER_KERNELS)
    if best is local:
        return default
    rough = Tuning(best.model, tuner.tune_hyperparameters(best.model, rows, best.params))
    return min(default, rough, key=lambda tuning: _compute_setting_mse(tuning, rows.take(nearest)))


def _find_central_rows(tuning: Tuning, X: Array, count: int) -> Indices:
    """Return up to `count` rows of `X` in order of distance from the median, in lengthscales."""
    design, lengths = tuning.model.design, tuning.params.lengths
    assert lengths is not None
    columns = design.numeric_columns
    coordinates = design.transform(X)[:, columns] / lengths[: len(columns)]
    distances = np.linalg.norm(coordinates - np.median(coordinates, axis=0), axis=1)
    return np.argsort(distances)[:count]
