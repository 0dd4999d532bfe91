"""The forward pass. For each row, with `(a, b)` a pair of its last columns:

    scale  = rsqrt(mean(x * x) + eps), or 1 without a norm
    out    = scale * x, with each (a, b) turned into (a cos - b sin, b cos + a sin)

The work items are dealt out to the vector cores, whose three pipes work on consecutive ones:

    x, cos, sin   GM -MTE2-> UB          item n + 1
    out           UB -V-> UB             item n
    out           UB -MTE3-> GM          item n - 1
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.floats import store_floats
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.norm_rope.form import Form

from . import rows
from .rows import STAGES


@functools.cache
def forward_program(form: Form, only_rotated: bool, cores: int) -> Program:
    """In place, `out` is `x` again. Without a norm, `only_rotated` columns then need to move."""
    tokens, heads = T.dynamic("tokens, heads")
    token_stride, head_stride, out_token_stride, out_head_stride = T.dynamic(
        "token_stride, head_stride, out_token_stride, out_head_stride", "int64"
    )
    shape = tokens, heads, form.dim

    @T.prim_func
    def norm_rope(
        x: T.StridedTensor(shape, (token_stride, head_stride, 1), form.dtype),
        cos: T.Tensor((tokens, form.rope_dim), form.angles_dtype),
        sin: T.Tensor((tokens, form.rope_dim), form.angles_dtype),
        eps: T.float32,
        direction: T.float32,
        out: T.StridedTensor(shape, (out_token_stride, out_head_stride, 1), form.dtype),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            pieces = rows.alloc_pieces(form, only_rotated)
            angles = rows.Angles(form, direction)
            items = tokens * T.ceildiv(heads, rows.heads_at_once(form))

            for turn in T.serial(share(items, core, cores)):
                item = rows.WorkItem(form, heads, turn * cores + core)
                stage = turn % STAGES  # and its mutex
                with on_pipe("MTE2", stage):
                    rows.load_rows(pieces, stage, x, item)
                    angles.load(stage, cos, sin, item)
                with on_pipe("V", stage), T.SimdVF():
                    words = S.pset(32)
                    for head in hardware_loop(item.count):
                        scale = rows.inverse_rms(pieces, stage, head, eps) if form.norms else None
                        for piece in pieces if form.norms else pieces[-1:]:
                            for i in hardware_loop(piece.registers):
                                values = piece.read(stage, head, i * LANES, angles)
                                result = S.vmul(values, scale) if form.norms else values
                                place = stage, head, i * LANES
                                store_floats(piece.staged, place, result, words)
                with on_pipe("MTE3", stage):
                    rows.store_rows(pieces, stage, out, item)

    return norm_rope
