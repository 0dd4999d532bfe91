"""Brings the inputs to the sizes and dtypes that kernels are built for, on any accelerator.

Zeros change no score. Queries are widened a chunk at a time, so the copies are bounded.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.layouts import as_aligned

KERNEL_HEADS, KERNEL_DIMS = (16, 32, 64), (64, 128)

# The shape and dtype of a copy, or None if kernels can take the tensor as it is.
Copy = tuple[tuple[int, ...], torch.dtype] | None


class Widths(NamedTuple):
    """The kernels' sizes, and which inputs differ from what they take."""

    heads: int
    dim: int
    q: bool = False
    weights: bool = False
    k: bool = False
    k_scale: bool = False

    @classmethod
    def of(
        cls, heads: int, dim: int, scale_dtype: torch.dtype, weights_dtype: torch.dtype
    ) -> "Widths":
        wide_heads = max(1 << (heads - 1).bit_length(), KERNEL_HEADS[0])
        few_heads, few_dims = heads < wide_heads, dim < KERNEL_DIMS[0]
        return cls(
            heads=wide_heads,
            dim=max(dim, KERNEL_DIMS[0]),
            q=few_heads or few_dims,
            weights=few_heads or weights_dtype != torch.float32,
            k=few_dims,
            k_scale=scale_dtype != torch.float32,
        )

    def query_copies(self, rows: int) -> tuple[Copy, Copy]:
        return (
            ((rows, self.heads, self.dim), torch.float8_e4m3fn) if self.q else None,
            ((rows, self.heads), torch.float32) if self.weights else None,
        )

    def key_copies(self, keys: int) -> tuple[Copy, Copy]:
        return (
            ((keys, self.dim), torch.float8_e4m3fn) if self.k else None,
            ((keys,), torch.float32) if self.k_scale else None,
        )


def widen(source: Tensor, copy: Tensor | None) -> Tensor:
    """`source` as kernels take it: in the first rows of `copy`, if it needs one."""
    if copy is None:
        return as_aligned(source)
    target = result = copy[: len(source)]
    if source.dtype == torch.float8_e4m3fn:  # bytes have more operators
        source, target = source.view(torch.uint8), target.view(torch.uint8)
    if source.shape != target.shape:
        target.zero_()
    target[tuple(map(slice, source.shape))] = source
    return result
