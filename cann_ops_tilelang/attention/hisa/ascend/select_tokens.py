"""Selects each row's best tokens, and writes their positions in the row's window.

    columns  = the best topk_tokens of the row's candidates, in ascending order
    out[row] = kept_blocks[row, columns // block_size] * block_size + columns % block_size
               - FIRST_COLUMN, padded with -1

The lower column wins a tie. Each row is one streaming top-k on one vector core or, if
`select_splits` took the row first, one radix select over its partial results.

With `candidate_topk`, `kept_blocks` holds the positions of a long row's candidates. They take the
place of its columns in the top-k's list.
"""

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
from cann_ops_tilelang._ascend.topk.radix_select import digit_by_histogram, digit_by_radix4
from cann_ops_tilelang._ascend.topk.streaming import (
    BEST,
    CAPACITY,
    FIRST_FREE_MUTEX,
    LIST,
    MAX_K,
    StreamingTopK,
    signed,
    whole_groups,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import (
    BLOCK_SIZES,
    MAX_CANDIDATE_TOPK,
    MAX_KEPT_KEYS,
    MAX_TOPK_TOKENS,
    Settings,
)

from .plan import (
    BLOCKS_TO_SCORE,
    CANDIDATES,
    COLUMNS_TO_ESTIMATE,
    FIRST_COLUMN,
    BlockSize,
    plan_type,
)
from .select_splits import COLUMNS, RANKS, partials_type, rank_tokens, split_count

assert MAX_TOPK_TOKENS <= MAX_K
assert MAX_CANDIDATE_TOPK <= CAPACITY  # so that the list holds all candidates, in order

SEARCHES = {"radix4": digit_by_radix4, "histogram": digit_by_histogram}

_KEPT = FIRST_FREE_MUTEX  # guards the row's kept blocks in UB


def search_for(settings: Settings) -> str:
    """The name of the digit search to compile, in `SEARCHES`."""
    return (
        "radix4" if (settings.max_kept_keys, settings.topk_tokens) == (8192, 2048) else "histogram"
    )


def picks_type(rows: Scalar, topk_tokens: Scalar) -> Any:
    """An engine's `out` may be the first columns of a wider buffer."""
    return T.StridedTensor((rows, topk_tokens), (T.dynamic("picks_stride", "int64"), 1), "int32")


class ScoredRows(NamedTuple):
    """What the earlier kernels left in GM."""

    partials: Buffer
    max_splits: Scalar
    scores: Buffer  # not read for a row that keeps all its candidates
    plan: Buffer
    kept_blocks: Buffer


class Selector:
    """Selects one row at a time. The paged `select_slots` uses it too."""

    def __init__(
        self, scored: ScoredRows, block: BlockSize, topk_tokens: Scalar, search: str
    ) -> None:
        self.scored, self.block, self.topk_tokens = scored, block, topk_tokens
        self.topk = StreamingTopK(topk_tokens, rank_bytes=4, find_digit=SEARCHES[search])
        self.picks = self.topk.best.columns
        self.kept = T.alloc_shared((MAX_KEPT_KEYS // min(BLOCK_SIZES),), "int32")

    @inline
    def pick(self, row: Scalar) -> None:
        """Leave the row's result in `picks`, under the mutex `BEST`."""
        plan, picks = self.scored.plan, self.picks
        first_column, candidates = (
            materialize(plan[FIRST_COLUMN, row]),
            materialize(plan[CANDIDATES, row]),
        )
        count = materialize(T.min(candidates, self.topk_tokens))
        is_long = plan[COLUMNS_TO_ESTIMATE, row] > 0
        if is_long or candidates > self.topk_tokens:
            self._select_columns(row, first_column, candidates, is_long)
        else:
            with on_pipe("V", BEST), T.SimdVF():
                for i in hardware_loop(T.ceildiv(count, LANES)):
                    S.vsts(picks[i * LANES], S.vci(first_column + i * LANES, "int32"))
        if plan[BLOCKS_TO_SCORE, row] > 0:
            self._skip_dropped_blocks(row, count)

        # Count from the window's start, and pad.
        with on_pipe("V", BEST), T.SimdVF():
            padding = S.vdup(-1, "int32")
            for i in hardware_loop(T.ceildiv(self.topk_tokens, LANES)):
                position = S.vadds(S.vld(picks[i * LANES]), -first_column)
                S.vsts(picks[i * LANES], S.vsel(position, padding, below(i * LANES, count)))

    @inline
    def _select_columns(
        self, row: Scalar, first_column: Scalar, candidates: Scalar, is_long: Scalar
    ) -> None:
        scored, topk, size = self.scored, self.topk, T.alloc_var("int32")
        splits = materialize(split_count(first_column + candidates, scored.max_splits))
        if splits > 1:
            size = splits * self.topk_tokens
            with on_pipe("MTE2", LIST):
                T.copy(scored.partials[row, RANKS, :size], signed(topk.list.ranks)[:size])
                T.copy(scored.partials[row, COLUMNS, :size], topk.list.columns[:size])
        else:
            ranking = functools.partial(rank_tokens, first_column, candidates)
            size = topk.scan(
                scored.scores, row, 0, whole_groups(first_column + candidates), ranking
            )
        if is_long:
            with on_pipe("MTE2", LIST):
                T.copy(scored.kept_blocks[row, :candidates], topk.list.columns[:candidates])
        topk.select(size)

    @inline
    def _skip_dropped_blocks(self, row: Scalar, count: Scalar) -> None:
        """Move each column past the blocks that were dropped before its own."""
        kept_blocks, shift = self.scored.kept_blocks, self.block.shift
        with on_pipe("MTE2", _KEPT):
            T.copy(kept_blocks[row, :], self.kept[: kept_blocks.shape[1]])
        with on_pipe("V", _KEPT, BEST), T.SimdVF():
            for i in hardware_loop(T.ceildiv(count, LANES)):
                is_chosen = below(i * LANES, count)
                column = S.vld(self.picks[i * LANES])
                kept_index = S.vshrs(column, shift, is_chosen)
                block = S.vgather2(self.kept[0], as_type(kept_index, "uint32"), is_chosen)
                S.vsts(
                    self.picks[i * LANES], S.vadd(column, S.vshls(S.vsub(block, kept_index), shift))
                )


@functools.cache
def select_tokens(search: str, cores: int) -> Program:
    rows, width = T.dynamic("rows"), T.dynamic("width")
    block_topk, topk_tokens = T.dynamic("block_topk"), T.dynamic("topk_tokens")

    @T.prim_func
    def hisa_select_tokens(
        out: picks_type(rows, topk_tokens),
        partials: partials_type(),
        max_splits: T.int32,
        scores: T.Tensor((rows, width), "float32"),
        plan: plan_type(rows),
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        block_size: T.int32,
        block_bits: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            scored = ScoredRows(partials, max_splits, scores, plan, kept_blocks)
            selector = Selector(scored, BlockSize(block_size, block_bits), topk_tokens, search)
            for turn in T.serial(share(rows, core, cores)):
                row = turn * cores + core
                selector.pick(row)
                with on_pipe("MTE3", BEST):
                    T.copy(selector.picks[:topk_tokens], out[row, :])

    return hisa_select_tokens
