"""The shape of a learning curve: from the kernel's spectrum, corrected by the pilot's labels."""

from typing import NamedTuple

import numpy as np

from gpstudy.core.validation import EPS, Array
from gpstudy.fitting.data.rows import Indices
from gpstudy.fitting.model.posterior import Posterior, compute_block_loo
from gpstudy.maths.held_out import predict_learning_curve
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.problem import Problem
from gpstudy.maths.solvers.dense import Cholesky
from gpstudy.maths.solvers.gram import GramMatrix
from gpstudy.maths.solvers.interface import ExactPath
from gpstudy.maths.solvers.selection import select_exact_path
from gpstudy.maths.theory import source_capacity_rates

_MAX_DENSE_ROWS = 2000
_MAX_BLOCKS = 16

# The rates are defined for exponents above 1.
_MIN_EXPONENT = 1.2
# The search grids for β/α, and for the noise level as a multiple of λ.
_EXPONENT_RATIOS = np.geomspace(0.4, 3, 15)
_RIDGE_FACTORS = np.geomspace(1e-2, 1e2, 17)
# A few eigenvalues estimate β poorly, so it changes the rate by at most this factor.
_MAX_RATE_FACTOR = 2.0


class CurveShape(NamedTuple):
    """The MSE at fixed hyperparameters, relative to the pilot's: 1 − f + f × `decay`.

    f is `reducible_fraction`, and `decay` has one value per size.
    """

    reducible_fraction: float
    decay: Array


def estimate_shape(
    posterior: Posterior, X: Array, units: Indices, sizes: Array, mse: float
) -> CurveShape:
    """Return the shape at `sizes`, for a pilot whose measured error on the fitted scale is `mse`.

    `X` and `units` are in random order, and may include rows without targets.
    """
    rows, params = posterior.rows, posterior.params
    own_sizes = [len(rows) // 2, len(rows)]
    errors = compute_expected_errors(
        posterior.kernel,
        X,
        units,
        np.append(sizes, own_sizes),
        posterior.ridge,
        params.shared_noise,
    )
    expected_fraction = float(errors[-1] / (errors[-1] + posterior.lam))
    decay = errors[:-1] / errors[-1]
    # `predict_learning_curve` assumes exchangeable rows with equal noise.
    is_exchangeable = rows.scope == "more rows like these" and rows.noise is None
    if not is_exchangeable or len(rows) > _MAX_DENSE_ROWS or np.ptp(rows.y) == 0:
        return CurveShape(expected_fraction, decay[:-1])

    problem = Problem(rows.X, posterior.kernel, 1, None, posterior.targets)
    half_risk, risk = predict_learning_curve(problem, own_sizes, posterior.lam).risk.values
    alpha, beta = estimate_exponents(problem, posterior.lam)
    # The expected errors assume the prior, under which β = α.
    rate_factor = source_capacity_rates(alpha, beta).best / source_capacity_rates(alpha, alpha).best
    decay = decay ** np.clip(rate_factor, 1 / _MAX_RATE_FACTOR, _MAX_RATE_FACTOR)
    # This fraction reproduces the pilot's own curve at half its size.
    fraction = (half_risk / risk - 1) / max(decay[-1] - 1, EPS)
    max_fraction = max(expected_fraction, 1 - params.rho**2 * posterior.lam / mse)
    return CurveShape(float(np.clip(fraction, 0, max_fraction)), decay[:-1])


def estimate_exponents(problem: Problem, lam: float) -> tuple[float, float]:
    """Return α and β, for eigenvalues μⱼ ∝ j^−α and a truth with squared coefficients ∝ j^−β.

    α is fitted around the effective dimension at `lam`, where further rows have their effect. β/α
    maximises the likelihood of the labels' coefficients, whose variances are Aμⱼ^(β/α) + σ².
    """
    spectrum = problem.gram_matrix.spectrum
    mu = spectrum.values
    last = min(int(np.clip(2 * np.sum(mu / (mu + lam)), 4, problem.n / 2)), spectrum.rank)
    if last < 2:
        return _MIN_EXPONENT, _MIN_EXPONENT
    ranks = np.arange(max(last // 4, 1), last + 1)
    alpha = max(-np.polyfit(np.log(ranks), np.log(mu[ranks - 1]), 1)[0], _MIN_EXPONENT)

    squares = (problem.centre_y() @ spectrum.vectors) ** 2
    signal_ratios = mu / (lam * _RIDGE_FACTORS[:, None])
    variances = signal_ratios ** _EXPONENT_RATIOS[:, None, None] + 1
    # The negative log likelihood per row, at the optimal σ.
    costs = np.log(variances).mean(axis=-1) + np.log((squares / variances).mean(axis=-1))
    ratio = _EXPONENT_RATIOS[costs.min(axis=1).argmin()]
    return float(alpha), float(max(ratio * alpha, _MIN_EXPONENT))


def count_usable_rows(kernel: Kernel, X: Array, units: Indices) -> int:
    """Return how many rows of `X` the curve's shape can use: all, for a series of single rows."""
    if len(np.unique(units)) == len(X):
        return select_exact_path(GramMatrix(kernel, X)).count_affordable_rows(_MAX_DENSE_ROWS)
    return min(len(X), _MAX_DENSE_ROWS)


def shuffle_units(
    kernel: Kernel, X: Array, units: Indices, rng: np.random.Generator
) -> tuple[Array, Indices]:
    """Return the usable rows of `X` and their `units`, with the units in random order."""
    ranks = rng.permutation(units.max() + 1)[units]
    order = np.argsort(ranks, kind="stable")[: count_usable_rows(kernel, X, units)]
    return X[order], units[order]


def compute_expected_errors(
    kernel: Kernel,
    X: Array,
    units: Indices,
    sizes: Array,
    row_noise: float,
    shared_noise: float = 0.0,
) -> Array:
    """Return a GP's expected error e(n) for a new unit at each of `sizes`, in units of ρ².

    `X` and `units` must be in random order. At λ*, eigenlearning gives n = N*(κ) + λ/κ and
    e = κN*(κ), so the exact error at one size is one point on the population's effective dimension
    N*(κ). A spectrum j^−α makes N* a power law in κ, which is extrapolated.
    """
    gram = GramMatrix(kernel, X)
    path = select_exact_path(gram)
    path.require_solvable(row_noise)
    unit_size = min(len(X) / len(np.unique(units)), len(X) / 2)
    halvings = np.arange(int(np.log2(len(X) / unit_size)))[::-1]
    block_sizes = len(X) // 2**halvings
    if len(X) > _MAX_DENSE_ROWS:
        ridge = row_noise + shared_noise
        variances = np.array([_compute_row_variance(path, ridge, m) for m in block_sizes])
    else:
        K = gram.matrix + shared_noise * (units[:, None] == units)
        variances = np.array([_compute_unit_variance(K, row_noise, units, m) for m in block_sizes])
    error = (variances - row_noise - shared_noise).clip(1e-12 * row_noise)
    n = block_sizes - unit_size
    # Shared noise does not average out within a unit, which is the design effect.
    lam = row_noise + unit_size * shared_noise

    log_kappa = np.log((error + lam) / n)
    log_dimension = np.log(error) - log_kappa
    power = 1.0
    if len(n) > 1:
        slope = np.polyfit(log_kappa[-3:], log_dimension[-3:], 1)[0]
        power = float(np.clip(-slope, 0, 1))
    log_steps = np.geomspace(0.05, 120, 400)
    log_dimension = np.append(log_dimension, log_dimension[-1] + power * log_steps)
    log_kappa = np.append(log_kappa, log_kappa[-1] - log_steps)
    log_n = np.logaddexp(log_dimension, np.log(lam) - log_kappa)
    log_error = np.minimum.accumulate(log_kappa + log_dimension)
    return np.asarray(np.exp(np.interp(np.log(sizes), log_n, log_error)))


def _compute_row_variance(path: ExactPath, ridge: float, size: int) -> float:
    """Return `_compute_unit_variance` for units of one row, without a dense matrix."""
    grams = (path.gram.for_inputs(path.gram.X[rows]) for rows in _split_rows(path.gram.n, size))
    solvers = (path.with_gram(gram).factorize(ridge) for gram in grams)
    return float(np.mean([np.mean(1 / solver.compute_inverse_diagonal()) for solver in solvers]))


def _compute_unit_variance(K: Array, ridge: float, units: Indices, size: int) -> float:
    """Return the mean variance of a row given the other units in its block of `size` rows."""
    variances = []
    for rows in _split_rows(len(K), size):
        lower = Cholesky.factorize(K[rows, rows], ridge).invert_matrix(overwrite=True)
        inverse = lower + np.tril(lower, -1).T
        variances.append(compute_block_loo(inverse, np.zeros(size), units[rows]).variance)
    return float(np.mean(variances))


def _split_rows(row_count: int, size: int) -> list[slice]:
    """Return up to `_MAX_BLOCKS` disjoint blocks of exactly `size` rows."""
    starts = range(0, min(row_count - size + 1, _MAX_BLOCKS * size), size)
    return [slice(start, start + size) for start in starts]
