"""The reports of `verify` and of the HSGP study."""

import numpy as np
import xarray as xr

from gpstudy.comparison.checks import get_verdict_rank
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import Marginals, sample_row_indices
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Block, Code, Figure, Report, Section, Text
from gpstudy.reporting.panels import build_posterior_panel
from gpstudy.reporting.text import format_number
from gpstudy.verification.options import format_value
from gpstudy.verification.result import Overlay, Part, Verification

_TITLES = {
    "prior": "The prior",
    "likelihood": "The likelihood",
    "posterior": "The posterior",
    "correlations": "The correlations",
    "predictions": "The predictions",
    "trace": "The trace",
}
_MAX_PLOTTED_INPUTS, _MAX_PLOTTED_HYPERPARAMETERS = 1000, 8


def build_parts_table(result: Verification) -> ex.Table:
    rows: list[list[ex.Cell]] = [
        [name, part.status, part.gap, part.note] for name, part in result.details.items()
    ]
    caption = (
        "A gap is the largest difference, in standard deviations. The tolerance is "
        f"{result.tolerance:g}, and for draws, that much beyond Monte Carlo error."
    )
    return ex.Table(caption=caption, header=["Part", "Result", "Gap", "Compared"], rows=rows)


def build_verification_report(result: Verification, subject: str = "the model") -> Report:
    overview: list[Block] = [Code(result.suggested_code)] if result.suggested_code else []
    overview += [build_parts_table(result), *_build_problem_blocks(result)]
    checked = {name: part for name, part in result.details.items() if part.status != "not checked"}
    sections = [Section("parts", "What was compared", overview)]
    for name in sorted(checked, key=lambda name: get_verdict_rank(checked[name].status)):
        if blocks := _build_figures(name, checked[name], result):
            title = f"{_TITLES[name]}: {checked[name].status}"
            sections.append(Section(name, title, blocks))
    title = f"Is {subject} the Gaussian process that you intend?"
    return Report(title, result.summary, sections, result.verdict)


def _build_problem_blocks(result: Verification) -> list[Block]:
    problem = result.problem
    noise = "no noise stated" if problem.sigma is None else "a σ per row"
    if isinstance(problem.sigma, float):
        noise = f"σ = {problem.sigma:.4g}"
    mean = "a mean function" if callable(problem.mean) else f"mean {problem.mean:.4g}"
    text = f"{problem.n:,} inputs, {problem.kernel}, ρ = {problem.rho:.4g}, {noise}, {mean}."
    if np.isfinite(result.implied_lam):
        text += (
            f" The ridge that comes closest to the model is {format_number(result.implied_lam, 4)}."
        )
    blocks: list[Block] = [Text(text, "Intended.")]
    if result.points:
        rows: list[list[ex.Cell]] = [
            [format_value(value) for value in point.values()] for point in result.points
        ]
        caption = "The points checked. The line above is for the first, each figure for the worst."
        blocks.append(ex.Table(caption=caption, header=list(result.points[0]), rows=rows))
    return blocks


def _build_figures(name: str, part: Part, result: Verification) -> list[Block]:
    panels = []
    if part.overlay is not None:
        panels += _build_overlay_panels(name, part.overlay)
    if part.pairs is not None:
        # The panel that shows the larger gap comes first.
        is_worst = np.ptp(part.pairs, axis=0).max() / 2 >= 0.99 * part.gap and part.status == "fail"
        panels.insert(0 if is_worst else len(panels), _build_correlation_panel(part.pairs))
    caption = part.note
    if name == "likelihood":
        caption += " The figure shows the distribution of each y given the others."
    if name == "trace":
        shown = list(result.hyperparameters.items())[:_MAX_PLOTTED_HYPERPARAMETERS]
        panels = [_build_hyperparameter_panel(label, *draws) for label, draws in shown]
        caption = "The trace's hyperparameters over the reference posterior."
    return [Figure.from_chart(ex.Chart(caption=caption, panels=panels))] if panels else []


def _build_overlay_panels(name: str, overlay: Overlay) -> list[ex.Panel]:
    differences = np.subtract(overlay.actual, overlay.exact) / overlay.exact.scale
    worst = np.argmax(np.nan_to_num(np.abs(differences)).max(axis=0))
    rows = np.union1d(sample_row_indices(len(overlay.X), _MAX_PLOTTED_INPUTS), [worst])
    X = overlay.X[rows]
    exact, actual = (
        Marginals(distribution.mean[rows], distribution.sd[rows])
        for distribution in (overlay.exact, overlay.actual)
    )
    y = None if overlay.y is None else overlay.y[rows]
    panel = build_posterior_panel("Mean and sd", X, y, exact, actual, "Found", "Intended")
    panel = panel.model_copy(update={"y_label": "y" if name == "likelihood" else "f"})
    order = np.argsort(X[:, 0] if X.shape[1] == 1 else exact.mean)
    x, series = panel.series[-1].x, []
    if np.isfinite(overlay.max_gap):
        edge = [overlay.max_gap] * 2
        series.append(ex.band([x[0], x[-1]], np.negative(edge), edge, "Allowed", None))
    for moment, label in enumerate(["Mean", "Sd"]):
        series.append(ex.points(x, differences[moment, rows][order], label, moment + 2))
    label = "Found − intended, in sds"
    return [
        panel,
        ex.Panel(title="Difference", x_label=panel.x_label, y_label=label, series=series),
    ]


def _build_correlation_panel(pairs: Array) -> ex.Panel:
    limits = [pairs.min(), pairs.max()]
    return ex.Panel(
        title="Correlations, for some pairs of inputs",
        x_label="Intended correlation",
        y_label="Found correlation",
        series=[ex.line(limits, limits, "Equal", None), ex.points(pairs[0], pairs[1], "A pair", 1)],
    )


def _build_hyperparameter_panel(label: str, trace_draws: Array, reference: Array) -> ex.Panel:
    limits = np.quantile(np.concatenate([trace_draws, reference]), [0.002, 0.998])
    is_wide = limits[0] > 0 and limits[1] > 20 * limits[0]
    edges = (np.geomspace if is_wide else np.linspace)(limits[0], limits[1], 31)
    steps = np.repeat(edges, 2)[1:-1]
    reference_heights, trace_heights = (
        np.repeat(np.histogram(x, edges)[0] / len(x), 2) for x in (reference, trace_draws)
    )
    return ex.Panel(
        title=label,
        x_label=label,
        y_label="Share of draws",
        series=[
            ex.band(steps, 0 * steps, reference_heights, "Reference", 0),
            ex.line(steps, trace_heights, "Trace", 1),
        ],
        log="x" if is_wide else "",
    )


def format_hsgp_headline(study: xr.Dataset) -> str:
    criterion = f"the tolerance of {study.attrs['tolerance']:g} posterior sds"
    if "m" not in study.attrs:
        return (
            f"No setting with up to {int(study.m.max()):,} basis functions per input meets "
            f"{criterion}. The posterior's smallest gap is {float(study.gap.min()):.3g}."
        )
    return (
        f"The smallest setting that meets {criterion} is m = {study.attrs['m']} basis functions "
        f"per input, with the boundary c = {study.attrs['c']:g}. The posterior's gap "
        f"is {study.attrs['gap']:.3g}."
    )


def build_hsgp_table(study: xr.Dataset) -> ex.Table:
    rows: list[list[ex.Cell]] = [
        [f"{c:g}", "–" if np.isnan(m) else int(m), float(gap)]
        for c, m, gap in zip(
            study.c.values, study.least_m.values, study.gap.min("m").values, strict=True
        )
    ]
    caption = "For each boundary, the fewest basis functions that pass every part, if any do."
    return ex.Table(caption=caption, header=["Boundary c", "Smallest m", "Smallest gap"], rows=rows)


def build_hsgp_report(study: xr.Dataset) -> Report:
    series = [
        (ex.line if index < 6 else ex.dashed)(study.m, study.gap.sel(c=c), f"c = {c:g}", index)
        for index, c in enumerate(study.c.values)
    ]
    panel = ex.Panel(
        title="HSGP against the exact posterior",
        x_label="Basis functions per input, m",
        y_label="Gap, in posterior sds",
        series=[*series, ex.horizontal(study.attrs["tolerance"], "Tolerance")],
        log="xy",
    )
    caption = (
        "A tight boundary leaves an error that no number of basis functions removes. A wide one "
        "needs more of them to reach the same detail."
    )
    blocks: list[Block] = [
        Figure.from_chart(ex.Chart(caption=caption, panels=[panel])),
        build_hsgp_table(study),
    ]
    return Report(
        "How large must HSGP be?",
        format_hsgp_headline(study),
        [Section("hsgp", "Basis functions and boundary", blocks)],
        "pass" if "m" in study.attrs else "fail",
    )
