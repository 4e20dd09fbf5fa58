"""The regressor `KernelRidge`, its validation, and sample size planning."""
