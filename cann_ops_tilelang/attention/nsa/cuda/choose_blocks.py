"""Chooses each token's blocks from its compressed probabilities, which never leave the SM.

Entries lie on the GEMM's M axis, and tokens on N head by head, so the sum over a group's heads
stays within a thread. Each step pools its sums into block scores. A few lanes keep a token's best
blocks in their registers, sorted, and insert the scores that beat the worst.
"""

import functools
import itertools
import operator

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fill_shared,
    materialize,
)
from cann_ops_tilelang._cuda.softmax import INFINITY
from cann_ops_tilelang._cuda.tiles import HALVES, Locate, own, own_column, own_row
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, STATISTICS, Settings
from cann_ops_tilelang.attention.nsa.cuda import ranking, row_statistics
from cann_ops_tilelang.attention.nsa.cuda.geometry import (
    Band,
    Packing,
    QueryTile,
    find_query_tile,
    locate_keys,
)
from cann_ops_tilelang.attention.nsa.cuda.plan import TILE, Heads

_THREADS = 128
# The sums of this step and the one before, since a block's first entries may lie there.
_RING = 2 * TILE
# Spreads the writes by entry over the banks, and keeps the rows aligned for vectors.
_RING_PADDING = 4


def choose_program(heads: Heads, settings: Settings, arch: str) -> Program:
    tokens, key_rows, table_columns = T.dynamic("tokens, key_rows, table_columns")
    band = Band.of_entries(settings)
    # About 128 columns, and a multiple of 16.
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
        with T.Kernel(packing.slots(tile), heads.kv, threads=_THREADS) as (cta, kv_head):
            softmax.fast_exponentials()
            q_tile = tiles.operand(1, columns, heads.dim, heads.dtype)
            k_tile = tiles.operand(1, TILE, heads.dim, heads.dtype)
            scores = tiles.accumulator(TILE, columns)
            shifts = T.alloc_local((columns // 8, 2), T.float32)
            origins = T.alloc_shared((columns,), T.float32)
            has_origins = T.alloc_var(T.bool, init=False)
            sums = T.alloc_shared((tile, _RING + _RING_PADDING), T.float32)
            picks = T.alloc_shared((tile, settings.topk), T.int32)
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
                best = ranking.start(_THREADS // tile, settings.topk)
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
                _write_sorted(best, picks, block_indices, kv_head, queries)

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
    tile = int(sums.shape[0])
    octets, members = tile // 8, int(scores.shape[1]) // tile
    places = tuple(itertools.product(range(octets), range(2), HALVES))
    totals = T.alloc_local((octets, 2, 2), T.float32)
    for octet, i, half in places:
        shares = [
            T.exp2(T.fma(scores[own(half, at, i)], scale * LOG2_E, shifts[at, i]))
            for at in range(octet, members * octets, octets)
        ]
        totals[octet, i, half] = functools.reduce(operator.add, shares)
    if band.last_token(first_entry + TILE - 1) > queries.position(0):
        for octet, i, half in places:
            last_token = band.last_token(first_entry + own_row(half))
            if last_token > queries.position(own_column(octet, i)):
                totals[octet, i, half] = 0
    first = materialize(first_entry % _RING + own_row(0))
    for octet, i, half in places:
        sums[own_column(octet, i), first + 8 * half] = totals[octet, i, half]


@T.macro
def _offer_blocks(
    sums: Buffer,
    best: ranking.Ranking,
    step: Expr,
    step_blocks: int,
    queries: QueryTile,
    settings: Settings,
) -> None:
    block_entries = settings.block_size // settings.kernel_stride
    lane_blocks = max(min(step_blocks, 32) // best.lanes, 1)
    count, overlap = lane_blocks * block_entries, -min(settings.pooling)
    inside = T.alloc_local((count,), T.float32)
    own_block = queries.position(best.token) // settings.block_size
    for first_offer in T.unroll(0, step_blocks, best.lanes * lane_blocks):
        first_block = step * step_blocks + first_offer
        # Counted in a lane's runs of entries, so that the compiler sees their alignment.
        run = materialize((first_block * block_entries // count + best.lane) % (_RING // count))
        for i in T.vectorized(count):
            inside[i] = sums[best.token, run * count + i]
        before = [materialize((run * count + i) & (_RING - 1)) for i in range(-overlap, 0)]
        entries = [materialize(sums[best.token, i]) for i in before] + [
            inside[i] for i in range(count)
        ]
        pooled = [
            functools.reduce(
                operator.add, [w * entries[first + i] for i, w in settings.pooling.items()]
            )
            for first in range(overlap, overlap + count, block_entries)
        ]
        ranking.offer(best, pooled, first_block, own_block, settings, best.lane < step_blocks)


@T.macro
def _write_sorted(
    best: ranking.Ranking, picks: Buffer, block_indices: Buffer, kv_head: Expr, queries: QueryTile
) -> None:
    topk = int(picks.shape[1])
    for own_place in tuple(range(best.places)):
        rank = best.lane * best.places + own_place
        if rank < topk:
            picks[best.token, rank] = best.blocks[own_place]
    T.sync_threads()
    entry, place = T.alloc_var(T.int32), T.alloc_var(T.int32)
    entry = T.get_thread_binding()
    while entry < queries.tokens * topk:
        token, slot = entry // topk, entry % topk
        block = materialize(picks[token, slot])
        place = 0
        for other in T.serial(topk):
            place += T.cast((picks[token, other] >= 0) & (picks[token, other] < block), T.int32)
        # Empty places are already at the end.
        block_indices[kv_head, queries.first_token + token, T.Select(block < 0, slot, place)] = (
            block
        )
        entry += _THREADS
