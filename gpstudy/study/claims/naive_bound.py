"""The sum of the loose bounds, at its best ridge, falls as 1/√n for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from gpstudy.claims import SUM_ROUNDING, Case, Check, Claim, Outcome, TaskNumbers, at_most, identity
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import compute_exact_risk
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    build_size_panel,
    format_error_label,
)


class _ErrorAndBounds(NamedTuple):
    error: float
    bound: float
    sharp_bound: float


def run_experiment(case: Case) -> Outcome:
    truth, sizes = case.rkhs_function, case.sizes(7, least=4)
    problems = [case.problem_of(n) for n in sizes]
    fixed = np.array(
        [
            _compute_error_and_bounds(problem, truth.values(problem.X), truth.norm2)
            for problem in problems
        ]
    )
    drawn = np.array([_compute_for_prior_draws(problem) for problem in problems])

    # One input whose best ridge is k(x, x) attains the sharp bound.
    one_input_problem = case.problem.replace(
        X=case.problem.X[[np.argmax(case.problem.gram_matrix.diagonal)]]
    )
    attained = _compute_error_and_bounds(
        one_input_problem,
        np.array([one_input_problem.sigma]),
        one_input_problem.sigma**2 / one_input_problem.K[0, 0],
    )
    error, bound, sharp_bound = np.vstack([fixed, drawn]).T
    where = [f"{kind}, n = {n}" for kind in ("fixed f", "prior draws") for n in sizes]
    halved = np.append(sharp_bound, attained.sharp_bound) / 2
    controls = {"A factor ⅛": at_most(np.append(error, attained.error), halved)}

    mu, sigma = problems[-1].gram_matrix.eigenvalues, case.problem.sigma
    tuned = theory.naive_bound(mu, sigma, truth.norm2)
    ridges = tuned.lam * np.geomspace(0.01, 100, 41)
    min_bound = min(sum(theory.loose_bounds(mu, lam, sigma, truth.norm2)) for lam in ridges)
    checks = [
        identity(
            "The least sum of the loose bounds",
            min_bound,
            tuned.bound,
            SUM_ROUNDING * tuned.bound,
            {"1/n for 1/√n": tuned.bound / np.sqrt(len(mu)), "No factor 2": tuned.bound / 2},
        ),
        Check("The error at that ridge", at_most(error, bound, where=where), controls, "≤"),
        Check(
            "The same with the factor ¼", at_most(error, sharp_bound, where=where), controls, "≤"
        ),
        identity(
            "One input attains the bound with ¼",
            attained.error,
            attained.sharp_bound,
            SUM_ROUNDING * attained.error,
            {"It attains the lecture's bound": attained.bound},
        ),
    ]
    both = np.array([fixed, drawn])
    best = [
        compute_exact_risk(problem, problem.validate_ridges(), None, None).total[0]
        for problem in problems
    ]
    data = xr.Dataset(
        {
            "error": (("truth", "size"), both[..., 0]),
            "bound": (("truth", "size"), both[..., 1]),
            "sharp_bound": (("truth", "size"), both[..., 2]),
            "error_at_lam_star": ("size", best),
        },
        {"truth": ["fixed", "prior"], "size": sizes},
    )
    return Outcome(data.assign(ratio=data.bound / data.error), checks)


def _compute_error_and_bounds(
    problem: TextbookProblem, f: Array | None, norm2: float
) -> _ErrorAndBounds:
    tuned = theory.naive_bound(problem.spectrum.values, problem.sigma, norm2)
    sharp = theory.naive_bound(problem.spectrum.values, problem.sigma, norm2, sharp=True)
    error = compute_exact_risk(problem, np.array([tuned.lam]), None, f).total[0]
    return _ErrorAndBounds(error, tuned.bound, sharp.bound)


def _compute_for_prior_draws(problem: TextbookProblem) -> _ErrorAndBounds:
    return _compute_error_and_bounds(problem, None, problem.rho**2 * problem.spectrum.rank)


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    def build_panel(truth: str, title: str) -> ex.Panel:
        series = []
        for colour, (label, data) in enumerate(results):
            error = data.error.sel(truth=truth) if truth == "fixed" else data.error_at_lam_star
            series.append(ex.line(data["size"], error, label, colour))
            series.append(ex.dashed(data["size"], data.bound.sel(truth=truth), "", colour))
        return build_size_panel(title, format_error_label(IN_SAMPLE_ERROR), series)

    chart = ex.Chart(
        caption="The naive bound (dashed) and the exact error (solid): at the bound's ridge for a "
        "fixed f, and at λ* for prior draws. For prior draws the bound uses E‖f‖ₖ² = ρ² rank K, so "
        "it does not fall while the rank grows in proportion to n.",
        panels=[
            build_panel("fixed", "A fixed f in the RKHS"),
            build_panel("prior", "f drawn from the prior"),
        ],
    )
    rows: list[list[ex.Cell]] = []
    for label, data in results:
        row: list[ex.Cell] = [label, int(data["size"][-1])]
        for truth in ("fixed", "prior"):
            last = data.sel(truth=truth).isel(size=-1)
            row += [float(last.ratio), float(last.sharp_bound / last.error)]
        rows.append(row)
    ratios = ex.Table(
        caption="The bound divided by the exact error, both at the bound's own ridge.",
        header=["Problem", "n", "Fixed f", "with ¼", "Prior draws", "with ¼"],
        rows=rows,
    )
    return [chart, ratios]


CLAIM = Claim(
    position=6,
    part="A fixed truth",
    title="The naive bound",
    statement="The sum of the loose bounds is least at one ridge, where it falls as 1/√n.",
    formulas=[
        r"\lambda = \frac{\sigma \sqrt{\operatorname{tr} K}}{\|f^*\|_K}",
        r"\text{error} \le \frac{2 \sigma \|f^*\|_K \sqrt{\operatorname{tr} K / n}}{\sqrt{n}}",
    ],
    why="For a fixed f it gives the same rate for every bounded kernel, so it cannot rank them.",
    run=run_experiment,
    reads=(),
    show=build_exhibits,
    sweep_metric=SweepMetric("error", IN_SAMPLE_ERROR, priority=10),
)
