"""The picks of a decoding step with `candidate_topk`, after `plan_and_score`.

    out[m] = the best of row m's candidates if it is long, or else of all its keys

With a query or two for each request, memory bounds the scorer, so every key's score comes free with
its estimate. A long row's shortlist then looks its scores up, and no key is read a second time.

A CTA takes a row. With few rows, the long ones are split as the streaming top-k splits its own, and
the last CTA to finish picks. The two selections lie over each other in shared memory.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import overlay, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait
from cann_ops_tilelang._cuda.topk import splits
from cann_ops_tilelang._cuda.topk.shapes import ShortlistShape
from cann_ops_tilelang._cuda.topk.shortlist import allocate_shortlist
from cann_ops_tilelang._cuda.topk.splits import Split
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import row_table
from cann_ops_tilelang.attention.hisa.cuda.candidates import picks, stored_lists, thresholds
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    ESTIMATE,
    FIELDS,
    SCORE,
    list_capacity,
    step_list_words,
)
from cann_ops_tilelang.attention.hisa.cuda.candidates.storage import StoredEstimates
from cann_ops_tilelang.attention.hisa.cuda.candidates.stored_lists import StoredRow
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output, keep_all
from cann_ops_tilelang.attention.hisa.cuda.select.streaming_tokens import select_row
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    COUNTER_STRIDE,
    TABLE_LINES,
    TILE,
    TOKEN_STAGE,
)
from cann_ops_tilelang.attention.hisa.cuda.window import load_window

_PRELUDE = picks.PRELUDE + thresholds.PRELUDE
_COLUMN = len(FIELDS)  # here an entry has this field too
_ENTRIES_IN_FLIGHT = 7  # of a thread


def pick_step_program(settings: Settings, slots: bool, arch: str) -> Program:
    """The CTAs of other rounds end at once. Without `slots`, `block_table` is not read."""
    table_rows, rows, estimate_tiles = T.dynamic("table_rows, rows, estimate_tiles")
    list_count, counter_count = T.dynamic("list_count, counter_count")
    score_rows, requests, table_width = T.dynamic("score_rows, requests, table_width")
    topk = settings.topk_tokens
    shape = ShortlistShape.of(topk, True, arch)

    @overlay.enabled
    @T.prim_func
    def hisa_pick_step(
        out: T.Tensor((rows, topk), T.int32),
        block_table: T.Tensor((requests, table_width), T.int32),
        pages: T.int32,
        scores: T.Tensor((score_rows, TILE), T.float32),
        stored_estimates: T.Tensor((estimate_tiles, TILE), T.uint16),
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        round_index: T.int32,
        capacity: T.int32,
        group_rows: T.int32,
        split_count: T.int32,
        counters: T.Tensor((1, counter_count), T.int32),
        split_lists: T.Tensor((list_count, step_list_words(settings.candidates)), T.int32),
    ) -> None:
        with T.Kernel(rows, split_count, threads=shape.threads, prelude=_PRELUDE) as (row, index):
            tiles.set_passes()
            T.annotate_min_blocks_per_sm(1)
            pdl_wait(arch)
            window = load_window(table, row, settings)
            rounds = row_table.Rounds(rows, TOKEN_STAGE, round_index, capacity, 1, group_rows)
            current = row_table.load_round(table, rounds)
            in_round = materialize(current.first <= row and row < current.end)
            output = Output(
                out=out,
                out_row=row,
                window=window,
                table=table,
                row=row,
                chosen=table,  # it is not read
                block_table=block_table if slots else None,
                pages=pages,
            )
            if materialize(in_round and window.is_long(settings.exact_keys)):
                stored = StoredEstimates(stored_estimates, capacity, settings.candidates)
                counter = 0, row * COUNTER_STRIDE
                split = Split(index, split_count, split_lists, row * split_count, counters, counter)
                with overlay.phase():
                    own = stored_lists.locate(stored, current, row, window)
                    _pick_long_row(output, scores, own, split, shape.threads)
            elif in_round and index == 0 and window.drops_tokens:
                with overlay.phase():
                    select_row(output, allocate_shortlist(topk, shape), scores, current)
            elif in_round and index == 0:
                keep_all(output, shape.threads)

    return hisa_pick_step


@T.macro
def _pick_long_row(
    output: Output, scores: Buffer, row: StoredRow, split: Split, threads: int
) -> None:
    """If the sparse sample fails, one CTA does the whole row again."""
    candidates, capacity = row.stored.candidates, list_capacity(row.stored.candidates)
    shortlist = T.alloc_shared(((_COLUMN + 1) * capacity,), T.int32)
    fields = [(shortlist, field * capacity) for field in (*FIELDS, _COLUMN)]
    entries = splits.Entries(fields, capacity, candidates, threads)
    length, begin, end = (T.alloc_var(T.int32) for _ in range(3))
    sparse, owns_row = T.alloc_var(T.bool), T.alloc_var(T.bool)
    begin = row.begin
    end = row.end
    splits.take_columns(split, begin, end)
    length = 0
    sparse = True
    owns_row = True
    with overlay.phase():
        while owns_row and (length < candidates or length > capacity):
            is_split = materialize(sparse and split.count > 1)
            listing = stored_lists.Listing(begin, end, shortlist, _COLUMN * capacity)
            nan_passes = stored_lists.find(length, row, listing, sparse, threads)
            # The NaN that pad a split's list must rank below all its entries.
            usable = materialize(length <= capacity and not (is_split and nan_passes))
            if usable:
                _look_up(shortlist, length, scores, row, threads)
            if is_split:
                kept = materialize(T.Select(usable, length, 0))
                owns_row = splits.write_list(entries, split, kept, usable)
                if owns_row:
                    splits.combine(entries, split, length)
            begin = row.begin
            end = row.end
            sparse = False
    T.sync_threads()
    with overlay.phase():
        if owns_row:
            floats = T.view(shortlist, (_COLUMN + 1, capacity), T.float32)
            picks.write(
                output,
                lambda field, entry: floats[field, entry],
                length,
                lambda entry: shortlist[_COLUMN * capacity + entry],
                threads,
            )


@T.macro
def _look_up(shortlist: Buffer, length: Expr, scores: Buffer, row: StoredRow, threads: int) -> None:
    """A warp takes neighbouring entries, whose columns share cache lines."""
    capacity = list_capacity(row.stored.candidates)
    score_bits = T.view(scores, (scores.shape[0] * scores.shape[1],), T.int32)
    first = T.alloc_var(T.int32)
    first = T.get_thread_binding()
    while first < length:
        entries = [first + i * threads for i in range(_ENTRIES_IN_FLIGHT)]
        columns = [shortlist[_COLUMN * capacity + T.min(entry, length - 1)] for entry in entries]
        places = [materialize(row.offset + column) for column in columns]
        estimates = [materialize(T.cast(row.stored.flat[place], T.int32)) for place in places]
        found = [materialize(score_bits[place]) for place in places]
        for entry, estimate, score in zip(entries, estimates, found, strict=True):
            if entry < length:
                shortlist[ESTIMATE * capacity + entry] = estimate << 16
                shortlist[SCORE * capacity + entry] = score
        first += _ENTRIES_IN_FLIGHT * threads
