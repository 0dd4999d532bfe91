"""Streaming top-k: the best scores of a row of any length, usually in one pass over the row.

    picks = [value_of(c) for the topk columns c of the row with the best scores, ascending]

A sample gives a threshold that about 2.5 k scores pass. The filter lists those in shared memory,
and a radix select picks from that shortlist. The sample decides the speed and never the result, as
the loop of `select` recovers from a threshold that is too low or too high:

    state    work                                   next state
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

The states stand in this order in one loop, so that the code of each is emitted only once.
"""

from collections.abc import Callable

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import NAN, Buffer, Expr, materialize, warp_index
from cann_ops_tilelang._cuda.topk import radix_select, splits, threshold_filter, thresholds
from cann_ops_tilelang._cuda.topk.shapes import MAX_UNSPLIT_COLUMNS, WARP_COLUMNS
from cann_ops_tilelang._cuda.topk.shortlist import ScoreRow, Shortlist
from cann_ops_tilelang._cuda.topk.splits import Split
from cann_ops_tilelang._sizes import ceil_div

ValueOf = Callable[[Expr], Expr]  # what is written for a column that is picked


@T.macro
def select(
    shortlist: Shortlist, row: ScoreRow, value_of: ValueOf, split: Split | None = None
) -> tuple[Buffer, Expr]:
    """Returns the picks, as `[1, capacity]` in shared memory, and whether this CTA has them.

    Each thread may read those at its `own_positions`. The row must have more than `topk` columns,
    and `SPARE_COLUMNS` after it must be safe to read. Values must be consecutive within each
    aligned pack of 32 columns.

    Four flags, which are the same in all threads, say which states run:

    - `long`: the row does not fit the shortlist, and so must be filtered. It never changes.
    - `is_split`: this CTA has only a split of the row, and has not yet come to COMBINE.
    - `owns_row`: the picks will end up in this CTA, for all that it knows so far.
    - `working`: this CTA has not come to its end.
    """
    threshold = T.alloc_var(T.float32)
    cursor, stop, length = (T.alloc_var(T.int32) for _ in range(3))
    owns_row, working, is_split = (T.alloc_var(T.bool) for _ in range(3))
    # The picks overwrite the shortlist's scores, once those are in registers.
    picks = T.view(shortlist.scores, (1, shortlist.capacity), T.int32)
    long = materialize(row.end > shortlist.capacity)
    cursor = row.begin
    stop = row.end
    length = 0
    threshold = NAN
    owns_row = True
    if split is not None:
        is_split = split.count > 1 and row.end > MAX_UNSPLIT_COLUMNS
        owns_row = is_split or split.index == 0
        if is_split:
            splits.take_columns(row, split, cursor, stop)
    working = owns_row
    T.sync_threads()

    if long and working:  # SAMPLE
        threshold_filter.prefetch(shortlist, row, cursor, stop)
        threshold = thresholds.estimate(shortlist, row)

    while working:
        if long:  # FILTER
            threshold_filter.append_passing(shortlist, row, cursor, stop, threshold, length)

        if split is not None:  # noqa: SIM102, known when tracing
            if materialize(is_split):  # COMBINE
                owns_row = splits.write_list(shortlist, split, length, cursor == stop)
                working = owns_row
                is_split = False
                stop = row.end
                if owns_row:
                    splits.combine(shortlist, row, split, cursor, length)

        if materialize(working and long and length < shortlist.topk):  # RESTART
            _restart(row, threshold, cursor, length)
        elif materialize(working):  # SELECT
            _radix_select(shortlist, row, long, length, picks, value_of)
            working = long and cursor < row.end
            if working:  # COMPACT
                threshold = _compact(shortlist, row, picks)
                length = shortlist.topk

        if working:
            threshold_filter.prefetch(shortlist, row, cursor, stop)

    if long and owns_row:
        _entries_to_values(shortlist, picks, value_of)
    return picks, owns_row


def own_positions(shortlist: Shortlist) -> tuple[tuple[Expr, Expr], ...]:
    """This thread's positions among the picks, and whether each is its own or repeats the last."""
    topk = shortlist.topk
    positions = (first + T.get_thread_binding() for first in range(0, topk, shortlist.threads))
    return tuple((T.min(position, topk - 1), position < topk) for position in positions)


@T.macro
def _restart(row: ScoreRow, threshold: T.Ref, cursor: T.Ref, length: T.Ref) -> None:
    """A threshold of NaN lets every score pass. After a failed COMBINE the old one is kept."""
    threshold = T.Select(cursor == row.end, NAN, threshold)
    cursor = row.begin
    length = 0  # noqa: F841, these are references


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
    """Make the picks the shortlist. Returns the worst one's score, which later ones must beat."""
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
    return thresholds.score_of(materialize(T.warp_reduce_max(warp_worsts)))
