"""Choose each row's tokens and write their positions."""

import functools
from typing import Any, NamedTuple

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    as_type,
    below,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, MAX_CANDIDATES, Settings

from . import radix
from .contest import BEST, FIRST_FREE_MUTEX, LIST, Contest, signed, whole_groups
from .plan import BLOCKS_TO_SCORE, CANDIDATES, FIRST_SLOT, BlockSize, plan_type
from .shortlist import RANKS, SLOTS, parts_of, rank_tokens, shortlists_type

SEARCHES = {"radix4": radix.digit_by_radix4, "histogram": radix.digit_by_histogram}

_KEPT = FIRST_FREE_MUTEX


def search_for(settings: Settings) -> str:
    return "radix4" if (settings.candidates, settings.topk_tokens) == (8192, 2048) else "histogram"


def picks_type(rows: Scalar, topk_tokens: Scalar) -> Any:
    """An engine's `out` may be the first columns of a wider buffer."""
    return T.StridedTensor((rows, topk_tokens), (T.dynamic("picks_stride", "int64"), 1), "int32")


class Rows(NamedTuple):
    """What the earlier stages left."""

    shortlists: Buffer
    most_parts: Scalar
    scores: Buffer  # unread for a row whose candidates all fit
    plan: Buffer
    kept_blocks: Buffer


class Selector:
    def __init__(self, rows: Rows, block: BlockSize, topk_tokens: Scalar, search: str) -> None:
        self.rows, self.block, self.topk_tokens = rows, block, topk_tokens
        self.contest = Contest(topk_tokens, 4, SEARCHES[search])
        self.picks = self.contest.best.slots
        self.kept = T.alloc_shared((MAX_CANDIDATES // min(BLOCK_SIZES),), "int32")

    @inline
    def pick(self, row: Scalar) -> None:
        """Leave the row's result in `picks`, under the mutex `BEST`."""
        plan, picks = self.rows.plan, self.picks
        first_slot, candidates = (
            materialize(plan[FIRST_SLOT, row]),
            materialize(plan[CANDIDATES, row]),
        )
        count = materialize(T.min(candidates, self.topk_tokens))
        if candidates > self.topk_tokens:
            self._choose_slots(row, first_slot, candidates)
        else:
            with on_pipe("V", BEST), T.SimdVF():
                for i in hardware_loop(T.ceildiv(count, LANES)):
                    S.vsts(picks[i * LANES], S.vci(first_slot + i * LANES, "int32"))
        if plan[BLOCKS_TO_SCORE, row] > 0:
            self._skip_dropped_blocks(row, count)

        # Count from the window's start, and pad.
        with on_pipe("V", BEST), T.SimdVF():
            padding = S.vdup(-1, "int32")
            for i in hardware_loop(T.ceildiv(self.topk_tokens, LANES)):
                position = S.vadds(S.vld(picks[i * LANES]), -first_slot)
                S.vsts(picks[i * LANES], S.vsel(position, padding, below(i * LANES, count)))

    @inline
    def _choose_slots(self, row: Scalar, first_slot: Scalar, candidates: Scalar) -> None:
        rows, contest, size = self.rows, self.contest, T.alloc_var("int32")
        parts = materialize(parts_of(first_slot + candidates, rows.most_parts))
        if parts > 1:
            size = parts * self.topk_tokens
            with on_pipe("MTE2", LIST):
                T.copy(rows.shortlists[row, RANKS, :size], signed(contest.list.ranks)[:size])
                T.copy(rows.shortlists[row, SLOTS, :size], contest.list.slots[:size])
        else:
            ranking = functools.partial(rank_tokens, first_slot, candidates)
            size = contest.enter(
                rows.scores, row, 0, whole_groups(first_slot + candidates), ranking
            )
        contest.choose(size)

    @inline
    def _skip_dropped_blocks(self, row: Scalar, count: Scalar) -> None:
        """Move each slot past the blocks that were dropped before its own."""
        kept_blocks, shift = self.rows.kept_blocks, self.block.shift
        with on_pipe("MTE2", _KEPT):
            T.copy(kept_blocks[row, :], self.kept[: kept_blocks.shape[1]])
        with on_pipe("V", _KEPT, BEST), T.SimdVF():
            for i in hardware_loop(T.ceildiv(count, LANES)):
                is_chosen = below(i * LANES, count)
                slot = S.vld(self.picks[i * LANES])
                nth = S.vshrs(slot, shift, is_chosen)
                block = S.vgather2(self.kept[0], as_type(nth, "uint32"), is_chosen)
                S.vsts(self.picks[i * LANES], S.vadd(slot, S.vshls(S.vsub(block, nth), shift)))


@functools.cache
def select_tokens(search: str, cores: int) -> Program:
    rows, width = T.dynamic("rows"), T.dynamic("width")
    block_topk, topk_tokens = T.dynamic("block_topk"), T.dynamic("topk_tokens")

    @T.prim_func
    def hisa_select_tokens(
        positions: picks_type(rows, topk_tokens),
        lists: shortlists_type(),
        most_parts: T.int32,
        scores: T.Tensor((rows, width), "float32"),
        plan: plan_type(rows),
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        block_size: T.int32,
        block_bits: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            scored = Rows(lists, most_parts, scores, plan, kept_blocks)
            selector = Selector(scored, BlockSize(block_size, block_bits), topk_tokens, search)
            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                selector.pick(row)
                with on_pipe("MTE3", BEST):
                    T.copy(selector.picks[:topk_tokens], positions[row, :])

    return hisa_select_tokens
