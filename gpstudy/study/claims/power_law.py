"""Eigenvalues that fall as j^−α give an error that falls as n^(1/α − 1), in the end."""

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
    TaskNumbers,
    at_each,
    identity,
    mean_loss,
    upper_bound,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import EPS
from gpstudy.maths import theory
from gpstudy.maths.distributions import compute_training_loss_distribution
from gpstudy.maths.kernels.power_law import PowerLawKernel
from gpstudy.maths.kernels.registry import build_named_kernel
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.theory.power_law import bound_correction_error
from gpstudy.reporting.text import format_decimals
from gpstudy.simulation.draws.losses import simulate_losses
from gpstudy.study.experiments.claim import RATE_TOPIC, Finding, FindingBuilder, SweepMetric
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    build_size_panel,
    format_error_label,
)

SIZES = [round(size) for size in np.geomspace(10, 1e6, 11)]
_MAX_CURVE_COUNT = 6
_FITTED_SIZES = slice(2, None)
_REFERENCE_KERNELS = {"matern12": "Matérn 1/2", "matern32": "Matérn 3/2", "rbf": "RBF"}


def run_experiment(case: Case) -> Outcome:
    parameters = case.setting.alpha, case.setting.rho, case.setting.sigma
    alpha, rho, sigma = parameters
    n, where = np.array(SIZES), at_each("n", SIZES)
    risk = np.array([theory.power_law_risk(size, *parameters) for size in SIZES])
    bound = np.array([theory.power_law_bound(size, *parameters) for size in SIZES])
    lower, upper = np.array([theory.power_law_bracket(size, *parameters) for size in SIZES]).T
    corrected = risk + [theory.power_law_correction(size, *parameters) for size in SIZES]

    # The slope is linear in the log errors, so their bounds carry over to it.
    slope_weights = np.linalg.pinv(np.vander(np.log(n[_FITTED_SIZES]), 2))[0]
    slope, raw_slope = (
        slope_weights @ np.log(corrected[_FITTED_SIZES]),
        slope_weights @ np.log(risk[_FITTED_SIZES]),
    )
    errors = np.array([bound_correction_error(size, *parameters) for size in SIZES[_FITTED_SIZES]])
    slope_slack = np.abs(slope_weights) @ -np.log1p(-errors.clip(max=1 - EPS)) + SUM_ROUNDING
    large_ridge = 10 * (sigma / rho) ** 2
    large_ridge_risk = [theory.power_law_risk(size, *parameters, large_ridge) for size in SIZES[:7]]
    large_ridge_bound = [
        theory.power_law_bound(size, *parameters, large_ridge) for size in SIZES[:7]
    ]
    # The bracket is a difference of two integrals, and inherits their rounding.
    slack, width = 1e4 * SUM_ROUNDING * corrected, sigma**2 / n
    simulated, simulation = _check_simulation(case)
    checks = [
        upper_bound(
            "The bound, at λ* and at 10λ*",
            [*risk, *large_ridge_risk],
            [*bound, *large_ridge_bound],
            {"The rate 1/n": [*bound[0] * n[0] / n, *large_ridge_bound]},
            where + [f"{size_label}, λ = 10λ*" for size_label in where[:7]],
        ),
        identity(
            "The error is within σ²/(2n) of the bracket's middle",
            risk,
            (lower + upper) / 2,
            width / 2 + slack,
            {"No tail term T(n)": corrected - width, "The bound in place of CJ": bound + width},
            where,
        ),
        identity(
            "The corrected slope is 1/α − 1",
            slope,
            1 / alpha - 1,
            slope_slack,
            {"The exponent α − 1": alpha - 1},
        ),
        simulation,
    ]
    values = {"risk": risk, "bound": bound, "lower": lower, "upper": upper, "corrected": corrected}
    data = xr.Dataset({name: ("size", value) for name, value in values.items()}, {"size": n})
    data = data.assign(
        slope=slope, raw_slope=raw_slope, local_slope=("size", np.gradient(np.log(risk), np.log(n)))
    )
    return Outcome(xr.merge([data, simulated, _compute_reference_spectra(case)]), checks)


def _check_simulation(case: Case) -> tuple[xr.Dataset, Check]:
    alpha, rho, sigma = case.setting.alpha, case.setting.rho, case.setting.sigma
    sizes, replicate_count, losses, distributions = (
        case.sizes(3, least=10),
        case.effort.replicates,
        [],
        [],
    )
    for n in sizes:
        problem = case.problem_of(n).replace(kernel=PowerLawKernel(alpha, n))
        losses.append(
            simulate_losses(
                problem, problem.validate_ridges(), None, None, replicate_count, case.rng
            ).loss[:, 0]
        )
        distributions.append(
            compute_training_loss_distribution(
                n * problem.kernel.eigenvalues, problem.lam, rho, sigma, replicate_count
            )
        )
    estimate = np.mean(losses, axis=1)
    exact = np.array([theory.power_law_risk(n, alpha, rho, sigma) for n in sizes])
    wrong = {
        "The exponent 2α": [theory.power_law_risk(n, 2 * alpha, rho, sigma) for n in sizes],
        "Twice σ": [theory.power_law_risk(n, alpha, rho, 2 * sigma) for n in sizes],
    }
    data = xr.Dataset(
        {
            "loss": (("simulated_size", "replicate"), losses),
            "estimate": ("simulated_size", estimate),
            "mcse": ("simulated_size", [distribution.sd for distribution in distributions]),
        },
        {"simulated_size": sizes},
    )
    name = "The simulated error on the grid"
    return data, mean_loss(name, estimate, distributions, exact, wrong, at_each("n", sizes))


def _compute_reference_spectra(case: Case) -> xr.Dataset:
    problem = case.problem
    kernels = [build_named_kernel(name, case.setting.lengthscale) for name in _REFERENCE_KERNELS]
    spectra = [GramMatrix(kernel, problem.X).eigenvalues / problem.n for kernel in kernels]
    return xr.Dataset(
        {"spectrum": (("neighbour", "index"), spectra)},
        {"neighbour": list(_REFERENCE_KERNELS.values())},
    )


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    errors, slopes, ratios, spectra = [], [], [], []
    index = np.arange(1.0, results[0].data.sizes["index"] + 1)
    for colour, (label, data) in enumerate(results):
        n, alpha = data["size"], data.attrs["alpha"]
        name = label.removeprefix(f"{data.attrs['problem']}: ")
        errors.append(ex.line(n, data.risk, name, colour))
        errors.append(ex.points(data.simulated_size, data.estimate, "", colour, 2 * data.mcse))
        ratios.append(ex.line(n, data.bound / data.risk, name, colour))
        ratios.append(ex.band(n, data.lower / data.risk, data.upper / data.risk, "", colour))
        slopes.append(ex.line(n, data.local_slope, name, colour))
        slopes.append(ex.horizontal(1 / alpha - 1, "", colour))
        spectra.append(
            ex.line(index, np.where(index**-alpha > 1e-14, index**-alpha, np.nan), name, colour)
        )
    reference_spectra = results[0].data.spectrum
    for draw, name in zip(
        (ex.dashed, ex.dotted, ex.line), reference_spectra.neighbour.values, strict=True
    ):
        spectra.append(draw(index, reference_spectra.sel(neighbour=name), str(name), None))
    chart = ex.Chart(
        caption="The exact error at λ* from the spectrum alone, with PyMC's simulation as points. "
        "Horizontal lines mark 1/α − 1, the limit of the local slope. For comparison, a Matérn "
        "kernel of smoothness ν has α = 2ν + 1 in one dimension, and the eigenvalues of RBF decay "
        "faster than any power.",
        panels=[
            build_size_panel("Error", format_error_label(IN_SAMPLE_ERROR), errors),
            ex.Panel(
                title="Local slope and its limit",
                x_label="Sample size n",
                y_label="Slope of log error in log n",
                series=slopes,
                log="x",
            ),
            build_size_panel("The bound, and the bracket (shaded)", "Bound / exact error", ratios),
            ex.Panel(
                title="Spectra",
                x_label="Index j",
                y_label="Eigenvalue μ / n",
                series=spectra,
                log="xy",
            ),
        ],
    )
    rows: list[list[ex.Cell]] = [
        [label]
        + [
            f"{float(x):.6f}".replace("-", "−")
            for x in (1 / data.attrs["alpha"] - 1, data.slope, data.raw_slope)
        ]
        + [float(data.bound[-1] / data.risk[-1])]
        for label, data in results
    ]
    table = ex.Table(
        caption="Slopes fitted over n = 10² to 10⁶, and the bound divided by the error at 10⁶.",
        header=["Problem", "1/α − 1", "Corrected slope", "Raw slope", "Bound / error"],
        rows=rows,
    )
    return [chart, table]


def _build_finding(tasks: list[xr.Dataset]) -> Finding:
    """Describe the task whose α is nearest to 2."""
    data = min(tasks, key=lambda data: abs(data.attrs["alpha"] - 2))
    alpha, slope = data.attrs["alpha"], float(data.raw_slope)
    text = (
        f"For eigenvalues that decay with the exponent α = {alpha:g}, the in-sample error against "
        f"a simulated f had the log-log slope {format_decimals(slope)} from n = 100 to a million. "
        f"The predicted limit is 1/α − 1 = {format_decimals(1 / alpha - 1)}."
    )
    # One curve for each α, with the other settings equal to those of `data`.
    fixed_keys = ("problem", "n", "rho", "sigma")
    tasks_by_alpha = {
        task.attrs["alpha"]: task
        for task in tasks
        if all(task.attrs[key] == data.attrs[key] for key in fixed_keys)
    }
    nearest = sorted(tasks_by_alpha, key=lambda other: abs(np.log(other / alpha)))[
        :_MAX_CURVE_COUNT
    ]
    series = []
    for colour, other in enumerate(sorted(nearest)):
        curve = tasks_by_alpha[other]
        series.append(ex.line(curve["size"], curve.risk, f"α = {other:g}", colour))
        series.append(ex.points(curve.simulated_size, curve.estimate, "", colour, 2 * curve.mcse))
    panel = build_size_panel("The rate", format_error_label(IN_SAMPLE_ERROR), series)
    return Finding(
        "The spectrum sets the rate",
        text,
        panel,
        "The exact error at λ* against n, with PyMC's simulation as points.",
    )


CLAIM = Claim(
    position=13,
    part="A truth drawn from the prior",
    title="Power-law spectra",
    statement="If the eigenvalues are n times j to the power −α, the error at λ* falls with the "
    "exponent 1/α − 1. At finite n it lies in a bracket one unit wide, where J = (n/λ)^(1/α), "
    "C = (π/α)/sin(π/α), and T(n) is the part of the integral beyond n.",
    formulas=[
        r"R(\lambda^*) \le \frac{\alpha}{\alpha - 1} \, n^{1/\alpha - 1}"
        r" (\sigma^2)^{1 - 1/\alpha} (\rho^2)^{1/\alpha}",
        r"CJ - T(n) - 1 \le \frac{n R}{\sigma^2} \le CJ - T(n)",
    ],
    why="Smoothness sets the rate: poor as α nears 1, 1/√n at α = 2, and nearly 1/n for large α.",
    run=run_experiment,
    reads=("replicates", "lengthscale"),
    ignores=("features",),
    show=build_exhibits,
    needs=Need(
        lambda case: (case.setting.kernel, case.setting.inputs) == ("power-law", "grid"),
        "the power-law kernel with grid inputs",
    ),
    finding=FindingBuilder(RATE_TOPIC, {"risk", "raw_slope", "estimate", "mcse"}, _build_finding),
    sweep_metric=SweepMetric("estimate", IN_SAMPLE_ERROR, priority=9),
)
