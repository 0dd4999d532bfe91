"""The CUDA kernels of the forward pass of `mhc_pre` and `mhc_post_pre`, and their launcher."""
