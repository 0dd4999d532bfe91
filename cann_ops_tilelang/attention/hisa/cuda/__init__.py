"""HISA on NVIDIA GPUs: one file for each kernel, and the launcher that joins them."""
