"""The check of a trace: its draws of f, its hyperparameters and its observed data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

from gpstudy.comparison.checks import Verdict, combine_verdicts
from gpstudy.comparison.gaps import compute_max_gap
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import Marginals, sample_row_indices
from gpstudy.maths.problem import Problem
from gpstudy.simulation.draws.traces import escape_node_name
from gpstudy.verification.checks.comparisons import (
    MAX_DETECTABLE_GAP,
    Comparison,
    FunctionCheck,
    check_function,
    compare_samples,
    expand_to_rows,
)
from gpstudy.verification.checks.draws import Draws
from gpstudy.verification.checks.observed_data import (
    describe_difference,
    is_equal,
    is_partly_equal,
    is_rearranged,
)
from gpstudy.verification.options import VerifyOptions
from gpstudy.verification.reference.log_posterior import LogPosterior
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.reference.posterior import (
    NoReference,
    build_stated_posterior,
    sample_reference,
)
from gpstudy.verification.result import Overlay, Part, Reason

_REFERENCE_DRAW_COUNTS = (1000, 3000)
# The values of a function that are compared with draws of the reference.
_MAX_COMPARED_ROWS = 100


class Quantity(NamedTuple):
    """What one comparison is of. `variable` is empty for the hyperparameters."""

    kind: Literal["moments", "correlations", "hyperparameters"]
    variable: str = ""

    @property
    def label(self) -> str:
        return {
            "moments": f"`{self.variable}`",
            "correlations": f"correlations in `{self.variable}`",
            "hyperparameters": "the hyperparameters",
        }[self.kind]


@dataclass
class TraceCheck:
    """The outcome of `check_trace`.

    Attributes
    ----------
    parts : dict
        "trace", and the other parts that the draws cover.
    comparisons, function
        The comparison of each quantity, and the details of that of f.
    undecided_part : Part or None
        The least precise of the inconclusive comparisons.
    unstated_variables : list of str
        Hyperparameters that vary in the trace and that the problem does not state.
    """

    problem: Problem
    parts: dict[str, Part] = field(default_factory=dict)
    comparisons: dict[Quantity, Comparison] = field(default_factory=dict)
    function: FunctionCheck | None = None
    undecided_part: Part | None = None
    detectable: float = np.inf
    draws_needed: int | None = None
    hyperparameters: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    divergences: int = 0
    unstated_variables: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return combine_verdicts([self.parts["trace"].status])


def check_trace(
    draws: Draws,
    options: VerifyOptions,
    log_posterior: LogPosterior | None,
    model_data: Array | None,
) -> TraceCheck:
    """Compare `draws` with the reference. Without a model, the last two arguments are None."""
    problem_factory = options.problem_factory
    values = {name: draws[name] for name in options.hyperparameter_names}
    check = TraceCheck(
        problem_factory({name: np.median(x, axis=(0, 1)) for name, x in values.items()})
    )
    if check.problem.sigma is None and options.likelihood is None:
        check.parts["trace"] = Part("not checked", Reason.PRIOR_ONLY)
        return check
    check = _check_draws(check, draws, options, values, log_posterior)
    data = _find_other_data(check, draws, model_data, options.tolerance)
    if data is not None:
        difference = describe_difference(data, check.problem.require_y())
        check.parts["trace"] = Part("fail", Reason.DATA_DIFFER, difference, np.inf)
        check.draws_needed = None
    return check


def _find_other_data(
    check: TraceCheck, draws: Draws, model_data: Array | None, tolerance: float
) -> Array | None:
    """Return the trace's observed data, if they show that it was sampled for another y."""
    y, observed = check.problem.require_y(), draws.observed_data
    if not observed:
        return None
    joined = np.concatenate(observed)
    candidates = [*observed, joined]
    atol = 0.0 if check.problem.sigma is None else tolerance * check.problem.require_sigma()
    if any(is_equal(data, y, atol) for data in candidates):
        return None
    if model_data is not None and len(model_data) and is_equal(joined, model_data):
        return None
    if altered := [data for data in candidates if is_partly_equal(data, y, atol)]:
        return altered[0]
    # The data may be a valid transformation of y, which only the draws of f can show.
    statuses = {check.parts[name].status for name in check.parts.keys() - {"trace", "correlations"}}
    if "fail" in statuses:
        return next((data for data in candidates if is_rearranged(data, y)), None)
    if statuses or model_data is None:
        return None
    # A trace need not keep the order of the model's observed variables.
    is_model_data = len(observed) > 1 and is_equal(np.sort(joined), np.sort(model_data))
    return None if is_model_data else joined


def _check_draws(
    check: TraceCheck,
    draws: Draws,
    options: VerifyOptions,
    values: dict[str, Array],
    log_posterior: LogPosterior | None,
) -> TraceCheck:
    has_f = options.var in draws or not (values or options.test_var in draws.variables)
    if draws.is_point:
        return _check_point(check, draws, options, has_f and options.likelihood is None)

    functions: dict[str, Array | None] = {options.var: None} if has_f else {}
    if options.test_var and options.test_var != options.var and options.test_var in draws:
        functions[options.test_var] = options.X_test
    if options.likelihood is None:
        for name, X_test in functions.items():
            result = _compare_function_draws(check, draws, options, values, X_test)
            check.function = result if name == options.var else check.function
        functions = {}
    unchecked = None
    if values or functions:
        unchecked = _compare_with_reference(check, draws, options, values, functions, log_posterior)

    comparisons = check.comparisons.values()
    verdict = combine_verdicts(
        [*(item.verdict for item in comparisons), *(["inconclusive"] if unchecked else [])]
    )
    check.detectable = max((item.detectable for item in comparisons), default=np.inf)
    check.divergences = max((item.chains.divergence_count for item in comparisons), default=0)
    if verdict == "fail" and not values and (scales := draws.list_varying_scales()):
        parts = {"trace": Part("inconclusive", Reason.UNSTATED_HYPERPARAMETERS, "trace")}
        return TraceCheck(
            check.problem, parts, divergences=check.divergences, unstated_variables=scales
        )

    labels = ", ".join(quantity.label for quantity in check.comparisons)
    part = Part(verdict, Reason.COMPARED, f"Draws of {labels}.")
    if verdict == "inconclusive":
        undecided = [item for item in comparisons if item.verdict == "inconclusive"]
        check.draws_needed = max((item.draws_needed or 0 for item in undecided), default=0) or None
        if undecided:
            check.undecided_part = _build_part(
                max(undecided, key=lambda item: item.detectable), part.detail
            )
        part = unchecked or check.undecided_part or part
    gap = max((float(item.gaps.max()) for item in comparisons), default=np.nan)
    check.parts["trace"] = part._replace(gap=gap)
    return check


def _build_part(
    comparison: Comparison, note: str, overlay: Overlay | None = None, pairs: Array | None = None
) -> Part:
    reason = comparison.reason
    detail = note if reason is Reason.COMPARED else comparison.format_detail(reason)
    return Part(comparison.verdict, reason, detail, float(comparison.gaps.max()), overlay, pairs)


def _compare_function_draws(
    check: TraceCheck,
    draws: Draws,
    options: VerifyOptions,
    values: dict[str, Array],
    X_test: Array | None,
) -> FunctionCheck:
    name = options.var if X_test is None else str(options.test_var)
    result = check_function(
        name, draws[name], values, options.problem_factory, X_test, draws.tree, options.tolerance
    )
    suffix = ", each draw in units of its own posterior" if values else ""
    check.comparisons[Quantity("moments", name)] = result.moments
    moments = _build_part(result.moments, f"The mean and sd of the draws{suffix}.", result.overlay)
    check.parts["posterior" if X_test is None else "predictions"] = moments
    if result.correlations is not None and result.pairs is not None:
        check.comparisons[Quantity("correlations", name)] = result.correlations
        note = f"The draws' correlations in {result.pairs.shape[1]} pairs of inputs."
        correlations = _build_part(result.correlations, note, pairs=result.pairs)
        if X_test is None or correlations.status == "fail":
            check.parts["correlations"] = correlations
    return result


def _compare_with_reference(
    check: TraceCheck,
    draws: Draws,
    options: VerifyOptions,
    values: dict[str, Array],
    functions: dict[str, Array | None],
    log_posterior: LogPosterior | None,
) -> Part | None:
    """Compare the hyperparameters, and the `functions` at their test inputs, with reference draws.

    Returns an inconclusive part if that is impossible.
    """
    if log_posterior is None:
        return Part("inconclusive", Reason.NO_PRIORS)
    has_hyperparameters = bool(len(log_posterior.priors.start))
    if not has_hyperparameters and not functions:
        return None
    rng, test_inputs = np.random.default_rng(options.seed), functions.get(str(options.test_var))
    for length in _REFERENCE_DRAW_COUNTS:
        try:
            posterior = log_posterior
            if options.likelihood is not None:
                posterior = build_stated_posterior(log_posterior, options.likelihood)
            reference = sample_reference(posterior, test_inputs, length, 4, rng)["posterior"]
        except NoReference as reason:
            return Part("inconclusive", Reason.NO_REFERENCE, str(reason))
        comparisons = [
            _compare_function_samples(check, draws, options, name, X_test, reference.to_dataset())
            for name, X_test in functions.items()
        ]
        if has_hyperparameters:
            comparisons.append(
                _compare_hyperparameters(check, draws, options, values, reference.to_dataset())
            )
        # A longer reference helps only if its own error is what leaves a test inconclusive.
        margins = [x.detectable for x in comparisons if x.verdict == "inconclusive"]
        if not margins or max(margins) > 1.1 * MAX_DETECTABLE_GAP:
            break
    return None


def _compare_hyperparameters(
    check: TraceCheck,
    draws: Draws,
    options: VerifyOptions,
    values: dict[str, Array],
    reference: xr.Dataset,
) -> Comparison:
    columns = _collect_scalar_draws(values, reference)
    actual, expected = (np.stack(side, axis=-1) for side in zip(*columns.values(), strict=True))
    comparison = compare_samples(actual, expected, draws.tree, options.tolerance)
    check.comparisons[Quantity("hyperparameters")] = comparison
    check.hyperparameters = {label: (a.ravel(), b.ravel()) for label, (a, b) in columns.items()}
    return comparison


def _compare_function_samples(
    check: TraceCheck,
    draws: Draws,
    options: VerifyOptions,
    name: str,
    X_test: Array | None,
    reference: xr.Dataset,
) -> Comparison:
    """Compare the draws of `name` with the reference's, whose moments have no closed form."""
    X = check.problem.X if X_test is None else X_test
    expected = reference["f" if X_test is None else "f_test"].to_numpy()
    actual = expand_to_rows(name, draws[name], X, _compute_marginals(expected))
    rows = sample_row_indices(len(X), _MAX_COMPARED_ROWS)
    rows = rows[np.ptp(expected[..., rows], axis=(0, 1)) > 0]
    actual, expected = actual[..., rows], expected[..., rows]
    comparison = compare_samples(actual, expected, draws.tree, options.tolerance)
    check.comparisons[Quantity("moments", name)] = comparison
    max_gap = options.tolerance + float(comparison.margins.max())
    overlay = Overlay(X[rows], _compute_marginals(expected), _compute_marginals(actual), max_gap)
    note = f"The location and spread of the draws at {len(rows)} inputs, against reference draws."
    check.parts["posterior" if X_test is None else "predictions"] = _build_part(
        comparison, note, overlay
    )
    return comparison


def _compute_marginals(draws: Array) -> Marginals:
    return Marginals(draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)))


def _collect_scalar_draws(
    values: dict[str, Array], reference: xr.Dataset
) -> dict[str, tuple[Array, Array]]:
    """Return the trace's and the reference's draws of each scalar that varies, by label."""
    columns = {}
    for name, trace_draws in values.items():
        reference_draws = reference[escape_node_name(name)].to_numpy()
        for index in np.ndindex(trace_draws.shape[2:]):
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            if np.ptp(reference_draws[(..., *index)]):
                columns[label] = trace_draws[(..., *index)], reference_draws[(..., *index)]
    return columns


def _check_point(
    check: TraceCheck, draws: Draws, options: VerifyOptions, has_f: bool
) -> TraceCheck:
    """Compare a single point with the posterior mean, which is the conditional mode of f."""
    if not has_f:
        check.parts["trace"] = Part("inconclusive", Reason.SINGLE_POINT)
        return check
    exact, X = ReferenceMoments(check.problem).compute_posterior_marginals(), check.problem.X
    actual = exact._replace(mean=expand_to_rows(options.var, draws[options.var], X, exact)[0, 0])
    gap = compute_max_gap(exact, actual)
    check.detectable = max(MAX_DETECTABLE_GAP, options.tolerance)

    part = Part("inconclusive" if gap <= check.detectable else "fail", Reason.SINGLE_POINT, gap=gap)
    check.parts["trace"] = part
    check.parts["posterior"] = part._replace(
        overlay=Overlay(X, exact, actual, check.detectable, check.problem.y)
    )

    return check
