"""Turns each token's list of blocks into each key tile's list of tokens, for a chunk of tokens.

A tile's list is a bitmap, so its order does not depend on the order of the atomics that fill it.
Long lists are cut into pieces. `route` queues them, and a key-major CTA takes one.

| Tensor   | Shape                          | Contents                                          |
|----------|--------------------------------|---------------------------------------------------|
| `lists`  | [heads * tiles + 1, 4 + words] | a header and a bitmap; last, the queue's length   |
| `queue`  | [pieces, 4]                    | a piece's list, first key, keys and diagonal      |
| `routes` | [heads, tokens, slots]         | the list that each slot joined, or -1             |

`near` is `[all heads, all tokens]`. Bit `i` says that the token lists the `i`-th tile before its
own, and that this is `Unrouted`.
"""

import math
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bit,
    bits_below,
    materialize,
    popcount,
    search,
    warp_prefix_sum,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS
from cann_ops_tilelang.attention.nsa.cuda.geometry import Band, Packing, Unrouted, read_sequence
from cann_ops_tilelang.attention.nsa.cuda.plan import (
    LIST_HEADER,
    MAX_CHUNK_TOKENS,
    MAX_PIECE_TOKENS,
    Blocks,
    ChunkArguments,
)
from cann_ops_tilelang.attention.nsa.cuda.walks import listed_tile

# The header: a list's tokens, and how many of its pieces have been taken and finished.
_COUNT, _TAKEN, _FINISHED = range(3)
# A key-major CTA is one warpgroup.
THREADS = 128
_THREAD_WORDS = MAX_CHUNK_TOKENS // 32 // THREADS


def route_program(blocks: Blocks, *, writes_near: bool = False) -> Program:
    kv_heads, tokens, columns = T.dynamic("kv_heads, tokens, columns")
    list_rows, list_words, pieces, route_rows = T.dynamic(
        "list_rows, list_words, pieces, route_rows"
    )
    warps = min(blocks.slots, 16)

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
        piece_tokens: T.int32,
        head_tiles: T.int32,
        lists: T.Tensor((list_rows, list_words), T.int32),
        queue: T.Tensor((pieces, 4), T.int32),
        routes: T.Tensor((route_rows, blocks.slots), T.int32),
    ) -> None:
        packing = Packing(sequences, tokens, Band())
        unrouted = Unrouted(first_tiles, reach, first_positions)
        # A warp has one slot of the 32 tokens of a bitmap's word.
        with T.Kernel(T.ceildiv(chunk_tokens, 32), chunk_heads, threads=32 * warps) as (word, head):
            lane, warp = T.get_thread_binding() % 32, T.get_thread_binding() // 32
            in_chunk = word * 32 + lane < chunk_tokens
            token = materialize(first_token + T.min(word * 32 + lane, chunk_tokens - 1))
            s = search(packing.sequences, packing.first_token, token)
            sequence = read_sequence(packing, s)
            position = token - sequence.origin
            last_key = T.min(position, sequence.keys - 1)
            # Padded, so that a warp reads one slot of each token without bank conflicts.
            listed = T.alloc_shared((32, blocks.slots | 1), T.int32)
            for first_entry in T.unroll(0, 32 * blocks.slots, 32 * warps):
                entry = first_entry + T.get_thread_binding()
                if entry < 32 * blocks.slots:
                    member, slot = entry // blocks.slots, entry % blocks.slots
                    row = first_head + head, T.min(first_token + word * 32 + member, tokens - 1)
                    listed[member, slot] = listed_tile(block_indices, row, slot, blocks)
            T.sync_threads()
            if writes_near:  # noqa: SIM102, known when tracing
                if in_chunk & (warp == warps - 1):
                    near[first_head + head, token] = _near(listed, position, unrouted, blocks)
            joined = T.alloc_var(T.int32)
            for first_slot in T.unroll(0, blocks.slots, warps, unroll_factor=1):
                slot = first_slot + warp
                if slot < blocks.slots:
                    tile = materialize(listed[lane, slot])
                    joined = -1
                    skipped = unrouted.includes(blocks, tile, position)
                    if in_chunk & ~skipped & (tile >= 0) & (tile * blocks.span <= last_key):
                        joined = head * head_tiles + sequence.first_key // blocks.span + s + tile
                        for other in T.serial(blocks.slots):
                            repeats = (other < slot) & (listed[lane, other] == tile)
                            joined = T.Select(repeats, -1, joined)
                    if in_chunk:
                        routes[head * chunk_tokens + word * 32 + lane, slot] = joined
                    peers = materialize(T.match_any_sync(joined))
                    if (joined >= 0) & (peers & bits_below(lane) == 0):
                        T.atomic_or(lists[joined, LIST_HEADER + word], T.cast(peers, T.int32))
                        before = T.atomic_add(
                            lists[joined, _COUNT], popcount(peers), return_prev=True
                        )
                        if -before % piece_tokens < popcount(peers):
                            piece = T.atomic_add(lists[list_rows - 1, _COUNT], 1, return_prev=True)
                            first_key = tile * blocks.span
                            queue[piece, 0] = joined
                            queue[piece, 1] = sequence.first_key + first_key
                            queue[piece, 2] = T.min(sequence.keys - first_key, blocks.span)
                            queue[piece, 3] = sequence.origin + first_key

    return nsa_route


@T.macro
def _near(listed: Buffer, position: Expr, unrouted: Unrouted, blocks: Blocks) -> Expr:
    word = T.alloc_var(T.uint32)
    word = 0
    for slot in T.serial(blocks.slots):
        tile = materialize(listed[T.get_thread_binding() % 32, slot])
        behind = position // blocks.span - tile
        if (tile >= 0) & (behind >= 0) & unrouted.includes(blocks, tile, position):
            word |= bit(behind)
    return T.cast(word, T.int32)


class Chunk(ChunkArguments):
    @property
    def pieces(self) -> Expr:
        return self.lists[self.lists.shape[0] - 1, _COUNT]


@dataclass(frozen=True)
class Piece:
    """A tile of keys, and some of the tokens that chose it, in ascending order."""

    chunk: Chunk
    list_row: Expr
    head: Expr  # within the chunk
    first_key: Expr
    keys: Expr
    diagonal: Expr  # the token at the position of the first key
    state: Buffer  # in shared memory: the piece's number within its list, then scratch
    entries: Buffer  # token within the chunk * slots + slot

    @property
    def kv_head(self) -> Expr:
        return self.chunk.first_head + self.head

    def token(self, entry: Expr) -> Expr:
        return self.chunk.first_token + self.entries[entry] // self.chunk.routes.shape[1]

    def route(self, entry: Expr) -> Expr:
        """The entry's place in the flattened `routes`, and so among the partial results."""
        return self.head * self.chunk.tokens * self.chunk.routes.shape[1] + self.entries[entry]


@T.macro
def take_piece(chunk: Chunk, cta: Expr) -> Piece:
    """Pieces are numbered as they are taken, so a piece's predecessors are already running."""
    state = T.alloc_shared((1 + THREADS // 32,), T.int32)
    entries = T.alloc_shared((MAX_PIECE_TOKENS,), T.int32)
    list_row = materialize(chunk.queue[cta, 0])
    if T.get_thread_binding() == 0:
        state[0] = T.atomic_add(chunk.lists[list_row, _TAKEN], 1, return_prev=True)
    head = materialize(list_row // chunk.head_tiles)
    first_key, keys, diagonal = [materialize(chunk.queue[cta, i]) for i in (1, 2, 3)]
    return Piece(chunk, list_row, head, first_key, keys, diagonal, state, entries)


@T.macro
def read_entries(piece: Piece) -> Expr:
    """Fill `piece.entries` from the bitmap, and return how many there are."""
    chunk, thread = piece.chunk, T.get_thread_binding()
    slots = int(chunk.routes.shape[1])
    # How many tokens come before each word.
    ranks = T.alloc_shared((THREADS * _THREAD_WORDS,), T.uint16)
    counts = T.alloc_local((_THREAD_WORDS,), T.int32)
    words = materialize(T.ceildiv(chunk.tokens, 32))
    rank = T.alloc_var(T.int32)
    rank = 0
    for i in T.unroll(_THREAD_WORDS):
        word = T.min(thread * _THREAD_WORDS + i, words - 1)
        count = popcount(chunk.lists[piece.list_row, LIST_HEADER + word])
        counts[i] = T.Select(thread * _THREAD_WORDS + i < words, count, 0)
        rank += counts[i]
    inclusive = warp_prefix_sum(rank)
    if thread % 32 == 31:
        piece.state[1 + thread // 32] = inclusive
    T.sync_threads()
    rank = inclusive - rank
    total = T.alloc_var(T.int32)
    total = 0
    for warp in T.unroll(THREADS // 32):
        rank += T.Select(warp < thread // 32, piece.state[1 + warp], 0)
        total += piece.state[1 + warp]
    for i in T.unroll(_THREAD_WORDS):
        ranks[thread * _THREAD_WORDS + i] = rank
        rank += counts[i]
    T.sync_threads()

    first_rank = materialize(piece.state[0] * chunk.piece_tokens)
    entries = materialize(T.min(total - first_rank, chunk.piece_tokens))
    entry = T.alloc_var(T.int32)
    entry = thread
    while entry < entries:
        found = search(words, lambda word: T.cast(ranks[word], T.int32), first_rank + entry)
        bits = T.cast(chunk.lists[piece.list_row, LIST_HEADER + found], T.uint32)
        nth = first_rank + entry - T.cast(ranks[found], T.int32)
        token = materialize(found * 32 + _nth_bit(bits, nth))
        piece.entries[entry] = token * slots + _own_slot(piece, token)
        entry += THREADS
    T.sync_threads()
    return entries


@T.macro
def _own_slot(piece: Piece, token: Expr) -> Expr:
    routes = piece.chunk.routes
    width = math.gcd(int(routes.shape[1]), 4)
    joined, slot = T.alloc_local((width,), T.int32), T.alloc_var(T.int32)
    slot = 0
    for part in T.serial(routes.shape[1] // width):
        for i in T.vectorized(width):
            joined[i] = routes[piece.head * piece.chunk.tokens + token, part * width + i]
        for i in T.unroll(width):
            slot = T.Select(joined[i] == piece.list_row, part * width + i, slot)
    return slot


@T.macro
def _nth_bit(bits: Expr, nth: Expr) -> Expr:
    mask, wanted, index = materialize(bits), materialize(nth), T.alloc_var(T.int32)
    index = 0
    for step in (16, 8, 4, 2, 1):
        index += T.Select(popcount(mask & bits_below(index + step)) <= wanted, step, 0)
    return index


@T.macro
def await_turn(piece: Piece) -> None:
    """Wait until the earlier pieces of the list have called `pass_turn`."""
    if T.get_thread_binding() == 0:
        while (
            T.atomic_load(piece.chunk.lists[piece.list_row, _FINISHED], "acquire") < piece.state[0]
        ):
            T.call_extern("handle", "__nanosleep", 100)
    T.sync_threads()


@T.macro
def pass_turn(piece: Piece) -> None:
    T.call_extern("handle", "__threadfence")
    T.sync_threads()
    if T.get_thread_binding() == 0:
        T.atomic_store(piece.chunk.lists[piece.list_row, _FINISHED], piece.state[0] + 1, "release")
