"""Chooses each token's blocks from its compressed probabilities, which never leave the SM.

    sums[t, c]       = sum over the group's heads h of P[t, h, c]
    pooled[t, j]     = sum_o pooling[o] * sums[t, j * block_size / kernel_stride + o]
    block_indices[t] = the top-k of `pooled[t]`, in ascending order of block, and then -1s

P is recomputed from the compressed branch's statistics. `streaming_topk.py` has the rules for the
blocks that are always kept, and for ties.

Entries lie on the GEMM's M axis. Its N axis has all the tokens for one head, and then for the next,
so the sum over a group's heads stays within a thread. K has a single stage, which is refilled as
soon as the GEMM has read it:

    cp.async       |       | K of the next 64 entries                           |
    tensor cores   | K Q^T |                                                    |
    CUDA cores     |       | P and `sums`, into shared memory | pooling, top-k  |
"""

import functools
import itertools
import operator

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, fill_shared, materialize
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, Locate, own, own_column, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, STATISTICS, Settings
from cann_ops_tilelang.attention.nsa.cuda import row_statistics, streaming_topk
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import (
    Packing,
    QueryTile,
    find_query_tile,
    locate_keys,
)
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, Heads

_THREADS = 128
# `sums` is a ring of this step's entries and the last step's, where a block's first ones may lie.
_RING = 2 * TILE
# Spreads the writes by entry over the banks, and keeps the rows aligned for vectors.
_RING_PADDING = 4


def choose_blocks_program(heads: Heads, settings: Settings, arch: str) -> Program:
    tokens, key_rows, table_columns = T.dynamic("tokens, key_rows, table_columns")
    band = Band.of_entries(settings)
    # The tokens of a CTA. With all their heads, they make about 128 columns, and a multiple of 16.
    tile = 32 if heads.group <= 4 else 16 if heads.group <= 8 else 8
    members = heads.group + heads.group % 2 * (tile == 8)
    columns = members * tile
    step_blocks = TILE * settings.kernel_stride // settings.block_size

    @T.prim_func
    def nsa_choose_blocks(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        statistics: T.Tensor((tokens, heads.query, STATISTICS), T.float32),
        sequences: T.Tensor((FIELDS, table_columns), T.int32),
        scale: T.float32,
        block_indices: T.Tensor((heads.kv, tokens, settings.topk), T.int32),
    ) -> None:
        packing = Packing(sequences, tokens, band)
        with T.Kernel(packing.max_tiles(tile), heads.kv, threads=_THREADS) as (cta, kv_head):
            softmax.fast_exponentials()
            q_tile = tiles.operand(1, columns, heads.dim, heads.dtype)
            k_tile = tiles.operand(1, TILE, heads.dim, heads.dtype)
            scores = tiles.accumulator(TILE, columns)
            shifts = T.alloc_local((columns // 8, 2), T.float32)
            origins = T.alloc_shared((columns,), T.float32)
            has_origins = T.alloc_var(T.bool, init=False)
            sums = T.alloc_shared((tile, _RING + _RING_PADDING), T.float32)
            own_blocks = T.alloc_shared((tile, settings.topk), T.int32)
            step = T.alloc_var(T.int32)

            queries = find_query_tile(packing, cta, tile)
            if queries.tokens > 0:
                sequence = queries.sequence
                locate = _locate_queries(queries, tile, kv_head, heads.group)
                tiles.fetch(q, locate, q_tile, 0, _THREADS)
                tiles.fetch(
                    k, locate_keys(sequence.first_key, sequence.keys, kv_head), k_tile, 0, _THREADS
                )
                for octet in T.unroll(columns // 8):
                    for i in T.unroll(2):
                        index, exists = locate(own_column(octet, i))
                        origin, lse = row_statistics.load(statistics, index, exists, INFINITY)
                        shifts[octet, i] = -lse
                        has_origins = has_origins | (origin != 0)
                        if own_row(0) == 0:
                            origins[own_column(octet, i)] = origin
                fill_shared(sums, 0, _THREADS)
                best = streaming_topk.start(_THREADS // tile, settings.topk)
                tiles.await_fetches(arch)

                last_block = materialize(
                    queries.position(queries.tokens - 1) // settings.block_size
                )
                step = 0
                while step * step_blocks <= last_block:
                    tiles.start_dots(k_tile[0, :, :], q_tile[0, :, :], scores, arch)
                    tiles.finish_gemms(arch, scores)
                    T.sync_threads()
                    first = (step + 1) * TILE
                    upcoming = locate_keys(
                        sequence.first_key + first, sequence.keys - first, kv_head
                    )
                    tiles.fetch(k, upcoming, k_tile, 0, _THREADS)
                    if has_origins:
                        softmax.subtract_from_columns(scores, lambda column: origins[column])
                    _sum_heads(scores, shifts, scale, sums, step * TILE, queries, band)
                    T.sync_threads()
                    _offer_blocks(sums, best, step, step_blocks, queries, settings)
                    tiles.await_fetches(arch)
                    step += 1
                _write_sorted(best, own_blocks, block_indices, kv_head, queries)

    return nsa_choose_blocks


def _locate_queries(queries: QueryTile, tile: int, kv_head: Expr, group: int) -> Locate:
    def locate(column: Expr) -> tuple[tuple[Expr, Expr], Expr]:
        member, token = column // tile, column % tile
        index = queries.first_token + token, kv_head * group + member
        return index, (token < queries.tokens) & (member < group)

    return locate


@T.macro
def _sum_heads(
    scores: Buffer,
    shifts: Buffer,
    scale: Expr,
    sums: Buffer,
    first_entry: Expr,
    queries: QueryTile,
    band: Band,
) -> None:
    """Write this step's entries of `sums`. An entry that a token does not see gets 0."""
    tile = int(sums.shape[0])
    octets, members = tile // 8, int(scores.shape[1]) // tile
    elements = tuple(itertools.product(range(octets), range(2), HALVES))
    totals = T.alloc_local((octets, 2, 2), T.float32)
    for octet, i, half in elements:
        probabilities = [
            T.exp2(T.fma(scores[own(half, at, i)], scale * LOG2_E, shifts[at, i]))
            for at in range(octet, members * octets, octets)
        ]
        totals[octet, i, half] = functools.reduce(operator.add, probabilities)
    if band.last_token(first_entry + TILE - 1) > queries.position(0):
        for octet, i, half in elements:
            last_token = band.last_token(first_entry + own_row(half))
            if last_token > queries.position(own_column(octet, i)):
                totals[octet, i, half] = 0
    first = materialize(first_entry % _RING + own_row(0))
    for octet, i, half in elements:
        sums[own_column(octet, i), first + 8 * half] = totals[octet, i, half]


@T.macro
def _offer_blocks(
    sums: Buffer,
    best: streaming_topk.TopK,
    step: Expr,
    step_blocks: int,
    queries: QueryTile,
    settings: Settings,
) -> None:
    """Pool `sums` into the scores of this step's blocks, and offer those to the top-k."""
    block_entries = settings.block_size // settings.kernel_stride
    lane_blocks = max(min(step_blocks, 32) // best.lanes, 1)
    count, overlap = lane_blocks * block_entries, -min(settings.pooling)
    inside = T.alloc_local((count,), T.float32)
    own_block = queries.position(best.token) // settings.block_size
    for first_offer in T.unroll(0, step_blocks, best.lanes * lane_blocks):
        first_block = step * step_blocks + first_offer
        # This counts in vectors of a lane's entries, so that the compiler sees their alignment.
        vector = materialize((first_block * block_entries // count + best.lane) % (_RING // count))
        for i in T.vectorized(count):
            inside[i] = sums[best.token, vector * count + i]
        before = [materialize((vector * count + i) & (_RING - 1)) for i in range(-overlap, 0)]
        entries = [materialize(sums[best.token, i]) for i in before] + [
            inside[i] for i in range(count)
        ]
        pooled = [
            functools.reduce(
                operator.add, [w * entries[first + i] for i, w in settings.pooling.items()]
            )
            for first in range(overlap, overlap + count, block_entries)
        ]
        streaming_topk.offer(
            best, pooled, first_block, own_block, settings, best.lane < step_blocks
        )


@T.macro
def _write_sorted(
    best: streaming_topk.TopK,
    own_blocks: Buffer,
    block_indices: Buffer,
    kv_head: Expr,
    queries: QueryTile,
) -> None:
    """Write each token's blocks in ascending order, by counting the lower ones."""
    topk = int(own_blocks.shape[1])
    for i in tuple(range(best.per_lane)):
        rank = best.lane * best.per_lane + i
        if rank < topk:
            own_blocks[best.token, rank] = best.blocks[i]
    T.sync_threads()
    index, by_block = T.alloc_var(T.int32), T.alloc_var(T.int32)
    index = T.get_thread_binding()
    while index < queries.tokens * topk:
        token, by_score = index // topk, index % topk
        block = materialize(own_blocks[token, by_score])
        by_block = 0
        for other in T.serial(topk):
            by_block += T.cast(
                (own_blocks[token, other] >= 0) & (own_blocks[token, other] < block), T.int32
            )
        # The ranks that are empty, and hold -1, are already at the end.
        block_indices[
            kv_head, queries.first_token + token, T.Select(block < 0, by_score, by_block)
        ] = block
        index += _THREADS
