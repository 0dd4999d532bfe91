"""The quantiser on NVIDIA GPUs."""
