"""Explanations: one file for each method."""
