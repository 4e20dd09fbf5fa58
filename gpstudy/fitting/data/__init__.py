"""The rows and columns that a model is fitted to."""
