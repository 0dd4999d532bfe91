"""The estimate in one call, attention under its mask, and the prefill that does both."""

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_flags,
    require_integers,
    require_number,
    require_optional_number,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import refuse_backward
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.xattention import contract, reference
from cann_ops_tilelang.attention.xattention.contract import Threshold
from cann_ops_tilelang.attention.xattention.ops import cuda_launcher


def xattn_estimate(
    query_states: Tensor,
    key_states: Tensor,
    block_size: int = 128,
    stride: int = 8,
    norm: float = 1,
    threshold: Threshold = 0.9,
    chunk_size: int = contract.CHUNK_SIZE,
    *,
    causal: bool = True,
    keep_sink: bool = False,
    keep_recent: bool = False,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Estimate each block's share of attention, and keep blocks until they cover a threshold.

    With S the stride, strided row i and column j score ``sum_s q[iS + S-1-s] . k[jS + s]``. Each
    row's softmax of ``score / (sqrt(D) * S * norm)`` is summed over blocks. A causal row of blocks
    keeps block 0 and its diagonal; the heaviest others join while the mass taken is below
    ``threshold`` times the row's total (XAttention, arXiv 2503.16428).

    Args:
        query_states: ``[batch, H, Lq, D]`` bfloat16 or float16, or float32 on the CPU. D is a
            multiple of 32, up to 256. The queries are the last positions, after any prefix.
        key_states: ``[batch, Hkv, Lk, D]`` of the same dtype. H is a multiple of Hkv.
        block_size: Tokens in a block: 64 or 128.
        stride: Tokens in a strided row: 4, 8 or 16.
        norm: The softmax's temperature.
        threshold: A share from 0 to 1, or a list or tensor of one for each head. 1 keeps every
            visible block.
        chunk_size: The most queries in progress at once. It never changes the result.
        causal: If false, every block competes, and Lq and Lk need not be related.
        keep_sink: Also keep column 0.
        keep_recent: Also keep the diagonal.
        softcap: Turn each logit x into ``softcap * tanh(x / softcap)``.

    Returns:
        The float32 block sums and the boolean mask, neither differentiable. Both are
        ``[batch, H, ceil(Lq / block_size), ceil(Lk / block_size)]``.
    """
    require_tensors(query_states=query_states, key_states=key_states)
    block_size, stride, chunk_size = require_integers(
        block_size=block_size, stride=stride, chunk_size=chunk_size
    )
    causal, keep_sink, keep_recent = require_flags(
        causal=causal, keep_sink=keep_sink, keep_recent=keep_recent
    )
    norm = require_number("norm", norm)
    threshold, head_thresholds = contract.split_threshold(threshold, query_states.device)
    return _ESTIMATE(
        query_states.detach(),
        key_states.detach(),
        block_size,
        stride,
        norm,
        threshold,
        head_thresholds,
        chunk_size,
        causal,
        keep_sink,
        keep_recent,
        require_optional_number("softcap", softcap),
    )


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    block_size: int = 128,
    *,
    causal: bool = True,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend to the blocks that a mask keeps, and read no others. Forward only.

    Args:
        q: ``[batch, H, Lq, D]`` bfloat16 or float16, or float32 on the CPU. D is a multiple of
            32, up to 256.
        k: ``[batch, Hkv, Lk, D]`` of the same dtype. H is a multiple of Hkv.
        v: ``[batch, Hkv, Lk, Dv]`` of the same dtype. Dv is a multiple of 32, up to D.
        mask: ``[batch, H, ceil(Lq / block_size), ceil(Lk / block_size)]`` bool.
        block_size: Tokens in a block: 64 or 128.
        causal: Query i also sees no key after ``Lk - Lq + i``.
        softmax_scale: A positive factor for the scores. The default is ``1 / sqrt(D)``.
        softcap: Turn each scaled score x into ``softcap * tanh(x / softcap)``.
        sinks: ``[H]`` floats: one more logit in each head's softmax, which has no value and is
            neither scaled nor capped.

    Returns:
        ``[batch, H, Lq, Dv]`` in ``q``'s dtype, contiguous. A row that sees no key is zero.
    """
    require_tensors(q=q, k=k, v=v, mask=mask)
    (block_size,) = require_integers(block_size=block_size)
    (causal,) = require_flags(causal=causal)
    require_optional_tensors(sinks=sinks)
    softmax_scale = require_optional_number("softmax_scale", softmax_scale)
    softcap = require_optional_number("softcap", softcap)
    return _ATTEND(q, k, v, mask, block_size, causal, softmax_scale, softcap, sinks)


def xattention_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_size: int = 128,
    stride: int = 8,
    threshold: Threshold = 0.9,
    causal: bool = True,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`block_sparse_attention` under the mask of `xattn_estimate`, whose arguments these are.

    The estimate follows ``softmax_scale`` and ``softcap``, so that it weighs blocks as the
    attention will.
    """
    require_tensors(q=q, k=k, v=v)
    block_size, stride = require_integers(block_size=block_size, stride=stride)
    (causal,) = require_flags(causal=causal)
    threshold, head_thresholds = contract.split_threshold(threshold, q.device)
    require_optional_tensors(sinks=sinks)
    softmax_scale = require_optional_number("softmax_scale", softmax_scale)
    softcap = require_optional_number("softcap", softcap)
    return _PREFILL(
        q,
        k,
        v,
        block_size,
        stride,
        threshold,
        head_thresholds,
        causal,
        softmax_scale,
        softcap,
        sinks,
    )


_ESTIMATE = define(contract.xattn_estimate, cpu=reference, cuda=cuda_launcher, autocast=(0, 1))
_ATTEND = define(
    contract.block_sparse_attention, cpu=reference, cuda=cuda_launcher, autocast=(0, 1, 2)
)
_PREFILL = define(
    contract.xattention_prefill, cpu=reference, cuda=cuda_launcher, autocast=(0, 1, 2)
)
refuse_backward(_ESTIMATE, _ATTEND, _PREFILL)
