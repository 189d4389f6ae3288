"""From an exported PyTorch program to a jaxperturb graph."""

# Importing these modules fills the table of lowerings.
from torch_bridge.lowering import fourier, layout, patches, pointwise, products, reductions, spatial  # noqa: F401
