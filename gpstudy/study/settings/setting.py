"""The values that define one problem of a study, and its input distributions."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import special

from gpstudy.core import defaults
from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_array_size
from gpstudy.core.validation import EPS, Array
from gpstudy.maths.filters import RIDGE
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.maths.populations import MIN_RBF_LENGTHSCALE


def draw_inputs(distribution: str, n: int, dimensions: int, rng: np.random.Generator) -> Array:
    """Return inputs of shape (n, dimensions). Except on a grid, they are nested in n."""
    require_array_size(n * dimensions, "the inputs")
    if distribution == "grid":
        if dimensions > 1:
            raise InputError(f"a grid has one dimension, not {dimensions}")
        return (np.arange(n)[:, None] + 0.5) / n
    if distribution == "uniform":
        return rng.random((n, dimensions))
    X = rng.normal(size=(n, dimensions))
    return X if distribution == "gaussian" else _project_to_sphere(X)


def draw_stratified_inputs(
    distribution: str, n: int, dimensions: int, rng: np.random.Generator
) -> Array:
    """Return a Latin hypercube sample of `distribution`, of shape (n, dimensions).

    Each row has the distribution, so a mean over the rows is unbiased. Its variance is at most
    that of a mean over n − 1 independent draws, whatever function is averaged.
    """
    if distribution == "grid":
        return draw_inputs(distribution, n, dimensions, rng)
    offsets = draw_inputs("uniform", n, dimensions, rng)
    strata = rng.permuted(np.broadcast_to(np.arange(n)[:, None], offsets.shape), axis=0)
    quantiles: Array = (strata + offsets) / n
    if distribution == "uniform":
        return quantiles
    X: Array = special.ndtri(quantiles.clip(EPS, 1 - EPS))
    return X if distribution == "gaussian" else _project_to_sphere(X)


def _project_to_sphere(X: Array) -> Array:
    if X.shape[1] < 2:
        raise InputError(f"a sphere needs at least 2 dimensions, got {X.shape[1]}")
    return np.asarray(X / np.linalg.norm(X, axis=1, keepdims=True))


@dataclass(frozen=True)
class Setting:
    """One problem's values. `inputs` and `test_inputs` name a distribution or a table.

    User code is represented by its label. `largest_n` is the largest n of a sweep over a table,
    if that exceeds n. A `truth_` field that is None takes the fitted model's value. A kernel
    parameter with no field is a (name, value) pair in `kernel_parameters` or
    `truth_kernel_parameters`.
    """

    kernel: str = defaults.KERNEL
    inputs: str = "uniform"
    n: int = defaults.N
    rho: float = defaults.RHO
    sigma: float = defaults.SIGMA
    lengthscale: float | tuple[float, ...] = defaults.LENGTHSCALE
    alpha: float = 2.0
    features: int | None = None
    lam: tuple[float, ...] | None = None
    largest_n: int | None = None
    dimensions: int = 1
    test_inputs: str | None = None
    test_input_count: int | None = None
    pool: int | None = None
    truth_kernel: str | None = None
    truth_lengthscale: float | tuple[float, ...] | None = None
    truth_alpha: float | None = None
    truth_rho: float | None = None
    truth_sigma: float | None = None
    truth_f: str | None = None
    kernel_parameters: tuple[tuple[str, Any], ...] | None = None
    truth_kernel_parameters: tuple[tuple[str, Any], ...] | None = None
    estimator: str = RIDGE.name

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the setting whose `to_dict` holds `values`."""
        arguments = {key.name: values[key.name] for key in fields(cls) if key.name in values}
        for key in sorted(values.keys() - arguments.keys()):
            field = "truth_kernel_parameters" if key.startswith("truth_") else "kernel_parameters"
            arguments[field] = (
                *arguments.get(field, ()),
                (key.removeprefix("truth_"), values[key]),
            )
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return the values that are not None, with one key for each kernel parameter."""
        values = {key: value for key, value in vars(self).items() if value is not None}
        values.update(values.pop("kernel_parameters", ()))
        truth_parameters = values.pop("truth_kernel_parameters", ())
        return values | {f"truth_{key}": value for key, value in truth_parameters}

    @property
    def kernel_values(self) -> dict[str, Any]:
        """The parameters that the named kernel takes. A user's kernel takes none."""
        named = KERNELS.get(self.kernel)
        return named.select_parameters(self.to_dict()) if named else {}

    @property
    def truth_kernel_values(self) -> dict[str, Any]:
        """The parameters that the truth's kernel takes, by default with the fitted values."""
        named, values = KERNELS.get(self.truth_kernel or self.kernel), self.to_dict()
        if named is None:
            return {}
        merged = {key: values.get(f"truth_{key}", values.get(key)) for key in named.parameters}
        return named.select_parameters(merged)

    @property
    def non_default_values(self) -> dict[str, Any]:
        """The fields that differ from their defaults, so a new field changes no task seed."""
        values = {key.name: (getattr(self, key.name), key.default) for key in fields(self)}
        return {name: value for name, (value, default) in values.items() if value != default}

    @property
    def has_truth(self) -> bool:
        """Whether the study specifies the model that generates the data."""
        return any(name.startswith("truth_") for name in self.non_default_values)

    @property
    def is_matched(self) -> bool:
        """Whether the data come from the model that is fitted."""
        keys = ("kernel", "rho", "sigma")
        is_equal = all(getattr(self, f"truth_{key}") in (None, getattr(self, key)) for key in keys)
        is_equal = is_equal and self.truth_kernel_values == self.kernel_values
        is_user_kernel = self.truth_kernel is not None and self.truth_kernel not in KERNELS
        return is_equal and self.truth_f is None and not is_user_kernel

    @property
    def is_shifted(self) -> bool:
        """Whether the test inputs have another distribution than the training inputs."""
        return self.test_inputs not in (None, self.inputs)

    @property
    def has_population(self) -> bool:
        """Whether the population's features are known in closed form."""
        if self.kernel not in KERNELS or self.dimensions > 1:
            return False
        is_too_short = self.kernel == "rbf" and np.min(self.lengthscale) < MIN_RBF_LENGTHSCALE
        return self.inputs in KERNELS[self.kernel].populations and not is_too_short

    @property
    def term_count(self) -> int | None:
        """The number of terms of a power-law kernel, or None for all of them."""
        return self.features or (self.n if self.inputs == "grid" else None)

    @property
    def is_untruncated(self) -> bool:
        return self.kernel == "power-law" and self.term_count is None
