"""Fisher scoring in a trust region: Newton's method with an estimate of the Hessian, in bounds."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpstudy.core.validation import Array

_MAX_STEPS = 60
# The largest change of a parameter in one step.
_MAX_STEP = 1.5
# Older steps describe a region that the search has left.
_SECANT_COUNT = 3


class Derivatives(NamedTuple):
    """A function of θ, its gradient, and a positive semi-definite estimate of its curvature."""

    value: float
    gradient: Array
    curvature: Array


def run_scoring(
    differentiate: Callable[[Array], Derivatives],
    theta: Array,
    bounds: tuple[Array, Array],
    tolerance: float,
) -> tuple[float, float, Array]:
    """Return the cost at `theta`, and the cost and θ once a step would gain under `tolerance`."""
    theta = np.clip(theta, *bounds)
    current = differentiate(theta)
    first_cost, radius = current.value, _MAX_STEP
    secants = deque[tuple[Array, Array]](maxlen=_SECANT_COUNT)
    for _ in range(_MAX_STEPS):
        cost = current._replace(curvature=_apply_secants(current.curvature, secants))
        step = _compute_step(theta, cost, bounds, radius)
        if -cost.gradient @ step - step @ cost.curvature @ step / 2 < tolerance:
            break
        trial = np.clip(theta + step, *bounds)
        derivatives = differentiate(trial)
        secants.append((trial - theta, derivatives.gradient - current.gradient))
        if derivatives.value < current.value:
            theta, current, radius = trial, derivatives, min(2 * radius, _MAX_STEP)
        else:
            radius = np.abs(step).max() / 3
    return first_cost, current.value, theta


def _apply_secants(curvature: Array, secants: Iterable[tuple[Array, Array]]) -> Array:
    """Return `curvature` after a BFGS update for each step and its change of the gradient.

    The estimate assumes that the model is right. If it is not, plain scoring converges slowly.
    """
    for step, change in secants:
        predicted = curvature @ step
        if step @ change > 0 and step @ predicted > 0:
            curvature = curvature + np.outer(change, change) / (step @ change)
            curvature -= np.outer(predicted, predicted) / (step @ predicted)
    return curvature


def _compute_step(
    theta: Array, cost: Derivatives, bounds: tuple[Array, Array], radius: float
) -> Array:
    """Return the Newton step in the free parameters, damped until none exceeds `radius`."""
    is_free = np.where(cost.gradient > 0, theta > bounds[0], theta < bounds[1])
    values, vectors = np.linalg.eigh(cost.curvature[np.ix_(is_free, is_free)])
    rotated, step, damping = cost.gradient[is_free] @ vectors, np.zeros(len(theta)), 1e-3
    while True:
        step[is_free] = -vectors @ (rotated / (values.clip(0) + damping))
        if not np.abs(step).max(initial=0) > radius:
            return step
        damping *= 2
