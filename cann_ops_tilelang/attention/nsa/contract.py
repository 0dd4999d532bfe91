"""What the NSA ops accept."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import (
    require_device,
    require_dtype,
    require_factor,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
    require_types,
)

BACKENDS = {"CPU": f"{__package__}.reference", "CUDA": f"{__package__}.cuda.launcher"}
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
# Compressed, selected and sliding, in the order of the gates.
BRANCHES = 3


class Settings(NamedTuple):
    kernel_size: int = 32
    kernel_stride: int = 16
    block_size: int = 64
    topk: int = 16
    init_blocks: int = 1
    local_blocks: int = 2
    window_size: int = 512

    @property
    def pooling(self) -> dict[int, int]:
        """A block's score: the weight of each entry, by its offset from the block's first."""
        overlap = range(1 - self.kernel_size // self.kernel_stride, 1)
        inside = range(self.block_size // self.kernel_stride)
        return collections.Counter(map(sum, itertools.product(overlap, inside)))


DEFAULTS = Settings()


class Bounds(NamedTuple):
    """Where the sequences lie. `key_ends` ends with one entry for each, as `cu_seqlens_k` does."""

    cu_seqlens: Tensor
    cu_seqlens_k: Tensor
    key_ends: Tensor

    @classmethod
    def of(
        cls, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None = None, key_ends: Tensor | None = None
    ) -> "Bounds":
        queries = cu_seqlens.contiguous()
        keys = queries if cu_seqlens_k is None else cu_seqlens_k.contiguous()
        return cls(queries, keys, keys if key_ends is None else key_ends.contiguous())


def scale_of(q: Tensor, softmax_scale: float | None) -> float:
    return q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale


def autocasts(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def check_option_types(softmax_scale: object, schedule: object, cu_seqlens_k: object) -> None:
    require_types((float, int, type(None)), softmax_scale=softmax_scale)
    require_types(str, schedule=schedule)
    require_types((Tensor, type(None)), cu_seqlens_k=cu_seqlens_k)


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
            f"kernel_size must be a multiple of kernel_stride ({kernel_stride}), got {kernel_size}"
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
    if schedule not in SCHEDULES:
        raise ValueError(f"schedule must be 'auto', 'nsa' or 'fsa', got {schedule!r}")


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
    wide = (torch.float32,) if autocast or x.device.type != "cuda" else ()
    require_dtype(name, x, torch.bfloat16, torch.float16, *wide)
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
    check_heads("q's head count", q.shape[1], "k's head count", k.shape[1])
    require_range("q's tokens x heads", q.shape[0] * q.shape[1], 0, MAX_ROWS)
    check_bounds(cu_seqlens)
    if cu_seqlens_k is None:
        require_shape("k", k, "[T, Hkv, D]", q.shape[0], k.shape[1], q.shape[2])
    else:
        require_shape("k", k, "[Tk, Hkv, D]", k.shape[0], k.shape[1], q.shape[2])
        require_range("k's token count", k.shape[0], 0, MAX_TOKENS)
        require_device("q", q, cu_seqlens_k=cu_seqlens_k)
        require_dtype("cu_seqlens_k", cu_seqlens_k, torch.int32)
        require_shape("cu_seqlens_k", cu_seqlens_k, "[sequences + 1]", cu_seqlens.shape[0])
    require_shape("v", v, "k.shape", *k.shape)
    require_dtype("k", k, q.dtype)
    require_dtype("v", v, q.dtype)
    check_options(softmax_scale, schedule)


def check_blocks(q: Tensor, k: Tensor, block_indices: Tensor, block_size: int) -> None:
    require_one_of("block_size", block_size, BLOCK_SIZES)
    require_device("q", q, block_indices=block_indices)
    require_dtype("block_indices", block_indices, torch.int32, torch.int64)
    require_rank("block_indices", block_indices, "Hkv", "T", "n")
    topk = block_indices.shape[2]
    require_shape("block_indices", block_indices, "[Hkv, T, n]", k.shape[1], q.shape[0], topk)
    require_range("block_indices' last dimension", topk, 1, MAX_TOPK)


def check_branches(
    q: Tensor,
    k: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    values: Sequence[int],
) -> Settings:
    settings = Settings(*map(int, values))
    check_settings(settings)
    require_device("q", q, k_compressed=k_compressed, v_compressed=v_compressed, gates=gates)
    for name, entries in (("k_compressed", k_compressed), ("v_compressed", v_compressed)):
        require_dtype(name, entries, q.dtype)
        axes = "[Tk // kernel_stride, Hkv, D]"
        require_shape(name, entries, axes, k.shape[0] // settings.kernel_stride, *k.shape[1:])
    require_dtype("gates", gates, *dict.fromkeys((q.dtype, torch.float32)))
    require_shape("gates", gates, "[T, Hq, 3]", q.shape[0], q.shape[1], BRANCHES)
    return settings


def check_compression(
    x: Tensor,
    cu_seqlens: Tensor,
    weight: Tensor | None,
    position: Tensor | None,
    kernel_size: int,
    kernel_stride: int,
) -> None:
    autocast = autocasts(x)
    check_kernel(kernel_size, kernel_stride)
    check_packed("x", x, "T", "Hkv", "D", autocast=autocast)
    require_range("x's head count", x.shape[1], 1, MAX_HEADS)
    require_device("x", x, cu_seqlens=cu_seqlens)
    check_bounds(cu_seqlens)
    _, heads, dim = x.shape
    for name, tensor, axes, rows in (
        ("weight", weight, "[Hkv, kernel_size * D, D]", kernel_size * dim),
        ("position", position, "[Hkv, kernel_size, D]", kernel_size),
    ):
        if tensor is not None:
            require_device("x", x, **{name: tensor})
            require_shape(name, tensor, axes, heads, rows, dim)
            lowered = (torch.bfloat16, torch.float16, torch.float32) if autocast else (x.dtype,)
            require_dtype(name, tensor, *lowered)
