"""Adds up the splits of `project.py` in order, and makes the gates of a tile of 64 tokens.

    m    = W r / sqrt(mean(r²) + rms_eps)
    pre  = sigmoid(logits) + eps
    post = post_scale * sigmoid(logits) + post_eps
    comb = sinkhorn(softmax(logits) + eps)

MTE2 fetches a split while V adds the one before.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Buffer,
    Scalar,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program

from .lanes import ByToken, Logits, Sinkhorn, flat_parameter, inverse_rms, sigmoid
from .plan import FRACTAL, Form

_STAGES = 4
_PARTIALS, _PARAMETERS, _OUTPUTS = 0, _STAGES, _STAGES + 1  # mutexes


class _Sums:
    """`W r` with a register for each row, and last the sum of squares."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.staged = T.alloc_shared((_STAGES, rows + FRACTAL, LANES), "float32")
        self.values = T.alloc_shared((rows + 1, LANES), "float32")

    @inline
    def add_up(self, partials: Buffer, tile: Scalar) -> None:
        with T.SimdVF():
            for row in hardware_loop(self.rows + 1):
                S.vsts(self.values[row, 0], S.vdup(0.0, "float32"))
        for split in T.serial(partials.shape[0]):
            stage = split % _STAGES
            with on_pipe("MTE2", _PARTIALS + stage):
                T.copy(partials[split, tile, :, :], self.staged[stage, :, :])
            with on_pipe("V", _PARTIALS + stage), T.SimdVF():
                for row in hardware_loop(self.rows):
                    self._add(row, S.vld(self.staged[stage, row, 0]))
                lane = S.vci(0, "int32")
                diagonal = S.vadd(S.vmuls(S.vand(lane, S.vdup(FRACTAL - 1, "int32")), LANES), lane)
                squares = S.vgather2(self.staged[stage, self.rows, 0], as_type(diagonal, "uint32"))
                self._add(self.rows, squares)

    def _add(self, row: Scalar, term: Scalar) -> None:
        T.evaluate(S.vsts(self.values[row, 0], S.vadd(S.vld(self.values[row, 0]), term)))


@functools.cache
def gates_program(streams: int, gates: int, cores: int) -> Program:
    rows = Form(streams, gates).rows
    splits, tiles = T.dynamic("splits, tiles")

    @T.prim_func
    def mhc_gates(
        stats: flat_parameter("stats"),
        pre: flat_parameter("pre"),
        post: flat_parameter("post"),
        comb: flat_parameter("comb"),
        partials: T.Tensor((splits, tiles, rows + FRACTAL, LANES), "float32"),
        scale: T.Tensor((gates,), "float32"),
        bias: T.Tensor((rows,), "float32"),
        tokens: T.int32,
        steps: T.int32,
        per_value: T.float32,
        eps: T.float32,
        rms_eps: T.float32,
        post_scale: T.float32,
        post_eps: T.float32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            sums, logits = _Sums(rows), Logits(streams, gates)
            stats_ub, pre_ub = ByToken(stats, rows + 1), ByToken(pre, streams)
            post_ub, comb_ub = ByToken(post, streams), ByToken(comb, streams**2)
            sinkhorn = Sinkhorn(streams, logits, eps)
            with on_pipe("MTE2", _PARAMETERS):
                logits.load_parameters(scale, bias)

            for turn in T.serial(share(tiles, core, cores)):
                tile = materialize(turn * cores + core)
                sums.add_up(partials, tile)
                with on_pipe("V", _PARAMETERS, _OUTPUTS), T.SimdVF():
                    inverse = inverse_rms(S.vld(sums.values[rows, 0]), per_value, rms_eps)
                    stats_ub.put(rows, inverse)
                    for gate, first, size in logits.gates:
                        for i in hardware_loop(size):
                            m = S.vmul(S.vld(sums.values[first + i, 0]), inverse)
                            stats_ub.put(first + i, m)
                            logits.set(gate, first + i, m)
                    S.mem_bar("VV_ALL")
                    for i in hardware_loop(streams):
                        pre_ub.put(i, S.vadds(sigmoid(S.vld(logits.values[i, 0])), eps))
                        if gates > 1:
                            opening = sigmoid(S.vld(logits.values[streams + i, 0]))
                            post_ub.put(i, S.vadds(S.vmuls(opening, post_scale), post_eps))
                    if gates > 2:
                        sinkhorn.softmax()
                        sinkhorn.start()
                        sinkhorn.run(steps)
                        for i in hardware_loop(streams**2):
                            comb_ub.put(i, S.vld(sinkhorn.matrix[i, 0]))
                count = materialize(T.min(LANES, tokens - tile * LANES))
                with on_pipe("MTE3", _OUTPUTS):
                    for result in (stats_ub, pre_ub, post_ub, comb_ub)[: 1 + gates]:
                        result.store(tile * LANES, count)

    return mhc_gates
