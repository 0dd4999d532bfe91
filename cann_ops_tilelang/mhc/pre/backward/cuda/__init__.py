"""The CUDA kernels of `mhc_pre`'s backward pass, and their launcher."""
