"""PyTorch classifiers as pure JAX, and the references that jaxperturb is checked against."""

from torch_bridge.conversion import convert
from torch_bridge.errors import ConversionError, UnsupportedOperatorError
from torch_bridge.loading import load, load_source
from torch_bridge.tensors import to_jax, to_tensor

__all__ = [
    "ConversionError",
    "UnsupportedOperatorError",
    "convert",
    "load",
    "load_source",
    "to_jax",
    "to_tensor",
]
