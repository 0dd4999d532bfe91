"""`norm_rope` on the stock model's tensors."""

from typing import Any

from torch import Tensor

from cann_ops_tilelang.attention.norm_rope.op import norm_rope


def rotated(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
    """`x` is `[batch, tokens, heads, D]`. The rows of the batch may share their angles."""
    if len(cos) != len(x):
        cos, sin = cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)
    return norm_rope(x.flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1), **options).view(x.shape)
