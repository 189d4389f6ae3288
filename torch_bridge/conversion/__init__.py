"""From a PyTorch module to a Classifier: tracing, lowering and checking."""
