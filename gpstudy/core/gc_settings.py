"""Garbage collector settings for the processes that gpstudy owns: the command and its workers."""

import atexit
import gc


def configure_garbage_collection() -> None:
    """Collect less often, and skip the collection on exit, which takes a second with PyMC."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
