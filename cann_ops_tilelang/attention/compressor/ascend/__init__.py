"""The Ascend 950 kernels of `compress_kv`, and their launcher."""
