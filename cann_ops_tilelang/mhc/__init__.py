"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed at each layer.

`pre/` is the step before a layer, and `post/` the step after it.
"""
