"""Attacks with noise, and the robustness that they measure."""
