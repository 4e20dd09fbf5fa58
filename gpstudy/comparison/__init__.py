"""Hypothesis tests, controls, verdicts, chain diagnostics and gaps between distributions."""
