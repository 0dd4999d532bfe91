"""Sparse MLA and its writer on a GPU."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.autograd import refuse_if_deterministic
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.cache import (
    LATENT_DIM,
    as_pages,
    divider,
    is_quantized,
    slot_count,
)
from cann_ops_tilelang.attention.mla.contract import LSE
from cann_ops_tilelang.attention.mla.cuda import plan, programs


def sparse_mla_forward(
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    _value_dim: int,
) -> None:
    quantized, (tokens, heads, dim) = is_quantized(kv), q.shape
    gpu = gpu_of(q, "FP8" if quantized else "BF16")
    kernels = gpu.load(programs.forward, plan.head_group(heads, gpu.arch), dim, quantized)
    if not indices.numel() or not kv.numel():
        out.zero_()
        statistics.zero_()[LSE].fill_(-math.inf)
        return
    work = plan.forward(tokens, heads, indices.shape[-1], gpu.arch, gpu.sms)
    partials, states = work.workspace.allocate(q)
    results = *_optional(sinks, states.view(-1)), softmax_scale, out, statistics, partials, states
    inputs = *_cache(kv, rope), *_lists(indices, offsets)
    kernels.attend(as_aligned(q, strided=True), *inputs, *results, work.ctas, int(work.read_once))
    if work.splits > 1:
        kernels.merge(*results)


sparse_mla_into = sparse_mla_forward


def sparse_mla_backward(
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_rope: Tensor,
    grad_sinks: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    key_gradients: bool,
) -> None:
    if key_gradients:
        refuse_if_deterministic("the gradient of sparse_mla's keys")
    gpu, (tokens, heads, dim) = gpu_of(q), q.shape
    kernels = gpu.load(programs.backward, plan.head_group(heads, gpu.arch), dim)
    if not indices.numel() or not kv.numel():
        for gradient in (grad_q, grad_kv, grad_rope, grad_sinks):
            gradient.zero_()
        return
    work = plan.backward(tokens, heads, indices.shape[-1])
    ordered, lengths, deltas = work.workspace.allocate(q)
    grad_keys = q.new_zeros((slot_count(kv) if key_gradients else 1, dim), dtype=torch.float32)
    lists = *_lists(indices, offsets), slot_count(kv)
    inputs = as_aligned(q, strided=True), *_cache(kv, rope), out, as_aligned(grad_out, strided=True)
    of_heads = *_optional(grad_lse, statistics[LSE]), *_optional(sinks, deltas.view(-1))
    gradients = grad_q, grad_keys, int(key_gradients)
    grad_sinks.zero_()
    for chunk in chunks(tokens, work.chunk):
        rows = statistics, deltas, softmax_scale, *chunk
        kernels.order(*lists, ordered, lengths, *chunk)
        kernels.gradients(*inputs, *of_heads, *gradients, ordered, lengths, *rows)
        if sinks is not None:
            kernels.sink_gradient(sinks.contiguous(), grad_sinks, *rows)
    if key_gradients:
        rope_rows = None if rope is None else grad_rope.flatten(0, -2)
        _round_gradient(grad_keys, grad_kv.flatten(0, -2), rope_rows)


def _round_gradient(grad_keys: Tensor, grad_kv: Tensor, grad_rope: Tensor | None) -> None:
    """Queries without RoPE may leave the ends of the rows of `kv` unread."""
    used = min(grad_keys.shape[1], grad_kv.shape[1])
    grad_kv[:, :used].copy_(grad_keys[:, :used])
    grad_kv[:, used:].zero_()
    if grad_rope is not None:
        grad_rope.copy_(grad_keys[:, LATENT_DIM:])


def _optional(tensor: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """A kernel takes a tensor of the right rank either way, and whether to read it."""
    return (stand_in, 0) if tensor is None else (tensor.contiguous(), 1)


def _cache(kv: Tensor, rope: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
    """The arguments of `keys.Cache`."""
    pages = as_pages(kv)
    return pages, pages if rope is None else as_pages(rope), *divider(pages.shape[1])


def _lists(indices: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor, int]:
    """The arguments of `lists.Lists`."""
    indices = indices.contiguous()
    if indices.dim() == 3:
        indices = indices.squeeze(1)
    if offsets is None:
        return indices, indices.view(-1), 0
    words = as_aligned(offsets).as_strided(offsets.shape, (1,)).view(torch.int32)
    return indices, words, offsets.itemsize // 4


def store_mla_kv(latent: Tensor, rope: Tensor | None, cache: Tensor, slot_mapping: Tensor) -> None:
    quantized = is_quantized(cache)
    gpu = gpu_of(cache, "FP8" if quantized else "BF16")
    kernels = gpu.load(programs.writer, quantized, dtype_name(slot_mapping))
    if not cache.numel() or not slot_mapping.shape[0]:
        return
    latent = as_aligned(latent, strided=True)
    inputs = latent, latent if rope is None else as_aligned(rope, strided=True)
    kernels.store(*inputs, as_pages(cache), slot_mapping.contiguous(), int(rope is not None))
