"""The CUDA back end of NSA: one file for each family of kernels, and their launchers."""
