"""Inverts each token's list of key tiles into each key tile's list of tokens, for one chunk.

    lists[head, tile] = {token : the token picks the tile and sees it, and the pick is routed}

A list is a bitmap over the chunk's tokens, so its order does not depend on the order of the atomics
that fill it. It is cut into work items of `item_tokens` tokens. This kernel queues them, and each
key-major CTA takes one.

| Tensor   | Shape                          | A row holds                                        |
|----------|--------------------------------|----------------------------------------------------|
| `lists`  | [heads * tiles + 1, 4 + words] | a header and a bitmap; the last has the item count |
| `queue`  | [work items, 4]                | an item's list, first key, key count and diagonal  |
| `routes` | [heads * tokens, picks]        | for each pick, the list that it joined, or -1      |

`lists` must start as zeros. `work_items.py` has the readers of all three.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    bits_below,
    lane_index,
    materialize,
    popcount,
    search,
    warp_index,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, read_sequence
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import Unrouted, near_word, picked_tile
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import LIST_HEADER, Blocks
from cann_ops_tilelang.attention.nsa.selected.cuda.work_items import COUNT


def route_program(blocks: Blocks, *, writes_near: bool = False) -> Program:
    kv_heads, tokens, columns = T.dynamic("kv_heads, tokens, columns")
    list_rows, list_words, work_items, route_rows = T.dynamic(
        "list_rows, list_words, work_items, route_rows"
    )
    warps = min(blocks.picks, 16)

    @T.prim_func
    def nsa_route(
        block_indices: T.Tensor((kv_heads, tokens, blocks.topk), T.int32),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        first_tiles: T.int32,
        reach: T.int32,
        first_positions: T.int32,
        near: T.Tensor((kv_heads, tokens), T.int32),
        chunk_heads: T.int32,
        first_head: T.int32,
        first_token: T.int32,
        chunk_tokens: T.int32,
        item_tokens: T.int32,
        head_tiles: T.int32,
        lists: T.Tensor((list_rows, list_words), T.int32),
        queue: T.Tensor((work_items, 4), T.int32),
        routes: T.Tensor((route_rows, blocks.picks), T.int32),
    ) -> None:
        packing = Packing(sequences, tokens, Band())
        unrouted = Unrouted(first_tiles, reach, first_positions)
        # A CTA has the 32 tokens of one word of the bitmaps, and a warp one pick of each at a time.
        with T.Kernel(T.ceildiv(chunk_tokens, 32), chunk_heads, threads=32 * warps) as (word, head):
            lane, warp = lane_index(), warp_index()
            in_chunk = word * 32 + lane < chunk_tokens
            token = materialize(first_token + T.min(word * 32 + lane, chunk_tokens - 1))
            s = search(packing.sequences, packing.first_token, token)
            sequence = read_sequence(packing, s)
            position = token - sequence.origin
            last_key = T.min(position, sequence.keys - 1)
            # Padded, so that a warp reads one pick of each token without bank conflicts.
            listed = T.alloc_shared((32, blocks.picks | 1), T.int32)
            for first_index in T.unroll(0, 32 * blocks.picks, 32 * warps):
                index = first_index + T.get_thread_binding()
                if index < 32 * blocks.picks:
                    token_in_word, pick = index // blocks.picks, index % blocks.picks
                    row = (
                        first_head + head,
                        T.min(first_token + word * 32 + token_in_word, tokens - 1),
                    )
                    listed[token_in_word, pick] = picked_tile(block_indices, row, pick, blocks)
            T.sync_threads()
            if writes_near:  # noqa: SIM102, known when tracing
                if in_chunk & (warp == warps - 1):
                    near[first_head + head, token] = near_word(listed, position, unrouted, blocks)
            joined = T.alloc_var(T.int32)
            for first_pick in T.unroll(0, blocks.picks, warps, unroll_factor=1):
                pick = first_pick + warp
                if pick < blocks.picks:
                    tile = materialize(listed[lane, pick])
                    joined = -1
                    skipped = unrouted.includes(blocks, tile, position)
                    if in_chunk & ~skipped & (tile >= 0) & (tile * blocks.tile_keys <= last_key):
                        joined = (
                            head * head_tiles + sequence.first_key // blocks.tile_keys + s + tile
                        )
                        # A tile that a token picks twice counts once.
                        for other in T.serial(blocks.picks):
                            repeats = (other < pick) & (listed[lane, other] == tile)
                            joined = T.Select(repeats, -1, joined)
                    if in_chunk:
                        routes[head * chunk_tokens + word * 32 + lane, pick] = joined
                    # Of the lanes that join one list, the lowest acts for all.
                    peers = materialize(T.match_any_sync(joined))
                    if (joined >= 0) & (peers & bits_below(lane) == 0):
                        T.atomic_or(lists[joined, LIST_HEADER + word], T.cast(peers, T.int32))
                        before = T.atomic_add(
                            lists[joined, COUNT], popcount(peers), return_prev=True
                        )
                        # Whoever adds the first token of a work item queues it.
                        if -before % item_tokens < popcount(peers):
                            item = T.atomic_add(lists[list_rows - 1, COUNT], 1, return_prev=True)
                            first_key = tile * blocks.tile_keys
                            queue[item, 0] = joined
                            queue[item, 1] = sequence.first_key + first_key
                            queue[item, 2] = T.min(sequence.keys - first_key, blocks.tile_keys)
                            queue[item, 3] = sequence.origin + first_key

    return nsa_route
