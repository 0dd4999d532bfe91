"""The NSA ops on a GPU, stage by stage."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang import _cuda
from cann_ops_tilelang.attention.nsa.contract import BRANCHES, MAX_TOKENS, Bounds, Settings
from cann_ops_tilelang.attention.nsa.cuda import kernels, selected_launcher
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads, Shape, band_splits
from cann_ops_tilelang.attention.nsa.cuda.selected_launcher import Backward

_COMPRESSED, _SELECTED, _SLIDING = range(BRANCHES)
_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    bounds: Bounds,
    block_size: int,
    scale: float,
    schedule: str,
) -> tuple[Tensor, Tensor]:
    shape = _shape(q, k, bounds.cu_seqlens, block_size, block_indices.shape[2])
    gpu = kernels.load(q.device, kernels.selected_forward, shape.heads, shape.blocks)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
    with _cuda.on_device_of(q):
        selected_launcher.attend(
            gpu, shape, schedule, (q, k, v), block_indices, bounds, scale, out, lse
        )
    return out, lse


def _selected_attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
    lse: Tensor,
    block_size: int,
    scale: float,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = _shape(q, k, cu_seqlens, block_size, block_indices.shape[2])
    gpu = kernels.load(q.device, kernels.selected_backward, shape.heads, shape.blocks)
    inputs = Backward(q, k, v, grad_out, lse, torch.empty_like(lse))
    with _cuda.on_device_of(q):
        gpu.kernels["delta"](out, grad_out, inputs.delta, None, 0, None, None)
        return selected_launcher.differentiate(
            gpu, shape, schedule, inputs, block_indices, cu_seqlens, scale
        )


def _native_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    bounds: Bounds,
    settings: Settings,
    scale: float,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape = _shape(q, k, bounds.cu_seqlens, settings.block_size, settings.topk)
    gpu = kernels.load(q.device, kernels.native_forward, shape.heads, settings)
    out, branches = torch.empty_like(q), q.new_empty(BRANCHES, *q.shape)
    lse = gates.new_empty(BRANCHES, *q.shape[:2])
    block_indices = bounds.cu_seqlens.new_empty(shape.heads.kv, shape.tokens, settings.topk)
    compressed, selected, sliding = zip(branches.unbind(), lse.unbind(), strict=True)
    entries = _at_least_one(k_compressed), _at_least_one(v_compressed)
    with _cuda.on_device_of(q):
        gpu.kernels["band_forward"](
            q, *entries, *bounds, None, 0, *_compressed_band(settings), scale, *compressed
        )
        gpu.kernels["choose_blocks"](q, entries[0], compressed[1], *bounds, scale, block_indices)
        selected_launcher.attend(
            gpu, shape, schedule, (q, k, v), block_indices, bounds, scale, *selected
        )
        gpu.kernels["band_forward"](
            q, k, v, *bounds, None, 0, *_sliding_band(settings), scale, *sliding
        )
        gpu.kernels["mix"](branches, gates, out)
    return out, branches, lse, block_indices


def _native_sparse_attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    branches: Tensor,
    lse: Tensor,
    block_indices: Tensor,
    settings: Settings,
    scale: float,
    schedule: str,
) -> tuple[Tensor, ...]:
    shape = _shape(q, k, cu_seqlens, settings.block_size, settings.topk)
    gpu = kernels.load(q.device, kernels.native_backward, shape.heads, shape.blocks)
    grad_branch, grad_gates = torch.empty_like(q), torch.empty_like(gates)
    delta = gates.new_empty(q.shape[:2])

    def begin(branch: int, keys: Tensor, values: Tensor) -> Backward:
        gpu.kernels["delta"](
            branches[branch], grad_out, delta, gates, branch, grad_branch, grad_gates
        )
        return Backward(q, keys, values, grad_branch, lse[branch], delta)

    def add_band(
        inputs: Backward, band: tuple[int, int, int], splits: int
    ) -> tuple[Tensor, Tensor]:
        """Add to `grad_q`, and return the shares of the keys' and values' gradients."""
        shares = q.new_empty(splits, *inputs.k.shape), q.new_empty(splits, *inputs.k.shape)
        gpu.kernels["band_key_gradients"](*inputs, cu_seqlens, *band, scale, *shares)
        gpu.kernels["band_query_gradient"](*inputs, cu_seqlens, None, *band, scale, grad_q)
        return shares

    with _cuda.on_device_of(q):
        grad_q, grad_k, grad_v = selected_launcher.differentiate(
            gpu, shape, schedule, begin(_SELECTED, k, v), block_indices, cu_seqlens, scale
        )
        sliding_k, sliding_v = add_band(begin(_SLIDING, k, v), _sliding_band(settings), 1)
        grad_k += sliding_k[0]
        grad_v += sliding_v[0]
        inputs = begin(_COMPRESSED, _at_least_one(k_compressed), _at_least_one(v_compressed))
        splits = band_splits(shape, len(inputs.k), gpu.sms)
        shares = add_band(inputs, _compressed_band(settings), splits)
    grad_entries = (share[:, : len(k_compressed)].sum(0) for share in shares)
    return grad_q, grad_k, grad_v, *grad_entries, grad_gates


def _nsa_unfold(x: Tensor, starts: Tensor, size: int, stride: int) -> Tensor:
    windows = x.new_empty(len(starts), x.shape[1], size, x.shape[2])
    gpu = kernels.load(x.device, kernels.compression, x.shape[2], _DTYPES[x.dtype])
    with _cuda.on_device_of(x):
        gpu.kernels["unfold"](x, starts, windows)
    return windows


def _nsa_fold(windows: Tensor, starts: Tensor, tokens: int, stride: int) -> Tensor:
    x = windows.new_empty(tokens, windows.shape[1], windows.shape[3])
    gpu = kernels.load(x.device, kernels.compression, x.shape[2], _DTYPES[x.dtype])
    with _cuda.on_device_of(x):
        gpu.kernels["fold"](windows, starts, stride, x)
    return x


def _nsa_locate(cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> Tensor:
    places = cu_seqlens.new_empty(tokens + 2 * (tokens // stride))
    gpu = kernels.load(places.device, kernels.locating)
    with _cuda.on_device_of(places):
        gpu.kernels["locate"](cu_seqlens, tokens, size, stride.bit_length() - 1, places)
    return places


def _nsa_rotate(x: Tensor, positions: Tensor, theta: float, backwards: bool) -> Tensor:
    out = torch.empty_like(x)
    gpu = kernels.load(x.device, kernels.rotation, x.shape[2], _DTYPES[x.dtype])
    with _cuda.on_device_of(x):
        gpu.kernels["rotate"](x, positions, math.log2(theta), -1.0 if backwards else 1.0, out)
    return out


def _shape(q: Tensor, k: Tensor, cu_seqlens: Tensor, block_size: int, topk: int) -> Shape:
    (tokens, query_heads, dim), (key_rows, kv_heads, _) = q.shape, k.shape
    heads = Heads(kv_heads, query_heads // kv_heads, dim, _DTYPES[q.dtype])
    return Shape(heads, Blocks(block_size, topk), tokens, key_rows, cu_seqlens.shape[0] - 1)


def _compressed_band(settings: Settings) -> tuple[int, int, int]:
    return settings.kernel_size, settings.kernel_stride.bit_length() - 1, MAX_TOKENS


def _sliding_band(settings: Settings) -> tuple[int, int, int]:
    return 1, 0, settings.window_size


def _at_least_one(entries: Tensor) -> Tensor:
    """A kernel can't be given an empty tensor. No query sees the row that stands in for one."""
    return entries if len(entries) else entries.new_zeros(1, *entries.shape[1:])
