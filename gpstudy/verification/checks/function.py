"""The quantities that a problem may describe: `var`, or the likelihood's linear predictor."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from gpstudy.core.validation import EPS, Array
from gpstudy.inference.latent_model import LatentGaussianModel
from gpstudy.inference.quadratic import NotGaussianError
from gpstudy.inference.terms import find_free_ancestors
from gpstudy.maths.distributions import RowIndices
from gpstudy.simulation.graph.batches import Batch, Graphs
from gpstudy.simulation.graph.density import convert_to_tensor


class FunctionView(NamedTuple):
    """What is compared with the problem's f, in place of `var` itself.

    Attributes
    ----------
    graph : graph
        A function of the model's variables.
    note : str
        How it relates to `var`, as a clause for display.
    adds_mean : bool
        Whether the problem's mean is added to `graph`.
    first_rows : graph or None
        The first rows of `graph` and of `var`, if every row differs by the same intercept.
    """

    graph: TensorVariable
    note: str
    adds_mean: bool = False
    first_rows: TensorVariable | None = None


def list_predictor_views(
    model: pm.Model, f: TensorVariable, fixed_vars: Graphs, row_count: int
) -> list[FunctionView]:
    """Return the views that apply if the predictor is `f[index]` plus terms independent of `f`.

    They are `f[index]`, unless `f` has `row_count` values, and the predictor, unless it is that.
    """
    if len(model.observed_RVs) == 1 and f in model.observed_RVs[0].owner.inputs:
        return []
    latent_model = LatentGaussianModel(model, [str(rv.name) for rv in fixed_vars])
    predictor = latent_model.build_predictor_variable()
    if predictor is None:
        return []
    f = convert_to_tensor(f).ravel()
    parents = {rv.name for rv in find_free_ancestors(model, [f])}
    if not parents <= latent_model.values.keys():
        return []
    f_values, predictor_values = _evaluate_at_two_points(latent_model, f, parents)
    if predictor_values.shape[1] != row_count:  # The model may index after the link function.
        if (rows := _find_predictor_rows(latent_model)) is None:
            return []
        predictor, predictor_values = predictor[rows], predictor_values[:, rows]
    index = _match_changes(f_values, predictor_values)
    if index is None or len(index) != row_count:
        return []
    views = []
    if f_values.shape[1] != row_count:
        views.append(FunctionView(f[index], "at the rows that the likelihood uses"))
    elif not np.allclose(f_values[0, index] - f_values[1, index], np.subtract(*f_values)):
        return []  # `var` is in another order than the likelihood's rows.
    else:
        index = np.arange(row_count)
    other_terms = predictor_values[0] - f_values[0, index]
    rounding = 1e3 * EPS * np.abs(predictor_values).max()
    if np.abs(other_terms).max() > rounding:
        first_rows = (
            pt.stack([predictor[0], f[index[0]]]) if np.ptp(other_terms) <= rounding else None
        )
        note = "plus the other terms of the likelihood's linear predictor"
        views.append(FunctionView(predictor, note, first_rows=first_rows))
    return views


def _find_predictor_rows(latent_model: LatentGaussianModel) -> RowIndices | None:
    """Return the entry of the predictor that each term of the log likelihood depends on.

    It is the ratio of the term's derivatives along (0, 1, 2, …) and along (1, 1, 1, …).
    """
    try:
        conditional = latent_model.condition()
    except NotGaussianError:
        return None
    size = len(conditional.offset)
    center = conditional.offset + 0.1 * np.random.default_rng(0).standard_normal(size)
    steps = 1e-5 * np.array([np.arange(size) / size, np.ones(size)])
    after, before = (conditional.compute_log_likelihood(center + x) for x in (steps, -steps))
    with np.errstate(all="ignore"):
        ratios = size * np.divide(*(after - before))
        is_index = (np.abs(ratios - ratios.round().clip(0, size - 1)) < 0.1).all()
    return ratios.round().astype(int) if is_index else None


def _evaluate_at_two_points(
    latent_model: LatentGaussianModel, f: TensorVariable, parents: Collection[str | None]
) -> list[Array]:
    """Evaluate `f` and the predictor at two points that differ only in the latent `parents`."""
    density, rng, stacks = latent_model.density, np.random.default_rng(0), []
    for name, start in zip(latent_model.values, density.start, strict=True):
        steps = 0.1 * rng.standard_normal((2, *start.shape)) * (start.dtype.kind == "f")
        is_varied = name in parents and name in latent_model.latent
        stacks.append((start + steps[[0, int(is_varied)]]).astype(start.dtype))
    predictor = pt.concatenate([x.ravel() for x in latent_model.graphs.predictors])
    outputs = [*density.replace_variables([f]), predictor]
    return Batch(outputs, density.values, density.observed)(2, stacks, density.data)


def _match_changes(f_values: Array, predictor_values: Array) -> RowIndices | None:
    """Return, for each row of the predictor, the entry of f that changes by the same amount."""
    f_change, predictor_change = np.subtract(*f_values), np.subtract(*predictor_values)
    order = np.argsort(f_change)
    midpoints = (f_change[order][1:] + f_change[order][:-1]) / 2
    index = order[np.searchsorted(midpoints, predictor_change)]
    max_error = 1e-9 * np.abs(f_change).max() + 1e3 * EPS * np.abs(predictor_values).max()
    is_match = f_change.any() and (np.abs(f_change[index] - predictor_change) <= max_error).all()
    return index if is_match else None
