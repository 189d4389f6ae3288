"""Perturb images through a classifier, in JAX."""

from lazy_loader import attach_stub

__version__ = "0.1.0"

# The names are in __init__.pyi. Each is imported on first use, so that --help does not load JAX.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
