"""A Matérn kernel has the lecture's rate, with α = 2ν + 1 on one input."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    at_each,
    identity,
    mean_loss,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import build_training_loss_distribution, compute_exact_risk
from gpstudy.maths.spectrum import compute_min_ridge
from gpstudy.simulation.draws.losses import simulate_losses
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    build_size_panel,
    format_error_label,
)

SIZES = [round(size) for size in np.geomspace(10, 1e6, 11)]
# The integral omits boundary effects, of about one effective dimension, and the input spacing.
_MIN_DIMENSION, _INPUTS_PER_DIMENSION, _RELATIVE_TOLERANCE = 100, 100, 0.02


def run_experiment(case: Case) -> Outcome:
    setting, nu = case.setting, KERNELS[case.setting.kernel].smoothness or 0.0
    sizes = case.sizes(8, least=10)
    if setting.dimensions == 1:
        sizes = [n for n in SIZES if case.problem.lam >= compute_min_ridge(n)] or sizes
    risk = np.array([_compute_risk(case.problem_of(n)) for n in sizes])
    data, simulation = _check_simulation(case)
    data = data.assign_coords(size=sizes).assign(
        risk=("size", risk), exponent=1 / (1 + 2 * nu / setting.dimensions) - 1
    )
    if setting.dimensions > 1:
        return Outcome(data, [simulation])

    def compute_integral(nu: float) -> Array:
        scales = float(np.ravel(setting.lengthscale)[0]), setting.rho, setting.sigma
        return np.array([theory.matern_risk(n, nu, *scales) for n in sizes])

    dimension, predicted = risk * sizes / setting.sigma**2, compute_integral(nu)
    is_testable = (dimension >= _MIN_DIMENSION) & (dimension * _INPUTS_PER_DIMENSION <= sizes)
    name = "The exact error is within 2% of the integral"
    untestable = undecided(
        "No n up to 10⁶ has an effective dimension between 100 and n/100, where the integral "
        "holds. Lower lengthscale to raise that dimension, or raise sigma to lower it."
    )
    check = Check(name, untestable, {"The integral for ν + 1": untestable})
    if is_testable.any():
        wrong = {"The integral for ν + 1": compute_integral(nu + 1), "1/π for 1/2π": 2 * predicted}
        check = identity(
            name,
            risk[is_testable],
            predicted[is_testable],
            _RELATIVE_TOLERANCE * predicted[is_testable],
            {label: values[is_testable] for label, values in wrong.items()},
            at_each("n", np.array(sizes)[is_testable].tolist()),
        )
    data = data.assign(integral=("size", predicted), dimension=("size", dimension))
    return Outcome(data, [check, simulation])


def _compute_risk(problem: TextbookProblem) -> float:
    return float(compute_exact_risk(problem, problem.validate_ridges(), None, None).total[0])


def _check_simulation(case: Case) -> tuple[xr.Dataset, Check]:
    sizes, replicate_count = case.sizes(3, least=10), case.effort.replicates
    losses, exact, distributions = [], [], []
    for n in sizes:
        problem = case.problem_of(n)
        losses.append(
            simulate_losses(
                problem, problem.validate_ridges(), None, None, replicate_count, case.rng
            ).loss[:, 0]
        )
        exact.append(_compute_risk(problem))
        distributions.append(
            build_training_loss_distribution(problem, problem.lam, replicate_count)
        )
    estimate = np.mean(losses, axis=1)
    data = xr.Dataset(
        {
            "estimate": ("simulated_size", estimate),
            "mcse": ("simulated_size", np.std(losses, axis=1, ddof=1) / np.sqrt(replicate_count)),
        },
        {"simulated_size": sizes},
    )
    wrong = {"The rate 1/n": exact[0] * sizes[0] / np.array(sizes), "Twice": 2 * np.array(exact)}
    name = "The simulated error is the exact one"
    return data, mean_loss(name, estimate, distributions, exact, wrong, at_each("n", sizes))


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    curves, rows = dict[str, list[ex.Series]](), list[list[ex.Cell]]()
    for colour, (label, data) in enumerate(results):
        has_integral, n = "integral" in data, data["size"].values
        series = curves.setdefault("d = 1" if has_integral else "d > 1: no verdict on the rate", [])
        series.append(ex.line(n, data.risk, label.split(": ", 1)[-1], colour))
        series.append(ex.points(data.simulated_size, data.estimate, "", colour, 2 * data.mcse))
        if has_integral:
            series.append(ex.dashed(n, data.integral, "", colour))
        slope = np.diff(np.log(data.risk.values[-2:])) / np.diff(np.log(n[-2:]))
        last_slope = float(slope[0]) if len(slope) else "–"
        ratio = f"{float(data.risk[-1] / data.integral[-1]):.4f}" if has_integral else "–"
        rows.append([label, int(n[-1]), float(data.exponent), last_slope, ratio])
    panels = [
        build_size_panel(title, format_error_label(IN_SAMPLE_ERROR), series)
        for title, series in curves.items()
    ]
    caption = "The exact error at λ* (solid) and PyMC's simulation (points)."
    if any("integral" in data for _, data in results):
        caption += " Dashed lines are the integral."
    if any("integral" not in data for _, data in results):
        caption += " In more than one dimension only the simulation is checked, and not the rate."
    table = ex.Table(
        caption="At the largest n: the limiting exponent, and the slope of the last step.",
        header=["Problem", "n", "1/α − 1", "Slope", "Error / integral"],
        rows=rows,
    )
    return [ex.Chart(caption=caption, panels=panels), table]


def _is_matern_on_a_cube(case: Case) -> bool:
    definition = KERNELS.get(case.setting.kernel)
    return bool(definition and definition.state_space) and case.setting.inputs in (
        "uniform",
        "grid",
    )


CLAIM = Claim(
    position=19,
    part="Beyond the lecture",
    title="The rate of a Matérn kernel",
    statement="A Matérn kernel of smoothness ν on one input has the spectral density S(ω), which "
    "falls as ω to the power −α with α = 2ν + 1. Its error at λ* then falls with the lecture's "
    "exponent 1/α − 1. In d dimensions, α = 1 + 2ν/d.",
    formulas=[
        r"R(\lambda^*) \approx \frac{1}{2\pi} \int \frac{S(\omega)}{1 + n S(\omega) / \sigma^2}"
        r" \, d\omega"
    ],
    why="It extends the rate to Matérn kernels, and shows how the rate worsens with dimension.",
    run=run_experiment,
    reads=("replicates",),
    show=build_exhibits,
    needs=Need(_is_matern_on_a_cube, "a Matérn kernel with uniform or grid inputs"),
    runs_by_default=lambda case: False,
    is_slow=True,
    linear_time=True,
    sweep_metric=SweepMetric("estimate", IN_SAMPLE_ERROR, priority=6),
)
