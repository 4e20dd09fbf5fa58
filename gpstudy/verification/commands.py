"""`gpstudy verify`, `gpstudy describe` and `gpstudy hsgp`."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import gpstudy as gs
from gpstudy.core import defaults
from gpstudy.core import validation as arguments
from gpstudy.core.errors import InputError
from gpstudy.core.name_lookup import resolve_name
from gpstudy.core.validation import validate_positive, validate_positive_array
from gpstudy.fitting.options import ProblemOptions
from gpstudy.fitting.tuning.table_problem import ParameterValue, build_table_problem
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.maths.kernels.registry import KERNELS, build_kernel, parse_assignments
from gpstudy.maths.problem import Problem
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting import terminal
from gpstudy.simulation.draws.prior import sample_prior
from gpstudy.simulation.loading import ModelFile
from gpstudy.verification.checks.draws import is_trace
from gpstudy.verification.describing.describe import ModelDescriber
from gpstudy.verification.describing.intended_code import UnsupportedModelError
from gpstudy.verification.options import build_model_factory, format_value
from gpstudy.verification.report import (
    build_hsgp_report,
    build_hsgp_table,
    build_parts_table,
    build_verification_report,
)
from gpstudy.verification.subject import get_script_specification, is_script

_JSON_KEYS = (
    *("verdict", "parts", "gap", "diagnosis", "differs", "cause", "implied_lam", "ridge_explains"),
    *("method", "tolerance", "detectable", "draws_needed", "setting", "divergences"),
)
_DESCRIPTION_KEYS = ("kernel", "variables", "mean", "likelihood", "link")


def build_problem(options: ProblemOptions, seed: int) -> tuple[Problem, list[str]]:
    """Return the problem from --data, or else a simulated one, with notes for the user."""
    kernel = options.kernel and resolve_name("kernel", options.kernel, KERNELS)
    lengths: ParameterValue | None = None
    if options.lengthscale:
        values = validate_positive_array("lengthscale", options.lengthscale).tolist()
        lengths = values[0] if len(values) == 1 else tuple(values)
    kernel_params = parse_assignments(options.kernel_param)
    # `build_kernel` refuses a parameter that the kernel does not have.
    given_parameters = kernel_params | ({} if lengths is None else {"lengthscale": lengths})
    rho = None if options.rho is None else validate_positive("rho", options.rho)
    sigma = None if options.sigma is None else validate_positive("sigma", options.sigma)
    if options.data is None:
        if options.y or options.x:
            raise InputError("--x and --y name columns, so they need --data")
        n = options.n or defaults.N
        kernel = kernel or defaults.KERNEL
        KERNELS[kernel].require_solvable(n, 1, "the problem")
        default = {"lengthscale": defaults.LENGTHSCALE} if KERNELS[kernel].has_lengthscale else {}
        prior = Problem(
            np.random.default_rng([seed, 0]).random(n),
            build_kernel(kernel, default | given_parameters),
            rho or defaults.RHO,
            sigma or defaults.SIGMA,
        )
        y = sample_prior(prior, seed=seed)["y"].values[0]
        return prior.replace(y=y), [f"The problem is simulated, with seed {seed}."]
    if not options.y:
        raise InputError("--data needs --y, the target column")
    table = options.read_table(options.data, options.y, options.x)
    fitted_problem = build_table_problem(
        table, options.n, kernel, lengths, rho, sigma, kernel_params or None
    )
    parameters, rows = fitted_problem.parameters, slice(fitted_problem.n)
    fitted = {"lengthscale": parameters["lengthscale"]} if "lengthscale" in parameters else {}
    problem = Problem(
        table.X[rows],
        build_kernel(fitted_problem.kernel, given_parameters | fitted),
        validate_positive("rho", parameters["rho"]),
        parameters["sigma"],
        None if fitted_problem.y is None else fitted_problem.y[rows],
    )
    return problem, fitted_problem.notes


def list_missing_options(options: ProblemOptions) -> list[str]:
    """Return the options that are missing for a problem with nothing simulated or fitted."""
    needed = ["data", "y", "kernel", "rho", "sigma"]
    if (
        not options.kernel
        or KERNELS[resolve_name("kernel", options.kernel, KERNELS)].has_lengthscale
    ):
        needed.append("lengthscale")
    return [f"--{name}" for name in needed if getattr(options, name) is None]


def verify_subject(
    subject: str,
    options: ProblemOptions,
    seed: int,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> int:
    inputs = [options.data, settings["trace"], Path(subject)]
    output_directory = terminal.prepare_output_directory(out, overwrite, inputs) if out else None
    with terminal.show_spinner("verifying"):
        file = None if is_trace(subject) else ModelFile.find(subject)
        problem, notes = _resolve_problem(
            file, options, seed, has_trace=settings["trace"] is not None
        )
        result = gs.verify(file or subject, problem, seed=seed, **settings)
        path = None
        if output_directory:
            report = build_verification_report(result, Path(subject).name)
            path = terminal.write_page(report, output_directory, notes)
    if as_json:
        output = {key: getattr(result, key) for key in _JSON_KEYS}
        output["requested"] = [name for name, part in result.details.items() if part.requested]
        output["reasons"] = {name: part.reason.value for name, part in result.details.items()}
        output |= {"lam": result.problem.lam, "notes": notes, "report": path and str(path)}
        terminal.print_json(output)
    else:
        terminal.print_summary(
            notes, build_parts_table(result), result.diagnosis, result.verdict, path
        )
    return terminal.EXIT_STATUS[result.verdict]


def _resolve_problem(
    file: ModelFile | None, options: ProblemOptions, seed: int, has_trace: bool
) -> tuple[Problem | None, list[str]]:
    """Return the problem to verify against, or None if the script defines it.

    Only a `build` function receives the problem's parameters. A script or a trace would fail
    against simulated or fitted ones, so it needs them all from `options`.
    """
    missing = ", ".join(list_missing_options(options))
    if file is not None and is_script(file):
        if get_script_specification(file) is not None and not options.to_problem_table():
            return None, []
        if missing:
            raise InputError(
                f"{file.name}.py needs the problem that it is meant to be: define problem in it "
                f"and give no data or model options, or else give {missing}"
            )
    elif (file is None or has_trace) and missing:
        raise InputError(f"a trace needs the problem that it was sampled for: give {missing}")
    return build_problem(options, seed)


def describe_subject(
    subject: str, options: ProblemOptions, var: str, at: list[str], seed: int, as_json: bool
) -> int:
    values = dict(map(_parse_assignment, at))
    with terminal.show_spinner("reading the model"):
        file, notes = ModelFile.find(subject), list[str]()
        if is_script(file):
            options.require_only_inputs(seed, "a script")
            model, X = file.script.model, _get_script_inputs(file, options, var)
        else:
            problem, notes = build_problem(options, seed)
            model, X = file.build(problem), problem.X
        describer = ModelDescriber(model, X, var, values)
        description = describer.build_description()
        code, advice = _write_intended_code(describer, file) if is_script(file) else (None, "")
    numbers = {key: getattr(description, key) for key in ("lengthscale", "rho", "sigma", "lam")}
    if as_json:
        output = {key: getattr(description, key) for key in _DESCRIPTION_KEYS}
        output["components"] = list(map(dataclasses.asdict, description.components))
        output["warnings"] = list(map(dataclasses.asdict, description.warnings))
        output |= {
            "at": dict(description.at),
            "intended": code,
            "notes": [*notes, *filter(None, [advice])],
        }
        terminal.print_json({"description": description.text} | numbers | output)
        return 0
    rows: list[list[ex.Cell]] = [
        [name, value if isinstance(value, float) else format_value(value)]
        for name, value in numbers.items()
        if value is not None
    ]
    table = ex.Table(caption="", header=["Quantity", "Value"], rows=rows)
    terminal.print_summary(notes, table, description.text, "", None)
    if description.components:
        rows = [[x.name, x.text, ", ".join(x.variables)] for x in description.components]
        terminal.print_table(
            ex.Table(caption="", header=["Component", "Form", "Variables"], rows=rows)
        )
    for warning in description.warnings:
        terminal.print_message(f"Warning, {warning}")
    if advice:
        terminal.print_message(f"{advice}\n\n{code}" if code else advice)
    return 0


def _write_intended_code(describer: ModelDescriber, file: ModelFile) -> tuple[str | None, str]:
    """Return the script's intended function, if it can be written, and a note on it."""
    try:
        code = describer.write_intended_function(vars(file.script))
    except UnsupportedModelError as reason:
        return None, f"No intended function is printed for this model, since {reason}."
    return code, (
        "To verify the model, paste this function into the script and edit it to state what you "
        "intend. It was read from the model, so an unedited one only guards against later changes."
    )


def _parse_assignment(text: str) -> tuple[str, Any]:
    name, _, numbers = text.rpartition("=")
    try:
        values = [float(number) for number in numbers.split(",")]
    except ValueError:
        raise InputError(f"--at takes NAME=NUMBER or NAME=NUMBER,NUMBER, not {text!r}") from None
    return name.strip(), values[0] if len(values) == 1 else values


def _get_script_inputs(file: ModelFile, options: ProblemOptions, var: str) -> Any:
    if options.data:
        return options.read_table(options.data, options.y, options.x).X[: options.n]
    specification, model = get_script_specification(file), file.script.model
    if specification is not None:
        problem_factory = build_model_factory(specification, model, var)
        priors = HyperparameterPrior(model, problem_factory.names)
        return problem_factory(priors.compute_values(priors.start)).X
    if not hasattr(file.script, "X"):
        raise InputError(f"{file.name}.py must define its inputs as X, or else give --data")
    return arguments.evaluate_if_symbolic(file.script.X)


def run_hsgp_study(
    options: ProblemOptions,
    tolerance: float,
    seed: int,
    out: Path | None,
    overwrite: bool,
    as_json: bool,
) -> int:
    output_directory = (
        terminal.prepare_output_directory(out, overwrite, [options.data]) if out else None
    )
    with terminal.show_spinner("mapping HSGP's error"):
        problem, notes = build_problem(options, seed)
        study = gs.hsgp_study(problem, tolerance)
        report = build_hsgp_report(study)
        path = terminal.write_page(report, output_directory, notes) if output_directory else None
    if as_json:
        best = {key: study.attrs.get(key) for key in ("m", "c", "gap", "tolerance")}
        grid = study.gap.to_dataframe().reset_index().to_dict("records")
        terminal.print_json(
            {
                "verdict": report.verdict,
                **best,
                "map": grid,
                "notes": notes,
                "report": path and str(path),
            }
        )
    else:
        terminal.print_summary(
            notes, build_hsgp_table(study), report.headline, report.verdict, path
        )
    return terminal.EXIT_STATUS[report.verdict]
