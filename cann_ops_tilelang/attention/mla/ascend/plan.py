"""The kernels' shapes, and how they address a cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import require_range
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.mla.cache import as_pages

# Keys. Their sums leave the cube after every tile, which with fewer would bind the vector cores.
TILE = 128
# Columns of one product. Two panels of a tile fill L0B.
PANEL = 128

# Of a chunk of queries: its lists stay in L2, and int32 numbers the elements of its queries.
_LIST_BYTES, _MOST_QUERIES = 32 * 2**20, 8192


def head_group(heads: int) -> int:
    """The heads that share one reading of a list."""
    return 16 if heads <= 16 else 32 if heads <= 32 else 64


def most_queries(list_words: int) -> int:
    return min(_LIST_BYTES // (4 * list_words), _MOST_QUERIES)


class Rows(NamedTuple):
    """A cache's rows by *place*: their distance from the first, in the largest unit that will do.

    Slot `s` of page `p` is at `s * step + p * gap`, modulo 2^32.
    """

    by_place: Tensor  # uint8 [places, row]. Its rows may overlap.
    step: int
    gap: int

    @classmethod
    def of(cls, name: str, cache: Tensor) -> "Rows":
        paged = as_pages(cache).view(torch.uint8)
        (pages, page_size, row), (page_stride, row_stride, _) = paged.shape, paged.stride()
        unit = math.gcd(page_stride * (pages > 1), row_stride * (page_size > 1)) or ALIGNMENT
        page_step, step = page_stride // unit, row_stride // unit
        places = (pages - 1) * page_step + (page_size - 1) * step + 1
        what = f"the span of {name} on Ascend, in its strides' common divisor of {unit} bytes,"
        require_range(what, places, 1, 2**31 - 1)
        by_place = paged.as_strided((places, row), (unit, 1))
        return cls(by_place, step % 2**32, (page_step - page_size * step) % 2**32)
