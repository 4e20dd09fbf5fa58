"""Draws of f and y from a model's prior."""

import os
from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph.traversal import ancestors

from gpstudy.core.errors import InputError
from gpstudy.core.limits import require_array_size
from gpstudy.core.validation import Array, validate_integer
from gpstudy.maths.problem import Problem, require_problem
from gpstudy.maths.solvers.selection import select_exact_path
from gpstudy.simulation.graph.batches import Batch
from gpstudy.simulation.graph.density import get_variable
from gpstudy.simulation.loading import ModelFile


def sample_prior(
    problem: Problem,
    model: str | os.PathLike[str] | None = None,
    X_test: ArrayLike | None = None,
    draws: int = 1,
    seed: int = 0,
) -> xr.Dataset:
    """Draw f and y from the prior of a PyMC model whose observations are named `y`.

    Parameters
    ----------
    problem : Problem
        The inputs, kernel and scales that the model is built for. It needs no y.
    model : str or path, optional
        A built-in model's name, or a file that defines `build(problem)`. The default is
        `statespace` if X with X_test is a long series with a Matérn kernel, or else `spectral`.
    X_test : array or DataFrame, optional
        Also draw f at these inputs.
    draws : int
        The number of independent draws.
    seed : int
        The same seed gives the same draws.

    Returns
    -------
    Dataset
        `f` and `y` over (draw, point), and `f_test` over (draw, test_point) with X_test.
        There is no `y` if the problem has no σ.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0.0, 0.5, 1.0], RBF(0.3), rho=1.0, sigma=0.1)
    >>> gs.sample_prior(problem, draws=5)["y"].shape
    (5, 3)
    """
    require_problem(problem)
    require_array_size(
        2 * validate_integer("draws", draws) * len(problem.with_inputs(X_test)), "draws"
    )
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    dimensions = {"f": "point"}
    if problem.sigma is not None:
        dimensions["y"] = "point"
    if X_test is not None:
        dimensions["f_test"] = "test_point"
    if model is None:
        gram = problem.gram_matrix.for_inputs(problem.with_inputs(X_test))
        model = select_exact_path(gram).representation
    built_model = ModelFile.find(model).build(problem, X_test)
    values = draw_prior(built_model, list(dimensions), draws, rng)
    drawn = dict(zip(dimensions, values, strict=True))
    for name, value in drawn.items():
        require_one_per_input(name, value.shape[1:], problem, X_test)
    return xr.Dataset({name: (("draw", dimensions[name]), drawn[name]) for name in drawn})


def require_one_per_input(
    name: str, shape: tuple[int, ...], problem: Problem, X_test: ArrayLike | None
) -> None:
    """Raise `InputError` unless `shape` of the variable `name` has one entry per input."""
    expected_count = len(problem.with_inputs(X_test)) - problem.n if name == "f_test" else problem.n
    if shape != (expected_count,):
        raise InputError(
            f"the model's {name} must hold {expected_count} values, one per input, "
            f"but has shape {shape}"
        )


def draw_prior(
    model: pm.Model, names: Sequence[str], draws: int, rng: np.random.Generator
) -> list[Array]:
    """Return joint prior draws of the variables `names`, each of shape (draws, ...)."""
    outputs = [get_variable(model, name) for name in names]
    drawn = set(ancestors(outputs)).intersection(model.basic_RVs)
    for potential in model.potentials:
        if not drawn.isdisjoint(ancestors([potential])):
            raise InputError(
                f"the model's prior cannot be drawn forward, as the Potential {potential.name!r} "
                "reweights it: state that term as a distribution"
            )
    return Batch(outputs)(draws, rng=rng)
