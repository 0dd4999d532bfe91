"""What the NSA ops accept, and the shapes of their results."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang._cuda.workspace import new_rounded
from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    attention_dtypes,
    remembered,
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

# The table of sequences, which an op makes from its offsets, has a column for each. Two more hold
# the tokens before and after them all, which see no keys, and a last one only marks the end.
# Offsets are clamped to their tensor and raised to the one before, so every token is in one column.
FIELDS, EXTRA_COLUMNS = 3, 3
FIRST_TOKEN, FIRST_KEY, KEY_COUNT = range(FIELDS)

# What `nsa_extend` notes for each token: its sequence, or -1; its position, or -1 if it has none or
# did not fit; and how many of its sequence's tokens follow it.
NOTES = 3
SEQUENCE, PLACE, LATER = range(NOTES)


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


class Compression(NamedTuple):
    k_weight: Tensor
    v_weight: Tensor
    k_position: Tensor


class Contents(NamedTuple):
    """A cache's tensors. The first axis of each is that of the sequences."""

    k: Tensor
    v: Tensor
    k_compressed: Tensor
    v_compressed: Tensor
    # Compression comes before RoPE, so it needs the last `kernel_size` keys as they were. That of
    # position t is in row t % kernel_size.
    recent_keys: Tensor
    lengths: Tensor

    def as_arguments(
        self, q: Tensor, gates: Tensor, cu_seqlens: Tensor, max_length: int
    ) -> tuple[Tensor, ...]:
        """The tensors with which `nsa_attention` attends to it."""
        starts = torch.arange(len(self.k) + 1, dtype=torch.int32, device=q.device) * self.k.shape[1]
        ends = starts[:-1] + self.lengths.clamp(0, max_length)
        return q, *(each.flatten(0, 1) for each in self[:4]), gates, cu_seqlens, starts, ends


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    schedule: str,
    cu_seqlens_k: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its rows' statistics, and the table of sequences."""
    _check_selected(
        q, k, v, block_indices, block_size, cu_seqlens, cu_seqlens_k, softmax_scale, schedule
    )
    tokens, heads, _ = q.shape
    statistics = q.new_empty((tokens, heads, STATISTICS), dtype=torch.float32)
    return q.new_empty(q.shape), statistics, new_table(cu_seqlens)


def selected_attention_backward(
    grad_out: Tensor,
    grad_statistics: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    block_size: int,
    softmax_scale: float | None,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the statistics, the origin counts as a constant. So does all of a row without keys, to
    which a merge may give a NaN gradient."""
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def nsa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    key_ends: Tensor | None,
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, the three branches, their statistics, the chosen blocks, and the table.

    With `key_ends`, a sequence's keys may stop before those of the next start, as in a cache.
    """
    _check_attention(q, k, v, cu_seqlens, cu_seqlens_k, softmax_scale, schedule)
    checked = Settings(*map(int, settings))
    check_settings(checked)
    require_device("q", q, k_compressed=k_compressed, v_compressed=v_compressed, gates=gates)
    for name, entries in (("k_compressed", k_compressed), ("v_compressed", v_compressed)):
        require_dtype(name, entries, q.dtype)
        axes = "[Tk // kernel_stride, Hkv, D]"
        require_shape(name, entries, axes, k.shape[0] // checked.kernel_stride, *k.shape[1:])
    require_dtype("gates", gates, *dict.fromkeys((q.dtype, torch.float32)))
    require_shape("gates", gates, "[T, Hq, 3]", q.shape[0], q.shape[1], BRANCHES)
    if key_ends is not None:
        require_shape("key_ends", key_ends, "[sequences]", cu_seqlens.shape[0] - 1)
    return (
        q.new_empty(q.shape),
        new_rounded(q, BRANCHES, *q.shape),
        q.new_empty(BRANCHES, *q.shape[:2], STATISTICS, dtype=torch.float32),
        q.new_empty(k.shape[1], q.shape[0], checked.topk, dtype=torch.int32),
        new_table(cu_seqlens),
    )


def nsa_gate_gradient(grad_out: Tensor, branches: Tensor) -> Tensor:
    """In FP32, whatever the gates are. It is all that the other gradients need of `branches`."""
    return grad_out.new_empty((*grad_out.shape[:2], BRANCHES), dtype=torch.float32)


def nsa_branch_gradients(
    grad_out: Tensor,
    grad_gates: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    statistics: Tensor,
    block_indices: Tensor,
    sequences: Tensor,
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, k_compressed, v_compressed)]


def nsa_extend(
    out: Tensor,
    notes: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    k_position: Tensor,
    keys: Tensor,
    values: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
    settings: Sequence[int],
    rope_theta: float | None,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    """Write the tokens past the ends of a cache's sequences, and attend. RoPE is still to come.

    The cache does not count them until `nsa_commit`, which takes the int32 `[T, NOTES]` `notes`.
    """
    _check_extension(q, k, v, gates, cu_seqlens, softmax_scale, schedule)
    require_range("the cache's max_length", max_length, 1, keys.shape[1])


def nsa_commit(
    out: Tensor, notes: Tensor, k: Tensor, recent_keys: Tensor, lengths: Tensor, max_length: int
) -> None:
    """Make the tokens of `nsa_extend` part of the cache. `out`, the layer's result, gets NaN for
    those that did not fit.

    It comes last and allocates nothing, so a call that raises leaves the cache as it was. As it
    writes `out`, a compiler can't move it ahead of the work that might raise.
    """
    _check_commit(out, k)


@remembered
def _check_commit(out: Tensor, k: Tensor) -> None:
    name = "the result of o_proj"
    require_dtype(name, out, *FLOAT_DTYPES)
    require_device("x", k, **{name: out})
    require_rank(name, out, "T", "hidden_size")
    require_shape(name, out, "[T, hidden_size]", k.shape[0], out.shape[1])


@remembered
def _check_extension(
    q: Tensor, k: Tensor, v: Tensor, gates: Tensor, cu_seqlens: Tensor, *options: Any
) -> None:
    _check_attention(q, k, v, cu_seqlens, None, *options)
    require_dtype("gates", gates, q.dtype)


def nsa_unfold(x: Tensor, starts: Tensor, size: int, stride: int) -> Tensor:
    return x.new_empty(starts.shape[0], x.shape[1], size, x.shape[2])


def nsa_fold(windows: Tensor, starts: Tensor, tokens: int, stride: int) -> Tensor:
    return windows.new_empty(tokens, windows.shape[1], windows.shape[3])


def nsa_locate(cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> Tensor:
    """The fields of `Places`, end to end."""
    return cu_seqlens.new_empty(tokens + 2 * (tokens // stride))


def nsa_rotate(x: Tensor, positions: Tensor, theta: float, backwards: bool) -> Tensor:
    return x.new_empty(x.shape)


def new_table(cu_seqlens: Tensor) -> Tensor:
    return cu_seqlens.new_empty((FIELDS, cu_seqlens.shape[0] - 1 + EXTRA_COLUMNS))


def scale_of(q: Tensor, softmax_scale: float | None) -> float:
    return q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale


def log_sum_exp(statistics: Tensor, q: Tensor, softmax_scale: float | None) -> Tensor:
    """In base 2."""
    return statistics[..., ORIGIN] * (scale_of(q, softmax_scale) * LOG2_E) + statistics[..., LSE]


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


@remembered
def _check_selected(
    q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, block_size: int, *rest: Any
) -> None:
    _check_attention(q, k, v, *rest)
    require_one_of("block_size", block_size, BLOCK_SIZES)
    require_device("q", q, block_indices=block_indices)
    require_dtype("block_indices", block_indices, *INDEX_DTYPES)
    require_rank("block_indices", block_indices, "Hkv", "T", "n")
    tokens, topk = q.shape[0], block_indices.shape[2]
    require_shape("block_indices", block_indices, "[Hkv, T, n]", k.shape[1], tokens, topk)
    require_range("block_indices' last dimension", topk, 1, MAX_TOPK)


def _check_attention(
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
            lowered = FLOAT_DTYPES if autocast else (x.dtype,)
            require_dtype(name, tensor, *lowered)
