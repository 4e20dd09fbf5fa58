"""The least-norm fit's error peaks where n = p, and the error at λ* does not."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    MATCHED_TRUTH,
    SAME_INPUTS,
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    Test,
    at_each,
    at_most,
    identity,
    mean_compared,
    mean_loss,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.learning_curve import compute_bayes_risk_curve
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import compute_exact_risk, compute_test_loss_distributions
from gpstudy.maths.solvers.dense import compute_conditioning_ridge
from gpstudy.maths.spectrum import compute_min_ridge
from gpstudy.maths.theory.curves import compute_variance_sd
from gpstudy.simulation.draws.losses import simulate_losses
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.risk_exhibits import TEST_ERROR, format_error_label

# Nearer to n = p, the errors' tails are too heavy for their mean to be tested.
_MIN_PEAK_DISTANCE = 10
_EVEN_SIZE_COUNT = 10
_RIDGELESS = np.zeros(1)
# x·x/p exceeds this less than once in 10¹⁴ rows.
_KERNEL_MAX = 60


def run_experiment(case: Case) -> Outcome:
    problem, p = case.problem, case.setting.dimensions
    rho, sigma = problem.rho, problem.sigma
    sizes = _select_sizes(problem.n, p)
    # These have the second moment of N(0, I), so the mean over them is that over all test inputs.
    X_test = np.sqrt(p) * np.eye(p)
    parts, curves = [], []
    for _ in range(case.effort.designs):
        X = case.design(problem.n, case.rng)
        if not problem.is_noiseless:
            curves.append(compute_bayes_risk_curve(problem.replace(X=X), X_test))
        parts.append([_compute_ridgeless_risk(problem.replace(X=X[:n]), X_test) for n in sizes])
    bias2, variance, rounding = np.array(parts).transpose(2, 0, 1)
    at_lam_star = np.array(curves)
    exact = np.array([theory.double_descent_risk(n, p, rho, sigma) for n in sizes.tolist()])
    is_testable = np.abs(sizes - p) >= _MIN_PEAK_DISTANCE
    where, n_over_p = at_each("n", sizes[is_testable].tolist()), sizes[is_testable] / p
    variance_sd = [compute_variance_sd(n, p, sigma) for n in sizes[is_testable].tolist()]

    def test_mean_variance(claimed: Array) -> Test:
        slack = (rounding * variance)[:, is_testable].mean(axis=0)
        return mean_compared(variance[:, is_testable], "=", claimed, where, slack, variance_sd)

    # The classical σ²p/n is the control, unless no n is near enough to p to tell it apart.
    classical = sigma**2 / n_over_p
    is_distinct = (np.abs(classical - exact[is_testable, 1]) > 2 * np.array(variance_sd)).any()
    label, wrong = ("σ²p/n", classical) if is_distinct else ("No variance", 0 * n_over_p)
    risk = bias2 + variance
    slack = 100 * SUM_ROUNDING * rho**2
    variance_check = Check(
        "The mean variance of the least-norm fit",
        test_mean_variance(exact[is_testable, 1]),
        {label: test_mean_variance(wrong)},
        random=True,
    )
    simulated_size = int(sizes[is_testable][-1])
    if problem.is_noiseless:  # The error is then 0 from n = p, and λ* is the least-norm fit.
        simulated_size = min(problem.n, max(p // 2, 1))
    checks = [
        *([] if problem.is_noiseless else [variance_check]),
        identity(
            "Its squared bias, on every design",
            bias2[:, is_testable],
            exact[is_testable, 0],
            rho**2 * rounding[:, is_testable],
            {"No bias": 0, "ρ²|1 − n/p|": rho**2 * np.abs(1 - n_over_p)},
            where * len(bias2),
        ),
        _check_simulation(case, simulated_size),
    ]
    if problem.n > 1 and not problem.is_noiseless:
        rising = at_most(np.nan_to_num(np.diff(risk)), 0, slack)
        controls = {
            "Nor does it at λ = 0": rising,
            "It never falls": at_most(-np.diff(at_lam_star), 0, slack),
        }
        name = "At λ*, a further row never raises the error"
        checks.append(Check(name, at_most(np.diff(at_lam_star), 0, slack), controls, "≤"))
    data = xr.Dataset(
        {
            "errors": (("design", "size"), risk),
            "estimate": ("size", np.where(is_testable, risk.mean(axis=0), np.nan)),
            "mcse": (
                "size",
                np.where(is_testable, risk.std(axis=0, ddof=1), np.nan) / np.sqrt(len(risk)),
            ),
            "median": ("size", np.median(np.nan_to_num(risk, nan=np.inf), axis=0)),
            "exact": ("size", exact.sum(axis=1)),
        },
        {"size": sizes},
    )
    if not problem.is_noiseless:
        data["at_lam_star"] = "size", at_lam_star.mean(axis=0)[sizes - 1]
    return Outcome(data, checks)


def _select_sizes(n: int, p: int) -> np.typing.NDArray[np.int_]:
    near_peak = p + np.array([-_MIN_PEAK_DISTANCE, -4, 0, 4, _MIN_PEAK_DISTANCE])
    sizes = np.union1d(np.linspace(1, n, _EVEN_SIZE_COUNT).round().astype(int), near_peak)
    return sizes[(sizes >= 1) & (sizes <= n)]


def _compute_ridgeless_risk(problem: TextbookProblem, X_test: Array) -> tuple[float, float, float]:
    """Return bias², variance and their relative rounding error at λ = 0, or NaNs."""
    try:
        risk = compute_exact_risk(problem, problem.validate_ridges(_RIDGELESS), X_test, None)
    except InputError:  # At n = p, some designs are numerically singular.
        return np.nan, np.nan, np.nan
    gram = problem.gram_matrix
    rounding = gram.estimate_solve_rounding(compute_conditioning_ridge(gram, _RIDGELESS)[0])
    return risk.bias2[0], risk.variance[0], rounding


def _check_simulation(case: Case, n: int) -> Check:
    problem, X_test, replicate_count = case.problem_of(n), case.X_test, case.effort.replicates
    exact = compute_exact_risk(problem, _RIDGELESS, X_test, None)
    loss = simulate_losses(problem, _RIDGELESS, X_test, None, replicate_count, case.rng).loss
    return mean_loss(
        "The simulated error of the least-norm fit",
        loss.mean(),
        compute_test_loss_distributions(problem, _RIDGELESS, X_test, replicate_count),
        exact.total,
        {"No variance term": exact.bias2, "No bias term": exact.variance},
        at_each("n", [n]),
        _compute_ridgeless_risk(problem, X_test)[2] * (problem.rho**2 + exact.total),
    )


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    def build_panel(label: str, data: xr.Dataset) -> ex.Panel:
        n, p = data["size"], data.attrs["dimensions"]
        scales = data.attrs["rho"], data.attrs["sigma"]
        every_n = np.arange(1, int(n[-1]) + 1)
        exact = np.array([sum(theory.double_descent_risk(k, p, *scales)) for k in every_n.tolist()])
        series = [
            ex.line(every_n, np.where(np.isfinite(exact), exact, np.nan), "λ = 0: formula", 0),
            ex.points(n, data.estimate, "Mean of designs", 0, 2 * data.mcse),
            ex.dotted(n, data["median"], "Median", 1),
            *([ex.dashed(n, data.at_lam_star, "At λ*", 2)] if "at_lam_star" in data else []),
            ex.vertical(p, "n = p"),
        ]
        return ex.Panel(
            title=label,
            x_label="Sample size n",
            y_label=format_error_label(TEST_ERROR),
            series=series,
            log="y" if data.attrs["sigma"] > 0 else "",
        )

    caption = (
        "Each design's error is exact over all test inputs. Means over designs have bars of ±2 "
        f"MCSE, and are tested and drawn only where |n − p| ≥ {_MIN_PEAK_DISTANCE}."
    )
    return [ex.Chart(caption=caption, panels=[build_panel(*result) for result in results])]


def _has_testable_sizes(case: Case) -> bool:
    setting = case.setting
    if (setting.kernel, setting.inputs) != ("dot", "gaussian"):
        return False
    is_far = max(setting.dimensions - 1, setting.n - setting.dimensions) >= _MIN_PEAK_DISTANCE
    is_resolvable = case.problem.lam >= compute_min_ridge(_KERNEL_MAX * setting.n)
    return is_far and (is_resolvable or case.problem.is_noiseless)


CLAIM = Claim(
    position=21,
    part="Beyond the lecture",
    title="Double descent",
    statement="With p Gaussian inputs and a linear kernel, the least-norm fit (λ = 0) has a mean "
    "test error that is infinite around n = p, and falls again beyond it. At λ* there is no peak.",
    formulas=[
        r"E[\text{test}] = \rho^2 \max(0, 1 - n/p) + \frac{\sigma^2 \min(n, p)}{|n - p| - 1}"
    ],
    why="More data can raise the error of the least-norm fit, but not that of KRR at λ*.",
    run=run_experiment,
    reads=("replicates", "designs", "test_input_count"),
    show=build_exhibits,
    supports_zero_noise=True,
    needs=Need(
        _has_testable_sizes,
        "the dot kernel with gaussian inputs, with over 10 dimensions or an n at least 10 above "
        f"them, and σ²/ρ² of 0 or at least {compute_min_ridge(_KERNEL_MAX):.2g} times n",
    ),
    assumes=(MATCHED_TRUTH, SAME_INPUTS),
    sweep_metric=SweepMetric("estimate", "Mean test error at λ = 0", priority=5),
)
