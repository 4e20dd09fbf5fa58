"""ArviZ plots in the report's style, one panel each, and the ECDF band that ArviZ lacks.

ArviZ and matplotlib are imported only while drawing, so a failed import loses only the figures.
"""

import warnings
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import stats

from gpstudy.core.validation import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BISECTION_STEPS = 10
_MAX_INTERVAL_COUNT = 32  # The grid has about one value per interval: P(count > 32) < 1e-26.


def plot_calibration(title: str, ranks: list[float]) -> "Figure":
    """Plot the ECDF of scaled `ranks` minus the uniform CDF, with a simultaneous band."""
    from gpstudy.reporting.figures import GREY

    tree = xr.DataTree.from_dict({"prior_sbc": xr.Dataset({"rank": (("chain", "draw"), [ranks])})})
    labels = (title, "Scaled rank", "ECDF − uniform")
    figure = _draw_plot(
        "plot_ecdf_pit", tree, labels, visuals={"suspicious_points": False, "p_value_text": False}
    )
    x, lower, upper = compute_ecdf_band(len(ranks))  # ArviZ's public API has no such band.
    figure.axes[0].fill_between(x, lower - x, upper - x, color=GREY, alpha=0.2, lw=0)
    figure.axes[0].autoscale(axis="y")
    return figure


def plot_ranks(title: str, trace: xr.DataTree) -> "Figure":
    """Plot each chain's ranks among all chains, for a `trace` of one variable."""
    labels = (title, "Scaled rank", "ECDF − uniform, by chain")
    return _draw_plot("plot_rank", trace, labels, visuals={"remove_axis": False})


def plot_ess(title: str, trace: xr.DataTree) -> "Figure":
    labels = (title, "Quantile", "Effective sample size")
    return _draw_plot("plot_ess", trace, labels, kind="quantile", n_points=15)


def plot_energy(title: str, trace: xr.DataTree) -> "Figure":
    labels = (title, "Energy, centred", "Density")
    return _draw_plot(
        "plot_energy",
        trace,
        labels,
        show_bfmi=False,
        visuals={"legend": False, "remove_axis": False},
    )


def plot_losses(title: str, x_label: str, losses: xr.Dataset, exact: float) -> "Figure":
    """Plot the density, mean and 89% interval of one variable, and the `exact` mean."""
    from gpstudy.reporting.figures import GREY, PALETTE, add_legend, apply_style

    visuals = {
        "point_estimate_text": False,
        "remove_axis": False,
        "dist": {"label": "Simulated"},
        "credible_interval": {"label": "89% of replicates", "color": GREY},
        "point_estimate": {"label": "Simulated mean", "color": PALETTE[0]},
    }
    tree = xr.DataTree.from_dict({"posterior": losses})
    options = {"kind": "kde", "point_estimate": "mean", "ci_kind": "eti", "ci_prob": 0.89}
    figure = _draw_plot("plot_dist", tree, (title, x_label, "Density"), visuals=visuals, **options)
    with apply_style():
        figure.axes[0].axvline(exact, color=PALETTE[1], ls="--", label="Formula")
        add_legend(figure, figure.axes[0])
    return figure


def _draw_plot(
    plot_name: str, tree: xr.DataTree, labels: tuple[str, str, str], **options: Any
) -> "Figure":
    import arviz as az
    import matplotlib.pyplot as plt

    from gpstudy.reporting.figures import PANEL_INCHES, add_legend, apply_style, label_axes

    plot = getattr(az, plot_name)
    with apply_style(), plt.ioff(), warnings.catch_warnings(), np.errstate(all="ignore"):
        # ArviZ 1.3 calls xarray methods that are deprecated.
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
        size = {"figsize": PANEL_INCHES, "layout": "constrained"}
        figure: Figure = (
            plot(tree, backend="matplotlib", figure_kwargs=size, **options).viz["figure"].item()
        )
        plt.close(figure)
        axes = figure.axes[0]
        label_axes(axes, *labels)
        if plot_name == "plot_energy":
            for curve, name in zip(axes.lines, ["Marginal", "Transition"], strict=False):
                curve.set_label(name)
            add_legend(figure, axes)
    return figure


@cache
def compute_ecdf_band(sample_size: int, probability: float = 0.99) -> tuple[Array, Array, Array]:
    """Return `x`, `lower` and `upper`, with P(lower <= ECDF(x) <= upper for all x) >= probability.

    `x` is `sample_size` equally spaced points from 0 to 1, where ArviZ evaluates the ECDF. The band
    is a central binomial interval at each point. The pointwise level is bisected until the exact
    simultaneous coverage reaches `probability`.
    """
    x = np.linspace(0, 1, max(sample_size, 2))
    invalid_level = 1 - probability
    valid_level = invalid_level / len(x)  # Bonferroni's bound.
    for _ in range(_BISECTION_STEPS):
        level = np.sqrt(valid_level * invalid_level)
        if _compute_coverage(sample_size, *_compute_bounds(sample_size, x, level)) >= probability:
            valid_level = level
        else:
            invalid_level = level
    lower, upper = _compute_bounds(sample_size, x, valid_level)
    return x, lower / sample_size, upper / sample_size


def _compute_bounds(sample_size: int, x: Array, level: float) -> tuple[Array, Array]:
    """Return the central 1 - `level` interval of the count of values below each `x`."""
    lower, upper = stats.binom.interval(1 - level, sample_size, x)
    return lower, upper


def _compute_coverage(sample_size: int, lower: Array, upper: Array) -> float:
    """Return the probability that the cumulative counts on the grid are all within the bounds.

    A uniform sample is a Poisson process conditioned on its total count, so each interval of the
    grid adds an independent Poisson count.
    """
    increment = stats.poisson.pmf(
        np.arange(_MAX_INTERVAL_COUNT + 1), sample_size / (len(lower) - 1)
    )
    count_pmf, first_count = np.ones(1), 0
    for low, high in zip(lower[1:].astype(int), upper[1:].astype(int), strict=True):
        count_pmf = np.convolve(count_pmf, increment)[low - first_count : high - first_count + 1]
        first_count = low
    return float(count_pmf[-1] / stats.poisson.pmf(sample_size, sample_size))
