"""A decoding step's choice of blocks, from the scores that the compressed branch left.

A CTA has one token's group of heads. Each warp ranks a share of the blocks, and then every block
in those rankings counts the ones that beat it.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import NOTES, PLACE, Settings
from cann_ops_tilelang.attention.nsa.cuda import ranking
from cann_ops_tilelang.attention.nsa.cuda.decode import join_splits
from cann_ops_tilelang.attention.nsa.cuda.geometry import Band
from cann_ops_tilelang.attention.nsa.cuda.plan import Heads

_THREADS = 512
_WARPS = _THREADS // 32


def choose_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """`picks` gets the best first. Where a token sees fewer blocks, the rest is not written."""
    tokens, rows, all_splits, columns = T.dynamic("tokens, rows, all_splits, columns")
    topk, block_entries = settings.topk, settings.block_size // settings.kernel_stride

    @T.prim_func
    def nsa_decode_blocks(
        scores: T.Tensor((tokens, heads.query, columns), T.float32),
        states: T.Tensor((tokens, heads.query, all_splits, 2), T.float32),
        notes: T.Tensor((rows, NOTES), T.int32),
        scale: T.float32,
        splits: T.int32,
        picks: T.Tensor((tokens, heads.kv, topk), T.int32),
    ) -> None:
        with T.Kernel(heads.kv, tokens, threads=_THREADS) as (kv_head, token):
            softmax.fast_exponentials()
            tiles.set_passes()
            origins, factors = (T.alloc_shared((heads.group,), T.float32) for _ in range(2))
            listed = T.alloc_shared((_WARPS * topk,), T.int64)
            first_block, index = T.alloc_var(T.int32), T.alloc_var(T.int32)
            score, share = T.alloc_var(T.float32), T.alloc_var(T.float32)
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            first_head = kv_head * heads.group

            pdl_wait(arch)
            position = materialize(notes[token, PLACE])
            seen = materialize(Band.of_entries(settings).end(position))
            own_block = materialize(position // settings.block_size)
            for member in tuple(first + warp for first in range(0, heads.group, _WARPS)):
                if member < heads.group:
                    origins[member], factors[member] = join_splits(
                        states, (token, first_head + member), 0, splits, scale * LOG2_E
                    )
            T.sync_threads()

            best = ranking.start(32, topk)
            first_block = 32 * warp
            while first_block <= own_block:
                block = materialize(first_block + lane)
                score = 0
                for member in T.unroll(heads.group, unroll_factor=4):
                    share = 0
                    for offset, weight in settings.pooling.items():
                        entry = materialize(block * block_entries + offset)
                        inside = materialize(T.clamp(entry, 0, columns - 1))
                        dot = materialize(scores[token, first_head + member, inside])
                        relative = T.exp2((dot - origins[member]) * (scale * LOG2_E))
                        share += weight * T.Select((entry >= 0) & (entry < seen), relative, 0.0)
                    score += share * factors[member]
                ranking.offer(best, [score], first_block, own_block, settings)
                first_block += _THREADS

            # As integers, these order by score and then by the lower block.
            for place in tuple(range(best.places)):
                rank = lane * best.places + place
                if rank < topk:
                    bits = T.cast(T.reinterpret(best.scores[place], T.int32), T.int64)
                    listed[warp * topk + rank] = (bits << 32) - T.cast(best.blocks[place], T.int64)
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
                    picks[token, kv_head, beaten] = chosen
                index += _THREADS

    return nsa_decode_blocks
