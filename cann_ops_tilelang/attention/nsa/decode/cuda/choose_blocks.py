"""The choice of blocks in decoding, from the scores that the compressed branch left.

    pooled[j]     = sum_h sum_o pooling[o] * P[h, j * block_size / kernel_stride + o]
    block_indices = the top-k of `pooled`, the best first

Here `h` is each head of the group, and P the compressed branch's probabilities. A CTA has one token
and one KV head. Each warp keeps a streaming top-k of every 16th set of 32 blocks. Then each block
that a warp has kept finds its rank, by counting the kept blocks that beat it.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import lane_index, materialize, pdl_wait, warp_index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.cuda import streaming_topk
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode.contract import INFO_COLUMNS, POSITION
from cann_ops_tilelang.attention.nsa.decode.cuda.combine import combine_split_stats

_THREADS = 512
_WARPS = _THREADS // 32


def choose_step_blocks_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """Where a token sees fewer than `topk` blocks, the rest of `block_indices` is not written."""
    tokens, rows, all_splits, columns = T.dynamic("tokens, rows, all_splits, columns")
    topk, block_entries = settings.topk, settings.block_size // settings.kernel_stride

    @T.prim_func
    def nsa_choose_step_blocks(
        scores: T.Tensor((tokens, heads.query, columns), T.float32),
        split_stats: T.Tensor((tokens, heads.query, all_splits, 2), T.float32),
        token_info: T.Tensor((rows, INFO_COLUMNS), T.int32),
        scale: T.float32,
        splits: T.int32,
        block_indices: T.Tensor((tokens, heads.kv, topk), T.int32),
    ) -> None:
        with T.Kernel(heads.kv, tokens, threads=_THREADS) as (kv_head, token):
            softmax.fast_exponentials()
            tiles.set_passes()
            row_maxima, factors = (T.alloc_shared((heads.group,), T.float32) for _ in range(2))
            listed = T.alloc_shared((_WARPS * topk,), T.int64)
            first_block, index = T.alloc_var(T.int32), T.alloc_var(T.int32)
            score, of_head = T.alloc_var(T.float32), T.alloc_var(T.float32)
            warp, lane = warp_index(), lane_index()
            first_head = kv_head * heads.group

            pdl_wait(arch)
            position = materialize(token_info[token, POSITION])
            seen = materialize(Band.of_entries(settings).end(position))
            own_block = materialize(position // settings.block_size)
            for member in tuple(first + warp for first in range(0, heads.group, _WARPS)):
                if member < heads.group:
                    row_maxima[member], factors[member] = combine_split_stats(
                        split_stats, (token, first_head + member), 0, splits, scale * LOG2_E
                    )
            T.sync_threads()

            best = streaming_topk.start(32, topk)
            first_block = 32 * warp
            while first_block <= own_block:
                block = materialize(first_block + lane)
                score = 0
                for member in T.unroll(heads.group, unroll_factor=4):
                    of_head = 0
                    for offset, weight in settings.pooling.items():
                        entry = materialize(block * block_entries + offset)
                        inside = materialize(T.clamp(entry, 0, columns - 1))
                        dot = materialize(scores[token, first_head + member, inside])
                        relative = T.exp2((dot - row_maxima[member]) * (scale * LOG2_E))
                        of_head += weight * T.Select((entry >= 0) & (entry < seen), relative, 0.0)
                    score += of_head * factors[member]
                streaming_topk.offer(best, [score], first_block, own_block, settings)
                first_block += _THREADS

            # One int64 holds a score and its block, and orders by score and then by lower block.
            for i in tuple(range(best.per_lane)):
                rank = lane * best.per_lane + i
                if rank < topk:
                    bits = T.cast(T.reinterpret(best.scores[i], T.int32), T.int64)
                    listed[warp * topk + rank] = (bits << 32) - T.cast(best.blocks[i], T.int64)
            T.sync_threads()
            count = materialize(T.min(own_block // 32 + 1, _WARPS) * topk)
            index = T.get_thread_binding()
            while index < count:
                own, beaten = materialize(listed[index]), T.alloc_var(T.int32)
                other = T.alloc_var(T.int32)
                beaten = 0
                other = 0
                while other < count:
                    for i in T.unroll(topk):
                        beaten += T.cast(listed[other + i] > own, T.int32)
                    other += topk
                chosen = materialize(T.cast(-own, T.int32))
                if (chosen >= 0) & (beaten < topk):
                    block_indices[token, kv_head, beaten] = chosen
                index += _THREADS

    return nsa_choose_step_blocks
