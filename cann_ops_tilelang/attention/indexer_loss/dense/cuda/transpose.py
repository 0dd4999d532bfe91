"""Lays out one number for each query and head, so that a head of a row group is one short copy.

by_head[group, head, i] = factor * by_row[group * height + i, head]
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.groups import HEIGHT, state_parameter
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import GROUP_ROWS

# Those of a CTA, which fill a sector of each row.
_HEADS = 8


def transpose_program(arch: str) -> Program:
    rows, heads, groups = T.dynamic("rows, heads, groups")

    @T.prim_func
    def indexer_loss_dense_transpose(
        by_row: T.Tensor((rows, heads), T.float32),
        factor: T.float32,
        state: state_parameter(),
        by_head: T.Tensor((groups, heads, GROUP_ROWS), T.float32),
    ) -> None:
        with T.Kernel(groups, T.ceildiv(heads, _HEADS), threads=_HEADS * GROUP_ROWS) as (group, y):
            pdl_wait(arch)
            thread = T.get_thread_binding()
            head, i = y * _HEADS + thread % _HEADS, thread // _HEADS
            row = materialize(group * state[HEIGHT] + i)
            if head < heads:
                exists = i < state[HEIGHT] and row < rows
                by_head[group, head, i] = T.if_then_else(exists, factor * by_row[row, head], 0.0)

    return indexer_loss_dense_transpose
