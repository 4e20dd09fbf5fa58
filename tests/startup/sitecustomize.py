"""Imported on startup by the tests' subprocesses, which then import PyMC 20% faster."""

from gpstudy.core.gc_settings import configure_garbage_collection

configure_garbage_collection()
