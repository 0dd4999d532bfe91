"""The two `Reader`s of `tiles.py`: a cube core loads keys, and a vector core their scales.

`load` counts the tiles that a core has loaded, and picks the stage.
"""

from collections.abc import Callable

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    LANES,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    on_pipe,
    short,
)

from .tiles import TILE, KeyRange

# Stages are powers of two, which makes the scalar unit's remainders cheap.
L1_STAGES = 4  # covers the latency of a load from GM
L0_STAGES = 2


def not_a_number() -> Vector:
    return as_type(S.vdup(-1, "int32"), "float32")


class KeyLoader:
    """GM -MTE2-> L1 -MTE1-> L0B. Each has a mutex for each stage, from the one given."""

    tile_keys = TILE

    def __init__(self, dim: int, l1_mutex: int, l0_mutex: int) -> None:
        self.l1_mutex, self.l0_mutex = l1_mutex, l0_mutex
        self.k_l1 = T.alloc_l1((L1_STAGES, TILE, dim), "float8_e4m3fn")
        self.k_l0 = T.alloc_l0b((L0_STAGES, TILE, dim), "float8_e4m3fn")

    @inline
    def clear_tiles(self) -> None:
        """A short tile is multiplied whole, and a NaN left by another kernel can fault the cube."""
        for stage in T.serial(L1_STAGES):
            T.clear(self.k_l1[stage, :, :])
        T.ascend_pipe_barrier("PIPE_ALL")  # TileLang and the manual differ on the pipe of a fill

    @inline
    def copy_range(self, load: Scalar, key_range: KeyRange) -> None:
        T.copy(
            key_range.keys,
            self.k_l1[load % L1_STAGES, key_range.offset : key_range.offset + key_range.count, :],
        )

    def skip_page(self, load: Scalar, offset: Scalar, size: int) -> None:
        """Leave the tile's old keys in place. The vector cores give them scales of NaN."""

    @inline
    def load_tile(self, load: Scalar, read_ranges: Callable[[], None]) -> None:
        l1_stage, l0_stage = load % L1_STAGES, load % L0_STAGES
        with on_pipe("MTE2", self.l1_mutex + l1_stage):
            read_ranges()
        with on_pipe("MTE1", self.l1_mutex + l1_stage, self.l0_mutex + l0_stage):
            T.copy(self.k_l1[l1_stage, :, :], self.k_l0[l0_stage, :, :])


class ScaleLoader:
    """GM -MTE2-> UB. It has a mutex for each stage, from `mutex` on."""

    def __init__(self, stages: int, tile_keys: int, mutex: int) -> None:
        self.stages, self.tile_keys, self.mutex = stages, tile_keys, mutex
        self.scale_ub = T.alloc_shared((stages, tile_keys), "float32")

    @inline
    def copy_range(self, load: Scalar, key_range: KeyRange) -> None:
        own = slice(key_range.offset, key_range.offset + key_range.count)
        T.copy(key_range.scales, self.scale_ub[load % self.stages, own])

    @inline
    def skip_page(self, load: Scalar, offset: Scalar, size: int) -> None:
        """Give the page's keys scales of NaN, so that they rank last.

        This is called while MTE2 holds the scales' mutex, so MTE2 releases it for the fill.
        """
        stage = load % self.stages
        T.evaluate(T.ascend_rls_buf("PIPE_MTE2", self.mutex + stage))
        with on_pipe("V", self.mutex + stage), T.SimdVF():
            in_page = S.update_mask(min(size, LANES))
            for i in hardware_loop(T.ceildiv(size, LANES)):
                S.vsts(self.scale_ub[stage, short(offset) + i * LANES], not_a_number(), in_page)
        T.evaluate(T.ascend_get_buf("PIPE_MTE2", self.mutex + stage))

    @inline
    def load_tile(self, load: Scalar, read_ranges: Callable[[], None]) -> None:
        with on_pipe("MTE2", self.mutex + load % self.stages):
            read_ranges()
