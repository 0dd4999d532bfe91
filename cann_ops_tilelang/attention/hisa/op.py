"""The public function and its registration."""

from types import ModuleType

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_optional_integer,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.dtensor import define_sharding
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.attention.hisa import contract, reference, sharding
from cann_ops_tilelang.attention.hisa.contract import DEFAULTS


def hisa_indexer(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    sequence_offsets: Tensor | None = None,
    *,
    k_block_size: int = DEFAULTS.block_size,
    block_topk: int | None = DEFAULTS.block_topk,
    topk_tokens: int = DEFAULTS.topk_tokens,
    candidate_topk: int | None = None,
) -> Tensor:
    """Pick, for each query, the key tokens worth attending to (HISA, arXiv 2603.28458).

    A key ``x`` with factor ``s`` scores ``s * sum_h weights[m, h] * relu(q[m, h] . x)``. Each row
    keeps the first and last block of its window and the blocks whose mean key scores best, then
    the best tokens of those blocks. Ties go to the lower position.

    With ``block_topk=None`` every visible key is scored, which is exact. Adding `candidate_topk`
    makes that nearly exact, and faster in a long prefill: a row scores only the keys with the best
    estimates ``s * (sum_h weights[m, h] * q[m, h]) . x``.

    Args:
        q: ``[M, H, D]`` float8_e4m3fn queries. H is from 1 to 64, and D is 32, 64 or 128.
        k: ``[N, D]`` float8_e4m3fn keys, sequences packed end to end. N is at most 2**24.
        k_scale: ``[N]`` or ``[N, 1]`` float32 or float8_e8m0fnu factor of each key.
        weights: ``[M, H]`` float32, bfloat16 or float16 head weights, with the query's factor
            folded in.
        cu_seqlen_ks: ``[M]`` int32 or int64 first key that each row sees, clamped to ``[0, N]``.
        cu_seqlen_ke: ``[M]`` int32 or int64 end (exclusive) of each window, clamped likewise.
        sequence_offsets: ``[S + 1]`` int32 start of each packed sequence, S at most 2**16. Blocks
            restart there, and a window ends with the sequence that holds its start, so a row's
            picks are those of its sequence alone.
        k_block_size: Keys in a block: 32, 64, 128 or 256.
        block_topk: Blocks that a row keeps, from 2 to ``32768 // k_block_size``, or None for all.
        topk_tokens: Tokens that a row keeps, from 1 to 8192.
        candidate_topk: Keys that a row scores, from `topk_tokens` to 16384, or None for all. It
            needs ``block_topk=None``. A row that sees at most four times as many is exact.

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
    require_optional_tensors(sequence_offsets=sequence_offsets)
    k_block_size, topk_tokens = require_integers(k_block_size=k_block_size, topk_tokens=topk_tokens)
    return _OP(
        q,
        k,
        k_scale,
        weights,
        cu_seqlen_ks,
        cu_seqlen_ke,
        sequence_offsets,
        k_block_size=k_block_size,
        block_topk=require_optional_integer("block_topk", block_topk),
        topk_tokens=topk_tokens,
        candidate_topk=require_optional_integer("candidate_topk", candidate_topk),
    )


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.hisa.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.hisa.ascend import launcher

    return launcher


_OP = define(contract.hisa_indexer, cpu=reference, cuda=_cuda_launcher, ascend=_ascend_launcher)
define_sharding(_OP, sharding.placements)
