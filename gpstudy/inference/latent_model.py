"""`LatentGaussianModel`: a model's hyperparameters, latent variables, predictor and likelihood."""

import copy
import inspect
from collections.abc import Collection
from functools import cached_property, reduce
from typing import NamedTuple, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from gpstudy.core.validation import Array
from gpstudy.inference.conditional import ConditionalModel, Conditioner, LatentGraphs
from gpstudy.inference.hyperparameters import HyperparameterPrior
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.structure import (
    Degrees,
    compute_degrees,
    find_predictor,
    select_latent_values,
)
from gpstudy.inference.terms import (
    build_slices,
    find_free_ancestors,
    is_normal,
    iter_data_arrays,
    list_likelihood_potentials,
    list_likelihood_variables,
    list_prior_potentials,
    read_observed_data,
)
from gpstudy.simulation.graph.batches import Graphs
from gpstudy.simulation.graph.density import (
    Density,
    convert_to_tensor,
    find_informed_variables,
    sum_terms,
)


class Likelihood(NamedTuple):
    """One observed variable, or a Potential that holds data.

    Attributes
    ----------
    family : str
        PyMC's class, such as "Poisson" or "MvNormal", or "Potential".
    parameters : dict
        Graphs of the parameters, by their names in the family's `logp`.
    data : array or None
        None for a Potential.
    predictor : graph or None
        The affine function of the latent variables that the parameters depend on, if any.
    """

    name: str
    family: str
    parameters: dict[str, TensorVariable]
    data: Array | None
    predictor: TensorVariable | None


class LikelihoodTerms(NamedTuple):
    """The `terms` of log p(y | θ, z), with an input for each array of `data`."""

    terms: Graphs
    data: dict[TensorVariable, Array]


class LatentGaussianModel:
    """A model whose likelihood depends on Gaussian variables z only through η = b(θ) + J(θ)z.

    A model that integrates its GP out, as `gp.Marginal` does, may have no latent variable.

    Parameters
    ----------
    fixed : names
        Free variables that are hyperparameters even if they are Gaussian.
    outputs : graphs
        Variables of the model that must be affine in z, unless they are drawn given z.
    prior_only : bool
        Whether to omit the likelihood, and the variables that `outputs` do not depend on.

    Attributes
    ----------
    density : Density
    values, prior_terms : dict
        By name, the unconstrained value and the log prior of each variable of θ and z.
    start : dict
        The initial array of each of `values`.
    potentials, data_potentials : graphs
        The Potentials that belong to the prior, and to the likelihood.
    """

    def __init__(
        self,
        model: pm.Model,
        fixed: Collection[str] = (),
        outputs: Graphs = (),
        prior_only: bool = False,
    ) -> None:
        self.model, self.fixed = model, list(fixed)
        free = _list_free_variables(model, [model[name] for name in fixed], outputs, prior_only)
        names = [str(rv.name) for rv in free]

        def select_determined(graphs: Graphs) -> Graphs:
            return [x for x in graphs if set(find_free_ancestors(model, [x])) <= set(free)]

        self.outputs = select_determined(outputs)
        self._observed_rvs = [] if prior_only else model.observed_RVs
        self._data_potentials = [] if prior_only else list_likelihood_potentials(model)
        self._data = [] if prior_only else read_observed_data(model)
        inputs = [x for rv in model.basic_RVs for x in rv.owner.inputs]
        parents = set(ancestors([*inputs, *model.potentials, *outputs]))
        # Deriving a log density rewrites its whole graph, which most likelihoods do not need.
        self._derived_rvs = [
            rv
            for rv, data in zip(self._observed_rvs, self._data, strict=True)
            if not _is_partly_observed(rv) and (rv in parents or not _has_direct_logp(rv, data))
        ]
        self.density = density = Density(model, free, self._derived_rvs)
        self.values = dict(zip(names, density.values, strict=True))
        self.start = dict(zip(density.values, density.start, strict=True))
        self.prior_terms = dict(zip(names, self._insert_data(density.prior_terms), strict=True))
        self.potentials = self._replace_variables(select_determined(list_prior_potentials(model)))
        self.data_potentials = self._replace_variables(self._data_potentials)

    def fix_variables(self, names: Collection[str]) -> "LatentGaussianModel":
        """Return this model with the latent variables `names` as further hyperparameters."""
        result = copy.copy(self)
        result.fixed = [*self.fixed, *names]
        for cached_name in vars(self).keys() & vars(type(self)).keys():
            delattr(result, cached_name)
        return result

    def _replace_variables(self, graphs: Graphs) -> Graphs:
        return self._insert_data(self.density.replace_variables(graphs))

    def _insert_data(self, graphs: Graphs) -> Graphs:
        """Return `graphs` with constants for any observed variables that they depend on."""
        data = dict(zip(self.density.observed, self.density.data, strict=True))
        constants = [(x, pt.constant(data[x])) for x in data.keys() & set(ancestors(graphs))]
        return cast(Graphs, graph_replace(graphs, constants)) if constants else graphs

    @cached_property
    def _observed(self) -> dict[TensorVariable, Array]:
        """Each observed variable as a function of `values`, with its data."""
        return dict(zip(self._insert_data(self._observed_graphs), self._data, strict=True))

    @cached_property
    def _observed_graphs(self) -> Graphs:
        return self.density.replace_variables(list(map(_copy_observed_part, self._observed_rvs)))

    @cached_property
    def likelihood_terms(self) -> LikelihoodTerms:
        density, terms, data = self.density, [], {}
        for index, rv in enumerate(self._observed_rvs):
            if rv in self._derived_rvs:
                position = self._derived_rvs.index(rv)
                value, term = density.observed[position], density.observed_terms[position]
            else:
                graph = self._observed_graphs[index]
                value = graph.type()
                term = cast(TensorVariable, pm.logp(graph, value, warn_rvs=False))
            terms.append(term)
            data[value] = self._data[index].astype(value.dtype)
        return LikelihoodTerms([*terms, *self.data_potentials], data)

    @cached_property
    def latent(self) -> list[str]:
        """The names of z, in the model's order."""
        means, nonlinear = [], []
        for rv in self._observed:
            if (mean := read_family(rv)[1].get("mu")) is not None:
                means.append(mean)
                if getattr(rv.owner.op, "ndim_supp", None):
                    nonlinear += [x for x in rv.owner.op.dist_params(rv.owner) if x is not mean]
        in_mean = set(ancestors(means))
        candidates = [value for name, value in self.values.items() if name not in self.fixed]
        candidates.sort(key=lambda value: (value not in in_mean, -self.start[value].size))
        max_degrees: Degrees = {
            **dict.fromkeys([*self.potentials, *self.data_potentials], 2),
            **dict.fromkeys(self._replace_variables(self.outputs), 1),
            **dict.fromkeys(nonlinear, 0),
        }
        prior_terms = {self.values[name]: term for name, term in self.prior_terms.items()}
        likelihoods = [*self._observed, *self.data_potentials]
        selected = select_latent_values(candidates, prior_terms, max_degrees, likelihoods)
        return [name for name, value in self.values.items() if value in selected]

    @cached_property
    def hyperparameters(self) -> list[str]:
        """The names of θ, in the model's order."""
        return [name for name in self.values if name not in self.latent]

    @cached_property
    def likelihoods(self) -> list[Likelihood]:
        latent = [self.values[name] for name in self.latent]
        observed = [
            Likelihood(str(rv.name), *read_family(graph), data, find_predictor(graph, latent))
            for rv, (graph, data) in zip(self._observed_rvs, self._observed.items(), strict=True)
        ]
        return observed + [
            Likelihood(str(potential.name), "Potential", {}, None, find_predictor(graph, latent))
            for potential, graph in zip(self._data_potentials, self.data_potentials, strict=True)
        ]

    @cached_property
    def prior(self) -> HyperparameterPrior:
        """The prior of the hyperparameters, which defines the points that `condition` takes."""
        return HyperparameterPrior(self.model, self.hyperparameters, self.density)

    @cached_property
    def predictions(self) -> list[str]:
        """The free variables that are drawn given the data, such as conditionals and imputed y."""
        return [str(rv.name) for rv in self._list_uninformed() if self._is_prediction(rv)]

    @cached_property
    def unused(self) -> list[str]:
        """The other Gaussian variables that the likelihood does not depend on."""
        candidates = [rv for rv in self._list_uninformed() if rv.name not in self.predictions]
        if not candidates:
            return []
        free = find_free_ancestors(self.model, candidates)
        density = Density(self.model, free, observed=[])
        return [
            str(rv.name)
            for rv, value, term in zip(free, density.values, density.prior_terms, strict=True)
            if rv in candidates and compute_degrees([term], {value: 1}).get(term) == 2
        ]

    def _list_uninformed(self) -> Graphs:
        informed = find_free_ancestors(self.model, list_likelihood_variables(self.model))
        return [rv for rv in self.model.free_RVs if rv not in informed or _is_imputed(rv)]

    def _is_prediction(self, rv: TensorVariable) -> bool:
        """Return whether `rv` depends on a latent variable or the data, or imputes the data."""
        parents = find_free_ancestors(self.model, [rv])
        data = [x.data for x in self.likelihoods if x.data is not None]
        arrays = [array for _, array in iter_data_arrays([rv])]
        return (
            any(parent.name in self.latent for parent in parents)
            or _is_imputed(rv)
            or any(np.array_equal(array, values) for array in arrays for values in data)
        )

    @cached_property
    def graphs(self) -> LatentGraphs:
        """The terms of the log density, as `Conditioner` takes them."""
        # With children before parents, each whitened coordinate is one variable's innovation.
        names, terms = self.latent[::-1], self.prior_terms
        latent = self._get_initial_values(names)
        predictors = [x.predictor for x in self.likelihoods if x.predictor is not None]
        return LatentGraphs(
            hyperparameters=self._get_initial_values(self.hyperparameters),
            latent=latent,
            log_hyperprior=sum_terms([terms[name] for name in self.hyperparameters]),
            log_prior=sum_terms([*(terms[name] for name in names), *self.potentials]),
            predictors=list(dict.fromkeys(predictors)),
            observed=self._observed,
            data_potentials=self.data_potentials,
            latent_slices=build_slices(names, list(latent.values())),
            parameters={x.name: x.parameters for x in self.likelihoods},
        )

    def _get_initial_values(self, names: list[str]) -> dict[TensorVariable, Array]:
        return {self.values[name]: self.start[self.values[name]] for name in names}

    @cached_property
    def _conditioner(self) -> Conditioner:
        return Conditioner(self.graphs)

    def build_predictor_variable(self) -> TensorVariable | None:
        """Return η as a function of the model's own variables, or None if there is no predictor."""
        if not self.graphs.predictors:
            return None
        replacements: dict[Variable, Variable] = {}
        for name, value in self.values.items():
            rv = self.model.named_vars[name]
            transform = self.model.rvs_to_transforms[rv]
            unconstrained = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
            replacements[value] = convert_to_tensor(unconstrained).astype(value.dtype)
        predictor = pt.concatenate([x.ravel() for x in self.graphs.predictors])
        return cast(TensorVariable, graph_replace(predictor, replacements, strict=False))

    def condition(self, point: Array | None = None) -> ConditionalModel:
        """Return the model at a `point` of `prior`, by default PyMC's initial point.

        Raises `NotGaussianError` if the numerical values contradict the structure of the graph.
        """
        start = list(self.graphs.hyperparameters.values())
        values = start if point is None else self.prior.split_point(point)
        return ConditionalModel(self._conditioner, values)


def _list_free_variables(
    model: pm.Model, fixed: Graphs, outputs: Graphs, prior_only: bool
) -> list[TensorVariable]:
    """Return the variables of θ and z. The other normal ancestors of `outputs` are predictions."""
    upstream = [rv for rv in find_free_ancestors(model, outputs) if rv not in set(fixed)]
    if prior_only:
        potentials = [
            potential
            for potential in list_prior_potentials(model)
            if set(find_free_ancestors(model, [potential])) & set(upstream)
        ]
        free = find_free_ancestors(model, [*fixed, *upstream, *potentials])
    else:
        free = find_informed_variables(model, [*fixed, *(x for x in upstream if not is_normal(x))])
    return [rv for rv in free if not _is_partly_observed(rv)]


def _has_direct_logp(rv: TensorVariable, data: Array) -> bool:
    """Return whether `pm.logp(rv, data)` is a plain float64 formula of the parameters."""
    if not isinstance(rv.owner.op, RandomVariable) or rv.dtype == "float32":
        return False
    try:
        pm.logp(rv, rv.type(), warn_rvs=False)
    except (ValueError, TypeError):  # `Density` reports the mismatched shapes.
        return False
    return bool(rv.type.is_valid_value(data))


def _is_partly_observed(rv: TensorVariable) -> bool:
    """Return whether `rv` is the observed or the missing part of a multivariate variable."""
    return type(rv.owner.op).__name__ == "PartialObservedRV"


def _copy_observed_part(rv: TensorVariable) -> TensorVariable:
    """Return a copy of the observed `rv`, with any missing entries integrated out."""
    if not _is_partly_observed(rv):
        return cast(TensorVariable, rv.owner.clone().outputs[rv.index])
    joint, is_missing = rv.owner.inputs[:2]
    family = read_family(joint)[0]
    if family not in ("MvNormal", "KroneckerNormal"):
        raise NotGaussianError(f"{rv.name} is a multivariate {family} with missing entries")
    mean, covariance, *factors = joint.owner.op.dist_params(joint.owner)
    if family == "KroneckerNormal":
        sigma, covariance = covariance, reduce(pt.linalg.kron, factors)
        covariance += sigma**2 * pt.eye(covariance.shape[-1])
    mean = pt.broadcast_to(mean, is_missing.shape)[~is_missing]
    covariance = pt.broadcast_to(covariance, (*is_missing.shape, is_missing.shape[-1]))
    # Entries of different vectors in a batch are independent.
    *batch, rows = pt.nonzero(~is_missing)
    covariance = covariance[(*(x[:, None] for x in batch), rows[:, None], rows)]
    for index in batch:
        covariance *= pt.eq(index[:, None], index)
    return cast(TensorVariable, pm.MvNormal.dist(mean, covariance))


def _is_imputed(rv: TensorVariable) -> bool:
    """Return whether PyMC created `rv` for missing data. Only its name records that."""
    return str(rv.name).endswith("_unobserved")


def read_family(rv: TensorVariable) -> tuple[str, dict[str, TensorVariable]]:
    """Return the name of the PyMC class of `rv`, and its parameters by name."""
    op = rv.owner.op
    classes = [getattr(pm, name) for name in dir(pm) if name[0].isupper()]
    family = next((x for x in classes if getattr(x, "rv_type", None) is type(op)), None)
    if family is None:
        return type(op).__name__.removesuffix("RV"), {}
    if "logp" not in vars(family):
        return family.__name__, {}
    # PyMC passes `logp` the value, and then the inputs of the node or only its parameters.
    names = list(inspect.signature(family.logp).parameters)[1:]
    inputs = rv.owner.inputs if "size" in names else op.dist_params(rv.owner)
    parameters = dict(zip(names, inputs, strict=False))
    return family.__name__, {k: x for k, x in parameters.items() if k not in ("rng", "size")}
