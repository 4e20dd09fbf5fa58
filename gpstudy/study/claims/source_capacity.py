"""The rate for a truth that is smoother or rougher than the kernel's prior."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    SquaredNorm,
    TaskNumbers,
    at_each,
    identity,
    mean_loss,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.kernels.power_law import PowerLawKernel
from gpstudy.maths.risk import DataSource
from gpstudy.maths.spectrum import compute_ridge_filter
from gpstudy.maths.theory.source_capacity import SourceCapacityGrid
from gpstudy.simulation.draws.losses import simulate_errors
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    build_size_panel,
    format_error_label,
)

SIZES = [10, 32, 100, 316, 1000, 3162, 10**4, 31_623, 10**5, 10**6]
# A slope is not tested if its distance from the limit can exceed this.
_MAX_SLOPE_TOLERANCE = 0.1
_LOG_SPAN = np.log(SIZES[-1] / SIZES[-2])


def run_experiment(case: Case) -> Outcome:
    alpha, lam, truth = case.setting.alpha, case.problem.lam, case.truth
    beta = case.setting.truth_alpha or alpha
    grids = [SourceCapacityGrid(n, alpha, beta, truth.rho, truth.sigma) for n in SIZES]
    best_cutoffs = [grid.find_best_log_cutoff() for grid in grids]
    best = np.array([sum(g.compute_risk(x)) for g, x in zip(grids, best_cutoffs, strict=True)])
    bias2, variance = np.transpose(
        [grid.compute_risk(grid.compute_log_cutoff(lam)) for grid in grids]
    )
    rates, fixed = theory.source_capacity_rates(alpha, beta), bias2 + variance
    best_slack = fixed_slack = np.inf
    if grids[-1].has_power_law:
        # Far from the limit these overflow, and the tolerance is then infinite.
        with np.errstate(all="ignore"):
            best_slack = _bound_best_ridge_slope_error(grids[-2:], best_cutoffs[-2:])
            fixed_slack = _bound_fixed_ridge_slope_error(grids[-2:], lam)
    wrong = {
        "No limit to the gain from smoothness": 1 / beta - 1,
        "The lecture's rate": 1 / alpha - 1,
        "The rate 1/n": -1,
        "No fall with n": 0,
    }
    wrong_at_fixed_ridge = {
        "The best ridge's rate": rates.best,
        "No fall with n": 0,
        "The rate 1/n": -1,
    }
    simulated, simulation = _check_simulation(case, beta)
    checks = [
        _check_slope("at the best ridge", best, rates.best, best_slack, wrong),
        _check_slope("at a fixed ridge", fixed, rates.fixed, fixed_slack, wrong_at_fixed_ridge),
        simulation,
    ]
    curves = {"best": best, "fixed": fixed, "bias2": bias2, "variance": variance}
    data = xr.Dataset({name: ("size", value) for name, value in curves.items()}, {"size": SIZES})
    data = data.assign(
        best_slope=_compute_last_slope(best),
        best_exponent=rates.best,
        fixed_slope=_compute_last_slope(fixed),
        fixed_exponent=rates.fixed,
        noiseless_exponent=rates.bias2,
    )
    return Outcome(data.merge(simulated), checks)


def _compute_last_slope(errors: Array) -> float:
    return float(np.log(errors[-1] / errors[-2]) / _LOG_SPAN)


def _check_slope(
    ridge: str, errors: Array, exponent: float, slack: float, wrong: dict[str, float]
) -> Check:
    name = f"The slope from n = 10⁵ to 10⁶, {ridge}"
    if slack <= _MAX_SLOPE_TOLERANCE:
        return identity(name, _compute_last_slope(errors), exponent, slack + SUM_ROUNDING, wrong)
    untestable = undecided(
        "At these exponents and scales, the rate need not have set in by n = 10⁶."
    )
    return Check(name, untestable, dict.fromkeys(wrong, untestable))


def _bound_slope_error(relative_errors: Sequence[float]) -> float:
    """Bound the change in a slope whose two endpoints have these `relative_errors`."""
    return float(-np.log1p(-np.array(relative_errors)).sum() / _LOG_SPAN)


def _bound_best_ridge_slope_error(grids: list[SourceCapacityGrid], cutoffs: list[float]) -> float:
    """Bound the slope's distance from its limit, by the remainders at two optimal cutoffs.

    These are the optimum of the exact error, and that of its leading terms.
    """
    relative_errors = []
    for grid, cutoff in zip(grids, cutoffs, strict=True):
        leading = grid.find_leading_log_cutoff()
        remainder = max(grid.bound_remainder(cutoff), grid.bound_remainder(leading))
        relative_errors.append(remainder / grid.compute_leading_risk(leading).sum())
    return _bound_slope_error(relative_errors)


def _bound_fixed_ridge_slope_error(grids: list[SourceCapacityGrid], lam: float) -> float:
    """Bound the slope's distance from its limit, by the remainders and the faster term."""
    start, end = leading = [
        grid.compute_leading_risk(grid.compute_log_cutoff(lam)) for grid in grids
    ]
    faster_term_effect = np.log((end / start).max() * start.sum() / end.sum()) / _LOG_SPAN
    relative_errors = [
        g.bound_remainder(g.compute_log_cutoff(lam)) / x.sum()
        for g, x in zip(grids, leading, strict=True)
    ]
    return float(faster_term_effect) + _bound_slope_error(relative_errors)


def _check_simulation(case: Case, beta: float) -> tuple[xr.Dataset, Check]:
    alpha, rho, sigma = case.setting.alpha, case.truth.rho, case.truth.sigma
    sizes, replicate_count, lam = (
        case.sizes(3, least=10),
        case.effort.replicates,
        case.problem.validate_ridges(),
    )
    estimate, distributions, rounding = [], [], []
    for n in sizes:
        problem = case.problem_of(n).replace(kernel=PowerLawKernel(alpha, n))
        truth = problem.replace(kernel=PowerLawKernel(beta, n), rho=rho, sigma=sigma)
        source = DataSource.from_problems(problem, truth, None, None)
        (errors,) = simulate_errors(problem, lam, None, source, replicate_count, case.rng)
        estimate.append(np.square(errors).mean())
        _, (kept,), (lost,) = compute_ridge_filter(n * problem.kernel.eigenvalues, lam)
        weights = (rho * lost) ** 2 * truth.kernel.eigenvalues + (sigma * kept) ** 2 / n
        distributions.append(SquaredNorm.from_weights(weights, replicate_count))
        # `shift` bounds the rounding error of the fit. That of the true K is relative to its norm.
        shift = problem.gram_matrix.estimate_solve_rounding(lam[0]) * np.hypot(rho, sigma * kept[0])
        fit_rounding = 2 * shift * np.sqrt(weights.sum()) + shift**2
        rounding.append(fit_rounding + SUM_ROUNDING * n * rho**2)

    def compute_risks(beta: float, sigma: float) -> list[float]:
        return [sum(theory.source_capacity_risk(n, alpha, beta, lam[0], rho, sigma)) for n in sizes]

    exact = compute_risks(beta, sigma)
    wrong = {"The prior's coefficients": compute_risks(alpha, sigma), "Twice": 2 * np.array(exact)}
    name, where = "The simulated error at the fixed ridge", at_each("n", sizes)
    data = xr.Dataset(
        {
            "estimate": ("simulated_size", estimate),
            "mcse": ("simulated_size", [distribution.sd for distribution in distributions]),
        },
        {"simulated_size": sizes},
    )
    return data, mean_loss(name, estimate, distributions, exact, wrong, where, rounding)


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    best, fixed, rows = [], [], list[list[ex.Cell]]()
    for colour, (label, data) in enumerate(results):
        name = label.split(": ", 1)[-1].replace("true α", "β")
        best.append(ex.line(data["size"], data.best, name, colour))
        fixed.append(ex.line(data["size"], data.fixed, name, colour))
        fixed.append(
            ex.dotted(
                data["size"], data.bias2.where(data.bias2 > data.fixed.min() / 10), "", colour
            )
        )
        fixed.append(ex.points(data.simulated_size, data.estimate, "", colour, 2 * data.mcse))
        names = ("best_exponent", "best_slope", "fixed_exponent", "fixed_slope")
        rows.append([label, *(f"{float(data[x]):.3f}".replace("-", "−") for x in names)])
    panels = [
        build_size_panel(title, format_error_label(IN_SAMPLE_ERROR), series)
        for title, series in {"At the best ridge": best, "At the fixed ridge λ*": fixed}.items()
    ]
    caption = (
        "Exact errors, with PyMC's simulation as points. Dotted lines are the squared bias at the "
        "fixed ridge, drawn where it exceeds a tenth of the curve's least error."
    )
    table = ex.Table(
        caption="The predicted exponents, and the slopes from n = 10⁵ to 10⁶.",
        header=["Problem", "Best ridge", "Slope", "Fixed ridge", "Slope"],
        rows=rows,
    )
    return [ex.Chart(caption=caption, panels=panels), table]


def _is_power_law_grid(case: Case) -> bool:
    setting = case.setting
    kernels = {setting.kernel, setting.truth_kernel or setting.kernel}
    has_full_spectrum = setting.features is None and setting.truth_f is None
    return kernels == {"power-law"} and setting.inputs == "grid" and has_full_spectrum


CLAIM = Claim(
    position=20,
    part="Beyond the lecture",
    title="Source and capacity",
    statement="Let the eigenvalues fall as j to the power −α, and the truth's squared coefficients "
    "as j to the power −β. The lecture's prior is β = α. At the best ridge the rate improves "
    "with β, up to β = 2α + 1. At a fixed ridge it is never faster than 1/α − 1.",
    formulas=[
        r"s = \min(\beta - 1, \; 2 \alpha)",
        r"\min_\lambda R \sim n^{-s/(s + 1)}",
        r"R(\lambda) \sim n^{-\min(s/\alpha, \; 1 - 1/\alpha)}",
    ],
    why="It says when tuning the ridge changes the rate, and when only a smoother kernel can.",
    run=run_experiment,
    reads=("replicates", "truth"),
    show=build_exhibits,
    needs=Need(
        _is_power_law_grid,
        "the power-law kernel with grid inputs and no features, as the model and as the truth",
    ),
    assumes=(Need(lambda case: case.setting.truth_sigma != 0, "a positive sigma in the truth"),),
    runs_by_default=lambda case: case.setting.truth_alpha is not None,
    sweep_metric=SweepMetric("estimate", IN_SAMPLE_ERROR, priority=7),
)
