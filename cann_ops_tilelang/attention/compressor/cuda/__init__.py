"""The CUDA kernels of `compress_kv`, and their launcher."""
