"""XAttention's TileLang kernels for NVIDIA GPUs."""
