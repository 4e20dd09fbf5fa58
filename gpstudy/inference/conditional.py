"""A latent Gaussian model at fixed hyperparameters."""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.tensor import TensorVariable

from gpstudy.core.limits import require_array_size, require_dense_size
from gpstudy.core.validation import EPS, Array
from gpstudy.inference.quadratic import (
    BatchFunction,
    CompiledGraph,
    GaussianFit,
    NotGaussianError,
    compute_jacobians,
    fit_gaussian,
)
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.simulation.graph.density import (
    build_flat_gradient,
    flatten_arrays,
)


class LatentGraphs(NamedTuple):
    """The graphs of a latent Gaussian model, on the unconstrained values of θ and z.

    Attributes
    ----------
    hyperparameters, latent : dict
        The inputs, with their initial values.
    log_hyperprior, log_prior : graph
        log p(θ), and log p(z | θ) plus the Potentials that hold no data.
    observed : dict
        Each observed random variable, with its data.
    latent_slices : dict
        The entries of z that belong to each variable, by name.
    parameters : dict
        The parameters of each likelihood, by name.
    """

    hyperparameters: dict[TensorVariable, Array]
    latent: dict[TensorVariable, Array]
    log_hyperprior: TensorVariable
    log_prior: TensorVariable
    predictors: Graphs
    observed: dict[TensorVariable, Array]
    data_potentials: Graphs
    latent_slices: dict[str, slice]
    parameters: dict[str, dict[str, TensorVariable]]


class Conditioner:
    """Compiles `graphs` once, for all values of the hyperparameters."""

    def __init__(self, graphs: LatentGraphs) -> None:
        self.graphs, self._predictors = graphs, graphs.predictors
        self._start = graphs.hyperparameters | graphs.latent
        self._fixed_values, self._latent_values = list(graphs.hyperparameters), list(graphs.latent)
        self._latent_start = list(graphs.latent.values())

    @cached_property
    def _predictor_templates(self) -> list[Array]:
        """An array with the shape of each predictor."""
        if not self._predictors:
            return []
        shapes = Batch([x.shape for x in self._predictors], fixed=list(self._start))
        return [np.zeros(stack[0]) for stack in shapes(1, fixed=list(self._start.values()))]

    @cached_property
    def _latent_graph(self) -> CompiledGraph:
        log_prior = self.graphs.log_prior
        outputs = [log_prior, build_flat_gradient(log_prior, self._latent_values)]
        return CompiledGraph([*outputs, *self._predictors], self._latent_values, self._fixed_values)

    @cached_property
    def _likelihood_graph(self) -> CompiledGraph:
        """The log likelihood's terms and its gradient, as functions of the predictors."""
        observed = self.graphs.observed
        inputs, graphs = self._replace_predictors([*observed, *self.graphs.data_potentials])
        terms = [
            cast(TensorVariable, pm.logp(rv, data, warn_rvs=False))
            for rv, data in zip(graphs, observed.values(), strict=False)
        ]
        terms += graphs[len(observed) :]
        logp = pt.concatenate([pt.zeros(0), *(x.ravel() for x in terms)])
        return CompiledGraph([logp, build_flat_gradient(logp.sum(), inputs)], inputs, self._inputs)

    @cached_property
    def _parameter_graph(self) -> CompiledGraph:
        parameters = [graph for x in self.graphs.parameters.values() for graph in x.values()]
        inputs, outputs = self._replace_predictors(parameters)
        return CompiledGraph(outputs, inputs, self._inputs)

    @property
    def _inputs(self) -> Graphs:
        # A likelihood's shape may still refer to the latent values.
        return [*self._fixed_values, *self._latent_values]

    def _replace_predictors(self, graphs: Graphs) -> tuple[Graphs, Graphs]:
        """Return an input for each predictor, and `graphs` as functions of those inputs."""
        inputs = [predictor.type() for predictor in self._predictors]
        replacements = list(zip(self._predictors, inputs, strict=True))
        return inputs, cast(Graphs, clone_replace(list(graphs), replacements))


class ConditionalModel:
    """The model at fixed hyperparameters, where η = offset + jacobian @ w for standard normal w.

    η joins the flattened predictors of all likelihoods.

    Attributes
    ----------
    offset : (rows,) array
    jacobian : (rows, latent size) array
        jacobian @ jacobian.T is the prior covariance of η.
    latent_prior : GaussianFit
        The map from w to the latent values z.
    """

    def __init__(self, model: Conditioner, fixed_values: list[Array]) -> None:
        self._model, self._fixed_values = model, fixed_values
        start = flatten_arrays(model._latent_start)
        self.offset, self.jacobian = np.empty(0), np.empty((0, 0))
        self.latent_prior = GaussianFit(start, start, 0.0, 0.0)
        if not model.graphs.latent:
            return
        require_dense_size(len(start) // 2, "the model")
        self._evaluate = model._latent_graph.bind(fixed_values, model._latent_start)
        require_array_size(len(start) * len(self._compute_predictor(start)), "the model")
        _, hessian, *jacobians = compute_jacobians(self._evaluate, start, range(len(start)))
        self.latent_prior = fit = fit_gaussian(self._compute_log_prior, start, -hessian)
        self.offset = self._compute_predictor(fit.mode)
        self.jacobian = fit.compute_loadings(np.hstack([np.empty((len(start), 0)), *jacobians]).T)
        self._confirm_affine_predictor()

    def _compute_log_prior(self, points: Array) -> tuple[Array, Array]:
        logp, gradient, *_ = self._evaluate(points)
        return logp[:, 0], gradient

    def _compute_predictor(self, latent: Array) -> Array:
        return flatten_arrays(self._evaluate(latent[None])[2:])

    def _confirm_affine_predictor(self) -> None:
        fit = self.latent_prior
        step = np.random.default_rng(0).standard_normal(len(fit.mode))
        actual = self._compute_predictor(fit.mode + fit.compute_displacements(step))
        expected = self.jacobian @ step
        max_error = fit.rounding * np.abs(expected).max(initial=0)
        max_error += 1e3 * EPS * np.abs(actual).max(initial=0)
        if not (np.abs(actual - self.offset - expected) <= max_error).all():
            raise NotGaussianError("its predictor is not a finite affine function of z")

    @property
    def jacobians(self) -> dict[str, Array]:
        """The columns of `jacobian`, by latent variable."""
        slices = self._model.graphs.latent_slices
        return {name: self.jacobian[:, slices[name]] for name in reversed(slices)}

    def compute_log_likelihood(self, predictors: Array) -> Array:
        """Return the terms of log p(y | η), for each row η of `predictors`."""
        return self._evaluate_likelihood(predictors)[0]

    def compute_parameters(self, predictor: Array) -> dict[str, dict[str, Array]]:
        """Return the flattened parameters of each likelihood at η = `predictor`, by name."""
        values = iter(self._bind(self._model._parameter_graph)(predictor[None]))
        return {
            likelihood: {name: next(values)[0] for name in names}
            for likelihood, names in self._model.graphs.parameters.items()
        }

    @cached_property
    def _evaluate_likelihood(self) -> BatchFunction:
        return self._bind(self._model._likelihood_graph)

    def _bind(self, graph: CompiledGraph) -> BatchFunction:
        model = self._model
        return graph.bind([*self._fixed_values, *model._latent_start], model._predictor_templates)
