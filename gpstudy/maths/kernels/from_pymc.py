"""A PyMC covariance as a kernel on NumPy arrays.

Named kernels, and their sums and products, become their scikit-learn equivalents. Those are
faster, and keep the distances between timestamps. PyMC evaluates any other.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.gaussian_process import kernels as sk

from gpstudy.core.errors import InputError
from gpstudy.core.validation import Array, evaluate_if_symbolic
from gpstudy.maths.kernels.index import IndexKernel
from gpstudy.maths.kernels.protocols import Kernel, PyMCCovariance
from gpstudy.maths.kernels.registry import KERNELS

_COMBINATIONS = {"Add": operator.add, "Prod": operator.mul}


class PyMCKernel:
    """k(A, B) from the covariance's own formula."""

    def __init__(self, covariance: PyMCCovariance) -> None:
        self.covariance = covariance

    def __call__(self, A: Array, B: Array) -> Array:
        return np.asarray(evaluate_if_symbolic(self.covariance(A, B)))

    def diag(self, X: Array) -> Array:
        return np.asarray(evaluate_if_symbolic(self.covariance(X, diag=True)))

    def __repr__(self) -> str:
        return f"pm.gp.cov.{type(self.covariance).__name__}"


def convert_pymc_covariance(covariance: PyMCCovariance, X: Array) -> Kernel:
    """Convert a `covariance` with numeric parameters to a kernel for inputs like X."""
    if (expected := getattr(covariance, "input_dim", X.shape[1])) != X.shape[1]:
        raise InputError(f"kernel has input_dim = {expected}, but X has {X.shape[1]} columns")
    converted: Kernel | None = _convert_to_sklearn(covariance, X.shape[1])
    if converted is not None:
        return converted
    if _contains_white_noise(covariance):
        raise InputError("kernel holds WhiteNoise: noise belongs in sigma")
    _require_numbers(covariance(X[:2]))
    return PyMCKernel(covariance)


def _contains_white_noise(part: object) -> bool:
    if isinstance(part, list):
        return any(map(_contains_white_noise, part))
    if not isinstance(part, PyMCCovariance):
        return False
    return type(part).__name__ == "WhiteNoise" or _contains_white_noise(list(vars(part).values()))


def _require_numbers(parameter: Any) -> None:
    if hasattr(parameter, "owner") and any(map(_is_random_or_free, _iter_graph_inputs(parameter))):
        raise InputError(
            "kernel has a random variable for a parameter. Give numbers; to verify a model with "
            "priors, write a function of its variables that returns the Problem"
        )


def _evaluate_parameter(parameter: Any) -> Array:
    _require_numbers(parameter)
    return np.asarray(evaluate_if_symbolic(parameter), dtype=float)


def _iter_graph_inputs(expression: Any) -> Iterator[Any]:
    """Yield the inputs of the PyTensor graph of `expression`."""
    visited, pending = set(), [expression]
    while pending:
        if (variable := pending.pop()) in visited:
            continue
        visited.add(variable)
        if variable.owner is None:
            yield variable
        else:
            pending += variable.owner.inputs


def _is_random_or_free(leaf: Any) -> bool:
    has_value = hasattr(leaf, "data") or hasattr(leaf, "get_value")
    return not has_value or type(leaf.type).__name__ == "RandomGeneratorType"


def _convert_to_sklearn(part: Any, dimensions: int) -> sk.Kernel | None:
    if not isinstance(part, PyMCCovariance):
        value = _evaluate_parameter(part)
        return sk.ConstantKernel(value.item()) if value.size == 1 else None
    if type(part).__module__ != "pymc.gp.cov":
        return None
    name, attributes = type(part).__name__, vars(part)
    if name == "Constant":
        return _convert_to_sklearn(attributes["c"], dimensions)
    if name == "Coregion":
        return IndexKernel(_evaluate_parameter(attributes["B"]), int(attributes["active_dims"][0]))
    if name in _COMBINATIONS and "_factor_list" in attributes:
        operands = [_convert_to_sklearn(item, dimensions) for item in attributes["_factor_list"]]
        return None if None in operands else functools.reduce(_COMBINATIONS[name], operands)
    if name == "Periodic" and dimensions == 1:
        length, period = (_evaluate_parameter(attributes[x]).item() for x in ("ls", "period"))
        return sk.ExpSineSquared(2 * length, period)
    if name == "RatQuad" and dimensions == 1:
        length, alpha = (_evaluate_parameter(attributes[x]).item() for x in ("ls", "alpha"))
        return sk.RationalQuadratic(length, alpha)
    equivalents = {
        equivalent.name: (entry, equivalent)
        for entry in KERNELS.values()
        for equivalent in entry.pymc_equivalents
    }
    if name not in equivalents or len(set(attributes["active_dims"])) < len(
        attributes["active_dims"]
    ):
        return None
    kernel, equivalent = equivalents[name]
    lengths = _evaluate_parameter(attributes["ls"]) / equivalent.length_factor
    if lengths.size not in (1, len(attributes["active_dims"])):
        return None
    if lengths.size == 1 and len(attributes["active_dims"]) == dimensions:
        return kernel.instantiate(lengthscale=lengths.item())
    # An input that the kernel ignores has an infinite length.
    all_lengths = np.full(dimensions, np.inf)
    all_lengths[attributes["active_dims"]] = lengths.ravel()
    return kernel.instantiate(lengthscale=all_lengths.tolist())
