"""The joint prior of a model's hyperparameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array, validate_finite_array
from gpstudy.inference.terms import find_free_ancestors, list_prior_potentials
from gpstudy.simulation.graph.batches import Batch, get_error_summary
from gpstudy.simulation.graph.density import (
    Density,
    flatten_arrays,
    get_variable,
    split_rows,
    sum_terms,
)


class HyperparameterPrior:
    """The joint prior of the variables `names`, and of the free variables that they depend on.

    A point is one flat vector of the unconstrained values of those free `variables`. A `density`
    that includes them is reused.
    """

    def __init__(
        self, model: pm.Model, names: Sequence[str], density: Density | None = None
    ) -> None:
        self.names, self._model = list(names), model
        outputs = [get_variable(model, name) for name in names]
        self.variables = find_free_ancestors(model, outputs)
        density = density or Density(model, self.variables, observed=[])
        all_names = [value.name for value in density.values]
        indices = [all_names.index(model.rvs_to_values[rv].name) for rv in self.variables]
        values = [density.values[index] for index in indices]
        if any(value.dtype != "float64" for value in values):
            raise InputError("the intended function takes a discrete variable, which cannot vary")
        self._templates = [density.start[index] for index in indices]
        self.start = flatten_arrays(self._templates)
        potentials = [
            potential
            for potential in list_prior_potentials(model)
            if set(self.variables) >= set(find_free_ancestors(model, [potential]))
        ]
        graphs = density.replace_variables([*outputs, *potentials])
        logp = sum_terms([*(density.prior_terms[i] for i in indices), *graphs[len(outputs) :]])
        self._data = density.data
        self._batch = Batch([logp, *graphs[: len(outputs)]], values, density.observed)

    def __call__(self, points: Array) -> tuple[Array, dict[str, Array]]:
        """Return the log prior and the variables `names`, with one row per row of `points`."""
        logp, *values = self._batch(len(points), split_rows(points, self._templates), self._data)
        logp = np.nan_to_num(logp, nan=-np.inf, neginf=-np.inf)
        return logp, dict(zip(self.names, values, strict=True))

    def compute_values(self, point: Array) -> dict[str, Array]:
        if not self.names:
            return {}
        return {name: stack[0] for name, stack in self(point[None])[1].items()}

    def split_point(self, point: Array) -> list[Array]:
        """Split `point` into one array per free variable."""
        return [np.asarray(stack[0]) for stack in split_rows(point[None], self._templates)]

    def build_point(self, values: Mapping[str, ArrayLike]) -> Array:
        """Return the initial point, with `values` for some of the free variables."""
        model = self._model
        if unknown := [
            name for name in values if name not in model.named_vars and name[-2:] != "__"
        ]:
            raise InputError(f"at names {unknown[0]!r}, but the model has no such variable")
        overrides: dict[Any, Any] = {
            rv: validate_finite_array(f"at[{rv.name!r}]", values[str(rv.name)])
            for rv in self.variables
            if rv.name in values
        }
        if not overrides:
            return self.start
        try:
            with np.errstate(all="ignore"):
                point = _compute_initial_point(model, overrides)
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(
                f"Invalid `at` for variables {list(values)}: {get_error_summary(error)}"
            ) from None
        flat = flatten_arrays([point[model.rvs_to_values[rv].name] for rv in self.variables])
        if flat.shape != self.start.shape or not np.isfinite(flat).all():
            actual = {str(rv.name): value.tolist() for rv, value in overrides.items()}
            raise InputError(
                f"Invalid `at`: expected each variable's shape and support, got {actual}"
            )
        return flat


def _compute_initial_point(model: pm.Model, overrides: Mapping[Any, Array]) -> dict[str, Array]:
    """Return the initial point with `overrides` as initial values, leaving `model` unchanged."""
    # Model.copy() rejects a model that has initial values of its own.
    copy = pm.Model(model=None)
    copy.free_RVs.extend(model.free_RVs)
    copy.rvs_to_values.update(model.rvs_to_values)
    copy.rvs_to_transforms.update(model.rvs_to_transforms)
    copy.rvs_to_initial_values.update({**model.rvs_to_initial_values, **overrides})
    return copy.initial_point(random_seed=0)
