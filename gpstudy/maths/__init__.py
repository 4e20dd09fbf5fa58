"""Kernels, solvers, KRR, its risk and the theory's formulas. No PyMC, files or printing."""

import lazy_loader

# `gs.theory` is looked up as an attribute of this package.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submodules=["theory"])
