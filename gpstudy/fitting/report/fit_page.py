"""The report page of a fitted `KernelRidge`."""

import numpy as np

from gpstudy.fitting.data.rows import subsample_indices
from gpstudy.fitting.estimator import KernelRidge
from gpstudy.fitting.report.fit_summary import (
    FitSummary,
    compute_coverage,
    compute_coverage_by_prediction,
    estimate_decay,
)
from gpstudy.fitting.report.response_panels import build_response_chart
from gpstudy.fitting.validation import LEVEL
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Figure, Report, Section

_MAX_POINTS = 3000


def build_fit_report(summary: FitSummary) -> Report:
    fit, names = summary.fit, summary.names
    sections = []
    if response := build_response_chart(summary):
        sections.append(Section("response", "The response", [Figure.from_chart(response)]))
    if summary.outliers:
        sections.append(Section("outliers", "Suspect rows", [summary.build_outliers_table()]))
    if errors := summary.build_errors_table():
        caption = "Observed values and predictions."
        if len(summary.assessment.errors) > _MAX_POINTS:
            caption += f" {_MAX_POINTS:,} random rows are shown."
        chart = ex.Chart(caption=caption, panels=[_build_held_out_panel(summary)])
        sections.append(Section("fit", "The fit", [Figure.from_chart(chart), errors]))
    if len(names.inputs) > 1:
        sections.append(Section("inputs", "The inputs", [summary.build_inputs_table()]))
    if summary.validated:
        sections.append(Section("intervals", "The intervals", [_build_coverage_figure(summary)]))
    ridge = ex.Chart(
        caption="A long series is solved without a spectrum.", panels=[_build_ridge_panel(fit)]
    )
    if fit.eigenvalues_.size:
        # A very large table has one ridge, which makes no curve.
        ridge_panels = ridge.panels if len(fit.ridges_) > 1 else []
        ridge = ex.Chart(
            caption="Eigenvalues above the ridge are learned, and those below it are not yet. The "
            "faster they decay, the faster more data brings the error down.",
            panels=[*ridge_panels, _build_spectrum_panel(fit)],
        )
    sections.append(
        Section("ridge", "The model", [summary.build_model_table(), Figure.from_chart(ridge)])
    )
    title = f"Kernel ridge regression of {names.target}"
    return Report(title, summary.format_headline(), sections, notes=summary.collect_notes())


def _build_held_out_panel(summary: FitSummary) -> ex.Panel:
    assessment = summary.assessment
    assert assessment.held_out is not None
    shown = subsample_indices(len(assessment.errors), _MAX_POINTS)
    y = assessment.scale.inverse_transform(
        assessment.fit.rows.y[assessment.held_out.indices[shown]]
    )
    limits = [y.min(), y.max()]
    logarithmic = assessment.scale.logarithmic and not assessment.scale.shift
    return ex.Panel(
        title="Held-out rows",
        x_label="Cross-validated prediction",
        y_label=summary.names.target,
        series=[
            ex.points(y - assessment.errors[shown], y, "Rows"),
            ex.line(limits, limits, "Perfect", None),
        ],
        log="xy" if logarithmic else "",
    )


def _build_coverage_figure(summary: FitSummary) -> Figure:
    nominal, observed, low, high = 100 * np.array(compute_coverage(summary.assessment))
    by_level = ex.Panel(
        title="At each level",
        x_label="Nominal coverage (%)",
        y_label="Held-out rows inside (%)",
        series=[
            ex.band(nominal, low, high, "Range due to chance", None),
            ex.dashed(nominal, nominal, "", None),
            ex.points(nominal, observed, "Observed", 1),
        ],
    )
    nominal, observed, low, high = 100 * np.array(
        compute_coverage_by_prediction(summary.assessment)
    )
    percentiles = [0, 50, 100]
    by_prediction = ex.Panel(
        title=f"{LEVEL:.0%} intervals, by thirds",
        x_label="Percentile of the prediction",
        y_label="Held-out rows inside (%)",
        series=[
            ex.band(percentiles, low, high, "Range due to chance", None),
            ex.dashed(percentiles, nominal, "", None),
            ex.points(100 * np.array([1, 3, 5]) / 6, observed, "Observed", 1),
        ],
    )
    caption = "All parameters were given, so the intervals are that model's own."
    if summary.assessment.is_calibrated:
        caption = (
            "Each fold's intervals are calibrated on other folds. Their width follows any "
            "trend in the noise from low to high predictions."
        )
    return Figure.from_chart(ex.Chart(caption=caption, panels=[by_level, by_prediction]))


def _build_ridge_panel(fit: KernelRidge) -> ex.Panel:
    series = [ex.line(fit.ridges_, fit.loo_path_), ex.vertical(fit.lam_, "Ridge in use")]
    return ex.Panel(
        title="Error against the ridge",
        x_label="Ridge λ",
        y_label="Leave-one-out RMSE" + (" of the logarithm" if fit.log_y else ""),
        series=series,
        log="xy",
    )


def _build_spectrum_panel(fit: KernelRidge) -> ex.Panel:
    mu, power_law = fit.eigenvalues_[fit.eigenvalues_ > 0], estimate_decay(fit)
    series = [
        ex.line(np.arange(1, len(mu) + 1), mu, "Eigenvalues"),
        ex.horizontal(fit.lam_, "Ridge"),
    ]
    if power_law:
        limits = np.array([power_law.first, power_law.last], dtype=float)
        series.append(
            ex.dashed(
                limits,
                power_law.scale * limits**-power_law.exponent,
                f"α = {power_law.exponent:.2f}",
                1,
            )
        )
    return ex.Panel(
        title="Spectrum of K", x_label="Index j", y_label="Eigenvalue μ", series=series, log="xy"
    )
