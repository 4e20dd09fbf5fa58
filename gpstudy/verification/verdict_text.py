"""Rendering a verdict as text."""

import numpy as np

from gpstudy.comparison.checks import Verdict
from gpstudy.verification.checks.model import ModelCheck
from gpstudy.verification.checks.trace import TraceCheck
from gpstudy.verification.options import VerifyOptions
from gpstudy.verification.result import Diagnosis, Part, Reason


def format_verdict(
    verdict: Verdict,
    parts: dict[str, Part],
    options: VerifyOptions,
    model_check: ModelCheck | None,
    trace_check: TraceCheck | None,
    model_diagnosis: Diagnosis,
    trace_diagnosis: Diagnosis,
) -> str:
    """Render the verdict from its typed `parts`, claiming only what was checked."""
    if model_check and model_check.unstated_variables:
        return model_diagnosis.text  # Nothing can be checked until the problem states them.
    sentences = []
    if model_check and model_check.not_gaussian:
        sentences.append(
            f"This is not the Gaussian model of this problem: {model_check.not_gaussian}."
        )
        if trace_check:
            sentences.append("The exact check does not apply, so its draws were checked.")
    if model_check and model_check.verdict == "fail":
        sentences.append(model_diagnosis.text)
    elif model_check and not model_check.not_gaussian:
        sentences += _format_agreement(model_check, options)
    if trace_check:
        sentences += _format_trace(trace_check, trace_diagnosis)
    if verdict == "fail":
        sentences += _format_largest_gap(parts)
    sentences += _format_skipped_parts(parts)
    return " ".join([*filter(None, sentences), *_format_statuses(parts)])


def _format_agreement(model_check: ModelCheck, options: VerifyOptions) -> list[str]:
    undecided = [part.note for part in model_check.parts.values() if part.status == "inconclusive"]
    passed = {name: part.gap for name, part in model_check.parts.items() if part.status == "pass"}
    if not passed:
        return undecided
    subject = "The model's prior" if passed.keys() == {"prior"} else "The model"
    names = ", ".join(f"`{name}`" for name in options.hyperparameter_names)
    location = f" at {len(model_check.points)} values of {names}" if names else ""
    text = (
        f"{subject} is the intended one{location}, to within {max(passed.values()):.2g} sds "
        f"(tolerance {options.tolerance:g})."
    )
    if "posterior" in passed and not names and isinstance(model_check.problem.lam, float):
        text += f" Its posterior mean is KRR at λ = {model_check.problem.lam:.4g}."
    return [text, *undecided]


def _format_trace(trace_check: TraceCheck, diagnosis: Diagnosis) -> list[str]:
    trace, count = trace_check.parts["trace"], trace_check.divergences
    if trace.status == "not checked":
        return []
    if trace.status == "pass":
        sentences = [
            f"The draws agree with the intended posterior: the largest gap, {trace.gap:.2g} sds, "
            f"is within chance, and one of {trace_check.detectable:.2g} would have been seen."
        ]
    elif trace.status == "fail":
        sentences = ["The trace is not from the intended posterior.", diagnosis.text]
    else:
        sentences = ["The trace is inconclusive.", diagnosis.text]
    if count and trace.reason is not Reason.TOO_MANY_DIVERGENCES:
        sentences.append(f"The sampler reported {count:,} divergence{'s' * (count > 1)}.")
    return sentences


def _format_largest_gap(parts: dict[str, Part]) -> list[str]:
    failed = {name: part.gap for name, part in parts.items() if part.status == "fail"}
    subjects = {"posterior": "The posterior is", "predictions": "The predictions are"}
    for name, subject in subjects.items():
        if np.isfinite(failed.get(name, np.inf)):
            return [f"{subject} {failed[name]:.3g} posterior sds from the exact answer."]
    return []


def _format_skipped_parts(parts: dict[str, Part]) -> list[str]:
    skipped = {name: part for name, part in parts.items() if part.is_skipped}
    if not skipped:
        return []
    notes = {part.reason: part.note for part in skipped.values()}
    return [f"Requested but not checked: {', '.join(skipped)}.", *notes.values()]


def _format_statuses(parts: dict[str, Part]) -> list[str]:
    labels = {
        "fail": "Failed",
        "inconclusive": "Inconclusive",
        "pass": "Passed",
        "not checked": "Not checked",
    }
    listed = {
        label: [name for name, part in parts.items() if part.status == status]
        for status, label in labels.items()
    }
    return [f"{label}: {', '.join(names)}." for label, names in listed.items() if names]
