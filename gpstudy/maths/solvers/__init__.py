"""Solvers for K + diag(ridge). `interface.py` defines them, and `selection.py` selects one."""
