"""The query-major scorer as a kernel of its own, which scores either means or keys.

    block stage   scores[m, b - first_scored_block(m)] = score(m, means[b])
    token stage   scores[m, column]                    = score(m, the key of that column)

It is persistent, with one CTA for each SM. `query_major` has the pipeline, and `dots` the score.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import (
    pdl_trigger,
    pdl_wait,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda.keys import Keys, Storage
from cann_ops_tilelang.attention.hisa.cuda.row_table import Rounds, Share
from cann_ops_tilelang.attention.hisa.cuda.score.query_major import (
    PRELUDE,
    KeySource,
    Shape,
    prefetch_block_table,
    score,
)
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    AFTER_BLOCKS,
    AFTER_PLAN,
    TABLE_LINES,
)


def row_groups_program(
    heads: int, dim: int, storage: Storage, settings: Settings, arch: str, name: str
) -> Program:
    """`storage.dim` may be narrower than `dim`. Without pages, `block_table` is not read."""
    all_rows, table_rows, chunk_rows = T.dynamic("all_rows, table_rows, chunk_rows")
    score_rows, width, requests, table_width = T.dynamic("score_rows, width, requests, table_width")
    values_type, scales_type = storage.parameters()
    shape = Shape.of(heads, dim, arch)

    @T.prim_func
    def hisa_score_row_groups(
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
        after: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=shape.threads, prelude=PRELUDE, name=name) as cta:
            if storage.page_size is not None:
                prefetch_block_table(block_table, shape)
            if after == AFTER_PLAN:
                pdl_wait(arch)
            elif after == AFTER_BLOCKS:
                pdl_trigger(arch)
            source = KeySource(Keys(k, k_scale), storage, settings, block_table, chosen)
            rounds = Rounds(rows, stage, round_index, capacity, min_pitch, group_rows)
            score(
                scores,
                q,
                weights,
                first_row,
                source,
                table,
                rounds,
                Share(cta, ctas),
                shape,
                arch,
                independent=after == AFTER_BLOCKS,
            )

    return hisa_score_row_groups
