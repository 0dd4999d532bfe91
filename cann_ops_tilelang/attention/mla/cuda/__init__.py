"""Sparse MLA on NVIDIA GPUs: `launcher.py` starts the kernels that `programs.py` lists.

Read the forward pass from `attend.py`, the backward pass from `gradients.py`, and the cache's
writer in `store.py`.
"""
