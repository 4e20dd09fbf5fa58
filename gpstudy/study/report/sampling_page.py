"""ArviZ's diagnostics for the traces of a study."""

from functools import partial

import arviz_stats
import numpy as np
import xarray as xr

from gpstudy.comparison.chains import MIN_DRAWS
from gpstudy.reporting import arviz_figures
from gpstudy.reporting.document import Block, Figure, Image, Section, Text
from gpstudy.reporting.exhibits import Cell, Estimate, Table

_MAX_TRACE_COUNT = 40
_SUMMARY_INPUT_COUNT = 5


def build_sampling_section(results: xr.DataTree) -> Section:
    blocks: list[Block] = [
        Text(
            "Each trace is in results.nc, under traces/. A model with nothing for NUTS to sample, "
            "such as marginal, is drawn from its conditional, and so has no energy."
        )
    ]
    rows: list[list[Cell]] = []
    plottable = []
    for name, trace in list(results["traces"].children.items())[:_MAX_TRACE_COUNT]:
        f = trace["posterior"].to_dataset().f
        if f.sizes["draw"] < MIN_DRAWS or not np.isfinite(f).all() or not f.std("draw").any():
            blocks.append(Text(f"The trace {name} is too short, or too stuck, to diagnose."))
            continue
        input_indices = np.unique(np.linspace(0, f.shape[-1] - 1, _SUMMARY_INPUT_COUNT).astype(int))
        with np.errstate(all="ignore"):
            summary = arviz_stats.summary(f[..., input_indices].to_dataset(), round_to="none")
        index = int(np.argmin(summary.ess_bulk.to_numpy()))
        row = summary.iloc[index]
        moments = [
            Estimate(value=row[moment], mcse=row[f"mcse_{moment}"]) for moment in ("mean", "sd")
        ]
        sizes = [f"{row[column]:,.0f}" for column in ("ess_bulk", "ess_tail")]
        rows.append([name, str(row.name), *moments, *sizes, f"{row.r_hat:.3f}"])
        if "sample_stats" in trace.children:
            plottable.append((row.ess_bulk, name, int(input_indices[index])))
    if rows:
        caption = (
            f"ArviZ's summary of each trace, at the lowest ESS among {_SUMMARY_INPUT_COUNT} "
            "evenly spaced inputs."
        )
        header = ["Trace", "Value", "Mean ± MCSE", "SD ± MCSE", "Bulk ESS", "Tail ESS", "R-hat"]
        blocks.append(Table(caption=caption, header=header, rows=rows))
    if plottable:
        for _, name, input_index in dict.fromkeys([plottable[0], min(plottable)]):
            blocks.append(
                _build_diagnostic_figure(name, results["traces"].children[name], input_index)
            )
    return Section("sampling", "Sampling", blocks)


def _build_diagnostic_figure(name: str, trace: xr.DataTree, input_index: int) -> Figure:
    value = xr.Dataset(
        {"f": trace["posterior"].to_dataset().f[..., input_index].reset_coords(drop=True)}
    )
    single_input_trace = xr.DataTree.from_dict(
        {"posterior": value, "sample_stats": trace["sample_stats"].to_dataset()}
    )
    plots = {
        f"Ranks of f[{input_index}]": arviz_figures.plot_ranks,
        f"ESS of f[{input_index}]": arviz_figures.plot_ess,
        "Energy": arviz_figures.plot_energy,
    }
    if value.sizes["chain"] == 1:
        del plots[f"Ranks of f[{input_index}]"]
    return Figure(
        f"ArviZ's diagnostics for {name}. Each chain's ranks should stay near zero, the "
        "ESS above the line at 400, and the two energy densities should be about as wide.",
        [
            Image(f"{title}, for {name}.", partial(plot, title, single_input_trace))
            for title, plot in plots.items()
        ],
    )
