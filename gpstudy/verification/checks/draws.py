"""Reading draws from any supported form of trace."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pytensor.tensor import TensorVariable

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array, validate_finite_array
from gpstudy.inference.terms import find_free_ancestors
from gpstudy.simulation.draws.traces import escape_node_name, open_netcdf
from gpstudy.simulation.graph.batches import Batch

# A GP's conditional is often drawn afterwards, and is then stored in one of the later groups.
_GROUPS = ("posterior", "posterior_predictive", "predictions")
_VARIATIONAL_DRAWS = 4000


@dataclass(frozen=True)
class Draws:
    """Variables by name, and the tree whose `sample_stats` describe their sampler, if any do."""

    variables: dict[str, xr.DataArray]
    tree: xr.DataTree

    def __contains__(self, name: str) -> bool:
        return escape_node_name(name) in self.variables

    def __getitem__(self, name: str) -> Array:
        """Return the draws of `name`, with shape (chain, draw, ...)."""
        if name not in self:
            known = ", ".join(self.variables) or "none"
            raise InputError(f"the trace has no variable {name!r}; it has {known}")
        values = _unstack_chains(name, self.variables[escape_node_name(name)])
        return validate_finite_array(
            f"{name} in the trace", values.transpose("chain", "draw", ...).values
        )

    @property
    def is_point(self) -> bool:
        """Whether it is one point, such as `pm.find_MAP` gives."""
        return all(
            "sample" not in x.dims and x.sizes.get("chain", 0) * x.sizes.get("draw", 0) == 1
            for x in self.variables.values()
        )

    @property
    def has_sampler(self) -> bool:
        return "sample_stats" in self.tree.children and bool(self.tree["sample_stats"].data_vars)

    @property
    def observed_data(self) -> list[Array]:
        """The numeric variables of the trace's `observed_data` group, each flattened."""
        if "observed_data" not in self.tree.children:
            return []
        variables = self.tree["observed_data"].data_vars.values()
        return [x.to_numpy().astype(float).ravel() for x in variables if x.dtype.kind in "biuf"]

    def list_varying_scales(self) -> list[str]:
        """Return the names of likely hyperparameters: positive scalars that vary between draws."""
        scalars = {
            name: x
            for name, x in self.variables.items()
            if set(x.dims) <= {"chain", "draw", "sample"}
        }
        return [
            name for name, x in scalars.items() if x.dtype.kind == "f" and 0 < x.min() < x.max()
        ]


def is_trace(subject: object) -> bool:
    if isinstance(subject, str | os.PathLike):
        return os.fspath(subject).lower().endswith(".nc")
    kinds = xr.DataTree, xr.Dataset, xr.DataArray, Mapping, pm.variational.Approximation
    return isinstance(subject, kinds)


def read_draws(source: Any, var: str, seed: int) -> Draws:
    if isinstance(source, str | os.PathLike):
        source = open_netcdf(source)
    if isinstance(source, pm.variational.Approximation):
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
            source = source.sample(_VARIATIONAL_DRAWS, random_seed=seed)
    tree = xr.DataTree()
    if isinstance(source, xr.DataTree):
        tree = source if source.children or source.parent is None else source.parent
        groups = [source[name] for name in _GROUPS if name in source.children] or [source]
        variables = {str(name): x for group in groups[::-1] for name, x in group.data_vars.items()}
        if not variables:
            raise InputError("the trace has no posterior group")
    elif isinstance(source, xr.DataArray):
        variables = {escape_node_name(str(source.name or var)): source}
    elif isinstance(source, xr.Dataset):
        variables = {str(name): x for name, x in source.data_vars.items()}
    elif isinstance(source, Mapping):
        variables = {
            escape_node_name(str(name)): _to_single_draw(name, x) for name, x in source.items()
        }
    else:
        raise InputError(
            "trace must be a DataTree, a Dataset, a point, a variational fit or a .nc file, "
            f"not a {type(source).__name__}"
        )
    return Draws(variables, tree)


def replace_function_draws(draws: Draws, model: pm.Model, var: str, graph: TensorVariable) -> Draws:
    """Return `draws` with the values of `graph` as `var`, if they hold the variables it needs."""
    free = find_free_ancestors(model, [graph])
    if not all(name in draws for name in [var, *(str(rv.name) for rv in free)]):
        return draws
    shape = draws[var].shape[:2]
    stacks = [np.concatenate(list(draws[str(rv.name)])) for rv in free]
    (values,) = Batch([graph], free)(len(stacks[0]), stacks)
    f = xr.DataArray(values.reshape(*shape, -1), dims=["chain", "draw", "row"])
    return Draws(draws.variables | {escape_node_name(var): f}, draws.tree)


def _to_single_draw(name: str, value: Any) -> xr.DataArray:
    array = np.asarray(value)[None, None]
    return xr.DataArray(
        array, dims=["chain", "draw", *(f"{name}_{i}" for i in range(array.ndim - 2))]
    )


def _unstack_chains(name: str, values: xr.DataArray) -> xr.DataArray:
    """Undo `az.extract`, which stacks the chains and may keep only some draws, in any order."""
    if {"chain", "draw"} <= set(values.dims):
        return values
    if "sample" not in values.dims:
        raise InputError(f"{name} in the trace must have the dimensions chain and draw")
    array, chains = values.transpose("sample", ...).values, 1
    if {"chain", "draw"} <= set(values.coords):
        array = array[np.lexsort([values["draw"].values, values["chain"].values])]
        lengths = np.unique(values["chain"].values, return_counts=True)[1]
        chains = len(lengths) if np.ptp(lengths) == 0 else 1
    others = [dim for dim in values.dims if dim != "sample"]
    return xr.DataArray(
        array.reshape(chains, -1, *array.shape[1:]), dims=["chain", "draw", *others]
    )
