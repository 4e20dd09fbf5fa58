"""The built-in claims, one per module: `bias_variance.py` defines `bias-variance`."""

import pkgutil


def list_claim_names() -> list[str]:
    """Return the names of the built-in claims, without importing any."""
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]
