"""Compilation of the recursions with Numba, with a disk cache and stack-allocated arrays."""

import zlib
from collections.abc import Callable
from importlib import resources
from typing import Any, cast

import numba
from numba.extending import intrinsic

from gpstudy.core.limits import MAX_MARKOV_STATES
from gpstudy.core.numba_cache import remove_corrupt_files

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_SHARED_FILES = [resources.files(__package__) / f"{x}.py" for x in ("compiling", "steps", "root")]
# Numba and PyTensor do not notice a change to a file that cached code calls into.
SOURCE_DIGEST = zlib.crc32(b"".join(file.read_bytes() for file in _SHARED_FILES))


def compile_recursion[F: Callable[..., Any]](recursion: F) -> F:
    """Compile `recursion` on first use, and cache the code on disk if a directory is writable."""
    recursion.__qualname__ += f"_{SOURCE_DIGEST:x}"
    try:
        dispatcher: Any = numba.njit(cache=True, **_OPTIONS)(recursion)
    except RuntimeError:
        return cast(F, numba.njit(**_OPTIONS)(recursion))
    name = f"{recursion.__name__}_{SOURCE_DIGEST:x}"
    try:
        remove_corrupt_files(dispatcher.stats.cache_path, f"*.{name}-*")
    except OSError:
        return cast(F, numba.njit(**_OPTIONS)(recursion))
    return cast(F, dispatcher)


def compile_inline[F: Callable[..., Any]](step: F) -> F:
    """Compile `step` for inlining into the recursions. It cannot be called from Python."""
    options: dict[str, Any] = {
        "forceinline": True,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return cast(F, numba.njit(**options | _OPTIONS)(step))


def _define_stack_allocation(typing_context: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        double = context.get_value_type(numba.float64)
        # In the entry block, the allocation happens once per call, even inside a loop.
        with builder.goto_entry_block():
            return builder.alloca(double, size=MAX_MARKOV_STATES**2)

    return numba.types.CPointer(numba.float64)(), generate_code


# `carray(stack_space(), shape)` is an uninitialised array that can live in registers.
allocate_stack: Any = intrinsic(_define_stack_allocation)
carray: Any = numba.carray
