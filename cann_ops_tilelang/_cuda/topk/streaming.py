"""Streaming top-k: the best scores of a row of any length, usually in one pass over the row.

    picks = [value_of(c) for the topk columns c of the row with the best scores, ascending]

A sample gives a threshold that about 2.5 k scores pass. The filter lists those in shared memory,
and a radix select picks from that shortlist. The sample decides the speed and never the result, as
the loop of `select` recovers from a threshold that is too low or too high:

    step     work                                   next step
    -------  -------------------------------------  --------------------------------------------
    (start)                                         SELECT if the whole row fits, or else SAMPLE
    SAMPLE   estimate a threshold                   FILTER
    FILTER   list the scores that pass, until the   COMBINE if this was one split of the row,
             row ends or the shortlist is full      RESTART if fewer than k passed, or else SELECT
    COMBINE  write this split's list; the last      (end) in all other CTAs, RESTART if the lists
             CTA to do so loads all the lists       are too short or too long, or else SELECT
    RESTART  empty the shortlist; if the whole row  FILTER, from the row's beginning
             gave too few, drop the threshold
    SELECT   radix select of the best k             (end) if the row has ended, or else COMPACT
    COMPACT  keep only those k, and raise the       FILTER, from where it stopped
             threshold to the worst of them

The steps stand in this order in one loop, so that the code of each is emitted only once.
"""

from collections.abc import Callable

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, warp_index
from cann_ops_tilelang._cuda.topk import radix_select, splits, threshold_filter, thresholds
from cann_ops_tilelang._cuda.topk.shapes import MAX_UNSPLIT_COLUMNS, WARP_COLUMNS
from cann_ops_tilelang._cuda.topk.shortlist import ScoreRow, Shortlist
from cann_ops_tilelang._cuda.topk.splits import Split
from cann_ops_tilelang._cuda.topk.thresholds import ALL_TIES, NAN_KEY, NO_TIES, Threshold
from cann_ops_tilelang._sizes import ceil_div

ValueOf = Callable[[Expr], Expr]  # what is written for a column that is picked

# What a CTA has yet to do, which is the same in all its threads. With the last two it has ended.
_FILTER_SPLIT, _FILTER_ROW, _LOAD_ROW, _HAS_PICKS, _HAS_NOTHING = range(5)


@T.macro
def select(
    shortlist: Shortlist, row: ScoreRow, value_of: ValueOf, split: Split | None = None
) -> tuple[Buffer, Expr]:
    """Returns the picks, as `[1, capacity]` in shared memory, and whether this CTA has them.

    Each thread may read those at its `own_positions`. The row must have more than `topk` columns,
    and `SPARE_COLUMNS` after it must be safe to read. Values must be consecutive within each
    aligned pack of 32 columns.
    """
    task, cursor, stop, length, tie_column = (T.alloc_var(T.int32) for _ in range(5))
    key = T.alloc_var(T.uint32)
    threshold = Threshold(key, tie_column)
    # The picks overwrite the shortlist's scores, once those are in registers.
    picks = T.view(shortlist.scores, (1, shortlist.capacity), T.int32)
    long = materialize(row.end > shortlist.capacity)
    task = T.Select(long, _FILTER_ROW, _LOAD_ROW)
    cursor, stop, length = row.begin, row.end, 0
    key, tie_column = NAN_KEY, ALL_TIES
    if split is not None:
        if split.count > 1 and row.end > MAX_UNSPLIT_COLUMNS:
            task = _FILTER_SPLIT
            splits.take_columns(split, cursor, stop)
        elif split.index > 0:
            task = _HAS_NOTHING
    T.sync_threads()

    if task <= _FILTER_ROW:  # SAMPLE
        threshold_filter.prefetch(shortlist, row, cursor, stop)
        key, tie_column = thresholds.estimate(shortlist, row)

    while task < _HAS_PICKS:
        if long:  # FILTER
            threshold_filter.append_passing(shortlist, row, cursor, stop, threshold, length)

        if split is not None:  # noqa: SIM102, known when tracing
            if materialize(task == _FILTER_SPLIT):  # COMBINE
                # A list is padded with NaN, which would win the tie with a later split's NaN.
                padding_wins = length % 4 != 0 and threshold.passes_nan(stop)
                usable = materialize(cursor == stop and not padding_wins)
                is_last = splits.write_list(_entries(shortlist), split, length, usable)
                task = T.Select(is_last, _FILTER_ROW, _HAS_NOTHING)
                stop = row.end
                if is_last:
                    splits.combine(_entries(shortlist), split, length)
                    cursor = T.Select(length > 0, row.end, row.begin)

        if materialize(task == _FILTER_ROW and length < shortlist.topk):  # RESTART
            if cursor == row.end:  # as it is not after a failed COMBINE
                key, tie_column = NAN_KEY, ALL_TIES
            cursor, length = row.begin, 0
        elif materialize(task != _HAS_NOTHING):  # SELECT
            _radix_select(shortlist, row, long, length, picks, value_of)
            task = T.Select(long and cursor < row.end, _FILTER_ROW, _HAS_PICKS)
            if task == _FILTER_ROW:  # COMPACT
                key = _compact(shortlist, row, picks)
                tie_column, length = NO_TIES, shortlist.topk

        if task == _FILTER_ROW:
            threshold_filter.prefetch(shortlist, row, cursor, stop)

    has_picks = materialize(task == _HAS_PICKS)
    if long and has_picks:
        _entries_to_values(shortlist, picks, value_of)
    return picks, has_picks


def _entries(shortlist: Shortlist) -> splits.Entries:
    fields = (T.view(shortlist.scores, dtype=T.int32), 0), (shortlist.columns, 0)
    return splits.Entries(fields, shortlist.capacity, shortlist.topk, shortlist.threads)


def own_positions(shortlist: Shortlist) -> tuple[tuple[Expr, Expr], ...]:
    """This thread's positions among the picks, and whether each is its own or repeats the last."""
    topk = shortlist.topk
    positions = (first + T.get_thread_binding() for first in range(0, topk, shortlist.threads))
    return tuple((T.min(position, topk - 1), position < topk) for position in positions)


@T.macro
def _radix_select(
    shortlist: Shortlist, row: ScoreRow, long: Expr, length: Expr, picks: Buffer, value_of: ValueOf
) -> None:
    """On the shortlist of a `long` row. Any other row is loaded straight from global memory."""
    packs = ceil_div(shortlist.capacity, shortlist.threads * 32)
    planes = T.alloc_local((packs, 32), T.uint32)
    begin, end = (
        materialize(T.Select(long, 0, row.begin)),
        materialize(T.Select(long, length, row.end)),
    )
    live_warps = materialize(T.ceildiv(end, packs * WARP_COLUMNS))
    if warp_index() < live_warps:
        if long:
            radix_select.load(planes, lambda entry: shortlist.scores[entry], end, row.digits)
        else:
            radix_select.load(planes, row.__getitem__, end, row.digits)
        selection = radix_select.Selection(
            topk=shortlist.topk,
            digits=row.digits,
            warps=shortlist.threads // 32,
            live_warps=live_warps,
            low_latency=shortlist.threads > 256,
        )
        radix_select.select(
            picks, planes, begin, end, lambda index: _pick_of(long, index, value_of), selection
        )
    T.sync_threads()


@T.macro
def _pick_of(long: Expr, index: Expr, value_of: ValueOf) -> Expr:
    """The picks of a `long` row are entries of its shortlist, until `_entries_to_values`."""
    value = T.alloc_var(T.int32)
    value = index
    if not long:
        value = value_of(index)
    return value


@T.macro
def _entries_to_values(shortlist: Shortlist, picks: Buffer, value_of: ValueOf) -> None:
    positions = own_positions(shortlist)
    values = [
        value_of(materialize(shortlist.columns[picks[0, position]])) for position, _ in positions
    ]
    values = [materialize(value) for value in values]
    # Threads past the end have read the last pick too, which its owner is about to overwrite.
    if shortlist.topk % shortlist.threads:
        T.sync_threads()
    for (position, own), value in zip(positions, values, strict=True):
        if own:
            picks[0, position] = value


@T.macro
def _compact(shortlist: Shortlist, row: ScoreRow, picks: Buffer) -> Expr:
    """Make the picks the shortlist. Returns the worst one's key, which later ones must beat."""
    worst = T.alloc_var(T.uint32)
    entry = T.alloc_var(T.int32)
    worst = 0
    _entries_to_values(shortlist, picks, lambda column: column)
    T.sync_threads()
    entry = T.get_thread_binding()
    while entry < shortlist.topk:
        shortlist.columns[entry] = picks[0, entry]
        shortlist.scores[entry] = row[materialize(shortlist.columns[entry])]
        worst = T.max(
            worst, thresholds.key_of(radix_select.rounded(shortlist.scores[entry], row.digits))
        )
        entry += shortlist.threads
    warp_worsts = thresholds.gather_warp_keys(shortlist, materialize(T.warp_reduce_max(worst)))
    return materialize(T.warp_reduce_max(warp_worsts))
