"""Expansion of a [[problems]] table into settings, with omitted scales fitted or defaulted."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sklearn.datasets import load_diabetes

from gpstudy.core.defaults import LENGTHSCALE, TABLE_KERNEL
from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.fitting.tuning.table_problem import build_table_problem
from gpstudy.maths.filters import FILTERS, RIDGE
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.registry import KERNELS, get_kernel_parameters
from gpstudy.maths.kernels.validation import validate_kernel
from gpstudy.study.settings.case import TableRows
from gpstudy.study.settings.config import ProblemSweep
from gpstudy.study.settings.setting import Setting
from gpstudy.study.settings.user_code import UserCode, assign_labels, is_user_code
from gpstudy.study.settings.values import DISTRIBUTIONS
from gpstudy.tables.reader import read_table
from gpstudy.tables.table import Table

_SYMBOLS = {"rho": "ρ", "sigma": "σ", "dimensions": "d"}
# For each key that accepts a .py file, the name that the file must define.
_DEFINITION_NAMES = {"kernel": "kernel", "truth_kernel": "kernel", "truth_f": "f"}
_SPHERE_DIMENSIONS = 3
# The default lengthscale is kept up to this root mean square distance between inputs.
_MAX_DISTANCE = 4 * LENGTHSCALE


@dataclass(frozen=True)
class SweepPoint:
    """One setting of a problem. `swept` holds its values on the dimensions that vary.

    `code` holds the user's kernels and truth, by their keys in the setting.
    """

    problem: str
    setting: Setting
    swept: dict[str, Any]
    rows: TableRows | None = None
    notes: tuple[str, ...] = ()
    test_rows: Array | None = None
    code: Mapping[str, UserCode] = field(default_factory=dict)

    @property
    def label(self) -> str:
        parts = [format_setting_value(key, value) for key, value in self.swept.items()]
        return f"{self.problem}: {', '.join(parts)}" if parts else self.problem


def format_setting_value(key: str, value: Any) -> str:
    """Return the text for `key` = `value` in a label, such as "σ = 0.3"."""
    if key in ("kernel", "inputs", "estimator"):
        return str(value)
    if key == "test_inputs":
        return f"tested on {value}"
    if key.startswith("truth_"):
        return f"true {format_setting_value(key.removeprefix('truth_'), value)}"
    symbols = {
        name: parameter.symbol for name, parameter in get_kernel_parameters().items()
    } | _SYMBOLS
    return f"{symbols.get(key, key)} = {value}".removesuffix(".0")


def get_problem_name(sweep: ProblemSweep, number: int) -> str:
    return sweep.name or (Path(sweep.data).stem if sweep.data else f"Problem {number}")


def expand_sweep(sweep: ProblemSweep, name: str) -> list[SweepPoint]:
    """Return one point of the problem `name` for each combination of the values of `sweep`."""
    table = _read_table(sweep, sweep.data, sweep.y, sweep.x) if sweep.data else None
    axes, all_code, test_tables = _load_sources(sweep, table)
    points = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        swept = {
            key: _format_coordinate(values[key], axis) for key, axis in axes.items() if axis[1:]
        }
        code = {key: all_code[key, values[key]] for key in values if (key, values[key]) in all_code}
        rows, notes = None, list[str]()
        if table is not None:
            rows, notes = _complete_from_table(table, values, code.get("kernel"))
        elif values.get("inputs") == "diabetes":
            rows = _load_diabetes_rows()
        setting = _build_setting(sweep, values, rows)
        if table is None and (scales := _select_default_scales(setting, values.keys(), rows)):
            setting = replace(setting, **scales)
            text = ", ".join(format_setting_value(key, value) for key, value in scales.items())
            notes.append(f"{name}: from the scale of {_describe_inputs(setting)}, {text}.")
        if (estimator := FILTERS[setting.estimator]) is not RIDGE and "estimator" not in swept:
            notes.append(f"{name}: the estimator is {estimator.label}, g(μ) = {estimator.formula}.")
        test_rows = None
        if test_table := test_tables.get(setting.test_inputs or ""):
            test_rows = test_table.X
            notes.append(f"Test inputs from {test_table.describe()}")
        points.append(SweepPoint(name, setting, swept, rows, tuple(notes), test_rows, code))
    return points


def _load_sources(
    sweep: ProblemSweep, table: Table | None
) -> tuple[dict[str, list[Any]], dict[tuple[str, str], UserCode], dict[str, Table]]:
    """Replace the paths and objects in the axes of `sweep` by labels, which a `Setting` can hold.

    Return the axes, the user code by key and label, and the test tables by label.
    """
    axes, code, test_tables = sweep.axes, {}, {}
    for key in axes.keys() & {*_DEFINITION_NAMES, "test_inputs"}:
        sources, axes[key] = axes[key], assign_labels(axes[key])
        for source, label in zip(sources, axes[key], strict=True):
            if key == "test_inputs" and source not in DISTRIBUTIONS:
                test_tables[label] = _read_table(
                    sweep, source, None, table.inputs if table else None
                )
            elif is_user_code(source):
                code[key, label] = UserCode.from_source(source, _DEFINITION_NAMES[key])
    return axes, code, test_tables


def _format_coordinate(value: Any, axis: list[Any]) -> Any:
    """Return `value`, as text if `axis` holds a tuple of per-column lengthscales."""
    return str(value) if any(isinstance(other, tuple) for other in axis) else value


def _build_setting(sweep: ProblemSweep, values: dict[str, Any], rows: TableRows | None) -> Setting:
    if values.get("inputs") == "sphere":
        values.setdefault("dimensions", _SPHERE_DIMENSIONS)
    setting = Setting.from_dict(values | {"lam": None if sweep.lam is None else tuple(sweep.lam)})
    if rows is not None and setting.n > len(rows.X):
        raise InputError(f"n is {setting.n:,}, but there are only {len(rows.X):,} rows")
    if rows is not None and sweep.n and setting.n < max(sweep.n):
        return replace(setting, largest_n=max(sweep.n))
    return setting


def _read_table(sweep: ProblemSweep, path: str, y: str | None, x: list[str] | None) -> Table:
    header = sweep.header is not False
    return read_table(path, y, x, header=header, missing=sweep.missing, decimal=sweep.decimal)


def _load_diabetes_rows() -> TableRows:
    X, y = load_diabetes(return_X_y=True)
    return TableRows(X / X.std(axis=0), y - y.mean())


def _complete_from_table(
    table: Table, values: dict[str, Any], user_kernel: UserCode | None
) -> tuple[TableRows, list[str]]:
    """Add the values that `table` determines to `values`, and fit the omitted scales."""
    kernel = values.get("kernel")
    if user_kernel is not None:
        validated = validate_kernel(user_kernel.load(), table.X)

        # As a plain function, it keeps its own parameters while ρ and σ are fitted.
        def kernel(A: Array, B: Array) -> Array:
            return evaluate_kernel(validated, A, B)

    n, lengthscale, rho, sigma = map(values.get, ("n", "lengthscale", "rho", "sigma"))
    named = KERNELS.get(values.get("kernel", TABLE_KERNEL))
    scale_keys = (
        ["lengthscale", "rho", "sigma"] if named and named.has_lengthscale else ["rho", "sigma"]
    )
    if missing_keys := [key for key in scale_keys if key not in values]:
        if sigma == 0:
            raise InputError(
                f"scales cannot be fitted to {table.name} with sigma = 0: "
                f"give {' and '.join(missing_keys)}, or a positive sigma"
            )
        if named and not named.fits_tables:
            raise InputError(
                f"the scales of the kernel {named.name!r} cannot be fitted to {table.name}: "
                f"give {' and '.join(missing_keys)}, or choose another kernel"
            )
    kernel_params = named.select_parameters(values | {"lengthscale": None}) if named else {}
    table_problem = build_table_problem(
        table, n, kernel, lengthscale, rho, sigma, kernel_params or None
    )
    values.update(table_problem.parameters, inputs=table.name, n=table_problem.n)
    values.setdefault("kernel", table_problem.kernel)
    return TableRows(table.X, table_problem.y), table_problem.notes


def _select_default_scales(
    setting: Setting, given_keys: Collection[str], rows: TableRows | None
) -> dict[str, Any]:
    """Return the scales that replace the defaults of `setting`, except for `given_keys`.

    In several dimensions, ℓ = 0.2 can make K nearly the identity, so ℓ becomes the root mean
    square distance between two inputs. A real target's variance is split evenly into ρ² and σ².
    """
    scales = {}
    inherits_length = "lengthscale" in setting.truth_kernel_values and not setting.truth_lengthscale
    if "lengthscale" in setting.kernel_values or inherits_length:
        distance = math.sqrt(2 * _get_total_variance(setting, rows))
        if distance > _MAX_DISTANCE and (rows is not None or setting.dimensions > 1):
            scales["lengthscale"] = distance
    if rows is not None and rows.y is not None and not setting.has_truth:
        scales |= dict.fromkeys(["rho", "sigma"], math.sqrt(rows.y.var() / 2))
    return {key: float(f"{value:.2g}") for key, value in scales.items() if key not in given_keys}


def _get_total_variance(setting: Setting, rows: TableRows | None) -> float:
    """Return the sum of the variances of the input columns."""
    if rows is not None:
        return float(rows.X.var(axis=0).sum())
    if setting.inputs == "sphere":
        return 1.0
    return setting.dimensions * (1.0 if setting.inputs == "gaussian" else 1 / 12)


def _describe_inputs(setting: Setting) -> str:
    if setting.inputs in DISTRIBUTIONS:
        return f"{setting.inputs} inputs in {setting.dimensions} dimensions"
    return f"the {setting.inputs} data"
