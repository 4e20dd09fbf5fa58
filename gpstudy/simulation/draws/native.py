"""A log density as machine code that nutpie's threads call without Python.

`nutpie.compile_pymc_model` builds its callbacks anew for every model, which takes seconds. These
callbacks read addresses and shapes from a table, so PyTensor's disk cache can keep one for every
data set and size of a model.

This module uses private parts of nutpie and PyTensor. It is imported only to sample, and `Sampler`
falls back to `PlainNuts` if it fails.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import numba
import numpy as np
import nutpie
import pyarrow as pa
import pymc as pm
import pytensor
from numba.core.ccallback import CFunc
from numba.core.typing import Signature
from nutpie.compile_pymc import CompiledPyMCModel, address_as_void_pointer
from pytensor.graph import rewrite_graph
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, compile_numba_function_src
from pytensor.tensor import TensorVariable

from gpstudy.core.hashing import compute_sha256
from gpstudy.core.validation import Array
from gpstudy.simulation.draws.nuts import (
    POSITION_NAME,
    STATISTIC_NAMES,
    NutsOutput,
    SamplingSchedule,
    compile_with_cache_repair,
    start_sampler,
    wait_for_trace,
)
from gpstudy.simulation.graph.batches import Batch
from gpstudy.simulation.graph.density import Density, build_flat_gradient
from gpstudy.simulation.graph.density_template import DensityTemplate, hoist_parameters

# A change in how nutpie calls a C function would crash the process, and raise no error.
_TESTED_NUTPIE_VERSION = "0.16."

# A positive status tells nutpie to treat the step as a divergence. Two loops are faster than one.
_LOGP_SOURCE = """
def callback(size, x, gradient_out, logp_out, table):
    try:
        logp, gradient = density({arguments})
    except Exception:
        return 1
    logp_out[0] = logp.item()
    finite = np.isfinite(logp_out[0])
    for i in range(size):
        gradient_out[i] = gradient[i]
    for i in range(size):
        finite &= np.isfinite(gradient[i])
    return 0 if finite else 3
"""
_COPY_SOURCE = """
def callback(size, out_size, x, out, table):
    for i in range(size):
        out[i] = x[i]
    return 0
"""
_DOUBLE_POINTER = numba.types.CPointer(numba.float64)
_TABLE_POINTER = numba.types.CPointer(numba.int64)
# The most recently compiled templates. An older one is loaded again from PyTensor's disk cache.
_callback_cache: deque[tuple[DensityTemplate, CFunc]] = deque(maxlen=16)


class NativeNuts:
    """A NUTS backend that compiles a density once for all data sets and sizes."""

    def __init__(self, density: Density) -> None:
        if not nutpie.__version__.startswith(_TESTED_NUTPIE_VERSION):
            raise ImportError(f"NativeNuts is untested with nutpie {nutpie.__version__}")
        template, parameters = hoist_parameters(density)
        self._density = density
        self._callback = get_logp_callback(template)
        self._compute_parameters = Batch(parameters, fixed=density.observed)

    def start(self, schedule: SamplingSchedule, seed: int, data: Sequence[Array]) -> Any:
        start = self._density.flat_start

        def create_initial_point(chain_seed: int) -> Array:
            return start + np.random.default_rng(chain_seed).uniform(-1, 1, len(start))

        compiled = _build_nutpie_model(
            self._callback,
            self._density.start,
            [np.array(stack[0]) for stack in self._compute_parameters(1, fixed=data)],
            create_initial_point,
        )
        return start_sampler(compiled, schedule, seed, return_raw_trace=True)

    def collect_output(self, sampler: Any, schedule: SamplingSchedule) -> NutsOutput:
        chains, statistics = wait_for_trace(sampler).get_arrow_trace()
        retained = slice(schedule.tune + schedule.thin - 1, None, schedule.thin)
        positions = []
        for chain in chains:
            values = pa.array(chain.column(POSITION_NAME)).flatten().to_numpy()
            positions.append(values.reshape(chain.num_rows, -1)[retained])
        arviz_statistics = {
            arviz_name: np.stack(
                [chain.column(nutpie_name).to_numpy()[retained] for chain in statistics]
            )
            for nutpie_name, arviz_name in STATISTIC_NAMES.items()
        }
        return NutsOutput(np.concatenate(positions), arviz_statistics)


def get_logp_callback(template: DensityTemplate) -> CFunc:
    """Return the C function for `template`, compiling or loading it on a cache miss."""
    for cached_template, callback in list(_callback_cache):
        if cached_template.matches(template):
            return callback
    # Fast math lets rounding depend on what was compiled before, and NUTS amplifies rounding.
    with pytensor.config.change_flags(numba__fastmath=False):
        callback = compile_with_cache_repair(lambda: _compile_logp_callback(template))
    _callback_cache.append((template, callback))
    return callback


def _compile_logp_callback(template: DensityTemplate) -> CFunc:
    stable = rewrite_graph(template.logp, include=["canonicalize", "stabilize"], clone=True)
    logp = cast(TensorVariable, stable)
    density = pm.compile(
        template.values + template.parameters,
        [logp, build_flat_gradient(logp, template.values)],
        mode="NUMBA",
        on_unused_input="ignore",
    ).vm.jit_fn  # type: ignore[attr-defined]
    return _compile_c_function(
        _LOGP_SOURCE.format(arguments=_format_arguments(template)),
        numba.int64(numba.int64, numba.intp, _DOUBLE_POINTER, _DOUBLE_POINTER, _TABLE_POINTER),
        CACHED_SRC_FUNCTIONS.get(density.py_func),
        density=density,
    )


def _build_nutpie_model(
    callback: CFunc,
    start: Sequence[Array],
    parameters: Sequence[Array],
    init: Callable[[int], Array],
) -> CompiledPyMCModel:
    """Bind `callback` to its `parameters`. `start` gives the shapes of the free values."""
    arrays = [np.asarray(parameter, order="C") for parameter in parameters]
    table: list[int] = []
    size = 0
    for value in start:
        table += [size * value.itemsize, *value.shape]
        size += value.size
    for array in arrays:
        table += [array.ctypes.data, *array.shape]
    return CompiledPyMCModel(
        dims={},
        compiled_logp_func=callback,
        compiled_expand_func=_compile_copy_callback(),
        initial_point_func=init,
        shared_data=dict(enumerate(arrays)),  # Keeps alive what the table points to.
        shared_var_keys={},
        user_data=np.array(table, dtype=np.int64),
        n_expanded=size,
        shape_info=([POSITION_NAME], [slice(0, size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={POSITION_NAME: (size,)},
        _coords={},
    )


def _format_arguments(template: DensityTemplate) -> str:
    """Return source code that views each input at its address and shape in the table."""
    views = []
    table_index = 0
    for index, tensor in enumerate(template.values + template.parameters):
        entry = f"table[{table_index}]"
        # The entry is an offset into x for a free value, and an address for a parameter.
        address = f"x + {entry}" if index < len(template.values) else entry
        shape = "".join(f"table[{table_index + 1 + axis}], " for axis in range(tensor.ndim))
        views.append(f"carray(pointer({address}), ({shape}), np.{np.dtype(tensor.dtype).name})")
        table_index += 1 + tensor.ndim
    return ", ".join(views)


@functools.cache
def _compile_copy_callback() -> CFunc:
    signature = numba.int64(
        numba.int64, numba.int64, _DOUBLE_POINTER, _DOUBLE_POINTER, _TABLE_POINTER
    )
    return compile_with_cache_repair(lambda: _compile_c_function(_COPY_SOURCE, signature, ""))


def _compile_c_function(
    source: str, signature: Signature, inner_key: str | None, **names: Any
) -> CFunc:
    is_cached = inner_key is not None and pytensor.config.numba__cache
    # Numba imports a cached function's module by name, so the key must change with that name.
    key = compute_sha256(f"{__name__}{source}{inner_key}".encode()) if is_cached else None
    scope = {"__name__": __name__, "np": np, "carray": numba.carray, **names}
    scope["pointer"] = address_as_void_pointer
    function = compile_numba_function_src(source, "callback", scope, cache_key=key)
    return cast(CFunc, numba.cfunc(signature, cache=is_cached)(function))
