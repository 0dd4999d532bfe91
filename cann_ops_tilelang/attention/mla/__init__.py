"""Sparse multi-head latent attention over lists of tokens, and the op that writes its cache.

What all back ends share stands here: the contract, the cache's formats and layouts, the reference.
"""
