"""Errors, argument validation, limits, threads and hashing, which every other package uses."""
