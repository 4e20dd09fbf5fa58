"""The commands and their arguments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

import gpstudy
from gpstudy.cli import options as shared
from gpstudy.core.defaults import TOLERANCE
from gpstudy.core.errors import InputError
from gpstudy.fitting.options import ColumnRoles, ProblemOptions

app = Typer(
    cls=shared.SingleValueGroup,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpstudy {gpstudy.__version__}")
        raise Exit


def _require_simulation_for_seed(problem: ProblemOptions, seed: int) -> None:
    """Reject `seed` with --data, for a command that uses it only to simulate a problem."""
    if problem.data is not None and seed != 0:
        raise InputError(f"--seed {seed} has no effect with --data, because nothing is simulated")


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Check KRR theory, verify PyMC Gaussian processes, and plan sample sizes.

    Exit status: 0 pass, 1 a check failed, 2 bad input, 3 inconclusive or withheld, 4 a bug.
    """


@app.command()
@shared.add_problem_options()
def run(
    problem: ProblemOptions,
    context: Context,
    study: Annotated[
        Path | None, Argument(help="A study file. Default: the built-in study.")
    ] = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    seed: Annotated[int | None, Option(min=0, help="Replaces the study's seed.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Start a local Dask cluster.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use a running Dask scheduler.")
    ] = None,
    json: shared.Json = False,
) -> int:
    """Check the theory's claims, and write results.nc and report.html."""
    from gpstudy.study.command_line import build_study_from_options, format_command

    settings = build_study_from_options(study, problem, seed)
    problem.require_solvable()

    from gpstudy.study.commands import run_study
    from gpstudy.study.execution.runner import RunOptions

    name = (problem.data or study or Path("default")).stem
    command = format_command(context.obj, [study, problem.data, out, Path(problem.kernel or "")])
    return run_study(settings, name, out, RunOptions(workers, scheduler, overwrite), command, json)


@app.command()
def init(
    study: Annotated[Path, Argument(help="The file to create.")] = Path("study.toml"),
    overwrite: shared.Overwrite = False,
) -> None:
    """Write the default study, with comments, as a file to edit."""
    from gpstudy.study.command_line import write_default_study

    write_default_study(study, overwrite)
    print(f"Wrote {study}. Run it with: gpstudy run {study}")


@app.command()
def report(
    results: Annotated[Path, Argument(help="A results.nc, or its directory.")],
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    markdown: Annotated[bool, Option("--markdown", help="Write report.md and figures/.")] = False,
    pdf: Annotated[bool, Option("--pdf", help="Also write each figure as a PDF.")] = False,
    csv: Annotated[bool, Option("--csv", help="Also write the numbers as sweep.csv.")] = False,
    json: shared.Json = False,
) -> int:
    """Rebuild a study's report from its results alone."""
    from gpstudy.study.commands import rebuild_report

    return rebuild_report(results, out, overwrite, markdown, json, pdf=pdf, csv=csv)


@app.command()
@shared.add_problem_options()
def verify(
    problem: ProblemOptions,
    subject: Annotated[
        str, Argument(help="A script or model file (it gets run), a built-in name, or a .nc trace.")
    ],
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Also check these draws of the model, a .nc file.")
    ] = None,
    var: shared.Var = "f",
    tolerance: shared.Tolerance = TOLERANCE,
    draws: Annotated[int, Option(min=1, help="Per chain, if the model has to be sampled.")] = 1000,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> int:
    """Check that a PyMC model or trace is the GP that you intend, and explain any gap."""
    problem.require_data_for_table_options()
    problem.require_solvable()

    from gpstudy.verification.commands import verify_subject

    settings = {"var": var, "tolerance": tolerance, "draws": draws, "trace": trace}
    return verify_subject(subject, problem, seed, out, overwrite, json, **settings)


@app.command()
@shared.add_problem_options()
def describe(
    problem: ProblemOptions,
    subject: Annotated[
        str, Argument(help="A script or model file (it gets run), or a built-in name.")
    ],
    var: shared.Var = "f",
    at: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A hyperparameter's value. Repeat it for more."),
    ] = None,
    seed: shared.Seed = 0,
    json: shared.Json = False,
) -> int:
    """Say which Gaussian process a PyMC model is."""
    problem.require_data_for_table_options()
    _require_simulation_for_seed(problem, seed)

    from gpstudy.verification.commands import describe_subject

    return describe_subject(subject, problem, var, at or [], seed, json)


@app.command()
def sample(
    script: Annotated[Path, Argument(help="A script that defines `model` (it gets run).")],
    draws: Annotated[int, Option(min=1, help="Per chain.")] = 1000,
    chains: Annotated[int, Option(min=1, help="The number of chains.")] = 4,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
) -> int:
    """Sample a PyMC model, and write trace.nc and report.html."""
    from gpstudy.sampling.commands import sample_script

    return sample_script(script, draws, chains, seed, out, overwrite)


@app.command()
@shared.add_problem_options()
def hsgp(
    problem: ProblemOptions,
    tolerance: shared.Tolerance = TOLERANCE,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> int:
    """Find the smallest HSGP approximation that meets a tolerance."""
    problem.require_data_for_table_options()
    _require_simulation_for_seed(problem, seed)
    problem.require_solvable()

    from gpstudy.verification.commands import run_hsgp_study

    return run_hsgp_study(problem, tolerance, seed, out, overwrite, json)


@app.command()
@shared.add_problem_options(excluded=("data", "n"), required=("y",))
def fit(
    problem: ProblemOptions,
    file: Annotated[Path, Argument(help="A table: CSV, TSV, text, xlsx or Parquet.")],
    predict: Annotated[
        Path | None, Option(metavar="NEW", help="Write predictions.csv for these rows.")
    ] = None,
    loo: Annotated[bool, Option("--loo", help="Choose the ridge by leave-one-out error.")] = False,
    group: shared.Group = None,
    time: shared.Time = None,
    noise: shared.Noise = None,
    period: shared.Period = None,
    log_y: shared.LogY = False,
    exclude: shared.Exclude = None,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> int:
    """Fit kernel ridge regression to a table, and show how well it fits."""
    from gpstudy.fitting.commands import run_fit

    roles = ColumnRoles(group, time, noise, period, log_y, exclude)
    return run_fit(file, problem, roles, predict, loo, out, overwrite, json)


@app.command()
@shared.add_problem_options(excluded=("data", "n"))
def plan(
    problem: ProblemOptions,
    file: Annotated[Path, Argument(help="The pilot table.")],
    inputs: Annotated[
        Path | None, Option(metavar="FILE", help="More rows, without targets.")
    ] = None,
    at: Annotated[
        list[int] | None, Option(metavar="N", min=1, help="A size to forecast. Repeat it for more.")
    ] = None,
    target_rmse: Annotated[
        float | None, Option(metavar="R", help="Find the size that reaches this.")
    ] = None,
    group: shared.Group = None,
    time: shared.Time = None,
    noise: shared.Noise = None,
    period: shared.Period = None,
    log_y: shared.LogY = False,
    exclude: shared.Exclude = None,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> int:
    """Forecast the error with more data, from a pilot table."""
    from gpstudy.fitting.commands import PlanOptions, run_plan

    roles = ColumnRoles(group, time, noise, period, log_y, exclude)
    plan_options = PlanOptions(at, target_rmse, seed)
    return run_plan(file, problem, roles, inputs, plan_options, out, overwrite, json)
