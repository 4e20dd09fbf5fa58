"""The diagnostics and the summary of a fit, as text, tables and JSON."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import Indices
from gpstudy.fitting.estimator import KernelRidge
from gpstudy.fitting.tuning.tuner import is_linear
from gpstudy.fitting.validation import (
    LEVEL,
    Assessment,
    compute_baselines,
    compute_normal_multiplier,
)
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.text import format_number

_NOMINAL_LEVELS = np.array([0.5, 0.8, 0.9, 0.95])
_FALSE_ALARM_RATE = 0.01
# An interval is reported as too narrow only if its coverage is this far below nominal.
_COVERAGE_TOLERANCE = 0.05
_ERROR_BAR_NAME = re.compile(
    r"(?:.*[\W_])?(?:[xy]?err(?:or)?s?|sigma|unc|uncertainty|sd|std|stdev|sem?|dy)(?:[\W_].*)?"
    r"|(?:mag|flux|rv|std)err|e_.*",
    re.IGNORECASE,
)
# An input with a larger share of the importance predicts the target, so it is no error bar.
_MAX_ERROR_BAR_IMPORTANCE = 0.2
_THIRDS = ["lowest", "middle", "highest"]
# Above this many standard deviations of its input, a lengthscale is not identified by the data.
_MAX_SHOWN_LENGTH = 10


class Coverage(NamedTuple):
    """The fraction of held-out targets inside their intervals, and its binomial range."""

    nominal: Array
    observed: Array
    low: Array
    high: Array

    @property
    def is_too_narrow(self) -> Array:
        return np.asarray(self.observed < np.minimum(self.low, self.nominal - _COVERAGE_TOLERANCE))


class Decay(NamedTuple):
    """μⱼ ≈ scale · j^−exponent for j from `first` to `last`."""

    exponent: float
    scale: float
    first: int
    last: int


def compute_coverage(assessment: Assessment) -> Coverage:
    """Return the coverage at each nominal level."""
    observed = np.array([assessment.find_covered(level).mean() for level in _NOMINAL_LEVELS])
    return _add_binomial_range(_NOMINAL_LEVELS, observed, assessment.count_independent_errors())


def compute_coverage_by_prediction(assessment: Assessment) -> Coverage:
    """Return the coverage of the 90% intervals in each third of the sorted predictions.

    Calibration fixes the overall coverage, but noise that the intervals do not follow shows here.
    """
    thirds = np.array_split(assessment.find_covered()[np.argsort(assessment.predictions)], 3)
    observed = np.array([third.mean() if len(third) else np.nan for third in thirds])
    return _add_binomial_range(
        np.full(3, LEVEL), observed, max(assessment.count_independent_errors() // 3, 1)
    )


def _add_binomial_range(nominal: Array, observed: Array, sample_count: int) -> Coverage:
    """Add binomial ranges to `observed`, with a simultaneous level of 99%."""
    low, high = stats.binom.interval(1 - _FALSE_ALARM_RATE / len(nominal), sample_count, nominal)
    return Coverage(nominal, observed, low / sample_count, high / sample_count)


def _find_likely_error_bars(fit: KernelRidge, names: list[str]) -> list[str]:
    """Return the positive inputs that are named like error bars, or correlate with the errors."""
    assessment = fit.assessment_
    rows, held_out = assessment.fit.rows, assessment.held_out
    if rows.noise is not None:
        return []
    matches = []
    for column in assessment.fit.model.design.numeric_columns:
        values = rows.X[:, column]
        if len(names) == 1 or values.min() <= 0 or np.ptp(values) == 0:
            continue
        if _ERROR_BAR_NAME.fullmatch(names[column]) or (
            held_out is not None
            and fit.importances_[column] < _MAX_ERROR_BAR_IMPORTANCE
            and _is_error_scale(values[held_out.indices], np.abs(held_out.residual))
        ):
            matches.append(names[column])
    return matches


def _is_error_scale(bars: Array, errors: Array) -> bool:
    """Return whether `bars` have the magnitude of `errors`, and correlate with them."""
    if np.ptp(errors) == 0 or np.ptp(bars) == 0 or not 0.3 < np.median(errors / bars) < 1.5:
        return False
    test = stats.spearmanr(bars, errors, alternative="greater")
    return bool(test.statistic > 0.3 and test.pvalue < _FALSE_ALARM_RATE / 10)


def _estimate_relative_error(assessment: Assessment) -> float:
    """Return the standard error of the cross-validated RMSE, as a fraction of it."""
    squares = assessment.errors**2
    variation = squares.std() / (squares.mean() or 1.0)
    return float(variation / 2 / np.sqrt(assessment.count_independent_errors()))


def _compute_negative_fraction(assessment: Assessment) -> float:
    """Return the fraction of held-out intervals that extend below 0, for a non-negative target."""
    held_out, y = assessment.held_out, assessment.fit.rows.y
    if held_out is None or assessment.scale.logarithmic or y.min() < 0:
        return 0.0
    multipliers = assessment.compute_multipliers(assessment.predictions, LEVEL)
    return float(np.mean(assessment.predictions < multipliers * held_out.sd))


def estimate_decay(fit: KernelRidge) -> Decay | None:
    """Fit a power law to the eigenvalues near the ridge, which determine the next gains from data.

    Return None if too few eigenvalues are above rounding error.
    """
    mu, dimension = fit.eigenvalues_, max(fit.effective_dimension_, 3)
    # The tail of a sample's spectrum decays faster than the population's.
    rank = int(np.count_nonzero(mu))
    last = min(int(3 * dimension), max(rank // 2, 6), rank)
    first = max(1, last // 6)
    if last - first < 3:
        return None
    index = np.arange(first, last + 1)
    slope, intercept = np.polyfit(np.log(index), np.log(mu[index - 1]), 1, w=index**-0.5)
    return Decay(float(-slope), float(np.exp(intercept)), first, last)


class ColumnNames(NamedTuple):
    """The names of the inputs, of the target, and of the inputs that are dates.

    `row_numbers` holds the number of each row in its file. The default is the index in `y`.
    """

    inputs: list[str]
    target: str = "y"
    dated: tuple[str, ...] = ()
    row_numbers: Indices | None = None


class OutlierRow(NamedTuple):
    """An outlier's row number, and its target and prediction in the target's units."""

    row: int
    value: float
    prediction: float


def list_outliers(fit: KernelRidge, row_numbers: Indices | None = None) -> list[OutlierRow]:
    """Return the outliers of `fit`, numbered by `row_numbers` or else by their indices."""
    indices, scale = fit.outlier_rows_, fit.assessment_.scale
    values = fit.y_fit_[indices]
    predictions = scale.inverse_transform(scale.transform(values) - fit.loo_residuals_[indices])
    numbers = indices if row_numbers is None else row_numbers[indices]
    return list(map(OutlierRow, numbers.tolist(), values.tolist(), predictions.tolist()))


class FitSummary:
    """The headline, notes, tables and JSON of a fitted `KernelRidge`."""

    def __init__(self, fit: KernelRidge, names: ColumnNames | None = None) -> None:
        columns = fit.encoding_.columns or [f"x{j}" for j in range(fit.n_features_in_)]
        inputs = [str(column) for column in columns]
        self.names = names or ColumnNames(
            inputs, dated=tuple(inputs[j] for j in fit.encoding_.dated)
        )
        self.fit = fit
        self.assessment = fit.assessment_
        self.validated = self.assessment.held_out is not None
        self.outliers = list_outliers(fit, self.names.row_numbers)
        self.baselines = compute_baselines(self.assessment)

    def format_headline(self) -> str:
        if not self.validated:
            return "There are too few rows to cross-validate, so the error is not known."
        fit, rmse, (mean, line) = self.fit, self.assessment.rmse, self.baselines
        text = (
            f"For {fit.cv_scope_}, expect an RMSE of {format_number(rmse)}, against "
            f"{format_number(line)} for a straight line and {format_number(mean)} for the mean. "
        )
        if rmse >= 0.97 * mean:
            qualifier = "no" if rmse >= mean else "hardly"
            text += f"The fit is {qualifier} better than the mean. "
        errors = {scope: format_number(value) for scope, value in fit.cv_rmse_by_scope_.items()}
        if "new settings" in errors:
            text += (
                f"The RMSE is {errors['measured settings']} at measured settings of the inputs, "
                f"and {errors['new settings']} at new ones. "
            )
        if "later rows" in errors:
            text += f"For later rows, expect {errors['later rows']}. "
        if count := len(self.outliers):
            text += (
                f"That excludes {count:,} suspect row{'s' * (count > 1)}: over all rows, the RMSE "
                f"is {format_number(fit.cv_rmse_)}. "
            )
        return text + f"The {LEVEL:.0%} intervals held {fit.cv_coverage_:.0%} of held-out rows."

    def collect_notes(self) -> list[str]:
        notes = self.fit.notes_ + self._describe_selection() + self.fit.approximations_
        label = "The row at index" if self.names.row_numbers is None else "Row"
        notes += [
            f"{label} {row} is suspect, and has no weight in the fit: {self.names.target} is "
            f"{value:g}, where the other rows predict {format_number(prediction)}."
            for row, value, prediction in self.outliers
        ]
        for name in _find_likely_error_bars(self.fit, self.names.inputs):
            notes.append(
                f"The input {name!r} looks like an error bar. If it is, name it with --noise."
            )
        if not self.validated:
            return [*notes, "The intervals are the model's own, and were not checked."]
        if (negative := _compute_negative_fraction(self.assessment)) > 0.2:
            notes.append(
                f"No target is negative, but {negative:.0%} of lower limits are. Try --log-y."
            )
        thirds = compute_coverage_by_prediction(self.assessment)
        for third in np.flatnonzero(thirds.is_too_narrow):
            notes.append(
                f"The intervals are too narrow for the {_THIRDS[third]} third of predictions, "
                f"where they held {thirds.observed[third]:.0%}."
            )
        if later := self.fit.scopes_.later_rows:
            notes.append(
                "Residuals depend on the row order, so the error is also given for later rows, "
                f"from {len(later.fit.rows):,} rows. Calibrated intervals are widened to hold "
                "there."
            )
        elif self.names.dated and self.assessment.fit.rows.time is None:
            notes.append("The error is for rows between these dates. For later ones, pass --time.")
        return notes

    def build_errors_table(self) -> ex.Table | None:
        if not self.validated:
            return None
        held_out = self.assessment.held_out
        method = (
            "The model is selected and tuned again without each fold."
            if held_out and held_out.tunings
            else "The model is selected and tuned once, which hardly biases the error of this many "
            "rows."
        )
        if self.assessment.fit.rows.time is not None:
            method += (
                " A fold looks a tenth of the series ahead, and errors grow with that distance."
            )
        if (new_settings := self.fit.scopes_.new_settings) and new_settings.is_grid:
            method += (
                " The error for new settings is the fitted model's, between the measured ones."
            )
        extra_rows: list[list[ex.Cell]] = [
            [f"This fit, for {scope}", rmse] for scope, rmse in self.fit.cv_rmse_by_scope_.items()
        ]
        if self.outliers:
            extra_rows.append(["This fit, counting suspect rows", self.fit.cv_rmse_])
        return ex.Table(
            caption=f"The cross-validated error for {self.fit.cv_scope_}. For this fit, its "
            f"standard error is about {_estimate_relative_error(self.assessment):.0%}. {method}",
            header=["Prediction by", "RMSE"],
            rows=[
                ["This fit", self.assessment.rmse],
                ["A straight line", self.baselines.line],
                ["The mean", self.baselines.mean],
                *extra_rows,
            ],
        )

    def build_outliers_table(self) -> ex.Table:
        return ex.Table(
            caption="These rows are far from what all other rows predict, and have no weight in "
            "the fit. Check them for typing or measurement errors.",
            header=[
                "Index" if self.names.row_numbers is None else "Row",
                self.names.target,
                "Prediction",
            ],
            rows=[[str(row), f"{value:g}", prediction] for row, value, prediction in self.outliers],
        )

    def build_inputs_table(self, max_rows: int = 60) -> ex.Table:
        importances = self.fit.importances_
        ranked = np.argsort(-importances, kind="stable")
        rows: list[list[ex.Cell]] = [
            [self.names.inputs[j], f"{importances[j]:.0%}", self._format_lengthscale(j)]
            for j in ranked[:max_rows]
        ]
        if len(ranked) > max_rows:
            rows.append(
                [
                    f"{len(ranked) - max_rows:,} more",
                    f"{importances[ranked[max_rows:]].sum():.0%}",
                    "",
                ]
            )
        return ex.Table(
            caption="How far the predictions move when an input is shuffled, as a share of the sum "
            "over all inputs. Related inputs split their share, and none of this shows a cause.",
            header=["Input", "Importance", "Length scale"],
            rows=rows,
        )

    def build_model_table(self) -> ex.Table:
        fit, power_law = self.fit, estimate_decay(self.fit)
        scale = ", on the log scale" if self.assessment.scale.logarithmic else ""
        qualifier = "" if self.assessment.fit.rows.noise is None else " beyond the error bars"
        population = " with suspect rows" if self.outliers else ""
        rows: list[list[ex.Cell]] = [["Model", self._format_model_name()]]
        if len(self.names.inputs) == 1 and self._format_lengthscale(0):
            rows.append([f"Length scale of {self.names.inputs[0]}", self._format_lengthscale(0)])
        rows += [
            [f"Prior sd ρ{scale}", fit.rho_],
            [f"Noise sd σ{qualifier}{scale}", fit.sigma_],
            ["Ridge λ", fit.lam_],
            ["Log marginal likelihood", f"{fit.log_marginal_likelihood_:,.3f}".replace("-", "−")],
            [f"Leave-one-out RMSE{population}, tuning held fixed", fit.loo_rmse_],
            ["Effective dimension", fit.effective_dimension_],
            ["Decay exponent α", f"{power_law.exponent:.2f}" if power_law else "not estimated"],
        ]
        if self.assessment.is_calibrated:
            factor = self.assessment.compute_multiplier(LEVEL) / compute_normal_multiplier(LEVEL)
            rows.append([f"Calibration of the {LEVEL:.0%} intervals", f"× {format_number(factor)}"])
        return ex.Table(caption="The model in use.", header=["Quantity", "Value"], rows=rows)

    def to_json(self) -> dict[str, object]:
        fit, power_law = self.fit, estimate_decay(self.fit)
        keys = ["cv_rmse", "cv_coverage", "cv_scope", "rho", "sigma", "lam", "loo_rmse"]
        keys += ["log_marginal_likelihood", "effective_dimension", "approximations"]
        keys += ["cv_rmse_without_outliers", "cv_rmse_by_scope"]
        covered = compute_coverage(self.assessment)._asdict() if self.validated else {}
        return {key: getattr(fit, f"{key}_") for key in keys} | {
            "outliers": [outlier._asdict() for outlier in self.outliers],
            "line_rmse": self.baselines.line,
            "mean_rmse": self.baselines.mean,
            "importance": dict(zip(self.names.inputs, fit.importances_.tolist(), strict=True)),
            "kernel": self.assessment.fit.model.fixed.kernel,
            "input_transforms": fit.input_transforms_,
            "period": fit.period_,
            "period_input": fit.period_input_,
            "lengthscale": None
            if fit.lengthscale_ is None
            else np.ravel(fit.lengthscale_).tolist(),
            "decay_exponent": power_law and power_law.exponent,
            "coverage": pd.DataFrame(covered).to_dict("records"),
        }

    def _describe_selection(self) -> list[str]:
        """Return a note that lists how the selected model differs from the default, if it does."""
        given, selected = self.assessment.fit.specification, self.assessment.fit.model
        inputs, cycle = self.names.inputs, selected.design.cycle
        choices = [f"a log scale for {inputs[j]!r}" for j in selected.design.log_floors]
        if cycle and not given.design.cycle:
            unit = " days" if inputs[cycle.column] in self.names.dated else ""
            choices.append(f"a period of {cycle.period:.4g}{unit} in {inputs[cycle.column]!r}")
        is_curve = not is_linear(selected, self.assessment.fit.params)
        if is_curve and selected.fixed.kernel is not given.fixed.kernel:
            choices.append(f"the kernel {selected.fixed.kernel}")
        return (
            [f"Selected by marginal likelihood and leave-one-out error: {', '.join(choices)}."]
            if choices
            else []
        )

    def _format_model_name(self) -> str:
        model, params = self.assessment.fit.model, self.assessment.fit.params
        parts = [str(model.fixed.kernel)]
        if is_linear(model, params):
            parts = ["a straight line, as no curve did better"]
        elif model.design.trend:
            parts.append("trend")
        if model.design.cycle:
            parts.append(f"cycle of {model.design.cycle.period:.5g}")
        if any(model.design.level_counts.values()):
            parts.append("categories")
        return " + ".join(parts)

    def _format_lengthscale(self, column: int) -> str:
        """Return the lengthscale of `column` as text, or the reason that it has none."""
        model = self.assessment.fit.model
        design = model.design
        if column in design.level_counts:
            return "category" if design.level_counts[column] else "left out"
        if self.fit.lengthscale_ is None:
            return ""
        numeric = [j for j in range(len(design.column_means)) if j not in design.level_counts]
        length = np.broadcast_to(self.fit.lengthscale_, len(numeric))[numeric.index(column)]
        if model.fixed.tunes_lengths and length > _MAX_SHOWN_LENGTH * design.column_sds[column]:
            return "beyond the data"
        if column in design.log_floors:
            return f"{format_number(length / np.log(10))} decades"
        return format_number(length) + (
            " days" if self.names.inputs[column] in self.names.dated else ""
        )
