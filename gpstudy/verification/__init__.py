"""Checking that a PyMC model or trace is the Gaussian process of a problem."""
