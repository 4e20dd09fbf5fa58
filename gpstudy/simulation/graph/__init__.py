"""Building, rewriting and evaluating PyTensor graphs."""
