"""Work that is split over threads gives the same result for any number of them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpstudy.core import threads


@pytest.mark.parametrize("left_shape", [(1100, 30), (30,), (2, 600, 30)])
def test_threaded_product_does_not_depend_on_thread_count(monkeypatch, left_shape):
    monkeypatch.setattr(threads, "_MIN_THREADED_MULTIPLICATIONS", 1)
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=left_shape), rng.normal(size=(30, 7))
    serial = threads.multiply_in_threads(A, B)
    monkeypatch.setattr(threads, "create_block_executor", lambda: ThreadPoolExecutor(3))
    assert_array_equal(threads.multiply_in_threads(A, B), serial)
    assert_allclose(serial, np.einsum("...i,ij->...j", A, B), atol=1e-12)


def test_concurrent_calls_keep_order_and_numpy_error_state():
    with np.errstate(divide="ignore"):
        assert threads.call_concurrently(lambda: np.log(0), lambda: 1) == [-np.inf, 1]
