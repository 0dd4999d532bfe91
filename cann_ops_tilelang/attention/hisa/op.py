"""The public function and its registration."""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang import _library
from cann_ops_tilelang._arguments import dense, require_integers, require_tensors
from cann_ops_tilelang.attention.hisa.contract import Settings, check


def hisa_indexer(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    *,
    k_block_size: int = Settings.block_size,
    block_topk: int = Settings.block_topk,
    topk_tokens: int = Settings.topk_tokens,
) -> Tensor:
    """Pick, for each query, the key tokens worth attending to (HISA, arXiv 2603.28458).

    A key ``x`` with factor ``s`` scores ``s * sum_h weights[m, h] * relu(q[m, h] . x)``. Each row
    keeps the first and last block of its window and the blocks whose mean key scores best, then
    the best tokens of those blocks. Ties go to the lower position.

    Args:
        q: ``[M, H, D]`` float8_e4m3fn queries. H is 16, 32 or 64, and D is 64 or 128.
        k: ``[N, D]`` float8_e4m3fn keys, sequences packed end to end. N is at most 2**24.
        k_scale: ``[N]`` or ``[N, 1]`` float32 dequantisation factor of each key.
        weights: ``[M, H]`` float32 head weights, with the query's factor folded in.
        cu_seqlen_ks: ``[M]`` int32 or int64 first key that each row sees, clamped to ``[0, N]``.
        cu_seqlen_ke: ``[M]`` int32 or int64 end (exclusive) of each window, clamped likewise.
        k_block_size: Keys in a block: 32, 64, 128 or 256.
        block_topk: Blocks that a row keeps, from 2 to ``32768 // k_block_size``.
        topk_tokens: Tokens that a row keeps, from 1 to 8192.

    Returns:
        ``[M, topk_tokens]`` int32 positions relative to the start of the clamped window,
        ascending, then -1 to the end of the row.
    """
    # The dispatcher would refuse these too, but with a RuntimeError that quotes the schema.
    require_tensors(
        q=q,
        k=k,
        k_scale=k_scale,
        weights=weights,
        cu_seqlen_ks=cu_seqlen_ks,
        cu_seqlen_ke=cu_seqlen_ke,
    )
    require_integers(k_block_size=k_block_size, block_topk=block_topk, topk_tokens=topk_tokens)
    return _OP(
        q,
        k,
        k_scale,
        weights,
        cu_seqlen_ks,
        cu_seqlen_ke,
        k_block_size=k_block_size,
        block_topk=block_topk,
        topk_tokens=topk_tokens,
    )


def _fake(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    *,
    k_block_size: int = Settings.block_size,
    block_topk: int = Settings.block_topk,
    topk_tokens: int = Settings.topk_tokens,
) -> Tensor:
    settings = Settings(k_block_size, block_topk, topk_tokens)
    check(q, k, k_scale, weights, cu_seqlen_ks, cu_seqlen_ke, settings)
    return q.new_empty((q.shape[0], topk_tokens), dtype=torch.int32)


def _run(
    backend: Callable[..., Tensor],
    *tensors: Tensor,
    k_block_size: int = Settings.block_size,
    block_topk: int = Settings.block_topk,
    topk_tokens: int = Settings.topk_tokens,
) -> Tensor:
    q, k, k_scale, weights, window_start, window_end = tensors
    settings = Settings(k_block_size, block_topk, topk_tokens)
    check(q, k, k_scale, weights, window_start, window_end, settings)
    if q.shape[0] == 0 or k.shape[0] == 0:
        return q.new_full((q.shape[0], topk_tokens), -1, dtype=torch.int32)
    if k_scale.dim() == 2:
        k_scale = k_scale.squeeze(1)
    return backend(*map(dense, (q, k, k_scale, weights, window_start, window_end)), settings)


_OP = _library.define(
    "hisa_indexer",
    fake=_fake,
    run=_run,
    backends={
        "CPU": f"{__package__}.reference",
        "CUDA": f"{__package__}.cuda.launcher",
        "PrivateUse1": f"{__package__}.ascend.launcher",
    },
)

if torch.distributed.is_available():
    from cann_ops_tilelang.attention.hisa import sharding

    sharding.register(_OP)
