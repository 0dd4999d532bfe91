"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed at each layer."""
