"""Matching a model's HSGP components with terms of the stated kernel, and advising a setting."""

import functools
import itertools
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.from_pymc import PyMCKernel, convert_pymc_covariance
from gpstudy.maths.kernels.protocols import Kernel, PyMCCovariance
from gpstudy.verification.diagnosis.bases import (
    Basis,
    SineBasis,
    detect_basis,
    format_component_name,
)
from gpstudy.verification.diagnosis.evidence import (
    PriorMoments,
    ProblemVariant,
    get_min_length,
    select_compared_rows,
)
from gpstudy.verification.diagnosis.nested_bases import NestedBases, RowSums, find_min_setting
from gpstudy.verification.reference.moments import ReferenceMoments
from gpstudy.verification.result import Diagnosis

# A margin, as the advised setting is not run on the model and its correlations are sampled.
TOLERANCE_FACTOR = 0.8
_MAX_TERMS_PER_BASIS = 3
# The rest of a sum is factorized as a dense matrix.
MAX_SUM_ROWS = 2000


class HsgpComponent(NamedTuple):
    """The model's component `name` approximates the stated terms `term_indices` on `basis`."""

    name: str
    basis: Basis
    term_indices: tuple[int, ...]


@dataclass(frozen=True)
class HsgpApproximation:
    """The HSGP `components` of a model whose stated kernel is a sum of `term_count` terms."""

    components: list[HsgpComponent]
    term_count: int

    @classmethod
    def find(cls, stated: ProblemVariant, actual: PriorMoments) -> "HsgpApproximation | None":
        """Match each latent variable that has a basis with the terms that are closest to it."""
        if actual.includes_noise:
            return None
        rows, components = select_compared_rows(stated.n), list[HsgpComponent]()
        terms = split_kernel_terms(stated.kernel, stated.X)
        unassigned = list(range(len(terms)))
        for name, block in actual.blocks.items():
            loadings = actual.loadings[:, block] / stated.rho
            if (basis := detect_basis(stated.X, rows, loadings)) is None:
                continue
            covariances = {}
            for index in unassigned:
                with suppress(InputError):  # The basis cannot approximate this term.
                    covariances[index] = approximate_covariance(basis, terms[index], stated.X[rows])
            if indices := _select_closest_sum(covariances, loadings @ loadings.T):
                components.append(HsgpComponent(format_component_name(name), basis, indices))
                unassigned = [index for index in unassigned if index not in indices]
        return cls(components, len(terms)) if components else None

    def compute_covariances(self, variant: ProblemVariant, rows: RowIndices) -> list[Array]:
        terms, X = split_kernel_terms(variant.kernel, variant.X), variant.X[rows]
        last_column = max(max(component.basis.columns) for component in self.components)
        if len(terms) != self.term_count or X.shape[1] <= last_column:
            return []
        bases = {index: basis for _, basis, indices in self.components for index in indices}
        covariances = [
            approximate_covariance(bases[index], term, X)
            if index in bases
            else evaluate_kernel(term, X)
            for index, term in enumerate(terms)
        ]
        return [variant.rho**2 * np.sum(covariances, axis=0)]

    def diagnose_resolution(
        self, references: list[ReferenceMoments], tolerance: float
    ) -> Diagnosis | None:
        is_sum = len(self.components[0].term_indices) < self.term_count
        if is_sum and references[0].problem.n > MAX_SUM_ROWS:
            listed = " and ".join(
                f"`{name}` is {basis.description}" for name, basis, _ in self.components
            )
            text = (
                f"In this model the kernel differs only by its approximation: {listed}. A setting "
                f"for a term of a sum is computed for up to {MAX_SUM_ROWS:,} rows."
            )
            return Diagnosis(text, ("kernel",), "hsgp")
        terms = [
            [_select_terms(reference, indices) if is_sum else None for reference in references]
            for _, _, indices in self.components
        ]
        gaps = [
            compute_basis_gaps(component.basis, references, component_terms)
            for component, component_terms in zip(self.components, terms, strict=True)
        ]
        max_gaps = np.max(gaps, axis=1)
        if max_gaps.sum() <= tolerance / 2:
            return None
        # The gaps of the components add up at most, to first order, so they share the tolerance.
        budget = TOLERANCE_FACTOR * tolerance
        is_coarse = max_gaps >= min(budget / len(gaps), max_gaps.max())
        share = (budget - max_gaps[~is_coarse].sum()) / is_coarse.sum()
        sentences, settings = [], {}
        for index in np.flatnonzero(is_coarse):
            name, basis, _ = self.components[index]
            subject = f"its component `{name}`" if is_sum else "it"
            sentence = f"{subject} is {basis.description}, which has too few basis functions"
            sentence += " or too tight a boundary." if isinstance(basis, SineBasis) else "."
            if len(references) > 1:
                sentence += f" {format_gap_range(references, gaps[index], terms[index])}"
            advice, settings[name] = advise_setting(basis, references, terms[index], share)
            sentences.append(f"{sentence} {advice}")
        text = f"In this model the kernel differs: {' Also, '.join(sentences)}"
        setting = next(iter(settings.values())) if all(settings.values()) else None
        if setting and is_sum:
            setting = setting | {"components": settings}
        return Diagnosis(text, ("kernel",), "hsgp", setting=setting)


def approximate_covariance(basis: Basis, kernel: Kernel, X: Array) -> Array:
    features = basis.evaluate_functions(X) * basis.compute_weights(kernel)
    return features @ features.T


def compute_basis_gaps(
    basis: Basis, references: list[ReferenceMoments], terms: Sequence[Kernel | None]
) -> list[float]:
    """Return the gap that `basis` alone causes, for each reference and its term in `terms`."""
    sums: RowSums = {}
    return [
        NestedBases(reference, basis, sums, term).compute_gap(len(basis.sizes))
        for reference, term in zip(references, terms, strict=True)
    ]


def advise_setting(
    basis: Basis,
    references: list[ReferenceMoments],
    terms: Sequence[Kernel | None],
    tolerance: float,
) -> tuple[str, dict[str, Any] | None]:
    """Return a sentence on the smallest setting that meets `tolerance`, and that setting."""
    setting = find_min_setting(basis, references, terms, tolerance)
    if setting is None:
        return f"No setting with up to m = {basis.max_m:,} per input would pass.", None
    m, c = setting
    if isinstance(basis, SineBasis):
        return f"It would pass with m = {m} per input and c = {c:g}.", {"m": m, "c": c}
    return f"It would pass with m = {m}.", {"m": m}


def split_kernel_terms(kernel: Any, X: Array) -> list[Any]:
    """Return the terms of a sum of scikit-learn kernels or PyMC covariances."""
    if type(kernel) is sk.Sum:
        return split_kernel_terms(kernel.k1, X) + split_kernel_terms(kernel.k2, X)
    if type(kernel) is sk.Product:
        for factor, other in [(kernel.k1, kernel.k2), (kernel.k2, kernel.k1)]:
            if type(factor) is sk.ConstantKernel and len(terms := split_kernel_terms(other, X)) > 1:
                return [factor * term for term in terms]
    if isinstance(kernel, PyMCKernel) and type(kernel.covariance).__name__ == "Add":
        operands = vars(kernel.covariance).get("_factor_list", [None])
        if all(isinstance(operand, PyMCCovariance) for operand in operands):
            kernels = [convert_pymc_covariance(operand, X) for operand in operands]
            return [term for operand in kernels for term in split_kernel_terms(operand, X)]
    return [kernel]


def _select_terms(reference: ReferenceMoments, indices: tuple[int, ...]) -> Kernel:
    terms = split_kernel_terms(reference.problem.kernel, reference.problem.X)
    selected = [terms[index] for index in indices]
    if all(isinstance(term, sk.Kernel) for term in selected):
        total: Kernel = functools.reduce(operator.add, selected)
        return total
    return lambda A, B: np.sum([evaluate_kernel(term, A, B) for term in selected], axis=0)


def _select_closest_sum(covariances: dict[int, Array], target: Array) -> tuple[int, ...]:
    """Return the keys of the `covariances` whose sum is closest to `target`."""
    sizes = {*range(1, _MAX_TERMS_PER_BASIS + 1), len(covariances) or 1}
    subsets = [subset for size in sizes for subset in itertools.combinations(covariances, size)]
    return min(
        subsets,
        key=lambda subset: np.abs(target - sum(covariances[index] for index in subset)).max(),
        default=(),
    )


def format_gap_range(
    references: list[ReferenceMoments], gaps: list[float], terms: Sequence[Kernel | None] = ()
) -> str:
    """Return a sentence on how `gaps` vary with the length scale of two or more `references`."""
    lengths = np.array(
        [
            get_min_length(term or reference.problem.kernel)
            for reference, term in itertools.zip_longest(references, terms)
        ]
    )
    if not np.isfinite(lengths).all() or not np.ptp(lengths):
        return f"Its gap is up to {max(gaps):.3g}."
    short, long = np.argmin(lengths), np.argmax(lengths)
    return (
        f"Over the checked range of lengths, its gap goes from {gaps[short]:.2g} at "
        f"{lengths[short]:.3g} to {gaps[long]:.2g} at {lengths[long]:.3g}."
    )
