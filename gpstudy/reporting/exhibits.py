"""Figures and tables as plain data, so that stored results contain all that their report shows."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Series(_FrozenModel):
    """One data series of a panel. `low` and `high` are a band's edges, or the ends of error bars.

    `colour` indexes the report's palette, and None is grey.
    """

    style: Literal["line", "dashed", "dotted", "points", "band", "vertical", "horizontal"]
    label: str = ""
    colour: int | None = None
    x: list[float] = []
    y: list[float] = []
    low: list[float] = []
    high: list[float] = []


class Panel(_FrozenModel):
    """One pair of axes. `log` names the logarithmic ones. `x_names` label x = 0, 1, 2 …"""

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    log: Literal["", "x", "y", "xy"] = ""
    x_is_date: bool = False
    x_names: list[str] = []


class Chart(_FrozenModel):
    kind: Literal["chart"] = "chart"
    caption: str
    panels: list[Panel]


class Estimate(_FrozenModel):
    """A number to show with the digits that its Monte Carlo error supports."""

    value: float
    mcse: float


type Cell = str | int | float | Estimate


class Table(_FrozenModel):
    kind: Literal["table"] = "table"
    caption: str
    header: list[str]
    rows: list[list[Cell]]


class RankPlot(_FrozenModel):
    """Ranks scaled to [0, 1], by panel title, which should be uniform."""

    kind: Literal["ranks"] = "ranks"
    caption: str
    ranks: dict[str, list[float]]


type Exhibit = Annotated[Chart | Table | RankPlot, Field(discriminator="kind")]


class Chapter(_FrozenModel):
    """The report's content for one claim. `formulas` are LaTeX."""

    name: str
    title: str
    statement: str
    formulas: list[str] = []
    why: str = ""
    exhibits: list[Exhibit] = []


def line(x: ArrayLike, y: ArrayLike, label: str = "", colour: int | None = 0) -> Series:
    return Series(style="line", x=_to_floats(x), y=_to_floats(y), label=label, colour=colour)


def dashed(x: ArrayLike, y: ArrayLike, label: str = "", colour: int | None = 0) -> Series:
    return line(x, y, label, colour).model_copy(update={"style": "dashed"})


def dotted(x: ArrayLike, y: ArrayLike, label: str = "", colour: int | None = 0) -> Series:
    return line(x, y, label, colour).model_copy(update={"style": "dotted"})


def points(
    x: ArrayLike,
    y: ArrayLike,
    label: str = "",
    colour: int | None = 0,
    error: ArrayLike | None = None,
) -> Series:
    """Return a series of markers, with error bars of half-width `error`."""
    series = line(x, y, label, colour).model_copy(update={"style": "points"})
    if error is None:
        return series
    ends = {"low": _to_floats(np.subtract(y, error)), "high": _to_floats(np.add(y, error))}
    return series.model_copy(update=ends)


def band(
    x: ArrayLike, low: ArrayLike, high: ArrayLike, label: str = "", colour: int | None = 0
) -> Series:
    return Series(
        style="band",
        x=_to_floats(x),
        low=_to_floats(low),
        high=_to_floats(high),
        label=label,
        colour=colour,
    )


def vertical(x: float, label: str = "", colour: int | None = None) -> Series:
    return Series(style="vertical", x=[x], label=label, colour=colour)


def horizontal(y: float, label: str = "", colour: int | None = None) -> Series:
    return Series(style="horizontal", y=[y], label=label, colour=colour)


def _to_floats(values: ArrayLike) -> list[float]:
    return [float(value) for value in np.ravel(values)]
