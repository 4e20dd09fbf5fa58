"""Bounds on bias and variance that need only the norm and the trace."""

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
    at_most,
    identity,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import compute_exact_risk
from gpstudy.study.experiments.claim import SweepMetric, get_positive_ridge_keys
from gpstudy.study.experiments.loss_checks import POSITIVE_RIDGE


def run_experiment(case: Case) -> Outcome:
    problem, lam = case.problem, case.lam[case.lam > 0]
    f, norm2 = case.rkhs_function.values(problem.X), case.rkhs_function.norm2
    parts = np.array(compute_exact_risk(problem, lam, None, f))
    bounds = _compute_bounds(problem, lam, norm2, sharp=False)
    sharp_bounds = _compute_bounds(problem, lam, norm2, sharp=True)
    # One input with λ = k(x, x) attains the sharp bounds, so it breaks any smaller constant.
    one_input_problem = problem.replace(X=problem.X[[np.argmax(problem.gram_matrix.diagonal)]])
    kernel_max = one_input_problem.K[0]
    attained = np.array(compute_exact_risk(one_input_problem, kernel_max, None, kernel_max))
    at_limit = _compute_bounds(one_input_problem, kernel_max, kernel_max[0], sharp=True)
    forms = {"the lecture's bound": bounds, "with the factor ¼": sharp_bounds}
    checks = []
    part_names = ["Squared bias"] if problem.is_noiseless else ["Squared bias", "Variance"]
    for index, part in enumerate(part_names):
        halved = np.append(sharp_bounds[index], at_limit[index]) / 2
        control = at_most(np.append(parts[index], attained[index]), halved)
        for form, bound in forms.items():
            test = at_most(parts[index], bound[index], where=at_each("λ", lam))
            checks.append(Check(f"{part}, {form}", test, {"A factor ⅛": control}, "≤"))
    checks.append(
        identity(
            "One input with λ = k(x, x) attains the bounds with ¼",
            attained,
            at_limit,
            SUM_ROUNDING * attained,
            {
                "It attains the lecture's bounds": _compute_bounds(
                    one_input_problem, kernel_max, kernel_max[0], sharp=False
                )
            },
            ["bias²", "variance"],
        )
    )
    data = xr.Dataset(
        {
            "error": (("part", "lam"), parts),
            "bound": (("part", "lam"), bounds),
            "sharp_bound": (("part", "lam"), sharp_bounds),
        },
        {"part": ["bias2", "variance"], "lam": lam},
    )
    data = data.isel(part=slice(len(part_names)))
    return Outcome(data.assign(ratio=data.bound / data.error), checks)


def _compute_bounds(problem: TextbookProblem, lam: Array, norm2: float, *, sharp: bool) -> Array:
    """Return the bounds on bias² and on variance, of shape (2, len(lam))."""
    mu, sigma = problem.gram_matrix.eigenvalues, problem.sigma
    return np.array([theory.loose_bounds(mu, x, sigma, norm2, sharp=sharp) for x in lam]).T


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    noise_flags = [data.attrs["lam_star"] > 0 for _, data in results]
    has_noise = all(noise_flags)

    def build_panel(part: str, title: str) -> ex.Panel:
        series = []
        for colour, (label, data) in enumerate(results):
            if part not in data.part:
                continue
            selected = data.sel(part=part)
            relative = data.lam / data.attrs["lam_star"] if has_noise else data.lam
            series += [
                ex.line(relative, selected.ratio, label, colour),
                ex.dashed(relative, selected.sharp_bound / selected.error, "", colour),
            ]
        return ex.Panel(
            title=title,
            x_label="Ridge λ / λ*" if has_noise else "Ridge λ",
            y_label="Bound / exact value",
            series=[*series, ex.horizontal(1)],
            log="xy",
        )

    caption = (
        "Each bound divided by the exact value, for a simulated f in the RKHS: the lecture's "
        "(solid), and with the factor ¼ (dashed)."
    )
    panels = [build_panel("bias2", "Squared bias")]
    if any(noise_flags):
        panels.append(build_panel("variance", "Variance"))
    return [ex.Chart(caption=caption, panels=panels)]


CLAIM = Claim(
    position=5,
    part="A fixed truth",
    title="Loose bounds on bias and variance",
    statement="Each part has a bound that ignores the spectrum. Both hold with a further factor "
    "¼, which μ = λ attains.",
    formulas=[
        r"\text{bias}^2 \le \frac{\lambda \|f^*\|_K^2}{n}",
        r"\text{variance} \le \frac{\sigma^2 \operatorname{tr} K}{n \lambda}",
    ],
    why="They depend on K only through its trace and the norm of f, so they can be loose.",
    run=run_experiment,
    reads=get_positive_ridge_keys,
    show=build_exhibits,
    needs=POSITIVE_RIDGE,
    supports_zero_noise=True,
    sweep_metric=SweepMetric("error", "Squared bias", priority=13),
)
