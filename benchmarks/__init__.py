"""jaxperturb beside PyTorch and its peers: `python -m benchmarks --help`."""

import os

# JAX would otherwise take most of a GPU's memory, which PyTorch needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
