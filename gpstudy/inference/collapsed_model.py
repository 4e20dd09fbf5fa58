"""The graphs of a latent Gaussian model, as a `LatentProblem` at each value of θ."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np
import pymc as pm
from pytensor.graph import Variable, rewrite_graph
from pytensor.graph.replace import clone_replace
from pytensor.tensor import TensorVariable

from gpstudy.core.validation import Array
from gpstudy.inference.collapsed_density import CollapsedDensity
from gpstudy.inference.conditional import LatentGraphs
from gpstudy.inference.fixed_basis import compress_normal_term
from gpstudy.inference.laplace import LatentProblem, Likelihood
from gpstudy.inference.quadratic import DIFFERENCE_STEP, NotGaussianError
from gpstudy.inference.structure import compute_degrees, find_predictor
from gpstudy.simulation.graph.batches import wrap_evaluation_errors
from gpstudy.simulation.graph.density import (
    build_flat_gradient,
    flatten_arrays,
    split_rows,
    sum_terms,
)
from gpstudy.simulation.graph.hoisting import find_invariants
from gpstudy.simulation.graph.numpy_function import NumpyFunction

# Each evaluation factorizes a dense precision, and forms a Jacobian of rows × latent values.
MAX_LATENT_SIZE = 2000
MAX_JACOBIAN_CELLS = 10_000_000


class CollapsedModel:
    """Raises `NotGaussianError` if the model is too large, or a likelihood does not factorize.

    z is measured from `origin`, PyMC's initial point. The graphs are evaluated with two batch
    axes: the first over values of θ, and the second over values of z or η.

    Attributes
    ----------
    row_count : int
        The length of η, which does not grow with n for normal data on a fixed basis.
    """

    def __init__(self, graphs: LatentGraphs) -> None:
        self._graphs, self._start = graphs, graphs.hyperparameters | graphs.latent
        self.origin = flatten_arrays(list(graphs.latent.values()))
        _require_at_most("latent values", len(self.origin), MAX_LATENT_SIZE)
        quadratic, self._terms = [graphs.log_hyperprior, graphs.log_prior], list[_RowTerm]()
        likelihoods = [self._build_logp(rv, data) for rv, data in graphs.observed.items()]
        for logp in [*likelihoods, *graphs.data_potentials]:
            degree = compute_degrees([logp], dict.fromkeys(graphs.latent, 1)).get(logp, 0)
            predictor = find_predictor(logp, graphs.latent)
            term = None if predictor is None else _RowTerm(logp, predictor, degree <= 2, graphs)
            if term is not None and term.is_separable():
                self._terms.append(term)
            elif degree <= 2:
                quadratic.append(logp)
            else:
                raise NotGaussianError("its likelihood does not factorize over a linear predictor")
        self.row_count = sum(term.template.size for term in self._terms)
        _require_at_most("Jacobian entries", self.row_count * len(self.origin), MAX_JACOBIAN_CELLS)

        logp, latent = sum_terms(quadratic), list(graphs.latent)
        self._outputs = [
            logp,
            build_flat_gradient(logp, latent),
            *(x.predictor for x in self._terms),
        ]
        # The derivatives of affine outputs are their differences along each axis of z.
        points = self.origin + DIFFERENCE_STEP * np.eye(len(self.origin) + 1, len(self.origin), -1)
        # One function computes all that depends on θ, so that a Cholesky factor is computed once.
        invariants = [x for term in self._terms for x in term.invariants]
        function = NumpyFunction(list(graphs.hyperparameters), self._outputs + invariants, latent)
        stacks = split_rows(points, list(graphs.latent.values()))
        with wrap_evaluation_errors():
            self._evaluate = function.bind(*(stack[None] for stack in stacks))

    def _build_logp(self, rv: TensorVariable, data: Array) -> TensorVariable:
        if type(rv.owner.op) is pm.Normal.rv_type:
            mu, sigma = rv.owner.op.dist_params(rv.owner)
            if (logp := compress_normal_term(mu, sigma, data, self._start)) is not None:
                return logp
        return cast(TensorVariable, pm.logp(rv, data, warn_rvs=False))

    def build_density(self) -> CollapsedDensity:
        start = flatten_arrays(list(self._graphs.hyperparameters.values()))
        varying = compute_degrees(self._outputs, dict.fromkeys(self._graphs.hyperparameters, 1))
        sizes = compute_array_sizes(varying, self._start)
        cell_count = max([len(self.origin) * max(len(self.origin), self.row_count), *sizes])
        return CollapsedDensity(self.build_problem, start, cell_count, is_threaded=True)

    def build_problem(self, points: Array) -> LatentProblem:
        """Return the problem at rows of θ. Raises `ModelEvaluationError` if the graph raises."""
        stacks = split_rows(points, list(self._graphs.hyperparameters.values()))
        with wrap_evaluation_errors():
            results = iter(self._evaluate(*(stack[:, None] for stack in stacks)))
        logp, gradients, *predictors = (
            _flatten_core(next(results), x.ndim, len(self.origin) + 1) for x in self._outputs
        )
        gradient, hessian = _compute_differences(gradients)
        offset, jacobian = _compute_differences(_join_rows(predictors, gradients.shape[:2]))
        likelihoods = [term.bind([next(results) for _ in term.invariants]) for term in self._terms]
        likelihood = _join_likelihoods(likelihoods, [term.template.size for term in self._terms])
        return LatentProblem(logp[:, 0, 0], gradient, -hessian, offset, jacobian, likelihood)


def compute_array_sizes(
    variables: Iterable[Variable], start: dict[TensorVariable, Array]
) -> list[int]:
    """Return the size of each vector or matrix among `variables`, at the inputs `start`."""
    shapes = [x.shape for x in variables if isinstance(x, TensorVariable) and x.ndim]
    with wrap_evaluation_errors():
        return [math.prod(map(int, x)) for x in NumpyFunction(list(start), shapes)(*start.values())]


class _RowTerm:
    """One likelihood's `logp` as a function of its `predictor`, which is affine in z."""

    def __init__(
        self,
        logp: TensorVariable,
        predictor: TensorVariable,
        is_quadratic: bool,
        graphs: LatentGraphs,
    ) -> None:
        self.predictor, self._is_quadratic, self._graphs = predictor, is_quadratic, graphs
        start = graphs.hyperparameters | graphs.latent
        with wrap_evaluation_errors():
            (self.template,) = NumpyFunction(list(start), [predictor])(*start.values())
        # A static shape spares each call the checks of its lengths.
        row_values = predictor.type.clone(shape=self.template.shape)()
        replaced = clone_replace([logp.sum()], [(predictor, row_values)], rebuild_strict=False)
        stabilize = (lambda graph: graph) if is_quadratic else _stabilize
        total = stabilize(cast(TensorVariable, replaced[0]))
        slopes = stabilize(build_flat_gradient(total, [row_values]))
        self.invariants = find_invariants([total, slopes], [row_values])
        self._functions = [
            NumpyFunction([row_values], [x], self.invariants) for x in (total, slopes)
        ]

    def bind(self, invariants: Sequence[Array]) -> Likelihood:
        """Return the likelihood for the values of `self.invariants`, which depend only on θ."""
        compute_logp, compute_slopes = (function.bind(*invariants) for function in self._functions)

        def call(function: Callable[[Array], list[Array]], ndim: int, rows: Array) -> Array:
            with wrap_evaluation_errors():
                (result,) = function(rows.reshape(*rows.shape[:2], *self.template.shape))
            return _flatten_core(result, ndim, rows.shape[1])

        return Likelihood(
            lambda rows: call(compute_logp, 0, rows)[..., 0],
            lambda rows: call(compute_slopes, 1, rows),
            self._is_quadratic,
        )

    def is_separable(self) -> bool:
        """Return whether a change to some entries of η leaves the other entries' slopes alone."""
        rng = np.random.default_rng(0)
        # A correlation may start at zero.
        values = [x + 0.1 * rng.random(x.shape) for x in self._graphs.hyperparameters.values()]
        with wrap_evaluation_errors():
            function = NumpyFunction(
                [*self._graphs.hyperparameters, *self._graphs.latent], self.invariants
            )
            invariants = function(*values, *self._graphs.latent.values())
        center = self.template.ravel() + 0.1 * rng.random(self.template.size)
        is_shifted = rng.random((16, len(center))) < 0.5
        rows = np.vstack([center, center + 0.1 * is_shifted])
        before, *after = self.bind(invariants).compute_slopes(rows[None])[0]
        with np.errstate(all="ignore"):
            return not (np.abs(after - before) > 1e-9 * np.abs(before))[~is_shifted].any()


def _stabilize(graph: TensorVariable) -> TensorVariable:
    """Apply the rewrites with which PyMC keeps log(sigmoid(η)) and its gradient finite."""
    return cast(TensorVariable, rewrite_graph(graph, ("canonicalize", "stabilize"), clone=True))


def _join_likelihoods(likelihoods: list[Likelihood], sizes: list[int]) -> Likelihood:
    def split_terms(rows: Array) -> list[tuple[Likelihood, Array]]:
        return list(zip(likelihoods, np.split(rows, np.cumsum(sizes), axis=2), strict=False))

    def compute_logp(rows: Array) -> Array:
        terms = [likelihood.compute_logp(part) for likelihood, part in split_terms(rows)]
        return sum(terms, np.zeros(rows.shape[:2]))

    def compute_slopes(rows: Array) -> Array:
        slopes = [likelihood.compute_slopes(part) for likelihood, part in split_terms(rows)]
        return _join_rows(slopes, rows.shape[:2])

    return Likelihood(compute_logp, compute_slopes, all(x.is_quadratic for x in likelihoods))


def _join_rows(parts: list[Array], batch_shape: tuple[int, ...]) -> Array:
    """Concatenate along the last axis, and broadcast the other two."""
    if len(parts) == 1:
        return parts[0]
    shape = np.broadcast_shapes(batch_shape, *(part.shape[:2] for part in parts))
    columns = [np.broadcast_to(part, (*shape, part.shape[2])) for part in parts]
    return np.concatenate([np.empty((*shape, 0)), *columns], axis=2)


def _flatten_core(value: Array, ndim: int, point_count: int) -> Array:
    """Return a result whose last `ndim` axes are one value, with shape (block, points, size)."""
    value = np.asarray(value)
    batch, core = value.shape[: value.ndim - ndim] or (1, 1), value.shape[value.ndim - ndim :]
    flat = value.reshape(*batch, np.prod(core, dtype=int))
    return np.broadcast_to(flat, (batch[0], point_count, flat.shape[2]))


def _compute_differences(values: Array) -> tuple[Array, Array]:
    """Return an affine function's value at the origin, and its derivative along each axis."""
    derivatives = values[:, 1:] - values[:, :1]
    derivatives *= 1 / DIFFERENCE_STEP
    return values[:, 0], derivatives


def _require_at_most(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise NotGaussianError(f"it has {count:,} {name}, and the limit is {limit:,}")
