"""Scores a row's tokens like `score_tokens` in `hisa/ascend/score.py`, but through a block table.

    page, i        = block_table[request, the row's kept block for column j], j % page_size
    scores[row, j] = k_scale[page, i] * sum_h weights[row, h] * relu(q[row, h] . k[page, i])

The pipeline is the same. A page outside the cache scores NaN, which ranks last.
"""

import functools

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import LANES, Buffer, Scalar, materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.plan import plan_type
from cann_ops_tilelang.attention.hisa.ascend.score import score
from cann_ops_tilelang.attention.hisa.ascend.tiles import KeyRange, Reader, Tiles

from .store import paged_types


class Pages:
    """A `Storage` whose origins are rows of the block table."""

    is_paged = True

    def __init__(self, keys: Buffer, scales: Buffer, block_table: Buffer) -> None:
        self.keys, self.scales, self.block_table = keys, scales, block_table

    @inline
    def read(
        self,
        reader: Reader,
        load: Scalar,
        origin: Scalar,
        first: Scalar,
        offset: Scalar,
        count: Scalar,
    ) -> None:
        pages, page_size = self.scales.shape
        page = materialize(self.block_table[origin, first // page_size])
        if page >= 0 and page < pages:
            in_page = KeyRange(offset, count, self.keys[page, :count, :], self.scales[page, :count])
            reader.copy_range(load, in_page)
        else:
            reader.skip_page(load, offset, int(page_size))

    @inline
    def read_span(
        self, reader: Reader, load: Scalar, origin: Scalar, first: Scalar, count: Scalar
    ) -> None:
        size = int(self.scales.shape[1])
        for i in T.serial(reader.tile_keys // size):
            if i * size < count:
                keys = T.min(size, count - i * size)
                self.read(reader, load, origin, first + i * size, i * size, keys)


@functools.cache
def score_pages(heads: int, dim: int, page_size: int, cores: int) -> Program:
    rows, lines, block_topk = T.dynamic("rows, lines, block_topk")
    pages, requests, table_width = T.dynamic("pages, requests, table_width")
    k_type, scale_type = paged_types("k", pages, page_size, dim)

    @T.prim_func
    def hisa_score_pages(
        scores: T.Tensor((rows, lines, LANES), "float32"),
        weights: T.Tensor((rows, heads), "float32"),
        q: T.Tensor((rows * heads, dim), "float8_e4m3fn"),
        plan: plan_type(rows),
        kept_blocks: T.Tensor((rows, block_topk), "int32"),
        spread: T.int32,
        k: k_type,
        k_scale: scale_type,
        block_table: T.Tensor((requests, table_width), "int32"),
    ) -> None:
        tiles = Tiles(plan, kept_blocks, Pages(k, k_scale, block_table), page_size)
        score(scores, weights, q, tiles, spread, cores)

    return hisa_score_pages
