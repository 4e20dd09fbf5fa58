"""The interface of a NUTS backend, and one that uses only nutpie's public API."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from gpstudy.core.errors import InputError
from gpstudy.core.numba_cache import remove_corrupt_files
from gpstudy.core.validation import Array
from gpstudy.simulation.graph.density import Density

POSITION_NAME = "position"
# Maps nutpie's names of the sampler statistics to ArviZ's.
STATISTIC_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "n_steps": "n_steps",
    "depth": "tree_depth",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}


class SamplingSchedule(NamedTuple):
    """The length of a NUTS run. Each chain retains `draws` draws, one in every `thin`."""

    draws: int = 1000
    chains: int = 4
    tune: int = 400
    thin: int = 1


class NutsOutput(NamedTuple):
    """The raw output of NUTS. `positions` has one flat point per row, ordered by chain."""

    positions: Array
    statistics: dict[str, Array]


class NutsBackend(Protocol):
    """A compiled density, ready to be sampled for any data."""

    def start(self, schedule: SamplingSchedule, seed: int, data: Sequence[Array]) -> Any:
        """Start nutpie's sampler in the background for `data`, and return it."""

    def collect_output(self, sampler: Any, schedule: SamplingSchedule) -> NutsOutput:
        """Wait for `sampler`, and return the draws that `schedule` retains."""


class PlainNuts:
    """The reference backend for `NativeNuts`. It compiles every model, which takes seconds."""

    def __init__(self, density: Density) -> None:
        import nutpie

        self._data_names = [f"gpstudy_observed_{index}" for index in range(len(density.data))]
        start = density.flat_start
        # A model of one flat vector omits the variables that are drawn forward.
        with pytensor.config.change_flags(floatX="float64"), pm.Model(model=None) as model:
            position = pm.Flat(POSITION_NAME, shape=len(start), initval=start)
            values = [stack[0] for stack in density.split(position[None])]
            data = map(pytensor.shared, density.data, self._data_names)
            pairs = zip([*density.values, *density.observed], [*values, *data], strict=True)
            pm.Potential("density", cast(TensorVariable, graph_replace(density.logp, list(pairs))))
            self._compiled = compile_with_cache_repair(lambda: nutpie.compile_pymc_model(model))

    def start(self, schedule: SamplingSchedule, seed: int, data: Sequence[Array]) -> Any:
        compiled = self._compiled.with_data(**dict(zip(self._data_names, data, strict=True)))
        return start_sampler(compiled, schedule, seed, save_warmup=False)

    def collect_output(self, sampler: Any, schedule: SamplingSchedule) -> NutsOutput:
        trace = wait_for_trace(sampler)
        retained = slice(schedule.thin - 1, None, schedule.thin)
        statistics = {
            arviz_name: trace["sample_stats"][nutpie_name].values[:, retained]
            for nutpie_name, arviz_name in STATISTIC_NAMES.items()
            if nutpie_name in trace["sample_stats"]
        }
        return NutsOutput(
            np.concatenate(trace["posterior"][POSITION_NAME].values[:, retained]), statistics
        )


def compile_with_cache_repair[T](compile_function: Callable[[], T]) -> T:
    """Call `compile_function`, and retry if it fails while PyTensor's cache has corrupt files."""
    try:
        return compile_function()
    except Exception:
        # The cache can hold thousands of files, so it is scanned only after a failure.
        if not remove_corrupt_files(str(pytensor.config.base_compiledir / "numba")):
            raise
    return compile_function()


def start_sampler(compiled: Any, schedule: SamplingSchedule, seed: int, **options: bool) -> Any:
    """Start nutpie's sampler on the `compiled` model, without blocking."""
    import nutpie

    # A blocking call would swallow Ctrl-C and return the unfinished chains as a result.
    return nutpie.sample(
        compiled,
        draws=schedule.draws * schedule.thin,
        tune=schedule.tune,
        chains=schedule.chains,
        seed=seed,
        progress_bar=False,
        blocking=False,
        **options,
    )


def wait_for_trace(sampler: Any) -> Any:
    """Return the trace of `sampler`. Only a failure to initialise becomes an `InputError`."""
    try:
        with warnings.catch_warnings():
            # ArviZ suspects swapped dimensions whenever there are fewer draws than chains.
            warnings.filterwarnings("ignore", "Found chain dimension to be longer than draw")
            return sampler.wait()
    except RuntimeError as error:
        if "initialization" not in str(error).lower():
            raise
        raise InputError(
            "the model cannot be sampled: near its initial point, its log density or gradient is "
            "not finite or raises an error. PyMC's model.debug() shows where"
        ) from error
