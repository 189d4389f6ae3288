"""Perturb images through a classifier, in JAX."""

from lazy_loader import attach_stub

__version__ = "0.1.0"

# The names are in __init__.pyi. Each is imported on first use, so that --help does not load JAX.
__getattr__, _, _names = attach_stub(__name__, __file__)
# Flax is optional, and only GaborLayer needs it.
__all__ = [name for name in _names if name != "GaborLayer"]


def __dir__() -> list[str]:
    return __all__
