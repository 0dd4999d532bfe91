"""Adds up the parts of a gradient, in order: `total[c] = sum over p of parts[p, c]`.

A work item is 64 columns. MTE2 fetches a batch of parts while V adds the one before.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program

_BATCH = 64
_PARTS, _TOTAL = 0, 2  # mutexes; the first has one for each of two stages


@functools.cache
def sums_program(cores: int) -> Program:
    count, columns = T.dynamic("count, columns")

    @T.prim_func
    def mhc_sums(
        total: T.Tensor((columns,), "float32"), parts: T.Tensor((count, columns), "float32")
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            staged = T.alloc_shared((2, _BATCH, LANES), "float32")
            sums = T.alloc_shared((LANES,), "float32")
            for turn in T.serial(share(T.ceildiv(columns, LANES), core, cores)):
                first = materialize((turn * cores + core) * LANES)
                width = materialize(T.min(LANES, columns - first))
                own = slice(first, first + width)
                with on_pipe("V", _TOTAL), T.SimdVF():
                    S.vsts(sums[0], S.vdup(0.0, "float32"))
                for batch in T.serial(T.ceildiv(count, _BATCH)):
                    top, stage = batch * _BATCH, batch % 2
                    size = materialize(T.min(_BATCH, count - top))
                    with on_pipe("MTE2", _PARTS + stage):
                        T.copy(parts[top : top + size, own], staged[stage, :size, :width])
                    with on_pipe("V", _PARTS + stage, _TOTAL), T.SimdVF():
                        running = S.alloc_var("float32")
                        running = S.vld(sums[0])
                        for part in hardware_loop(size):
                            running = S.vadd(running, S.vld(staged[stage, part, 0]))
                        S.vsts(sums[0], running)
                with on_pipe("MTE3", _TOTAL):
                    T.copy(sums[:width], total[own])

    return mhc_sums
