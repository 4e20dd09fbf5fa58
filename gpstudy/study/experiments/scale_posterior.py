"""The exact posterior under a model's own priors on `rho` and `sigma`, by quadrature.

Only the priors come from the model. The evidence and the conditional posteriors of f come from
the problem's eigendecomposition.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from scipy import special

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array
from gpstudy.maths.distributions import JointNormal
from gpstudy.maths.problem import TextbookProblem
from gpstudy.maths.spectrum import compute_ridge_filter
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.simulation.graph.density import Density, sum_terms

SCALE_NAMES = ("rho", "sigma")
# The nodes per axis of successive grids. Each count is odd, so every other node forms a grid too.
_NODE_COUNTS = (49, 97, 193)
_INITIAL_HALF_WIDTH = 12.0
_MAX_BOX_UPDATES = 30
# A node whose log density is this far below the maximum has no effect on the moments.
_NEGLIGIBLE_LOG_DENSITY = 20.0
# The allowed relative change in the posterior's mass when the grid's step doubles.
_MASS_TOLERANCE = 1e-3


class QuadratureError(ValueError):
    """The model's priors allow no quadrature. The message is a sentence for a check's note."""


class _Nodes(NamedTuple):
    """Unconstrained `points`, one per row, with their scales and unnormalised log posterior."""

    points: Array
    rho: Array
    sigma: Array
    log_density: Array


def find_scale_variables(model: pm.Model) -> Graphs:
    """Return the free variables that the model's `rho` and `sigma` depend on, if it has any."""
    return _find_free_ancestors(model, [model[n] for n in SCALE_NAMES if n in model.named_vars])


def _find_free_ancestors(model: pm.Model, outputs: Graphs) -> Graphs:
    variables = set(ancestors(outputs))
    return [rv for rv in model.free_RVs if rv in variables]


class _LogPosterior:
    """The log posterior of the free `variables`. A scale that the model lacks is the problem's."""

    def __init__(self, model: pm.Model, variables: Graphs, problem: TextbookProblem) -> None:
        scales = [
            model[name] if name in model.named_vars else pt.constant(np.float64(value))
            for name, value in zip(SCALE_NAMES, (problem.rho, problem.sigma), strict=True)
        ]
        if len(variables) > 2 or any(x.ndim for x in [*variables, *scales]):
            raise QuadratureError(
                "Quadrature needs rho and sigma to be scalar functions of at most two scalar "
                f"variables, and they depend on {', '.join(str(rv.name) for rv in variables)}."
            )
        self.density = density = Density(model, variables, observed=[])
        potentials = [
            potential
            for potential in model.potentials
            if set(_find_free_ancestors(model, [potential])) <= set(variables)
        ]
        log_prior = sum_terms([*density.prior_terms, *density.replace_variables(potentials)])
        self._batch = Batch([log_prior, *density.replace_variables(scales)], density.values)
        self._mu = problem.spectrum.values
        self._squares = np.square(problem.require_y() @ problem.spectrum.vectors)

    def evaluate_grid(self, low: Array, high: Array, node_count: int) -> _Nodes:
        """Return the nodes of a regular grid over the box from `low` to `high`, in C order."""
        axes = np.meshgrid(*np.linspace(low, high, node_count).T, indexing="ij")
        points = np.column_stack([axis.ravel() for axis in axes])
        log_prior, rho, sigma = self._batch(len(points), self.density.split(points))
        log_density = np.array(log_prior, float)
        with np.errstate(all="ignore"):
            for rows in split_into_blocks(len(points), len(self._mu)):
                variances = rho[rows, None] ** 2 * self._mu + sigma[rows, None] ** 2
                log_density[rows] -= (np.log(variances) + self._squares / variances).sum(axis=1) / 2
        return _Nodes(points, rho, sigma, np.where(np.isfinite(log_density), log_density, -np.inf))


def _select_significant(nodes: _Nodes) -> _Nodes:
    is_significant = nodes.log_density >= nodes.log_density.max() - _NEGLIGIBLE_LOG_DENSITY
    return _Nodes(*(array[is_significant] for array in nodes))


def _find_box(log_posterior: _LogPosterior) -> tuple[Array, Array]:
    """Return the corners of a box that holds the posterior, and is at most twice as wide."""
    start, node_count = log_posterior.density.flat_start, _NODE_COUNTS[0]
    low, high = start - _INITIAL_HALF_WIDTH, start + _INITIAL_HALF_WIDTH
    for _ in range(_MAX_BOX_UPDATES):
        points = _select_significant(log_posterior.evaluate_grid(low, high, node_count)).points
        first, last, width = points.min(axis=0), points.max(axis=0), high - low
        step = width / (node_count - 1)
        is_cut_below, is_cut_above = first <= low, last >= high
        low = first - np.where(is_cut_below, width / 2, step)
        high = last + np.where(is_cut_above, width / 2, step)
        if not (is_cut_below | is_cut_above | (high - low < width / 2)).any():
            return low, high
    raise QuadratureError("The posterior of rho and sigma has no bounded range for quadrature.")


def _integrate(log_posterior: _LogPosterior) -> _Nodes:
    """Return the significant nodes of the coarsest grid on which the trapezoid rule converges."""
    low, high = _find_box(log_posterior)
    for node_count in _NODE_COUNTS:
        nodes = log_posterior.evaluate_grid(low, high, node_count)
        weights = special.softmax(nodes.log_density).reshape([node_count] * len(low))
        coarse_mass = weights[(slice(None, None, 2),) * len(low)].sum() * 2 ** len(low)
        if abs(coarse_mass - 1) < _MASS_TOLERANCE:
            return _select_significant(nodes)
    raise QuadratureError("Quadrature over the posterior of rho and sigma did not converge.")


@dataclass(frozen=True)
class ScalePosterior:
    """The posterior of (ρ, σ) as weighted nodes, and the posterior of f averaged over them.

    Attributes
    ----------
    modal_problem : Problem
        The problem at the scales of the node with the largest weight.
    modal_values : list of arrays
        The unconstrained value of each free variable at that node.
    """

    modal_problem: TextbookProblem
    modal_values: list[Array]
    weights: Array
    rho: Array
    lam: Array

    @classmethod
    def from_model(
        cls, model: pm.Model, variables: Graphs, problem: TextbookProblem
    ) -> "ScalePosterior":
        """Integrate over the result of `find_scale_variables`, or raise `QuadratureError`."""
        nodes = _integrate(_LogPosterior(model, variables, problem))
        index = int(nodes.log_density.argmax())
        return cls(
            problem.replace(rho=abs(float(nodes.rho[index])), sigma=abs(float(nodes.sigma[index]))),
            [np.asarray(value) for value in nodes.points[index]],
            special.softmax(nodes.log_density),
            nodes.rho,
            (nodes.sigma / nodes.rho) ** 2,
        )

    def compute_moments(self, X_test: Array | None = None) -> JointNormal:
        """Return the mean and covariance of f at `X_test`, or at the training inputs for None.

        The covariance is the mean conditional covariance plus that of the conditional means.
        """
        problem, mu = self.modal_problem, self.modal_problem.spectrum.values
        U, weights = problem.spectrum.vectors, self.weights
        inverse = compute_ridge_filter(mu, self.lam).inverse
        cross = U * mu if X_test is None else problem.gram(X_test, problem.X) @ U
        means = (inverse * (problem.require_y() @ U)) @ cross.T
        mean = weights @ means
        deviations = (means - mean).T * np.sqrt(weights)
        if X_test is None:
            variances = mu * ((weights * self.rho**2 * self.lam) @ inverse)
            return JointNormal.from_loadings(mean, np.hstack([U * np.sqrt(variances), deviations]))
        explained = (cross * ((weights * self.rho**2) @ inverse)) @ cross.T
        conditional = (weights @ self.rho**2) * problem.gram(X_test) - explained
        return JointNormal.from_covariance(mean, conditional + deviations @ deviations.T)
