"""Variants of a problem, and their misfit to a model's moments or posterior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.inference.gaussian import DataDistribution
from gpstudy.maths.distributions import (
    MAX_ALL_PAIRS_ROWS,
    Marginals,
    RowIndices,
    sample_row_indices,
)
from gpstudy.maths.kernels.evaluation import evaluate_diagonal, evaluate_kernel, list_leaf_kernels
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.problem import Problem
from gpstudy.maths.solvers.dense import Cholesky
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import RidgePath
from gpstudy.maths.solvers.selection import build_exact_solver
from gpstudy.maths.solvers.spectral import SpectralPath
from gpstudy.verification.result import Aspect

PYMC_JITTER = 1e-6

_MAX_COMPARED_ROWS = 300

# The candidate covariances of a variant among some rows, under a model's approximation.
type CovarianceFunction = Callable[[ProblemVariant, RowIndices], Sequence[Array]]


@dataclass(frozen=True)
class ProblemVariant:
    """A problem as a faulty model states it, including errors that a Problem cannot express.

    Attributes
    ----------
    mean, y : (n,) arrays
    sigma : number or (n,) array
        It is 0 for a problem that states the prior alone.
    white_variance : float
        A variance that is added to each value of f, as a jitter is.
    reported_noise : float
        A variance that is added to f only after conditioning on the data.
    conditional_jitter : float
        If positive, f at `new_inputs` is conditioned on f at X with this jitter, as in `gp.Latent`.
    new_inputs : array, optional
        Where f is reported, if not at X. `new_mean` is the prior mean there.
    problem_gram : GramMatrix, optional
        That of the stated problem, whose cached results serve a variant with its kernel and X.
    """

    X: Array
    kernel: Any
    rho: float
    sigma: float | Array
    mean: Array
    y: Array
    white_variance: float = 0.0
    reported_noise: float = 0.0
    conditional_jitter: float = 0.0
    new_inputs: Array | None = None
    new_mean: Array | float = 0.0
    problem_gram: GramMatrix | None = None

    @classmethod
    def from_problem(cls, problem: Problem, X_test: Array | None = None) -> "ProblemVariant":
        sigma = 0.0 if problem.sigma is None else problem.sigma
        y = problem.prior_mean if problem.y is None else problem.y
        mean, gram = problem.prior_mean, problem.gram_matrix
        stated = cls(problem.X, problem.kernel, problem.rho, sigma, mean, y, problem_gram=gram)
        return (
            stated
            if X_test is None
            else stated.replace_fields(new_inputs=X_test, new_mean=problem.evaluate_mean(X_test))
        )

    def get_gram(self) -> GramMatrix:
        gram = self.problem_gram
        if gram is not None and gram.kernel is self.kernel and gram.X is self.X:
            return gram
        return GramMatrix(self.kernel, self.X)

    def replace_fields(self, **changes: Any) -> "ProblemVariant":
        return replace(self, **changes)

    @property
    def n(self) -> int:
        return len(self.X)

    @property
    def noise_variance(self) -> Array:
        return np.broadcast_to(np.square(self.sigma), self.n)

    @property
    def typical_noise_variance(self) -> float:
        return float(np.median(self.noise_variance))

    def compute_covariance(self, rows: RowIndices) -> Array:
        """Return the prior covariance of f among `rows`, without `white_variance`."""
        return self.rho**2 * evaluate_kernel(self.kernel, self.X[rows])

    def compute_posterior(self, path: RidgePath | None = None) -> Marginals:
        """Return the posterior of f. `path` is a reusable decomposition of this variant's K."""
        if self.conditional_jitter and self.new_inputs is not None:
            return self._compute_latent_conditional(self.new_inputs)
        total = np.square(self.sigma) + self.white_variance
        ridge = total / self.rho**2
        if path is not None and np.ndim(ridge) == 0:
            solver = path.get_solver(float(ridge))
        else:
            solver = build_exact_solver(self.get_gram(), ridge)
        centered_y, inputs = self.y - self.mean, self.new_inputs
        mean = solver.compute_posterior_mean(centered_y, inputs)
        variance = self.rho**2 * solver.compute_posterior_variance(inputs)
        if inputs is not None:
            return Marginals(
                self.new_mean + mean, np.sqrt(variance + self.white_variance + self.reported_noise)
            )
        # Each residual is split between the white variance and the noise, in proportion.
        noise_share = np.square(self.sigma) / total
        mean = self.y - noise_share * (centered_y - mean)
        return Marginals(
            mean,
            np.sqrt(
                noise_share**2 * variance + noise_share * self.white_variance + self.reported_noise
            ),
        )

    def _compute_latent_conditional(self, new_inputs: Array) -> Marginals:
        """Return the moments of f at `new_inputs`, averaged over the posterior of f at X."""
        variance, jitter = self.rho**2, self.conditional_jitter
        K = variance * evaluate_kernel(self.kernel, self.X)
        cross = variance * evaluate_kernel(self.kernel, self.X, new_inputs)
        weights = Cholesky.factorize(K, jitter).solve(cross)
        # The covariance of f at X with the conditional's mean.
        shared = K @ weights + self.white_variance * weights
        data = Cholesky.factorize(K + np.diag(self.noise_variance), self.white_variance)
        prior = variance * evaluate_diagonal(self.kernel, new_inputs) + jitter
        prior += (weights * (shared - cross)).sum(axis=0)
        return Marginals(
            self.new_mean + data.solve(self.y - self.mean) @ shared,
            np.sqrt(prior - np.square(data.whiten(shared)).sum(axis=0)),
        )


class ObservedParameters(NamedTuple):
    """The parameters that could be read from the model. A trace has none.

    `white_variance` is the excess on the diagonal of f's covariance. The model observes
    (y − shift)/scale. `inputs` are the contents of its `pm.Data`, if they differ from X.
    """

    mean: Array | None = None
    noise_variance: Array | None = None
    white_variance: float | None = None
    shift: float = 0.0
    scale: float = 1.0
    inputs: Array | None = None


class Evidence(Protocol):
    """What the model does at one set of hyperparameters, where the problem is `stated`."""

    @property
    def stated(self) -> ProblemVariant: ...

    @property
    def observed(self) -> ObservedParameters: ...

    @property
    def max_misfit(self) -> float:
        """The largest misfit of a variant that counts as a match."""

    def compute_misfit(self, variant: ProblemVariant) -> float:
        """Return the largest difference beyond Monte Carlo error and PyMC's default jitter."""

    def compute_squared_error(self, variant: ProblemVariant) -> float:
        """Return a smooth measure of the misfit, for optimization."""


class PriorMoments(NamedTuple):
    """The model's prior. `loadings` covers the compared rows, and the other fields all rows.

    `noise_variance` is None if the model does not show it. Then `variance` and `loadings` either
    include the noise or have none. `blocks` has each latent variable's columns of `loadings`.
    """

    mean: Array
    variance: Array
    loadings: Array
    noise_variance: Array | None
    includes_noise: bool
    blocks: Mapping[str, slice] = {"f": slice(None)}

    @classmethod
    def from_loadings(
        cls, mean: Array, loadings: Array, noise: Array | None = None, includes_noise: bool = False
    ) -> "PriorMoments":
        variance = np.einsum("ij,ij->i", loadings, loadings)
        return cls(mean, variance, loadings[select_compared_rows(len(mean))], noise, includes_noise)

    @classmethod
    def from_distribution(cls, distribution: DataDistribution) -> "PriorMoments":
        return cls.from_loadings(*distribution, includes_noise=distribution.noise is None)


def get_min_length(kernel: Kernel) -> float:
    """Return the shortest length scale in `kernel`, or infinity if it has none."""
    leaves = [leaf for leaf in list_leaf_kernels(kernel) if hasattr(leaf, "length_scale")]
    return float(min((np.min(leaf.length_scale) for leaf in leaves), default=np.inf))


def select_compared_rows(n: int) -> RowIndices:
    return sample_row_indices(n, _MAX_COMPARED_ROWS)


def compute_exact_covariances(variant: ProblemVariant, rows: RowIndices) -> list[Array]:
    return [variant.compute_covariance(rows)]


@dataclass(frozen=True)
class MomentEvidence:
    """The model's own mean, covariance and noise. It observes (y − shift)/scale."""

    stated: ProblemVariant
    actual: PriorMoments
    shift: float = 0.0
    scale: float = 1.0
    inputs: Array | None = None
    covariances: CovarianceFunction = compute_exact_covariances

    @cached_property
    def rows(self) -> RowIndices:
        return select_compared_rows(self.stated.n)

    @cached_property
    def covariance(self) -> Array:
        return self.actual.loadings @ self.actual.loadings.T

    @cached_property
    def _stated_variance(self) -> Array:
        return self.stated.rho**2 * evaluate_diagonal(self.stated.kernel, self.stated.X)

    @cached_property
    def _unit(self) -> float:
        """The scale of differences: the smaller of the prior variance and the noise variance."""
        prior = float(self._stated_variance.mean()) or np.inf
        return min(prior, self.stated.typical_noise_variance or np.inf, 1e150)

    @cached_property
    def observed(self) -> ObservedParameters:
        actual, excess = self.actual, self.actual.variance - self._stated_variance
        if actual.includes_noise:
            return ObservedParameters(
                actual.mean, excess, None, self.shift, self.scale, self.inputs
            )
        return ObservedParameters(
            actual.mean,
            actual.noise_variance,
            float(excess.mean()),
            self.shift,
            self.scale,
            self.inputs,
        )

    @cached_property
    def discrepancy(self) -> float:
        """The misfit of the problem as stated, with no allowance for a jitter."""
        return float(min(np.abs(x).max() for x in self._compute_differences(self.stated, [0.0])))

    @property
    def max_misfit(self) -> float:
        return self.discrepancy / 200

    def compute_misfit(self, variant: ProblemVariant) -> float:
        jitters = [0.0, PYMC_JITTER * self.scale**2]
        return min(
            (np.abs(x).max() for x in self._compute_differences(variant, jitters)), default=np.inf
        )

    def compute_squared_error(self, variant: ProblemVariant) -> float:
        return min(
            (float(x @ x) for x in self._compute_differences(variant, [0.0])), default=np.inf
        )

    def _compute_differences(self, variant: ProblemVariant, jitters: list[float]) -> list[Array]:
        actual, rows = self.actual, self.rows
        if variant.y is not self.stated.y:  # Moments do not depend on the observed values.
            return []
        try:
            covariances = self.covariances(variant, rows)
        except (InputError, np.linalg.LinAlgError):  # A wrong kernel need not be a valid one.
            return []
        others = [(actual.mean - variant.mean) / np.sqrt(self._unit)]
        if actual.noise_variance is not None:
            others.append((actual.noise_variance - variant.noise_variance) / self._unit)
        added = variant.white_variance + variant.noise_variance[rows] * actual.includes_noise
        differences = [
            np.concatenate(
                [
                    *others,
                    (self.covariance - covariance - np.diag(added + jitter)).ravel() / self._unit,
                ]
            )
            for covariance in covariances
            for jitter in jitters
        ]
        # NaN is unordered, so `min` and `max` would accept it as a match.
        return [difference for difference in differences if np.isfinite(difference).all()]

    @cached_property
    def _shape_fit(self) -> tuple[float, float]:
        """The best off-diagonal factor on the stated covariance, and the largest residual."""
        off_diagonal = ~np.eye(len(self.rows), dtype=bool)
        fits = []
        for covariance in self.covariances(self.stated, self.rows):
            stated, actual = covariance[off_diagonal], self.covariance[off_diagonal]
            factor = float(stated @ actual / (stated @ stated)) if stated.any() else 1.0
            fits.append((factor, np.abs(actual - factor * stated).max(initial=0)))
        return min(fits, key=lambda fit: fit[1])

    @property
    def amplitude(self) -> float:
        """The model's ρ, if its kernel has the stated shape."""
        return float(self.stated.rho * np.sqrt(max(self._shape_fit[0], 0)))

    @property
    def noise_variance(self) -> Array | None:
        """The model's noise variance, if its kernel has the stated shape."""
        if not self.actual.includes_noise:
            return self.actual.noise_variance
        return self.actual.variance - self._shape_fit[0] * self._stated_variance

    def list_differing_aspects(self) -> list[Aspect]:
        """Return the aspects that differ by at least 0.01 or half the largest difference."""
        stated, (factor, residual) = self.stated, self._shape_fit
        prior = float(self._stated_variance.mean()) or 1.0
        sizes: dict[Aspect, float] = {
            "mean": np.abs(self.actual.mean - stated.mean).max() / np.sqrt(self._unit),
            "kernel": residual / prior,
            "amplitude": abs(factor - 1),
        }
        shape_matches = sizes["kernel"] <= max(1e-5, sizes["amplitude"] / 100)
        if not shape_matches:
            sizes["kernel"] = max(sizes["kernel"], sizes.pop("amplitude"))
        noise = self.noise_variance
        if noise is not None and (shape_matches or not self.actual.includes_noise):
            sizes["noise"] = np.abs(noise / stated.noise_variance - 1).max()
        if shape_matches and not self.actual.includes_noise:
            white_variance = (
                np.abs(self.actual.variance - factor * self._stated_variance).max() / self._unit
            )
            sizes["noise"] = max(sizes.get("noise", 0), white_variance)
        threshold = min(0.01, max(sizes.values()) / 2)
        return [aspect for aspect, size in sizes.items() if size >= threshold]


@dataclass(frozen=True)
class PosteriorEvidence:
    """The model's posterior alone. `margin` bounds the Monte Carlo error, with shape (2, n)."""

    stated: ProblemVariant
    exact: Marginals
    actual: Marginals
    margin: Array | float = 0.0
    observed: ObservedParameters = field(default_factory=ObservedParameters)

    @cached_property
    def _path(self) -> RidgePath | None:
        is_small = self.stated.n <= MAX_ALL_PAIRS_ROWS
        return SpectralPath(self.stated.get_gram()) if is_small else None

    @cached_property
    def discrepancy(self) -> float:
        return self._compute_excess_gap(self.exact)

    @property
    def max_misfit(self) -> float:
        """A match must be close both absolutely and relative to the discrepancy."""
        return min(0.01, self.discrepancy / 20)

    @property
    def is_identifiable(self) -> bool:
        """Whether the gap exceeds the Monte Carlo error enough to distinguish similar faults."""
        return bool(self.discrepancy >= 4 * np.median(self.margin))

    def compute_misfit(self, variant: ProblemVariant) -> float:
        add_jitter = variant.replace_fields(white_variance=variant.white_variance + PYMC_JITTER)
        is_jitter_significant = 1e-4 * np.median(self.exact.sd) ** 2 < PYMC_JITTER
        posteriors = map(
            self.compute_posterior, [variant, add_jitter] if is_jitter_significant else [variant]
        )
        return min(map(self._compute_excess_gap, posteriors))

    def compute_squared_error(self, variant: ProblemVariant) -> float:
        return float(np.square(self.compute_residuals(self.compute_posterior(variant))).sum())

    def compute_residuals(self, other: Marginals) -> Array:
        return np.asarray(np.subtract(other, self.actual) / self.exact.scale)

    def compute_posterior(self, variant: ProblemVariant) -> Marginals:
        same_gram = variant.kernel is self.stated.kernel and variant.X is self.stated.X
        try:
            with np.errstate(all="ignore"):
                posterior = variant.compute_posterior(self._path if same_gram else None)
            if np.isfinite(posterior).all():
                return posterior
        except (InputError, np.linalg.LinAlgError):  # A wrong kernel need not be a valid one.
            pass
        return Marginals(self.actual.mean + 1e30 * self.exact.scale, self.actual.sd)

    def _compute_excess_gap(self, other: Marginals) -> float:
        return max(0.0, float((np.abs(self.compute_residuals(other)) - self.margin).max()))
