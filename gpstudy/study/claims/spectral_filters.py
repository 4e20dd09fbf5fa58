"""Other estimators g(K)y: their error, their bounds against ridge, and their saturation."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy import special

from gpstudy.claims import (
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Outcome,
    TaskNumbers,
    at_each,
    at_least,
    identity,
    mean_loss,
    upper_bound,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import EPS, Array
from gpstudy.maths import theory
from gpstudy.maths.filters import FILTERS, RIDGE, SpectralFilter
from gpstudy.maths.risk import (
    compute_exact_risk,
    compute_test_loss_distributions,
)
from gpstudy.maths.solvers.spectral import compute_training_risk
from gpstudy.reporting.text import format_number
from gpstudy.simulation.draws.losses import build_loss_dataset, simulate_losses
from gpstudy.study.experiments.claim import TEST_INPUT_KEYS, Finding, FindingBuilder, Topic
from gpstudy.study.experiments.loss_checks import check_training_loss
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    TEST_ERROR,
    build_size_panel,
    describe_f,
    format_error_label,
    select_lam_star,
)

GRADIENT_FLOW = FILTERS["gradient-flow"]
ANY_TRUTH_BOUND, PRIOR_BOUND = 1.69, 1.22
# One eigenvalue at each of these μ/λ comes within 0.1% of both suprema.
_EIGENVALUE_RATIOS = np.geomspace(0.1, 30, 200)
# Saturation is checked on μⱼ = n j^−α with squared coefficients j^−β, whatever the problem.
# Ridge saturates at both values of β, and iterated ridge at the second.
_ALPHA, _BETAS = 2.0, (8.0, 12.0)
_CUTOFFS, _TERM_COUNT = np.array([300.0, 3000.0]), 60_000
# The plotted curves have ρ = σ = 1. Terms past `_CURVE_TERM_COUNT` change no visible digit.
_CURVE_SIZES = 10 ** np.arange(1, 10)
_CURVE_CUTOFFS, _CURVE_TERM_COUNT = np.geomspace(0.5, 200, 150), 2000


def run_experiment(case: Case) -> Outcome:
    filters = list(FILTERS.values()) if case.estimator is RIDGE else [RIDGE, case.estimator]
    seed = int(case.rng.integers(2**63))  # All estimators get the same data sets.
    inputs = {"training": None, "new": case.X_test}
    checks, datasets = [], []
    for estimator in filters:
        outcomes = [_check_simulation(case, estimator, *item, seed) for item in inputs.items()]
        checks += [check for outcome in outcomes for check in outcome.checks]
        errors = xr.concat([outcome.data for outcome in outcomes], "inputs_at")
        saturation = _check_saturation(estimator)
        checks += saturation.checks
        datasets.append(errors.merge(saturation.data))
    if GRADIENT_FLOW in filters:
        checks += _check_gradient_flow_bounds(case)
    coordinates = {"filter": [estimator.name for estimator in filters], "inputs_at": list(inputs)}
    return Outcome(xr.concat(datasets, "filter").assign_coords(coordinates), checks)


def _check_simulation(
    case: Case, estimator: SpectralFilter, input_kind: str, X_test: Array | None, seed: int
) -> Outcome:
    problem, lam, replicate_count = case.problem, case.lam, case.effort.replicates
    rng = np.random.default_rng(seed)
    loss = simulate_losses(problem, lam, X_test, None, replicate_count, rng, estimator).loss
    exact = compute_exact_risk(problem, lam, X_test, None, estimator)
    data = build_loss_dataset(loss, lam, exact.total).drop_vars("loss")
    name = f"The simulated error of {estimator.label}, at {input_kind} inputs"
    other = GRADIENT_FLOW if estimator is RIDGE else RIDGE
    wrong = {
        f"The formula of {other.label}": compute_exact_risk(
            problem, lam, X_test, None, other
        ).total,
        "No bias term": exact.variance,
        "No variance term": exact.bias2,
    }
    if X_test is None:
        check = check_training_loss(name, case, estimator, data.estimate, exact.total, wrong)
        return Outcome(data, [check])
    distributions = compute_test_loss_distributions(
        problem, lam, X_test, replicate_count, estimator
    )
    where, rounding = at_each("λ", lam), _bound_test_rounding(case, estimator, X_test)
    check = mean_loss(name, data.estimate, distributions, exact.total, wrong, where, rounding)
    return Outcome(data, [check])


def _bound_test_rounding(case: Case, estimator: SpectralFilter, X_test: Array) -> Array:
    """Bound the change of the bias by a rounding error E in the joint Gram matrix.

    It is at most ρ²‖E‖(1 + ‖w‖²). The simulation and the formula have the same weights w.
    """
    problem = case.problem
    unit_noise_problem = problem.replace(sigma=1.0)
    weights2 = compute_exact_risk(unit_noise_problem, case.lam, X_test, None, estimator).variance
    norm = problem.gram_matrix.norm + np.trace(problem.gram(X_test))
    return np.asarray(100 * EPS * norm * problem.rho**2 * (1 + weights2))


def _check_gradient_flow_bounds(case: Case) -> list[Check]:
    """Check both bounds on the problem, and on single eigenvalues, which nearly attain them."""
    problem, lam = case.problem, case.lam
    flow, ridge = (
        estimator.compute_factors(_EIGENVALUE_RATIOS, np.ones(1))
        for estimator in (GRADIENT_FLOW, RIDGE)
    )
    single_where = [f"one eigenvalue, {label}" for label in at_each("μ/λ", _EIGENVALUE_RATIOS)]

    def compute_ratios(ridges: Array, f: Array | None) -> Array:
        flow_risk, ridge_risk = (
            compute_exact_risk(problem, ridges, None, f, estimator).total
            for estimator in (GRADIENT_FLOW, RIDGE)
        )
        return np.divide(flow_risk, ridge_risk, out=np.ones(len(ridges)), where=ridge_risk > 0)

    truths = {
        "f = 0": np.zeros(problem.n),
        "f in the RKHS": case.rkhs_function.values(problem.X),
        "f from the prior": None,
    }
    ratios = [compute_ratios(lam, f) for f in truths.values()]
    checks = [
        upper_bound(
            f"Gradient flow has at most {ANY_TRUTH_BOUND} times the error of ridge, for any truth",
            np.concatenate([*ratios, np.square(flow.fit_fraction / ridge.fit_fraction)[0]]),
            ANY_TRUTH_BOUND,
            {"At most 1.68 times": 1.68},
            [f"{truth}, {label}" for truth in truths for label in at_each("λ", lam)] + single_where,
        )
    ]
    if problem.is_noiseless:  # Both errors are 0 at λ* = 0.
        return checks
    # With ρ = σ = λ = 1, one eigenvalue adds μ(1 − g)² + g² to the error.
    flow_term, ridge_term = (
        _EIGENVALUE_RATIOS * factors.residual_fraction[0] ** 2 + factors.fit_fraction[0] ** 2
        for factors in (flow, ridge)
    )
    prior_ratios = np.append(
        compute_ratios(problem.validate_ridges(), None), flow_term / ridge_term
    )
    name, where = "Under the prior at λ*, that ratio is", ["this problem", *single_where]
    return [
        *checks,
        upper_bound(
            f"{name} at most {PRIOR_BOUND}",
            prior_ratios,
            PRIOR_BOUND,
            {"At most 1.21": 1.21},
            where,
        ),
        Check(
            f"{name} at least 1",
            at_least(prior_ratios, 1, where),
            {"At least 1.01": at_least(prior_ratios, 1.01)},
            "≥",
        ),
    ]


def _check_saturation(estimator: SpectralFilter) -> Outcome:
    """Check s in bias² ~ J^−s, with J = (n/λ)^(1/α). The variance grows as J/n for every filter."""
    index = np.arange(1.0, _TERM_COUNT + 1)
    residual = estimator.compute_factors(index**-_ALPHA, _CUTOFFS**-_ALPHA).residual_fraction
    log_span = math.log(_CUTOFFS[1] / _CUTOFFS[0])
    rows = []
    for beta in _BETAS:
        terms = np.square(residual) * index**-beta
        bias2 = terms.sum(axis=1)
        errors = _bound_bias_remainder(estimator, beta, terms)
        exponent = -_ALPHA * theory.source_capacity_rates(_ALPHA, beta, estimator.name).bias2
        slack = -np.log1p(-errors).sum() / log_span + SUM_ROUNDING
        rows.append((math.log(bias2[0] / bias2[1]) / log_span, exponent, slack))
    measured, predicted, slacks = np.transpose(rows)
    wrong = {"No saturation": np.array(_BETAS) - 1, "The saturation of ridge": 2 * _ALPHA}
    if estimator is not RIDGE:
        wrong = dict(reversed(wrong.items()))
    name = f"The exponent s of the bias of {estimator.label}, for a smooth truth"
    data = xr.Dataset(
        {
            "bias_exponent": ("beta", measured),
            "predicted_bias_exponent": ("beta", predicted),
            "best_error": ("size", _compute_best_errors(estimator)),
        },
        {"beta": list(_BETAS), "size": _CURVE_SIZES},
    )
    return Outcome(data, [identity(name, measured, predicted, slacks, wrong, at_each("β", _BETAS))])


def _bound_bias_remainder(estimator: SpectralFilter, beta: float, terms: Array) -> Array:
    """Bound the relative difference of each row's sum of `terms` from its leading power of J."""
    order = 2 * estimator.qualification
    excess = beta - order * _ALPHA
    if excess > 1:
        # Each term is J^(−2qα) j^−excess (1 + x)^(−2q) for x = (j/J)^α, and (1 + x)^−m ≥ 1 − mx.
        return np.asarray(
            order * _CUTOFFS**-_ALPHA * special.zeta(excess - _ALPHA) / special.zeta(excess)
        )
    # The sum of a unimodal function differs from its integral by at most its maximum.
    remainder = terms.max(axis=1) + _TERM_COUNT ** (1 - beta) / (beta - 1)
    return np.asarray(remainder / (terms.sum(axis=1) - remainder))


def _compute_best_errors(estimator: SpectralFilter) -> Array:
    """Return the least in-sample error over λ at each of `_CURVE_SIZES`, for the first β."""
    errors = []
    for n in _CURVE_SIZES.tolist():
        index = np.arange(1.0, min(n, _CURVE_TERM_COUNT) + 1)
        mu, energy, lam = n * index**-_ALPHA, n * index ** -_BETAS[0], n * _CURVE_CUTOFFS**-_ALPHA
        errors.append(np.add(*compute_training_risk(mu, energy, lam, n, estimator)).min())
    return np.array(errors)


def _iterate_filters(data: xr.Dataset) -> list[tuple[int, str, xr.Dataset]]:
    """Return the colour, the label and the data of each estimator in `data`."""
    return [
        (list(FILTERS).index(name), FILTERS[name].label.capitalize(), data.sel(filter=name))
        for name in data["filter"].values
    ]


def _build_error_panel(title: str, data: xr.Dataset, input_kind: str) -> ex.Panel:
    series = []
    for colour, label, errors in _iterate_filters(data.sel(inputs_at=input_kind)):
        series.append(ex.line(data.lam, errors.exact, label, colour))
        series.append(ex.points(data.lam, errors.estimate, "", colour, 2 * errors.mcse))
    return ex.Panel(
        title=title,
        x_label="Ridge λ",
        y_label=format_error_label(IN_SAMPLE_ERROR if input_kind == "training" else TEST_ERROR),
        series=[*series, ex.vertical(data.attrs["lam_star"], "λ*")],
        log="xy",
    )


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    panels = [
        _build_error_panel(label, data, input_kind)
        for label, data in results
        for input_kind in data.inputs_at.values
    ]
    caption = (
        "Lines are the formulas. Points are means over data sets drawn through PyMC, with bars of "
        "±2 MCSE. All estimators and ridges share those data sets."
    )
    # The saturation example is the same in every task.
    entries = {entry[0]: entry for _, data in results for entry in _iterate_filters(data)}
    ridge_error = results[0].data.best_error.sel(filter=RIDGE.name)
    curves, ratios, rows = [], [], list[list[ex.Cell]]()
    for colour, label, data in (entries[key] for key in sorted(entries)):
        curves.append(ex.line(data["size"], data.best_error, label, colour))
        ratios.append(ex.line(data["size"], data.best_error / ridge_error, label, colour))
        exponents = zip(data.predicted_bias_exponent.values, data.bias_exponent.values, strict=True)
        cells = [f"{predicted:g} ({measured:.3f})" for predicted, measured in exponents]
        rows.append([label, FILTERS[data["filter"].item()].formula, *cells])
    saturation = ex.Chart(
        caption=f"The exact error at the best λ, for eigenvalues n j^−{_ALPHA:g}, squared "
        f"coefficients j^−{_BETAS[0]:g} and σ = 1. It falls as n^(−s/(s + 1)). This example does "
        "not depend on the problem.",
        panels=[
            build_size_panel("At the best λ", format_error_label(IN_SAMPLE_ERROR), curves),
            build_size_panel("Relative to ridge", "Error / error of ridge", ratios),
        ],
    )
    table = ex.Table(
        caption=f"The exponent s at α = {_ALPHA:g}: predicted, and in brackets measured as the "
        f"slope of the squared bias from J = {_CUTOFFS[0]:,.0f} to {_CUTOFFS[1]:,.0f}.",
        header=["Estimator", "g(μ)", *(f"s at β = {beta:g}" for beta in _BETAS)],
        rows=rows,
    )
    return [ex.Chart(caption=caption, panels=panels), saturation, table]


def _build_finding(tasks: list[xr.Dataset]) -> Finding:
    data = tasks[0]
    label, selected = data.attrs["label"], select_lam_star(data).sel(inputs_at="training")
    errors, exponents = [], []
    for _, name, values in _iterate_filters(selected):
        errors.append(f"{format_number(float(values.exact))} for {name.lower()}")
        exponents.append(f"{float(values.bias_exponent[0]):.1f} for {name.lower()}")
    return Finding(
        "Ridge saturates on a smooth truth",
        f"On “{label}”, at λ = {format_number(float(selected.lam))}, the in-sample error against f "
        f"is {', '.join(errors)}. {describe_f(data.attrs)} For a smoother truth, with "
        f"α = {_ALPHA:g} and β = {_BETAS[0]:g}, the best error falls as n^(−s/(s + 1)), with "
        f"s = {', '.join(exponents)}.",
        _build_error_panel(f"Estimators ({label})", data, "training"),
        "The error of each estimator at each value of its regularisation parameter λ.",
        problem=label,
    )


CLAIM = Claim(
    position=24,
    part="Beyond the lecture",
    title="Other estimators",
    statement="An estimator g(K)y shrinks each eigendirection of K by the factor g(μ), and a truth "
    "with coefficients c along them has the error below. Gradient flow, stopped at t = 1/λ, has at "
    f"most {ANY_TRUTH_BOUND} times the in-sample error of ridge for any truth, and between 1 and "
    f"{PRIOR_BOUND} times under the prior at λ*. In the rate of source and capacity, ridge "
    "saturates at s = 2α and iterated ridge at 4α. Gradient flow and principal components reach "
    "s = β − 1 for every β.",
    formulas=[
        r"\text{bias}^2 = \frac{1}{n} \sum_j c_j^2 (1 - g(\mu_j))^2",
        r"\text{variance} = \frac{\sigma^2}{n} \sum_j g(\mu_j)^2",
    ],
    why="Early stopping loses little against ridge, and gains where the truth is much smoother "
    "than the kernel's prior.",
    run=run_experiment,
    reads=("replicates", "lam", *TEST_INPUT_KEYS),
    show=build_exhibits,
    runs_by_default=lambda case: case.estimator is not RIDGE,
    supports_estimators=True,
    supports_zero_noise=True,
    finding=FindingBuilder(
        Topic(6, "estimators"), {"exact", "estimate", "mcse", "bias_exponent"}, _build_finding
    ),
)
