"""From an exported PyTorch program to a jaxperturb graph."""

# Importing these modules fills the table of lowerings.
from torch_bridge.conversion.lowering import (  # noqa: F401
    fourier,
    gradients,
    layout,
    patches,
    pointwise,
    products,
    reductions,
    spatial,
)
