"""Learning curves for `/rates`: the test error of a sweep over n, averaged over random designs."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpstudy.comparison.hypothesis_tests import MAX_RELATIVE_ERROR
from gpstudy.core.errors import print_traceback_if_enabled
from gpstudy.core.threads import limit_blas_threads
from gpstudy.core.validation import Array
from gpstudy.maths.learning_curve import compute_risk_at_sizes
from gpstudy.reporting.text import format_number
from gpstudy.study.execution.task import Task, TaskFailure
from gpstudy.study.experiments.exponents import fit_slope, predict_exponent
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.sweeps import SweepPoint

_TEST_INPUT_COUNT = 200
_MIN_DESIGNS = 10
# Past this many curves, or this n, each curve gets fewer designs, which bounds the cost.
_FULL_EFFORT_CURVES = 10
_FULL_EFFORT_N = 500
# Distinct from the indices that `Case` uses for its own inputs and truth.
_STREAM_INDEX = 100
_NUMERIC_COLUMNS = (
    *("test_error", "test_error_mcse", "exponent", "exponent_low", "exponent_high"),
    *("early_exponent", "late_exponent", "predicted_exponent"),
)


class _Curve(NamedTuple):
    """The values of the other swept keys, and the ridge, which is None for λ*."""

    problem: str
    swept: str
    lam: float | None


def compute_rate_rows(tasks: list[Task]) -> list[dict[str, Any]]:
    """Return the rows of `/rates`, one per curve and n. docs/results.md lists the columns."""
    curves = defaultdict[_Curve, dict[int, Task]](dict)
    for task in tasks:
        for curve in _list_curves(task.point):
            curves[curve][task.point.setting.n] = task
    empty_row = dict.fromkeys(_NUMERIC_COLUMNS, math.nan) | {"designs": 0, "basis": "", "note": ""}
    rows = []
    for curve, by_size in curves.items():
        sizes, largest = sorted(by_size), by_size[max(by_size)]
        designs = _choose_design_count(largest.effort.designs, len(curves), sizes[-1])
        try:
            with limit_blas_threads():
                curve_rows = _average_curve(largest.build_case(), curve.lam, sizes, designs)
        except Exception as error:  # An error in one curve must not abort the study.
            print_traceback_if_enabled(error)
            curve_rows = [
                {"n": n, "note": TaskFailure.from_error(error, largest).message} for n in sizes
            ]
        rows += [
            {"problem": curve.problem, "swept": curve.swept} | empty_row | row for row in curve_rows
        ]
    return rows


def _list_curves(point: SweepPoint) -> list[_Curve]:
    """Return the curves that contain `point`: one per listed ridge, or else one at λ*."""
    if "n" not in point.swept:
        return []
    other_values = {key: value for key, value in point.swept.items() if key != "n"}
    if not point.setting.lam:
        return [_Curve(point.problem, json.dumps(other_values), None)]
    return [
        _Curve(point.problem, json.dumps(other_values | {"lam": lam}), lam)
        for lam in point.setting.lam
    ]


def _choose_design_count(requested_count: int, curve_count: int, n: int) -> int:
    fraction = min(1, _FULL_EFFORT_CURVES / curve_count) * min(1, (_FULL_EFFORT_N / n) ** 2)
    return min(requested_count, max(_MIN_DESIGNS, round(requested_count * fraction)))


def _average_curve(
    case: Case, lam: float | None, swept_sizes: list[int], designs: int
) -> list[dict[str, Any]]:
    """Return one curve's rows. `case` has the largest n, and its fitted scales serve every n."""
    sizes = [n for n in swept_sizes if case.rows is None or n < len(case.rows.X)]
    rows: list[dict[str, Any]] = [
        {"n": n, "note": f"n = {n:,} leaves none of the table's rows to test on"}
        for n in swept_sizes[len(sizes) :]
    ]
    if not sizes:
        return rows
    middle = round(math.sqrt(sizes[0] * sizes[-1]))
    computed = sorted({*sizes, middle})
    rng = case.create_rng(_STREAM_INDEX)
    design_errors = [_compute_design_errors(case, lam, computed, rng) for _ in range(designs)]
    errors = pd.DataFrame(design_errors, columns=computed)
    summary = {"designs": designs} | _fit_exponents(case, lam, errors, sizes, middle)
    mean, mcse = errors.mean(skipna=False), errors.sem(skipna=False)
    averages = [{"n": n, "test_error": mean[n], "test_error_mcse": mcse[n]} for n in sizes]
    return [summary | row for row in averages] + rows


def _compute_design_errors(
    case: Case, lam: float | None, sizes: list[int], rng: np.random.Generator
) -> Array:
    """Return the test errors at `sizes` for one nested design, at `lam` or at λ* for None."""
    test_count = case.setting.test_input_count or _TEST_INPUT_COUNT
    X, X_test = _draw_design(case, sizes[-1], test_count, rng)
    if (shifted := case.draw_shifted_inputs(test_count, rng)) is not None:
        X_test = shifted
    if case.setting.inputs == "grid":  # Grids of different sizes are not nested.
        grids = [replace(case, setting=replace(case.setting, n=n)) for n in sizes]
        errors = [
            _compute_errors(grid, grid.problem.X, lam, [grid.problem.n], X_test) for grid in grids
        ]
        return np.concatenate(errors)
    return _compute_errors(case, X, lam, sizes, X_test)


def _compute_errors(
    case: Case, X: Array, lam: float | None, sizes: list[int], X_test: Array
) -> Array:
    problem = case.problem.replace(X=X)
    truth = None if case.setting.is_matched else case.truth.replace(X=X)
    return compute_risk_at_sizes(problem, X_test, sizes, lam, case.f, truth, case.estimator)


def _draw_design(
    case: Case, n: int, test_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return training and test inputs. From a table, they are disjoint random rows."""
    if case.rows is not None:
        row_count = len(case.rows.X)
        X = case.rows.X[rng.choice(row_count, min(row_count, n + test_count), replace=False)]
        return X[:n], X[n:]
    if case.setting.inputs == "grid":
        return case.design(n, rng), rng.random((test_count, 1))
    return case.design(n, rng), case.design(test_count, rng)


def _describe_ridgeless(errors: pd.DataFrame) -> str:
    """Return the note of a curve at λ = 0, where the mean over designs can be infinite."""
    note = "No exponent is fitted at λ = 0"
    relative_mcse = (errors.sem() / errors.mean()).max()
    if math.isnan(relative_mcse):
        return note
    note += f". There the MCSE is at most {format_number(100 * relative_mcse, 2)}% of the mean"
    return note + (", so that mean is imprecise" if relative_mcse > MAX_RELATIVE_ERROR else "")


def _fit_exponents(
    case: Case, lam: float | None, errors: pd.DataFrame, sizes: list[int], middle: int
) -> dict[str, Any]:
    """Return the exponent columns for `errors`, which has a row per design and a column per n."""
    if (case.problem.lam if lam is None else lam) == 0:
        return {"note": _describe_ridgeless(errors[sizes])}
    if len(sizes) < 2 or not (errors.mean(skipna=False) > 0).all():
        return {"note": "An exponent needs two sizes, with errors above rounding"}
    slope = fit_slope(sizes, errors[sizes].to_numpy())
    prediction = predict_exponent(case.setting, is_table=case.rows is not None)
    columns = {
        "exponent": slope.value,
        "exponent_low": slope.low,
        "exponent_high": slope.high,
        "predicted_exponent": prediction.exponent,
        "basis": prediction.basis,
    }
    if sizes[0] < middle < sizes[-1]:
        halves = {"early_exponent": [sizes[0], middle], "late_exponent": [middle, sizes[-1]]}
        for name, ends in halves.items():
            columns[name] = fit_slope(ends, errors[ends].to_numpy()).value
    return columns
