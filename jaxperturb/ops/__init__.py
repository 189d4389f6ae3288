"""Array operations that run on any device. The faster CPU forms of some of them are in `cpu`."""
