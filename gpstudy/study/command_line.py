"""The steps of `gpstudy run` and `gpstudy init` that run before NumPy is imported."""

import os
import shlex
from pathlib import Path
from typing import Any

from gpstudy.core.errors import InputError
from gpstudy.fitting.options import ProblemOptions
from gpstudy.reporting.files import write_atomically
from gpstudy.reporting.redaction import redact_argument_paths
from gpstudy.study.execution.validation import load_study
from gpstudy.study.settings.config import Study, read_default_text


def build_study_from_options(file: Path | None, options: ProblemOptions, seed: int | None) -> Study:
    """Return the study in `file`, or the default study, with `options` and `seed` applied."""
    changes: dict[str, Any] = {} if seed is None else {"seed": seed}
    if problem := options.to_problem_table():
        changes["problems"] = [problem]
    if options.data and not file:
        # The other models can take minutes on a large table, so a study file must request them.
        changes["models"] = "spectral"
    return load_study(file, changes)


def format_command(arguments: list[str], paths: list[Path | None]) -> str:
    """Return the command line as results and reports show it, with `paths` redacted."""
    return shlex.join(["gpstudy", *redact_argument_paths(arguments, paths)])


def write_default_study(path: Path, overwrite: bool) -> None:
    """Write the default study to `path`. An existing file requires `overwrite`."""
    if path.is_dir():
        raise InputError(f"{path} is a directory; name the file to create")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} already exists. Pass --overwrite to replace it")
    write_atomically(path, read_default_text().encode())
