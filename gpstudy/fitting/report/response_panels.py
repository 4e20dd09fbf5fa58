"""Panels of the fitted response against each important input, with its band and the data."""

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.fitting.data.rows import subsample_indices
from gpstudy.fitting.report.fit_summary import FitSummary
from gpstudy.fitting.validation import LEVEL
from gpstudy.reporting import exhibits as ex

_MAX_PANELS = 6
_MIN_IMPORTANCE = 0.05
# These budgets are shared by all panels.
_MAX_POINTS = 3000
_CURVE_POINTS = 600
_MAX_LEVELS = 12


def build_response_chart(summary: FitSummary) -> ex.Chart | None:
    """Return one panel per important input, with the other inputs at their typical values."""
    rows, design = summary.assessment.fit.rows, summary.assessment.fit.model.design
    importances = summary.fit.importances_
    ranked = [int(j) for j in np.argsort(-importances, kind="stable") if np.ptp(rows.X[:, j]) > 0][
        :_MAX_PANELS
    ]
    columns = ranked[:1] + [j for j in ranked[1:] if importances[j] >= _MIN_IMPORTANCE]
    if not columns:
        return None
    typical = np.quantile(rows.X, 0.5, axis=0, method="lower")
    for column in design.level_counts:
        typical[column] = np.bincount(rows.X[:, column].astype(int)).argmax()
    caption = f"The fit and its {LEVEL:.0%} interval for a new row."
    if len(importances) > 1:
        caption += (
            " The other inputs are at their medians or most common levels, and each row is shifted "
            "by the fitted effect of moving it there."
        )
    if len(rows) > _MAX_POINTS // len(columns):
        caption += f" {_MAX_POINTS // len(columns):,} random rows are shown."
    if summary.outliers:
        caption += " Suspect rows are not shown."
    panels = [_build_panel(summary, typical, column, len(columns)) for column in columns]
    return ex.Chart(caption=caption, panels=panels)


def _build_panel(summary: FitSummary, typical: Array, column: int, panel_count: int) -> ex.Panel:
    fit, scale, name = (
        summary.assessment.fit,
        summary.assessment.scale,
        summary.names.inputs[column],
    )

    def build_inputs(values: Array) -> Array:
        X = np.tile(typical, (len(values), 1))
        X[:, column] = values
        return X

    rows = fit.rows.take(subsample_indices(len(fit.rows), _MAX_POINTS // panel_count))
    x = rows.X[:, column]
    shift = fit.posterior.predict_mean(build_inputs(x)) - fit.posterior.predict_mean(rows.X)
    y = scale.inverse_transform(rows.y + shift)

    levels = summary.fit.encoding_.levels.get(column)
    is_logarithmic = column in fit.model.design.log_floors
    if levels is not None:
        counts = np.bincount(x.astype(int))[: len(levels)]
        grid = np.sort(np.argsort(-counts, kind="stable")[:_MAX_LEVELS]).astype(float)
    else:
        values = fit.rows.X[:, column]
        spacing, low = (
            (np.geomspace, values[values > 0].min())
            if is_logarithmic
            else (np.linspace, values.min())
        )
        grid = spacing(low, values.max(), _CURVE_POINTS // panel_count)
    mean = scale.inverse_transform(fit.posterior.predict_mean(build_inputs(grid)))
    lower, upper = summary.fit.scopes_.predict_interval(build_inputs(grid), LEVEL)

    if levels is None:
        series = [
            ex.points(x, y, "Rows", None),
            ex.band(grid, lower, upper, f"{LEVEL:.0%} interval"),
            ex.line(grid, mean, "Fit"),
        ]
    else:
        is_shown = np.isin(x, grid)
        bounds = {"low": lower.tolist(), "high": upper.tolist()}
        series = [
            ex.points(np.searchsorted(grid, x[is_shown]), y[is_shown], "Rows", None),
            ex.points(np.arange(len(grid)), mean, "Fit").model_copy(update=bounds),
        ]
    return ex.Panel(
        title=f"Response to {name}",
        x_label=name,
        y_label=summary.names.target,
        series=series,
        log="x" if is_logarithmic else "",
        x_is_date=name in summary.names.dated and not is_logarithmic,
        x_names=[] if levels is None else [str(levels[int(code)]) for code in grid],
    )
