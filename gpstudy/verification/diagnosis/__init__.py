"""Explaining the outcome of a check. To add a known fault, see `faults.py`."""
