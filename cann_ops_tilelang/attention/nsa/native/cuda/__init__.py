"""The compressed and the sliding branch, the choice of blocks and the gates on NVIDIA GPUs.

Both of those branches attend to a band. The selected branch's kernels are in `selected/cuda`.
"""
