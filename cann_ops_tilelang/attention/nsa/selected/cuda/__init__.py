"""The selected branch on NVIDIA GPUs, on the query-major (NSA) and the key-major (FSA) schedule.

Kernels work on tiles of at most 64 keys, so a block is one tile or two. A *pick* is one of the
tiles that a token lists, and is numbered by its place in that list. To *route* a pick is to add its
token to the tile's list of tokens, which a key-major kernel then works through.
"""
