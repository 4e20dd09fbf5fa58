"""The registry of named kernels, and the evaluation and validation of any kernel."""
