"""Drawing panels with matplotlib, in one style."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpstudy.reporting.exhibits import Panel, Series
from gpstudy.reporting.text import escape_control_characters, format_power_of_ten

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
GREY = "#595959"
PANEL_INCHES = (4.7, 3.7)
_MARKERS = "os^Dv*"
_DASHES = {"line": "-", "dashed": "--", "dotted": ":"}
_MAX_VECTOR_POINTS = 800
_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={PALETTE})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.formatter.useoffset": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "grid.color": "#ececec",
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "legend.fontsize": 9,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.6,
    "text.parse_math": False,
    "text.usetex": False,
    # The browser renders the text, so column names can be in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "gpstudy",
    # Embed TrueType fonts, because publishers reject the default Type 3.
    "pdf.fonttype": 42,
}

# The gap below the smallest positive value, as a fraction of the logarithmic range.
_ZERO_GAP_FRACTION = 0.18
_MIN_RANGE_RATIO = 10.0


class _ZeroTick(NamedTuple):
    """The tick for nonpositive values on a logarithmic axis, in data coordinates.

    The values are drawn as hollow markers at `position`, beyond a line at `separator`. No curve or
    band connects to them, because the distance to that tick has no meaning.
    """

    position: float
    separator: float
    label: str


@contextlib.contextmanager
def apply_style() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def draw_panels(panels: list[Panel], columns: int = 2) -> Figure:
    """Draw `panels` as one figure, with up to `columns` panels per row."""
    columns = min(len(panels), columns)
    rows, (width, height) = math.ceil(len(panels) / columns), PANEL_INCHES
    with apply_style():
        figure = Figure((width * columns, height * rows), layout="constrained")
        subfigures = np.ravel(np.array(figure.subfigures(rows, columns), dtype=object))
        for subfigure, panel in zip(subfigures, panels, strict=False):
            axes = subfigure.subplots()
            _draw_panel(axes, panel)
            add_legend(subfigure, axes)
    return figure


def render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with apply_style():
        if layout_engine := figure.get_layout_engine():
            # With a layout engine, `savefig` draws the figure twice.
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def render_pdf(figure: Figure) -> bytes:
    """Return `figure` as a reproducible PDF, with no rasterized artists."""
    for artist in figure.findobj(lambda artist: artist.get_rasterized()):
        artist.set_rasterized(False)
    buffer = io.BytesIO()
    with apply_style():
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


def label_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set_title(
        textwrap.fill(
            escape_control_characters(title).replace(" = ", "\u00a0=\u00a0"), 40, max_lines=3
        )
    )
    axes.set_xlabel(textwrap.fill(escape_control_characters(x_label), 50, max_lines=2))
    axes.set_ylabel(textwrap.fill(escape_control_characters(y_label), 36, max_lines=2))


def add_legend(figure: Any, axes: Axes) -> None:
    """Add the legend of `axes` to `figure` below the axes, where it covers no data."""
    handles, labels = axes.get_legend_handles_labels()
    if labels:
        labels = [textwrap.fill(label.strip(), 50, max_lines=2) for label in labels]
        columns = min(len(labels), max(1, 68 // (max(map(len, labels)) + 7)))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    zero_ticks = {"x": _find_zero_tick(panel, "x"), "y": _find_zero_tick(panel, "y")}
    for series in panel.series:
        _draw_series(axes, _extract_nonpositive(axes, series, zero_ticks))
    label_axes(axes, panel.title, panel.x_label, panel.y_label)
    for name, axis, data in (
        ("x", axes.xaxis, axes.dataLim.intervalx),
        ("y", axes.yaxis, axes.dataLim.intervaly),
    ):
        if name in panel.log and data[1] > 0:
            axes.set(**{f"{name}scale": "log"})
            _set_log_ticks(axis)
            if zero_tick := zero_ticks[name]:
                _add_zero_tick(axis, zero_tick)
        else:
            axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    if panel.x_names:
        names = [
            textwrap.fill(escape_control_characters(name), 14, max_lines=2)
            for name in panel.x_names
        ]
        axes.set_xticks(range(len(names)), names, rotation=45 if len(names) > 4 else 0)
        axes.set_xlim(-0.5, len(names) - 0.5)
    if panel.x_is_date:
        locator = dates.AutoDateLocator(maxticks=7)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def _get_colour(series: Series) -> str:
    return GREY if series.colour is None else PALETTE[series.colour % len(PALETTE)]


def _get_marker(series: Series) -> str:
    return _MARKERS[(series.colour or 0) % len(_MARKERS)]


def _find_zero_tick(panel: Panel, axis_name: Literal["x", "y"]) -> _ZeroTick | None:
    """Return the axis's tick for nonpositive values, or None if it needs none.

    The end of a band or error bar needs none: it extends to the edge of the axes.
    """
    if axis_name not in panel.log:
        return None
    values = np.array([value for series in panel.series for value in getattr(series, axis_name)])
    nonpositive = values[values <= 0]
    if axis_name == "y":
        ends = [value for series in panel.series for value in series.low + series.high]
        values = np.append(values, ends)
    positive = values[(values > 0) & np.isfinite(values)]
    if not (nonpositive.size and positive.size):
        return None
    low, high = float(positive.min()), float(positive.max())
    gap = max(
        high**_ZERO_GAP_FRACTION / low**_ZERO_GAP_FRACTION, _MIN_RANGE_RATIO**_ZERO_GAP_FRACTION
    )
    return _ZeroTick(low / gap, low / gap**0.5, "≤ 0" if nonpositive.any() else "0")


def _extract_nonpositive(
    axes: Axes, series: Series, zero_ticks: dict[str, _ZeroTick | None]
) -> Series:
    """Draw the points of `series` that belong at a zero tick, and return the rest of it."""
    coordinates = {"x": np.array(series.x), "y": np.array(series.y)}
    is_moved = np.zeros(max(len(series.x), len(series.y)), bool)
    for name, values in coordinates.items():
        if (zero_tick := zero_ticks[name]) and values.size:
            is_moved |= values <= 0
            values[values <= 0] = zero_tick.position
    if not is_moved.any():
        return series
    x, y = coordinates["x"], coordinates["y"]
    if series.style in ("vertical", "horizontal"):
        return series.model_copy(update={"x": x.tolist(), "y": y.tolist()})
    # A curve or band cannot show a point that has no neighbour left.
    is_gap = np.pad(is_moved, 1, constant_values=True)
    is_isolated = is_gap[:-2] & is_gap[2:] & ~is_moved & (series.style != "points")
    is_separate, colour = is_moved | is_isolated, _get_colour(series)
    if series.low:
        ends = np.array([series.low, series.high])[:, is_separate]
        width, alpha = (6, 0.2) if series.style == "band" else (1, 1)
        axes.vlines(x[is_separate], *ends, color=colour, lw=width, alpha=alpha)
    if series.y:
        marker = _get_marker(series)
        style: Any = {"color": colour, "ms": 6, "rasterized": len(x) > _MAX_VECTOR_POINTS}
        axes.plot(x[is_moved], y[is_moved], marker, mfc="none", **style)
        axes.plot(x[is_isolated], y[is_isolated], marker, mew=0, **style)
    return series.model_copy(update={"x": np.where(is_moved, np.nan, x).tolist()})


def _add_zero_tick(axis: Any, zero_tick: _ZeroTick) -> None:
    """Replace the ticks below the separator with the one for nonpositive values."""
    _, high = axis.get_view_interval()
    ticks = [tick for tick in axis.get_majorticklocs() if zero_tick.separator < tick <= high]
    labels = axis.get_major_formatter().format_ticks(ticks)
    axis.set_ticks([zero_tick.position, *ticks], [zero_tick.label, *labels])
    draw_line = axis.axes.axvline if axis.axis_name == "x" else axis.axes.axhline
    draw_line(zero_tick.separator, color=GREY, lw=0.8)


def _draw_series(axes: Axes, series: Series) -> None:
    # matplotlib leaves a label that starts with an underscore out of the legend.
    label = f" {escape_control_characters(series.label)}" if series.label else None
    is_rasterized = len(series.x) > _MAX_VECTOR_POINTS
    style: Any = {"color": _get_colour(series), "label": label}
    match series.style:
        case "band":
            axes.fill_between(
                series.x,
                series.low,
                series.high,
                alpha=0.2,
                lw=0,
                rasterized=is_rasterized,
                **style,
            )
        case "vertical":
            axes.axvline(series.x[0], ls="-.", lw=1, **style)
        case "horizontal":
            axes.axhline(series.y[0], ls=(0, (4, 3)), lw=1, **style)
        case "points":
            is_dense = len(series.x) > 60
            marker_style: Any = {
                "ms": 3 if is_dense else 4.5,
                "alpha": 0.55 if is_dense else 1,
                "mew": 0,
            }
            axes.plot(
                series.x,
                series.y,
                _get_marker(series),
                rasterized=is_rasterized,
                **marker_style,
                **style,
            )
            if series.low:
                axes.vlines(series.x, series.low, series.high, color=style["color"], lw=1)
        case _:
            axes.plot(
                series.x, series.y, ls=_DASHES[series.style], rasterized=is_rasterized, **style
            )


def _set_log_ticks(axis: Any) -> None:
    """Set ticks that suit the range of `axis`, with plain-text labels because mathtext is off."""
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    if decades < 1:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if decades < 2 else (1,), numticks=8)
        )
    is_decimal = low > 5e-4 and high < 2e5

    def format_tick(value: float, position: int) -> str:
        if is_decimal or value <= 0:
            return f"{value:,g}"
        mantissa, exponent = f"{value:.2e}".split("e")
        factor = "" if float(mantissa) == 1 else f"{float(mantissa):g}×"
        return factor + format_power_of_ten(int(exponent))

    axis.set_major_formatter(format_tick)
    axis.set_minor_locator(ticker.NullLocator())
