"""Sparse MLA on NVIDIA GPUs."""
