"""Identifying a model's Gaussian process without an intended problem."""
