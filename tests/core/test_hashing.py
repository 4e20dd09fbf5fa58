"""Array hashes seed tasks, so they must equal the SHA-256 of the array's bytes."""

import hashlib

import numpy as np
import pytest

from gpstudy.core.hashing import hash_array

MATRIX = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize("array", [MATRIX, MATRIX.T, MATRIX[:, ::2], MATRIX[:0]])
def test_array_hash_is_sha256_of_row_major_bytes(array):
    assert hash_array(array) == hashlib.sha256(array.tobytes()).hexdigest()
