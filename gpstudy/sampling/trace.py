"""The trace of collapsed draws in the layout of `pm.sample`, and the diagnostics of MCMC chains."""

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats

from gpstudy.comparison.chains import compute_rhat
from gpstudy.core.limits import split_into_blocks
from gpstudy.core.threads import create_block_executor
from gpstudy.core.validation import Array
from gpstudy.sampling.collapse import ModelDraws
from gpstudy.simulation.graph.batches import Batch

# The thresholds at which `pm.sample` warns.
_MAX_RHAT = 1.01
_MIN_ESS_PER_CHAIN = 100
# The size of the blocks of draws that threads evaluate.
_BLOCK_CELLS, _MAX_BLOCK_ROWS = 2**21, 256


def build_trace(
    model: pm.Model, draws: ModelDraws, chains: int, rng: np.random.Generator
) -> xr.DataTree:
    """Return every free variable and Deterministic of `model` at `draws`, with its data."""
    values = _compute_variables(model, draws, rng)
    # PyMC labels the variables and collects the data, for draws that it takes as one chain.
    labelled = pm.to_inference_data(prior=values, model=model)
    flat, shape = labelled["prior"].to_dataset(), (chains, len(draws.indices) // chains)
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    posterior = xr.Dataset(
        {name: (flat[name].dims, x.reshape(*shape, *x.shape[1:])) for name, x in values.items()},
        coords={**flat.drop_dims(["chain", "draw"]).coords, **coords},
        attrs=flat.attrs,
    )
    statistics = xr.Dataset({"draw_id": (list(coords), draws.indices.reshape(shape))}, coords)
    groups = {
        name: x.to_dataset() for name, x in labelled.children.items() if name.endswith("data")
    }
    return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": statistics, **groups})


def _compute_variables(
    model: pm.Model, draws: ModelDraws, rng: np.random.Generator
) -> dict[str, Array]:
    """Evaluate the variables once per distinct draw. Predictions are drawn forward."""
    variables, density = [*model.free_RVs, *model.deterministics], draws.density
    batch = Batch(density.replace_variables(variables), density.values, density.observed)
    evaluate, seed = batch.bind(density.data), rng.integers(2**63)

    def evaluate_block(block: slice) -> list[Array]:
        stacks = [stack[block] for stack in draws.stacks]
        return evaluate(len(stacks[0]), stacks, np.random.default_rng([seed, block.start]))

    def store_block(block: slice) -> None:
        rows = slice(*np.searchsorted(draws.indices, [block.start, block.stop]))
        for result, output in zip(results, evaluate_block(block), strict=True):
            np.take(output, draws.indices[rows] - block.start, 0, out=result[rows], mode="clip")

    templates = evaluate_block(slice(0, 1))
    results = [np.empty((len(draws.indices), *x.shape[1:]), x.dtype) for x in templates]
    row_size = max(sum(x.size for x in templates), _BLOCK_CELLS // _MAX_BLOCK_ROWS)
    with create_block_executor() as pool:
        list(pool.map(store_block, split_into_blocks(len(draws.stacks[0]), row_size, _BLOCK_CELLS)))
    return {str(x.name): result for x, result in zip(variables, results, strict=True)}


def list_chain_problems(trace: xr.DataTree, names: list[str]) -> list[str]:
    """Return one phrase per failed MCMC diagnostic of the variables `names`."""
    problems = []
    statistics = trace["sample_stats"]
    if "diverging" in statistics and (count := int(statistics["diverging"].sum())):
        problems.append(f"{count:,} transitions diverged")
    chains, length = (trace["posterior"].sizes[name] for name in ("chain", "draw"))
    if length < _MIN_ESS_PER_CHAIN:
        return [*problems, f"{length} draws per chain are too few to check convergence"]
    columns = [np.asarray(trace["posterior"][name]).reshape(chains, length, -1) for name in names]
    draws = np.moveaxis(np.concatenate(columns, axis=2, dtype=float), 2, 0)
    draws = draws[np.ptp(draws, axis=(1, 2)) != 0]
    if not len(draws):
        return [*problems, "every variable is constant in the chains"]
    if not (rhat := compute_rhat(draws).max()) <= _MAX_RHAT:
        problems.append(f"the largest R-hat is {rhat:.3f}, above {_MAX_RHAT}")
    if not (ess := np.min(array_stats.ess(draws))) >= _MIN_ESS_PER_CHAIN * chains:
        problems.append(f"the smallest ESS is {ess:.0f}, below {_MIN_ESS_PER_CHAIN} per chain")
    return problems
