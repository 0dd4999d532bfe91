"""The CUDA code that several NSA ops share, such as the main loops of their attention kernels.

A *query-major* CTA holds a tile of queries, and loops over their keys. A *key-major* CTA holds a
tile of keys, and loops over their queries. A *step* is one turn of such a loop. A *band* is a mask
under which each query sees consecutive keys, as in the compressed and the sliding branch.
"""
