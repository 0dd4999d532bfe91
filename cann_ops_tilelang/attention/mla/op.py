"""The public functions and their registration."""

from types import ModuleType, NoneType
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
    require_types,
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
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    cache_format: str | None = None,
    kv_scale: float = 1.0,
    value_dim: int = LATENT_DIM,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention in latent space to the tokens that each query lists, as in DeepSeek-V3.2 and V4.

    ``out[t, h] = sum_j softmax_j(softmax_scale * q[t, h] . kv[i_j]) * kv[i_j, :value_dim]``, where
    ``i = indices[t]``. The list is the only mask.

    Gradients go to the queries, the keys and `sinks`, but a quantised cache is forward only. On an
    accelerator those of the keys are summed with atomics, so their last bits vary between runs.
    Under `torch.use_deterministic_algorithms` a GPU gives the same bits, and Ascend raises.
    Autocast lowers the queries and keys of shape ``[N, D]`` to bfloat16, and never converts pages.

    Args:
        q: ``[T, H, D]`` bfloat16 queries. H is from 1 to 128, and D is 576, or 512 without RoPE.
            The CPU takes float32 and any D too.
        kv: ``[N, D]`` or ``[pages, page, D]`` keys of the dtype of `q`, or a quantised
            cache of `store_mla_kv`. Pages may have an axis of size 1 before the last. Queries of
            512 ignore the rest of a key of 576. It is read in place, so on an accelerator rows must
            be dense, and start at multiples of 16 bytes.
        indices: ``[T, K]`` or ``[T, 1, K]`` int32 rows of `kv`: ``page * page size + offset``. K is
            at most 8192. Those outside `kv` are skipped, and a repeated one counts each time.
        softmax_scale: Positive.
        q_rope: ``[T, H, 64]``, the queries' last columns, if `q` has only the first 512. D then
            counts both. A GPU reads the two in place, also from slices and transposed views.
        rope: The keys' last 64 columns, if `kv` has only the first 512. It has the same rows.
        offsets: ``[T]`` int32 or int64, added to each of a query's indices that is not negative.
        sinks: ``[H]`` float32. One more logit in each head's softmax, which has no value.
        extra_kv: A second cache, with the dtype and the last size of `kv`, and pages of any size.
            It can't go with `rope`.
        extra_indices: Like `indices`, for `extra_kv`, and without `offsets`. One softmax covers
            both lists. Either may be empty.
        cache_format: The order of a row of 656 bytes, as in `store_mla_kv`.
        kv_scale: What the plain float8_e4m3fn values of a cache are multiplied by.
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
    require_optional_tensors(extra_kv=extra_kv, extra_indices=extra_indices)
    require_types((str, NoneType), cache_format=cache_format)
    scale = require_number("softmax_scale", softmax_scale)
    (value_dim,) = require_integers(value_dim=value_dim)
    (return_lse,) = require_flags(return_lse=return_lse)
    inputs = q, kv, indices, scale, rope, offsets, sinks, q_rope, extra_kv, extra_indices
    settings = value_dim, cache_format, require_number("kv_scale", kv_scale)
    if out is None:
        out, statistics = _FORWARD(*inputs, *settings)
    else:
        require_no_gradient(
            "sparse_mla with out=",
            q=q,
            q_rope=q_rope,
            kv=kv,
            rope=rope,
            extra_kv=extra_kv,
            sinks=sinks,
            out=out,
        )
        statistics = contract.new_statistics(q)
        _INTO(out, statistics, *inputs, *settings)
    return (out, statistics[contract.LSE]) if return_lse else out


def store_mla_kv(
    latent: Tensor,
    rope: Tensor | None,
    cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_format: str | None = None,
    kv_scale: float = 1.0,
) -> None:
    """Write tokens into the cache that `sparse_mla` reads, in place.

    The cache's dtype and last size tell its format:

    - 576 or 512 values in the dtype of `latent`.
    - 576 or 512 plain float8_e4m3fn values, as in SGLang and FlashInfer. They are divided by
      `kv_scale`, and saturate.
    - 656 bytes, as for DeepSeek-V3.2: 512 E4M3 values, a float32 scale for each 128 of them, and 64
      bfloat16 RoPE values. The scale is ``max(absmax / 448, 1e-4)``, rounded up to a power of two.
    - 584 bytes, as for DeepSeek-V4: 448 E4M3 values and 64 bfloat16 RoPE values. The end of the
      page has the exponent of a scale for each 64, which is ``max(absmax, 1e-4) / 448``, rounded up
      to a power of two. Pages are contiguous, and have an even size from 2 to 256.

    The last two may be uint8 or float8_e4m3fn. There, a group with NaN or infinity reads as NaN.

    For `torch.compile`, give each layer's cache an allocation of its own, and take any view of
    another dtype outside the graph.

    Args:
        latent: ``[T, 512]`` bfloat16, or ``[T, 448]`` for 584 bytes. Rows past `slot_mapping` are
            ignored. On the CPU it may be float32, and of any width unless the cache is quantised.
        rope: ``[T, 64]``, or None, which writes zeros if the cache has room for RoPE values.
        cache: ``[pages, page, last size]``. It may have any layout that `kv` may, if its rows do
            not overlap.
        slot_mapping: ``[T]`` int32 or int64 slot of each token: ``page * page size + offset``.
            Slots outside the cache are skipped. What a slot holds is unspecified if it is named
            twice.
        cache_format: Matters only for 656 bytes. ``"fp8_ds_mla"`` is the order above, which is
            FlashMLA's, vLLM's and SGLang's. ``"vllm_ascend"`` has the scales last. None means the
            first for a uint8 cache, and is refused for a float8_e4m3fn one.
        kv_scale: Positive, and 1 unless the cache holds plain float8_e4m3fn values.
    """
    require_tensors(latent=latent, cache=cache, slot_mapping=slot_mapping)
    require_optional_tensors(rope=rope)
    require_types((str, NoneType), cache_format=cache_format)
    require_no_gradient("store_mla_kv", cache=cache)
    kv_scale = require_number("kv_scale", kv_scale)
    _STORE(latent, rope, cache, slot_mapping, cache_format=cache_format, kv_scale=kv_scale)


def _with_log_sum_exp(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None = None,
    offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    *,
    value_dim: int = LATENT_DIM,
    cache_format: str | None = None,
    kv_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The public op, ``torch.ops.cann_ops_tilelang.sparse_mla``, which always returns both."""
    inputs = q, kv, indices, softmax_scale, rope, offsets, sinks, q_rope, extra_kv, extra_indices
    out, statistics = _FORWARD(*inputs, value_dim, cache_format, kv_scale)
    return out, statistics[contract.LSE]


def lower_operands(q: Tensor, q_rope: Tensor | None, *keys: Tensor | None) -> list[Any]:
    """Lower to BF16 whatever autocast's dtype, since no kernel takes another. Never copy pages."""
    of_pages = [each.dtype for each in keys if each is not None and each.dim() != 2]
    dtype = torch.float32 if torch.float32 in of_pages else torch.bfloat16
    queries = [None if each is None else lower(each, dtype) for each in (q, q_rope)]
    return queries + [x if x is None or x.dim() != 2 else lower(x, dtype) for x in keys]


def _autocast(*arguments: Any) -> tuple[Any, ...]:
    q, kv, indices, scale, rope, offsets, sinks, q_rope, extra_kv, *rest = arguments
    q, q_rope, kv, rope, extra_kv = lower_operands(q, q_rope, kv, rope, extra_kv)
    return q, kv, indices, scale, rope, offsets, sinks, q_rope, extra_kv, *rest


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, kv, indices, ctx.scale, rope, offsets, sinks, q_rope, extra_kv, extra_indices, *_ = inputs
    ctx.key_gradients = any(x is not None and x.requires_grad for x in (kv, rope, extra_kv))
    # A quantised cache is not saved. An engine goes on writing it, and autograd's error about that
    # would hide ours, which says that such a cache is forward only.
    if format_of(kv).quantized:
        ctx.cache_dtype, kv, extra_kv = str(kv.dtype).removeprefix("torch."), None, None
    ctx.save_for_backward(
        q, kv, indices, rope, offsets, sinks, q_rope, extra_kv, extra_indices, *output
    )
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_statistics: Tensor | None
) -> tuple[Tensor | None, ...]:
    if grad_out is None and grad_statistics is None:
        return (None,) * 13
    q, kv, indices, rope, offsets, sinks, q_rope, extra_kv, extra_indices, out, statistics = (
        ctx.saved_tensors
    )
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = None if grad_statistics is None else grad_statistics[contract.LSE]
    if kv is None:
        given = [grad for grad in (grad_out, grad_lse) if grad is not None]
        never = refusal(f"sparse_mla on a {ctx.cache_dtype} cache", *given)
        grad_q, grad_kv, grad_rope, grad_extra_kv = never.expand_as(q).to(q.dtype), None, None, None
        grad_q_rope = None if q_rope is None else never.expand_as(q_rope).to(q.dtype)
        grad_sinks = never.expand(q.shape[1])
    else:
        inputs = q, kv, indices, ctx.scale, rope, offsets, sinks, q_rope, extra_kv, extra_indices
        grad_q, grad_kv, grad_rope, grad_sinks, grad_q_rope, grad_extra_kv = _BACKWARD(
            grad_out, grad_lse, *inputs, out, statistics, ctx.key_gradients
        )
    return (
        grad_q,
        grad_kv if ctx.key_gradients else None,
        None,
        None,
        grad_rope if ctx.key_gradients and rope is not None else None,
        None,
        None if sinks is None else grad_sinks,
        None if q_rope is None else grad_q_rope,
        grad_extra_kv if ctx.key_gradients and extra_kv is not None else None,
        *(None,) * 4,
    )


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
    autocast=_autocast,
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
