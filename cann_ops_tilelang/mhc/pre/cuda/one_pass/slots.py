"""A ring of stages in shared memory. A stage holds a tile, with one *slot* for each warp's token.

    | the CTA's slice of each stream | of x | post | comb | pre |

A slot counts in words of two channels. A warp refills its own slot, so no stage needs an empty
mbarrier.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters
from cann_ops_tilelang._cuda.primitives import Buffer, Expr
from cann_ops_tilelang._cuda.tiles import Index

STREAMS = 4

# Words past the rows.
POST, COMB = 0, STREAMS
# Eight words past a multiple of 32, so that the eight tokens of an MMA don't share their banks.
_TAIL_WORDS = {False: 8, True: 40}


@dataclass(frozen=True)
class Sources:
    """The tensors that fill a slot. All but the first may be None."""

    residual: Buffer
    x: Buffer
    post: Buffer
    comb: Buffer
    pre: Buffer


@dataclass(frozen=True)
class Slots:
    words: Buffer  # [stages, warps, a slot's words]
    full: Buffer  # an mbarrier for each stage
    row_words: int
    has_x: bool
    warp: Expr
    first_channel: Expr

    @property
    def stages(self) -> int:
        return int(self.words.shape[0])

    @property
    def tail(self) -> int:
        return (STREAMS + self.has_x) * self.row_words

    @property
    def pre(self) -> int:
        return int(self.words.shape[2]) - STREAMS

    def stage(self, step: Expr) -> Expr:
        return T.truncmod(step, self.stages)

    def wait(self, step: Expr) -> Expr:
        """Until all slots of that step's tile are full."""
        return T.barrier_wait(self.full[self.stage(step)], T.truncdiv(step, self.stages) & 1)


def slot_words(channels: int, has_x: bool) -> int:
    return (STREAMS + has_x) * channels // 2 + _TAIL_WORDS[has_x]


@T.macro
def allocate(
    stages: int, warps: int, channels: int, has_x: bool, warp: Expr, first_channel: Expr
) -> Slots:
    slots = T.alloc_shared((stages, warps, slot_words(channels, has_x)), T.uint32)
    full = T.alloc_barrier([warps] * stages)
    return Slots(slots, full, channels // 2, has_x, warp, first_channel)


@T.macro
def fetch(slots: Slots, stage: Expr, sources: Sources, token: Expr) -> None:
    """One lane starts to fill its warp's slot. That of a token past the end keeps what it has."""
    copies = _copies(slots, sources, token)
    if token < sources.residual.shape[0]:
        T.mbarrier_arrive_expect_tx(slots.full[stage], sum(size for *_, size in copies))
        for place, (tensor, index), size in copies:
            _load(slots, stage, place, tensor, index, size)
    else:
        T.barrier_arrive(slots.full[stage])


def _load(slots: Slots, stage: Expr, place: int, source: Buffer, index: Index, size: int) -> Expr:
    target = slots.words[stage, slots.warp, place]
    return clusters.bulk_load(target, source[index], size, slots.full[stage])


def _copies(slots: Slots, sources: Sources, token: Expr) -> tuple[Any, ...]:
    """Each one's place in the slot, its source and its bytes."""
    row, channel = slots.row_words, slots.first_channel
    copies = [(i * row, (sources.residual, (token, i, channel)), 4 * row) for i in range(STREAMS)]
    copies += [
        (STREAMS * row, (sources.x, (token, channel)), 4 * row),
        (slots.tail + POST, (sources.post, (token, 0)), 4 * STREAMS),
        (slots.tail + COMB, (sources.comb, (token, 0, 0)), 4 * STREAMS**2),
        (slots.pre, (sources.pre, (token, 0)), 4 * STREAMS),
    ]
    return tuple(each for each in copies if each[1][0] is not None)


@T.macro
def store_streams(slots: Slots, stage: Expr, streams: Buffer, token: Expr) -> None:
    """Start to copy out what the warp has written to its slot."""
    T.fence_proxy_async()
    T.sync_warp()
    if T.shuffle_elect(32):
        if token < streams.shape[0]:
            for i in T.unroll(STREAMS):
                clusters.bulk_store(
                    streams[token, i, slots.first_channel],
                    slots.words[stage, slots.warp, i * slots.row_words],
                    4 * slots.row_words,
                )
        T.tma_store_arrive()
