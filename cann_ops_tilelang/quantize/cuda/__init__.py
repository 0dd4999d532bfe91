"""The quantiser's kernel for NVIDIA GPUs, and its launcher."""
