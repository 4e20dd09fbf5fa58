"""With ρ and σ unknown, full Bayes lies between KRR at the true λ and every other estimator."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from scipy import special

from gpstudy.claims import (
    SUM_ROUNDING,
    Case,
    Check,
    Claim,
    Need,
    Outcome,
    TaskNumbers,
    at_each,
    frequency,
    mean_compared,
)
from gpstudy.claims import exhibits as ex
from gpstudy.core.limits import require_array_size, split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.problem import TextbookProblem
from gpstudy.simulation.draws.prior import draw_prior
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.claim import Finding, FindingBuilder, SweepMetric, Topic
from gpstudy.study.experiments.ridge_estimates import RidgePosterior, fit_known_scales
from gpstudy.study.experiments.risk_exhibits import format_error_label

_TRUE_RIDGE, _FULL_BAYES = "True λ", "Full Bayes"
_TUNED = ["Empirical Bayes", "Leave-one-out"]
_METHODS = [_TRUE_RIDGE, _FULL_BAYES, *_TUNED]
# A control, which takes the medians of the priors as known.
_PRIOR_MEDIANS = "Prior medians"
_COVERAGE = 0.9
_SIZE_COUNT, _MIN_SIZE = 4, 10
# Leave-one-out tuning costs 126 n² operations per replicate.
_MAX_ROWS = 2000
# This keeps the arrays of a block's quadrature within the processor's cache.
_BLOCK_CELL_COUNT = 2**14


def run_experiment(case: Case) -> Outcome:
    sizes, count = case.sizes(_SIZE_COUNT, _MIN_SIZE), case.effort.replicates
    require_array_size(4 * count * case.setting.n, "replicates")
    by_size = [_simulate_size(case.problem_of(n), count, case.rng) for n in sizes]
    samples = xr.concat(by_size, "sample_size").assign_coords(sample_size=sizes)
    samples = samples.transpose("replicate", "tuning", "sample_size")
    where = at_each("n", sizes)
    checks = [
        _check_posterior_variance(samples, where),
        _check_true_ridge(samples, where),
        *(_check_tuned_ridge(samples, method, where) for method in _TUNED),
        _check_coverage(samples, where),
    ]
    return Outcome(_summarize_samples(samples.sel(tuning=_METHODS)), checks)


def _simulate_size(problem: TextbookProblem, count: int, rng: np.random.Generator) -> xr.Dataset:
    """Return the results of all methods on `count` draws from the `hierarchical` model."""
    model = ModelFile.find("hierarchical").build(problem)
    lam, sigma, f, y = draw_prior(model, ["lam", "sigma", "f", "y_rotated"], count, rng)
    U = problem.spectrum.vectors
    # One input per replicate gives independent trials. Where f is fixed, there is no interval.
    has_variance = U**2 @ problem.spectrum.values > problem.spectrum.floor
    readout, f = U[rng.choice(np.flatnonzero(has_variance), count)], f @ U
    blocks = [
        _compare_methods(problem, lam[rows], sigma[rows], f[rows], y[rows], readout[rows])
        for rows in split_into_blocks(count, 64, _BLOCK_CELL_COUNT)
    ]
    variables = {}
    for name in blocks[0]:
        values = np.concatenate([block[name] for block in blocks])
        variables[name] = (("replicate", "tuning")[: values.ndim], values)
    return xr.Dataset(variables, {"tuning": [*_METHODS, _PRIOR_MEDIANS]})


def _compare_methods(
    problem: TextbookProblem, lam: Array, sigma: Array, f: Array, y: Array, readout: Array
) -> dict[str, Array]:
    """Return arrays over (replicate, tuning) or (replicate,), for draws in the eigenbasis."""
    mu, posterior, ones = problem.spectrum.values, RidgePosterior(problem, y), np.ones(len(y))
    fits = {
        _TRUE_RIDGE: fit_known_scales(mu, y, lam, sigma),
        _TUNED[0]: posterior.fit_empirical_bayes(),
        _TUNED[1]: posterior.fit_leave_one_out(),
        _PRIOR_MEDIANS: fit_known_scales(mu, y, problem.lam * ones, problem.sigma * ones),
    }
    means = {method: fit.mean for method, fit in fits.items()} | {_FULL_BAYES: posterior.mean}
    quantiles = {_FULL_BAYES: posterior.compute_cdf(readout, (readout * f).sum(axis=1))}
    for method, fit in fits.items():
        sd = np.sqrt((readout**2 * fit.variances).sum(axis=1))
        quantiles[method] = special.ndtr((readout * (f - fit.mean)).sum(axis=1) / sd)
    methods = [*_METHODS, _PRIOR_MEDIANS]
    estimates = np.stack([means[method] for method in methods], axis=1)
    posterior_variance, loss_variance = posterior.compute_loss_moments()
    return {
        "loss": np.square(estimates - f[:, None]).mean(axis=2),
        "distance_to_bayes": np.square(estimates - means[_FULL_BAYES][:, None]).mean(axis=2),
        "is_covered": np.column_stack([abs(quantiles[m] - 0.5) < _COVERAGE / 2 for m in methods]),
        "posterior_variance": posterior_variance,
        "loss_variance": loss_variance,
        "known_scales_variance": fits[_TRUE_RIDGE].variances.mean(axis=1),
        "noise_variance": sigma**2,
    }


def _check_posterior_variance(samples: xr.Dataset, where: list[str]) -> Check:
    """Check the loss over its posterior mean. It is skewed, so the test uses its exact sd."""
    loss, variance = samples.loss.sel(tuning=_FULL_BAYES), samples.posterior_variance
    known_sd = np.sqrt((samples.loss_variance / variance**2).mean("replicate")).values
    wrong_ratio = loss / (variance + samples.noise_variance)
    return Check(
        "The error of full Bayes over its posterior variance",
        mean_compared((loss / variance).values, "=", 1, where, known_sd=known_sd),
        {"The variance of y, not of f": mean_compared(wrong_ratio.values, "=", 1, where)},
        random=True,
    )


def _check_true_ridge(samples: xr.Dataset, where: list[str]) -> Check:
    scale = samples.known_scales_variance + samples.distance_to_bayes.sel(tuning=_TRUE_RIDGE)
    name = "Full Bayes adds error to KRR at the true λ"
    return _check_excess_loss(name, samples, _FULL_BAYES, _TRUE_RIDGE, scale, where)


def _check_tuned_ridge(samples: xr.Dataset, method: str, where: list[str]) -> Check:
    scale = samples.posterior_variance + samples.distance_to_bayes.sel(tuning=method)
    name = f"{method} adds error to full Bayes"
    return _check_excess_loss(name, samples, method, _FULL_BAYES, scale, where)


def _check_excess_loss(
    name: str, samples: xr.Dataset, worse: str, better: str, scale: xr.DataArray, where: list[str]
) -> Check:
    """Check that the method `worse` has the larger mean loss, in units of `scale`.

    Raw losses span many orders of magnitude, which invalidates Student's test. `scale` depends
    only on what `better` conditions on, so dividing by it preserves the order.
    """
    excess = ((samples.loss.sel(tuning=worse) - samples.loss.sel(tuning=better)) / scale).values
    control = {"The opposite order": mean_compared(excess, "≤", 0, where, SUM_ROUNDING)}
    return Check(name, mean_compared(excess, "≥", 0, where, SUM_ROUNDING), control, "≥", True)


def _check_coverage(samples: xr.Dataset, where: list[str]) -> Check:
    hits, count = samples.is_covered.sum("replicate"), samples.sizes["replicate"]
    test, control = (
        frequency(hits.sel(tuning=method).values, count, "=", _COVERAGE, where)
        for method in (_FULL_BAYES, _PRIOR_MEDIANS)
    )
    return Check(
        f"The coverage of the {_COVERAGE:.0%} intervals of full Bayes",
        test,
        {"The medians of the priors, taken as known": control},
        random=True,
    )


def _summarize_samples(samples: xr.Dataset) -> xr.Dataset:
    """Return the losses, and each method's error relative to the true λ and its coverage."""
    count = samples.sizes["replicate"]
    scaled = samples.loss / samples.posterior_variance
    baseline = scaled.sel(tuning=_TRUE_RIDGE, drop=True)
    ratio = scaled.mean("replicate") / baseline.mean("replicate")
    # The delta method, for a ratio of two means over the same replicates.
    residuals = (scaled - ratio * baseline) / baseline.mean("replicate")
    coverage = samples.is_covered.mean("replicate")
    return samples[["loss", "posterior_variance"]].assign(
        error_ratio=ratio,
        error_ratio_mcse=residuals.std("replicate", ddof=1) / np.sqrt(count),
        coverage=coverage,
        coverage_mcse=np.sqrt(coverage * (1 - coverage) / count),
        empirical_bayes_ratio=ratio.sel(tuning=_TUNED[0], drop=True)[-1].item(),
    )


def _build_panel(title: str, data: xr.Dataset, variable: str, y_label: str) -> ex.Panel:
    series = [ex.horizontal(_COVERAGE)] if variable == "coverage" else []
    for colour, method in enumerate(_METHODS):
        selected, sizes = data.sel(tuning=method), data.sample_size
        values, error = selected[variable], 2 * selected[f"{variable}_mcse"]
        series += [
            ex.line(sizes, values, "", colour),
            ex.points(sizes, values, method, colour, error),
        ]
    return ex.Panel(title=title, x_label="Sample size n", y_label=y_label, series=series, log="x")


def _build_error_panel(title: str, data: xr.Dataset) -> ex.Panel:
    return _build_panel(title, data, "error_ratio", format_error_label("Relative error"))


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    panels = []
    for label, data in results:
        panels.append(_build_error_panel(f"{label}: error", data))
        coverage_label = f"Coverage of {_COVERAGE:.0%} intervals for f"
        panels.append(_build_panel(f"{label}: coverage", data, "coverage", coverage_label))
    caption = (
        "Each method's in-sample error over that of the true λ, and the coverage of its intervals, "
        "on the same draws, with bars of ±2 MCSE. Each loss is in units of its replicate's "
        "posterior variance, so that the draws with the largest σ do not dominate. The two tuned "
        "methods take their estimates of λ and σ as known."
    )
    return [ex.Chart(caption=caption, panels=panels)]


def _build_finding(tasks: list[xr.Dataset]) -> Finding:
    data = tasks[0]
    label, sizes = data.attrs["label"], data.sample_size.values

    def describe_size(n: int) -> str:
        selected = data.sel(sample_size=n)
        bayes, tuned = selected.error_ratio.sel(tuning=[_FULL_BAYES, _TUNED[0]]).values
        coverages = selected.coverage.sel(tuning=[_FULL_BAYES, _TUNED[0]]).values
        return (
            f"At n = {n:,}, full Bayes had {bayes:.2f} times the error of the true λ and empirical "
            f"Bayes {tuned:.2f}, and their {_COVERAGE:.0%} intervals covered {coverages[0]:.0%} "
            f"and {coverages[1]:.0%}."
        )

    return Finding(
        "Averaging over λ beats tuning it",
        f"On “{label}”, ρ, σ and f were drawn from their priors. "
        + " ".join(map(describe_size, np.unique(sizes[[0, -1]]))),
        _build_error_panel(f"Unknown λ ({label})", data),
        "The error of each way to choose the ridge λ, relative to knowing it.",
        problem=label,
    )


CLAIM = Claim(
    position=23,
    part="Beyond the lecture's assumptions",
    title="Unknown ρ and σ",
    statement="If ρ and σ are drawn from a prior, the posterior mean is KRR averaged over the "
    "posterior of λ. Its expected error is the mean posterior variance. That is at least the error "
    "of KRR at the true λ, and at most that of any other estimator, such as KRR at the λ of "
    "greatest marginal likelihood (empirical Bayes) or of least leave-one-out error.",
    formulas=[
        r"E[f \mid y] = \int K (K + \lambda I)^{-1} y \; p(\lambda \mid y) \, d\lambda",
        r"R_{\text{true } \lambda} \le R_{\text{full Bayes}} \le R_{\text{tuned}}",
    ],
    why="It measures the cost of not knowing λ, and how far tuned intervals are too narrow.",
    run=run_experiment,
    reads=("replicates",),
    show=build_exhibits,
    needs=Need(lambda case: case.setting.n <= _MAX_ROWS, f"n of at most {_MAX_ROWS:,}"),
    runs_by_default=lambda case: False,
    finding=FindingBuilder(
        Topic(5, "unknown hyperparameters"),
        {"error_ratio", "error_ratio_mcse", "coverage"},
        _build_finding,
    ),
    sweep_metric=SweepMetric(
        "empirical_bayes_ratio", "Error of empirical Bayes over the true λ", is_error=False
    ),
)
