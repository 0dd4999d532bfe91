"""Plans rows whose keys lie in one buffer. `plan.py` explains the fields. For each row:

    [begin, limit) = the sequence that holds the key at window_start
    FIRST_COLUMN   = (window_start - begin) % block_size
    ORIGIN         = window_start - FIRST_COLUMN
    FIRST_MEAN     = ORIGIN // block_size, which is where `pool.py` puts that block's mean
    length         = min(window_end, limit) - window_start

Both ends of a window are first clamped to the buffer.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program

from .boundaries import BoundarySearch
from .plan import FIELDS, WINDOWS, BlockSize, Counts, Planner


# Tracing renames a kernel's scalar after the macro parameter that takes it, so the two must agree.
@T.macro
def _clamped(words: Buffer, words_per_bound: int, key_count: Scalar) -> Vector:
    """Load a register of bounds, of int32 or int64, and clamp them to [0, key_count]."""
    if words_per_bound == 1:
        bound = S.vmins(S.vmaxs(S.vld(words[0]), 0), key_count)
    else:
        low, high = S.vld2(words[0], "DINTLV_B32")
        small = as_type(S.vmins(as_type(low, "uint32"), T.cast(key_count, "uint32")), "int32")
        positive = S.vsel(S.vdup(key_count, "int32"), small, S.vcmps(high, 0, op="gt"))
        bound = S.vsel(S.vdup(0, "int32"), positive, S.vcmps(high, 0, op="lt"))
    return bound


@functools.cache
def plan_rows(start_words: int, end_words: int, cores: int) -> Program:
    """The windows come as int32 words: one for each bound, or two if the bounds are int64."""
    rows, offsets_size = T.dynamic("rows"), T.dynamic("offsets_size")

    @T.prim_func
    def hisa_plan_rows(
        plan: T.Tensor((FIELDS, rows), "int32"),
        window_start: T.Tensor((rows * start_words,), "int32"),
        window_end: T.Tensor((rows * end_words,), "int32"),
        offsets: T.Tensor((offsets_size,), "int32"),
        offset_count: T.int32,
        key_count: T.int32,
        block_size: T.int32,
        block_bits: T.int32,
        block_topk: T.int32,
        topk_tokens: T.int32,
        candidate_topk: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            start_ub = T.alloc_shared((LANES * start_words,), "int32")
            end_ub = T.alloc_shared((LANES * end_words,), "int32")
            sequences, block = (
                BoundarySearch(offsets, offset_count),
                BlockSize(block_size, block_bits),
            )
            counts = Counts(block_topk, topk_tokens, candidate_topk)
            planner = Planner(plan, block, counts)

            for turn in T.serial(share(T.ceildiv(rows, LANES), core, cores)):
                row = materialize((turn * cores + core) * LANES)
                with on_pipe("MTE2", WINDOWS):
                    T.copy(window_start[row * start_words], start_ub)
                    T.copy(window_end[row * end_words], end_ub)
                with on_pipe("V", WINDOWS), T.SimdVF():
                    sequences.set_points(_clamped(start_ub, start_words, key_count), key_count)
                sequences.search()

                with planner.filling(), T.SimdVF():
                    sequence = sequences.spans()
                    start = _clamped(start_ub, start_words, key_count)
                    end = S.vmin(_clamped(end_ub, end_words, key_count), sequence.end)
                    first_column = block.remainder(S.vsub(start, sequence.begin))
                    first_key = S.vsub(start, first_column)
                    first_mean = S.vshrs(first_key, block.shift)
                    planner.fill(row, first_key, first_mean, first_column, S.vsub(end, start))
                planner.write(row)

    return hisa_plan_rows
