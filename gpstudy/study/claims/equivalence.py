"""The posterior mean of a PyMC Gaussian process is KRR at λ* = σ²/ρ²."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from gpstudy.claims import (
    Case,
    Check,
    Claim,
    Outcome,
    TaskNumbers,
    Test,
    distinct,
    equal,
    undecided,
)
from gpstudy.claims import exhibits as ex
from gpstudy.comparison.chains import MEAN_INDEX, SD_INDEX, ChainSummary
from gpstudy.comparison.checks import TestOutcome
from gpstudy.comparison.gaps import (
    compute_correlation_gaps,
    compute_gaps,
    compute_max_correlation_gap,
    compute_max_gap,
)
from gpstudy.comparison.hypothesis_tests import find_worst_excess
from gpstudy.core.defaults import TOLERANCE
from gpstudy.core.validation import Array
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.maths.distributions import JointNormal, Marginals, RowIndices, select_paired_rows
from gpstudy.maths.krr import exact_posterior, krr
from gpstudy.maths.problem import TextbookProblem
from gpstudy.reporting.panels import build_posterior_panel
from gpstudy.reporting.text import format_count, format_number
from gpstudy.simulation.draws.posterior import build_schedule, sample_trace
from gpstudy.simulation.graph.batches import Graphs
from gpstudy.simulation.graph.covariance import Covariance
from gpstudy.simulation.graph.density import find_informed_variables
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.experiments.claim import (
    TEST_INPUT_KEYS,
    Finding,
    FindingBuilder,
    SweepMetric,
    Topic,
)
from gpstudy.study.experiments.incorrect_formulas import compute_incorrect_ridges
from gpstudy.study.experiments.risk_exhibits import describe_y
from gpstudy.study.experiments.scale_posterior import (
    QuadratureError,
    ScalePosterior,
    find_scale_variables,
)
from gpstudy.study.experiments.tolerances import (
    allow_numerical_gap,
    bound_numerical_gap,
    compute_jitter_free_tolerance,
)
from gpstudy.verification.checks.comparisons import (
    compare_correlations,
    compare_moments,
    select_pairs,
)
from gpstudy.verification.checks.model_moments import ModelMoments, ModelReader
from gpstudy.verification.options import ProblemFactory, VerifyOptions
from gpstudy.verification.reference.moments import ReferenceMoments

# The controls of the correlation checks: the correlation of every two different inputs.
_WRONG_CORRELATIONS = {"Independent values at each input": 0.0, "A correlation of 0.9": 0.9}
_KNOWN_RIDGE, _AVERAGED_RIDGE = "KRR at λ*", "KRR averaged over λ"
_VERIFY_ADVICE = "gpstudy verify checks a model with any hyperparameters."
_GAP_COLUMNS = {
    "density_gap": "Exact gap",
    "correlation_gap": "Correlation gap",
    "sampled_gap": "Sampled gap",
}


class _PosteriorBlock(NamedTuple):
    """The exact posterior of `f` or of `f_test`, which a model need not draw jointly.

    `points` are the indices of the rows of its covariance among all inputs.
    """

    exact: JointNormal
    points: RowIndices


class _Reading(NamedTuple):
    """A model's posteriors of `f` and `f_test`, as `gs.verify` reads them from its density.

    They are None if the model is not Gaussian. With priors on ρ or σ, they are conditional on
    the mode of `scales`, and so is `reference`. `unchecked_reason` says why
    the model has no exact posterior to be compared with.
    """

    reference: ReferenceMoments
    posteriors: list[JointNormal] | None
    scales: ScalePosterior | None
    unchecked_reason: str = ""


def run_experiment(case: Case) -> Outcome:
    file = case.model or ModelFile.find("spectral")
    X_test, names = (case.X_test, ["f", "f_test"]) if file.accepts_test_inputs else (None, ["f"])
    case.observed.require_bayes_ridge()
    model = file.build(case.observed, X_test)
    schedule = build_schedule(file, case.effort.draws, case.effort.chains)
    trace = sample_trace(file, model, case.observed, X_test, schedule, case.rng)
    f = np.concatenate([trace["posterior"][name].values for name in names], axis=-1)
    reference, posteriors, scales, unchecked_reason = _read_model(model, case, X_test, trace)

    problem = scales.modal_problem if scales else case.observed
    conditional = exact_posterior(problem, X_test)
    tolerance, jitter = np.full(len(conditional.mean), TOLERANCE), Covariance(problem).jitter
    if getattr(file.module, "JITTER_FREE", False):
        tolerance, jitter = compute_jitter_free_tolerance(problem, conditional), 0.0
    numerical_gap = bound_numerical_gap(problem, conditional, jitter)
    conditional_blocks = _build_blocks(reference.posterior, reference.compute_predictions, X_test)
    exact, blocks, exact_name = conditional, conditional_blocks, _KNOWN_RIDGE
    if scales is not None:
        blocks = _build_blocks(scales.compute_moments(), scales.compute_moments, X_test)
        exact, exact_name = _join_marginals([block.exact for block in blocks]), _AVERAGED_RIDGE

    moments = compare_moments(f, exact, trace, TOLERANCE)
    data = _build_dataset(problem, X_test, exact, moments.chains)
    data = data.assign_attrs(y_source=describe_y(case), exact_name=exact_name)
    if unchecked_reason:
        test = undecided(unchecked_reason)
        check = Check(f"The sampled mean is {_AVERAGED_RIDGE}", test, {"": test})
        return Outcome(data, [check], trace)

    def check_moment(name: str, moment: int, control: tuple[str, Marginals]) -> Check:
        def test_moment(expected: Marginals, allowed: Array) -> Test:
            return moments.apply_sampler_rule(moments.chains.build_test(moment, expected, allowed))

        test = allow_numerical_gap(partial(test_moment, exact), tolerance, numerical_gap)
        return Check(name, test, {control[0]: test_moment(control[1], tolerance)}, random=True)

    mean_control = _select_mean_control(problem, X_test, exact)
    checks = [
        check_moment(f"The sampled mean is {exact_name}", MEAN_INDEX, mean_control),
        check_moment(
            "The sampled spread is the exact one", SD_INDEX, _select_sd_control(problem, exact)
        ),
        *_check_sampled_correlations(f, trace, blocks, tolerance, numerical_gap),
    ]
    if posteriors is None:
        return Outcome(data, checks, trace)

    implied = _join_marginals(posteriors)
    wrong_mean_label, wrong_mean = mean_control
    checks.append(
        Check(
            "The gap of the model's own density, in posterior sds",
            allow_numerical_gap(
                partial(equal, compute_gaps(conditional, implied), 0), tolerance, numerical_gap
            ),
            {wrong_mean_label: equal(compute_gaps(wrong_mean, implied), 0, tolerance)},
        )
    )
    checks += _check_density_correlations(posteriors, conditional_blocks, tolerance, numerical_gap)
    correlation_gaps = map(
        compute_max_correlation_gap, (block.exact for block in conditional_blocks), posteriors
    )
    data = data.assign(
        density_gap=compute_max_gap(conditional, implied), correlation_gap=max(correlation_gaps)
    )
    return Outcome(data, checks, trace)


def _read_model(model: pm.Model, case: Case, X_test: Array | None, trace: xr.DataTree) -> _Reading:
    """Read `model` at the problem's scales or, if it has priors on them, at their mode."""
    variables, problem = find_scale_variables(model), case.observed
    try:
        scales = ScalePosterior.from_model(model, variables, problem) if variables else None
    except QuadratureError as error:
        return _Reading(ReferenceMoments(problem), None, None, f"{error} {_VERIFY_ADVICE}")
    problem, fixed_values = (scales.modal_problem, scales.modal_values) if scales else (problem, [])
    reference, test_var = ReferenceMoments(problem), None if X_test is None else "f_test"
    options = VerifyOptions(
        ProblemFactory(problem, [], "the model"), "f", TOLERANCE, 0, X_test, test_var
    )
    try:
        reader = ModelReader(model, variables, options, problem, prior_only=False)
        moments = ModelMoments(reader, fixed_values, reference)
        joints = [moments.posterior, moments.predictions]
    except NotGaussianError:
        return _Reading(reference, None, scales, _describe_other_priors(model, variables, trace))
    return _Reading(reference, [joint for joint in joints if joint is not None], scales)


def _describe_other_priors(model: pm.Model, scale_variables: Graphs, trace: xr.DataTree) -> str:
    """Return a note on the sampled hyperparameters besides `scale_variables`, or "" if none."""
    recorded = trace["posterior"].data_vars.keys() - {"f", "f_test"}
    others = (rv for rv in find_informed_variables(model) if rv not in set(scale_variables))
    if not (names := [str(rv.name) for rv in others if rv.name in recorded]):
        return ""
    return (
        f"The model has priors on {', '.join(names)}, and this claim averages only over the "
        f"variables named rho and sigma. {_VERIFY_ADVICE}"
    )


def _build_blocks(
    posterior: JointNormal, predict: Callable[[Array], JointNormal], X_test: Array | None
) -> list[_PosteriorBlock]:
    n = len(posterior.marginals.mean)
    blocks = [_PosteriorBlock(posterior, select_paired_rows(n))]
    if X_test is not None:
        blocks.append(_PosteriorBlock(predict(X_test), n + select_paired_rows(len(X_test))))
    return blocks


def _join_marginals(joints: list[JointNormal]) -> Marginals:
    return Marginals(*np.hstack([np.array(joint.marginals) for joint in joints]))


def _check_sampled_correlations(
    f: Array,
    trace: xr.DataTree,
    blocks: list[_PosteriorBlock],
    tolerance: Array,
    numerical_gap: Array,
) -> list[Check]:
    """Return no check if no two inputs have a correlation that draws can estimate."""
    pairs, correlations = [], []
    for block in blocks:
        rows, columns = select_pairs(block.exact)
        pairs.append(block.points[[rows, columns]])
        correlations.append(block.exact.correlation[rows, columns])
    (first, second), exact = np.hstack(pairs), np.concatenate(correlations)
    if not len(exact):
        return []
    comparison, estimate = compare_correlations(
        f[..., first], f[..., second], exact, trace, TOLERANCE
    )

    # The standard error of a normal sample's correlation, at the chains' effective size.
    mcse = (1 - exact**2) / np.sqrt(comparison.chains.ess[SD_INDEX])

    def test_correlations(expected: Array, allowed: Array) -> Test:
        def run_test(level: float) -> TestOutcome:
            # A gap is half a difference in correlation.
            margins = 2 * (allowed + comparison.compute_margins(level))
            worst, rejected = find_worst_excess(np.abs(estimate - expected), margins)
            return TestOutcome(
                rejected,
                float(estimate[worst]),
                float(expected[worst]),
                float(mcse[worst]),
                float(margins[worst]),
                f"points {first[worst]} and {second[worst]}",
            )

        return comparison.apply_sampler_rule(run_test)

    allowed = np.maximum(tolerance[first], tolerance[second])
    label = distinct(_WRONG_CORRELATIONS, lambda wrong: np.abs(exact - wrong).max(), 0.6)
    return [
        Check(
            "The sampled correlations are the exact ones",
            allow_numerical_gap(
                partial(test_correlations, exact),
                allowed,
                numerical_gap[first] + numerical_gap[second],
            ),
            {label: test_correlations(np.full(len(exact), _WRONG_CORRELATIONS[label]), allowed)},
            random=True,
        )
    ]


def _check_density_correlations(
    posteriors: list[JointNormal],
    blocks: list[_PosteriorBlock],
    tolerance: Array,
    numerical_gap: Array,
) -> list[Check]:
    """Compare every pair of inputs within a block. Return no check if there is no pair."""
    if all(np.count_nonzero(~block.exact.marginals.is_fixed) < 2 for block in blocks):
        return []

    def compute_block_gaps(expected: list[JointNormal]) -> Array:
        pairs = zip(expected, posteriors, strict=True)
        return np.concatenate([compute_correlation_gaps(*pair).ravel() for pair in pairs])

    def combine_pairs(combine: np.ufunc, values: Array) -> Array:
        return np.concatenate([combine.outer(values[x], values[x]).ravel() for _, x in blocks])

    allowed = combine_pairs(np.maximum, tolerance)
    test_within = partial(equal, compute_block_gaps([block.exact for block in blocks]), 0)
    controls = {
        label: equal(
            compute_block_gaps([_set_correlation(b.exact, wrong) for b in blocks]), 0, allowed
        )
        for label, wrong in _WRONG_CORRELATIONS.items()
    }
    test = allow_numerical_gap(test_within, allowed, combine_pairs(np.add, numerical_gap))
    return [Check("The gap in the correlations of the model's own density", test, controls)]


def _set_correlation(joint: JointNormal, correlation: float) -> JointNormal:
    """Return `joint` with this correlation between every two inputs."""
    sd = np.sqrt(joint.covariance.diagonal().clip(0))
    covariance = correlation * np.outer(sd, sd) + (1 - correlation) * np.diag(sd**2)
    return joint._replace(covariance=covariance)


def _select_mean_control(
    problem: TextbookProblem, X_test: Array | None, exact: Marginals
) -> tuple[str, Marginals]:
    def compute_posterior(lam: float) -> Marginals:
        return Marginals(krr(problem, lam, problem.with_inputs(X_test)), exact.sd)

    ridges = compute_incorrect_ridges(problem)
    label = distinct(ridges, lambda lam: compute_max_gap(exact, compute_posterior(lam)), 0.75)
    return label, compute_posterior(ridges[label])


def _select_sd_control(problem: TextbookProblem, exact: Marginals) -> tuple[str, Marginals]:
    wrong = {
        "The spread of y, not of f": Marginals(exact.mean, np.hypot(exact.sd, problem.sigma)),
        "Twice the spread": Marginals(exact.mean, 2 * exact.sd),
    }
    label = distinct(wrong, partial(compute_max_gap, exact), 0.4)
    return label, wrong[label]


def _build_dataset(
    problem: TextbookProblem, X_test: Array | None, exact: Marginals, chains: ChainSummary
) -> xr.Dataset:
    inputs = problem.with_inputs(X_test)
    return xr.Dataset(
        {
            "X": (("point", "column"), inputs),
            "y": (
                "point",
                np.pad(problem.require_y(), (0, len(inputs) - problem.n), constant_values=np.nan),
            ),
            "exact": (("moment", "point"), np.array(exact)),
            "estimate": (("moment", "point"), np.array(chains.marginals)),
            "mcse": (("moment", "point"), chains.mcse),
            "rhat": chains.rhat,
            "least_ess": chains.ess[MEAN_INDEX].min(),
            "divergences": chains.divergence_count,
            "sampled_gap": compute_max_gap(exact, chains.marginals),
            "density_gap": np.nan,
            "correlation_gap": np.nan,
        },
        {"moment": ["mean", "sd"]},
    )


def build_exhibits(results: Sequence[TaskNumbers]) -> list[ex.Exhibit]:
    panels = []
    for label in dict.fromkeys(label for label, _ in results):
        models = [data for other, data in results if other == label]
        name = f"PyMC ({models[0].attrs['model']})"
        panels += [
            _build_model_panel(label, models[0], name),
            _build_difference_panel(label, models),
        ]
    chart = ex.Chart(
        caption="PyMC's posterior mean against KRR, with the differences in units "
        f"of their Monte Carlo error. {_describe_scores(results)}",
        panels=panels,
    )
    rows: list[list[ex.Cell]] = [
        [label, data.attrs.get("y_source", ""), data.attrs["model"]]
        + [float(data.get(name, np.nan)) for name in _GAP_COLUMNS]
        + [f"{float(data.rhat):.3f}", f"{float(data.least_ess):,.0f}", int(data.divergences)]
        for label, data in results
    ]
    table = ex.Table(
        caption="The exact and sampled gaps are the largest in a mean or spread, in posterior "
        "sds: from the model's own gradient and Hessian, and from its draws. The correlation gap "
        "is half the largest exact difference in a correlation. R-hat and ESS are the worst over "
        "all inputs.",
        header=["Problem", "y", "Model", *_GAP_COLUMNS.values(), "R-hat", "ESS", "Divergences"],
        rows=rows,
    )
    return [chart, table]


def _compute_scores(data: xr.Dataset) -> xr.DataArray:
    """Return (sampled mean − KRR) / MCSE at each input, or NaN where the MCSE is 0."""
    mean = data.sel(moment="mean")
    return (mean["estimate"] - mean["exact"]) / mean["mcse"].where(mean["mcse"] > 0)


def _describe_scores(results: Sequence[TaskNumbers]) -> str:
    scores = np.concatenate([_compute_scores(data).dropna("point") for _, data in results])
    if not len(scores):
        return "The chains give no Monte Carlo error."
    return (
        f"Of {len(scores):,} differences, {np.count_nonzero(np.abs(scores) > 2):,} lie beyond ±2. "
        "Chance alone gives 5% on average, and nearby inputs move together."
    )


def _get_exact_name(data: xr.Dataset) -> str:
    return str(data.attrs.get("exact_name", _KNOWN_RIDGE))


def _build_model_panel(label: str, data: xr.Dataset, name: str) -> ex.Panel:
    sampled = Marginals(*data.estimate.values)
    exact = Marginals(*data.exact.values)
    X, y = data.X.values, data.y.values
    return build_posterior_panel(label, X, y, exact, sampled, name, _get_exact_name(data))


def _build_difference_panel(label: str, models: list[xr.Dataset]) -> ex.Panel:
    series = [ex.horizontal(2), ex.horizontal(-2)]
    for colour, data in enumerate(models):
        exact = data.exact.sel(moment="mean")
        series.append(ex.points(exact, _compute_scores(data), data.attrs["model"], colour))
    return ex.Panel(
        title=f"{label}: each model",
        x_label=" or ".join(dict.fromkeys(map(_get_exact_name, models))),
        y_label="(Sampled mean − KRR) / MCSE",
        series=series,
    )


def _build_finding(tasks: list[xr.Dataset]) -> Finding:
    gap = max(float(data.sampled_gap) for data in tasks)
    models = format_count(len({data.attrs["model"] for data in tasks}), "PyMC model")
    problems = format_count(len({data.attrs["label"] for data in tasks}), "problem")
    data = min(tasks, key=lambda data: data.sizes["column"])
    title = f"The posterior ({data.attrs['label']})"
    y_source = f", with y {data.attrs['y_source']}" if "y_source" in data.attrs else ""
    return Finding(
        "The posterior mean is kernel ridge regression (KRR)",
        f"With {models} on {problems}, the sampled mean and spread were never more than "
        f"{format_number(gap, 2)} posterior standard deviations from the exact ones.",
        _build_model_panel(title, data, "PyMC"),
        f"The posterior of f from the model {data.attrs['model']}, over KRR{y_source}.",
    )


def _describe_methods(study: Mapping[str, Any]) -> str:
    return (
        f"In equivalence, posteriors have {format_count(study['chains'], 'chain')} of "
        f"{study['draws']:,} draws from nutpie's NUTS, and are compared with KRR by direct "
        "solve. Their y is the table's targets if it has any and no truth is given."
    )


def _get_read_keys(case: Case) -> list[str]:
    predicts = case.model is None or case.model.accepts_test_inputs
    return ["draws", "chains", "y", "truth", *(TEST_INPUT_KEYS if predicts else ())]


CLAIM = Claim(
    position=8,
    part="A truth drawn from the prior",
    title="The posterior mean is kernel ridge regression",
    statement="The posterior of f is Gaussian. Its mean is KRR at λ* = σ²/ρ², at the training "
    "inputs and at new ones. The posterior comes from PyMC alone, and KRR from a direct solve. "
    "If a model has priors on ρ and σ, KRR is averaged over the posterior of λ, by quadrature.",
    formulas=[
        r"E[f \mid y] = K (K + \lambda^* I)^{-1} y",
        r"\operatorname{Cov}[f \mid y] = \sigma^2 K (K + \lambda^* I)^{-1}",
    ],
    why="It ties a Bayesian model to a ridge estimator, so each can be used to test the other.",
    run=run_experiment,
    reads=_get_read_keys,
    show=build_exhibits,
    assumes=(),
    per_model=True,
    uses_targets=True,
    describe_methods=_describe_methods,
    finding=FindingBuilder(
        Topic(1, "posterior"), {"X", "y", "exact", "estimate", "sampled_gap"}, _build_finding
    ),
    sweep_metric=SweepMetric(
        "sampled_gap", "Gap to KRR, in posterior sds", priority=14, is_error=False
    ),
)
