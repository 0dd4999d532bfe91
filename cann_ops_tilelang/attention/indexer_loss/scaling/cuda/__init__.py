"""The CUDA kernel that scales a gradient."""
