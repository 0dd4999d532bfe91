"""The indexer on NVIDIA GPUs. `planners` size a call, and `stages` launches its kernels.

The kernel that plans a chunk's rows is here, with what all kernels read. The others are in `score`,
`select` and `candidates`.
"""
