"""The error and the coverage of a fitted model, when the data come from another."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy import special

from gpstudy.claims import (
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    Test,
    at_each,
    at_least,
    distinct,
    frequency,
    mean_loss,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.krr import build_posterior_solver
from gpstudy.maths.risk import (
    ErrorDistribution,
    compute_exact_risk,
    compute_misspecified_risk,
)
from gpstudy.maths.solvers.dense import compute_conditioning_ridge
from gpstudy.reporting.panels import build_risk_panel
from gpstudy.reporting.text import format_number
from gpstudy.simulation.draws.losses import build_loss_dataset, simulate_errors
from gpstudy.study.experiments import input_sampling
from gpstudy.study.experiments.claim import (
    TEST_INPUT_KEYS,
    Finding,
    FindingBuilder,
    SweepMetric,
    Topic,
)
from gpstudy.study.experiments.loss_checks import bound_error_rounding
from gpstudy.study.experiments.risk_exhibits import (
    TEST_ERROR,
    build_test_error_table,
    describe_f,
    describe_simulated_error,
    format_error_label,
    get_f_source,
    select_lam_star,
)

LEVEL = 0.9
# Coverage is tested only where rounding moves it by far less than a Monte Carlo error.
_MAX_RELATIVE_ROUNDING = 1e-4


def run_experiment(case: Case) -> Outcome:
    inputs = {"new": case.X_risk, "training": None}
    outcomes = [_check_inputs(case, input_kind, X_test) for input_kind, X_test in inputs.items()]
    # The numbers of test and training inputs differ, so each has its own dimension.
    summaries = [outcome.data.drop_dims("point") for outcome in outcomes]
    data = xr.concat(summaries, "inputs_at").assign_coords(inputs_at=list(inputs))
    data = data.merge(_label_pointwise_coverage(outcomes[0].data, "test", case.X_risk))
    data = data.merge(_label_pointwise_coverage(outcomes[1].data, "training", case.problem.X))
    data.attrs["tested_on"] = input_sampling.describe_test_inputs(case)
    return Outcome(data, [check for outcome in outcomes for check in outcome.checks])


def _label_pointwise_coverage(data: xr.Dataset, prefix: str, X: Array) -> xr.Dataset:
    """Return the variables of `data` over `point` under `prefix`, with X if it has one column."""
    values = {"coverage": data.pointwise_coverage, "coverage_estimate": data.pointwise_estimate}
    if X.shape[1] == 1:
        values["x"] = xr.DataArray(X[:, 0])
    return xr.Dataset(
        {f"{prefix}_{name}": (f"{prefix}_point", array.values) for name, array in values.items()}
    )


def _check_inputs(case: Case, input_kind: str, X_test: Array | None) -> Outcome:
    problem, truth, lam, replicate_count = (
        case.problem,
        case.truth,
        case.lam,
        case.effort.replicates,
    )
    source, lam_star_index = (
        case.build_data_source(X_test),
        int(np.argmin(np.abs(lam - problem.lam))),
    )
    exact = compute_misspecified_risk(problem, lam, X_test, source)
    model_risk = compute_exact_risk(problem, lam, X_test, None).total
    ridges = compute_conditioning_ridge(problem.gram_matrix, lam)
    losses, distributions, pointwise_risk, rounding = [], [], [], np.empty(len(lam))
    for i, simulated_errors in enumerate(
        simulate_errors(problem, lam, X_test, source, replicate_count, case.rng)
    ):
        errors = ErrorDistribution.from_problem(problem, lam[i], X_test, source)
        pointwise_rounding = bound_error_rounding(problem, ridges[i], case.X_risk, source, errors)
        losses.append(np.square(simulated_errors).mean(axis=1))
        distributions.append(errors.build_loss_distribution(replicate_count))
        pointwise_risk.append(errors.covariance.diagonal() + errors.mean**2)
        rounding[i] = pointwise_rounding.mean()
        if i == lam_star_index:
            coverage = _check_coverage(
                case, input_kind, X_test, errors, simulated_errors, pointwise_rounding
            )
    data = build_loss_dataset(np.transpose(losses), lam, exact.total).merge(coverage.data)
    data = data.merge(exact.to_dataset(lam).drop_vars("risk")).assign(believed=("lam", model_risk))
    data["test_input_se"] = "lam", np.zeros(len(lam))
    if X_test is not None:
        data["test_input_se"][:] = input_sampling.estimate_sampling_error(
            case, np.array(pointwise_risk)
        )
    wrong = {
        "The fitted model's own error": model_risk,
        "No bias term": exact.variance,
        "No variance term": exact.bias2,
    }
    name, where = f"The simulated error at {input_kind} inputs", at_each("λ", lam)
    checks = [mean_loss(name, data.estimate, distributions, exact.total, wrong, where, rounding)]
    checks += coverage.checks
    if source.random and truth.gram_matrix.can_resolve(truth.lam):
        matched_risk = compute_exact_risk(truth, truth.validate_ridges(), X_test, None).total[0]
        matched_errors = ErrorDistribution.from_problem(truth, truth.lam, X_test, source)
        slack = (
            rounding
            + bound_error_rounding(truth, truth.lam, case.X_risk, source, matched_errors).mean()
        )
        controls = {
            "The true model does no better": at_least(matched_risk, exact.total, slack=slack),
            "Twice the true model's error": at_least(exact.total, 2 * matched_risk, slack=slack),
        }
        name = f"No ridge beats the true model, at {input_kind} inputs"
        checks.append(Check(name, at_least(exact.total, matched_risk, where, slack), controls, "≥"))
        data = data.assign(matched=matched_risk)
    return Outcome(data, checks)


def _check_coverage(
    case: Case,
    input_kind: str,
    X_test: Array | None,
    errors: ErrorDistribution,
    simulated_errors: Array,
    pointwise_rounding: Array,
) -> Outcome:
    """Check the number of intervals that contain f at each input, which is binomial."""
    problem, replicate_count = case.problem, len(simulated_errors)
    variance = build_posterior_solver(problem).compute_posterior_variance(X_test)
    sd, error_variance = problem.rho * np.sqrt(variance), errors.covariance.diagonal()
    covered_counts = (np.abs(simulated_errors) <= special.ndtri((1 + LEVEL) / 2) * sd).sum(axis=0)
    testable_indices = np.flatnonzero(pointwise_rounding < _MAX_RELATIVE_ROUNDING * error_variance)
    where = [f"input {index + 1}" for index in testable_indices]

    def compute_coverage(width: float) -> Array:
        error_sd = np.sqrt(error_variance.clip(1e-300))
        return theory.interval_coverage(width * sd, error_sd, LEVEL, errors.mean)

    def test_coverage(claimed: Array) -> Test:
        if not len(testable_indices):
            return undecided("The error is too small for double precision to measure.")
        return frequency(
            covered_counts[testable_indices], replicate_count, "=", claimed[testable_indices], where
        )

    exact = compute_coverage(1)
    wrong = {"The nominal 90%": np.full(len(sd), LEVEL), "Half the width": compute_coverage(0.5)}
    label = distinct(wrong, lambda other: np.abs(other - exact).max(), 5 / np.sqrt(replicate_count))
    name = f"The coverage of 90% intervals at {input_kind} inputs"
    data = xr.Dataset(
        {
            "coverage": exact.mean(),
            "coverage_estimate": covered_counts.mean() / replicate_count,
            "lowest_coverage": exact.min(),
            "pointwise_coverage": ("point", exact),
            "pointwise_estimate": ("point", covered_counts / replicate_count),
        }
    )
    return Outcome(
        data, [Check(name, test_coverage(exact), {label: test_coverage(wrong[label])}, random=True)]
    )


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    at_new_inputs = [TaskNumbers(label, data.sel(inputs_at="new")) for label, data in results]
    panels = []
    for label, data in at_new_inputs:
        extra = [ex.dashed(data.lam, data.believed, "If the model were right", None)]
        if "matched" in data:
            extra.append(ex.horizontal(float(data.matched), "The true model", 2))
        panels.append(
            build_risk_panel(label, data, format_error_label(TEST_ERROR, data.attrs), *extra)
        )
    caption = (
        "The formula against data simulated from the truth, with a band of ±2 MCSE. λ* is the "
        "fitted model's."
    )
    return [
        ex.Chart(caption=caption, panels=panels),
        build_test_error_table(at_new_inputs),
        *_build_coverage_exhibits(results),
    ]


def _describe_coverage(data: xr.Dataset) -> str:
    """Return a sentence with the mean and the lowest coverage over the test inputs."""
    coverage = data.test_coverage.values
    index = int(coverage.argmin())
    location = f"x = {format_number(float(data.test_x[index]))}" if "test_x" in data else None
    return (
        f"The coverage of {LEVEL:.0%} intervals is {coverage.mean():.1%} on average over the test "
        f"inputs, and lowest at {location or f'test input {index + 1}'}: {coverage[index]:.1%}."
    )


def _build_coverage_panel(title: str, data: xr.Dataset) -> ex.Panel:
    """Return coverage against the input if it has one column, or else in increasing order."""
    series = []
    if "test_x" in data:
        order = np.argsort(data.test_x.values)
        x, x_label = data.test_x.values[order], "Input x"
        series.append(
            ex.points(data.training_x, 100 * data.training_coverage, "Training inputs", 2)
        )
    else:
        order = np.argsort(data.test_coverage.values)
        x, x_label = np.arange(1.0, len(order) + 1), "Test inputs, in order of coverage"
    series += [
        ex.points(x, 100 * data.test_coverage_estimate[order], "Test inputs: simulated", 1),
        ex.line(x, 100 * data.test_coverage[order], "Test inputs: formula", 0),
        ex.horizontal(100 * LEVEL, f"Nominal {LEVEL:.0%}"),
    ]
    y_label = f"Coverage of f in % (f {get_f_source(data.attrs)})"
    return ex.Panel(title=title, x_label=x_label, y_label=y_label, series=series)


def _build_coverage_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    """Return the chart of coverage at each input, and the table of its mean and minimum."""
    sentences = [f"{label}: {_describe_coverage(data)}" for label, data in results]
    chart = ex.Chart(
        caption=" ".join(["Coverage at each input, at λ*.", *sentences]),
        panels=[_build_coverage_panel(*result) for result in results],
    )
    rows: list[list[ex.Cell]] = []
    for label, data in results:
        for inputs in data.inputs_at.values:
            at_lam_star = select_lam_star(data.sel(inputs_at=inputs))
            coverages = (
                at_lam_star.coverage,
                at_lam_star.coverage_estimate,
                at_lam_star.lowest_coverage,
            )
            percentages = [f"{float(coverage):.1%}" for coverage in coverages]
            rows.append(
                [
                    label,
                    str(inputs),
                    float(at_lam_star.believed),
                    float(at_lam_star.exact),
                    *percentages,
                ]
            )
    table = ex.Table(
        caption="At λ*: the error against f under the fitted model's prior and under the truth, "
        f"and the probability that a {LEVEL:.0%} interval holds f.",
        header=[
            *("Problem", "Inputs", "Error under the model", "Error under the truth"),
            *("Mean coverage", "Simulated", "Lowest coverage"),
        ],
        rows=rows,
    )
    return [chart, table]


def _build_finding(tasks: list[xr.Dataset]) -> Finding:
    """Describe the task with the lowest coverage at any test input."""
    data = min(tasks, key=lambda data: float(data.test_coverage.min()))
    label = data.attrs["label"]
    error = describe_simulated_error(TEST_ERROR, data.sel(inputs_at="new"))
    return Finding(
        "Error and coverage under the stated truth",
        f"On “{label}”, at λ*, {error} {_describe_coverage(data)} {describe_f(data.attrs)}",
        _build_coverage_panel(f"Coverage ({label})", data),
        "The probability that the fitted model's interval holds f, at each input.",
        problem=label,
    )


CLAIM = Claim(
    position=18,
    part="Beyond the lecture",
    title="Error and coverage under another truth",
    statement="If the data come from a kernel k₀ with scales ρ₀ and σ₀, KRR with the weights w at "
    "an input z has the error e below, which is never less than the true model's. An interval of "
    "± t posterior standard deviations s holds f(z) with the probability below. For a fixed f, the "
    "first term of e is the squared bias, and that bias also shifts the interval.",
    formulas=[
        r"e = \rho_0^2 (k_0(z, z) - 2 w^\top k_{0,z} + w^\top K_0 w) + \sigma_0^2 \|w\|^2",
        r"\text{coverage} = 2 \Phi(t s / \sqrt{e}) - 1",
    ],
    why="It gives the effect of a misspecified prior on the error and on interval coverage.",
    run=run_experiment,
    reads=("replicates", "lam", "truth", *TEST_INPUT_KEYS),
    show=build_exhibits,
    needs=Need(lambda case: case.setting.has_truth, "a truth"),
    assumes=(),
    finding=FindingBuilder(
        Topic(4, "coverage"),
        {"exact", "estimate", "mcse", "test_input_se", "test_coverage"},
        _build_finding,
    ),
    sweep_metric=SweepMetric("estimate", TEST_ERROR, priority=4),
)
