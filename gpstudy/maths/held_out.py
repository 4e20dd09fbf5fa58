"""`gs.predict_learning_curve`: the held-out error on a table's own labels, at any training size."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.limits import MAX_DENSE_ROWS, split_into_blocks
from gpstudy.core.threads import limit_threads_if_small
from gpstudy.core.validation import EPS, Array, validate_nonnegative_array, validate_positive_array
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.maths.solvers.spectral import SpectralPath
from gpstudy.maths.spectrum import compute_min_ridge
from gpstudy.maths.theory.curves import solve_effective_ridge

# The limit on sizes × ridges. Each pair costs O(rows²).
MAX_PAIR_COUNT = 100_000


def predict_learning_curve(
    problem: Problem, sizes: ArrayLike, lam: ArrayLike | None = None
) -> xr.Dataset:
    """Predict the mean squared error against y of KRR on n random rows, tested on the others.

    Training on n of M rows acts like training on all of them at a larger ridge Λ, plus variance.
    With R = (K + ΛI)⁻¹, Λ solves n = tr KR + λ tr R, and γ = 1 − (tr R)²/(M tr R²). The error is
    LOO(Λ)(1 − γ)/(1 − γM/n), where LOO is the mean squared leave-one-out error of all M rows.

    This is an approximation with no error bound, except that it is exact at n = M, where it is
    the leave-one-out error. It can miss severalfold on a table with many columns, skewed values or
    little noise. One eigendecomposition serves every size and ridge.

    Parameters
    ----------
    problem : Problem
        With y, and 2 to 12,000 rows. KRR is taken around its mean.
    sizes : int or sequence of int
        The training sizes, from 1 to the number of rows.
    lam : float or sequence of float, optional
        The ridge λ, which is the same at every size. The default is λ*, and 0 is the least-norm
        fit. If K is singular, that fit's error is infinite at n = rank K. If repeated inputs make
        it singular, each size must be below the number of distinct inputs.

    Returns
    -------
    Dataset
        `risk`, which includes the noise in y, and `effective_ridge` Λ. They are over `n`, or over
        (`lam`, `n`) if `lam` is a sequence.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> X, y = load_diabetes(return_X_y=True)
    >>> problem = gs.Problem(X, RBF(0.25), rho=60, sigma=54, y=y, mean=y.mean())
    >>> gs.predict_learning_curve(problem, [50, 100, 400]).risk.values.round(-1)
    array([3420., 3160., 2940.])
    """
    require_problem(problem)
    y = problem.centre_y()
    if not 2 <= problem.n <= MAX_DENSE_ROWS:
        raise InputError(
            f"problem: expected 2 to {MAX_DENSE_ROWS:,} rows, got {problem.n:,}. "
            "For a larger table, pass a random sample of its rows"
        )
    training_sizes = _validate_sizes(sizes, problem.n)
    if lam is None:
        lam = problem.to_textbook("the default of lam").lam
    ridges = validate_nonnegative_array("lam", lam)
    if (pair_count := len(ridges) * len(training_sizes)) > MAX_PAIR_COUNT:
        raise InputError(
            f"sizes and lam: expected at most {MAX_PAIR_COUNT:,} pairs, got {pair_count:,}"
        )
    with limit_threads_if_small(problem.n):
        path = SpectralPath(problem.gram_matrix)
        effective = np.array([_solve_ridges(path, training_sizes, ridge) for ridge in ridges])
        pair_sizes = np.tile(training_sizes, len(ridges))
        risk = _compute_risk(path, y, pair_sizes, effective.ravel()).reshape(effective.shape)
    curves = xr.Dataset(
        {"risk": (("lam", "n"), risk), "effective_ridge": (("lam", "n"), effective)},
        {"lam": ridges, "n": training_sizes},
    )
    return curves if np.ndim(lam) else curves.isel(lam=0)


def _validate_sizes(sizes: ArrayLike, row_count: int) -> Array:
    values = validate_positive_array("sizes", sizes)
    if (invalid := values[(values % 1 != 0) | (values > row_count)]).size:
        raise InputError(
            f"sizes: expected integers from 1 to the problem's {row_count:,} rows, "
            f"got {invalid[0]:g}"
        )
    return values.astype(int)


def _solve_ridges(path: SpectralPath, sizes: Array, lam: float) -> Array:
    """Return Λ at each of `sizes`, or raise `InputError` if the formula is undefined there."""
    mu, rank = path.eigenvalues, path.gram.spectrum.rank
    # n = tr KR + λ tr R is the ridgeless equation of K + λI, whose solution is Λ − λ.
    counts = np.ones(len(mu))
    effective = np.array([lam + solve_effective_ridge(mu + lam, counts, n, 0) for n in sizes])
    min_ridge = compute_min_ridge(mu[0])
    unresolved_sizes = sizes[effective <= min_ridge]
    if not unresolved_sizes.size:
        return effective
    if lam > 0:
        raise InputError(
            f"lam = {lam:.3g} is too small for double precision at n = {unresolved_sizes.min():,}: "
            f"expected a ridge above {min_ridge:.3g}, or smaller sizes"
        )
    try:
        path.require_least_norm()
    except InputError as error:
        raise InputError(f"at n = {unresolved_sizes.min():,}, {error}") from None
    # The formula has a pole at n = rank K, which the error of repeated inputs does not have.
    if sizes.max() >= rank and rank == len(np.unique(path.gram.X, axis=0)) < len(mu):
        raise InputError(
            f"sizes: with lam = 0 and repeated inputs, expected sizes below the {rank:,} "
            f"distinct inputs, got {sizes.max():,}"
        )
    return effective


def _compute_risk(path: SpectralPath, y: Array, sizes: Array, effective_ridges: Array) -> Array:
    """Return LOO(Λ)(1 − γ)/(1 − γM/n) for each pair of a size n and an effective ridge Λ."""
    mu, rank, row_count = path.eigenvalues, path.gram.spectrum.rank, len(y)
    # For a singular K, Λ = 0 is a limit. This ridge balances its truncation and rounding errors.
    is_limit = (effective_ridges == 0) & (rank < row_count)
    ridges = np.where(is_limit, np.sqrt(EPS) * mu[rank - 1], effective_ridges)
    risk = np.empty(len(sizes))
    for pairs in split_into_blocks(len(sizes), row_count):
        leave_one_out = np.square(path.compute_leave_one_out(y, ridges[pairs]).residual).mean(0)
        shrinkage = (mu[-1] + ridges[pairs]) / (mu[:, None] + ridges[pairs])
        gamma = shrinkage.var(axis=0) / np.square(shrinkage).mean(axis=0)
        risk[pairs] = leave_one_out * (1 - gamma) / (1 - gamma * row_count / sizes[pairs]).clip(EPS)
    return np.where(is_limit & (sizes == rank), np.inf, risk)
