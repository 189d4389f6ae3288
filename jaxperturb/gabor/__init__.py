"""Gabor layers, the networks of their paper, and training them."""
