"""Random designs from a population, and their errors averaged exactly over test inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from gpstudy.comparison.hypothesis_tests import SUM_ROUNDING
from gpstudy.core.validation import EPS, Array
from gpstudy.maths import theory
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.maths.populations import Population
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.spectrum import compute_eigenvalues, compute_spectrum
from gpstudy.maths.theory.generalisation import compute_parameter_risks
from gpstudy.maths.theory.populations import (
    build_squared_power_law_kernel,
    compute_population_risks,
    compute_untruncated_spectrum,
    pool_population,
)
from gpstudy.maths.theory.sphere import SphereSpectrum, sphere_spectrum
from gpstudy.study.experiments.claim import Need
from gpstudy.study.settings.case import Case

# Claims about the matrices S and S* need finitely many features, and a pool has one per input.
_MATRIX_FEATURE_COUNT = 64
MATRIX_POOL_SIZE = 300
_POOL_ROWS_PER_INPUT, _MIN_POOL_SIZE, _MAX_POOL_SIZE = 10, 1000, 4000
# The degrees that are not listed one by one must have eigenvalues this far below λ*/n.
_TAIL_MARGIN = 1e-3

type InputSampler = Callable[[int, np.random.Generator], Array]

RANDOM_DESIGNS = Need(lambda case: case.setting.inputs != "grid", "random inputs, and not a grid")


class FeatureDesigns(NamedTuple):
    """A population with finitely many features. `pool_size` is 0 without a pool."""

    population: Population
    draw: InputSampler
    pool_size: int


@dataclass(frozen=True)
class RandomDesigns:
    """A full population spectrum, and the means to average an error over the test input z.

    The average uses `features` if there are finitely many, and otherwise `build_squared_kernel`,
    which maps a design to E[k_z k_zᵀ] with an absolute error of at most `squared_error`.
    """

    kernel: Kernel
    draw: InputSampler
    eigenvalues: Array
    multiplicity: Array | None
    trace: float
    kernel_max: float
    features: Population | None = None
    build_squared_kernel: Callable[[Array], Array] | None = None
    squared_error: float = 0.0
    pool: TextbookProblem | None = None
    sphere_spectrum: SphereSpectrum | None = None


def build_feature_designs(case: Case) -> FeatureDesigns:
    """Return the population of `case`, truncated or pooled to finitely many features."""
    setting = case.setting
    if setting.has_population:
        terms = setting.term_count or _MATRIX_FEATURE_COUNT
        kernel = KERNELS[setting.kernel].instantiate(**setting.kernel_values | {"features": terms})
        population = KERNELS[setting.kernel].populations[setting.inputs](kernel)
        return FeatureDesigns(population, case.design, 0)
    pool = _draw_pool(case, setting.pool or MATRIX_POOL_SIZE)
    return FeatureDesigns(pool_population(pool), _create_row_index_sampler(pool), pool.n)


def build_random_designs(case: Case) -> RandomDesigns:
    """Return the population of `case` with its full spectrum, or a pool if that is unknown.

    A fixed truth always takes a pool, on which its coefficients are exact.
    """
    setting = case.setting
    if setting.truth_f is not None:
        return _build_pool_designs(_draw_learning_curve_pool(case))
    if setting.has_population and setting.is_untruncated:
        mu, counts = compute_untruncated_spectrum(setting.alpha, setting.n)
        trace, squared = special.zeta(setting.alpha), build_squared_power_law_kernel(setting.alpha)
        return RandomDesigns(
            case.kernel, case.design, mu, counts, trace, 2 * trace - 1, build_squared_kernel=squared
        )
    if setting.has_population:
        population = build_feature_designs(case).population
        mu = population.eigenvalues
        return RandomDesigns(
            case.kernel, case.design, mu, None, mu.sum(), population.kernel_max, population
        )
    if (sphere := _find_sphere_spectrum(case)) is not None:
        return RandomDesigns(
            case.kernel,
            case.design,
            *sphere.append_tail(),
            trace=sphere.trace,
            kernel_max=sphere.trace,
            build_squared_kernel=sphere.build_squared_kernel(),
            squared_error=sphere.squared_error,
            sphere_spectrum=sphere,
        )
    return _build_pool_designs(_draw_learning_curve_pool(case))


def get_feature_design_keys(case: Case) -> tuple[str, ...]:
    """Return `Claim.reads` for a claim that averages over `build_feature_designs`."""
    return ("designs",) if case.setting.has_population else ("designs", "pool")


def get_random_design_keys(case: Case) -> tuple[str, ...]:
    """Return `Claim.reads` for a claim that averages over `build_random_designs`."""
    keys = ("designs", "test_input_count")
    return keys if has_exact_spectrum(case) else (*keys, "pool")


def get_kernel_max(case: Case) -> float:
    """Return `build_random_designs(case).kernel_max`, without decomposing a pool."""
    if has_exact_spectrum(case):
        return build_random_designs(case).kernel_max
    return float(_draw_learning_curve_pool(case).gram_matrix.diagonal.max())


def has_exact_spectrum(case: Case) -> bool:
    if case.setting.truth_f is not None:
        return False
    return case.setting.has_population or _find_sphere_spectrum(case) is not None


def _find_sphere_spectrum(case: Case) -> SphereSpectrum | None:
    setting, definition = case.setting, KERNELS.get(case.setting.kernel)
    if setting.inputs != "sphere" or definition is None or not definition.isotropic:
        return None
    if definition.has_lengthscale and np.ptp(setting.lengthscale) > 0:
        return None
    sphere = sphere_spectrum(case.kernel, setting.dimensions)
    smallest = min(case.problem.lam, sphere.trace) / setting.n
    return sphere if sphere.tail_eigenvalue <= _TAIL_MARGIN * smallest else None


def _draw_learning_curve_pool(case: Case) -> TextbookProblem:
    size = np.clip(_POOL_ROWS_PER_INPUT * case.setting.n, _MIN_POOL_SIZE, _MAX_POOL_SIZE)
    return _draw_pool(case, case.setting.pool or int(size))


def _draw_pool(case: Case, size: int) -> TextbookProblem:
    """Return the problem on `size` new inputs, or on a random subset of a table's rows."""
    rng = case.create_rng(4)
    X = case.design(size, rng) if case.rows is None else rng.permutation(case.rows.X)[:size]
    return case.problem.replace(X=X)


def _create_row_index_sampler(pool: TextbookProblem) -> InputSampler:
    return lambda n, rng: rng.integers(pool.n, size=(n, 1)).astype(float)


def _build_pool_designs(pool: TextbookProblem) -> RandomDesigns:
    """Return designs whose inputs are row indices of `pool`."""
    K, diagonal = pool.K, pool.gram_matrix.diagonal

    def look_up_kernel(A: Array, B: Array) -> Array:
        return np.asarray(K[A.astype(int), B.astype(int).T])

    def compute_squared_kernel(X: Array) -> Array:
        rows = K[X.ravel().astype(int)]
        return np.asarray(rows @ rows.T / pool.n)

    mu = pool.gram_matrix.eigenvalues / pool.n
    return RandomDesigns(
        look_up_kernel,
        _create_row_index_sampler(pool),
        mu[: max(np.count_nonzero(mu), 1)],
        None,
        trace=diagonal.mean(),
        kernel_max=diagonal.max(),
        build_squared_kernel=compute_squared_kernel,
        pool=pool,
    )


class DesignErrors(NamedTuple):
    """In-sample errors by size and test errors by size and ridge, with rounding bounds."""

    training: Array
    training_rounding: Array
    test: Array
    test_rounding: Array


def compute_design_errors(
    designs: RandomDesigns, problem: TextbookProblem, sizes: list[int], lam: Array
) -> DesignErrors:
    """Return the errors on the first n inputs of `problem`, for each n in `sizes`."""
    rho, sigma, population = problem.rho, problem.sigma, designs.features
    K = problem.K
    squared = (
        designs.build_squared_kernel(problem.X) if designs.build_squared_kernel else np.empty(0)
    )
    rows = []
    for n in sizes:
        gram_rounding = _bound_gram_rounding(K[:n, :n])
        if population is not None:
            mu = compute_eigenvalues(K[:n, :n])
            S, S_star = population.moment(problem.X[:n]), np.diag(population.eigenvalues)
            test = compute_parameter_risks(S, S_star, n, lam, rho, sigma).total
            # Rounding changes K + λI by this fraction at most, and the error twice as much.
            rounding = 2 * gram_rounding / lam * test
        else:
            spectrum = compute_spectrum(K[:n, :n])
            mu, trace = spectrum.values, designs.trace
            test = compute_population_risks(spectrum, squared[:n, :n], trace, lam, rho, sigma).total
            # `weights` propagates the rounding error of `squared` in each eigendirection.
            weights = (rho**2 * (mu + 2 * lam[:, None]) + sigma**2) / (mu + lam[:, None]) ** 2
            rounding = (gram_rounding * max(1, trace) + n * designs.squared_error) * weights.sum(
                axis=1
            )
            rounding += SUM_ROUNDING * rho**2 * trace
        training = sum(theory.training_risk(mu, problem.lam, rho, sigma))
        # The in-sample error's slope in each of the n eigenvalues is at most ρ²/n.
        training_rounding = rho**2 * gram_rounding + SUM_ROUNDING * training
        rows.append((training, training_rounding, test, rounding + SUM_ROUNDING * np.abs(test)))
    return DesignErrors(*map(np.array, zip(*rows, strict=True)))


def _bound_gram_rounding(K: Array) -> float:
    """Return a bound on the norm of the rounding error of `K`, from its trace."""
    return float(100 * EPS * np.trace(K))


def format_population_label(label: str, data: xr.Dataset) -> str:
    """Return `label` with the pool size or the rank that `data` records."""
    if pool := int(data.get("pool_size", 0)):
        return f"{label} (pool of {pool:,})"
    if data.attrs["kernel"] != "power-law":
        return label
    rank = float(data["rank"])
    return f"{label} (all terms)" if math.isinf(rank) else f"{label} (rank {rank:,.0f})"
