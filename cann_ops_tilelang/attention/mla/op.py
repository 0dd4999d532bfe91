"""The public functions and their registration."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_no_gradient,
    require_number,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autocast import lower
from cann_ops_tilelang._torch.autograd import define_backward, refusal
from cann_ops_tilelang._torch.library import define, define_composite
from cann_ops_tilelang._torch.written_views import check_written_views
from cann_ops_tilelang.attention.mla import contract, reference
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, format_of


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    *,
    q_rope: Tensor | None = None,
    rope: Tensor | None = None,
    offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    value_dim: int = LATENT_DIM,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention in latent space to the tokens that each query lists, as in DeepSeek-V3.2.

    ``out[t, h] = sum_j softmax_j(softmax_scale * q[t, h] . kv[i_j]) * kv[i_j, :value_dim]``, where
    ``i = indices[t]``. The list is the only mask.

    Gradients go to the queries, the keys and `sinks`, but a uint8 cache is forward only. On an
    accelerator those of the keys are summed with atomics, so their last bits vary between runs.
    Under `torch.use_deterministic_algorithms` a GPU gives the same bits, and Ascend raises.
    Autocast lowers the queries and keys of shape ``[N, D]`` to bfloat16, and never converts pages.

    Args:
        q: ``[T, H, D]`` bfloat16 queries. H is from 1 to 128, and D is 576, or 512 without RoPE.
            The CPU takes float32 and any D too.
        kv: ``[N, D]`` or ``[pages, page, D]`` keys of the dtype of `q`, or the uint8
            ``[pages, page, 656]`` cache of `store_mla_kv`. Pages may have an axis of size 1 before
            the last. Queries of 512 ignore the RoPE part of a row. It is read in place, so on an
            accelerator rows must be dense, and start at multiples of 16 bytes.
        indices: ``[T, K]`` or ``[T, 1, K]`` int32 rows of `kv`: ``page * page size + offset``. K is
            at most 8192. Those outside `kv` are skipped, and a repeated one counts each time.
        softmax_scale: Positive.
        q_rope: ``[T, H, 64]``, the queries' last columns, if `q` has only the first 512. D then
            counts both. A GPU reads the two in place, also from slices and transposed views.
        rope: The keys' last 64 columns, if `kv` has only the first 512. It has the same rows.
        offsets: ``[T]`` int32 or int64, added to each of a query's indices that is not negative.
        sinks: ``[H]`` float32. One more logit in each head's softmax, which has no value.
        value_dim: The columns of a key that are also its value. Only the CPU takes other than 512.
        return_lse: Return the log-sum-exp too.
        out: A contiguous tensor to write and return. That form has no gradient, so while grad mode
            is on, no argument may require one.

    Returns:
        ``[T, H, value_dim]`` in the dtype of `q`. With `return_lse`, also the ``[T, H]`` float32
        natural log-sum-exp of the logits, without the sink. It has a gradient too. A query with no
        valid index gives zeros and -inf.
    """
    require_tensors(q=q, kv=kv, indices=indices)
    require_optional_tensors(q_rope=q_rope, rope=rope, offsets=offsets, sinks=sinks, out=out)
    scale = require_number("softmax_scale", softmax_scale)
    (value_dim,) = require_integers(value_dim=value_dim)
    (return_lse,) = require_flags(return_lse=return_lse)
    if out is None:
        out, statistics = _FORWARD(q, kv, indices, scale, rope, offsets, sinks, q_rope, value_dim)
    else:
        require_no_gradient(
            "sparse_mla with out=", q=q, q_rope=q_rope, kv=kv, rope=rope, sinks=sinks, out=out
        )
        statistics = contract.new_statistics(q)
        _INTO(out, statistics, q, kv, indices, scale, rope, offsets, sinks, q_rope, value_dim)
    return (out, statistics[contract.LSE]) if return_lse else out


def store_mla_kv(latent: Tensor, rope: Tensor | None, cache: Tensor, slot_mapping: Tensor) -> None:
    """Write tokens into the cache that `sparse_mla` reads, in place.

    A uint8 cache is FlashMLA's and vLLM's ``fp8_ds_mla``. A token has 512 E4M3 values, a float32
    scale for each 128 of them, and then 64 bfloat16 RoPE values. The scale is
    ``max(absmax / 448, 1e-4)``, rounded up to a power of two. A group that held NaN or infinity
    reads as NaN. vllm-ascend's rows have the same size but another order, and are not supported.

    For `torch.compile`, give each layer's cache an allocation of its own, and take any view of
    another dtype outside the graph.

    Args:
        latent: ``[T, 512]`` bfloat16. Rows past `slot_mapping` are ignored. On the CPU it may be
            float32, and of any width unless the cache is uint8.
        rope: ``[T, 64]``, or None, which writes zeros if the cache has room for RoPE values.
        cache: uint8 ``[pages, page, 656]``, or ``[pages, page, 576 or 512]`` in the dtype of
            `latent`. It may have any layout that `kv` may, if its rows do not overlap.
        slot_mapping: ``[T]`` int32 or int64 slot of each token: ``page * page size + offset``.
            Slots outside the cache are skipped. What a slot holds is unspecified if it is named
            twice.
    """
    require_tensors(latent=latent, cache=cache, slot_mapping=slot_mapping)
    require_optional_tensors(rope=rope)
    require_no_gradient("store_mla_kv", cache=cache)
    _STORE(latent, rope, cache, slot_mapping)


def _with_log_sum_exp(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None = None,
    offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
    *,
    value_dim: int = LATENT_DIM,
) -> tuple[Tensor, Tensor]:
    """The public op, ``torch.ops.cann_ops_tilelang.sparse_mla``, which always returns both."""
    out, statistics = _FORWARD(
        q, kv, indices, softmax_scale, rope, offsets, sinks, q_rope, value_dim
    )
    return out, statistics[contract.LSE]


def lower_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    value_dim: int,
) -> tuple[Any, ...]:
    """Lower to BF16 whatever autocast's dtype, since no kernel takes another. Never copy pages."""
    if kv.dim() == 2:
        kv = lower(kv, torch.bfloat16)
        rope = None if rope is None else lower(rope, torch.bfloat16)
    dtype = torch.float32 if kv.dtype == torch.float32 else torch.bfloat16
    q_rope = None if q_rope is None else lower(q_rope, dtype)
    return lower(q, dtype), kv, indices, scale, rope, offsets, sinks, q_rope, value_dim


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, kv, indices, ctx.scale, rope, offsets, sinks, q_rope, _ = inputs
    # A quantised cache is not saved. An engine goes on writing it, and autograd's error about that
    # would hide ours, which says that such a cache is forward only.
    ctx.save_for_backward(
        q, None if format_of(kv).quantized else kv, indices, rope, offsets, sinks, q_rope, *output
    )
    ctx.set_materialize_grads(False)
    ctx.key_gradients = kv.requires_grad or (rope is not None and rope.requires_grad)


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_statistics: Tensor | None
) -> tuple[Tensor | None, ...]:
    if grad_out is None and grad_statistics is None:
        return (None,) * 9
    q, kv, indices, rope, offsets, sinks, q_rope, out, statistics = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = None if grad_statistics is None else grad_statistics[contract.LSE]
    if kv is None:
        given = [grad for grad in (grad_out, grad_lse) if grad is not None]
        never = refusal("sparse_mla on a uint8 cache", *given)
        grad_q, grad_kv, grad_rope = never.expand_as(q).to(q.dtype), None, None
        grad_q_rope = None if q_rope is None else never.expand_as(q_rope).to(q.dtype)
        grad_sinks = never.expand(q.shape[1])
    else:
        grad_q, grad_kv, grad_rope, grad_sinks, grad_q_rope = _BACKWARD(
            grad_out,
            grad_lse,
            q,
            kv,
            indices,
            ctx.scale,
            rope,
            offsets,
            sinks,
            q_rope,
            out,
            statistics,
            ctx.key_gradients,
        )
    grad_kv = grad_kv if ctx.key_gradients else None
    grad_rope = grad_rope if ctx.key_gradients and rope is not None else None
    grad_q_rope = None if q_rope is None else grad_q_rope
    of_sinks = None if sinks is None else grad_sinks
    return grad_q, grad_kv, None, None, grad_rope, None, of_sinks, grad_q_rope, None


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.mla.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.mla.ascend import launcher

    return launcher


_FORWARD = define(
    contract.sparse_mla_forward,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
    autocast=lower_attention,
)
_INTO = define(
    contract.sparse_mla_into,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
    mutates=("out", "statistics"),
)
_BACKWARD = define(
    contract.sparse_mla_backward,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
)
_STORE = define(
    contract.store_mla_kv,
    cpu=reference,
    cuda=_cuda_launcher,
    ascend=_ascend_launcher,
    mutates=("cache",),
)
define_backward(_FORWARD, _save, _backward)
define_composite("sparse_mla", _with_log_sum_exp)
check_written_views(_INTO, _STORE)
