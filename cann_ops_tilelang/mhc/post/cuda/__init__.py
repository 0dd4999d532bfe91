"""The CUDA kernels of `mhc_post`, one for each pass, and their launcher."""
