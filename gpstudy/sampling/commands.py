"""`gpstudy sample`, and its page."""

import contextlib
import sys
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.core.hashing import compute_checksum
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting import terminal
from gpstudy.reporting.document import Block, Figure, Report, Section
from gpstudy.reporting.outputs import get_default_directory
from gpstudy.sampling.sample import sample_model
from gpstudy.simulation.loading import ModelFile

TRACE_FILE = "trace.nc"
# Larger variables, such as a GP's values, are only in the trace.
_MAX_VARIABLE_SIZE = 10
_MAX_PANELS = 12
_COLUMNS = {"mean": "Mean", "sd": "Sd", "ess_bulk": "Bulk ESS", "r_hat": "R-hat"}


def sample_script(
    script: Path, draws: int, chains: int, seed: int, out: Path | None, overwrite: bool
) -> int:
    """Sample the `model` of `script`, and return the exit status: 3 after a warning, or else 0."""
    file = ModelFile.find(script)
    fingerprint = compute_checksum(file.source, draws, chains, seed)
    out = out or get_default_directory(f"sample-{file.name}", fingerprint)
    output_directory = terminal.prepare_output_directory(out, overwrite, [script], TRACE_FILE)
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        model = vars(file.script).get("model")
        if not isinstance(model, pm.Model):
            raise InputError(f"{file.name}.py must define a pm.Model named model")
        # The headline repeats this warning.
        warnings.filterwarnings("ignore", "The draws may not represent")
        with file.wrap_user_code():
            trace = sample_model(model, draws, chains, seed)
    table = _build_summary_table(trace)
    report = _build_report(trace, table, file.name)
    content = bytes(trace.to_netcdf(engine="h5netcdf"))
    path = terminal.write_page(report, output_directory, [], {TRACE_FILE: content})
    notes = [f"Trace: {out / TRACE_FILE}"]
    terminal.print_summary(notes, table, report.headline, report.verdict, path)
    return terminal.EXIT_STATUS[report.verdict or "pass"]


def _list_small_variables(trace: xr.DataTree) -> list[str]:
    variables = trace["posterior"].data_vars
    return [str(name) for name, x in variables.items() if x[0, 0].size <= _MAX_VARIABLE_SIZE]


def _build_summary_table(trace: xr.DataTree) -> ex.Table | None:
    if not (names := _list_small_variables(trace)):
        return None
    with np.errstate(all="ignore"):
        summary = az.summary(trace["posterior"].to_dataset()[names].astype(float), round_to="none")
    return ex.Table(
        caption=f"The variables with at most {_MAX_VARIABLE_SIZE} values.",
        header=["Variable", *_COLUMNS.values()],
        rows=[[str(name), *map(float, row)] for name, row in summary[list(_COLUMNS)].iterrows()],
    )


def _build_report(trace: xr.DataTree, table: ex.Table | None, name: str) -> Report:
    blocks: list[Block] = [] if table is None else [table]
    scalars = [x for x in trace["posterior"].data_vars.values() if x.ndim == 2]
    if panels := [_build_distribution_panel(x) for x in scalars[:_MAX_PANELS]]:
        caption = "Each chain's distribution of the scalar variables. The curves should coincide."
        blocks.append(Figure.from_chart(ex.Chart(caption=caption, panels=panels)))
    warning = trace.attrs["warning"]
    headline = f"Method: {trace.attrs['method']} ({trace.attrs['reason']}). {warning}".strip()
    sections = [Section("posterior", "Posterior", blocks)] if blocks else []
    return Report(f"Posterior of {name}", headline, sections, "inconclusive" if warning else "")


def _build_distribution_panel(draws: xr.DataArray) -> ex.Panel:
    levels, name = np.linspace(0.005, 0.995, 100), str(draws.name)
    series = [
        ex.line(np.quantile(chain, levels), levels, colour=index)
        for index, chain in enumerate(draws.values.astype(float))
    ]
    return ex.Panel(title=name, x_label=name, y_label="Cumulative probability", series=series)
