"""Building PyMC models, drawing from them, and sampling them with NUTS."""
