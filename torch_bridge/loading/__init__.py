"""Finding networks, weights and data sets by name or by path."""
