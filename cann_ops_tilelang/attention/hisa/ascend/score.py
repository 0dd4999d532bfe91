"""Scores keys: FP8 dot products on the cube core, ReLU and the head sum on its two vector cores.

    scores[row, j] = k_scale[j] * sum_h weights[row, h] * relu(q[row, h] . k[j])

One pipeline serves both kernels. In `score_blocks`, k[j] is the mean of the row's j-th block. In
`score_tokens`, it is the key in column j of the row's kept blocks. Every pipe works on a different
tile of 256 keys, in the order of `tiles.py`:

    cube core     q        GM -MTE2-> L1 -MTE1-> L0A -+
                  k        GM -MTE2-> L1 -MTE1-> L0B -+-M-> L0C -FIX-+
                                                                     v
    vector cores  dots                                              UB -+
                  weights, k_scale                       GM -MTE2-> UB -+-V-> UB -MTE3-> GM

The cube core produces the dot products and the vector cores consume them, through a ring of four
stages in UB. A row of `scores` is viewed as lines of 64, and each vector core writes half of each.
"""

import functools

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_l0c_layout

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    as_type,
    hardware_loop,
    on_pipe,
    schedule_by_hand,
    short,
)
from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang._jit.programs import Program

from .loaders import L0_STAGES, KeyLoader, ScaleLoader
from .plan import ROW_GROUP, plan_type
from .tiles import TILE, Contiguous, Tiles

# L0C reaches UB at the cube's own rate only when one copy feeds both vector cores, half the rows
# each. Rows are heads, and each core needs them all. But L0C holds [heads, 256] as 16 strips of
# [heads, 16], which is also how it holds [4 * heads, 64]. Split that view by rows, and each core
# gets every head for one half of each line of 64 keys.
_STRIP = 16
_FOLD = TILE // LANES  # lines in a tile
_HALF_LINE = 2 * _STRIP

# Stages of each buffer. They are powers of two, which makes the scalar unit's remainders cheap.
_L0C_STAGES = 4  # covers the latency of the copy to UB, and fills L0C at 64 heads
_UB_STAGES = 4

# Mutexes, one for each of up to four stages: the cube core's, then a vector core's.
_Q_L1, _Q_L0, _K_L0, _K_L1, _DOTS_L0 = range(0, 20, 4)
_WEIGHTS, _SCALES, _SCORES, FIRST_FREE_MUTEX = range(0, 16, 4)

# Semaphores between the cores, counting stages of dot products in UB.
_DOTS_READY, _DOTS_FREE = Semaphore(0, "FIX", "V"), Semaphore(1, "V", "FIX")
FIRST_FREE_SEMAPHORE = 2

_CHAINS = 4  # partial sums for each strip: eight FMAs in flight hide their latency


def allocate_dots(heads: int) -> Buffer:
    """The ring in UB that both kinds of core take."""
    return T.alloc_shared((_UB_STAGES, _FOLD // 2 * heads, LANES), "float32")


class CubeCore(KeyLoader):
    def __init__(self, q: Buffer, dots_ub: Buffer, heads: int) -> None:
        self.q, self.dots_ub, self.heads, dim = q, dots_ub, heads, int(q.shape[1])
        super().__init__(dim, _K_L1, _K_L0)
        self.q_l1 = T.alloc_l1((L0_STAGES, ROW_GROUP * heads, dim), q.dtype)
        self.q_l0 = T.alloc_l0a((L0_STAGES * ROW_GROUP, heads, dim), q.dtype)
        self.dots_l0 = T.alloc_l0c((_L0C_STAGES, heads, TILE), "float32")
        self.folded_l0 = T.view(self.dots_l0, (_L0C_STAGES, _FOLD * heads, LANES))
        T.annotate_layout({self.folded_l0: make_ascend_l0c_layout(self.folded_l0)})

    @inline
    def load_group(self, turn: Scalar, first_row: Scalar) -> None:
        stage, heads = turn % L0_STAGES, self.heads
        members = T.min(ROW_GROUP, self.q.shape[0] // heads - first_row)
        with on_pipe("MTE2", _Q_L1 + stage):
            T.copy(
                self.q[first_row * heads : (first_row + members) * heads, :],
                self.q_l1[stage, : members * heads, :],
            )
        with on_pipe("MTE1", _Q_L1 + stage, _Q_L0 + stage):
            for member in T.serial(ROW_GROUP):
                T.copy(
                    self.q_l1[stage, member * heads : (member + 1) * heads, :],
                    self.q_l0[stage * ROW_GROUP + member, :, :],
                )

    @inline
    def score_tile(
        self, turn: Scalar, load: Scalar, step: Scalar, row: Scalar, member: Scalar, tile: Scalar
    ) -> None:
        q_stage, k_stage, stage = turn % L0_STAGES, load % L0_STAGES, step % _L0C_STAGES
        with on_pipe("M", _Q_L0 + q_stage, _K_L0 + k_stage, _DOTS_L0 + stage):
            T.gemm(
                self.q_l0[q_stage * ROW_GROUP + member, :, :],
                self.k_l0[k_stage, :, :],
                self.dots_l0[stage, :, :],
                transpose_B=True,
                clear_accum=True,
            )
        with on_pipe("FIX", _DOTS_L0 + stage):
            _DOTS_FREE.wait()
            T.dual_copy(self.folded_l0[stage, :, :], self.dots_ub[step % _UB_STAGES, :, :])
            _DOTS_READY.post()

    @inline
    def finish(self) -> None:
        """Leave the semaphores at zero for the next kernel."""
        for _ in T.serial(_UB_STAGES):
            _DOTS_FREE.wait()


class VectorCore(ScaleLoader):
    def __init__(self, half: Scalar, scores: Buffer, weights: Buffer, dots_ub: Buffer) -> None:
        self.scores, self.weights = scores, weights
        self.half, self.dots_ub, self.heads = half, dots_ub, int(weights.shape[1])
        super().__init__(_UB_STAGES, TILE, _SCALES)
        self.weights_ub = T.alloc_shared((_UB_STAGES, ROW_GROUP, self.heads), "float32")
        self.scores_ub = T.alloc_shared((_UB_STAGES, _FOLD, LANES), "float32")

    @inline
    def begin(self) -> None:
        for _ in T.serial(_UB_STAGES):
            _DOTS_FREE.post()

    @inline
    def load_group(self, turn: Scalar, first_row: Scalar) -> None:
        stage = turn % _UB_STAGES
        with on_pipe("MTE2", _WEIGHTS + stage):
            T.copy(self.weights[first_row : first_row + ROW_GROUP, :], self.weights_ub[stage, :, :])

    @inline
    def _sum_heads(self, w_stage: Scalar, k_stage: Scalar, stage: Scalar, member: Scalar) -> None:
        sums = S.alloc_local((2, _CHAINS), "float32")
        zero = S.vdup(0.0, "float32")
        for i in T.unroll(_CHAINS, explicit=True):
            for strip in (0, 1):
                sums[strip, i] = zero
        for step in hardware_loop(self.heads // _CHAINS):
            for i in T.unroll(_CHAINS, explicit=True):
                head = step * _CHAINS + i
                weight = S.vld(self.weights_ub[w_stage, member, head], "BRC_B32")
                for strip in (0, 1):
                    dots = S.vld(self.dots_ub[stage, strip * self.heads + head, 0])
                    S.vmula(sums[strip, i], S.vmaxs(dots, 0.0), weight)

        # Lane 16r + i of a strip holds key 64r + i, counted from the strip's first.
        lane = S.vci(0, "int32")
        line = S.vshrs(lane, _STRIP.bit_length() - 1)
        key = as_type(S.vadd(lane, S.vmuls(line, LANES - _STRIP)), "uint32")
        for strip in (0, 1):
            total = S.vadd(
                S.vadd(sums[strip, 0], sums[strip, 1]), S.vadd(sums[strip, 2], sums[strip, 3])
            )
            scale = S.vgather2(self.scale_ub[k_stage, self.half * _HALF_LINE + strip * _STRIP], key)
            S.vscatter(S.vmul(total, scale), self.scores_ub[stage, 0, strip * _STRIP], key)

    @inline
    def score_tile(
        self, turn: Scalar, load: Scalar, step: Scalar, row: Scalar, member: Scalar, tile: Scalar
    ) -> None:
        w_stage, k_stage, stage = turn % _UB_STAGES, load % _UB_STAGES, step % _UB_STAGES
        with on_pipe("V", _WEIGHTS + w_stage, _SCALES + k_stage, _SCORES + stage):
            _DOTS_READY.wait()
            with T.SimdVF():
                self._sum_heads(w_stage, k_stage, stage, short(member))
            _DOTS_FREE.post()
        with on_pipe("MTE3", _SCORES + stage):
            line, in_line = tile * _FOLD, self.half * _HALF_LINE
            T.copy(
                self.scores_ub[stage, :, :_HALF_LINE],
                self.scores[row, line : line + _FOLD, in_line : in_line + _HALF_LINE],
                l2_cache_ctrl=KEEP_IN_L2,
            )


@T.macro
def score(
    scores: Buffer, weights: Buffer, q: Buffer, tiles: Tiles, spread: Scalar, cores: int
) -> None:
    """The whole body of a scoring kernel. `tiles` says which keys it scores."""
    heads = int(weights.shape[1])
    schedule_by_hand()
    with T.Kernel(cores) as core:
        dots_ub = allocate_dots(heads)
        cube = CubeCore(q, dots_ub, heads)

        with T.Cube():
            cube.clear_tiles()
            tiles.walk(core, cores, spread, cube)
            cube.finish()

        with T.Vector() as half:
            vector = VectorCore(half, scores, weights, dots_ub)
            vector.begin()
            tiles.walk(core, cores, spread, vector)


@functools.cache
def score_blocks(heads: int, dim: int, cores: int) -> Program:
    """Score the blocks of each row that drops some. `k` and `k_scale` are the blocks' means."""
    return _scorer(heads, dim, None, cores).with_attr("global_symbol", "hisa_score_blocks")


@functools.cache
def score_tokens(heads: int, dim: int, block_size: int, cores: int) -> Program:
    """Score the columns of each row that has more than `topk_tokens` candidates."""
    return _scorer(heads, dim, block_size, cores).with_attr("global_symbol", "hisa_score_tokens")


def _scorer(heads: int, dim: int, block_size: int | None, cores: int) -> Program:
    rows, keys = T.dynamic("rows"), T.dynamic("keys")
    lines, block_topk = T.dynamic("lines"), T.dynamic("block_topk")

    @T.prim_func
    def scorer(
        scores: T.Tensor((rows, lines, LANES), "float32"),
        weights: T.Tensor((rows, heads), "float32"),
        q: T.Tensor((rows * heads, dim), "float8_e4m3fn"),
        plan: plan_type(rows),
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        spread: T.int32,
        k: T.Tensor((keys, dim), "float8_e4m3fn"),
        k_scale: T.Tensor((keys,), "float32"),
    ) -> None:
        tiles = Tiles(plan, kept_blocks, Contiguous(k, k_scale), block_size)
        score(scores, weights, q, tiles, spread, cores)

    return scorer
