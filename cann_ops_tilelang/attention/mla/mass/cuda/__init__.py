"""The CUDA kernel of `attention_mass`."""
