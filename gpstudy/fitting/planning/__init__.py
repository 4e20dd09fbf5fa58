"""Forecasting the error at larger sample sizes."""
