"""Picks from a row for which every key's score and estimate lie in global memory.

    shortlist = (score[c], estimate[c], c) for the columns c whose estimates pass the threshold
    out[m]    = the picks from that shortlist, as in `select`

One CTA finds the threshold, as `thresholds` explains, and then reads the estimates once. A step
takes 64 of them for each thread, and the next step's copy overlaps its work:

    global -cp.async-> staged --> registers -compare, prefix sum-> the shortlist's columns
          step i + 1                     step i

Of the scores, it reads only those of the shortlist.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    fill_shared,
    lane_index,
    materialize,
    of_lower_warps,
    popcount,
    share_among_warps,
    warp_index,
    warp_prefix_sum,
)
from cann_ops_tilelang._cuda.topk import radix
from cann_ops_tilelang._cuda.topk.shortlist import await_all_fetches, await_own_fetches
from cann_ops_tilelang.attention.hisa.cuda.candidates import select, store, thresholds
from cann_ops_tilelang.attention.hisa.cuda.candidates.shapes import (
    COLUMN,
    ESTIMATE,
    FIELDS,
    SCORE,
    Sampling,
    cta_threads,
    shortlist_is_shared,
)
from cann_ops_tilelang.attention.hisa.cuda.row_table import Round
from cann_ops_tilelang.attention.hisa.cuda.select.output import Output

PRELUDE = thresholds.PRELUDE

_OWN_VECTORS = 8  # of eight estimates, in a step
_SAMPLES_IN_FLIGHT = 16
_ENTRIES_IN_FLIGHT = 12


@dataclass(frozen=True)
class _StoredRow:
    scores: Buffer  # flat
    estimates: Buffer  # the same memory, as uint16
    first_score: Expr  # the places of column 0, which are aligned to 16 bytes
    first_estimate: Expr
    begin: Expr
    end: Expr

    def estimate_bits(self, column: Expr) -> Expr:
        return T.cast(self.estimates[materialize(self.first_estimate + column)], T.uint32)


@T.macro
def pick(
    output: Output, scores: Buffer, current: Round, capacity: Expr, workspace: Buffer, arch: str
) -> None:
    """The whole CTA calls this. It begins with a barrier."""
    first_score = materialize(current.offset(output.row))
    row = _StoredRow(
        scores=T.reshape(scores, (scores.shape[0] * scores.shape[1],)),
        estimates=T.view(scores, (2 * scores.shape[0] * scores.shape[1],), T.uint16),
        first_score=first_score,
        first_estimate=materialize(store.first_estimate(capacity) + first_score),
        begin=materialize(output.window.first_column),
        end=materialize(output.window.end_column),
    )
    settings, threads = output.window.settings, cta_threads(arch)
    candidates = settings.candidate_topk
    shortlist = select.allocate_shortlist(workspace, FIELDS, shortlist_is_shared(candidates, arch))
    staged = T.alloc_shared((threads * _OWN_VECTORS, 8), T.uint16)
    histograms = T.alloc_shared((thresholds.DIGITS, thresholds.HISTOGRAM_WORDS), T.int32)
    search = thresholds.allocate_search()
    shift, length = T.alloc_var(T.int32), T.alloc_var(T.int32)

    thresholds.start(search, Sampling.sparse(candidates))
    shift = Sampling.sparse(candidates).shift
    length = 0
    while length < candidates or length > shortlist.capacity:
        T.sync_threads()
        fill_shared(histograms, 0, threads)
        T.sync_threads()
        _find_threshold(search, row, shift, histograms, staged, threads)
        _list_columns(shortlist, length, row, search, staged, threads)
        thresholds.start(search, Sampling.full(candidates))
        shift = 0

    _fill_in(shortlist, length, row, threads)
    T.sync_threads()
    picks = T.view(staged, (1, threads * _OWN_VECTORS * 4), T.int32)
    select.write_picks(
        output,
        shortlist,
        length,
        lambda entry: T.reinterpret(shortlist.get(COLUMN, entry), T.int32),
        picks,
        threads,
    )


@T.macro
def _find_threshold(
    search: thresholds.Search,
    row: _StoredRow,
    shift: Expr,
    histograms: Buffer,
    staged: Buffer,
    threads: int,
) -> None:
    """Samples that fit in registers are loaded only once. The first step's copy follows them."""
    keys = T.alloc_local((_SAMPLES_IN_FLIGHT,), T.uint32)
    digit, first = T.alloc_var(T.int32), T.alloc_var(T.int32)
    begin, end = (materialize(each) for each in thresholds.sample_range(row.begin, row.end, shift))
    batch = _SAMPLES_IN_FLIGHT * threads
    digit = 0
    while search.is_open:
        first = begin
        while first < end:
            numbers = [first + i + T.get_thread_binding() for i in range(0, batch, threads)]
            if digit == 0 or end - begin > batch:
                columns = [
                    materialize(thresholds.sample_position(T.min(number, end - 1), shift))
                    for number in numbers
                ]
                for i, column in enumerate(columns):
                    keys[i] = row.estimate_bits(column)
                if digit == 0 and first == begin:
                    _prefetch(row, 0, staged)
                for i, column in enumerate(columns):
                    keys[i] = thresholds.key_of(thresholds.orders(keys[i]), 0, column)
            for i, number in enumerate(numbers):
                thresholds.count(histograms, digit, search, digit, keys[i], number < end)
            first += batch
        T.sync_threads()
        thresholds.settle(histograms, digit, search, digit, 32)
        digit += 1


def _staged_vector(thread: Expr, number: Expr) -> Expr:
    """Swizzled, so that eight threads can read the same one of their vectors at once."""
    return thread * _OWN_VECTORS + (number ^ thread % 8)


@T.macro
def _prefetch(row: _StoredRow, first: Expr, staged: Buffer) -> None:
    """Start to copy the step from the column `first` on. Each warp copies its own estimates."""
    lane, warp = lane_index(), warp_index()
    column = materialize(first + (warp * 32 * _OWN_VECTORS + lane) * 8)
    source = materialize(row.first_estimate + column >> 3)
    for sweep in T.unroll(_OWN_VECTORS):
        if column + sweep * 32 * 8 < row.end:
            place = _staged_vector(warp * 32 + sweep * 4 + lane // 8, lane % 8), 0
            tiles.fetch_elements(
                row.estimates, ((source + sweep * 32) * 8,), staged, place, 8, None
            )


@T.macro
def _list_columns(
    shortlist: select.Shortlist,
    length: T.Ref,
    row: _StoredRow,
    search: thresholds.Search,
    staged: Buffer,
    threads: int,
) -> None:
    """`length` counts the columns that pass, even those that do not fit. It ends with a barrier."""
    packs = _OWN_VECTORS // 4
    warp_tables = T.alloc_shared((2, threads // 32), T.int32)
    words = T.alloc_local((packs * 16,), T.uint32)
    masks = T.alloc_local((packs,), T.uint32)
    first, turn, count, entry = (T.alloc_var(T.int32) for _ in range(4))
    staged_words = T.view(staged, (threads * _OWN_VECTORS, 4), T.uint32)
    thread = T.get_thread_binding()
    length = 0
    first = 0
    turn = 0
    while first < row.end:
        own_first = materialize(first + thread * packs * 32)
        first += threads * packs * 32
        await_own_fetches()
        T.sync_warp()
        for number in T.unroll(_OWN_VECTORS):
            vector = materialize(_staged_vector(thread, number))
            for i in T.vectorized(4):
                words[number * 4 + i] = staged_words[vector, i]
        T.sync_warp()
        _prefetch(row, first, staged)

        thresholds.passing(masks, words, search, own_first)
        count = 0
        for pack in T.unroll(packs):
            masks[pack] &= radix.column_range(own_first + pack * 32, row.begin, row.end)
            count += popcount(masks[pack])
        prefix = warp_prefix_sum(count)
        totals = share_among_warps(warp_tables, prefix, turn)
        turn ^= 1
        entry = length + prefix + T.warp_reduce_sum(of_lower_warps(totals))
        length += T.warp_reduce_sum(totals)
        if length <= shortlist.capacity:
            for pack in tuple(reversed(range(packs))):
                while masks[pack] != 0:
                    entry -= 1
                    column = materialize(own_first + pack * 32 + radix.pop_highest(masks[pack]))
                    shortlist.fields[shortlist.index, COLUMN, entry] = T.reinterpret(
                        column, T.float32
                    )
    await_all_fetches()


@T.macro
def _fill_in(shortlist: select.Shortlist, length: Expr, row: _StoredRow, threads: int) -> None:
    """Load the listed columns' scores and estimates. A warp's columns lie close together."""
    first = T.alloc_var(T.int32)
    first = T.get_thread_binding()
    while first < length:
        entries = [first + i * threads for i in range(_ENTRIES_IN_FLIGHT)]
        columns = [
            materialize(T.reinterpret(shortlist.get(COLUMN, T.min(entry, length - 1)), T.int32))
            for entry in entries
        ]
        bits = [materialize(row.estimate_bits(column)) for column in columns]
        scores = [
            materialize(row.scores[materialize(row.first_score + column)]) for column in columns
        ]
        for entry, estimate, score in zip(entries, bits, scores, strict=True):
            if entry < length:
                shortlist.fields[shortlist.index, ESTIMATE, entry] = T.reinterpret(
                    estimate << 16, T.float32
                )
                shortlist.fields[shortlist.index, SCORE, entry] = score
        first += _ENTRIES_IN_FLIGHT * threads
