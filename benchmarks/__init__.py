"""jaxperturb beside PyTorch and its peers: `python -m benchmarks --help`."""
