"""The report section of each swept problem."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from gpstudy.maths.kernels.registry import get_kernel_parameters
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Block, Figure, Section
from gpstudy.reporting.text import format_count, format_number
from gpstudy.study.experiments.claim import Claim, SweepMetric
from gpstudy.study.experiments.risk_exhibits import (
    describe_f,
    format_error_label,
)
from gpstudy.study.report.rate_exhibits import build_rate_blocks
from gpstudy.study.report.summary import read_settings
from gpstudy.study.report.sweep_labels import (
    MAX_LINE_COUNT,
    Settings,
    format_setting_label,
    select_leading_claims,
    select_settings,
    select_spaced_indices,
)
from gpstudy.study.report.sweep_table import read_rates, read_sweeps

_MAX_CLAIM_COUNT = 3
# Without a `Claim.sweep_metric`, a sweep plots the first of these, or else a variable that varies.
_PREFERRED_VARIABLES = ("estimate", "risk", "error")
_AUTOMATIC_METRIC = SweepMetric("", "", is_error=False)
_STANDARD_ERROR_LABELS = {"test_input_se": "standard error from the test inputs", "mcse": "MCSE"}
_AXIS_LABELS = {
    "n": "Sample size n",
    "lam": "Ridge λ",
    "rho": "Prior scale ρ",
    "sigma": "Noise σ",
}
_MIN_LOG_AXIS_RATIO = 5


class SelectedMetric(NamedTuple):
    """A variable over the swept keys only. `choices` says how other dimensions were reduced."""

    values: xr.DataArray
    choices: list[str]


def build_sweep_sections(
    results: xr.DataTree, titles: Mapping[str, str], definitions: Mapping[str, Claim]
) -> list[Section]:
    """Return a section per swept problem.

    `titles` has all claims by name, and `definitions` has the built-in ones.
    """
    rates, all_settings = read_rates(results), read_settings(results)
    sections = []
    for index, (problem, claims) in enumerate(read_sweeps(results).items(), 1):
        keys = dict.fromkeys(str(dim) for data in claims.values() for dim in data.verdict.dims)
        keys.pop("model", None)
        settings = select_settings(all_settings, problem)
        leading = select_leading_claims(claims, definitions)
        others = {name: data for name, data in claims.items() if name not in leading}
        blocks: list[Block] = [*_build_claim_figures(leading, settings, titles, definitions)]
        if "n" in keys:
            blocks += build_rate_blocks(rates[rates.problem == problem], settings)
        blocks += _build_claim_figures(others, settings, titles, definitions)
        sections.append(Section(f"sweep-{index}", f"{problem}, over {', '.join(keys)}", blocks))
    return sections


def _build_claim_figures(
    claims: Mapping[str, xr.Dataset],
    settings: Settings,
    titles: Mapping[str, str],
    definitions: Mapping[str, Claim],
) -> list[Figure]:
    """Plot up to `_MAX_CLAIM_COUNT` claims, the user's first. With no metric, plot verdicts."""
    metrics = {
        name: claim.sweep_metric
        for name, claim in definitions.items()
        if name in claims and claim.sweep_metric
    }
    names = [name for name in claims if name not in definitions]
    names += sorted(metrics, key=lambda name: metrics[name].priority)
    names += [name for name, data in claims.items() if data.keys() & set(_PREFERRED_VARIABLES)]
    figures: list[Figure] = []
    for name in dict.fromkeys(names) or claims:
        if len(figures) == _MAX_CLAIM_COUNT:
            break
        metric = metrics.get(name, _AUTOMATIC_METRIC)
        if chart := _build_metric_chart(name, titles[name], claims[name], metric, settings):
            figures.append(Figure.from_chart(chart))
    if figures or not claims:
        return figures
    name, data = next(iter(claims.items()))
    passed = (data.verdict == "pass").where(data.verdict != "")
    panels = build_sweep_panels(passed, titles[name], "Passed (1) or not (0)")
    return [Figure.from_chart(ex.Chart(caption=f"The verdicts of {name}.", panels=panels))]


def _build_metric_chart(
    claim: str, title: str, data: xr.Dataset, metric: SweepMetric, settings: Settings
) -> ex.Chart | None:
    """Return the chart of `metric` over the swept keys, or None if `data` has nothing to plot."""
    ridges = [lam for setting in settings[:1] for lam in setting.get("lam") or []]
    candidates = data[[metric.variable, "verdict"]] if metric.variable in data else data
    if (selected := select_metric(candidates, ridges)) is None:
        return None
    variable = str(selected.values.name)
    y_label = metric.label or variable
    caption = ", ".join([f"The quantity “{variable}” of {claim}", *selected.choices]) + "."
    if metric.is_error:
        y_label = format_error_label(y_label, *settings)
        caption += f" {describe_f(*settings)}{_describe_standard_errors(data, variable, ridges)}"
    lines = None
    if metric.prediction in data:
        # Masking selects the prediction at the same coordinates as the measured value.
        prediction = data[metric.prediction].where(data[variable].notnull())
        predicted = select_metric(data[["verdict"]].assign(prediction=prediction), ridges)
        lines = predicted.values if predicted else None
        caption += " Points are measured, and lines are predicted."
    if unpassed_count := int(data.verdict.isin(["fail", "inconclusive"]).sum()):
        caption += f" The claim did not pass at {format_count(unpassed_count, 'setting')}."
    panels = build_sweep_panels(selected.values, title, y_label, lines)
    return ex.Chart(caption=caption, panels=panels)


def _describe_standard_errors(data: xr.Dataset, quantity: str, ridges: list[float]) -> str:
    """Return the largest relative standard errors of the test error `quantity` over a sweep."""
    if "test_input_se" not in data:
        return ""
    clauses = []
    for name, label in _STANDARD_ERROR_LABELS.items():
        if name not in data:
            continue
        relative = data[["verdict"]].assign(
            relative=data[name] / data[quantity].where(data[quantity] > 0)
        )
        if metric := select_metric(relative, ridges):
            clauses.append(
                f"the {label} is at most {format_number(100 * float(metric.values.max()), 2)}%"
            )
    return f" Relative to each value, {', and '.join(clauses)}." if clauses else ""


def select_metric(data: xr.Dataset, ridges: list[float]) -> SelectedMetric | None:
    """Select the variable of `data` to plot. The listed `ridges` count as a swept key."""
    numeric = [
        name
        for name, variable in data.data_vars.items()
        if variable.dtype.kind in "fiu" and variable.notnull().any()
    ]
    if not numeric:
        return None
    varying = [name for name in numeric if data[name].min() < data[name].max()]
    values = data[
        next((name for name in _PREFERRED_VARIABLES if name in numeric), (varying or numeric)[0])
    ]
    choices = []
    for dim in [str(dim) for dim in values.dims if dim not in data.verdict.dims]:
        if dim == "lam" and (listed := [lam for lam in values.lam.values if lam in ridges]):
            values = values.sel(lam=listed)
        elif values[dim].dtype.kind in "fiu":
            values, choice = _reduce_dimension(values, dim)
            choices.append(choice)
        else:
            # Prefer the error at new inputs to the in-sample error.
            label = "new" if "new" in list(values[dim].values) else values[dim].values[0]
            choices.append(f"for {dim} = {label}")
            values = values.sel({dim: label}, drop=True)
    return SelectedMetric(values.where(data.verdict != ""), choices)


def _reduce_dimension(values: xr.DataArray, dim: str) -> tuple[xr.DataArray, str]:
    """Select one label of `dim` per setting, and describe the choice.

    Each setting has its own ridges or sizes, and is NaN at those of other settings.
    """
    labels = values[dim].where(values.notnull())
    largest = labels.max(dim)
    options = {}
    if dim == "lam":  # Unless they are listed, the ridges end at 100λ*.
        options["at λ*"] = abs(100 * labels / largest - 1) < 1e-9
        if "sigma" in values.dims:  # At σ = 0, λ* is 0.
            options["at λ*"] = options["at λ*"] | ((labels == 0) & (values.sigma == 0))
    if dim.endswith("size") and "n" in values.dims:
        options["at the swept n"] = labels == values.n
    fallback = f"at the largest {dim.replace('_', ' ')}", labels == largest
    choice, selected = next(
        ((text, mask) for text, mask in options.items() if mask.any()), fallback
    )
    return values.where(selected).max(dim), choice


def build_sweep_panels(
    values: xr.DataArray, title: str, y_label: str, lines: xr.DataArray | None = None
) -> list[ex.Panel]:
    """Return a panel per numeric key, with a line per value of a second key.

    All other keys are fixed at their middle values. `lines` replace those that join `values`.
    """
    keys = [dim for dim in values.dims if values.sizes[dim] > 1] or list(values.dims[:1])
    categorical = [key for key in keys if values[key].dtype.kind not in "fiu"]
    numeric = [key for key in keys if key not in categorical]
    # Listed ridges become lines if possible, because each claim already plots against the ridge.
    x_keys = [key for key in numeric if key != "lam"] + categorical[1:] or keys[:1]
    # As a coordinate, the line follows every selection from `values`.
    values = values.assign_coords(_line=values if lines is None else lines)
    return [
        _build_panel(
            values,
            x,
            next((k for k in categorical + numeric[::-1] if k != x), None),
            title,
            y_label,
        )
        for x in x_keys
    ]


def _format_axis_label(key: str) -> str:
    labels = {name: parameter.label for name, parameter in get_kernel_parameters().items()}
    return (labels | _AXIS_LABELS).get(key, key.replace("_", " ").capitalize())


def _build_panel(
    values: xr.DataArray, x: Hashable, line_key: Hashable | None, title: str, y_label: str
) -> ex.Panel:
    fixed_values = {}
    for dim in [dim for dim in values.dims if dim not in (x, line_key)]:
        values = values.dropna(dim, how="all")
        middle = (values.sizes[dim] - 1) // 2
        fixed_values[dim] = values[dim].values[middle]
        values = values.isel({dim: middle})
    is_categorical = values[x].dtype.kind not in "fiu"
    positions = np.arange(values.sizes[x]) if is_categorical else values[x].values
    curves = {"": values}
    if line_key is not None:
        selected = values[line_key].values[
            select_spaced_indices(values.sizes[line_key], MAX_LINE_COUNT)
        ]
        curves = {
            format_setting_label({line_key: value}): values.sel({line_key: value})
            for value in selected
        }
    series = []
    for colour, (label, curve) in enumerate(curves.items()):
        series.append(ex.points(positions, curve, label, colour))
        if not is_categorical:
            series.append(ex.line(positions, curve["_line"], "", colour))
    log: Any = "x" if _is_log_scale_suitable(positions) and not is_categorical else ""
    log += "y" if _is_log_scale_suitable(values.values) else ""
    return ex.Panel(
        title=f"{title} ({format_setting_label(fixed_values)})" if fixed_values else title,
        x_label=_format_axis_label(str(x)),
        y_label=y_label,
        series=series,
        log=log,
        x_names=[str(name) for name in values[x].values] if is_categorical else [],
    )


def _is_log_scale_suitable(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and 0 < _MIN_LOG_AXIS_RATIO * finite.min() <= finite.max())
