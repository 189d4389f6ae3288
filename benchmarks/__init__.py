"""jaxperturb beside PyTorch and its peers: `python -m benchmarks --help`."""

import os

# Both frameworks share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
