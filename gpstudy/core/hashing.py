"""SHA-256 hashes of bytes, arrays and values. NumPy is not imported."""

import hashlib
from typing import Any


def compute_sha256(content: bytes) -> str:
    """Return the 64-digit hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def hash_array(array: Any) -> str:
    """Return `compute_sha256(array.tobytes())`, without copying a C-contiguous NumPy `array`."""
    return compute_sha256(array.data if array.flags.c_contiguous else array.tobytes())


def compute_checksum(*parts: object) -> str:
    """Return a 16-digit hash of `parts`: of bytes as they are, and of other values' repr."""
    digest = hashlib.sha256()
    for part in parts:
        content = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]
