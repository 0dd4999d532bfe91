"""The paged indexer and the cache's writers on the Ascend 950.

Only the kernels that know about pages are here. The others are those of `hisa/ascend`.
"""
