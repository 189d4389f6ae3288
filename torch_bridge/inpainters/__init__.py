"""Inpainting networks as PyTorch modules, and their conversion."""
