"""What a trace records besides f: the hyperparameters, and the distribution of each row of y."""

import contextlib
from typing import cast

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.tensor import TensorVariable
from scipy import stats

from gpstudy.core.validation import Array
from gpstudy.maths.krr import log_evidence
from gpstudy.maths.problem import Problem
from gpstudy.simulation.graph.batches import Batch, ModelEvaluationError
from gpstudy.simulation.graph.density import Density, find_informed_variables, sum_terms

# The number of draws at which a model's likelihood is compared with a normal one.
_PROBE_DRAW_COUNT = 8
# In log density per √n. It allows for PyMC's jitter and for float32 constants.
_LOG_DENSITY_TOLERANCE = 1e-3


def find_hyperparameters(model: pm.Model, density: Density, X: Array) -> list[TensorVariable]:
    """Return the sampled variables that are scalars or have at most one value per column of X.

    `density` is that of the model's informed variables.
    """
    max_size = min(X.shape[1], len(X) - 1)
    pairs = zip(find_informed_variables(model), density.start, strict=True)
    return [rv for rv, start in pairs if start.ndim == 0 or start.size <= max_size]


def evaluate_at_draws(
    graph: TensorVariable, density: Density, positions: Array, rng: np.random.Generator
) -> Array:
    """Return `graph`, a function of the inputs of `density`, at each (chain, draw) position."""
    chain_count, draw_count, size = positions.shape
    rows = positions.reshape(chain_count * draw_count, size)
    batch = Batch([graph], density.values, density.observed)
    (values,) = batch(len(rows), density.split(rows), density.data, rng)
    return values.reshape(chain_count, draw_count, *values.shape[1:])


def list_noise_models(problem: Problem, posterior: dict[str, Array]) -> list[xr.Dataset]:
    """Return the normal noise that the model may have, in the form that `get_noise_sd` reads.

    The first has the model's scalar `sigma` as its scale, if there is one. The last has the
    problem's σ.
    """
    noise_sd = np.broadcast_to(problem.require_sigma(), problem.n).copy()
    known = xr.Dataset({"noise_sd": ("point", noise_sd)})
    if "sigma" not in posterior or posterior["sigma"].ndim != 2:
        return [known]
    return [xr.Dataset({"noise_ratio": ("point", noise_sd / stats.gmean(noise_sd))}), known]


def find_normal_noise(
    model: pm.Model,
    density: Density,
    problem: Problem,
    posterior: dict[str, Array],
    positions: Array,
    rng: np.random.Generator,
) -> xr.Dataset | None:
    """Return the entry of `list_noise_models` that gives the model's likelihood, if any does.

    The likelihood is compared as a whole, because a model may observe y in rotated coordinates.
    If f is integrated out and there are hyperparameters, `sigma` is taken on trust.
    """
    probe = np.s_[:1, :_PROBE_DRAW_COUNT]
    actual = evaluate_at_draws(sum_terms(density.observed_terms), density, positions[probe], rng)
    tolerance, y = _LOG_DENSITY_TOLERANCE * np.sqrt(problem.n), problem.require_y()
    candidates = list_noise_models(problem, posterior)
    for noise in candidates:
        (scale,) = noise.data_vars.values()
        factor = posterior["sigma"][probe][..., None] if "noise_ratio" in noise else 1
        expected = stats.norm.logpdf(y, posterior["f"][probe], factor * scale.values).sum(axis=-1)
        if np.allclose(actual, expected, rtol=0, atol=tolerance):
            return noise
    if not _observes_y(density, y) or not isinstance(model.observed_RVs[0].owner.op, pm.MvNormal):
        return None
    if np.allclose(actual, log_evidence(problem), rtol=0, atol=tolerance):
        return candidates[-1]
    return candidates[0] if "noise_ratio" in candidates[0] else None


def evaluate_row_likelihood(
    model: pm.Model, density: Density, y: Array, positions: Array, rng: np.random.Generator
) -> dict[str, Array]:
    """Return the model's own `log_likelihood` and `posterior_predictive`, if it observes each row.

    Each has shape (chain, draw, point). One that PyMC cannot evaluate is omitted.
    """
    if not _observes_y(density, y) or density.observed_terms[0].ndim != 1:
        return {}
    replicate = cast(TensorVariable, model.observed_RVs[0].owner.clone().default_output())
    graphs = {
        "log_likelihood": density.observed_terms[0],
        "posterior_predictive": density.replace_variables([replicate])[0],
    }
    groups = {}
    for name, graph in graphs.items():
        with contextlib.suppress(ModelEvaluationError):
            groups[name] = evaluate_at_draws(graph, density, positions, rng)
    return groups


def _observes_y(density: Density, y: Array) -> bool:
    """Return whether the only observed data are `y`, to the precision of float32."""
    if [array.shape for array in density.data] != [y.shape]:
        return False
    return bool(np.allclose(density.data[0], y, rtol=1e-6, atol=0))
