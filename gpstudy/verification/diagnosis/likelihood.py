"""Explaining why a model's log p(y | f) differs from the stated likelihood."""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy import special

from gpstudy.core.validation import Array
from gpstudy.verification.checks.likelihood import LikelihoodEvidence, compute_logp_gap
from gpstudy.verification.checks.model import ModelCheck
from gpstudy.verification.checks.observed_data import find_units, is_equal
from gpstudy.verification.options import VerifyOptions
from gpstudy.verification.reference.stated_likelihood import (
    Parameters,
    StatedDistributions,
    evaluate_likelihood,
)
from gpstudy.verification.result import Diagnosis, Reason

type _Transform = Callable[[Array], Array]

# A mistake matches if it leaves at most this fraction of the gap, and passes.
_MAX_RESIDUAL_FRACTION = 1 / 200
# Each link's function and inverse, grouped by the range of the parameter.
_LINK_GROUPS: list[dict[str, tuple[_Transform, _Transform]]] = [
    {
        "logit": (special.logit, special.expit),
        "probit": (special.ndtri, special.ndtr),
        "cloglog": (lambda p: np.log(-np.log1p(-p)), lambda x: -np.expm1(-np.exp(x))),
        "identity": (np.positive, np.positive),
    },
    {
        "log": (np.log, np.exp),
        "softplus": (lambda x: x + np.log(-np.expm1(-x)), lambda x: np.logaddexp(0, x)),
        "identity": (np.positive, np.positive),
    },
]
_SCALE_NAMES = {"scale", "sigma", "s", "b", "beta"}
# The cause and advice for each power of a scale that the model may use in its place.
_SCALE_POWERS = {
    -2.0: ("precision-for-scale", "A precision is passed where the scale is expected."),
    -0.5: ("precision-for-scale", "The scale is passed where a precision is expected."),
    -1.0: ("rate-for-scale", "A rate is passed for the scale, or the reverse."),
    2.0: ("variance-for-sd", "The square of the scale is passed as the scale."),
    0.5: ("sd-for-variance", "The square root of the scale is passed as the scale."),
}


class _Mistake(NamedTuple):
    """`compute_logp` returns the terms of the stated likelihood with this mistake in it."""

    cause: str
    advice: str
    compute_logp: Callable[[LikelihoodEvidence], Array]


def diagnose_likelihood(options: VerifyOptions, check: ModelCheck) -> Diagnosis | None:
    """Explain a failure of a stated likelihood, or of the predictions alone. Else return None."""
    failed = {name: part for name, part in check.parts.items() if part.status == "fail"}
    if options.likelihood is None or not ("likelihood" in failed or [*failed] == ["predictions"]):
        return None
    if "likelihood" not in failed:
        text = (
            f"In this model the predictions differ: `{options.test_var}` does not have the "
            "intended distribution given f. Check that X_test gets the same scaling as X."
        )
        part = failed["predictions"]
        return Diagnosis(text if part.reason is Reason.COMPARED else part.note, ("predictions",))
    part, evidence, y = failed["likelihood"], check.likelihood_evidence, check.problem.require_y()
    if part.reason is Reason.NO_OBSERVATIONS:
        return Diagnosis(part.note, ("data",), "no-data")
    if part.reason is Reason.LATENT_UNUSED:
        return Diagnosis(part.note, ("likelihood",), "latent-unused")
    if part.reason is Reason.DATA_DIFFER and check.data is not None:
        is_reordered = is_equal(np.sort(check.data), np.sort(y)) and not find_units(check.data, y)
        return Diagnosis(part.note, ("data",), "data-reordered" if is_reordered else None)
    if evidence[0].actual.shape[1] == len(y) ** 2 > 1:
        text = "The model compares every f with every y. Give both the shape (n,)."
        return Diagnosis(text, ("data",), "broadcast")

    max_gap = min(options.tolerance, _MAX_RESIDUAL_FRACTION * part.gap)
    with np.errstate(all="ignore"):
        matches = [
            mistake
            for mistake in _iter_mistakes(options, evidence, y)
            if all(
                compute_logp_gap(item.actual, mistake.compute_logp(item), len(y)) <= max_gap
                for item in evidence
            )
        ]
    text = "In this model the likelihood differs."
    if len({mistake.cause for mistake in matches}) == 1:
        return Diagnosis(f"{text} {matches[0].advice}", ("likelihood",), matches[0].cause)
    if matches:
        listed = " ".join(f"({number}) {x.advice}" for number, x in enumerate(matches, 1))
        return Diagnosis(f"{text} The numbers fit several causes. {listed}", ("likelihood",))
    return Diagnosis(f"{text} {_format_largest_difference(evidence)}", ("likelihood",))


def _format_largest_difference(evidence: Sequence[LikelihoodEvidence]) -> str:
    """Return a sentence on the row that differs most, near the posterior mode of f."""
    text = "No known fault fits the numbers."
    first = evidence[0]
    actual, expected = first.actual[0], first.stated.compute_logp()[0]
    if not actual.shape == expected.shape == first.f[0].shape:
        return text
    with np.errstate(all="ignore"):
        row = np.argmax(np.nan_to_num(np.abs(actual - expected)))
    if np.isclose(actual[row], expected[row]):
        return text
    return (
        f"{text} At index {row} and f = {first.f[0, row]:.3g}, the expected log p(y | f) is "
        f"{expected[row]:.4g}, and the model's is {actual[row]:.4g}."
    )


def _iter_mistakes(
    options: VerifyOptions, evidence: Sequence[LikelihoodEvidence], y: Array
) -> Iterator[_Mistake]:
    stated, likelihood = evidence[0].stated, options.likelihood
    for name, value in stated.parameters.items():
        if np.ptp(value, axis=0).any():
            yield from _iter_link_mistakes(name)
        if name in _SCALE_NAMES:
            for power, (cause, advice) in _SCALE_POWERS.items():
                yield _Mistake(cause, advice, _change_parameter(name, _raise_to(power)))
    if likelihood is not None and any(item.prior_mean.any() for item in evidence):
        yield _Mistake(
            "mean-missing",
            "It leaves out the problem's mean.",
            lambda item: evaluate_likelihood(
                likelihood, item.f - item.prior_mean, item.values, y
            ).compute_logp(),
        )
    if _scale_mean(stated, np.ones(1)) and evidence[0].actual.shape == evidence[0].f.shape:
        yield _fit_exposure(evidence[0])


def _raise_to(power: float) -> _Transform:
    return lambda value: value**power


def _change_parameter(name: str, *transforms: _Transform) -> Callable[[LikelihoodEvidence], Array]:
    def compute_logp(item: LikelihoodEvidence) -> Array:
        value = item.stated.parameters[name]
        for transform in transforms:
            value = transform(value)
        return item.stated.compute_logp({name: value})

    return compute_logp


def _iter_link_mistakes(name: str) -> Iterator[_Mistake]:
    for links in _LINK_GROUPS:
        for stated, actual in permutations(links, 2):
            if stated == "identity":
                cause, advice = (
                    "link-applied-twice",
                    f"`{name}` goes through the inverse {actual} link once more than stated.",
                )
            else:
                cause, advice = (
                    "link-swapped",
                    f"`{name}` has the {actual} link, where the {stated} link is stated.",
                )
            yield _Mistake(
                cause, advice, _change_parameter(name, links[stated][0], links[actual][1])
            )


def _scale_mean(stated: StatedDistributions, factor: Array) -> Parameters:
    """Return the changes that multiply the mean of a count by `factor`. Empty for other data."""
    if stated.family in ("poisson", "Poisson"):
        return {"mu": factor * stated.parameters["mu"]}
    if stated.family in ("nbinom", "NegativeBinomial"):
        p = stated.parameters["p"]
        return {"p": p / (p + factor * (1 - p))}
    return {}


def _fit_exposure(evidence: LikelihoodEvidence) -> _Mistake:
    """Fit a factor on each row's mean count, by a grid search that is refined repeatedly."""
    stated, log_factor = evidence.stated, np.zeros(evidence.f.shape[1])
    for spacing in 0.25 ** np.arange(15):
        half_width = 25 if spacing == 1 else 4
        grid = log_factor + spacing * np.arange(-half_width, half_width + 1)[:, None]
        logp = np.array([stated.compute_logp(_scale_mean(stated, np.exp(x))) for x in grid])
        errors = np.square(np.log1p(-logp) - np.log1p(-evidence.actual))
        errors = np.where(np.isfinite(evidence.actual), np.nan_to_num(errors, nan=np.inf), 0)
        log_factor = np.take_along_axis(grid, errors.sum(axis=1).argmin(axis=0)[None], 0)[0]
    factor = np.exp(log_factor)
    limits = " to ".join(dict.fromkeys(f"{x:.4g}" for x in (factor.min(), factor.max())))
    return _Mistake(
        "exposure",
        f"Its mean count is {limits} times the stated one, whatever f is. Check the exposure.",
        lambda item: item.stated.compute_logp(_scale_mean(item.stated, factor)),
    )
