"""The two kernels of the query-major scorer. See `runs`."""

import tilelang.language as T

from cann_ops_tilelang._cuda import l2
from cann_ops_tilelang._cuda.primitives import (
    Buffer,
    Expr,
    materialize,
    pdl_trigger,
    pdl_wait,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import dots, plan_rows
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage, is_page
from cann_ops_tilelang.attention.hisa.cuda.row_table import Rounds
from cann_ops_tilelang.attention.hisa.cuda.runs import Shape, Source, score
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    AFTER_BLOCKS,
    AFTER_PLAN,
    BAND_ROWS,
    TABLE_LINES,
)

_PRELUDE = l2.PRELUDE + dots.PRELUDE


def runs_program(
    heads: int, dim: int, storage: Storage, settings: Settings, arch: str, name: str
) -> Program:
    """`storage.dim` may be narrower than `dim`. Without pages, `block_table` is not read."""
    all_rows, columns, chunk_rows = T.dynamic("all_rows, columns, chunk_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    shape = Shape.of(heads, dim, arch)

    @T.prim_func
    def hisa_score_runs(
        q: T.Tensor((all_rows, heads, dim), T.float8_e4m3fn),
        weights: T.Tensor((all_rows, heads), T.float32),
        first_row: T.int32,
        k: values_type(),
        k_scale: scales_type(),
        block_table: T.Tensor((requests, table_width), T.int32),
        chosen: T.Tensor((chunk_rows, settings.block_topk or 1), T.int32),
        scores: T.Tensor((score_rows, width), T.float32),
        ctas: T.int32,
        table: T.Tensor((TABLE_LINES, columns), T.int32),
        rows: T.int32,
        stage: T.int32,
        number: T.int32,
        room: T.int32,
        least_pitch: T.int32,
        run_rows: T.int32,
        after: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=shape.threads, prelude=_PRELUDE, name=name):
            if storage.page_size is not None:
                _prefetch(block_table, shape)
            if after == AFTER_PLAN:
                pdl_wait(arch)
            elif after == AFTER_BLOCKS:
                pdl_trigger(arch)
            source = Source(Keys(k, k_scale), storage, settings, block_table, chosen)
            rounds = Rounds(rows, stage, number, room, least_pitch, run_rows)
            score(
                scores,
                q,
                weights,
                first_row,
                source,
                table,
                rounds,
                ctas,
                shape,
                arch,
                after == AFTER_BLOCKS,
            )

    return hisa_score_runs


def decoding_program(
    heads: int, dim: int, storage: Storage, settings: Settings, arch: str
) -> Program:
    """`plan_rows` and the first scorer in one launch, for one band of rows on pages.

    Each CTA plans for itself, in shared memory. The last leaves the table for later kernels.
    """
    all_rows, columns, chunk_rows = T.dynamic("all_rows, columns, chunk_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    shape = Shape.of(heads, dim, arch)
    context_rows, offset_count, counter_count = T.dynamic(
        "context_rows, offset_count, counter_count"
    )
    cache_pages, cache_stride = T.dynamic("cache_pages"), T.dynamic("cache_stride", T.int64)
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
        table: T.Tensor((TABLE_LINES, columns), T.int32),
        rows: T.int32,
        stage: T.int32,
        number: T.int32,
        room: T.int32,
        least_pitch: T.int32,
        run_rows: T.int32,
        context_lens: T.Tensor((context_rows,), T.int32),
        cu_seqlens_q: T.Tensor((offset_count,), T.int32),
        keys: T.int32,
        counters: T.Tensor((1, counter_count), T.int32),
        cache: T.StridedTensor((cache_pages, *page_shape), (cache_stride, storage.dim, 1), T.uint8),
    ) -> None:
        with T.Kernel(ctas, threads=shape.threads, prelude=_PRELUDE + l2.BULK_PRELUDE) as cta:
            own_table = T.alloc_shared((TABLE_LINES, BAND_ROWS), T.int32)
            thread = T.get_thread_binding()
            lengths = context_lens, cu_seqlens_q, offset_count, keys, 0, rows, run_rows, 0
            chunk = plan_rows.Rows(None, *lengths, None)
            _prefetch(block_table, shape)
            pdl_wait(arch)
            if thread < BAND_ROWS:
                plan_rows.plan_band(own_table, 0, chunk, settings, shape.step_rows, cta == ctas - 1)
            elif thread < BAND_ROWS + ahead:
                _read_ahead(cache, block_table, context_lens, settings, thread - BAND_ROWS, ahead)
            elif thread == shape.threads - 1 and cta < rows:
                # Rows that drop no block need their queries as soon as this kernel has ended.
                l2.prefetch_bulk(q, (first_row + cta, 0, 0), heads * dim)
                l2.prefetch_bulk(weights, (first_row + cta, 0), heads * 4)
            T.sync_threads()
            if cta == ctas - 1 and thread < BAND_ROWS:
                for line in T.unroll(TABLE_LINES):
                    table[line, thread] = own_table[line, thread]
                plan_rows.clear_counter(counters, thread)
            source = Source(Keys(k, k_scale), storage, settings, block_table, chosen)
            rounds = Rounds(rows, stage, number, room, least_pitch, run_rows)
            score(scores, q, weights, first_row, source, own_table, rounds, ctas, shape, arch)

    return hisa_plan_and_score


@T.macro
def _prefetch(block_table: Buffer, shape: Shape) -> None:
    """A sector a thread: all of a decoding step's table, whose entries are soon waited for."""
    entry = materialize((T.get_block_binding() * shape.threads + T.get_thread_binding()) * 8)
    request = materialize(T.truncdiv(entry, block_table.shape[1]))
    if request < block_table.shape[0]:
        l2.prefetch(block_table, (request, entry - request * block_table.shape[1]))


@T.macro
def _read_ahead(
    cache: Buffer,
    block_table: Buffer,
    lengths: Buffer,
    settings: Settings,
    number: Expr,
    count: int,
) -> None:
    """Memory idles until the keys are scored. A request that drops no page is sure to need them.

    The rows are taken to be shared evenly among the requests. A wrong guess only wastes a read.
    """
    cta, size = T.get_block_binding(), settings.block_size
    lap = materialize(T.truncdiv(cta, block_table.shape[0]))
    request = materialize(cta - lap * block_table.shape[0])
    entry = materialize(T.min(lap * count + number, block_table.shape[1] - 1))
    length = materialize(lengths[T.truncdiv(request * lengths.shape[0], block_table.shape[0])])
    page = materialize(block_table[request, entry])
    needed = length > T.max(entry * size, settings.topk_tokens) and length <= settings.candidates
    if needed and is_page(page, cache.shape[0]):
        l2.prefetch_bulk(cache, (page, 0, 0), size * int(cache.shape[2]))
