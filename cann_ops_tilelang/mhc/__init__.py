"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed at each layer.

Each op has a folder. `post/` is the step after a layer.
"""
