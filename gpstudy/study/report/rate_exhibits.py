"""The finding, table and figure of the error's exponent in a sweep over n."""

import json
import math
from typing import Any

import pandas as pd
import xarray as xr

from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Block, Figure, Text
from gpstudy.reporting.text import format_count, format_decimals
from gpstudy.study.experiments.claim import Finding
from gpstudy.study.experiments.exponents import LEVEL
from gpstudy.study.experiments.risk_exhibits import (
    TEST_ERROR,
    build_size_panel,
    describe_f,
    format_error_label,
)
from gpstudy.study.report.summary import read_settings
from gpstudy.study.report.sweep_labels import (
    MAX_LINE_COUNT,
    Settings,
    format_setting_label,
    select_settings,
    select_spaced_indices,
)
from gpstudy.study.report.sweep_table import read_rates
from gpstudy.study.settings.values import DISTRIBUTIONS

_MAX_ROW_COUNT = 40


def build_rate_finding(results: xr.DataTree) -> Finding | None:
    """Return the exponent of the first curve of a sweep over n, or None if there is none."""
    rates = read_rates(results).dropna(subset="exponent")
    if rates.empty:
        return None
    rates = rates[rates.problem == rates.problem.iloc[0]]
    curve = next(iter(_group_curves(rates).values()))
    row = next(curve.itertuples())
    swept, settings = json.loads(row.swept), select_settings(read_settings(results), row.problem)
    label, own_settings = format_setting_label(swept), [setting | swept for setting in settings[:1]]
    text = (
        f"On “{row.problem}”{f' ({label})' if label else ''}, the mean test error against f had "
        f"the log-log slope {format_decimals(row.exponent)} from n = {curve.n.min():,} to "
        f"{curve.n.max():,} ({LEVEL:.0%} interval {_format_interval(row)}, from "
        f"{format_count(row.designs, 'draw')} of {_describe_redrawn(own_settings)}). "
    )
    if not math.isnan(row.late_exponent):
        early, late = format_decimals(row.early_exponent), format_decimals(row.late_exponent)
        text += f"The slope was {early} over the first half of that range, and {late} after. "
    if math.isnan(row.predicted_exponent):
        text += f"No exponent is predicted for this curve: {row.basis}. "
    else:
        text += f"The predicted limit for large n is {format_decimals(row.predicted_exponent)}. "
    text += describe_f(*own_settings)
    caption = "The mean test error at each n, which gets no verdict."
    return Finding("The rate", text, _build_rate_panel(rates, "The rate", settings), caption)


def build_rate_blocks(rates: pd.DataFrame, settings: Settings) -> list[Block]:
    if rates.empty:
        return [Text("These results hold no average over designs. Run the study again for one.")]
    notes = dict.fromkeys(note for note in rates.note if note)
    blocks: list[Block] = [Text(f"{note}.", "In the average over designs:") for note in notes]
    if rates.exponent.notna().any():
        blocks.append(_build_exponent_table(rates.dropna(subset="exponent"), settings))
    if rates.test_error.notna().any():
        blocks.append(_build_rate_figure(rates.dropna(subset="test_error"), settings))
    return blocks


def _group_curves(rates: pd.DataFrame) -> dict[str, pd.DataFrame]:
    grouped = rates.groupby("swept", sort=False)
    return {format_setting_label(json.loads(str(swept))): rows for swept, rows in grouped}


def _describe_redrawn(settings: Settings) -> str:
    """Return which inputs differ between draws. A grid and a table of test inputs are fixed."""
    redrawn = []
    if any(setting["inputs"] != "grid" for setting in settings):
        redrawn.append("training")
    if any(setting.get("test_inputs") in (None, *DISTRIBUTIONS) for setting in settings):
        redrawn.append("test")
    return f"{' and '.join(redrawn) or 'fixed'} inputs"


def _build_exponent_table(rates: pd.DataFrame, settings: Settings) -> ex.Table:
    curves = _group_curves(rates)
    shown = [list(curves)[i] for i in select_spaced_indices(len(curves), _MAX_ROW_COUNT)]
    caption = (
        f"The slope of the log test error against f in log n. {describe_f(*settings)} The "
        f"{LEVEL:.0%} interval is for the slope over these sizes, from repeated draws of "
        f"{_describe_redrawn(settings)}. A predicted exponent is a limit for large n, so the "
        "comparison gets no verdict."
    )
    if len(shown) < len(curves):
        caption += f" These are {len(shown)} of {len(curves)} curves; gs.sweep_table gives all."
    return ex.Table(
        caption=caption,
        header=["Curve", "Exponent", "Interval", "Predicted", "First half", "Second half", "Basis"],
        rows=[_build_exponent_row(label, next(curves[label].itertuples())) for label in shown],
    )


def _build_exponent_row(label: str, row: Any) -> list[ex.Cell]:
    predicted = (
        "none" if math.isnan(row.predicted_exponent) else format_decimals(row.predicted_exponent)
    )
    halves = [row.early_exponent, row.late_exponent]
    return [
        label or row.problem,
        format_decimals(row.exponent),
        _format_interval(row),
        predicted,
        *("–" if math.isnan(slope) else format_decimals(slope) for slope in halves),
        row.basis,
    ]


def _format_interval(row: Any) -> str:
    return f"{format_decimals(row.exponent_low)} to {format_decimals(row.exponent_high)}"


def _build_rate_figure(rates: pd.DataFrame, settings: Settings) -> Figure:
    curves = _group_curves(rates)
    caption = (
        f"The exact expected test error against f, averaged over {rates.designs.min():,} draws of "
        f"{_describe_redrawn(settings)}, at λ* unless a ridge is named. {describe_f(*settings)} "
        "Bars are ±2 MCSE over those draws."
    )
    if rates.predicted_exponent.notna().any():
        caption += " Dotted lines have the predicted slopes."
    if len(curves) > MAX_LINE_COUNT:
        caption += f" These are {MAX_LINE_COUNT} of {len(curves)} curves."
    chart = ex.Chart(
        caption=caption, panels=[_build_rate_panel(rates, "Averaged over designs", settings)]
    )
    return Figure.from_chart(chart)


def _build_rate_panel(rates: pd.DataFrame, title: str, settings: Settings) -> ex.Panel:
    curves = list(_group_curves(rates).items())
    series = []
    for colour, position in enumerate(select_spaced_indices(len(curves), MAX_LINE_COUNT)):
        label, curve = curves[position]
        n, error = curve.n.to_numpy(), curve.test_error.to_numpy()
        series.append(ex.points(n, error, label, colour, 2 * curve.test_error_mcse))
        series.append(ex.line(n, error, "", colour))
        predicted = curve.predicted_exponent.iloc[0]
        if not math.isnan(predicted):
            series.append(ex.dotted(n, error[-1] * (n / n[-1]) ** predicted, "", colour))
    if rates.predicted_exponent.notna().any():
        series.append(ex.dotted([], [], "Predicted slope", None))
    y_label = format_error_label(TEST_ERROR, *settings)
    return build_size_panel(title, y_label, series)
