"""Evidence on kernel ridge regression, PyMC Gaussian processes and sample sizes.

The public names are listed in __init__.pyi. Each is imported on first use, so that the command
line starts quickly.
"""

import lazy_loader

__version__ = "0.3.0.dev0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
