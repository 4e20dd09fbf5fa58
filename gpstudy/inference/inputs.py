"""Locating the inputs X in a model: its `pm.Data`, and variables at distinct inputs only."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.graph import Variable

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array, validate_finite_array
from gpstudy.maths.distributions import RowIndices


def get_data_containers(model: pm.Model) -> dict[str, Array]:
    return {str(x.name): x.get_value() for x in model.data_vars if isinstance(x, SharedVariable)}


def is_equal_to_inputs(value: Array, X: Array) -> bool:
    """Return whether `value` equals `X`, possibly flattened."""
    return value.size == X.size and bool(np.allclose(value.reshape(X.shape), X, 1e-6, 0))


def build_data_replacements(
    model: pm.Model, set_data: Mapping[str, ArrayLike]
) -> dict[Variable, Variable]:
    """Map the containers in `set_data`, and their dimension lengths, to new shared variables."""
    current, substitutes = get_data_containers(model), dict[Variable, Variable]()
    for name, new in set_data.items():
        if name not in current:
            known = ", ".join(current) or "none"
            raise InputError(f"set_data names {name!r}, but the model's pm.Data are {known}")
        old, value = model[name], validate_finite_array(f"set_data[{name!r}]", new)
        if value.ndim != old.ndim:
            if value.size != len(np.atleast_1d(value)) or old.ndim not in (1, 2):
                raise InputError(
                    f"set_data[{name!r}] must have {old.ndim} dimensions, not {value.ndim}"
                )
            value = value.reshape((-1, 1)[: old.ndim])
        substitutes[old] = pytensor.shared(value.astype(old.dtype))
        for dim, length in zip(model.named_vars_to_dims.get(name, ()), value.shape, strict=False):
            if isinstance(old_length := model.dim_lengths.get(dim), SharedVariable):
                substitutes[old_length] = pytensor.shared(np.asarray(length, old_length.type.dtype))
    return substitutes


def find_changed_input_container(model: pm.Model, X: Array) -> str | None:
    """Return the name of an input-shaped container, if none equals `X` or a column of it."""
    current = get_data_containers(model)
    columns = [X[:, [column]] for column in range(X.shape[1])]
    if any(
        is_equal_to_inputs(value, inputs) for value in current.values() for inputs in [X, *columns]
    ):
        return None
    observed = {model.rvs_to_values[rv].name for rv in model.observed_RVs}
    candidates = [
        name
        for name, value in current.items()
        if value.ndim and name not in observed and value[:1].size == X.shape[1]
    ]
    return candidates[0] if candidates else None


class VariableSizeError(InputError):
    """A variable has neither one value per input, nor one per distinct input."""


def list_row_mappings(name: str, size: int, X: Array) -> list[RowIndices]:
    """Return the candidate indices that map `size` values to the rows of `X`.

    A model may define f at the distinct inputs only, sorted or in order of first appearance.
    """
    if size == len(X):
        return [np.arange(size)]
    _, first_indices, sorted_indices = np.unique(X, axis=0, return_index=True, return_inverse=True)
    if size != len(first_indices):
        raise VariableSizeError(f"{name} has {size} values, but the problem has {len(X)} inputs")
    return [sorted_indices, np.argsort(np.argsort(first_indices))[sorted_indices]]
