"""For a fixed truth, the error splits into squared bias and variance."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from gpstudy.claims import (
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Outcome,
    SquaredNorm,
    TaskNumbers,
    at_each,
    mean_loss,
)
from gpstudy.claims import exhibits as ex
from gpstudy.comparison.hypothesis_tests import MAX_RELATIVE_ERROR
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.filters import RIDGE, SpectralFilter
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.risk import compute_exact_risk
from gpstudy.simulation.draws.losses import build_loss_dataset, simulate_losses
from gpstudy.simulation.draws.prior import draw_prior
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.claim import SweepMetric
from gpstudy.study.experiments.loss_checks import check_zero_loss
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    format_error_label,
    format_estimator_label,
)

_MIN_PLOTTED_FRACTION = 1e-7


def run_experiment(case: Case) -> Outcome:
    problem, lam, replicate_count = (
        case.problem.replace(sigma=case.truth.sigma),
        case.lam,
        case.effort.replicates,
    )
    n, f, estimator = problem.n, _select_truth(case, problem), case.estimator
    exact = compute_exact_risk(problem, lam, None, f, estimator)
    losses = simulate_losses(problem, lam, None, f, replicate_count, case.rng, estimator)
    variance = (losses.loss.mean(axis=0) - losses.of_mean) * replicate_count / (replicate_count - 1)

    kept = estimator.compute_factors(problem.spectrum.values, lam).fit_fraction
    mean_fit_distributions = _build_mean_fit_distributions(
        problem, lam, f, replicate_count, estimator
    )
    variance_distributions = [
        SquaredNorm.from_weights(w, replicate_count - 1) for w in (problem.sigma * kept) ** 2 / n
    ]
    mean_fit_variance = exact.variance / replicate_count
    # Both parts come from sums over m whole losses, and the variance is their difference.
    rounding = (SUM_ROUNDING + 2 * replicate_count * EPS) * exact.total

    def check_part(
        name: str,
        estimate: Array,
        distributions: list[SquaredNorm],
        expected: Array,
        wrong: dict[str, Array],
    ) -> Check:
        """Check a part at the ridges where it is positive, or check that it is 0 at all."""
        indices = np.flatnonzero(expected)
        if not len(indices):
            return check_zero_loss(name, estimate, np.square(f).mean(), rounding.max())
        return mean_loss(
            name,
            estimate[indices],
            [distributions[index] for index in indices],
            expected[indices],
            {label: values[indices] for label, values in wrong.items()},
            at_each("λ", lam[indices]),
            rounding[indices],
        )

    wrong_bias = {"Twice the bias": 4 * exact.bias2}
    if estimator is RIDGE:
        unsquared = exact.bias2 / np.where(lam > 0, lam, 1) + mean_fit_variance
        wrong_bias = {"λ for λ²": unsquared} | wrong_bias
    unsquared_label = "μ/(μ + λ) not squared" if estimator is RIDGE else "g(μ) not squared"
    checks = [
        check_part(
            "Squared bias: the error of the mean fit",
            losses.of_mean,
            mean_fit_distributions,
            exact.bias2 + mean_fit_variance,
            wrong_bias,
        ),
        check_part(
            "Variance: the scatter of the fits",
            variance,
            variance_distributions,
            exact.variance,
            {unsquared_label: problem.sigma**2 * kept.mean(axis=1), "Twice σ": 4 * exact.variance},
        ),
    ]
    data = build_loss_dataset(losses.loss, lam, exact.total).assign(
        bias2=("lam", exact.bias2),
        bias2_estimate=("lam", losses.of_mean - variance / replicate_count),
        bias2_mcse=("lam", [distribution.sd for distribution in mean_fit_distributions]),
        variance=("lam", exact.variance),
        variance_estimate=("lam", variance),
        variance_mcse=("lam", [distribution.sd for distribution in variance_distributions]),
        rounding=("lam", rounding),
    )
    return Outcome(data, checks)


def _build_mean_fit_distributions(
    problem: TextbookProblem, lam: Array, f: Array, replicate_count: int, estimator: SpectralFilter
) -> list[SquaredNorm]:
    """Return the distribution of the error of the mean of `replicate_count` fits, by ridge."""
    _, kept, lost = estimator.compute_factors(problem.spectrum.values, lam)
    # Averaging divides the variance by `replicate_count`, and leaves the bias unchanged.
    variances = (problem.sigma * kept) ** 2 / problem.n / replicate_count
    squared_biases = (lost * (f @ problem.spectrum.vectors)) ** 2 / problem.n
    return [SquaredNorm(*terms, 1) for terms in zip(variances, squared_biases, strict=True)]


def _select_truth(case: Case, problem: TextbookProblem) -> Array:
    """Return the user's f, or one prior draw. A smoother f has too little bias to measure."""
    if case.f is not None:
        return case.build_data_source(None).offset
    f = draw_prior(ModelFile.find("spectral").build(case.truth), ["f"], 1, case.rng)[0][0]
    return np.asarray(
        f * _compute_truth_scale(problem, case.lam, f, case.effort.replicates, case.estimator)
    )


def _compute_truth_scale(
    problem: TextbookProblem, lam: Array, f: Array, replicate_count: int, estimator: SpectralFilter
) -> float:
    """Return a factor ≥ 1 for `f` that makes its bias measurable at some ridge in `lam`.

    If K has low rank, a prior draw has few coefficients, and all can be near 0. The claim holds
    for every f, and the factor does not depend on the simulated noise, so the tests stay exact.
    """
    distributions = _build_mean_fit_distributions(problem, lam, f, replicate_count, estimator)
    risk = compute_exact_risk(problem, lam, None, f, estimator)
    is_measurable = any(each.sd <= MAX_RELATIVE_ERROR * each.mean for each in distributions)
    if is_measurable or not risk.bias2[-1] > 0:
        return 1.0
    # The relative MCSE is about 2·mean_fit_sd/bias at most, and is lowest at the largest ridge.
    mean_fit_sd = np.sqrt(risk.variance[-1] / replicate_count)
    required = 4 * mean_fit_sd / (MAX_RELATIVE_ERROR * np.sqrt(risk.bias2[-1]))
    # The rounding error of a fit grows with f, and must stay far below the Monte Carlo error.
    rounding = problem.gram_matrix.estimate_solve_rounding(lam[lam > 0].min()) * np.abs(f).max()
    return max(1.0, float(min(required, 0.01 * mean_fit_sd / rounding)))


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    def build_panel(label: str, data: xr.Dataset) -> ex.Panel:
        series = [ex.line(data.lam, data.exact, "Sum", None)]
        for colour, (part, name) in enumerate({"bias2": "Bias²", "variance": "Variance"}.items()):
            estimate, error = data[f"{part}_estimate"], 2 * data[f"{part}_mcse"]
            is_nonzero = estimate > error + data.rounding
            # Gradient flow's bias falls exponentially, which would flatten the other curves.
            is_negligible = (data[part] > 0) & (data[part] < _MIN_PLOTTED_FRACTION * data.exact)
            series.append(ex.line(data.lam, data[part].where(~is_negligible), name, colour))
            series.append(
                ex.points(data.lam[is_nonzero], estimate[is_nonzero], "", colour, error[is_nonzero])
            )
        return ex.Panel(
            title=format_estimator_label(label, data),
            x_label="Ridge λ",
            y_label=format_error_label(IN_SAMPLE_ERROR, data.attrs),
            series=series,
            log="xy",
        )

    caption = (
        "Lines are the formulas. Points are simulated, with bars of ±2 MCSE, and are omitted where "
        "they are within that of zero. f is the given function, or else one draw from the prior, "
        "scaled up if its bias is too small to measure."
    )
    return [ex.Chart(caption=caption, panels=[build_panel(*result) for result in results])]


CLAIM = Claim(
    position=4,
    part="A fixed truth",
    title="Bias and variance",
    statement="For a fixed truth, the expected in-sample error against f is squared bias plus "
    "variance. Each part is estimated by simulation on its own. The formulas are those of "
    "ridge. For another estimator g(K)y, g(μ) replaces μ/(μ + λ).",
    formulas=[
        r"\text{bias}^2 = \frac{\lambda^2}{n} \|(K + \lambda I)^{-1} f^*\|^2",
        r"\text{variance} = \frac{\sigma^2}{n} \sum_j \frac{\mu_j^2}{(\mu_j + \lambda)^2}",
    ],
    why="A larger ridge raises the bias and lowers the variance. The bounds start from this split.",
    run=run_experiment,
    reads=("replicates", "lam", "truth"),
    show=build_exhibits,
    supports_estimators=True,
    supports_zero_noise=True,
    assumes=(),
    sweep_metric=SweepMetric("estimate", IN_SAMPLE_ERROR, priority=8),
)
