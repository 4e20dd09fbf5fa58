"""Explaining a trace check."""

import numpy as np

from gpstudy.maths.problem import Problem
from gpstudy.verification.checks.comparisons import FunctionCheck
from gpstudy.verification.checks.draws import Draws
from gpstudy.verification.checks.trace import TraceCheck
from gpstudy.verification.diagnosis.evidence import PosteriorEvidence, ProblemVariant
from gpstudy.verification.diagnosis.matching import fit_ridge_to_posterior
from gpstudy.verification.diagnosis.model import diagnose_data, diagnose_posterior
from gpstudy.verification.options import VerifyOptions
from gpstudy.verification.result import Diagnosis, Reason

_VARIATIONAL_NOTE = (
    "These are independent draws with no sampler statistics, as ADVI gives. Such an approximation "
    "differs from the posterior even if the model is right, so verify the model itself."
)


def diagnose_trace(
    check: TraceCheck, draws: Draws, options: VerifyOptions, is_model_correct: bool
) -> Diagnosis:
    """Explain the outcome of `check`, or return the implied ridge of passing draws."""
    part = check.parts["trace"]
    if part.reason is Reason.DATA_DIFFER:
        return diagnose_data(part.detail)
    if part.reason is Reason.SINGLE_POINT:
        return Diagnosis(_format_single_point(check))
    if names := check.unstated_variables:
        return Diagnosis(
            f"The trace varies {', '.join(f'`{name}`' for name in names)}, which one Problem "
            "cannot state. Say what you mean as a function of those variables: "
            f"def intended({', '.join(names)}): return gs.Problem(...)"
        )
    if part.status == "fail":
        return _diagnose_failed_draws(check, draws, options, is_model_correct)
    if part.status == "inconclusive":
        return Diagnosis(_format_inconclusive(check))
    if (
        check.function
        and not options.problem_factory.names
        and np.ndim(check.problem.require_sigma()) == 0
    ):
        ridge = fit_ridge_to_posterior(
            _build_trace_evidence(check.problem, check.function), failed=False
        )
        return Diagnosis(implied_lam=ridge.lam, ridge_explains=ridge.explains)
    return Diagnosis()


def _format_single_point(check: TraceCheck) -> str:
    part = check.parts.get("posterior")
    if part is None:
        return "One point, with no f, cannot be compared with a posterior."
    if part.status == "fail":
        return (
            "This is one point, and it is not the posterior mean. Either the model differs, or "
            "the optimiser stopped early."
        )
    return (
        f"This is one point. It is the posterior mean to within {part.gap:.2g} sds, but shows "
        "no spread."
    )


def _format_inconclusive(check: TraceCheck) -> str:
    sentences = [check.undecided_part.note] if check.undecided_part else []
    if check.draws_needed:
        sentences.append(f"About {check.draws_needed:,} draws per chain would settle it.")
    if check.parts["trace"].reason in (Reason.NO_PRIORS, Reason.NO_REFERENCE):
        sentences.append(check.parts["trace"].note)
    return " ".join(sentences)


def _diagnose_failed_draws(
    check: TraceCheck, draws: Draws, options: VerifyOptions, is_model_correct: bool
) -> Diagnosis:
    function = check.function
    failed = {key: item for key, item in check.comparisons.items() if item.verdict == "fail"}
    diagnosis, sentences = Diagnosis(), []
    if is_model_correct:
        sentences.append("The model is right, so the draws were made by other means.")
    elif function and function.moments.fails_without_mixing:
        sentences.append(
            f"{function.moments.chains.failure_reason} But every chain is further from the "
            "exact mean than poor mixing can explain."
        )
    elif function and function.moments.verdict == "fail" and not options.problem_factory.names:
        diagnosis = diagnose_posterior([_build_trace_evidence(check.problem, function)])
        is_hsgp = any("_hsgp_coeffs" in name for name in draws.variables)
        if is_hsgp and not diagnosis.cause and not diagnosis.ridge_explains:
            diagnosis = diagnosis._replace(
                text=f"{diagnosis.text} The model is an HSGP, which may be too coarse."
            )
        sentences.append(diagnosis.text)
    for quantity, comparison in failed.items():
        if quantity.kind == "hyperparameters":
            excess = (comparison.gaps - comparison.margins).max(axis=0)
            label = list(check.hyperparameters)[int(np.argmax(excess))]
            trace_draws, reference_draws = check.hyperparameters[label]
            sentences.append(
                f"`{label}` has the median {np.median(trace_draws):.3g} in the trace and "
                f"{np.median(reference_draws):.3g} in the reference posterior."
            )
        elif quantity.kind == "correlations" and quantity._replace(kind="moments") not in failed:
            sentences.append(
                f"The {quantity.label} are wrong, though its mean and sd show no gap, as when "
                "each input is drawn on its own from predict(diag=True)."
            )
        elif options.likelihood is not None:
            sentences.append(f"The draws of {quantity.label} differ from the reference posterior.")
        elif options.problem_factory.names and quantity.kind == "moments":
            sentences.append(
                f"The draws of {quantity.label} do not follow from their own hyperparameters."
            )
    is_single_chain = next(iter(check.comparisons.values())).chains.chain_count == 1
    if is_single_chain and not draws.has_sampler and not diagnosis.cause:
        diagnosis, sentences = Diagnosis(), [_VARIATIONAL_NOTE]
    return diagnosis._replace(text=" ".join(sentences))


def _build_trace_evidence(problem: Problem, function: FunctionCheck) -> PosteriorEvidence:
    overlay = function.overlay
    stated = ProblemVariant.from_problem(problem)
    return PosteriorEvidence(stated, overlay.exact, overlay.actual, function.moments.margins)
