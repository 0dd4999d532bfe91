"""Inputs of `norm_rope`."""

from typing import NamedTuple

import torch


class Shape(NamedTuple):
    dim: int
    rope_dim: int
    eps: float | None
    inverse: bool = False
    dtype: torch.dtype = torch.bfloat16
    angles_dtype: torch.dtype = torch.bfloat16


QUERIES, OUTPUT, INDEXER = Shape(512, 64, 1e-6), Shape(512, 64, None, True), Shape(128, 64, None)
# Rows that no vector fits, and vectors that don't divide among the lanes.
ODD = Shape(22, 6, 0.1, True, torch.float32, torch.float32)
MIXED = Shape(192, 64, 1e-5, False, torch.float16, torch.float32)


class Case(NamedTuple):
    x: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    eps: float | None
    inverse: bool
    grad: torch.Tensor

    def call(self, op, **options):
        return op(*self[:3], eps=self.eps, inverse=self.inverse, **options)


def make(shape, tokens, heads, device="cpu"):
    rng = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, tokens, heads, shape.dim, generator=rng)
    x = x * (0.1 + 4 * torch.rand(tokens, heads, 1, generator=rng))
    angles = 7 * torch.rand(tokens, shape.rope_dim // 2, generator=rng).repeat_interleave(2, 1)
    # YaRN scales both, so the backward pass must not take the rotation for orthogonal.
    cos, sin = ((1.2 * t).to(shape.angles_dtype).to(device) for t in (angles.cos(), angles.sin()))
    x, grad = (each.to(shape.dtype).to(device) for each in (x, grad))
    return Case(x, cos, sin, shape.eps, shape.inverse, grad)
