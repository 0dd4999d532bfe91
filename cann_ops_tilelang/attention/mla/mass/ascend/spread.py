"""Puts each listed key's sum where its index was, and 0 where an index was skipped.

mass[columns[s]] = sums[s]        for s < length
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES

_STAGES = 2
_INPUTS, _OUTPUTS = 0, _STAGES  # mutexes


@functools.cache
def spread_program(cores: int) -> Program:
    queries, picks, width = T.dynamic("queries, picks, width")

    @T.prim_func
    def mla_spread(
        mass: T.Tensor((queries, picks), "float32"),
        sums: T.Tensor((queries, width), "float32"),
        columns: T.Tensor((queries, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            sums_ub = T.alloc_shared((_STAGES, MAX_INDICES), "float32")
            columns_ub = T.alloc_shared((_STAGES, MAX_INDICES), "uint32")
            mass_ub = T.alloc_shared((_STAGES, MAX_INDICES), "float32")

            for turn in T.serial(share(queries, core, cores)):
                query, stage = materialize(turn * cores + core), turn % _STAGES
                length = materialize(lengths[query])
                with on_pipe("MTE2", _INPUTS + stage):
                    T.copy(sums[query, :length], sums_ub[stage, :length])
                    T.copy(columns[query, :length], columns_ub[stage, :length])
                with on_pipe("V", _INPUTS + stage, _OUTPUTS + stage), T.SimdVF():
                    for i in hardware_loop(width // LANES):
                        S.vsts(mass_ub[stage, i * LANES], S.vdup(0.0, "float32"))
                    S.mem_bar("VV_ALL")
                    for i in hardware_loop(T.ceildiv(length, LANES)):
                        values, at = (S.vld(x[stage, i * LANES]) for x in (sums_ub, columns_ub))
                        S.vscatter(values, mass_ub[stage, 0], at, S.update_mask(length - i * LANES))
                with on_pipe("MTE3", _OUTPUTS + stage):
                    T.copy(mass_ub[stage, :picks], mass[query, :], l2_cache_ctrl=KEEP_IN_L2)

    return mla_spread
