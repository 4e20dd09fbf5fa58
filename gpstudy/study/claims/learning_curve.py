"""The mean learning curve lies between bounds from the population's spectrum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import xarray as xr

from gpstudy.claims import (
    SAME_INPUTS,
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    at_each,
    at_least,
    mean_compared,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.validation import Array
from gpstudy.maths import theory
from gpstudy.maths.learning_curve import compute_bayes_risk_curve
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.spectrum import compute_min_ridge, compute_ridge_filter
from gpstudy.maths.theory.curves import solve_effective_ridge
from gpstudy.maths.theory.sphere import SphereSpectrum
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.designs import (
    RANDOM_DESIGNS,
    DesignErrors,
    RandomDesigns,
    build_random_designs,
    compute_design_errors,
    format_population_label,
    get_kernel_max,
    get_random_design_keys,
    has_exact_spectrum,
)
from gpstudy.study.experiments.ridge_curves import RidgeCurves
from gpstudy.study.experiments.risk_exhibits import TEST_ERROR, build_size_panel, format_error_label

_TEST_INPUT_COUNT = 200
_RIDGE_FACTORS = np.array([1, 0.1, 10])
_DEGREE_COUNT = 4
_CHECKED_SIZE_COUNT = 8
_MAX_PLOTTED_RIDGES = 6
_RIDGES_CAPTION = (
    f"The mean test error over independent designs at up to {_MAX_PLOTTED_RIDGES} ridges, with "
    "bars of ±2 MCSE. Dotted lines are eigenlearning, an approximation that gets no verdict. A "
    "point is omitted where its ridge is beyond double precision on any design."
)
_STAGES_CAPTION = (
    "The mean test error on a sphere, with horizontal lines at the prior variance of all higher "
    "degrees of harmonics. Beside it is the share of each degree that eigenlearning predicts to be "
    "unlearned, with that degree's number of harmonics in brackets."
)


def run_experiment(case: Case) -> Outcome:
    designs, checked_sizes = build_random_designs(case), case.sizes(_CHECKED_SIZE_COUNT)
    ridge_curves = RidgeCurves(case, designs)
    outcomes = [_check_bayes_curve(case, designs, checked_sizes)] if _is_bayes_case(case) else []
    if _needs_ridge_curves(case):
        outcomes.append(_check_ridge_curves(ridge_curves, checked_sizes))
    data = xr.merge([outcome.data for outcome in outcomes])
    data = data.merge(
        ridge_curves.compute_learnability(data["size"].values.tolist(), checked_sizes)
    )
    data["rank"] = np.inf if designs.multiplicity is not None else float(len(designs.eigenvalues))
    data["pool_size"] = 0 if designs.pool is None else designs.pool.n
    return Outcome(data, [check for outcome in outcomes for check in outcome.checks])


def _is_bayes_case(case: Case) -> bool:
    """Return whether KRR at λ* is the posterior mean, with λ* > 0."""
    return case.setting.is_matched and case.setting.sigma > 0


def _needs_ridge_curves(case: Case) -> bool:
    return case.setting.lam is not None or not _is_bayes_case(case)


def _get_read_keys(case: Case) -> tuple[str, ...]:
    is_deterministic = case.setting.truth_f is not None and case.truth.is_noiseless
    simulation_keys = ("replicates",) if _needs_ridge_curves(case) and not is_deterministic else ()
    return (*get_random_design_keys(case), "lam", "truth", *simulation_keys)


def _check_ridge_curves(ridge_curves: RidgeCurves, sizes: list[int]) -> Outcome:
    """Check the curves at every ridge. Without a Bayes curve, one of them is the main curve."""
    case, lam = ridge_curves.case, ridge_curves.lam
    test_input_count = case.setting.test_input_count or _TEST_INPUT_COUNT
    errors, rounding = ridge_curves.compute_errors(sizes, test_input_count)
    checks = [ridge_curves.check_simulation()]
    if case.f is None:
        checks += _check_prior_bounds(ridge_curves, sizes, errors, rounding)
    curves = {
        "estimate": errors.mean(axis=0),
        "mcse": errors.std(axis=0, ddof=1) / np.sqrt(len(errors)),
        "eigenlearning": ridge_curves.predict_errors(sizes),
    }
    data = xr.Dataset(
        {f"{name}_by_lam": (("lam", "checked_size"), values) for name, values in curves.items()},
        {"lam": lam, "checked_size": sizes},
    )
    if _is_bayes_case(case):
        return Outcome(data, checks)
    lam_index = int(np.argmin(np.abs(lam - case.problem.lam)))
    is_solved = np.isfinite(curves["estimate"][lam_index])
    if not is_solved.all():
        test = undecided(
            f"λ = {lam[lam_index]:.3g} is beyond double precision on a design of "
            f"n = {sizes[is_solved.argmin()]:,}. Give a larger lam, or a smaller n."
        )
        checks.append(Check("The curve can be computed at every n", test, {"None": test}))
    data = data.assign({name: ("size", x[lam_index, is_solved]) for name, x in curves.items()})
    data["curves"] = ("design", "size"), errors[:, lam_index, is_solved]
    return Outcome(data.assign_coords(size=np.array(sizes)[is_solved]), checks)


def _check_prior_bounds(
    ridge_curves: RidgeCurves, sizes: list[int], errors: Array, relative_rounding: Array
) -> list[Check]:
    """Check the bounds that hold at any ridge and any σ, for f from the prior."""
    designs, truth = ridge_curves.designs, ridge_curves.case.truth
    mu, counts, rho, sigma = designs.eigenvalues, designs.multiplicity, truth.rho, truth.sigma
    prior_variance = theory.risk_floor(mu, 0, rho, multiplicity=counts)
    lam, n = np.meshgrid(ridge_curves.lam, sizes, indexing="ij")
    is_solved = np.isfinite(errors).all(axis=0)

    def check_bound(
        name: str,
        mask: np.typing.NDArray[np.bool_],
        relation: Literal["≤", "≥"],
        bounds: list[float],
    ) -> Check:
        where = [f"n = {size:,}, λ = {x:.3g}" for size, x in zip(n[mask], lam[mask], strict=True)]
        samples, rounding = errors[:, mask], prior_variance * relative_rounding[mask]
        test = mean_compared(samples, relation, bounds, where, rounding)
        label, wrong = "The reverse inequality", bounds
        if relation == "≥":
            label, wrong = "The whole spectrum for its tail", [prior_variance] * len(bounds)
        control = mean_compared(samples, "≥", wrong, where, rounding)
        return Check(name, test, {label: control}, relation, random=True)

    checks = []
    if (mask := is_solved & (lam > 0)).any():
        upper = [
            theory.learning_curve_bounds(
                mu, size, ridge, rho, sigma, designs.kernel_max, multiplicity=counts
            ).upper
            for size, ridge in zip(n[mask], lam[mask], strict=True)
        ]
        checks.append(check_bound("The upper bound, at each ridge", mask, "≤", upper))
    if truth.is_noiseless and is_solved.any():
        floor = [theory.risk_floor(mu, size, rho, multiplicity=counts) for size in n[is_solved]]
        name = "The mean test error is at least the tail of the spectrum"
        checks.append(check_bound(name, is_solved, "≥", floor))
    return checks


def _check_bayes_curve(case: Case, designs: RandomDesigns, sizes: list[int]) -> Outcome:
    """Check the curve at λ*, for data from the fitted model."""
    problem = case.problem
    rho, sigma, lam = problem.rho, problem.sigma, problem.lam * _RIDGE_FACTORS
    mu, counts, kernel_max = designs.eigenvalues, designs.multiplicity, designs.kernel_max
    each_curve, each_design = [], []
    test_input_count = case.setting.test_input_count or _TEST_INPUT_COUNT
    for _ in range(case.effort.designs):
        design = problem.replace(X=designs.draw(problem.n, case.rng), kernel=designs.kernel)
        each_curve.append(
            compute_bayes_risk_curve(design, designs.draw(test_input_count, case.rng))
        )
        each_design.append(compute_design_errors(designs, design, sizes, lam))
    curves = np.array(each_curve)
    errors = DesignErrors(*map(np.array, zip(*each_design, strict=True)))

    def compute_bounds(n: int, ridge: float) -> tuple[float, float]:
        return theory.learning_curve_bounds(
            mu, n, ridge, rho, sigma, kernel_max, multiplicity=counts
        )

    every_n, size_indices = range(1, problem.n + 1), np.array(sizes) - 1
    lower, upper = np.array([compute_bounds(n, lam[0]) for n in every_n]).T
    upper_by_ridge = np.array([compute_bounds(n, ridge)[1] for n in sizes for ridge in lam])
    floor = np.array([theory.risk_floor(mu, n, rho, multiplicity=counts) for n in sizes])
    prior_variance = theory.risk_floor(mu, 0, rho, multiplicity=counts)
    where, lower_by_size = at_each("n", sizes), lower[size_indices]
    where_by_ridge = [f"{size}, λ = {factor:g}λ*" for size in where for factor in _RIDGE_FACTORS]

    training, training_rounding = errors.training, errors.training_rounding.mean(axis=0)
    test_rounding = errors.test_rounding.max(axis=0)
    at_lam_star, lam_star_rounding = errors.test[..., 0], test_rounding[:, 0]
    at_every_ridge, min_error = errors.test.reshape(len(curves), -1), at_lam_star.min(axis=0)
    # Each error is the prior variance minus the explained variance. A perturbation E of K changes
    # it by ρ²wᵀEw, and the error is at least σ²‖w‖².
    curve_rounding = training_rounding * (1 + curves[:, size_indices].mean(axis=0) / sigma**2)
    curve_rounding += SUM_ROUNDING * prior_variance
    control = mean_compared(at_lam_star, "≤", lower_by_size, where, lam_star_rounding)
    checks = [
        Check(
            "The mean training error is at most σ²N*/n",
            mean_compared(training, "≤", lower_by_size, where, training_rounding),
            {
                "It is at least σ²N*/n": mean_compared(
                    training, "≥", lower_by_size, where, training_rounding
                )
            },
            "≤",
            random=True,
        ),
        Check(
            "The mean test error is at least σ²N*/n",
            mean_compared(curves[:, size_indices], "≥", lower_by_size, where, curve_rounding),
            {"It is at most σ²N*/n": control},
            "≥",
            random=True,
        ),
        Check(
            "The upper bound on the mean test error",
            mean_compared(
                at_every_ridge, "≤", upper_by_ridge, where_by_ridge, test_rounding.ravel()
            ),
            {"No factor 1 + B²/λ": control},
            "≤",
            random=True,
        ),
        Check(
            "No design goes below the tail of the spectrum",
            at_least(min_error, floor, where, lam_star_rounding),
            {
                "The whole spectrum for its tail": at_least(
                    min_error, prior_variance, slack=lam_star_rounding
                )
            },
            "≥",
        ),
    ]
    predicted = theory.eigenlearning(mu, every_n, lam[0], rho, sigma, multiplicity=counts)
    data = xr.Dataset(
        {
            "curves": (("design", "size"), curves),
            "estimate": ("size", curves.mean(axis=0)),
            "mcse": ("size", curves.std(axis=0, ddof=1) / np.sqrt(len(curves))),
            "lower": ("size", lower),
            "upper": ("size", upper),
            "eigenlearning": ("size", predicted),
            "training": ("checked_size", training.mean(axis=0)),
        },
        {"size": list(every_n), "checked_size": sizes},
    )
    if designs.sphere_spectrum is not None:
        data = data.merge(_compute_sphere_stages(designs.sphere_spectrum, problem))
    return Outcome(data, checks)


def _compute_sphere_stages(sphere: SphereSpectrum, problem: TextbookProblem) -> xr.Dataset:
    """Return the lowest degrees of harmonics, and the predicted unlearned share of each by n."""
    degrees = np.flatnonzero(sphere.eigenvalues)[:_DEGREE_COUNT]
    mu, counts = sphere.eigenvalues[degrees], sphere.multiplicity[degrees]
    spectrum, sizes = sphere.append_tail(), range(1, problem.n + 1)
    kappa = np.array([solve_effective_ridge(*spectrum, n, problem.lam) for n in sizes])
    return xr.Dataset(
        {
            "harmonics": ("degree", counts),
            "prior_variance": ("degree", problem.rho**2 * mu * counts),
            "higher_variance": ("degree", problem.rho**2 * (sphere.trace - np.cumsum(mu * counts))),
            "unlearned": (("size", "degree"), compute_ridge_filter(mu, kappa).residual_fraction),
        },
        {"degree": degrees},
    )


def _can_solve_every_design(case: Case) -> bool:
    """Return whether λ* is 0 or resolvable for every design, whose Gram matrix has norm ≤ n·B²."""
    if not RANDOM_DESIGNS.holds(case):
        return False
    if case.problem.is_noiseless:
        return True
    return case.problem.lam >= compute_min_ridge(case.setting.n * get_kernel_max(case))


def _has_supported_truth(case: Case) -> bool:
    return case.setting.truth_f is not None or replace(case.setting, truth_sigma=None).is_matched


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    def build_panel(label: str, data: xr.Dataset) -> ex.Panel:
        n, error = data["size"], 2 * data.mcse
        return build_size_panel(
            format_population_label(label, data),
            format_error_label("Error at λ*"),
            [
                ex.dashed(n, data.upper, "Upper bound", None),
                ex.band(n, data.estimate - error, data.estimate + error),
                ex.line(n, data.estimate, "Test error", 0),
                ex.dotted(n, data.eigenlearning, "Eigenlearning", 1),
                ex.line(n, data.lower, "σ²N*/n", None),
                ex.points(data.checked_size, data.training, "In-sample error against f", 2),
            ],
        )

    caption = (
        "Means over independent designs, with a band of ±2 MCSE. Each design has new test inputs, "
        "so the MCSE includes their sampling error. Eigenlearning is an approximation, and gets no "
        "verdict."
    )
    charts: list[ex.Exhibit] = []
    if panels := [build_panel(*result) for result in results if "upper" in result.data]:
        charts.append(ex.Chart(caption=caption, panels=panels))
    if panels := [_build_ridge_panel(*x) for x in results if "estimate_by_lam" in x.data]:
        charts.append(ex.Chart(caption=_RIDGES_CAPTION, panels=panels))
    on_spheres = [result for result in results if "degree" in result.data.dims]
    if stage_panels := [panel for result in on_spheres for panel in _build_stage_panels(*result)]:
        charts.append(ex.Chart(caption=_STAGES_CAPTION, panels=stage_panels))
    return charts


def _build_ridge_panel(label: str, data: xr.Dataset) -> ex.Panel:
    n, series = data.checked_size, []
    indices = np.linspace(0, len(data.lam) - 1, min(len(data.lam), _MAX_PLOTTED_RIDGES)).round()
    for colour, index in enumerate(indices.astype(int)):
        curve = data.isel(lam=index)
        predicted = curve.eigenlearning_by_lam.where(np.isfinite(curve.eigenlearning_by_lam))
        name = f"λ = {float(curve.lam):.3g}"
        series.append(ex.points(n, curve.estimate_by_lam, name, colour, 2 * curve.mcse_by_lam))
        series.append(ex.dotted(n, predicted, "", colour))
    y_label = format_error_label(TEST_ERROR, data.attrs)
    return build_size_panel(format_population_label(label, data), y_label, series)


def _build_stage_panels(label: str, data: xr.Dataset) -> list[ex.Panel]:
    """Return panels of the mean learning curve and of each degree's unlearned share."""
    n = data["size"]
    curve, shares = [ex.line(n, data.estimate, "Test error", None)], []
    for colour, degree in enumerate(data.degree.values):
        selected = data.sel(degree=degree)
        curve.append(
            ex.horizontal(float(selected.higher_variance), f"Above degree {degree}", colour)
        )
        name = f"Degree {degree} ({float(selected.harmonics):,.0f})"
        shares.append(ex.line(n, selected.unlearned, name, colour))
    series_by_label = {format_error_label("Error at λ*"): curve, "Share unlearned": shares}
    return [
        ex.Panel(title=label, x_label="Sample size n", y_label=y_label, series=series, log="x")
        for y_label, series in series_by_label.items()
    ]


CLAIM = Claim(
    position=17,
    part="From in-sample to test error",
    title="The learning curve",
    statement="On average over independent designs, σ²N*/n lies between the in-sample error "
    "against f and the test error at λ*. If k(x, x) ≤ B², the test error has an upper bound at any "
    "ridge. For every design, it is at least the prior variance beyond the n largest eigenvalues. "
    "These bounds are for f from the prior. For a fixed f, the curve is checked by simulation.",
    formulas=[
        r"E[\text{in-sample}] \le \frac{\sigma^2 N^*}{n} \le E[\text{test}]",
        r"E[\text{test}] \le \left(1 + \frac{B^2}{\lambda}\right)"
        r" \max(\lambda \rho^2, \sigma^2) \frac{N^*}{n}",
        r"\text{test} \ge \rho^2 \sum_{j > n} \mu_j^*",
    ],
    why="It says how much data a given error needs, from the kernel and the inputs alone.",
    run=run_experiment,
    reads=_get_read_keys,
    show=build_exhibits,
    supports_zero_noise=True,
    needs=Need(
        _can_solve_every_design,
        f"{RANDOM_DESIGNS.description}; and σ²/ρ² must be 0 or at least "
        f"{compute_min_ridge(1):.2g} times n and the largest k(x, x)",
    ),
    assumes=(Need(_has_supported_truth, "f from the fitted prior, or a fixed f"), SAME_INPUTS),
    runs_by_default=has_exact_spectrum,
    sweep_metric=SweepMetric("estimate", "Mean test error", priority=3),
)
