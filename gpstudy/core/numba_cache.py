"""Removal of corrupt Numba cache files, on which Numba raises and does not recompile."""

# The import contract of gpstudy.maths forbids pathlib.
# ruff: noqa: PTH107, PTH118, PTH123, PTH207

import contextlib
import glob
import os
import pickletools
from collections import deque

# An index file holds Numba's version and the index. A data file holds one compiled function.
_PICKLE_COUNTS = {".nbi": 2, ".nbc": 1}


def remove_corrupt_files(directory: str, pattern: str = "*") -> int:
    """Remove the corrupt cache files in `directory` that match `pattern`. Return their count."""
    removed_count = 0
    for suffix, pickle_count in _PICKLE_COUNTS.items():
        for name in glob.glob(pattern + suffix, root_dir=directory):
            path = os.path.join(directory, name)
            # Another process may remove the same file.
            with contextlib.suppress(FileNotFoundError):
                if not _has_complete_pickles(path, pickle_count):
                    removed_count += 1
                    os.remove(path)
    return removed_count


def _has_complete_pickles(path: str, pickle_count: int) -> bool:
    """Return whether the file is exactly `pickle_count` pickles, which are parsed and not run."""
    with open(path, "rb") as file:
        try:
            for _ in range(pickle_count):
                deque(pickletools.genops(file), maxlen=0)
        # A corrupt length field can request any amount of memory.
        except (ValueError, MemoryError, OverflowError):
            return False
        return not file.read(1)
