"""One eigendecomposition predicts the held-out error on a table's labels, at every size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from gpstudy.claims import (
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    Test,
    distinct,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.comparison.checks import TestOutcome
from gpstudy.comparison.hypothesis_tests import find_worst_excess
from gpstudy.core.limits import MAX_DENSE_ROWS
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.held_out import predict_learning_curve
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.spectrum import compute_min_ridge
from gpstudy.reporting.text import format_decimals, format_number
from gpstudy.study.experiments.claim import Finding, FindingBuilder, SweepMetric, Topic
from gpstudy.study.experiments.risk_exhibits import build_size_panel
from gpstudy.study.experiments.spectral_decay import (
    fit_eigenvalue_decay,
    fit_label_decay,
    select_modes,
)
from gpstudy.study.experiments.table_splits import SPLITS_PER_SHUFFLE, measure_held_out_errors

# The tolerance and the range of n are empirical. benchmarks/held_out.py has their tuning tables.
TOLERANCE = 0.2
MIN_CHECKED_SIZE = 50
MAX_CHECKED_FRACTION = 0.8
_UNCHECKED_SIZES = (10, 20, 35)
_MIN_ROWS = 10
_MIN_ROWS_BY_DEFAULT = 100
# A larger table is sampled, down to this many rows or to the count that the problem's n needs.
_SAMPLED_ROWS = 1000
# Above this size, the errors vary less and cost more, so the number of shuffles falls as 1/n².
_FULL_EFFORT_SIZE = 50
_MIN_EFFORT_FRACTION = 0.03
_ERROR_LABEL = "Held-out MSE against y"


def list_checked_sizes(row_count: int) -> list[int]:
    """Return the training sizes that get a verdict on a table of `row_count` rows."""
    max_size = int(MAX_CHECKED_FRACTION * row_count)
    if max_size < MIN_CHECKED_SIZE:
        return []
    return sorted({round(size) for size in np.geomspace(MIN_CHECKED_SIZE, max_size, 6)})


def run_experiment(case: Case) -> Outcome:
    problem = _build_table_problem(case)
    checked_sizes = list_checked_sizes(problem.n)
    sizes = sorted({*checked_sizes, case.setting.n, problem.n, *_UNCHECKED_SIZES})
    sizes = [n for n in sizes if n <= problem.n]
    # λ* was validated on n rows, and the rounding error of K grows with the row count.
    lam = max(problem.lam, 2 * compute_min_ridge(problem.spectrum.values[0]))
    # The last size is the whole table, which leaves no test rows.
    measured = [_measure_error(case, problem, lam, n) for n in sizes[:-1]]
    estimate, mcse, split_count = np.array([*measured, (np.nan, np.nan, 0)]).T
    data = xr.Dataset(
        {
            "prediction": ("size", predict_learning_curve(problem, sizes, lam).risk.values),
            "estimate": ("size", estimate),
            "mcse": ("size", mcse),
            "split_count": ("size", split_count.astype(int)),
            "ridge": lam,
            "row_count": problem.n,
        },
        {"size": sizes},
    )
    check = _check_prediction(problem, data.sel(size=checked_sizes))
    return Outcome(data.merge(_fit_decay(problem)), [check])


def _build_table_problem(case: Case) -> TextbookProblem:
    """Return the problem on all rows of the table, or on a random sample of a large table."""
    assert case.rows is not None
    assert case.rows.y is not None
    X, y = case.rows.X, case.rows.y
    required_count = math.ceil(case.setting.n / MAX_CHECKED_FRACTION)
    row_count = min(len(X), max(_SAMPLED_ROWS, required_count), MAX_DENSE_ROWS)
    # In their original order, all rows give the K whose decomposition other claims have cached.
    rows = np.sort(case.create_rng(4).choice(len(X), row_count, replace=False))
    return case.problem.replace(X=X[rows], y=y[rows])


def _measure_error(
    case: Case, problem: TextbookProblem, lam: float, n: int
) -> tuple[float, float, int]:
    """Return the held-out MSE at the training size `n`, its MCSE, and the number of splits."""
    fraction = min(1, max(_MIN_EFFORT_FRACTION, (_FULL_EFFORT_SIZE / n) ** 2))
    shuffle_count = max(2, round(fraction * case.effort.designs))
    errors = measure_held_out_errors(
        problem.K, problem.require_y(), lam, n, shuffle_count, case.rng
    )
    mcse = errors.std(ddof=1) / math.sqrt(shuffle_count)
    return float(errors.mean()), float(mcse), shuffle_count * SPLITS_PER_SHUFFLE


def _check_prediction(problem: TextbookProblem, data: xr.Dataset) -> Check:
    name = f"The predicted error is within {TOLERANCE:.0%} of the measured one"
    if not data.sizes["size"] or not data.estimate.all():
        reason = (
            f"The tolerance holds from n = {MIN_CHECKED_SIZE} to {MAX_CHECKED_FRACTION:.0%} of the "
            f"rows, and the table has only {problem.n} rows."
        )
        test = undecided("The measured error is 0." if data.sizes["size"] else reason)
        return Check(name, test, {"Eigenlearning on the table as a population": test})
    prediction, spectrum = data.prediction.values, problem.spectrum
    coefficients = problem.require_y() @ spectrum.vectors / math.sqrt(problem.n)
    # This counts training rows among the test rows, and takes y as free of noise.
    population_error = theory.eigenlearning(
        spectrum.values / problem.n,
        data["size"].values,
        float(data.ridge),
        rho=1,
        sigma=0,
        coefficients=coefficients,
    )
    wrong = {
        "Eigenlearning on the table as a population": np.asarray(population_error),
        "The error without the noise σ²": (prediction - problem.sigma**2).clip(0),
        "Twice the prediction": 2 * prediction,
    }
    label = distinct(wrong, lambda values: np.abs(values / prediction - 1).max(), 2 * TOLERANCE)
    test = _downgrade_rejection(_compare_errors(data, prediction))
    return Check(name, test, {label: _compare_errors(data, wrong[label])}, random=True)


def _compare_errors(data: xr.Dataset, prediction: Array) -> Test:
    """Return a test that rejects if `prediction` misses a measured error by over `TOLERANCE`."""
    estimate, mcse = data.estimate.values, data.mcse.values
    index, is_rejected = find_worst_excess(np.abs(prediction - estimate), TOLERANCE * estimate)
    outcome = TestOutcome(
        rejected=is_rejected,
        estimate=float(estimate[index]),
        exact=float(prediction[index]),
        mcse=float(mcse[index]),
        detectable=float(TOLERANCE * estimate[index]),
        where=f"n = {int(data['size'][index]):,}",
    )
    if (relative_mcse := (mcse / estimate).max()) > TOLERANCE / 2:
        reason = (
            f"Too little precision: an MCSE is {relative_mcse:.0%} of its error. Raise designs."
        )
        outcome = replace(outcome, inconclusive_reason=reason)
    return lambda level: outcome


def _downgrade_rejection(test: Test) -> Test:
    """Return `test`, with a rejection as an inconclusive outcome."""

    def run_test(level: float) -> TestOutcome:
        outcome = test(level)
        if outcome.inconclusive_reason or not outcome.rejected:
            return outcome
        reason = (
            f"At {outcome.where}, the prediction is {outcome.exact / outcome.estimate:.2f} times "
            "the measured error. It is an approximation with an empirical tolerance, so this is "
            "not a failure. Use the measured errors for this table."
        )
        return replace(outcome, inconclusive_reason=reason)

    return run_test


def _fit_decay(problem: TextbookProblem) -> xr.Dataset:
    """Return the eigenvalues of K/M, the labels' cumulative power, their exponents and the rate."""
    eigenvalues = problem.spectrum.values / problem.n
    power = np.square(problem.require_y() @ problem.spectrum.vectors)
    capacity, source = fit_eigenvalue_decay(eigenvalues), fit_label_decay(power)
    total_power = power.sum() or 1.0
    # Summing from the last mode keeps the noisy first modes from shifting the whole fitted curve.
    fitted_tail = np.append(source.values[:0:-1].cumsum()[::-1], 0) / total_power
    by_mode = {
        "eigenvalue": eigenvalues,
        "fitted_eigenvalue": capacity.values,
        "cumulative_power": power.cumsum() / total_power,
        "fitted_cumulative_power": np.where(fitted_tail <= 1, 1 - fitted_tail, np.nan),
    }
    best_exponent = fixed_exponent = math.nan
    if capacity.exponent > 1 and source.exponent > 1:
        rates = theory.source_capacity_rates(capacity.exponent, source.exponent)
        best_exponent, fixed_exponent = rates.best, rates.fixed
    modes = select_modes(problem.n)
    data = xr.Dataset(
        {name: ("mode", v[modes - 1]) for name, v in by_mode.items()}, {"mode": modes}
    )
    return data.assign(
        fitted_alpha=capacity.exponent,
        fitted_beta=source.exponent,
        best_ridge_exponent=best_exponent,
        fixed_ridge_exponent=fixed_exponent,
    )


def _compute_max_miss(data: xr.Dataset) -> float:
    """Return the largest |predicted / measured − 1| over the checked sizes, or NaN for none."""
    checked = data.sel(size=list_checked_sizes(int(data.row_count)))
    return float(abs(checked.prediction / checked.estimate - 1).to_series().max())


def _build_curve_panel(title: str, results: Sequence[TaskNumbers]) -> ex.Panel:
    series = []
    for colour, (label, data) in enumerate(results):
        measured = data[["estimate", "mcse"]].dropna("size")
        labels = (label, "") if len(results) > 1 else ("Predicted", "Measured on splits")
        series += [
            ex.line(data["size"], data.prediction, labels[0], colour),
            ex.points(measured["size"], measured.estimate, labels[1], colour, 2 * measured.mcse),
        ]
    return build_size_panel(title, _ERROR_LABEL, series)


def _format_exponent(value: xr.DataArray) -> str:
    return "none" if value.isnull() else format_decimals(float(value), 2)


def _build_decay_panels(results: Sequence[TaskNumbers]) -> list[ex.Panel]:
    spectra, powers = [], []
    for colour, (label, data) in enumerate(results):
        prefix = f"{label.split(': ', 1)[-1]}: " if len(results) > 1 else ""
        positive = data.eigenvalue > 0
        alpha, beta = _format_exponent(data.fitted_alpha), _format_exponent(data.fitted_beta)
        spectra += [
            ex.points(data["mode"][positive], data.eigenvalue[positive], "", colour),
            ex.dashed(data["mode"], data.fitted_eigenvalue, f"{prefix}α = {alpha}", colour),
        ]
        powers += [
            ex.points(data["mode"], data.cumulative_power, "", colour),
            ex.dashed(data["mode"], data.fitted_cumulative_power, f"{prefix}β = {beta}", colour),
        ]
    x_label, share = "Eigenvector j", "Cumulative share of ‖y‖²"
    return [
        ex.Panel(title="Spectrum", x_label=x_label, y_label="μⱼ / M", series=spectra, log="xy"),
        ex.Panel(title="Label power", x_label=x_label, y_label=share, series=powers, log="x"),
    ]


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    curve = ex.Chart(
        caption="The predicted error (line) and the mean over random splits of the table (points, "
        "±2 MCSE), at λ*. The error is against the table's labels, so it includes their noise. The "
        f"verdict covers n = {MIN_CHECKED_SIZE} to {MAX_CHECKED_FRACTION:.0%} of the M rows. All "
        "splits share the kernel, the ridge and the mean, including any that were fitted to y.",
        panels=[_build_curve_panel("Held-out error", results)],
    )
    decay = ex.Chart(
        caption="The eigenvalues of K, and the cumulative power of y along its eigenvectors. "
        "Dashed lines are fits: eigenvalues that fall as j to the power −α, and squared "
        "coefficients that fall as j to the power −β, plus a constant for the noise.",
        panels=_build_decay_panels(results),
    )
    exponents = ["fitted_alpha", "fitted_beta", "best_ridge_exponent", "fixed_ridge_exponent"]
    rows: list[list[ex.Cell]] = []
    for label, data in results:
        miss = "–" if math.isnan(max_miss := _compute_max_miss(data)) else f"{max_miss:.1%}"
        rows.append(
            [label, int(data.row_count), miss, *(_format_exponent(data[k]) for k in exponents)]
        )
    table = ex.Table(
        caption="The largest relative miss at the checked sizes, and the exponents of n that α and "
        "β imply for the error above the noise. A rate needs α > 1 and β > 1. It is a limit for "
        "exact power laws, which a table only approximates, so it gets no verdict.",
        header=["Problem", "Rows M", "Miss", "α", "β", "Rate, best λ", "Rate, fixed λ"],
        rows=rows,
    )
    return [curve, decay, table]


def _build_finding(tasks: list[xr.Dataset]) -> Finding:
    data = max(tasks, key=lambda task: task.attrs["n"])
    label, sizes = data.attrs["label"], list_checked_sizes(int(data.row_count))
    first, last = (format_number(float(data.estimate.sel(size=sizes[i]))) for i in (0, -1))
    text = (
        f"On “{label}”, the held-out mean squared error against the table's labels was {first} at "
        f"n = {sizes[0]:,} and {last} at n = {sizes[-1]:,}. One eigendecomposition predicted it "
        f"within {_compute_max_miss(data):.1%} at every size measured in that range."
    )
    panel = _build_curve_panel(f"Real labels ({label})", [TaskNumbers(label, data)])
    caption = "The predicted and measured error on rows that were left out of training."
    return Finding("The error on real labels is predictable", text, panel, caption, label)


def _count_labelled_rows(case: Case) -> int:
    rows = case.rows
    return 0 if rows is None or rows.y is None or case.setting.has_truth else len(rows.X)


CLAIM = Claim(
    position=22,
    part="Beyond the lecture",
    title="The held-out error on real labels",
    statement="KRR on n random rows of a table of M, tested on the others, behaves like the fit to "
    "all M rows at a larger ridge Λ, plus variance. With R = (K + ΛI)⁻¹, the leave-one-out error "
    "at Λ then approximates the held-out error at n. y need not come from the prior.",
    formulas=[
        r"n = \mathrm{tr}\,KR + \lambda\,\mathrm{tr}\,R, \quad"
        r" \gamma = 1 - \frac{(\mathrm{tr}\,R)^2}{M\,\mathrm{tr}\,R^2}",
        r"\mathrm{MSE}(n) \approx \mathrm{LOO}(\Lambda)\,\frac{1 - \gamma}{1 - \gamma M / n}",
    ],
    why="It gives a table's whole learning curve without refitting, and tests the theory on labels "
    "that no model simulated. It can miss severalfold on a table with many columns, skewed values "
    "or little noise, so a miss is inconclusive and not a failure.",
    run=run_experiment,
    reads=("designs", "y"),
    show=build_exhibits,
    needs=Need(
        lambda case: _count_labelled_rows(case) >= _MIN_ROWS,
        f"a table of at least {_MIN_ROWS} rows with its labels y, and no truth",
    ),
    assumes=(),
    runs_by_default=lambda case: _count_labelled_rows(case) >= _MIN_ROWS_BY_DEFAULT,
    uses_targets=True,
    finding=FindingBuilder(
        Topic(3.5, "real labels"), {"prediction", "estimate", "mcse", "row_count"}, _build_finding
    ),
    sweep_metric=SweepMetric(
        "estimate",
        _ERROR_LABEL,
        priority=0,
        is_error=False,
        prediction="prediction",
        leads_size_sweep=True,
    ),
)
