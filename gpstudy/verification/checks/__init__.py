"""Comparing a model or a trace with the reference. A check returns data, never a diagnosis."""
