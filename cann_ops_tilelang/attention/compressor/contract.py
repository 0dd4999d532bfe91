"""What `compress_kv` accepts, and the shapes of its results."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)

MIN_RATIO, MAX_RATIO = 2, 128
# With these, the kernels can count their work items in 32 bits.
MAX_TOKENS = 2**24
MAX_SEQUENCES = 2**20
MAX_WIDTH = 2**14


def compress_kv(
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> tuple[Tensor, Tensor]:
    _check(values, gates, cu_seqlens, ratio, bias, overlap)
    tokens, width = values.shape
    entries = values.new_empty(tokens // ratio, width // 2 if overlap else width)
    return entries, cu_seqlens.new_empty(cu_seqlens.shape)


def compress_kv_backward(
    grad_entries: Tensor,
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `values`, `gates` and `bias`. Without a bias, the last is empty."""
    grad_bias = values.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return values.new_empty(values.shape), gates.new_empty(gates.shape), grad_bias


@remembered
def _check(
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> None:
    require_range("ratio", ratio, MIN_RATIO, MAX_RATIO)
    require_rank("values", values, "T", "W")
    tokens, width = values.shape
    require_range("values' number of tokens T", tokens, 0, MAX_TOKENS)
    require_range("values' width W", width, 1, MAX_WIDTH)
    if overlap and width % 2:
        raise ValueError(f"with overlap, values' width W must be even, got {int(width)}")
    require_dtype("values", values, *FLOAT_DTYPES)
    require_dtype("gates", gates, *FLOAT_DTYPES)
    require_shape("gates", gates, "[T, W]", tokens, width)
    require_rank("cu_seqlens", cu_seqlens, "sequences + 1")
    require_dtype("cu_seqlens", cu_seqlens, torch.int32)
    require_range("cu_seqlens' length", cu_seqlens.shape[0], 2, MAX_SEQUENCES + 1)
    require_device("values", values, gates=gates, cu_seqlens=cu_seqlens, bias=bias)
    if bias is not None:
        require_dtype("bias", bias, *FLOAT_DTYPES)
        require_shape("bias", bias, "[ratio, W]", ratio, width)
