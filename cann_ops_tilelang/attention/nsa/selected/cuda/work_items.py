"""How a key-major CTA takes a work item from the queue that `route.py` fills, and reads its tokens.

A *work item* is a tile of keys, and up to `item_tokens` of the tokens that picked it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    bits_below,
    materialize,
    popcount,
    search,
    warp_prefix_sum,
)
from cann_ops_tilelang.attention.nsa.cuda.shapes import WARPGROUP
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import (
    LIST_HEADER,
    MAX_CHUNK_TOKENS,
    MAX_ITEM_TOKENS,
)

# A list's header: its number of tokens, and how many of its work items were taken and finished.
COUNT, _TAKEN, _FINISHED = range(3)
# The words of a bitmap that one thread counts.
_THREAD_WORDS = MAX_CHUNK_TOKENS // 32 // WARPGROUP


class Chunk(NamedTuple):
    """The arguments that a key-major kernel has in common with `route`."""

    first_head: Expr
    first_token: Expr
    tokens: Expr
    item_tokens: Expr
    head_tiles: Expr
    lists: Buffer
    queue: Buffer
    routes: Buffer

    @property
    def work_items(self) -> Expr:
        return self.lists[self.lists.shape[0] - 1, COUNT]


@dataclass(frozen=True)
class WorkItem:
    """A tile of keys, and some of the tokens that picked it, in ascending order."""

    chunk: Chunk
    list_row: Expr
    head: Expr  # within the chunk
    first_key: Expr
    keys: Expr
    diagonal: Expr  # the token at the position of the first key
    state: Buffer  # in shared memory: the item's number within its list, then a sum for each warp
    picks: Buffer  # in shared memory, ascending: token in the chunk * picks of a token + pick

    @property
    def kv_head(self) -> Expr:
        return self.chunk.first_head + self.head

    def token(self, index: Expr) -> Expr:
        return self.chunk.first_token + self.picks[index] // self.chunk.routes.shape[1]

    def partial_row(self, index: Expr) -> Expr:
        """The pick's index in the flattened `routes`, which is also that of its partial row."""
        return self.head * self.chunk.tokens * self.chunk.routes.shape[1] + self.picks[index]


@T.macro
def take_work_item(chunk: Chunk, cta: Expr) -> WorkItem:
    """The queue says only which list a CTA serves. An atomic says which of its items.

    So when an item starts, the earlier ones of its list have started, and `await_turn` can't hang.
    """
    state = T.alloc_shared((1 + WARPGROUP // 32,), T.int32)
    item_picks = T.alloc_shared((MAX_ITEM_TOKENS,), T.int32)
    list_row = materialize(chunk.queue[cta, 0])
    if T.get_thread_binding() == 0:
        state[0] = T.atomic_add(chunk.lists[list_row, _TAKEN], 1, return_prev=True)
    head = materialize(list_row // chunk.head_tiles)
    first_key, keys, diagonal = [materialize(chunk.queue[cta, i]) for i in (1, 2, 3)]
    return WorkItem(chunk, list_row, head, first_key, keys, diagonal, state, item_picks)


@T.macro
def read_tokens(item: WorkItem) -> Expr:
    """Fill `item.picks` from the bitmap, and return the item's number of tokens."""
    chunk, thread = item.chunk, T.get_thread_binding()
    token_picks = int(chunk.routes.shape[1])
    # How many tokens come before each word.
    ranks = T.alloc_shared((WARPGROUP * _THREAD_WORDS,), T.uint16)
    counts = T.alloc_local((_THREAD_WORDS,), T.int32)
    words = materialize(T.ceildiv(chunk.tokens, 32))
    rank = T.alloc_var(T.int32)
    rank = 0
    for i in T.unroll(_THREAD_WORDS):
        word = T.min(thread * _THREAD_WORDS + i, words - 1)
        count = popcount(chunk.lists[item.list_row, LIST_HEADER + word])
        counts[i] = T.Select(thread * _THREAD_WORDS + i < words, count, 0)
        rank += counts[i]
    inclusive = warp_prefix_sum(rank)
    if thread % 32 == 31:
        item.state[1 + thread // 32] = inclusive
    T.sync_threads()
    rank = inclusive - rank
    total = T.alloc_var(T.int32)
    total = 0
    for warp in T.unroll(WARPGROUP // 32):
        rank += T.Select(warp < thread // 32, item.state[1 + warp], 0)
        total += item.state[1 + warp]
    for i in T.unroll(_THREAD_WORDS):
        ranks[thread * _THREAD_WORDS + i] = rank
        rank += counts[i]
    T.sync_threads()

    first_rank = materialize(item.state[0] * chunk.item_tokens)
    tokens = materialize(T.min(total - first_rank, chunk.item_tokens))
    index = T.alloc_var(T.int32)
    index = thread
    while index < tokens:
        found = search(words, lambda word: T.cast(ranks[word], T.int32), first_rank + index)
        bits = T.cast(chunk.lists[item.list_row, LIST_HEADER + found], T.uint32)
        nth = first_rank + index - T.cast(ranks[found], T.int32)
        token = materialize(found * 32 + _nth_bit(bits, nth))
        item.picks[index] = token * token_picks + _pick_of(item, token)
        index += WARPGROUP
    T.sync_threads()
    return tokens


@T.macro
def _pick_of(item: WorkItem, token: Expr) -> Expr:
    """Which of the token's picks joined the item's list."""
    routes = item.chunk.routes
    width = math.gcd(int(routes.shape[1]), 4)
    joined, pick = T.alloc_local((width,), T.int32), T.alloc_var(T.int32)
    pick = 0
    for vector in T.serial(routes.shape[1] // width):
        for i in T.vectorized(width):
            joined[i] = routes[item.head * item.chunk.tokens + token, vector * width + i]
        for i in T.unroll(width):
            pick = T.Select(joined[i] == item.list_row, vector * width + i, pick)
    return pick


@T.macro
def _nth_bit(bits: Expr, nth: Expr) -> Expr:
    """The index of the set bit that has `nth` set bits below it."""
    mask, wanted, index = materialize(bits), materialize(nth), T.alloc_var(T.int32)
    index = 0
    for step in (16, 8, 4, 2, 1):
        index += T.Select(popcount(mask & bits_below(index + step)) <= wanted, step, 0)
    return index


@T.macro
def await_turn(item: WorkItem) -> None:
    """Wait until the earlier work items of the list have called `pass_turn`."""
    if T.get_thread_binding() == 0:
        while T.atomic_load(item.chunk.lists[item.list_row, _FINISHED], "acquire") < item.state[0]:
            T.call_extern("handle", "__nanosleep", 100)
    T.sync_threads()


@T.macro
def pass_turn(item: WorkItem) -> None:
    T.call_extern("handle", "__threadfence")
    T.sync_threads()
    if T.get_thread_binding() == 0:
        T.atomic_store(item.chunk.lists[item.list_row, _FINISHED], item.state[0] + 1, "release")
