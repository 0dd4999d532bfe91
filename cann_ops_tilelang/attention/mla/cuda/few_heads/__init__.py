"""The forward pass on Hopper for up to 16 heads, which is what tensor parallelism leaves.

Start at `main_loop.py`.
"""
