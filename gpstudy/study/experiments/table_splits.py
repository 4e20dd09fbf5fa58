"""The error of KRR on a table's labels, measured on random splits into training and test rows."""

import numpy as np
from scipy import linalg

from gpstudy.core.validation import Array
from gpstudy.maths.distributions import RowIndices

SPLITS_PER_SHUFFLE = 5


def draw_training_rows(row_count: int, n: int, rng: np.random.Generator) -> RowIndices:
    """Return the indices of `SPLITS_PER_SHUFFLE` training sets of `n` rows, one set per row.

    The sets are evenly spaced cyclic windows of one permutation. Each is a uniform random subset,
    and together they test all rows about equally often, which reduces the variance of their mean.
    """
    starts = np.arange(SPLITS_PER_SHUFFLE) * row_count // SPLITS_PER_SHUFFLE
    return np.sort(rng.permutation(row_count)[(starts[:, None] + np.arange(n)) % row_count])


def measure_held_out_errors(
    K: Array, y: Array, lam: float, n: int, shuffle_count: int, rng: np.random.Generator
) -> Array:
    """Return `shuffle_count` independent estimates of the held-out MSE at the training size `n`."""
    shuffles = (draw_training_rows(len(y), n, rng) for _ in range(shuffle_count))
    errors = [[_compute_split_error(K, y, lam, rows) for rows in shuffle] for shuffle in shuffles]
    return np.asarray(np.mean(errors, axis=1))


def _compute_split_error(K: Array, y: Array, lam: float, training_rows: RowIndices) -> float:
    cross = K.take(training_rows, axis=0)
    system = cross.take(training_rows, axis=1)
    system.flat[:: len(system) + 1] += lam
    # The transpose is the same matrix, in the order that LAPACK can overwrite.
    factor = linalg.cho_factor(system.T, lower=True, overwrite_a=True, check_finite=False)
    residuals = linalg.cho_solve(factor, y[training_rows], check_finite=False) @ cross - y
    return float(np.square(np.delete(residuals, training_rows)).mean())
