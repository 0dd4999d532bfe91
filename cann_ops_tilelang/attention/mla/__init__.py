"""Sparse multi-head latent attention over lists of tokens, and the op that writes its cache."""
