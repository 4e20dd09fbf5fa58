"""`gpstudy fit` and `gpstudy plan`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpstudy.core.errors import InputError
from gpstudy.core.hashing import compute_checksum
from gpstudy.core.name_lookup import resolve_name
from gpstudy.fitting.estimator import KernelRidge
from gpstudy.fitting.options import ColumnRoles, ProblemOptions
from gpstudy.fitting.planning.plan import plan
from gpstudy.fitting.report.fit_page import build_fit_report
from gpstudy.fitting.report.fit_summary import ColumnNames, FitSummary
from gpstudy.fitting.report.plan_page import (
    build_plan_report,
    build_plan_table,
    convert_plan_to_json,
)
from gpstudy.maths.kernels.registry import RADIAL_KERNELS, TABLE_KERNELS, parse_assignments
from gpstudy.reporting import terminal
from gpstudy.reporting.outputs import PREDICTIONS_FILE, get_default_directory
from gpstudy.reporting.text import escape_spreadsheet_text
from gpstudy.tables.categories import format_labels
from gpstudy.tables.names import MissingColumnError, normalize_name
from gpstudy.tables.table import Table


class Predictions(NamedTuple):
    """The text of predictions.csv. `columns` maps each output's default name to its name there."""

    csv: str
    columns: dict[str, str]
    notes: list[str]


class PlanOptions(NamedTuple):
    """The arguments that the command passes to `gs.plan`."""

    at: list[int] | None
    target_rmse: float | None
    seed: int


def run_fit(
    file: Path,
    options: ProblemOptions,
    roles: ColumnRoles,
    predict: Path | None,
    loo: bool,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
) -> int:
    """Run `gpstudy fit` on `file`, and return the exit status."""
    model = _build_model(options, roles).set_params(criterion="loo" if loo else "auto")
    table = options.read_table(file, options.y, options.x, True, roles)
    new_table = _read_matching_table(table, predict, options, roles.noise) if predict else None
    fingerprint = _compute_fingerprint([table, new_table], options, roles, loo)
    out = out or get_default_directory(f"fit-{file.stem}", fingerprint)
    extra_files = [PREDICTIONS_FILE] if new_table else []
    output_directory = terminal.prepare_output_directory(
        out, overwrite, [file, predict], *extra_files
    )
    if len(table.X) < 2:
        raise InputError(f"{file} has one complete row, and a fit needs at least two")
    notes = [table.describe()]
    with terminal.show_spinner("fitting"):
        model.set_params(period=_resolve_period(table, roles))
        model.fit(table.frame, table.y, groups=table.groups, noise=table.noise, time=table.time)
        row_numbers = table.cells.index[table.complete].to_numpy()
        names = ColumnNames(table.inputs, table.target or "y", tuple(table.dated), row_numbers)
        summary = FitSummary(model, names)
        report = build_fit_report(summary)
        predicted = predict_table(model, table, new_table) if new_table else None
        written = {PREDICTIONS_FILE: predicted.csv.encode()} if predicted else {}
        path = terminal.write_page(report, output_directory, notes, written)
    notes += report.notes
    if new_table and predicted:
        notes += [new_table.describe(), *predicted.notes]
        notes.append(f"Predictions, with 90% intervals: {out / PREDICTIONS_FILE}")
    if as_json:
        outputs = {
            "notes": notes,
            "report": str(path),
            "predictions": new_table and str(out / PREDICTIONS_FILE),
            "prediction_columns": predicted and predicted.columns,
        }
        terminal.print_json(_describe_table(table) | summary.to_json() | outputs)
    else:
        for note in notes:
            terminal.print_message(note)
        terminal.print_table(summary.build_model_table())
        if len(table.inputs) > 1:
            terminal.print_table(summary.build_inputs_table(max_rows=10))
        terminal.print_summary([], summary.build_errors_table(), report.headline, "", path)
    return 0


def run_plan(
    file: Path,
    options: ProblemOptions,
    roles: ColumnRoles,
    inputs: Path | None,
    plan_options: PlanOptions,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
) -> int:
    """Run `gpstudy plan` on `file`, and return the exit status."""
    model = _build_model(options, roles)
    table = options.read_table(file, options.y, options.x, options.y is not None, roles)
    extra_table = _read_matching_table(table, inputs, options) if inputs else None
    fingerprint = _compute_fingerprint([table, extra_table], options, roles, plan_options)
    out = out or get_default_directory(f"plan-{file.stem}", fingerprint)
    output_directory = terminal.prepare_output_directory(out, overwrite, [file, inputs])
    notes = [table.describe(), *([extra_table.describe()] if extra_table else [])]
    if table.y is None and not (options.kernel and options.rho and options.sigma):
        raise InputError("give --y, or else --kernel, --rho and --sigma to plan without targets")
    if table.y is None and model.kernel in RADIAL_KERNELS and not options.lengthscale:
        model.set_params(lengthscale=np.where(np.ptp(table.X, axis=0) > 0, table.X.std(axis=0), 1))
        notes.append(
            "No --lengthscale was given, so each input's standard deviation is taken for it."
        )
    with terminal.show_spinner("forecasting"):
        result = plan(
            table.frame,
            table.y,
            inputs=None if extra_table is None else extra_table.align_frame(table),
            model=model.set_params(period=_resolve_period(table, roles)),
            groups=table.groups,
            noise=table.noise,
            time=table.time,
            **plan_options._asdict(),
        )
        report = build_plan_report(result, table.target)
        path = terminal.write_page(report, output_directory, notes)
    withheld = result.status == "withheld"
    notes += report.notes
    if as_json:
        outputs = {"notes": notes, "report": str(path)}
        terminal.print_json(_describe_table(table) | convert_plan_to_json(result) | outputs)
    else:
        forecast_table = None if withheld else build_plan_table(result)
        terminal.print_summary(notes, forecast_table, report.headline, report.verdict, path)
    return terminal.EXIT_STATUS["inconclusive" if withheld else "pass"]


def predict_table(model: KernelRidge, table: Table, new_table: Table) -> Predictions:
    """Return one CSV line per row of `new_table`. Skipped and incomplete rows have no outputs."""
    X = new_table.align_frame(table)
    mean, sd = model.predict(X, return_std=True)
    lower, upper = model.predict_interval(X, noise=new_table.noise)
    outside = model.outside_range(X)
    rows = new_table.cells.index[new_table.complete]
    outputs = pd.DataFrame(
        {"prediction": mean, "sd": sd, "lower": lower, "upper": upper, "outside_range": outside},
        rows,
    )
    inputs = pd.DataFrame(new_table.X, rows, new_table.inputs).reindex(new_table.cells.index)
    for name in new_table.time_kinds:
        column = new_table.cells[name]
        inputs[name] = format_labels(column) if column.dtype.kind == "f" else column
    for name in new_table.levels:
        inputs[name] = format_labels(new_table.cells[name]).map(
            escape_spreadsheet_text, na_action="ignore"
        )
    columns = {name: _make_unique_name(name, new_table.inputs) for name in outputs}
    written = pd.concat(
        [inputs.rename(columns=escape_spreadsheet_text), outputs.rename(columns=columns)], axis=1
    ).reindex(new_table.cells.index.union(pd.Index(new_table.skipped_rows, dtype=int)))

    notes = [
        f"An input is called {default_name!r}, so that output is called {name!r}."
        for default_name, name in columns.items()
        if name != default_name
    ]
    if outside.any():
        notes.append(
            f"Outside the training range, or in an unseen category: {outside.sum():,} of "
            f"{len(outside):,} rows, marked in the column {columns['outside_range']}."
        )
    if new_table.noise is None and model.assessment_.fit.rows.noise is not None:
        notes.append(f"{new_table.name} has no error bars, so its intervals are for a typical one.")
    return Predictions(str(written.to_csv(index=False, lineterminator="\n")), columns, notes)


def _make_unique_name(name: str, input_names: list[str]) -> str:
    """Return `name`, prefixed with "fit_" until it differs from all of `input_names`."""
    while name in map(normalize_name, input_names):
        name = f"fit_{name}"
    return name


def _build_model(options: ProblemOptions, roles: ColumnRoles) -> KernelRidge:
    model = KernelRidge(
        lengthscale=options.lengthscale,
        rho=options.rho,
        sigma=options.sigma,
        log_y=roles.log_y,
        kernel_params=parse_assignments(options.kernel_param) or None,
    )
    if options.kernel:
        model.set_params(kernel=resolve_name("kernel", options.kernel, TABLE_KERNELS))
    return model


def _resolve_period(table: Table, roles: ColumnRoles) -> float | dict[str, float] | None:
    """Return the `period` argument of `KernelRidge`, attached to the --time column if given."""
    if roles.period is None:
        return None
    if table.time_name is None:
        return roles.period
    if table.time_name not in table.inputs:
        raise InputError(f"--period needs {roles.time!r} as an input; add it with --x")
    return {table.time_name: roles.period}


def _compute_fingerprint(tables: list[Table | None], *settings: object) -> str:
    """Return a checksum of `settings` and of the contents of `tables`."""
    parts = list(settings)
    for table in filter(None, tables):
        arrays = [table.X, table.complete, table.y, table.groups, table.noise, table.time]
        parts += [table.describe(), table.levels]
        parts += [None if array is None else array.tobytes() for array in arrays]
    return compute_checksum(*parts)


def _read_matching_table(
    table: Table, path: Path, options: ProblemOptions, noise: str | None = None
) -> Table:
    """Read the inputs of `table` from `path`, and the column `noise` if it is present."""
    try:
        other = options.read_table(
            path, None, table.inputs, list(table.levels), ColumnRoles(noise=noise)
        )
    except MissingColumnError:
        other = options.read_table(path, None, table.inputs, list(table.levels))
    for name, other_name in zip(table.inputs, other.inputs, strict=True):
        kinds = table.time_kinds.get(name), other.time_kinds.get(other_name)
        if kinds[0] != kinds[1]:
            raise InputError(
                f"{name!r} holds {kinds[0] or kinds[1]} in only one of {table.name} and "
                f"{other.name}"
            )
    return other


def _describe_table(table: Table) -> dict[str, object]:
    return {
        "n": len(table.X),
        "inputs": table.inputs,
        "target": table.target,
        "rows_left_out": table.left_out,
    }
