"""Splitting a model into components, and finding how each depends on the hyperparameters."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.terms import (
    find_free_ancestors,
    get_function_variable,
    has_function_variable,
)
from gpstudy.maths.distributions import RowIndices
from gpstudy.verification.describing.covariance_graph import (
    MAX_MISFIT,
    CovarianceGraph,
    CovarianceMatrices,
    Expansion,
    KroneckerGraph,
    Product,
)
from gpstudy.verification.describing.expressions import (
    LinearMean,
    Perturbations,
    PowerLaw,
    fit_linear_mean,
    fit_power_law,
)
from gpstudy.verification.describing.kernel_fit import SHAPE_PARAMETERS, KernelFit, KernelFitter
from gpstudy.verification.describing.prior_reading import (
    DensityReader,
    Link,
    PredictorReader,
    PriorReading,
)
from gpstudy.verification.diagnosis.approximations import SparseApproximation
from gpstudy.verification.diagnosis.bases import Basis, FourierBasis, detect_basis
from gpstudy.verification.diagnosis.evidence import (
    CovarianceFunction,
    ProblemVariant,
    select_compared_rows,
)
from gpstudy.verification.diagnosis.hsgp import approximate_covariance

# A Gaussian variable with more entries is a component, and not a vector of coefficients.
_MAX_COEFFICIENTS = 12
_GAUSSIAN_FAMILIES = {"Normal", "MvNormal", "KroneckerNormal", "Potential"}


class Term(NamedTuple):
    """One product of kernels in the covariance of `block`, at one point."""

    block: str
    product: Product
    fits: list[KernelFit]
    basis: Basis | None = None

    @property
    def rho(self) -> float:
        return float(np.sqrt(self.product.scale * np.prod([fit.variance for fit in self.fits])))


class Decomposition(NamedTuple):
    """The model at one point. `jitter` is the sum of its jitters."""

    reading: PriorReading
    terms: list[Term]
    noise_variance: Array | None
    jitter: float


class FactorLaws(NamedTuple):
    """A kernel's `fit` at the described point, and the laws of its parameters.

    `lengths` has a law for each of its columns, or one for other inputs. `output_covariances`
    has the matrix of a "coregion" kernel at each point.
    """

    fit: KernelFit
    lengths: list[PowerLaw]
    shape: PowerLaw | None
    variables: list[str]
    output_covariances: Sequence[Array] = ()


class TermLaws(NamedTuple):
    term: Term
    rho: PowerLaw
    factors: list[FactorLaws]


class ModelAnalysis:
    """The structure of the prior that `reader` reads from `model`, at the hyperparameters `at`.

    Kernels are identified at a generic point, and confirmed at each of the other `perturbations`.
    """

    def __init__(
        self,
        model: pm.Model,
        X: Array,
        reader: PredictorReader | DensityReader,
        at: Mapping[str, ArrayLike],
    ) -> None:
        self.model, self.X, self.reader, self.priors = model, X, reader, reader.priors
        self.perturbations = Perturbations(self.priors, self.priors.build_point(at))
        self.sparse = SparseApproximation.find(model, X)
        self._rows = select_compared_rows(len(X))
        *points, generic_point = self.perturbations.points
        reading = reader.read(generic_point)
        matrices = CovarianceMatrices(
            model, self.priors.variables, self._list_values(generic_point)
        )
        self._graphs: dict[str, CovarianceGraph | KroneckerGraph] = {
            name: graph
            for name, loadings in reading.blocks.items()
            if (graph := matrices.find_graph(X, loadings))
        }
        self._walks = {name for name, x in reading.blocks.items() if _is_random_walk(x[self._rows])}
        generic = self._decompose(generic_point, reading, None)
        # A Kronecker product of RBF kernels is one RBF kernel, and is not split.
        unnamed = {x.block for x in generic.terms if any(fit.name is None for fit in x.fits)}
        if products := {
            name: product
            for name in unnamed - self._graphs.keys()
            if (product := matrices.find_kronecker_graph(reading.blocks[name]))
        }:
            self._graphs |= products
            generic = self._decompose(generic_point, reading, None)
        self.base = self.decompose(points[0], generic) if points else generic
        # Only the first reading is kept, since each may hold n × n loadings.
        others = (self.decompose(point, generic, self.base) for point in points[1:])
        self._decompositions = [self.base, *map(_drop_loadings, others)]
        self._decompositions += [_drop_loadings(generic)] if points else []

    @property
    def values(self) -> Mapping[str, Array]:
        return self.perturbations.values[0]

    @property
    def is_recognised(self) -> bool:
        """Whether the model has a kernel, and each one is identified."""
        names = {fit.name for term in self.base.terms for fit in term.fits}
        return None not in names and not names <= {"white-noise"}

    def decompose(
        self, point: Array, start: Decomposition, known: Decomposition | None = None
    ) -> Decomposition:
        """Refit the kernels of `start` at `point`, reusing those of `known` that are unchanged."""
        return self._decompose(point, self.reader.read(point), start, known)

    @cached_property
    def terms(self) -> list[TermLaws]:
        by_term = zip(*(x.terms for x in self._decompositions), strict=True)
        return [self._fit_term_laws(terms) for terms in by_term]

    @cached_property
    def sigma(self) -> PowerLaw | None:
        if self.base.noise_variance is None:
            return None
        variances = [x.noise_variance for x in self._decompositions]
        return self.fit_law([np.empty(0) if x is None else np.sqrt(x) for x in variances])

    @cached_property
    def rho(self) -> PowerLaw:
        """The root of the sum of the terms' variances."""
        return self.fit_law(
            [np.linalg.norm([term.rho for term in x.terms]) for x in self._decompositions]
        )

    @cached_property
    def mean(self) -> LinearMean:
        means = [x.reading.mean for x in self._decompositions]
        return fit_linear_mean(
            self.perturbations, means, float(np.linalg.norm([x.rho for x in self.base.terms]))
        )

    def fit_law(self, quantities: list[ArrayLike]) -> PowerLaw:
        return fit_power_law(self.perturbations, [np.asarray(x, dtype=float) for x in quantities])

    def _fit_term_laws(self, terms: tuple[Term, ...]) -> TermLaws:
        factors = []
        for index, fit in enumerate(terms[0].fits):
            fits = [term.fits[index] for term in terms]
            columns = (fit.columns or [0]) if fit.has_length else []
            lengths = [self.fit_law([x.lengths[j] for x in fits]) for j in columns]
            shape = self.fit_law([x.shape for x in fits]) if fit.name in SHAPE_PARAMETERS else None
            variables = [name for law in [*lengths, shape] if law for name in law.variables]
            matrices = [x.product.matrices[index] / x.fits[index].variance for x in terms]
            if fit.name in (None, "coregion") or fit.inputs == "warped":
                variables = self.perturbations.list_variables(matrices, MAX_MISFIT)
            factors.append(FactorLaws(fit, lengths, shape, list(dict.fromkeys(variables))))
            if fit.name == "coregion":
                first = np.unique(self.X[self._rows, fit.columns[0]], return_index=True)[1]
                outputs = [x[np.ix_(first, first)] for x in matrices]
                factors[-1] = factors[-1]._replace(output_covariances=outputs)
            if fit.group_column is not None:
                mask = np.where(np.arange(self.X.shape[1]) == fit.group_column, 1.0, np.inf)
                factors.append(FactorLaws(KernelFit("groups", mask), [], None, []))
        return TermLaws(terms[0], self.fit_law([term.rho for term in terms]), factors)

    def _list_values(self, point: Array) -> list[Array]:
        values = self.priors.compute_values(point)
        return [values[str(rv.name)] for rv in self.priors.variables]

    def _decompose(
        self,
        point: Array,
        reading: PriorReading,
        start: Decomposition | None,
        known: Decomposition | None = None,
    ) -> Decomposition:
        terms, noise, jitter = list[Term](), reading.noise_variance, 0.0
        for name, loadings in reading.blocks.items():
            is_noisy = name == reading.noisy_block
            expansion, basis = self._expand_block(name, loadings, point, is_noisy)
            graph, covariances = self._graphs.get(name), self._get_covariance_function(basis)
            list_inputs = partial(graph.list_inputs, self._list_values(point)) if graph else list
            for product in expansion.products:
                fits = []
                for index, matrix in enumerate(product.matrices):
                    fitter = KernelFitter(
                        self.X, matrix, expansion.scalars, covariances, list_inputs
                    )
                    if start is None:
                        fits.append(fitter.identify(basis.columns if basis else None))
                    elif known and np.array_equal(
                        matrix, known.terms[len(terms)].product.matrices[index]
                    ):
                        fits.append(known.terms[len(terms)].fits[index])
                    else:
                        fits.append(fitter.refit(start.terms[len(terms)].fits[index]))
                terms.append(Term(name, product, fits, basis))
            jitter += expansion.jitter
            white_variance = expansion.white_variance
            if name not in self._graphs and any(x.matrices for x in expansion.products):
                terms[-1], white_variance = self._separate_diagonal(terms[-1], is_noisy)
                if not is_noisy and white_variance is not None:
                    jitter, white_variance = jitter + float(white_variance.mean()), None
            if is_noisy:
                noise = white_variance
            elif white_variance is not None:
                fit = KernelFit("white-noise", np.full(self.X.shape[1], np.inf))
                terms.append(
                    Term(
                        name,
                        Product(float(white_variance.mean()), [np.eye(len(self._rows))]),
                        [fit],
                    )
                )
        return Decomposition(reading, terms, noise, jitter)

    def _expand_block(
        self, name: str, loadings: Array, point: Array, is_noisy: bool
    ) -> tuple[Expansion, Basis | None]:
        if name in self._graphs:
            return self._graphs[name].read(self._list_values(point), loadings, is_noisy), None
        if loadings.shape[1] == len(loadings) and (np.count_nonzero(loadings, axis=0) == 1).all():
            return Expansion([], np.square(loadings).sum(axis=1)), None
        compared = loadings[self._rows]
        if not np.ptp(loadings, axis=0).any():
            return Expansion([Product(float(compared[0] @ compared[0]), [])]), None
        if name in self._walks:
            initial, changes = _split_initial_value(compared)
            products = [Product(float(initial @ initial), []), Product(1.0, [changes @ changes.T])]
            return Expansion([x for x in products if x.scale]), None
        basis = None if is_noisy else detect_basis(self.X, self._rows, compared)
        scalars = np.array([basis.period] if isinstance(basis, FourierBasis) else [])
        return Expansion([Product(1.0, [compared @ compared.T])], scalars=scalars), basis

    def _separate_diagonal(self, term: Term, is_noisy: bool) -> tuple[Term, Array | None]:
        """Return the variance that the kernel of `term` leaves on the diagonal: noise or jitter."""
        (fit,), variance = term.fits, term.product.matrices[0].diagonal().mean()
        if fit.name is None:
            return term, None
        if is_noisy:
            noise = (
                fit.excess
                if len(self._rows) == len(self.X)
                else np.full(len(self.X), fit.excess.mean())
            )
            return term, noise if noise.min() > 0 else None
        if np.abs(fit.excess).max() > 10 * MAX_MISFIT * variance:  # The kernel does not explain it.
            return term._replace(fits=[KernelFit(None, np.inf * fit.lengths, variance)]), None
        return term, fit.excess if fit.excess.min() > 1e-8 * variance else None

    def _get_covariance_function(self, basis: Basis | None) -> CovarianceFunction | None:
        if basis is not None:
            return partial(_compute_basis_covariances, basis)
        return self.sparse.compute_covariances if self.sparse else None


def _split_initial_value(loadings: Array) -> tuple[Array, Array]:
    """Return the row of `loadings` with the least variance, and each row's difference from it."""
    initial = loadings[np.argmin(np.linalg.norm(loadings, axis=1))]
    return initial, loadings - initial


def _is_random_walk(loadings: Array) -> bool:
    """Return whether `loadings` are an initial value plus sums of independent increments."""
    initial, changes = _split_initial_value(loadings)
    covariance = changes @ changes.T
    variances = covariance.diagonal()
    precision = MAX_MISFIT * variances.max()
    return bool(
        np.sum(np.diff(np.sort(variances)) > precision) > 2
        and np.abs(covariance - np.minimum.outer(variances, variances)).max() <= precision
        and np.abs(changes @ initial).max() <= precision + 1e-9 * (initial @ initial)
    )


def _compute_basis_covariances(
    basis: Basis, variant: ProblemVariant, rows: RowIndices
) -> list[Array]:
    return [variant.rho**2 * approximate_covariance(basis, variant.kernel, variant.X[rows])]


def _drop_loadings(decomposition: Decomposition) -> Decomposition:
    return decomposition._replace(reading=decomposition.reading._replace(blocks={}))


def analyze_model(
    model: pm.Model,
    latent_model: LatentGaussianModel,
    link: Link,
    X: Array,
    var: str,
    at: Mapping[str, ArrayLike],
) -> ModelAnalysis:
    """Analyze the likelihood's predictor if it has one value per input, and otherwise `var`.

    A `var` other than the default must exist, and is analyzed alone if the predictor has further
    kernel terms.
    """
    if var != "f":
        get_function_variable(model, var, required=True)
    has_function = has_function_variable(model, var)
    f_variables = (
        {str(rv.name) for rv in find_free_ancestors(model, [model[var]])} if has_function else set()
    )
    reader = _build_predictor_reader(latent_model, link, X)
    if reader is not None:
        analysis = ModelAnalysis(model, X, reader, at)
        if var != "f" and len(analysis.terms) > 1:
            prior = ModelAnalysis(model, X, DensityReader(model, X, var, prior_only=True), at)
            return prior if len(prior.terms) < len(analysis.terms) else analysis
        if analysis.is_recognised or f_variables.isdisjoint(analysis.base.reading.blocks):
            return analysis
        # The likelihood may observe f in another order or rotated, which hides its kernel.
        with suppress(NotGaussianError, InputError):
            prior = ModelAnalysis(model, X, DensityReader(model, X, var, prior_only=True), at)
            if not _has_equal_variances(prior.base.reading, analysis.base.reading):
                return prior
        return analysis
    families = {x.family for x in latent_model.likelihoods}
    if families and families <= _GAUSSIAN_FAMILIES and not has_function and var == "f":
        return ModelAnalysis(model, X, DensityReader(model, X, var, prior_only=False), at)
    if has_function and families & _GAUSSIAN_FAMILIES - {"Normal"}:  # f may be a conditional.
        with suppress(NotGaussianError, InputError):
            return ModelAnalysis(model, X, DensityReader(model, X, var, prior_only=False), at)
    return ModelAnalysis(model, X, DensityReader(model, X, var, prior_only=True), at)


def _has_equal_variances(first: PriorReading, second: PriorReading) -> bool:
    return all(
        np.allclose(
            np.linalg.norm(first.blocks[name], axis=1),
            np.linalg.norm(second.blocks[name], axis=1),
            atol=0,
        )
        for name in first.blocks.keys() & second.blocks.keys()
    )


def _build_predictor_reader(
    latent_model: LatentGaussianModel, link: Link, X: Array
) -> PredictorReader | None:
    """Return a reader with intercepts and coefficients fixed, or None if there is no predictor."""
    families = [x.family for x in latent_model.likelihoods]
    # The parameters of these families do not include the covariance.
    if len(families) != 1 or families[0] in ("KroneckerNormal", "Potential"):
        return None
    reading = PredictorReader(latent_model, link.scale).read(latent_model.prior.start)
    blocks = reading.blocks
    if len(reading.mean) != len(X) or not any(x.shape[1] > 1 and x.any() for x in blocks.values()):
        return None
    largest = max(blocks, key=lambda name: blocks[name].shape[1])
    coefficients = [name for name in blocks if name != largest and _is_coefficient(blocks[name], X)]
    return PredictorReader(
        latent_model.fix_variables(coefficients) if coefficients else latent_model, link.scale
    )


def _is_coefficient(loadings: Array, X: Array) -> bool:
    """Return whether `loadings` are an intercept's or covariates', and not groups' or a GP's."""
    size, rows = int(loadings.shape[1]), select_compared_rows(len(X))
    if size == 1 or size > _MAX_COEFFICIENTS:
        return size == 1
    has_groups = len(np.unique(loadings, axis=0)) <= size + 1
    return not has_groups and detect_basis(X, rows, loadings[rows]) is None
