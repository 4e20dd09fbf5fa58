"""The parameters of a `Problem` for a table, with the unspecified ones fitted to it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpstudy.core.defaults import TABLE_KERNEL
from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_dense_size
from gpstudy.core.validation import Array, validate_inputs, validate_vector
from gpstudy.fitting.data.rows import build_rows
from gpstudy.fitting.model.specification import Model, validate_fixed_parameters
from gpstudy.fitting.tuning.tuner import tune_hyperparameters
from gpstudy.maths.kernels.protocols import Kernel
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.tables.table import Table

type ParameterValue = float | tuple[float, ...]


class StationaryFit(NamedTuple):
    """Fitted parameters in the data's units. `lengthscale` is None if the kernel has none."""

    lengthscale: Array | None
    rho: float
    sigma: float
    mean: float


def tune_stationary(
    X: Array,
    y: Array,
    kernel: str | Kernel = TABLE_KERNEL,
    lengthscale: ArrayLike | None = None,
    rho: float | None = None,
    sigma: float | None = None,
    kernel_params: Mapping[str, Any] | None = None,
) -> StationaryFit:
    """Tune the unspecified parameters by marginal likelihood, with a constant mean and no trend.

    Exact copies of a row count once, since they would drive σ to zero.
    """
    X = validate_inputs("X", X)
    y = validate_vector("y", y, len(X))
    if len(X) < 2:
        raise InputError(f"X must have at least two rows to fit, got {len(X)}")
    fixed = validate_fixed_parameters(kernel, lengthscale, rho, sigma, X, kernel_params)
    model = Model.from_table(X, fixed, "marginal")
    rows, _, _ = build_rows(X, y)
    params = tune_hyperparameters(model, rows)
    lengths = model.get_lengthscale(params)
    noise = fixed.sigma or params.rho * float(np.sqrt(params.lam))
    return StationaryFit(
        None if lengths is None else np.ravel(lengths), params.rho, noise, params.mean
    )


class TableProblem(NamedTuple):
    """`y` covers all rows. If parameters were fitted, the mean of the first `n` is subtracted."""

    n: int
    kernel: str
    parameters: dict[str, ParameterValue]
    y: Array | None
    notes: list[str]


def build_table_problem(
    table: Table,
    n: int | None,
    kernel: str | Kernel | None,
    lengthscale: ParameterValue | None,
    rho: float | None,
    sigma: float | None,
    kernel_params: Mapping[str, Any] | None = None,
) -> TableProblem:
    """Return the parameters for the first `n` rows of `table`, fitting those that are None."""
    n, kernel = n or len(table.X), kernel or TABLE_KERNEL
    kernel_name = kernel if isinstance(kernel, str) else ""
    if n > len(table.X):
        raise InputError(f"n is {n:,}, but there are only {len(table.X):,} rows")
    if kernel_name:
        KERNELS[kernel_name].require_solvable(n, table.X.shape[1], table.name)
    else:
        require_dense_size(n, table.name)
    requested = {"lengthscale": lengthscale, "rho": rho, "sigma": sigma}
    if not (kernel_name and KERNELS[kernel_name].has_lengthscale):
        lengthscale = None
        del requested["lengthscale"]
    parameters = {name: value for name, value in requested.items() if value is not None}
    missing = [name for name in requested if name not in parameters]
    if not missing:
        return TableProblem(n, kernel_name, parameters, table.y, [table.describe()])
    if table.y is None:
        raise InputError(f"without a target column y, give {', '.join(missing)}")
    fit = tune_stationary(table.X[:n], table.y[:n], kernel, lengthscale, rho, sigma, kernel_params)
    descriptions = []
    for name in missing:
        # Four significant digits make a study reproducible despite rounding errors in the fit.
        values = tuple(float(f"{value:.4g}") for value in np.ravel(getattr(fit, name)))
        parameters[name] = values[0] if len(values) == 1 else values
        descriptions.append(f"{name} {', '.join(f'{value:g}' for value in values)}")
    note = (
        f"Fitted by marginal likelihood, with the mean {fit.mean:.4g} taken from y: "
        f"{'; '.join(descriptions)}."
    )
    return TableProblem(n, kernel_name, parameters, table.y - fit.mean, [table.describe(), note])
