"""`native_sparse_attention` and its registration."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import _library
from cann_ops_tilelang._arguments import dense, require_integers, require_shape, require_tensors
from cann_ops_tilelang.attention.nsa import contract
from cann_ops_tilelang.attention.nsa.contract import BACKENDS, BRANCHES, DEFAULTS, Bounds, Settings


def native_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    *,
    kernel_size: int = DEFAULTS.kernel_size,
    kernel_stride: int = DEFAULTS.kernel_stride,
    block_size: int = DEFAULTS.block_size,
    topk: int = DEFAULTS.topk,
    init_blocks: int = DEFAULTS.init_blocks,
    local_blocks: int = DEFAULTS.local_blocks,
    window_size: int = DEFAULTS.window_size,
    softmax_scale: float | None = None,
    schedule: str = "auto",
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    """Native Sparse Attention (arXiv 2502.11089): three causal branches, mixed by gates.

    The first attends to compressed keys, the second to the blocks that the first favours, and the
    third to a sliding window. `selected_attention` describes the arguments not listed here.

    Args:
        k_compressed: ``[len(k) // kernel_stride, Hkv, D]``, laid out as `compress` does.
        v_compressed: Likewise.
        gates: ``[T, Hq, 3]`` factors of the three branches, in the dtype of ``q`` or float32.
        kernel_size: Tokens in a compressed entry: a multiple of ``kernel_stride``, up to 128.
        kernel_stride: Tokens between entries: a power of two from 4 to ``block_size``.
        topk: Blocks that a query keeps, from 1 to 64. The choice has no gradient.
        init_blocks: A sequence's first blocks, which are always kept and count towards ``topk``.
        local_blocks: The query's own block and those just before it, likewise.
        window_size: The window is the query's own key and this many before it.

    Returns:
        The shape and dtype of ``q``.
    """
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "k_compressed": k_compressed,
        "v_compressed": v_compressed,
        "gates": gates,
        "cu_seqlens": cu_seqlens,
    }
    settings = Settings(
        kernel_size, kernel_stride, block_size, topk, init_blocks, local_blocks, window_size
    )
    require_tensors(**tensors)
    require_integers(**settings._asdict())
    contract.check_option_types(softmax_scale, schedule, cu_seqlens_k)
    options = list(settings), softmax_scale, schedule
    return FORWARD(*tensors.values(), cu_seqlens_k, None, *options)[0]


def _fake(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the three branches, their base-2 log-sum-exps, and the chosen blocks.

    With `key_ends`, a sequence's keys may stop before those of the next start, as in a cache.
    """
    contract.check_attention(q, k, v, cu_seqlens, cu_seqlens_k, softmax_scale, schedule)
    checked = contract.check_branches(q, k, k_compressed, v_compressed, gates, settings)
    return (
        q.new_empty(q.shape),
        q.new_empty(BRANCHES, *q.shape),
        q.new_empty(BRANCHES, *q.shape[:2], dtype=torch.float32),
        q.new_empty(k.shape[1], q.shape[0], checked.topk, dtype=torch.int32),
    )


def _run(backend: Callable[..., Any], *arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, *entries, gates, cu_seqlens, cu_seqlens_k, key_ends, settings, scale, schedule = (
        arguments
    )
    if q.numel() == 0 or k.numel() == 0:
        out, branches, lse, block_indices = _fake(*arguments)
        return out.zero_(), branches.zero_(), lse.fill_(-torch.inf), block_indices.fill_(-1)
    contract.check_attention(q, k, v, cu_seqlens, cu_seqlens_k, scale, schedule)
    checked = contract.check_branches(q, k, entries[0], entries[1], gates, settings)
    if key_ends is not None:
        require_shape("key_ends", key_ends, "[sequences]", cu_seqlens.shape[0] - 1)
    tensors = map(dense, (q, k, v, *entries, gates.float()))
    bounds = Bounds.of(cu_seqlens, cu_seqlens_k, key_ends)
    return backend(*tensors, bounds, checked, contract.scale_of(q, scale), schedule)


def _fake_backward(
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
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, k_compressed, v_compressed, gates)]


def _run_backward(backend: Callable[..., Any], *arguments: Any) -> list[Tensor]:
    grad_out, q, k, v, k_compressed, v_compressed, gates, *rest, settings, scale, schedule = (
        arguments
    )
    if q.shape[0] == 0:
        return _fake_backward(*arguments)
    tensors = map(dense, (grad_out, q, k, v, k_compressed, v_compressed, gates.float(), *rest))
    *grads, grad_gates = backend(
        *tensors, Settings(*settings), contract.scale_of(q, scale), schedule
    )
    return [*grads, grad_gates.to(gates.dtype)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, cu_seqlens_k, _, settings, scale, schedule = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options, ctx.cached = (settings, scale, schedule), cu_seqlens_k is not None


def _backward(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    contract.refuse_cached_backward(ctx.cached)
    if grad_out is None:
        return (None,) * 12
    return *_BACKWARD(grad_out, *ctx.saved_tensors, *ctx.options), *(None,) * 6


# Its schema is not public: it returns what the backward needs, and takes a cache's layout.
FORWARD = _library.define(
    "_native_sparse_attention", fake=_fake, run=_run, backends=BACKENDS, autocast=range(5)
)
_BACKWARD = _library.define(
    "_native_sparse_attention_backward", fake=_fake_backward, run=_run_backward, backends=BACKENDS
)
_library.define_backward(FORWARD, _save, _backward)
