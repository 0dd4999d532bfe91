"""The CUDA kernel that scales the gradients."""
