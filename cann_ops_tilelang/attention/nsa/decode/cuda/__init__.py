"""Calls with a cache on NVIDIA GPUs: the kernels that append tokens, and split-KV decoding."""
