"""The kernels that pick each row's best blocks and best tokens, built from `_cuda.topk`.

`blocks` and `tokens` are for many rows. The streaming kernels are for few rows or very long ones.
"""
