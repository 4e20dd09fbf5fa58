"""The in-sample error against f is bounded by a count of the large eigenvalues."""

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
    at_least,
    identity,
    upper_bound,
)
from gpstudy.claims import exhibits as ex
from gpstudy.maths import theory
from gpstudy.maths.risk import compute_prior_risk
from gpstudy.study.experiments.claim import SweepMetric, get_positive_ridge_keys
from gpstudy.study.experiments.loss_checks import POSITIVE_RIDGE
from gpstudy.study.experiments.risk_exhibits import IN_SAMPLE_ERROR


def run_experiment(case: Case) -> Outcome:
    problem, lam = case.problem, case.lam[case.lam > 0]
    mu, rho, sigma, n = problem.gram_matrix.eigenvalues, problem.rho, problem.sigma, problem.n
    risk = compute_prior_risk(mu, lam, rho, sigma, n).total
    bound = np.array([theory.spectral_bound(mu, ridge, rho, sigma) for ridge in lam])
    lower, upper = np.array([theory.spectral_bracket(mu, ridge, rho, sigma) for ridge in lam]).T
    scale, is_large = (lam * rho**2 + sigma**2) / n, mu >= lam[:, None]
    head, tail = scale * is_large.sum(axis=1), scale * (~is_large @ mu) / lam
    where = at_each("λ", lam)
    checks = [
        upper_bound(
            "The lecture's bound",
            risk,
            bound,
            {
                "No sum over j > J": head,
                "No σ²": bound - sigma**2 / n * bound / scale,
                "A quarter of it": bound / 4,
            },
            where,
        ),
        identity(
            "Its two forms agree",
            head + tail,
            bound,
            SUM_ROUNDING * bound,
            {"No sum over j > J": head, "No J": tail},
            where,
        ),
        upper_bound(
            "The sharper upper bound",
            risk,
            upper,
            {"min for max": lower, "Half of it": upper / 2},
            where,
        ),
        Check(
            "The lower bound",
            at_least(risk, lower, where),
            {"max for min": at_least(risk, upper), "Twice it": at_least(risk, 2 * lower)},
            "≥",
        ),
    ]
    values = {"risk": risk, "bound": bound, "lower": lower, "upper": upper}
    data = xr.Dataset({name: ("lam", value) for name, value in values.items()}, {"lam": lam})
    return Outcome(data.assign(ratio=data.bound / data.risk), checks)


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    panels = [
        ex.Panel(
            title=label,
            x_label="Ridge λ",
            y_label="Bound / exact error",
            series=[
                ex.line(data.lam, data.ratio, "The lecture's bound", 0),
                ex.dashed(data.lam, data.upper / data.risk, "Sharper upper bound", 1),
                ex.dotted(data.lam, data.lower / data.risk, "Lower bound", 2),
                ex.horizontal(1),
            ],
            log="xy",
        )
        for label, data in results
    ]
    caption = (
        "Each bound divided by the exact in-sample error against f, for f simulated from the "
        "prior. The sharper upper bound and the lower bound coincide at λ*."
    )
    return [ex.Chart(caption=caption, panels=panels)]


CLAIM = Claim(
    position=12,
    part="A truth drawn from the prior",
    title="The spectral bound",
    statement="Each eigenvalue μ adds at most min(1, μ/λ)(λρ² + σ²)/n to the in-sample error "
    "against f. The effective dimension N gives a sharper upper bound, and a lower bound.",
    formulas=[
        r"R \le \frac{\lambda \rho^2 + \sigma^2}{n} \sum_j \min(1, \mu_j / \lambda)",
        r"\min(\lambda \rho^2, \sigma^2) \frac{N}{n} \le R"
        r" \le \max(\lambda \rho^2, \sigma^2) \frac{N}{n}",
    ],
    why="Unlike the naive bound, it is smaller for a kernel whose eigenvalues decay faster.",
    run=run_experiment,
    reads=get_positive_ridge_keys,
    show=build_exhibits,
    needs=POSITIVE_RIDGE,
    supports_zero_noise=True,
    sweep_metric=SweepMetric("risk", IN_SAMPLE_ERROR, priority=12),
)
