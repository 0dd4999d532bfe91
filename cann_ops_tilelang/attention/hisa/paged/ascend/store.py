"""Quantises new keys into their slots of the cache.

    page, offset = divmod(slot_mapping[t], page_size)
    cache_k[page, offset], cache_scale[page, offset] = quantize_fp8(k[t])

Tokens with consecutive slots are handled together, and each vector core keeps two such ranges in
flight:  GM -MTE2-> UB -V-> UB -MTE3-> GM

A copy from UB writes exactly its bytes, so a scale may lie beside one that another core writes.
Only the scalar unit's stores, which go through its cache, would write whole lines.
"""

import functools

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    Buffer,
    Scalar,
    on_pipe,
    schedule_by_hand,
)
from cann_ops_tilelang._ascend.fp8_rows import INPUTS, OUTPUTS, STAGES, Tile
from cann_ops_tilelang._ascend.slots import SlotList
from cann_ops_tilelang._jit.programs import Program


def paged_types(name: str, pages: Scalar, page_size: int, dim: int) -> tuple[Buffer, Buffer]:
    """The types of the two `views` of a cache or, with a page size of 1, of its `mean_views`."""
    strides = T.dynamic(f"{name}_stride, {name}_scale_stride", "int64")
    return (
        T.StridedTensor((pages, page_size, dim), (strides[0], dim, 1), "float8_e4m3fn"),
        T.StridedTensor((pages, page_size), (strides[1], 1), "float32"),
    )


class _KeyWriter:
    def __init__(
        self, k: Buffer, cache_k: Buffer, cache_scale: Buffer, power_of_two: Scalar
    ) -> None:
        self.k, self.power_of_two = k, power_of_two
        self.cache_k, self.cache_scale = cache_k, cache_scale
        self.tile = Tile(int(k.shape[1]), str(k.dtype))

    @inline
    def fetch(self, turn: Scalar, first: Scalar, count: Scalar) -> None:
        tile, stage = self.tile, turn % STAGES
        with on_pipe("MTE2", INPUTS + stage):
            T.copy(self.k[first : first + count, :], tile.x[stage, :count, : tile.dim])

    @inline
    def write(self, turn: Scalar, page: Scalar, offset: Scalar, count: Scalar) -> None:
        tile, stage, in_page = self.tile, turn % STAGES, slice(offset, offset + count)
        tile.quantize(stage, count, self.power_of_two)
        with on_pipe("MTE3", OUTPUTS + stage):
            T.copy(
                tile.values[stage, :count, : tile.dim],
                self.cache_k[page, in_page, :],
                l2_cache_ctrl=KEEP_IN_L2,
            )
            T.copy(
                tile.scales[stage, :count],
                self.cache_scale[page, in_page],
                l2_cache_ctrl=KEEP_IN_L2,
            )


@functools.cache
def store_program(dim: int, page_size: int, dtype: str, index_dtype: str, cores: int) -> Program:
    tokens, pages = T.dynamic("tokens"), T.dynamic("pages")
    cache_k_type, cache_scale_type = paged_types("keys", pages, page_size, dim)

    @T.prim_func
    def hisa_store_keys(
        k: T.Tensor((tokens, dim), dtype),
        slot_mapping: T.Tensor((tokens,), index_dtype),
        cache_k: cache_k_type,
        cache_scale: cache_scale_type,
        power_of_two: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            writer = _KeyWriter(k, cache_k, cache_scale, power_of_two)
            slots = SlotList(slot_mapping, core, cores)
            slots.for_each_range(pages, page_size, writer.tile.rows, writer)

    return hisa_store_keys
