"""From a traced PyTorch program to a jaxperturb graph.

A *lowering* translates one ATen operator, PyTorch's lowest level, into nodes of the graph. It takes
the `Builder`, always called `b`, and then the operator's own arguments. A tensor among them is a
`Value` if it depends on the image, and a plain `torch.Tensor` if it is a constant. PyTorch passes
keyword-only arguments by name, so those keep ATen's names.

`builder.py` defines these types, `program.py` walks the trace, and `registry.py` holds the table of
lowerings. `custom.py` lets users add to it, and the other modules hold ours, by topic.
"""

# Importing these modules fills the table of lowerings.
from torch_bridge.conversion.lowering import (  # noqa: F401
    fourier,
    gabor,
    gradients,
    indexing,
    layout,
    matmul,
    noise,
    normalization,
    patches,
    pointwise,
    reductions,
    spatial,
)
