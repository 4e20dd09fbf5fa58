"""Means and kernels that are known only at a model's inputs."""

import numpy as np

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array
from gpstudy.maths.problem import Mean


class LookupTable:
    """Values that are known only at the inputs X: a mean per row, or a kernel's matrix."""

    def __init__(self, X: Array, values: Array) -> None:
        self._X, self._values = X, values
        self._row_indices = {row.tobytes(): index for index, row in enumerate(X)}

    def __call__(self, *inputs: Array) -> Array:
        # Repeated inputs may have different values, as with a covariate that is not in X.
        if all(np.array_equal(X, self._X) for X in inputs):
            return self._values.copy()
        try:
            rows = [[self._row_indices[row.tobytes()] for row in X] for X in inputs]
        except KeyError:
            raise InputError(
                "a function from `describe` is known only at the model's inputs"
            ) from None
        return np.asarray(self._values[np.ix_(*rows)])

    def __repr__(self) -> str:
        return "the model's own"


def build_mean_function(X: Array, mean: Array, scale: float) -> Mean:
    """Return `mean` as a constant or a plane if it is one, to rounding, or else as a table."""
    precision = 1e-7 * (scale + np.abs(mean).max())
    if np.ptp(mean) <= precision:
        return float(mean.mean()) if np.abs(mean).max() > precision else 0.0
    center = X.mean(axis=0)
    slopes = np.linalg.lstsq(X - center, mean - mean.mean())[0]
    if (
        len(X) > X.shape[1] + 1
        and np.abs((X - center) @ slopes + mean.mean() - mean).max() <= precision
    ):
        return lambda inputs: (inputs - center) @ slopes + mean.mean()
    return LookupTable(X, mean)
