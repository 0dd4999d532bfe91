"""`plan_rows` and the first scorer in one launch, for a decoding step on pages.

    table  = the plan of the rows, as in `plan_rows`
    scores = those of the first stage that scores, as in `row_groups`

The rows must be one segment. Each CTA plans all of them for itself, in shared memory, and the last
also writes the table for later kernels. Its threads begin with different jobs:

    the first 256    plan a row each            |
    the next few     prefetch a page each       | barrier, then all run `query_major.score`
    the last         prefetch a row's queries   |
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import l2
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    pdl_wait,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import plan_rows
from cann_ops_tilelang.attention.hisa.cuda.candidates import estimates, estimator
from cann_ops_tilelang.attention.hisa.cuda.candidates.storage import StoredEstimates
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage, is_page
from cann_ops_tilelang.attention.hisa.cuda.row_table import Rounds, Share
from cann_ops_tilelang.attention.hisa.cuda.score.query_major import (
    PRELUDE,
    KeySource,
    Shape,
    prefetch_block_table,
    score,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    SEGMENT_ROWS,
    TABLE_LINES,
    TILE,
)

_PRELUDE = PRELUDE + l2.BULK_PRELUDE + estimates.PRELUDE


def plan_and_score_program(
    heads: int, dim: int, storage: Storage, settings: Settings, arch: str
) -> Program:
    """`k` is what the first stage scores, which is means or keys. `cache` is always the keys.

    Without `candidate_topk`, `stored_estimates` is not used.
    """
    all_rows, table_rows, chunk_rows = T.dynamic("all_rows, table_rows, chunk_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    shape = Shape.of(heads, dim, arch, halved=bool(settings.candidates))
    context_rows, offset_count, counter_count = T.dynamic(
        "context_rows, offset_count, counter_count"
    )
    cache_pages, cache_stride = T.dynamic("cache_pages"), T.dynamic("cache_stride", T.int64)
    estimate_tiles = T.dynamic("estimate_tiles")
    page_shape = settings.block_size, storage.dim
    # Pages that a CTA reads ahead: about what memory delivers before the first keys are scored.
    ahead = (256 if settings.block_topk is None else 896) // settings.block_size

    @T.prim_func
    def hisa_plan_and_score(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        chosen: T.Tensor((chunk_rows, settings.block_topk or 1), T.int32),
        scores: T.Tensor((score_rows, width), T.float32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, table_rows), T.int32),
        rows: T.int32,
        stage: T.int32,
        round_index: T.int32,
        capacity: T.int32,
        min_pitch: T.int32,
        group_rows: T.int32,
        context_lens: T.Tensor((context_rows,), T.int32),
        per_request_rows: T.int32,
        cu_seqlens_q: T.Tensor((offset_count,), T.int32),
        max_keys: T.int32,
        counters: T.Tensor((1, counter_count), T.int32),
        cache: T.StridedTensor((cache_pages, *page_shape), (cache_stride, storage.dim, 1), T.uint8),
        stored_estimates: T.Tensor((estimate_tiles, TILE), T.uint16),
    ) -> None:
        with T.Kernel(ctas, threads=shape.threads, prelude=_PRELUDE) as cta:
            own_table = T.alloc_shared((TABLE_LINES, SEGMENT_ROWS), T.int32)
            thread = T.get_thread_binding()
            chunk = plan_rows.ChunkWindows(
                window_start=None,
                window_end=context_lens,
                per_request_rows=per_request_rows,
                offsets=cu_seqlens_q,
                offset_count=offset_count,
                max_keys=max_keys,
                first_row=0,
                rows=rows,
                group_rows=group_rows,
                min_listed_rows=0,
                boundaries=None,
            )
            prefetch_block_table(block_table, shape)
            pdl_wait(arch)
            if thread < SEGMENT_ROWS:
                plan_rows.plan_segment(
                    own_table, 0, chunk, settings, shape.step_rows, both_stages=cta == ctas - 1
                )
            elif thread < SEGMENT_ROWS + ahead:
                _read_ahead(
                    cache, block_table, context_lens, settings, thread - SEGMENT_ROWS, ahead
                )
            elif thread == shape.threads - 1 and cta < rows:
                # Rows that drop no block need their queries as soon as this kernel has ended.
                l2.prefetch_bulk(q, (first_row + cta, 0, 0), heads * dim)
                l2.prefetch_bulk(weights, (first_row + cta, 0), heads * 4)
            T.sync_threads()
            if cta == ctas - 1 and thread < SEGMENT_ROWS:
                for line in T.unroll(TABLE_LINES):
                    table[line, thread] = own_table[line, thread]
                plan_rows.clear_counter(counters, thread)
            source = KeySource(Keys(k, k_scale), storage, settings, block_table, chosen)
            rounds = Rounds(rows, stage, round_index, capacity, min_pitch, group_rows)
            share = Share(cta, ctas)
            stored = StoredEstimates(stored_estimates, capacity, settings.candidates)
            estimating = (
                estimator.allocate(stored, shape.group_rows, dim, shape.threads, arch)
                if settings.candidates
                else None
            )
            score(
                scores,
                q,
                weights,
                first_row,
                source,
                own_table,
                rounds,
                share,
                shape,
                arch,
                estimating=estimating,
            )

    return hisa_plan_and_score


@T.macro
def _read_ahead(
    cache: Buffer,
    block_table: Buffer,
    lengths: Buffer,
    settings: Settings,
    number: Expr,
    count: int,
) -> None:
    """Bring the `number`-th of this CTA's `count` pages into L2, while memory would be idle.

    Only a request that drops no page is sure to need them. Its length is guessed, by taking all
    requests to have the same number of rows. A wrong guess only wastes a read.
    """
    cta, size = T.get_block_binding(), settings.block_size
    lap = materialize(T.truncdiv(cta, block_table.shape[0]))
    request = materialize(cta - lap * block_table.shape[0])
    entry = materialize(T.min(lap * count + number, block_table.shape[1] - 1))
    length = materialize(lengths[T.truncdiv(request * lengths.shape[0], block_table.shape[0])])
    page = materialize(block_table[request, entry])
    needed = length > T.max(entry * size, settings.topk_tokens) and length <= settings.max_kept_keys
    if needed and is_page(page, cache.shape[0]):
        l2.prefetch_bulk(cache, (page, 0, 0), size * int(cache.shape[2]))
