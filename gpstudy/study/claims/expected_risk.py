"""The expected in-sample error against f under the prior."""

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
    identity,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.limits import MAX_DENSE_ROWS
from gpstudy.maths.filters import RIDGE
from gpstudy.maths.risk import Risk, compute_exact_risk
from gpstudy.maths.solvers.selection import select_exact_path
from gpstudy.reporting.panels import build_risk_panel
from gpstudy.simulation.draws.losses import build_loss_dataset, simulate_losses
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.loss_checks import check_training_loss
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    create_ridge_finding_builder,
    format_error_label,
    format_estimator_label,
)


def run_experiment(case: Case) -> Outcome:
    problem, lam, replicates = case.problem, case.lam, case.effort.replicates
    # The simulation decomposes K first, so that the formulas reuse its eigenvalues.
    loss = simulate_losses(problem, lam, None, None, replicates, case.rng, case.estimator).loss
    exact = compute_exact_risk(problem, lam, None, None, case.estimator)
    data = build_loss_dataset(loss, lam, exact.total).merge(exact.to_dataset(lam).drop_vars("risk"))
    wrong = {
        "σ² for ρ² in the bias": problem.lam * exact.bias2 + exact.variance,
        "No bias term": exact.variance,
        "No variance term": exact.bias2,
    }
    name = "The simulated error is R(λ)"
    checks = [check_training_loss(name, case, case.estimator, data.estimate, exact.total, wrong)]
    if case.estimator is RIDGE and not problem.is_noiseless:
        checks.append(_check_effective_dimension(case, exact))
    return Outcome(data, checks)


def _check_effective_dimension(case: Case, exact: Risk) -> Check:
    problem = case.problem
    path = select_exact_path(problem.gram_matrix)
    dimension = path.get_solver(problem.lam).compute_effective_dimension()
    rounding = SUM_ROUNDING + path.estimate_risk_rounding(problem.lam)
    lam_star_index = int(np.argmin(np.abs(case.lam - problem.lam)))
    by_dimension = problem.sigma**2 * dimension / problem.n
    return identity(
        "R(λ*) = σ²N/n",
        exact.total[lam_star_index],
        by_dimension,
        rounding * by_dimension,
        {
            "ρ² for σ²": by_dimension / problem.lam,
            "The variance alone": exact.variance[lam_star_index],
        },
    )


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    caption = (
        "The formula against the mean loss of replicates drawn through PyMC. The second panel of "
        "each pair magnifies the difference, with a band of two Monte Carlo errors. All ridges "
        "share their replicates, so their differences are correlated."
    )
    panels = []
    for label, data in results:
        title = format_estimator_label(label, data)
        panels.append(build_risk_panel(title, data, format_error_label(IN_SAMPLE_ERROR)))
        panels.append(_build_difference_panel(title, data))
    return [ex.Chart(caption=caption, panels=panels)]


def _build_difference_panel(label: str, data: xr.Dataset) -> ex.Panel:
    error = 200 * data.mcse / data.exact
    return ex.Panel(
        title=f"{label}: difference",
        x_label="Ridge λ",
        y_label="Simulated − exact (%)",
        series=[
            ex.band(data.lam, -error, error, "±2 MCSE", 1),
            ex.horizontal(0),
            ex.points(data.lam, 100 * (data.estimate / data.exact - 1), "Simulated", 1),
        ],
        log="x",
    )


CLAIM = Claim(
    position=10,
    part="A truth drawn from the prior",
    title="The expected error",
    statement="For a truth drawn from the prior, the in-sample error against f depends on K only "
    "through its eigenvalues. At λ* it is σ² times the effective dimension per observation. "
    "For another estimator g(K)y, each eigenvalue adds (ρ²μ(1 − g(μ))² + σ²g(μ)²)/n.",
    formulas=[
        r"R(\lambda) = \frac{1}{n} \sum_j"
        r" \frac{\lambda^2 \rho^2 \mu_j + \sigma^2 \mu_j^2}{(\mu_j + \lambda)^2}",
        r"R(\lambda^*) = \frac{\sigma^2 N}{n}",
    ],
    why="The error of a design can be known before anything is measured.",
    run=run_experiment,
    reads=("replicates", "lam"),
    show=build_exhibits,
    needs=Need(
        lambda case: case.estimator is RIDGE or case.setting.n <= MAX_DENSE_ROWS,
        f"the estimator ridge, or at most {MAX_DENSE_ROWS:,} rows",
    ),
    supports_estimators=True,
    supports_zero_noise=True,
    linear_time=True,
    finding=create_ridge_finding_builder(IN_SAMPLE_ERROR),
    sweep_metric=SweepMetric("estimate", IN_SAMPLE_ERROR, priority=2),
)
