"""The faults that `describe` detects without an intended problem."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import pymc as pm
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType

from gpstudy.core.defaults import TOLERANCE
from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.collapsed_model import CollapsedModel
from gpstudy.inference.inputs import get_data_containers
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.terms import find_free_ancestors, list_likelihood_variables
from gpstudy.maths.kernels.evaluation import evaluate_kernel
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.problem import Problem
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.verification.describing.analysis import Decomposition, ModelAnalysis, Term
from gpstudy.verification.describing.expressions import PowerLaw
from gpstudy.verification.describing.lookup_table import LookupTable
from gpstudy.verification.describing.prior_reading import PredictorReader, PriorReading
from gpstudy.verification.diagnosis.bases import SineBasis, format_component_name
from gpstudy.verification.diagnosis.evidence import select_compared_rows
from gpstudy.verification.diagnosis.hsgp import (
    MAX_SUM_ROWS,
    TOLERANCE_FACTOR,
    advise_setting,
    compute_basis_gaps,
)
from gpstudy.verification.reference.log_posterior import LogPosterior, select_check_points
from gpstudy.verification.reference.moments import ReferenceMoments

# The largest harmless jitter, as a fraction of σ².
_MAX_JITTER_RATIO = 0.01
# Twice the tolerance of `verify`, whose check points differ slightly.
_MAX_HSGP_GAP = 2 * TOLERANCE
_MAX_PRIOR_MASS = 0.75
_PRIOR_DRAW_COUNT = 400
_MAX_OPTIMIZED_HYPERPARAMETERS = 15
# Up to this product of rows and hyperparameters, the posterior of σ is always located.
_QUICK_OPTIMIZATION_SIZE = 600


@dataclass(frozen=True)
class ModelWarning:
    """A likely fault. docs/describe.md lists each `code`."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class _ModelLogPosterior(LogPosterior):
    """The hyperparameters' log posterior under the model's own likelihood."""

    def __init__(self, latent_model: LatentGaussianModel) -> None:
        self.priors, self.density = (
            latent_model.prior,
            CollapsedModel(latent_model.graphs).build_density(),
        )

    def __call__(self, points: Array) -> Array:
        return self.density(points)


class WarningDetector:
    def __init__(self, analysis: ModelAnalysis, latent_model: LatentGaussianModel) -> None:
        self._analysis, self._latent_model = analysis, latent_model

    def list_warnings(self) -> list[ModelWarning]:
        messages = {
            "latent-unused": self._check_unused_functions(),
            "distances-as-inputs": self._check_distances(),
            "jitter": self._check_jitter(),
            "hsgp": self._check_bases(),
            "basis-recentred": self._check_new_data(),
            "lengthscale-prior": self._check_length_priors(),
        }
        return [
            ModelWarning(code, text)
            for code, texts in messages.items()
            for text in dict.fromkeys(texts)
        ]

    @cached_property
    def _posterior_points(self) -> list[Array]:
        """The posterior mode and the ends of its range, or else the described point."""
        reader, point = self._analysis.reader, self._analysis.perturbations.points[0]
        if not isinstance(reader, PredictorReader) or len(point) > _MAX_OPTIMIZED_HYPERPARAMETERS:
            return [point]
        try:
            return list(select_check_points(_ModelLogPosterior(reader.latent_model), seed=0))
        except (InputError, NotGaussianError):  # The evidence cannot be computed.
            return [point]

    def _check_unused_functions(self) -> Iterator[str]:
        analysis, model = self._analysis, self._analysis.model
        if not self._latent_model.likelihoods:
            return
        names = [name for name, x in analysis.base.reading.blocks.items() if not x.any()]
        for name in self._latent_model.unused:
            # Other variables without data, such as the effect of a new group, serve predictions.
            outputs = [
                x
                for x in [model[name], *model.deterministics]
                if model[name] in find_free_ancestors(model, [x])
            ]
            shapes = Batch([x.shape for x in outputs])(1, rng=np.random.default_rng(0))
            is_gp = name in analysis.base.reading.blocks or format_component_name(name) != name
            if is_gp or any(np.prod(shape) == len(analysis.X) for shape in shapes):
                names.append(name)
        for name in map(format_component_name, names):
            yield (
                f"The likelihood does not depend on `{name}`, so its posterior is its prior. Use "
                "it in the likelihood's parameters."
            )

    def _check_distances(self) -> Iterator[str]:
        for term in self._analysis.base.terms:
            if any(fit.inputs == "distance-rows" for fit in term.fits):
                yield (
                    f"The covariance of `{format_component_name(term.block)}` uses the rows of a "
                    "distance matrix as coordinates. Pass the coordinates as X, or apply the "
                    "kernel's formula to the distances."
                )

    def _check_jitter(self) -> Iterator[str]:
        analysis = self._analysis
        state, y, sigma = analysis.base, analysis.base.reading.y, analysis.sigma
        if not state.jitter or sigma is None or y is None:
            return
        is_quick = len(y) * len(analysis.priors.start) <= _QUICK_OPTIMIZATION_SIZE
        if sigma.variables and (is_quick or state.jitter > 1e-5 * y.var()):
            state = analysis.decompose(self._posterior_points[0], state)
        if state.noise_variance is not None:
            noise = float(np.median(state.noise_variance))
            if state.jitter > _MAX_JITTER_RATIO * noise:
                yield (
                    f"The jitter {state.jitter:.3g} is not small beside σ² = {noise:.3g}, and acts "
                    "as more noise. Pass a far smaller jitter=, or rescale y."
                )

    def _check_bases(self) -> Iterator[str]:
        analysis = self._analysis
        indices = [
            i for i, term in enumerate(analysis.base.terms) if term.basis and term.fits[0].name
        ]
        if not indices:
            return
        states = [analysis.decompose(point, analysis.base) for point in self._posterior_points]
        for index in indices:
            term = analysis.base.terms[index]
            cases = [
                _build_exact_case(analysis.X, x, x.terms[index])
                for x in states
                if x.terms[index].fits[0].name
            ]
            if not cases or term.basis is None:
                continue
            references, kernels = [x[0] for x in cases], [x[1] for x in cases]
            try:
                gap = max(compute_basis_gaps(term.basis, references, kernels))
            except InputError:  # The period varies, so the points have different bases.
                continue
            if gap > _MAX_HSGP_GAP:
                advice, _ = advise_setting(
                    term.basis, references, kernels, TOLERANCE_FACTOR * TOLERANCE / len(indices)
                )
                yield (
                    f"`{format_component_name(term.block)}` is {term.basis.description}, which is "
                    f"up to {gap:.2g} sds from the exact GP. {advice}"
                )

    def _check_new_data(self) -> Iterator[str]:
        model = self._analysis.model
        sizes = {
            term.basis.sizes[-1]
            for term in self._analysis.base.terms
            if isinstance(term.basis, SineBasis)
        }
        for name, data in get_data_containers(model).items() if sizes else ():
            matrices = _list_design_matrices(model, name)
            if not matrices or data.dtype.kind != "f" or data.ndim == 0:
                continue
            # Moving the other inputs halfway to the first must leave its basis functions unchanged.
            evaluate = Batch(matrices, fixed=[model[name]])
            before, after = (evaluate(1, fixed=[x]) for x in (data, (data + data[0]) / 2))
            for old, new in zip(before, after, strict=True):
                is_basis = old.shape[1] == len(data) and old.shape[2] in sizes
                if is_basis and not np.allclose(old[0, 0], new[0, 0], 1e-5, 1e-8):
                    yield (
                        f"The HSGP basis at one input depends on the other rows of `{name}`, so "
                        "pm.set_data changes the function. Compute its centre and scale once, from "
                        "the training inputs."
                    )

    def _check_length_priors(self) -> Iterator[str]:
        for term in _find_informative_analysis(self._analysis).terms:
            names = {factor.fit.name for factor in term.factors}
            for fit, lengths, *_ in term.factors:
                if fit.name == "periodic" or fit.inputs != "X":
                    continue
                for column, law in zip(fit.columns, lengths, strict=False):
                    if law.is_known and law.variables:
                        shared = [
                            j
                            for j, x in zip(fit.columns, lengths, strict=True)
                            if x.variables == law.variables
                            and (x.powers, x.rates) == (law.powers, law.rates)
                        ]
                        # Beside a periodic factor, a long length states a slow change of the cycle.
                        yield from self._check_length_prior(
                            law, shared or [column], names.isdisjoint({"periodic", "cosine"})
                        )

    def _check_length_prior(
        self, law: PowerLaw, columns: list[int], checks_range: bool
    ) -> Iterator[str]:
        X, model = self._analysis.X[:, columns], self._analysis.model
        spacing = min(float(np.median(np.diff(np.unique(x)))) for x in X.T)
        diameter = float(np.linalg.norm(np.ptp(X, axis=0)))
        try:
            draw = Batch([model[name] for name in law.variables])
            draws = draw(_PRIOR_DRAW_COUNT, rng=np.random.default_rng(0))
        except InputError:  # An improper prior, such as HalfFlat, cannot be drawn from.
            return
        lengths = np.array(
            [
                law.evaluate(dict(zip(law.variables, x, strict=True)))
                for x in zip(*draws, strict=True)
            ]
        )
        below, beyond = np.mean(lengths < spacing), np.mean(lengths > diameter)
        if below > _MAX_PRIOR_MASS:
            yield (
                f"The prior of the length {law} has {below:.0%} of its mass below the inputs' "
                f"spacing, {spacing:.3g}, where the GP acts as noise. Check the units of X."
            )
        if checks_range and beyond > _MAX_PRIOR_MASS:
            yield (
                f"The prior of the length {law} has {beyond:.0%} of its mass beyond the inputs' "
                f"range, {diameter:.3g}, where the data cannot identify it. Check the units of X."
            )


def _find_informative_analysis(analysis: ModelAnalysis) -> ModelAnalysis:
    """Return `analysis`, or one at a rescaled variable if an extreme length hides the kernel."""
    rows, priors = select_compared_rows(len(analysis.X)), analysis.priors

    def shows_kernel(reading: PriorReading) -> bool:
        loadings = np.hstack([x[rows] for x in reading.blocks.values()])
        covariance = loadings @ loadings.T
        pairs = covariance[np.triu_indices(len(rows), 1)]
        nearest = np.median(np.sort(covariance, axis=1)[:, -2])
        return bool(nearest > 0.05 * covariance.max() and pairs.min() < 0.9 * pairs.max())

    if analysis.is_recognised or len(rows) < 3 or shows_kernel(analysis.base.reading):
        return analysis
    for name, value in analysis.values.items():
        for exponent in (1, -1, 2, -2, 3, -3, 4, -4, 6, -6) if np.min(value) > 0 else ():
            at = {**analysis.values, name: value * 10.0**exponent}
            with suppress(InputError, NotGaussianError):  # The value may be invalid.
                if shows_kernel(analysis.reader.read(priors.build_point(at))):
                    rescaled = ModelAnalysis(analysis.model, analysis.X, analysis.reader, at)
                    if rescaled.is_recognised:
                        return rescaled
                    break
    return analysis


def _build_exact_case(
    X: Array, state: Decomposition, term: Term
) -> tuple[ReferenceMoments, Kernel | None]:
    """Return the model with `term` exact, and the kernel of `term` if the model has others."""
    reading, kernel = state.reading, term.fits[0].build_kernel()
    if state.noise_variance is None or reading.noisy_block or len(X) > MAX_SUM_ROWS:
        return ReferenceMoments(Problem(X, kernel, term.rho, None)), None
    sigma, y = np.sqrt(state.noise_variance), cast(Array, reading.y) - reading.mean
    if len(reading.blocks) == 1:
        return ReferenceMoments(Problem(X, kernel, term.rho, sigma, y)), None
    others = np.hstack([x for name, x in reading.blocks.items() if name != term.block]) / term.rho
    total = LookupTable(X, others @ others.T + evaluate_kernel(kernel, X))
    return ReferenceMoments(Problem(X, total, term.rho, sigma, y)), kernel


def _list_design_matrices(model: pm.Model, container: str) -> Graphs:
    """Return the matrices that depend on `container`, and enter an operation on free variables."""
    random, from_data, matrices = set(model.free_RVs), {model[container]}, []
    for node in toposort([*list_likelihood_variables(model), *model.deterministics]):
        if not random.isdisjoint([*node.inputs, *node.outputs]):
            matrices += [
                x
                for x in node.inputs
                if x in from_data and isinstance(x.type, TensorType) and x.type.ndim == 2
            ]
            random.update(node.outputs)
        elif not from_data.isdisjoint(node.inputs):
            from_data.update(node.outputs)
    return cast(Graphs, list(dict.fromkeys(matrices)))
