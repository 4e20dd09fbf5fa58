"""No ridge, and no other estimator, beats KRR at λ* under the prior."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Outcome,
    TaskNumbers,
    at_each,
    distinct,
    mean_compared,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.threads import create_block_executor
from gpstudy.core.validation import Array
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import build_named_kernel
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import compute_exact_risk
from gpstudy.maths.solvers.dense import solve_ridge_system
from gpstudy.simulation.draws.losses import simulate_losses
from gpstudy.simulation.draws.prior import draw_prior
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.claim import RIDGE_TOPIC, TEST_INPUT_KEYS, FindingClause, SweepMetric
from gpstudy.study.experiments.incorrect_formulas import compute_incorrect_ridges
from gpstudy.study.experiments.input_sampling import compute_pointwise_risk, estimate_sampling_error
from gpstudy.study.experiments.risk_exhibits import TEST_ERROR, format_error_label

# The slope at λ* is symmetric about zero, which makes Student's test safe. The step is small
# enough for its bias, of order step², to vanish beside the Monte Carlo error.
_STEP_FACTORS = np.array([1 / 1.001, 1.001])
_LOG_STEP = float(np.ptp(np.log(_STEP_FACTORS)))


def run_experiment(case: Case) -> Outcome:
    problem, lam, replicate_count = case.problem, case.lam, case.effort.replicates
    lam_star_index, checks, excess = int(np.argmin(np.abs(lam - problem.lam))), [], []
    for input_kind, X_test in {"training": None, "new": case.X_risk}.items():
        label, wrong = _select_control_ridge(problem, X_test)
        ridges = np.concatenate([lam, problem.lam * _STEP_FACTORS, wrong * _STEP_FACTORS])
        loss = simulate_losses(problem, ridges, X_test, None, replicate_count, case.rng).loss
        on_grid, around_best, around_wrong = np.split(loss, [len(lam), len(lam) + 2], axis=1)
        slope, wrong_slope = np.diff(around_best) / _LOG_STEP, np.diff(around_wrong) / _LOG_STEP
        excess.append(on_grid - on_grid[:, [lam_star_index]])
        wrong_excess = around_wrong[:, 1] - on_grid[:, lam_star_index]
        others = np.column_stack([np.delete(excess[-1], lam_star_index, axis=1), wrong_excess])
        rounding = SUM_ROUNDING * on_grid[:, lam_star_index].mean()
        slope_rounding = rounding / _LOG_STEP
        where = at_each("λ", [*np.delete(lam, lam_star_index), wrong])
        checks += [
            Check(
                f"The slope of the error in log λ is zero at λ*, at {input_kind} inputs",
                mean_compared(slope, "=", 0, [""], slope_rounding),
                {
                    f"It is zero at {label}": mean_compared(
                        wrong_slope, "=", 0, [label], slope_rounding
                    )
                },
                random=True,
            ),
            _check_excess_loss(
                f"Other ridges add error, at {input_kind} inputs", others, rounding, where, label
            ),
        ]
    kernel_excess, kernel_rounding = _simulate_wrong_kernel_excess(case)
    where = [f"{input_kind} inputs" for input_kind in ("training", "new")]
    checks.append(
        _check_excess_loss(
            "KRR with a wrong kernel adds error",
            kernel_excess,
            kernel_rounding,
            where,
            "The wrong kernel",
        )
    )
    exact = [compute_exact_risk(problem, lam, X_test, None).total for X_test in (None, case.X_risk)]
    standard_error = estimate_sampling_error(case, compute_pointwise_risk(case))
    data = xr.Dataset(
        {
            "excess_loss": (("inputs_at", "replicate", "lam"), excess),
            "rival_excess_loss": (("replicate", "inputs_at"), kernel_excess),
            "risk": (("inputs_at", "lam"), exact),
            "test_input_se": (("inputs_at", "lam"), [np.zeros(len(lam)), standard_error]),
        },
        {"inputs_at": ["training", "new"], "lam": lam},
    )
    return Outcome(data, checks)


def _check_excess_loss(
    name: str, excess: Array, rounding: float, where: list[str], control_label: str
) -> Check:
    """Check that each column of `excess`, a loss minus that at λ*, has a mean ≥ 0.

    The control asserts the opposite for the last column.
    """
    control = {
        f"{control_label} is best": mean_compared(excess[:, -1:], "≤", 0, where[-1:], rounding)
    }
    return Check(name, mean_compared(excess, "≥", 0, where, rounding), control, "≥", random=True)


def _select_control_ridge(problem: TextbookProblem, X_test: Array | None) -> tuple[str, float]:
    _ = problem.spectrum  # The simulation needs it, and the risk then reuses its eigenvalues.

    def compute_risk_ratio(lam: float) -> float:
        wrong, right = compute_exact_risk(problem, np.array([lam, problem.lam]), X_test, None).total
        return float(wrong / right)

    ridges = compute_incorrect_ridges(problem)
    label = distinct(ridges, compute_risk_ratio, 1.3)
    return label, ridges[label]


def _simulate_wrong_kernel_excess(case: Case) -> tuple[Array, float]:
    """Return the loss with a wrong kernel minus the loss at λ*, and a rounding bound."""
    problem, n = case.problem, case.problem.n
    model = ModelFile.find("spectral").build(problem, case.X_risk)
    f, f_test, y = draw_prior(model, ["f", "f_test", "y"], case.effort.replicates, case.rng)
    inputs = problem.with_inputs(case.X_risk)
    # This lengthscale is far too short for any true kernel.
    wrong_kernel = build_named_kernel(
        "matern12", 0.02 * np.where(inputs.std(axis=0) > 0, inputs.std(axis=0), 1)
    )
    truth = np.hstack([f, f_test])

    def fit_kernel(kernel: Kernel) -> Array:
        cross = evaluate_kernel(kernel, inputs, problem.X)
        weights = solve_ridge_system(cross[:n], problem.lam, y.T)
        return np.vstack([y.T - problem.lam * weights, cross[n:] @ weights])

    with create_block_executor() as pool:
        wrong_fit, fitted = pool.map(fit_kernel, [wrong_kernel, problem.kernel])
    errors = [np.square(values.T - truth) for values in (wrong_fit, fitted)]
    excess = errors[0] - errors[1]
    mean_excess = np.column_stack([excess[:, :n].mean(axis=1), excess[:, n:].mean(axis=1)])
    # The error at λ* is independent of y, so rounding in the fit adds only its own square.
    fit_rounding = (
        problem.gram_matrix.estimate_solve_rounding(problem.lam) ** 2 * np.square(fitted).mean()
    )
    return mean_excess, float(fit_rounding + SUM_ROUNDING * errors[1].mean())


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    def build_panel(label: str, data: xr.Dataset) -> ex.Panel:
        series = [ex.vertical(data.attrs["lam_star"], "λ*")]
        for colour, input_kind in enumerate(data.inputs_at.values):
            selected = data.sel(inputs_at=input_kind)
            min_risk, excess = selected.risk.min(), selected.excess_loss
            error = 2 * excess.std("replicate") / np.sqrt(data.sizes["replicate"]) / min_risk
            series.append(
                ex.line(data.lam, selected.risk / min_risk, f"At {input_kind} inputs", colour)
            )
            series.append(
                ex.points(data.lam, 1 + excess.mean("replicate") / min_risk, "", colour, error)
            )
        return ex.Panel(
            title=label,
            x_label="Ridge λ",
            y_label=format_error_label("Relative error"),
            series=series,
            log="xy",
        )

    caption = (
        "The error divided by its least value. Lines are exact for these inputs. Points come from "
        "differences from λ* on the same draws, with bars of ±2 MCSE."
    )
    return [ex.Chart(caption=caption, panels=[build_panel(*result) for result in results])]


CLAIM = Claim(
    position=11,
    part="A truth drawn from the prior",
    title="The best ridge is σ²/ρ²",
    statement="The error is least at λ*, on training and on new inputs. Being the posterior mean, "
    "KRR at λ* also beats every other estimator under this prior.",
    formulas=[r"\operatorname{argmin}_\lambda R(\lambda) = \lambda^* = \sigma^2 / \rho^2"],
    why="If the prior and the noise are known, there is nothing to tune.",
    run=run_experiment,
    reads=("replicates", "lam", *TEST_INPUT_KEYS),
    show=build_exhibits,
    finding=FindingClause(RIDGE_TOPIC, ", and is least at λ*"),
    sweep_metric=SweepMetric("risk", TEST_ERROR, priority=11),
)
