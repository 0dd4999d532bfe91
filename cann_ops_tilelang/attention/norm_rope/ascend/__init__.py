"""The Ascend 950 kernels of `norm_rope`, one for each pass, and their launcher."""
