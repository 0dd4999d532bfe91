"""The CUDA kernels of `norm_rope`, one for each pass, and their launcher."""
