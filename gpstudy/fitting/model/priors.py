"""The priors of the hyperparameters, with their gradient and curvature."""

import numpy as np

from gpstudy.core.validation import Array
from gpstudy.fitting.model.likelihood import LogParameters

# The Student-t priors on the logarithms of the hyperparameters.
_DEGREES_OF_FREEDOM = 4
# Of a lengthscale around the common lengthscale, and of that around the typical row distance.
_LENGTH_SCALE = 0.7
_COMMON_LENGTH_SCALE = 1.0
# Of each feature and noise variance around the kernel's variance.
_VARIANCE_SCALE = 2.0


def compute_typical_log_length(count: int) -> float:
    """Return the log of the RMS distance between two rows of `count` standardised inputs."""
    return float(np.log(2 * max(count, 1)) / 2)


def compute_prior_penalty(log_params: LogParameters) -> tuple[float, LogParameters]:
    """Return the negative log prior density of `log_params`, and its gradient."""
    typical = compute_typical_log_length(len(log_params.lengths))
    location, scale = typical, _COMMON_LENGTH_SCALE
    if log_params.common_length.size:
        location, scale = log_params.common_length.item(), _LENGTH_SCALE
    lengths, length_gradient = _compute_t_penalty(log_params.lengths - location, scale)
    common, common_gradient = _compute_t_penalty(
        log_params.common_length - typical, _COMMON_LENGTH_SCALE
    )
    weights, weight_gradient = _compute_t_penalty(log_params.weights, _VARIANCE_SCALE)
    row_noise, row_gradient = _compute_t_penalty(log_params.row_noise, _VARIANCE_SCALE)
    shared_noise, shared_gradient = _compute_t_penalty(log_params.shared_noise, _VARIANCE_SCALE)
    gradient = LogParameters(
        lengths=length_gradient,
        common_length=common_gradient - length_gradient.sum(),
        weights=weight_gradient,
        row_noise=row_gradient,
        shared_noise=shared_gradient,
        rho=np.zeros_like(log_params.rho),
    )
    return lengths + common + weights + row_noise + shared_noise, gradient


def compute_prior_curvature(log_params: LogParameters) -> Array:
    """Return a positive semi-definite approximation to the Hessian of `compute_prior_penalty`."""
    sizes = [len(field) for field in log_params]
    # Each field holds the rows of the identity matrix that select it from θ.
    identity = LogParameters(*np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1]))
    length_scale = _LENGTH_SCALE if log_params.common_length.size else _COMMON_LENGTH_SCALE
    variances = np.vstack([identity.weights, identity.row_noise, identity.shared_noise])
    offsets = np.vstack(
        [
            (identity.lengths - identity.common_length.sum(axis=0)) / length_scale,
            identity.common_length / _COMMON_LENGTH_SCALE,
            variances / _VARIANCE_SCALE,
        ]
    )
    # The weights of iteratively reweighted least squares, which fall in the tails of a t density.
    standardised = offsets @ np.concatenate(log_params)
    weights = (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + standardised**2)
    return np.asarray(offsets.T * weights @ offsets)


def _compute_t_penalty(offset: Array, scale: float) -> tuple[float, Array]:
    """Return the negative log Student-t density of `offset`, up to a constant, and its gradient."""
    width = _DEGREES_OF_FREEDOM * scale**2
    power = (_DEGREES_OF_FREEDOM + 1) / 2
    value = power * np.log1p(offset**2 / width).sum()
    return float(value), 2 * power * offset / (width + offset**2)
