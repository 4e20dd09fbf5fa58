"""The coverage probability of a posterior interval under a possibly misspecified model."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array, validate_finite_array, validate_positive


def interval_coverage(
    posterior_sd: ArrayLike, error_sd: ArrayLike, level: float = 0.9, error_mean: ArrayLike = 0.0
) -> Array:
    """Return the probability that f is within t posterior sds s of f̂, for the t of `level`.

    If the error f̂ − f has mean zero and variance e, it is 2Φ(ts/√e) − 1.

    Parameters
    ----------
    posterior_sd, error_sd : number or (m,) array
        s as the fitted model gives it, and the true standard deviation of f̂ − f.
    level : float
        The interval's nominal probability.
    error_mean : number or (m,) array
        The mean of f̂ − f, which is not zero for a fixed truth.

    Examples
    --------
    >>> interval_coverage(posterior_sd=1, error_sd=[1, 2]).round(3)
    array([0.9  , 0.589])
    """
    if validate_positive("level", level) >= 1:
        raise InputError(f"level must be a probability below 1, not {level:g}")
    arguments = {"posterior_sd": posterior_sd, "error_sd": error_sd, "error_mean": error_mean}
    arrays = [validate_finite_array(name, value) for name, value in arguments.items()]
    if max(array.ndim for array in arrays) > 1 or len({a.size for a in arrays} - {1}) > 1:
        raise InputError(
            f"{', '.join(arguments)} must be numbers, or sequences of one length, but have shapes "
            f"{', '.join(str(array.shape) for array in arrays)}"
        )
    model_sd, true_sd, mean = arrays
    if model_sd.min() < 0:
        raise InputError(f"posterior_sd must be non-negative, not {model_sd.min():g}")
    if true_sd.min() <= 0:
        raise InputError(f"error_sd must be positive, not {true_sd.min():g}")
    half_width, shift = special.ndtri((1 + level) / 2) * model_sd, np.abs(mean)
    return np.asarray(
        special.ndtr((half_width - shift) / true_sd) - special.ndtr((-half_width - shift) / true_sd)
    )
