"""Differentiating a compiled graph, and fitting a Gaussian to a quadratic log density."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import EPS, Array
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.simulation.graph.density import split_rows

# From rows of flat points to one array of flat rows per output.
type BatchFunction = Callable[[Array], list[Array]]

# A finite difference of an affine function is exact, and a large step minimizes rounding error.
DIFFERENCE_STEP = 2.0**60
# From rows of points to the log density, shape (rows,), and its gradient.
type LogDensity = Callable[[Array], tuple[Array, Array]]
# In standard deviations. The large distances detect heavy tails and bounds.
PROBE_DISTANCES = np.array([1.0, 1.0, 3.0, 30.0, 1000.0])[:, None]
NOT_QUADRATIC = "its log density is not quadratic in its free variables"


class CompiledGraph:
    """`outputs` as functions of flat values of `inputs`, at one value of each of `fixed_vars`."""

    def __init__(self, outputs: Graphs, inputs: Graphs, fixed_vars: Graphs) -> None:
        self._batch = Batch(outputs, inputs, fixed_vars)

    def bind(self, fixed_values: Sequence[Array], templates: Sequence[Array]) -> BatchFunction:
        """Return the outputs as a function of flat points, split to the shapes of `templates`."""
        function = self._batch.bind(fixed_values)

        def evaluate(points: Array) -> list[Array]:
            values = function(len(points), split_rows(points, templates), None)
            return [value.reshape(len(points), -1) for value in values]

        return evaluate


def compute_jacobians(evaluate: BatchFunction, start: Array, axes: range) -> list[Array]:
    """Return the derivative of each affine output of `evaluate` along each of `axes`."""
    at_start = evaluate(start[None])
    jacobians = [np.empty((len(axes), value.shape[1])) for value in at_start]
    max_width = max(len(start), *(value.shape[1] for value in at_start))
    for rows in split_into_blocks(len(axes), max_width, 2**21):
        steps = DIFFERENCE_STEP * np.eye(
            rows.stop - rows.start, len(start), axes.start + rows.start
        )
        with np.errstate(all="ignore"):
            outputs = evaluate(start + steps)
            for jacobian, after, before in zip(jacobians, outputs, at_start, strict=True):
                jacobian[rows] = (after - before) / DIFFERENCE_STEP
    return jacobians


class NotGaussianError(Exception):
    """The model is outside the conditions of the exact check. The message says which."""


class DensityEvaluationError(NotGaussianError):
    """The log density cannot be evaluated even at the model's initial point."""


class NonFiniteDensityError(DensityEvaluationError):
    """The log density evaluates without an error, to NaN or an infinity."""


class GaussianFit(NamedTuple):
    """The distribution of mode + root @ z for standard normal z. A 1-D `root` is a diagonal.

    `log_mass` is the log of the density's integral, and `rounding` the relative error to expect.
    """

    mode: Array
    root: Array
    log_mass: float
    rounding: float

    def compute_loadings(self, jacobian: Array) -> Array:
        return jacobian * self.root if self.root.ndim == 1 else jacobian @ self.root

    def compute_displacements(self, steps: Array) -> Array:
        return steps * self.root if self.root.ndim == 1 else steps @ self.root.T


def is_collinear(gradients: Array) -> bool:
    """Return whether the gradients at three evenly spaced points are affine in the position."""
    with np.errstate(all="ignore"):
        second_difference = np.abs(gradients[0] - 2 * gradients[1] + gradients[2]).max(initial=0)
    return bool(second_difference <= 1e-5 * np.abs(gradients).max(initial=0))


def fit_gaussian(density: LogDensity, start: Array, precision: Array) -> GaussianFit:
    """Fit a Gaussian with `precision`. Raises `NotGaussianError` unless it matches `density`."""
    if not len(start):
        return GaussianFit(start, start, float(density(start[None])[0][0]), 0.0)
    root, condition = compute_covariance_root(precision)
    fit = GaussianFit(start, root, 0.0, min(1e-6 + 100 * EPS * condition, 1e-3))
    mode = start
    for _ in range(3):  # One Newton step is exact; the others remove its rounding error.
        mode = mode + fit.compute_displacements(fit.compute_loadings(density(mode[None])[1]))[0]
    steps = PROBE_DISTANCES * np.random.default_rng(0).standard_normal((5, len(start)))
    logp, gradient = density(np.vstack([mode, mode + fit.compute_displacements(steps)]))
    expected_drop = np.square(steps).sum(axis=1) / 2
    with np.errstate(all="ignore"):
        density_error = np.abs(logp[0] - logp[1:] - expected_drop) / (
            1 + expected_drop + 1e-6 * abs(logp[0])
        )
        gradient_error = np.abs(fit.compute_loadings(gradient[1:]) + steps)
    if not (
        (gradient_error <= fit.rounding * PROBE_DISTANCES).all() and (density_error < 1e-3).all()
    ):
        raise NotGaussianError(NOT_QUADRATIC)
    log_volume = np.log(np.sqrt(2 * np.pi) * (root if root.ndim == 1 else root.diagonal())).sum()
    return GaussianFit(mode, root, float(logp[0] + log_volume), fit.rounding)


def compute_covariance_root(precision: Array) -> tuple[Array, float]:
    """Return R with RRᵀ = precision⁻¹, and the condition number of `precision` at unit diagonal."""
    if not np.isfinite(precision).all():
        raise NotGaussianError(NOT_QUADRATIC)
    if precision.diagonal().min() > 0:
        scale = 1 / np.sqrt(precision.diagonal())
        if np.count_nonzero(precision) == len(precision):
            return scale, 1.0
        scaled = (precision + precision.T) / 2 * scale * scale[:, None]
        factor, failed = linalg.lapack.dpotrf(scaled)
        if not failed:
            reciprocal = linalg.lapack.dpocon(factor, np.abs(scaled).sum(axis=0).max())[0]
            return scale[:, None] * linalg.lapack.dtrtri(factor)[0], 1 / max(reciprocal, EPS)
    raise NotGaussianError("its log density is not a quadratic with one mode")
