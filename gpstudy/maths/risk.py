"""The expected squared error of a spectral filter against f, as squared bias plus variance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array, evaluate_function, validate_vector
from gpstudy.maths.distributions import MeanDistribution, SquaredNorm
from gpstudy.maths.filters import RIDGE, SpectralFilter
from gpstudy.maths.kernels.evaluation import evaluate_diagonal
from gpstudy.maths.problem import Problem, TextbookProblem, require_problem
from gpstudy.maths.solvers.selection import select_risk_path
from gpstudy.maths.solvers.spectral import compute_training_risk
from gpstudy.maths.spectrum import clip_variance

# A function of the inputs, or its values at X followed by those at X_test.
type Truth = Callable[[Array], ArrayLike] | ArrayLike


class Risk(NamedTuple):
    """The parts of the expected error, one value per ridge."""

    bias2: Array
    variance: Array

    @property
    def total(self) -> Array:
        """bias² + variance."""
        return self.bias2 + self.variance

    def to_dataset(self, coordinates: ArrayLike, dimension: str = "lam") -> xr.Dataset:
        """Return `bias2`, `variance` and `risk` over `dimension`."""
        parts = {"bias2": self.bias2, "variance": self.variance, "risk": self.total}
        variables = {name: (dimension, part) for name, part in parts.items()}
        return xr.Dataset(variables, {dimension: coordinates})


def centre_truth(problem: Problem, X_test: Array | None, f: Truth | None) -> Array | None:
    """Return `f` minus the prior mean at X followed by `X_test`, or None if `f` is None."""
    if f is None:
        return None
    inputs = problem.with_inputs(X_test)
    if callable(f):
        return evaluate_function("f", f, inputs) - problem.evaluate_mean(inputs)
    name = "f" if X_test is None else "f (its values at X, then at X_test)"
    return validate_vector(name, f, len(inputs)) - problem.evaluate_mean(inputs)


def compute_exact_risk(
    problem: TextbookProblem,
    lam: Array,
    X_test: Array | None,
    f: Array | None,
    estimator: SpectralFilter = RIDGE,
) -> Risk:
    """Compute `expected_risk` from validated arrays. `f` is centred on the prior mean."""
    bias2, variance = select_risk_path(problem.gram_matrix, estimator).compute_risk(lam, X_test, f)
    return Risk(problem.rho**2 * bias2 if f is None else bias2, problem.sigma**2 * variance)


def compute_prior_risk(mu: Array, lam: Array, rho: float, sigma: float, n: int) -> Risk:
    """Return bias² = (λ²ρ²/n) Σ μⱼ/(μⱼ + λ)² and variance = (σ²/n) Σ μⱼ²/(μⱼ + λ)²."""
    bias2, variance = compute_training_risk(mu, rho**2 * mu, lam, n)
    return Risk(bias2, sigma**2 * variance)


def build_training_loss_distribution(
    problem: TextbookProblem, lam: float, replicates: int, estimator: SpectralFilter = RIDGE
) -> MeanDistribution:
    """Return the distribution of the mean in-sample loss of `replicates` draws from the prior."""
    path = select_risk_path(problem.gram_matrix, estimator)
    return path.build_training_loss_distribution(lam, problem.rho, problem.sigma, replicates)


def compute_test_loss_distributions(
    problem: TextbookProblem,
    lam: Array,
    X_test: Array,
    replicates: int,
    estimator: SpectralFilter = RIDGE,
) -> list[SquaredNorm]:
    """Return, by ridge, the distribution of the mean loss at `X_test` of `replicates` draws."""
    rho, factors = problem.rho, estimator.compute_factors(problem.spectrum.values, lam)
    cross = problem.gram(X_test, problem.X) @ problem.spectrum.vectors
    prior = rho**2 * problem.gram(X_test)
    distributions = []
    for explained in factors.compute_error_reduction(rho, problem.sigma):
        variances = np.linalg.eigvalsh(prior - (cross * explained) @ cross.T).clip(0)
        distributions.append(SquaredNorm.from_weights(variances / len(X_test), replicates))
    return distributions


class DataSource(NamedTuple):
    """The data-generating process, relative to the prior mean of the fitted model.

    f is `offset`, at X followed by X_test, plus a zero-mean draw from the prior of `model` if it
    is `random`. The noise is that of `model`.
    """

    model: Problem
    offset: Array
    random: bool

    @classmethod
    def from_problems(
        cls, problem: Problem, truth: Problem, X_test: Array | None, f: Truth | None
    ) -> "DataSource":
        require_problem(truth, "truth")
        if not np.array_equal(truth.X, problem.X):
            raise InputError("truth must have the problem's inputs: make it with problem.replace")
        if truth.sigma is None:
            raise InputError("truth needs a sigma to generate the noise, got sigma=None")
        offset = centre_truth(problem, X_test, f)
        if offset is None:
            inputs = problem.with_inputs(X_test)
            offset = truth.evaluate_mean(inputs) - problem.evaluate_mean(inputs)
        return cls(truth.replace(mean=0.0, y=None), offset, random=f is None)

    @property
    def noise_variances(self) -> Array:
        return np.broadcast_to(np.square(self.model.require_sigma(allow_zero=True)), self.model.n)


def compute_misspecified_risk(
    problem: Problem,
    lam: Array,
    X_test: Array | None,
    source: DataSource,
    estimator: SpectralFilter = RIDGE,
) -> Risk:
    """Compute `expected_risk` for data from `source`, in O(n²) per ridge in K's eigenbasis."""
    U, n, model = problem.spectrum.vectors, problem.n, source.model
    shrinkage = estimator.compute_factors(problem.spectrum.values, lam)
    offset = source.offset[:n] @ U
    if X_test is None:
        energy = np.square(offset)
        if source.random:
            energy += model.rho**2 * np.einsum("ij,ij->j", U, model.K @ U).clip(0)
        noise = source.noise_variances @ np.square(U)
        return Risk(
            shrinkage.residual_fraction**2 @ energy / n, shrinkage.fit_fraction**2 @ noise / n
        )

    inverse, m = shrinkage.inverse, len(X_test)
    cross_moment, overlap, bias2 = np.zeros((n, n)), np.zeros(n), np.zeros(len(lam))
    for rows in split_into_blocks(m, n):
        cross = problem.gram(X_test[rows], problem.X) @ U
        cross_moment += cross.T @ cross
        bias2 += np.square((inverse * offset) @ cross.T - source.offset[n:][rows]).sum(axis=1)
        if source.random:
            overlap += np.einsum("ij,ij->j", cross, model.gram(X_test[rows], model.X) @ U)

    def sum_quadratic_forms(rotated: Array) -> Array:
        """Return wᵀAw summed over the test inputs, for A = U `rotated` Uᵀ."""
        return np.asarray(((inverse @ (cross_moment * rotated)) * inverse).sum(axis=1))

    if source.random:
        prior = evaluate_diagonal(model.kernel, X_test).sum()
        fitted = sum_quadratic_forms(U.T @ model.K @ U)
        unexplained = prior - 2 * inverse @ overlap + fitted
        bias2 += model.rho**2 * clip_variance(unexplained, prior + fitted.max())
    return Risk(bias2 / m, sum_quadratic_forms((U.T * source.noise_variances) @ U).clip(0) / m)


class ErrorDistribution(NamedTuple):
    """The normal distribution of f̂ − f at some inputs, and the weights with f̂ = `weights` @ y."""

    mean: Array
    covariance: Array
    weights: Array

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        lam: float,
        X_test: Array | None,
        source: DataSource,
        estimator: SpectralFilter = RIDGE,
    ) -> "ErrorDistribution":
        U, n, model = problem.spectrum.vectors, problem.n, source.model
        shrinkage = estimator.compute_factors(problem.spectrum.values, np.array([lam]))
        if X_test is None:
            weights = (U * shrinkage.fit_fraction) @ U.T
            error_map = -(U * shrinkage.residual_fraction) @ U.T
        else:
            weights = (problem.gram(X_test, problem.X) @ U * shrinkage.inverse) @ U.T
            error_map = np.hstack([weights, -np.eye(len(X_test))])
        covariance = (weights * source.noise_variances) @ weights.T
        if source.random:
            prior = model.K if X_test is None else model.gram(model.with_inputs(X_test))
            covariance += model.rho**2 * error_map @ prior @ error_map.T
        offset = source.offset[:n] if X_test is None else source.offset
        return cls(error_map @ offset, covariance, weights)

    def build_loss_distribution(self, replicates: int) -> SquaredNorm:
        """Return the distribution of the mean loss of `replicates` draws."""
        variances, directions = np.linalg.eigh(self.covariance)
        count = len(variances)
        shifts = np.square(self.mean @ directions)
        return SquaredNorm(variances.clip(0) / count, shifts / count, replicates)
