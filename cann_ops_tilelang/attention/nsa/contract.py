"""What the NSA ops share: their limits, settings, layouts and checks.

A *row* is one query head of one token. A *group* is the query heads that read one KV head, and a
*member* is one of them. A token's *position* counts from the start of its sequence. An *entry* is
a compressed key or value, and stands for `kernel_size` tokens.
"""

import collections
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    attention_dtypes,
    require_device,
    require_dtype,
    require_factor,
    require_one_of,
    require_optional_number,
    require_range,
    require_rank,
    require_shape,
    require_types,
)

SCHEDULES = ("auto", "nsa", "fsa")
HEAD_DIMS = (64, 128)
BLOCK_SIZES = (32, 64, 128)
KERNEL_STRIDES = (4, 8, 16, 32, 64, 128)
MAX_KERNEL_SIZE = 128
MAX_GROUP = 32
MAX_TOPK = 64
# Kernels count tokens, and rows of `q`, in 32 bits.
MAX_TOKENS = 2**24
MAX_SEQUENCES = 2**20
MAX_HEADS = 512
MAX_ROWS = 2**30
BRANCHES = 3
COMPRESSED, SELECTED, SLIDING = range(BRANCHES)  # the order of the gates

# A row's statistics. Its probabilities are `exp2((q . k - origin) * scale * log2(e) - lse)`: one
# FP32 number could not hold both the size of a large logit and what tells it from its neighbours.
STATISTICS = 2
ORIGIN, LSE = range(STATISTICS)

# Each op first turns its offsets into a table, `sequences`, with a column for each sequence. The
# first column is for the tokens before all sequences, and the last but one for those after them.
# Those tokens see no keys. The last column only marks the end of the tokens.
# Offsets are clamped to their tensor and raised to the one before, so every token is in one column.
FIELDS, EXTRA_COLUMNS = 3, 3
FIRST_TOKEN, FIRST_KEY, KEY_COUNT = range(FIELDS)


class Settings(NamedTuple):
    kernel_size: int = 32
    kernel_stride: int = 16
    block_size: int = 64
    topk: int = 16
    init_blocks: int = 1
    local_blocks: int = 2
    window_size: int = 512

    @property
    def stride_bits(self) -> int:
        """The base-2 logarithm of `kernel_stride`."""
        return self.kernel_stride.bit_length() - 1

    @property
    def pooling(self) -> dict[int, int]:
        """The weight of each entry in a block's score, by its offset from the block's first entry.

        It is the number of strides of tokens that the entry and the block have in common.
        """
        overlap = range(1 - self.kernel_size // self.kernel_stride, 1)
        inside = range(self.block_size // self.kernel_stride)
        return collections.Counter(map(sum, itertools.product(overlap, inside)))


DEFAULTS = Settings()


def new_table(cu_seqlens: Tensor) -> Tensor:
    return cu_seqlens.new_empty((FIELDS, cu_seqlens.shape[0] - 1 + EXTRA_COLUMNS))


def scale_of(q: Tensor, softmax_scale: float | None) -> float:
    return q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale


def autocasts(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def require_option_types(softmax_scale: object, schedule: object) -> float | None:
    require_types(str, schedule=schedule)
    return require_optional_number("softmax_scale", softmax_scale)


def refuse_cached_backward(cached: bool) -> None:
    if cached:
        raise NotImplementedError(
            "the cached form (cu_seqlens_k) is forward only: call it under torch.no_grad()"
        )


def check_kernel(kernel_size: int, kernel_stride: int) -> None:
    require_one_of("kernel_stride", kernel_stride, KERNEL_STRIDES)
    require_range("kernel_size", kernel_size, kernel_stride, MAX_KERNEL_SIZE)
    if kernel_size % kernel_stride:
        raise ValueError(
            f"kernel_size must be a multiple of kernel_stride ({int(kernel_stride)}), "
            f"got {int(kernel_size)}"
        )


def check_settings(settings: Settings) -> None:
    check_kernel(settings.kernel_size, settings.kernel_stride)
    require_one_of("block_size", settings.block_size, BLOCK_SIZES)
    require_range(
        "kernel_stride",
        settings.kernel_stride,
        KERNEL_STRIDES[0],
        settings.block_size,
        " (block_size)",
    )
    require_range("topk", settings.topk, 1, MAX_TOPK)
    require_range("init_blocks", settings.init_blocks, 0, settings.topk, " (topk)")
    spare = settings.topk - settings.init_blocks
    require_range("local_blocks", settings.local_blocks, 0, spare, " (topk - init_blocks)")
    require_range("window_size", settings.window_size, 0, MAX_TOKENS)


def check_options(softmax_scale: float | None, schedule: str) -> None:
    require_factor("softmax_scale", softmax_scale)
    require_one_of("schedule", schedule, SCHEDULES)


def check_heads(query_name: str, query_heads: int, kv_name: str, kv_heads: int) -> None:
    require_range(query_name, query_heads, 1, MAX_HEADS)
    require_range(kv_name, kv_heads, 1, MAX_HEADS)
    if query_heads % kv_heads or query_heads > MAX_GROUP * kv_heads:
        raise ValueError(
            f"{query_name} must be 1 to {MAX_GROUP} times {kv_name} ({int(kv_heads)}), "
            f"and a whole multiple, got {int(query_heads)}"
        )


def check_packed(name: str, x: Tensor, *axes: str, autocast: bool = False) -> None:
    require_rank(name, x, *axes)
    require_dtype(name, x, *(FLOAT_DTYPES if autocast else attention_dtypes(x)))
    require_range(f"{name}'s token count", x.shape[0], 0, MAX_TOKENS)
    require_one_of(f"{name}'s head dimension", x.shape[2], HEAD_DIMS)


def check_bounds(cu_seqlens: Tensor) -> None:
    require_rank("cu_seqlens", cu_seqlens, "sequences + 1")
    require_dtype("cu_seqlens", cu_seqlens, torch.int32)
    require_range("cu_seqlens' length", cu_seqlens.shape[0], 2, MAX_SEQUENCES + 1)


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    check_packed("q", q, "T", "Hq", "D")
    require_device("q", q, k=k, v=v, cu_seqlens=cu_seqlens)
    require_rank("k", k, "T", "Hkv", "D")
    (tokens, query_heads, dim), (key_rows, kv_heads, _) = q.shape, k.shape
    check_heads("q's head count", query_heads, "k's head count", kv_heads)
    require_range("q's tokens x heads", tokens * query_heads, 0, MAX_ROWS)
    check_bounds(cu_seqlens)
    if cu_seqlens_k is None:
        require_shape("k", k, "[T, Hkv, D]", tokens, kv_heads, dim)
    else:
        require_shape("k", k, "[Tk, Hkv, D]", key_rows, kv_heads, dim)
        require_range("k's token count", key_rows, 0, MAX_TOKENS)
        require_device("q", q, cu_seqlens_k=cu_seqlens_k)
        require_dtype("cu_seqlens_k", cu_seqlens_k, torch.int32)
        require_shape("cu_seqlens_k", cu_seqlens_k, "[sequences + 1]", cu_seqlens.shape[0])
    require_shape("v", v, "k.shape", key_rows, kv_heads, dim)
    require_dtype("k", k, q.dtype)
    require_dtype("v", v, q.dtype)
    check_options(softmax_scale, schedule)
