"""Hyperparameter tuning, and the tuned fit."""
