"""Nested cross-validation of a fit, and what it yields: errors, calibrated intervals, baselines."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.linear_model import RidgeCV

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.threads import limit_threads_if_small
from gpstudy.core.validation import Array
from gpstudy.fitting.data.design import Design
from gpstudy.fitting.data.rows import Indices, Rows, subsample_indices
from gpstudy.fitting.model.posterior import Posterior
from gpstudy.fitting.model.specification import Model
from gpstudy.fitting.noise_profile import estimate_effective_count, estimate_noise_profile
from gpstudy.fitting.tuning import tuner
from gpstudy.fitting.tuning.fit import Fit, fit_rows
from gpstudy.fitting.tuning.model_selection import MAX_COMPARED_ROWS, Tuning, select_model
from gpstudy.maths.solvers.interface import LeaveOneOut

type Mask = NDArray[np.bool_]

_MIN_TRAINING_ROWS = 4
_TIME_BLOCKS = 5
_UNIT_FOLDS_IN_TIME = 3
# Tuning p parameters on m units biases the RMSE by at most about p/m. Above both of these limits,
# that bias is below the standard error of the RMSE, so the folds reuse the fit's tuning.
_UNITS_PER_PARAMETER = 30
_MIN_UNITS_TO_REUSE_TUNING = 300
_LARGE_TABLE_FOLDS = 5
# For a table that is too large to solve exactly, validation stops at this many rows and units.
_MIN_HELD_OUT_ROWS = 2000
_MIN_HELD_OUT_UNITS = 200

# The default level of intervals and bands.
LEVEL = 0.9
# The assumed relative change of an input's slope outside the training range.
_SLOPE_CHANGE = 1.0
# Errors are autocorrelated in time, so a block of later rows counts as at most this many samples.
_SAMPLES_PER_BLOCK = 4
# The correlation of errors within a unit is measured on whether they exceed this quantile.
_TAIL_LEVEL = 0.8

# Permutation importance uses as many rows as this budget allows, within the two limits.
_IMPORTANCE_FLOPS = 2e9
_MIN_IMPORTANCE_ROWS = 30
_MAX_IMPORTANCE_ROWS = 400

_BASELINE_PENALTIES = np.logspace(-6, 5, 23)
_MAX_BASELINE_CELLS = 4_000_000
# Random folds are skipped once this many errors give the RMSE to about half a percent.
_MIN_BASELINE_ROWS = 20_000


class Fold(NamedTuple):
    train: Indices
    test: Indices


def make_folds(rows: Rows, count: int) -> list[Fold]:
    """Return folds of whole units or, with `rows.time`, of later rows. Omit those too small."""
    if rows.time is None:
        fold_of_row = _assign_folds(rows.units, count)
        masks = [(fold_of_row != fold, fold_of_row == fold) for fold in range(count)]
    else:
        # Rolling origin: each tenth of the later half is predicted from all earlier rows.
        quantiles = np.linspace(0.5, 1, _TIME_BLOCKS + 1)
        edges = np.quantile(rows.time, quantiles, method="inverted_cdf")
        block = np.searchsorted(edges, rows.time)
        masks = [(block < later, block == later) for later in range(1, _TIME_BLOCKS + 1)]
        if _has_unit_across_blocks(rows.units, block):
            part = _assign_folds(rows.units, _UNIT_FOLDS_IN_TIME)
            masks = [
                (earlier & (part != held_out), later & (part == held_out))
                for earlier, later in masks
                for held_out in range(_UNIT_FOLDS_IN_TIME)
            ]
    folds = [Fold(np.flatnonzero(train), np.flatnonzero(test)) for train, test in masks]
    return [fold for fold in folds if len(fold.train) >= _MIN_TRAINING_ROWS and len(fold.test)]


def _assign_folds(units: Indices, count: int) -> Indices:
    """Return the fold of each row, assigning `units` to `count` folds in a seeded random order."""
    unit_labels, unit_of_row = np.unique(units, return_inverse=True)
    return np.random.default_rng(0).permutation(len(unit_labels))[unit_of_row] % count


def _has_unit_across_blocks(units: Indices, block: Indices) -> bool:
    """Return whether any unit has rows in more than one time block."""
    return len(np.unique(units * (_TIME_BLOCKS + 1) + block)) > len(np.unique(units))


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The cross-validated predictions, on the fitted scale.

    Attributes
    ----------
    indices, fold_numbers : arrays
        The index of each held-out row in the fit's rows, and of its fold in `folds`.
    residual, sd : arrays
        Its target minus its prediction, and the model's standard deviation for that residual.
    tunings : list
        The model and hyperparameters of each fold, or an empty list if the folds reuse the fit's.
    """

    folds: list[Fold]
    indices: Indices
    fold_numbers: Indices
    residual: Array
    sd: Array
    tunings: list[Tuning]


def cross_validate(fit: Fit, max_folds: int = 10) -> HeldOut | None:
    """Return the held-out predictions of `fit`, or None if it has too few rows.

    Each fold's model is selected and tuned without its rows. Each of its units is then predicted
    from all other units, so that the error refers to a table of the full size.
    """
    rows = fit.rows
    folds = make_folds(rows, max_folds if len(rows) <= MAX_COMPARED_ROWS else _LARGE_TABLE_FOLDS)
    if not folds:
        return None
    retune = needs_retuning(fit.model, rows)
    independent = rows.time is None and rows.unit_count == len(rows)
    tunings, residuals, sds = [], [], []
    for fold_count, fold in enumerate(folds, 1):
        with limit_threads_if_small(len(rows)):
            tuning = tune_fold(fit, rows.take(fold.train)) if retune else fit.tuning
            if independent and not retune:
                errors = LeaveOneOut(*(part[fold.test] for part in fit.loo))
            else:
                errors = _predict_fold(fit, fold, tuning)
        tunings.append(tuning)
        residuals.append(errors.residual)
        sds.append(tuning.params.rho * np.sqrt(errors.variance))
        indices = np.concatenate([earlier.test for earlier in folds[:fold_count]])
        is_expensive = not (fit.posterior.is_small or independent) and rows.time is None
        units = len(np.unique(rows.units[indices]))
        if is_expensive and len(indices) >= _MIN_HELD_OUT_ROWS and units >= _MIN_HELD_OUT_UNITS:
            break
    return HeldOut(
        folds[:fold_count],
        indices,
        np.repeat(np.arange(fold_count), [len(part) for part in residuals]),
        np.concatenate(residuals),
        np.concatenate(sds),
        tunings if retune else [],
    )


def needs_retuning(model: Model, rows: Rows) -> bool:
    """Return whether selecting and tuning `model` on all `rows` would bias their errors."""
    min_units = max(
        _MIN_UNITS_TO_REUSE_TUNING, _UNITS_PER_PARAMETER * tuner.count_parameters(model, rows)
    )
    # With `time`, tuning on later rows leaks the future at any sample size.
    return rows.unit_count < min_units or rows.time is not None


def tune_fold(fit: Fit, training: Rows) -> Tuning:
    """Repeat the selection and the tuning of `fit` on `training`, which are some of its rows."""
    model = fit.specification
    if training.time is not None:
        # The trend is centred on the fold's training rows, as in a fit to them alone.
        model = model.center_design(training.X)
    if model.criterion == "loo":
        return fit_rows(model, training).tuning
    return select_model(model, training, fit.tuning if len(fit.rows) > MAX_COMPARED_ROWS else None)


def _predict_fold(fit: Fit, fold: Fold, tuning: Tuning) -> LeaveOneOut:
    rows, (model, params) = fit.rows, tuning
    if rows.time is None and fit.posterior.is_small:
        posterior = fit.posterior if params is fit.params else Posterior(model, rows, params)
        return posterior.cross_validate_units(fold.test)
    training, test = rows.take(fold.train), rows.take(fold.test)
    posterior = Posterior(model, training, params._replace(mean=float(training.y.mean())))
    noise = params.lam if test.noise is None else params.lam + (test.noise / params.rho) ** 2
    return LeaveOneOut(
        test.y - posterior.predict_mean(test.X), posterior.predict_variance(test.X) + noise
    )


class Assessment:
    """The validation results of `fit`, each computed on first use."""

    def __init__(self, fit: Fit, max_folds: int = 10) -> None:
        self.fit = fit
        self.scale = fit.rows.scale
        self._max_folds = max_folds

    @cached_property
    def held_out(self) -> HeldOut | None:
        return cross_validate(self.fit, self._max_folds)

    @cached_property
    def errors(self) -> Array:
        """Each held-out target minus its prediction, in the target's units."""
        if self.held_out is None:
            return np.empty(0)
        y = self.fit.rows.y[self.held_out.indices]
        return self.scale.convert_residuals(y, self.held_out.residual)

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean(self.errors**2))) if self.errors.size else np.nan

    @cached_property
    def effects(self) -> Array:
        return _compute_effects(self.fit)

    @property
    def is_calibrated(self) -> bool:
        """Whether intervals are calibrated. Those of a fully specified model are not."""
        return not self.fit.model.fixed.is_complete and self.held_out is not None

    def predict_interval(
        self,
        X: Array,
        level: float,
        noise: Array | None = None,
        variance_factor: Array | float = 1.0,
        drift: float = 0.0,
    ) -> tuple[Array, Array]:
        """Return the prediction interval at `X`, for new rows with the error bars `noise`.

        `variance_factor` multiplies the posterior variance of f, and `drift` is added to the
        half-width in quadrature.
        """
        posterior, rho = self.fit.posterior, self.fit.params.rho
        mean = posterior.predict_mean(X)
        noise_variance = np.full(len(X), rho**2 * posterior.lam)
        if noise is not None:
            noise_variance = (
                rho**2 * self.fit.params.lam + (noise / self.scale.compute_slope(mean)) ** 2
            )
        sd = np.hypot(
            np.sqrt(variance_factor * rho**2 * posterior.predict_variance(X) + noise_variance),
            self._compute_extrapolation_sd(X, self.fit.rows.X),
        )
        multiplier = self.compute_multipliers(mean, level)
        # Calibration may narrow an interval only where the folds tested it: inside the training
        # range or, with `time`, outside it.
        is_outside = self.find_outside_range(X)
        untested = is_outside if self.fit.rows.time is None else ~is_outside
        multiplier[untested] = multiplier[untested].clip(compute_normal_multiplier(level))
        half_width = np.hypot(multiplier * sd, drift)
        lower, upper = mean - half_width, mean + half_width
        return self.scale.inverse_transform(lower), self.scale.inverse_transform(upper)

    def compute_multiplier(self, level: float) -> float:
        """Return the half-width of an interval at `level`, in the model's standard deviations.

        It is that of a median prediction.
        """
        median = np.median(self.predictions) if self.errors.size else 0.0
        return float(self.compute_multipliers(np.array([median]), level)[0])

    def compute_multipliers(
        self, predictions: Array, level: float, used: Mask | None = None
    ) -> Array:
        """Return the half-width at each of `predictions`, from the held-out rows `used`."""
        used = np.full(self.errors.size, True) if used is None else used
        if not (self.is_calibrated and used.any()):
            return np.full(len(predictions), compute_normal_multiplier(level))
        assert self.held_out is not None
        rows = self.fit.rows
        units = rows.units[self.held_out.indices[used]]
        max_count = len(units) if rows.time is None else self.count_independent_errors(used)
        profile = estimate_noise_profile(
            self.predictions[used], self.scores[used], units, max_count
        )
        scores = self.scores[used] / profile.compute_factors(self.predictions[used])
        is_large = scores > np.quantile(scores, _TAIL_LEVEL)
        sample_count = min(estimate_effective_count(is_large.astype(float), units), max_count)
        quantile = _compute_conformal_quantile(scores, sample_count, level)
        return quantile * profile.compute_factors(predictions)

    def compute_error_quantile(self, level: float) -> float:
        """Return the half-width of a constant interval that holds the held-out rows at `level`."""
        assert self.held_out is not None
        errors = np.abs(self.held_out.residual)
        return _compute_conformal_quantile(errors, self.count_independent_errors(), level)

    @cached_property
    def predictions(self) -> Array:
        """The held-out predictions, on the fitted scale."""
        assert self.held_out is not None
        return self.fit.rows.y[self.held_out.indices] - self.held_out.residual

    def find_covered(self, level: float = LEVEL) -> Mask:
        """Return whether each held-out row is in its interval, calibrated on other folds only."""
        if self.held_out is None:
            return np.empty(0, dtype=bool)
        fold_numbers = self.held_out.fold_numbers
        multipliers = np.empty(len(fold_numbers))
        for fold in np.unique(fold_numbers):
            others = fold_numbers != fold if self.fit.rows.time is None else fold_numbers < fold
            is_tested = fold_numbers == fold
            multipliers[is_tested] = self.compute_multipliers(
                self.predictions[is_tested], level, others
            )
        return self.scores <= multipliers

    @property
    def coverage(self) -> float:
        return float(self.find_covered().mean()) if self.errors.size else np.nan

    @cached_property
    def scores(self) -> Array:
        """The absolute held-out errors, in the standard deviations that their intervals use."""
        held_out, X = self.held_out, self.fit.rows.X
        assert held_out is not None
        sd = held_out.sd
        if self.fit.rows.time is not None:
            extrapolation_sds = [
                self._compute_extrapolation_sd(X[fold.test], X[fold.train])
                for fold in held_out.folds
            ]
            sd = np.hypot(sd, np.concatenate(extrapolation_sds))
        return np.asarray(np.abs(held_out.residual) / sd)

    def count_independent_errors(self, used: Mask | slice = slice(None)) -> int:
        """Return the effective number of independent errors among the held-out rows `used`."""
        held_out, rows = self.held_out, self.fit.rows
        assert held_out is not None
        units = len(np.unique(rows.units[held_out.indices[used]]))
        if rows.time is None:
            return units
        return min(units, _SAMPLES_PER_BLOCK * len(np.unique(held_out.fold_numbers[used])))

    def find_outside_range(self, X: Array) -> Mask:
        """Return whether each row of `X` is outside the training range, or has an unseen level."""
        X_train = self.fit.rows.X
        return np.asarray(((X_train.min(axis=0) > X) | (X_train.max(axis=0) < X)).any(axis=1))

    def _compute_extrapolation_sd(self, X: Array, X_train: Array) -> Array:
        """Return the additional sd of the rows of `X` that are outside the range of `X_train`."""
        design = self.fit.model.design
        X, X_train = design.transform(X), design.transform(X_train)
        excess = (
            np.maximum(X_train.min(axis=0) - X, X - X_train.max(axis=0)).clip(0) / design.column_sds
        )
        excess[:, list(design.level_counts)] = 0
        if self.fit.model.fixed.is_complete or not excess.any():
            return np.zeros(len(X))
        # Collinear inputs can have effects far larger than the target's sd.
        slopes = np.minimum(self.effects, self.fit.rows.y.std())
        return np.asarray(_SLOPE_CHANGE * (excess * slopes).max(axis=1))


def _compute_conformal_quantile(scores: Array, sample_count: float, level: float) -> float:
    """Return the cross-conformal quantile of `scores`, with a finite-sample correction."""
    corrected_level = level * (sample_count + 1) / sample_count
    if corrected_level <= 1:
        return float(np.quantile(scores, corrected_level, method="inverted_cdf"))
    # There are too few scores for this quantile, so use Student's t.
    student = stats.t.isf((1 - level) / 2, sample_count) * np.sqrt(np.mean(scores**2))
    return float(max(student, scores.max()))


def compute_normal_multiplier(level: float) -> float:
    return float(stats.norm.isf((1 - level) / 2))


def _compute_effects(fit: Fit) -> Array:
    """Return the sd of the predictions due to each input, by permutation importance.

    For a straight line, it is the slope times the input's standard deviation.
    """
    n, d = fit.rows.X.shape
    affordable_rows = _IMPORTANCE_FLOPS / (min(n, 5000) * d**2)
    count = int(np.clip(affordable_rows, _MIN_IMPORTANCE_ROWS, _MAX_IMPORTANCE_ROWS))
    X = fit.rows.X[np.random.default_rng(0).permutation(subsample_indices(n, count))]
    predictions = fit.posterior.predict_mean(X)
    effects = np.zeros(d)
    for column in range(d):
        shuffled = X.copy()
        shuffled[:, column] = np.roll(X[:, column], 1)
        changes = fit.posterior.predict_mean(shuffled) - predictions
        effects[column] = np.sqrt(np.mean(changes**2) / 2)
    return effects


class Baselines(NamedTuple):
    """Cross-validated RMSEs in the target's units, or NaN if there are too few rows."""

    mean: float
    line: float


def compute_baselines(assessment: Assessment) -> Baselines:
    """Cross-validate the mean, and ridge regression on standardised inputs and indicators."""
    if assessment.held_out is None:
        return Baselines(np.nan, np.nan)
    design, X = assessment.fit.specification.design, assessment.fit.rows.X
    y = assessment.scale.inverse_transform(assessment.fit.rows.y)
    feature_count = _build_linear_features(design, X[:1]).shape[1]
    are_independent = assessment.fit.rows.time is None and assessment.fit.rows.unit_count == len(y)
    mean_errors, line_errors = [], []
    for train, test in assessment.held_out.folds:
        mean_errors.append(y[test] - y[train].mean())
        used = train[subsample_indices(len(train), _MAX_BASELINE_CELLS // feature_count)]
        line = RidgeCV(_BASELINE_PENALTIES).fit(_build_linear_features(design, X[used]), y[used])
        for block in split_into_blocks(len(test), feature_count):
            line_errors.append(
                y[test[block]] - line.predict(_build_linear_features(design, X[test[block]]))
            )
        if are_independent and sum(map(len, mean_errors)) >= _MIN_BASELINE_ROWS:
            break
    return Baselines(_compute_rmse(mean_errors), _compute_rmse(line_errors))


def _build_linear_features(design: Design, X: Array) -> Array:
    indicators = [design.build_indicators(X, column) for column in design.level_counts]
    return np.column_stack([np.zeros(len(X)), design.standardise(X), *indicators])


def _compute_rmse(errors: list[Array]) -> float:
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))
