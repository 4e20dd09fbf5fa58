"""Explaining a model check: what differs from the problem, and which known fault matches."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm

from gpstudy.core.errors import InputError
from gpstudy.inference.gaussian import VariablesToFix
from gpstudy.inference.inputs import find_changed_input_container, get_data_containers
from gpstudy.inference.quadratic import NonFiniteDensityError, NotGaussianError
from gpstudy.inference.terms import find_free_ancestors, list_likelihood_variables
from gpstudy.maths.kernels.registry import find_kernel_entry
from gpstudy.maths.problem import Problem
from gpstudy.simulation.graph.batches import ModelEvaluationError, evaluate_graphs
from gpstudy.verification.checks.model import ModelCheck
from gpstudy.verification.checks.model_moments import ModelMoments
from gpstudy.verification.checks.observed_data import Units, describe_difference
from gpstudy.verification.diagnosis.approximations import detect_approximation
from gpstudy.verification.diagnosis.evidence import (
    MomentEvidence,
    PosteriorEvidence,
    PriorMoments,
    ProblemVariant,
)
from gpstudy.verification.diagnosis.faults import FAULTS, Fault, ModelFacts
from gpstudy.verification.diagnosis.likelihood import diagnose_likelihood
from gpstudy.verification.diagnosis.matching import (
    RidgeFit,
    VariableMisuse,
    detect_fault,
    find_matching_faults,
    find_matching_misuses,
    fit_ridge_to_moments,
    fit_ridge_to_posterior,
    iter_fitted_faults,
    list_hints,
)
from gpstudy.verification.options import VariableValues, VerifyOptions
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.result import Aspect, Diagnosis, Part, Reason

# A smaller difference in the model's moments is rounding error or a harmless jitter.
_MIN_DISCREPANCY = 1e-3
_MAX_DIAGNOSED_POINTS = 3
# Predictions at wrongly scaled inputs are rarely closer than this, in posterior sds.
_MIN_INPUT_ERROR_GAP = 0.5


@dataclass(frozen=True)
class _PointEvidence:
    """The evidence at one set of hyperparameters, in less memory than a `ModelMoments`."""

    values: VariableValues
    y_moments: MomentEvidence | None
    f_moments: MomentEvidence | None
    posterior: PosteriorEvidence | None
    predictions: PosteriorEvidence | None
    data_difference: str | None


def diagnose_model(model: pm.Model, options: VerifyOptions, check: ModelCheck) -> Diagnosis:
    """Explain why `model` failed `check`, or return its implied ridge if no part failed."""
    likelihood = diagnose_likelihood(options, check)
    if likelihood is None:
        return _diagnose_gaussian_parts(model, options, check)
    if "prior" not in check.parts or check.parts["prior"].status != "fail":
        return likelihood
    prior = _diagnose_gaussian_parts(model, options, check)
    differs = tuple(dict.fromkeys([*prior.differs, *likelihood.differs]))
    return prior._replace(text=f"{prior.text} {likelihood.text}", differs=differs)


def _diagnose_gaussian_parts(
    model: pm.Model, options: VerifyOptions, check: ModelCheck
) -> Diagnosis:
    if check.error is not None:
        return _diagnose_error(model, check.problem, check.error)
    cache, parts = check.cache, check.parts
    if cache is None:
        return Diagnosis()
    if check.verdict != "fail":
        is_single_problem = not options.problem_factory.names
        return _compute_implied_ridge(cache.read_model(0)) if is_single_problem else Diagnosis()
    references = [cache.get_reference(index) for index in sorted(check.worst_indices)]
    likelihood = parts.get("likelihood")
    reason = likelihood.reason if likelihood else None
    stated = ProblemVariant.from_problem(references[0].problem)
    if fault := detect_fault(ModelFacts(stated, reason is not Reason.NO_OBSERVATIONS)):
        return _diagnose_known_fault(fault)
    points = [
        _collect_evidence(model, options, cache.values[index], cache.read_model(index), parts)
        for index in check.worst_indices[:_MAX_DIAGNOSED_POINTS]
    ]
    diagnosis = _diagnose_evidence(model, options, parts, points, references)
    if likelihood and reason is Reason.DATA_DIFFER and not diagnosis.cause:
        return diagnose_data(likelihood.detail)
    return diagnosis


def diagnose_data(difference: str) -> Diagnosis:
    return Diagnosis(f"The observed data differ from the problem's y: {difference}.", ("data",))


def _diagnose_evidence(
    model: pm.Model,
    options: VerifyOptions,
    parts: dict[str, Part],
    points: list[_PointEvidence],
    references: list[ReferenceMoments],
) -> Diagnosis:
    failed = {name for name, part in parts.items() if part.status == "fail"}
    first = points[0]
    y_moments = [point.y_moments for point in points]
    f_moments = [point.f_moments for point in points]
    if failed == {"predictions"}:
        diagnosis = _diagnose_predictions(options, parts, failed, points)
        if diagnosis.cause:
            return diagnosis
    for candidates in (y_moments, f_moments):
        evidence = [item for item in candidates if item is not None]
        if len(evidence) == len(points) and evidence[0].discrepancy > _MIN_DISCREPANCY:
            result = _diagnose_moments(model, options, evidence, points, references)
            if result is not None and (result.cause or failed != {"predictions"}):
                return result
    if "posterior" in failed and first.posterior is not None:
        diagnosis = diagnose_posterior([point.posterior for point in points if point.posterior])
        if diagnosis.differs or (first.data_difference is None and first.y_moments is None):
            return diagnosis
    if "likelihood" in failed and first.data_difference is not None:
        return diagnose_data(first.data_difference)
    if "likelihood" in failed and "posterior" not in failed:
        return Diagnosis("Its log p(y) differs, though its mean and covariance do not.")
    return _diagnose_predictions(options, parts, failed, points)


def diagnose_posterior(evidence: Sequence[PosteriorEvidence]) -> Diagnosis:
    """Diagnose from the posterior's mean and sd alone, which is all that a trace has."""
    first = evidence[0]
    ridge = fit_ridge_to_posterior(first, failed=True) if np.ndim(first.stated.sigma) == 0 else None
    if not first.is_identifiable:
        text = "The gap is too small beside Monte Carlo error to show its cause."
        return _add_ridge(Diagnosis(text), ridge, None)
    differs: list[Aspect] = []
    if ridge and ridge.explains:
        changes: dict[Aspect, float] = {
            "amplitude": abs(np.log(ridge.rho / first.stated.rho)),
            "noise": abs(np.log(ridge.sigma**2 / first.stated.typical_noise_variance)) / 2,
        }
        differs = [aspect for aspect, size in changes.items() if size >= max(changes.values()) / 3]
    faults = find_matching_faults(evidence)
    if np.any(first.margin):
        faults = _merge_fitted_faults(faults, evidence)
        if ridge and ridge.explains and any(fault.aspect == "kernel" for fault in faults):
            text = "The draws cannot tell a change of the kernel from one of ρ and σ."
            return _add_ridge(Diagnosis(text), ridge, None)
        if ridge and ridge.explains:
            faults = [fault for fault in faults if _is_as_close_as_ridge(fault, ridge, first)]
    return _add_ridge(_build_diagnosis(differs, faults, []), ridge, first.stated)


def _merge_fitted_faults(faults: list[Fault], evidence: Sequence[PosteriorEvidence]) -> list[Fault]:
    """Replace special cases by their fitted fault, as draws cannot tell a factor 2 from 1.95."""
    fitted = list(iter_fitted_faults(evidence))
    covered = {fault.aspect for fault in fitted}
    others = [
        fault
        for fault in faults
        if fault.aspect not in covered or fault.competes_with_fitted_faults
    ]
    return [*others, *fitted]


def _is_as_close_as_ridge(fault: Fault, ridge: RidgeFit, evidence: PosteriorEvidence) -> bool:
    """Return whether `fault` fits about as well as `ridge`, in error summed over the inputs."""
    stated = evidence.stated
    min_error = evidence.compute_squared_error(
        stated.replace_fields(rho=ridge.rho, sigma=ridge.sigma)
    )
    errors = map(evidence.compute_squared_error, fault.variants(stated, evidence.observed))
    return min(errors, default=0.0) <= 2 * min_error + stated.n * evidence.max_misfit**2


def _compute_implied_ridge(actual: ModelMoments) -> Diagnosis:
    """Return the ridge that a passing model behaves as."""
    stated = ProblemVariant.from_problem(actual.reference.problem)
    distribution = actual.y_distribution
    if np.ndim(stated.sigma) or not stated.sigma:
        return Diagnosis()
    ridge = None
    if distribution is not None:
        moments = PriorMoments.from_distribution(distribution)
        ridge = fit_ridge_to_moments(MomentEvidence(stated, moments))
    if ridge is None and actual.posterior is not None:
        evidence = PosteriorEvidence(
            stated, actual.reference.posterior.marginals, actual.posterior.marginals
        )
        ridge = fit_ridge_to_posterior(evidence, failed=False)
    return _add_ridge(Diagnosis(), ridge, None)


def _diagnose_known_fault(fault: Fault) -> Diagnosis:
    return _build_diagnosis([fault.aspect], [fault], [])


def _collect_evidence(
    model: pm.Model,
    options: VerifyOptions,
    values: VariableValues,
    actual: ModelMoments,
    parts: dict[str, Part],
) -> _PointEvidence:
    problem, reference = actual.reference.problem, actual.reference
    stated, inputs = ProblemVariant.from_problem(problem), None
    if name := find_changed_input_container(model, problem.X):
        data = get_data_containers(model)[name]
        if data.size == problem.X.size:
            inputs = data.reshape(problem.X.shape).astype(float)
    shift, scale = actual.units or Units()
    y_moments = f_moments = posterior = predictions = None
    if (distribution := actual.y_distribution) is not None:
        moments = PriorMoments.from_distribution(distribution)._replace(blocks=actual.latent_blocks)
        y_moments = MomentEvidence(stated, moments, shift, scale, inputs)
    if (prior := actual.compute_prior_loadings()) is not None:
        moments = PriorMoments.from_loadings(*prior)._replace(blocks=actual.latent_blocks)
        f_moments = MomentEvidence(stated, moments, inputs=inputs)
    if actual.posterior is not None:
        posterior = PosteriorEvidence(
            stated, reference.posterior.marginals, actual.posterior.marginals
        )
    X_test = options.X_test
    if "predictions" in parts and parts["predictions"].overlay:
        # The overlay is from the worst point. At this one the predictions may be unreadable.
        with suppress(NotGaussianError, ModelEvaluationError):
            if actual.predictions is not None:
                exact = reference.compute_posterior_marginals(X_test)
                at_test = ProblemVariant.from_problem(problem, X_test)
                predictions = PosteriorEvidence(at_test, exact, actual.predictions.marginals)
    data = actual.conditioned.data
    has_other_data = actual.units is None and len(data) > 0
    difference = describe_difference(data, stated.y) if has_other_data else None
    return _PointEvidence(values, y_moments, f_moments, posterior, predictions, difference)


def _diagnose_moments(
    model: pm.Model,
    options: VerifyOptions,
    evidence: list[MomentEvidence],
    points: list[_PointEvidence],
    references: list[ReferenceMoments],
) -> Diagnosis | None:
    first = evidence[0]
    # `compute_misfit` allows for PyMC's default jitter, and `discrepancy` does not.
    fits = all(item.compute_misfit(item.stated) <= first.max_misfit for item in evidence)
    if fault := detect_fault(ModelFacts(first.stated, fits_with_default_jitter=fits)):
        return _diagnose_known_fault(fault)
    approximation = detect_approximation(model, first.stated, first.actual)
    if approximation is not None:
        evidence = [
            replace(item, covariances=approximation.compute_covariances) for item in evidence
        ]
        if all(item.compute_misfit(item.stated) <= first.max_misfit for item in evidence):
            return approximation.diagnose_resolution(references, options.tolerance)
    values = [point.values for point in points]
    faults = find_matching_faults(evidence)
    misuses = find_matching_misuses(evidence, values, options.problem_factory)
    if not faults and not misuses and points[0].posterior is not None:
        faults = find_matching_faults(
            [points[0].posterior], [fault for fault in FAULTS if fault.changes_y]
        )
    if unused := _find_unused_variables(model, options):
        misuses = [misuse for misuse in misuses if misuse.leaves_variable_unused] or [unused]
    diagnosis = _build_diagnosis(evidence[0].list_differing_aspects(), faults, misuses)
    if not diagnosis.cause and (hint := _format_hint(model, options, first.stated)):
        diagnosis = diagnosis._replace(text=f"{diagnosis.text} {hint}")
    if options.problem_factory.names or np.ndim(first.stated.sigma) or not first.stated.sigma:
        return diagnosis
    ridge = fit_ridge_to_moments(evidence[0])
    if ridge is None and points[0].posterior is not None:
        ridge = fit_ridge_to_posterior(points[0].posterior, failed=True)
    return _add_ridge(diagnosis, ridge, first.stated)


def _diagnose_predictions(
    options: VerifyOptions, parts: dict[str, Part], failed: set[str], points: list[_PointEvidence]
) -> Diagnosis:
    """Diagnose a model whose likelihood is correct and whose reported f is not."""
    at_new_inputs = "posterior" not in failed and "predictions" in failed
    name = options.test_var if at_new_inputs else options.var
    candidates = [point.predictions if at_new_inputs else point.posterior for point in points]
    evidence = [item for item in candidates if item is not None]
    prefix = _format_aspects(("predictions",))
    if not evidence:
        note = parts["predictions"].note if "predictions" in failed else ""
        return Diagnosis(f"{prefix}. {note}".strip(), ("predictions",))
    if max(item.discrepancy for item in evidence) <= options.tolerance:
        text = (
            f"`{name}` has the right mean and sd, but not the right correlations, as when "
            "each input is drawn on its own from predict(diag=True)."
        )
        return Diagnosis(f"{prefix}: {text}", ("predictions",))
    faults = find_matching_faults(
        evidence, [fault for fault in FAULTS if fault.affects_predictions]
    )
    if len(faults) == 1:
        return Diagnosis(f"{prefix}. {faults[0].advice}", ("predictions",), faults[0].name)
    text = f"`{name}` has another mean or sd than f. No known fault fits the numbers."
    if max(item.discrepancy for item in evidence) > _MIN_INPUT_ERROR_GAP:
        text += " One thing to check: whether its inputs get the same scaling and centring as X."
    return Diagnosis(f"{prefix}: {text}", ("predictions",))


def _build_diagnosis(
    differs: Sequence[Aspect], faults: list[Fault], misuses: list[VariableMisuse]
) -> Diagnosis:
    if len(faults) == 1 and (not differs or faults[0].aspect == "data"):
        differs = [faults[0].aspect]
    text = _format_aspects(differs) if differs else "No known fault fits the numbers"
    if len(misuses) == 1:
        text += f": {misuses[0].phrase}"
    if len(faults) == 1:
        return Diagnosis(f"{text}. {faults[0].advice}", tuple(differs), faults[0].name)
    if len(misuses) == 1:
        return Diagnosis(f"{text}.", tuple(differs), misuses[0].cause)
    causes = [fault.advice for fault in faults] or [f"{misuse.phrase}." for misuse in misuses]
    if causes:
        listed = " ".join(f"({number}) {cause}" for number, cause in enumerate(causes, 1))
        prefix = f"{text}. " if differs else ""
        return Diagnosis(f"{prefix}The numbers fit several causes. {listed}", tuple(differs))
    return Diagnosis(
        f"{text}. No known fault fits the numbers." if differs else f"{text}.", tuple(differs)
    )


def _format_aspects(differs: Sequence[Aspect]) -> str:
    named = " and ".join(f"the {aspect}" for aspect in differs)
    is_plural = len(differs) > 1 or differs[0] in ("data", "predictions")
    return f"In this model {named} {'differ' if is_plural else 'differs'}"


def _add_ridge(
    diagnosis: Diagnosis, ridge: RidgeFit | None, stated: ProblemVariant | None
) -> Diagnosis:
    """Add `ridge` to `diagnosis`, with a sentence comparing it with `stated` if that is given."""
    if ridge is None:
        return diagnosis
    text = diagnosis.text
    if stated is not None and ridge.explains:
        text += (
            f" It acts as if ρ = {ridge.rho:.4g} and σ = {ridge.sigma:.4g}, so as KRR at "
            f"λ = {ridge.lam:.4g}, where the problem has ρ = {stated.rho:.4g}, "
            f"σ = {stated.sigma:.4g} and λ = {(stated.sigma / stated.rho) ** 2:.4g}."
        )
    return diagnosis._replace(text=text, implied_lam=ridge.lam, ridge_explains=ridge.explains)


def _find_unused_variables(model: pm.Model, options: VerifyOptions) -> VariableMisuse | None:
    """Find the intended function's arguments that neither the likelihood nor f depends on."""
    f = [model[options.var]] if options.var in model.named_vars else []
    used = set(find_free_ancestors(model, [*list_likelihood_variables(model), *f]))
    unused = [
        f"`{name}`"
        for name in options.problem_factory.names
        if (ancestors := find_free_ancestors(model, [model[name]])) and used.isdisjoint(ancestors)
    ]
    if not unused:
        return None
    verb = "is" if len(unused) == 1 else "are"
    return VariableMisuse.from_unused_variable(f"{' and '.join(unused)} {verb} unused")


def _format_hint(model: pm.Model, options: VerifyOptions, stated: ProblemVariant) -> str:
    if hints := list_hints(ModelFacts(stated)):
        return f"One thing to try: {' '.join(hints)}"
    fixed_vars = set(
        find_free_ancestors(model, [model[name] for name in options.hyperparameter_names])
    )
    informed = find_free_ancestors(model, list_likelihood_variables(model))
    if others := [f"`{rv.name}`" for rv in informed if rv.ndim == 0 and rv not in fixed_vars]:
        return (
            f"The model also has {', '.join(others)}, which the problem leaves out. To state a "
            "mean with them, make them arguments of an intended function."
        )
    return ""


def _diagnose_error(model: pm.Model, problem: Problem, error: Exception) -> Diagnosis:
    """Diagnose a model whose density or f cannot be evaluated at the problem's inputs."""
    observed = evaluate_graphs([model.rvs_to_values[rv] for rv in model.observed_RVs])
    facts = ModelFacts(
        ProblemVariant.from_problem(problem),
        evaluation_failed=True,
        is_non_finite=isinstance(error, NonFiniteDensityError),
        observed_shapes=frozenset(data.shape for data in observed),
        has_changed_inputs=find_changed_input_container(model, problem.X) is not None,
    )
    if fault := detect_fault(facts):
        return _diagnose_known_fault(fault)
    if isinstance(error, InputError):
        raise error
    sentences = [f"The model has no posterior: {error}."]
    if facts.is_non_finite:
        sentences.append("That happens when a covariance is not positive definite.")
    return Diagnosis(" ".join([*sentences, *list_hints(facts)]))


def suggest_intended_function(
    options: VerifyOptions, problem: Problem, unfixed: VariablesToFix, roles: dict[str, list[str]]
) -> Diagnosis:
    """Write the intended function for the user. `roles` is `Description.variables`."""
    missing = unfixed.hyperparameters
    names = [*options.problem_factory.names, *missing, *unfixed.linear]

    is_named = all(name.isidentifier() and name.isascii() for name in names)

    def format_argument(role: str, stated: object) -> str:
        variables = roles.get(role)
        if variables is None or len(variables) > 1:
            return "..."
        if variables:
            return variables[0] if is_named else f"values[{variables[0]!r}]"
        return f"{stated:g}" if isinstance(stated, float) else role

    kernel, entry = "...", find_kernel_entry(problem.kernel)
    if entry and entry.smoothness:
        length = format_argument("lengthscale", problem.kernel.length_scale)
        is_rbf = entry.smoothness == np.inf
        kernel = f"RBF({length})" if is_rbf else f"Matern({length}, nu={entry.smoothness})"
    parts = ["X", kernel, f"rho={format_argument('rho', problem.rho)}"]
    if problem.sigma is None:
        parts.append("sigma=None")
    else:
        parts += [f"sigma={format_argument('sigma', problem.sigma)}", "y=y"]
    if roles.get("mean") or problem.has_mean:
        parts.append("mean=...")
    listed = ", ".join(f"`{name}`" for name in missing)
    is_function = bool(options.problem_factory.names)
    limitation = (
        "the intended function does not take" if is_function else "one Problem cannot state"
    )
    text = (
        f"The model has priors on {listed}, which {limitation}. "
        "Say what you mean as a function of the model's variables, and verify against that:"
    )
    arguments = ", ".join(names) if is_named else "**values"
    code = f"    def intended({arguments}):\n        return gs.Problem({', '.join(parts)})\n"
    return Diagnosis(text, suggested_code=code)
