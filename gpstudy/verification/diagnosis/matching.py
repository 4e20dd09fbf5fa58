"""Matching known faults, misused variables and a ridge against the evidence."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.verification.diagnosis.evidence import (
    PYMC_JITTER,
    Evidence,
    MomentEvidence,
    PosteriorEvidence,
    ProblemVariant,
)
from gpstudy.verification.diagnosis.faults import FAULTS, Fault, ModelFacts
from gpstudy.verification.options import ProblemFactory, VariableValues

# Each misuse of a variable, as a transformation of the intended function's argument.
_MISUSES: dict[str, Callable[[Array], Array]] = {
    "enters squared": np.square,
    "enters unsquared": np.sqrt,
    "enters inverted": np.reciprocal,
    "enters doubled": lambda value: 2 * value,
    "enters halved": lambda value: value / 2,
    "enters with the wrong sign": np.negative,
}


class VariableMisuse(NamedTuple):
    """`cause` is its short name, and `phrase` names the variable."""

    cause: str
    phrase: str
    leaves_variable_unused: bool = False

    @classmethod
    def from_unused_variable(cls, phrase: str) -> "VariableMisuse":
        return cls("variable-unused", phrase, leaves_variable_unused=True)


def detect_fault(facts: ModelFacts) -> Fault | None:
    """Return the first fault that the facts alone prove."""
    return next((fault for fault in FAULTS if fault.is_evident(facts)), None)


def list_hints(facts: ModelFacts) -> list[str]:
    return [fault.advice for fault in FAULTS if fault.is_suspected(facts)]


def find_matching_faults(
    evidence: Sequence[Evidence], faults: Sequence[Fault] = FAULTS
) -> list[Fault]:
    """Return the `faults` that match all `evidence` about as well as the best one."""
    misfits = {}
    for fault in faults:
        alternatives = zip(
            *(fault.variants(item.stated, item.observed) for item in evidence), strict=False
        )
        misfits[fault] = min(
            (_compute_relative_misfit(evidence, variants) for variants in alternatives),
            default=np.inf,
        )
    limit = min(1, 10 * min(misfits.values()) + 0.01)
    exact = [fault for fault, misfit in misfits.items() if misfit <= limit]
    # A fault with a free number also fits its own special cases, such as a doubled length.
    return exact or list(iter_fitted_faults(evidence, faults))


def iter_fitted_faults(
    evidence: Sequence[Evidence], faults: Sequence[Fault] = FAULTS
) -> Iterator[Fault]:
    """Yield the `faults` that match `evidence` once their free factor is fitted."""
    for fault in faults:
        if fault.factor is None or fault.factor(evidence[0].stated, 1.0) is None:
            continue
        factor = _fit_factor(fault.factor, evidence[0])
        variants = [fault.factor(item.stated, factor) or item.stated for item in evidence]
        if _compute_relative_misfit(evidence, variants) <= 1:
            yield replace(fault, advice=fault.advice.format(factor=factor))


def _fit_factor(
    build_variant: Callable[[ProblemVariant, float], ProblemVariant | None], evidence: Evidence
) -> float:
    def compute_error(factor: float) -> float:
        variant = build_variant(evidence.stated, factor)
        return evidence.compute_squared_error(variant or evidence.stated)

    return _minimize_on_log_grid(compute_error, np.logspace(-2, 2, 9))


def find_matching_misuses(
    evidence: Sequence[Evidence], values: Sequence[VariableValues], problem_factory: ProblemFactory
) -> list[VariableMisuse]:
    """Return the changes to the intended function's arguments that match at all `values`."""
    changes: dict[VariableMisuse, list[VariableValues]] = {}
    with np.errstate(all="ignore"):
        for name, (phrase, change) in itertools.product(problem_factory.names, _MISUSES.items()):
            misuse = VariableMisuse("variable-misused", f"`{name}` {phrase}")
            changes[misuse] = [{**point, name: change(point[name])} for point in values]
    for first, second in itertools.combinations(problem_factory.names, 2):
        misuse = VariableMisuse("variables-swapped", f"`{first}` and `{second}` are swapped")
        changes[misuse] = [
            {**point, first: point[second], second: point[first]} for point in values
        ]
    for name, other in itertools.permutations(problem_factory.names, 2):
        misuse = VariableMisuse.from_unused_variable(f"`{other}` stands in place of `{name}`")
        changes[misuse] = [{**point, name: point[other]} for point in values]
    result = []
    for misuse, changed in changes.items():
        try:
            variants = (
                ProblemVariant.from_problem(problem_factory(point)).replace_fields(y=item.stated.y)
                for point, item in zip(changed, evidence, strict=True)
            )
            if _compute_relative_misfit(evidence, variants) <= 1:
                result.append(misuse)
        except InputError:  # Such as a negative sigma.
            continue
    return result


def _minimize_on_log_grid(compute_error: Callable[[float], float], grid: Array) -> float:
    """Return the positive minimizer of `compute_error`, refined from the geometric `grid`."""
    logs = np.log(grid)
    best, step = min(logs, key=lambda x: compute_error(np.exp(x))), logs[1] - logs[0]
    result = optimize.minimize_scalar(
        lambda x: min(compute_error(np.exp(x)), 1e300),
        bounds=(best - step, best + step),
        options={"xatol": 1e-6},
    )
    return float(np.exp(result.x))


def _compute_relative_misfit(
    evidence: Sequence[Evidence], variants: Iterable[ProblemVariant]
) -> float:
    """Return the largest misfit of `variants`, as a multiple of `max_misfit`."""
    max_misfit, worst = max(item.max_misfit for item in evidence) or 1e-300, 0.0
    for item, variant in zip(evidence, variants, strict=True):
        worst = max(worst, item.compute_misfit(variant) / max_misfit)
        if worst > 1:
            break
    return worst


class RidgeFit(NamedTuple):
    """The best-fitting ρ and σ with the stated kernel, and whether they reproduce the model."""

    rho: float
    sigma: float
    explains: bool

    @property
    def lam(self) -> float:
        return (self.sigma / self.rho) ** 2


def fit_ridge_to_moments(evidence: MomentEvidence) -> RidgeFit | None:
    """Return the ridge from the moments, or None without the stated kernel and a single σ."""
    noise, stated = evidence.noise_variance, evidence.stated
    if noise is None or noise.min() <= 0 or not evidence.amplitude:
        return None
    variance = float(noise.mean())
    if evidence.actual.includes_noise and variance > 2 * PYMC_JITTER:
        variance -= PYMC_JITTER
    ridge = RidgeFit(evidence.amplitude, float(np.sqrt(variance)), True)
    misfit = evidence.compute_misfit(stated.replace_fields(rho=ridge.rho, sigma=ridge.sigma))
    return ridge if misfit <= max(evidence.max_misfit, 1e-3) else None


def fit_ridge_to_posterior(evidence: PosteriorEvidence, failed: bool) -> RidgeFit:
    """Fit ρ and σ to the mean and sd, or ρ to the mean alone if that fit does not match."""
    stated = evidence.stated
    stated_sigma = float(np.sqrt(stated.typical_noise_variance))

    def build_variant(rho: float, sigma: float) -> ProblemVariant:
        return stated.replace_fields(rho=rho, sigma=sigma)

    def compute_residuals(logs: Array) -> Array:
        return evidence.compute_residuals(evidence.compute_posterior(build_variant(*np.exp(logs))))

    # The mean depends on the ridge alone.
    rho = _minimize_on_log_grid(
        lambda rho: float(np.square(compute_residuals(np.log([rho, stated_sigma]))[0]).sum()),
        stated.rho * np.logspace(-4, 4, 17),
    )
    mean_sd = evidence.compute_posterior(build_variant(rho, stated_sigma)).sd.mean()
    sd_ratio = max(evidence.actual.sd.mean(), 1e-100) / max(mean_sd, 1e-100)
    start = np.log([rho, stated_sigma]) + np.log(sd_ratio)
    solution = optimize.least_squares(
        lambda logs: compute_residuals(logs).ravel(),
        start,
        bounds=(start - 20, start + 20),
        max_nfev=20,
    )
    ridge = RidgeFit(float(np.exp(solution.x[0])), float(np.exp(solution.x[1])), True)
    max_misfit = evidence.max_misfit if failed else 0.01
    misfit = evidence.compute_misfit(build_variant(ridge.rho, ridge.sigma))
    return ridge if misfit <= max_misfit else RidgeFit(rho, stated_sigma, False)
