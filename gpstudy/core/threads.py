"""Limits on BLAS threads, and thread pools for independent blocks of work.

The BLAS thread count changes rounding, which NUTS amplifies. Blocks that each use one BLAS thread
give the same result for any number of workers.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded before it can be found.
from threadpoolctl import ThreadpoolController

from gpstudy.core.limits import split_into_blocks
from gpstudy.core.validation import Array

# Each running block takes memory, and needs the GIL between its NumPy calls.
_MAX_WORKERS = 8
# Up to this size, synchronising BLAS threads costs more than they save.
_MAX_SINGLE_THREAD_ROWS = 600
_MIN_THREADED_MULTIPLICATIONS = 10**9
_PRODUCT_BLOCK_ROWS = 512

# The BLAS thread count on entry to each active `limit_blas_threads`, outermost first.
_saved_thread_counts: list[int] = []


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[int]:
    """Limit NumPy and SciPy to one BLAS thread, and yield the number of workers to use.

    That follows the BLAS thread count, and so the CPU affinity, OMP_NUM_THREADS and Dask's limit.
    """
    blas = _get_blas_controller()
    _saved_thread_counts.append(min((library["num_threads"] for library in blas.info()), default=1))
    try:
        with blas.limit(limits=1):
            yield min(_saved_thread_counts[0], _MAX_WORKERS)
    finally:
        _saved_thread_counts.pop()


@contextmanager
def create_block_executor() -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool for blocks of NumPy work. An exception cancels the pending blocks."""
    with limit_blas_threads() as worker_count:
        pool = ThreadPoolExecutor(worker_count)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def call_concurrently(*functions: Callable[[], Any]) -> list[Any]:
    """Return the results of `functions`, which overlap only while NumPy releases the GIL."""
    with create_block_executor() as pool:
        # The context holds NumPy's `errstate`.
        futures = [pool.submit(copy_context().run, function) for function in functions]
        return [future.result() for future in futures]


def multiply_in_threads(A: Array, B: Array) -> Array:
    """Return `A @ B`. A large product of two matrices is split by rows, to use every core."""
    is_large = A.ndim == B.ndim == 2 and len(A) * B.size >= _MIN_THREADED_MULTIPLICATIONS
    if not is_large or len(A) <= _PRODUCT_BLOCK_ROWS:
        return A @ B
    product = np.empty((len(A), B.shape[1]), np.result_type(A, B))
    blocks = split_into_blocks(len(A), 1, _PRODUCT_BLOCK_ROWS)
    call_concurrently(*(partial(np.matmul, A[rows], B, out=product[rows]) for rows in blocks))
    return product


def limit_threads_if_small(row_count: int) -> AbstractContextManager[object]:
    """Return a context that limits BLAS to one thread if `row_count` is small."""
    return limit_blas_threads() if row_count <= _MAX_SINGLE_THREAD_ROWS else nullcontext()
