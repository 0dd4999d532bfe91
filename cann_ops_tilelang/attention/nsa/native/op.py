"""`native_sparse_attention` and its registration."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.nsa.contract import (
    DEFAULTS,
    Settings,
    refuse_cached_backward,
    require_option_types,
)
from cann_ops_tilelang.attention.nsa.native import contract, reference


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
    settings = Settings(
        kernel_size, kernel_stride, block_size, topk, init_blocks, local_blocks, window_size
    )
    require_tensors(
        q=q,
        k=k,
        v=v,
        k_compressed=k_compressed,
        v_compressed=v_compressed,
        gates=gates,
        cu_seqlens=cu_seqlens,
    )
    require_optional_tensors(cu_seqlens_k=cu_seqlens_k)
    values = require_integers(**settings._asdict())
    scale = require_option_types(softmax_scale, schedule)
    return attend(
        q,
        k,
        v,
        k_compressed,
        v_compressed,
        gates,
        cu_seqlens,
        values,
        scale,
        schedule,
        cu_seqlens_k,
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:
    """`native_sparse_attention`, for a caller that has checked the arguments' types."""
    key_ends = None
    return _FORWARD(
        q,
        k,
        v,
        k_compressed,
        v_compressed,
        gates,
        cu_seqlens,
        cu_seqlens_k,
        key_ends,
        settings,
        softmax_scale,
        schedule,
    )[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, k_compressed, v_compressed, gates, _, cu_seqlens_k, _, settings, scale, schedule = (
        inputs
    )
    _, branches, statistics, block_indices, sequences = output
    ctx.save_for_backward(
        q, k, v, k_compressed, v_compressed, gates, branches, statistics, block_indices, sequences
    )
    ctx.mark_non_differentiable(branches, statistics, block_indices, sequences)
    ctx.set_materialize_grads(False)
    ctx.settings, ctx.scale, ctx.schedule = settings, scale, schedule
    ctx.cached = cu_seqlens_k is not None


def _backward(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_cached_backward(ctx.cached)
    if grad_out is None:
        return (None,) * 12
    q, k, v, k_compressed, v_compressed, gates, branches, statistics, block_indices, sequences = (
        ctx.saved_tensors
    )
    grad_out = grad_out.contiguous()
    grad_gates = _GATE_GRADIENT(grad_out, branches)
    # Unless the graph is retained, this frees the branches' outputs for the workspace below.
    del branches
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    grads = _BRANCH_GRADIENTS(
        grad_out,
        grad_gates,
        q,
        k,
        v,
        k_compressed,
        v_compressed,
        gates,
        statistics,
        block_indices,
        sequences,
        ctx.settings,
        ctx.scale,
        ctx.schedule,
    )
    return *grads, grad_gates, *(None,) * 6


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.nsa.native.cuda import launcher

    return launcher


# Its schema is not public: it returns what the backward needs, and takes a cache's layout.
_FORWARD = define(
    contract.nsa_attention, cpu=reference, cuda=_cuda_launcher, private=True, autocast=range(5)
)
_GATE_GRADIENT = define(
    contract.nsa_gate_gradient, cpu=reference, cuda=_cuda_launcher, private=True
)
_BRANCH_GRADIENTS = define(
    contract.nsa_branch_gradients, cpu=reference, cuda=_cuda_launcher, private=True
)
define_backward(_FORWARD, _save, _backward)
