"""The kernels' shapes, and how they address a cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.sparse.operands import as_heads
from cann_ops_tilelang._torch.arguments import require_range
from cann_ops_tilelang._torch.layouts import ALIGNMENT
from cann_ops_tilelang.attention.mla.cache import as_pages
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

# The keys of a tile. P V goes to the vector cores after every tile, so with smaller tiles they
# would be the bottleneck.
TILE = 128

# These bound a chunk of queries, so that its lists stay in L2 and int32 can index its elements.
_LIST_BYTES, _MAX_QUERIES = 32 * 2**20, 8192
_MAX_HEAD_ROWS = 2**16  # 136 MiB of the queries and of the output's gradient


def head_group(heads: int) -> int:
    """The heads that share one reading of a list."""
    return 16 if heads <= 16 else 32 if heads <= 32 else 64


def max_queries(list_words: int) -> int:
    return min(_LIST_BYTES // (4 * list_words), _MAX_QUERIES)


def max_training_queries(list_words: int, heads: int) -> int:
    """A launcher may have to copy a chunk's queries, or its gradient of the output."""
    return min(max_queries(list_words), _MAX_HEAD_ROWS // heads)


def query_parts(q: Tensor, q_rope: Tensor | None, queries: slice) -> tuple[Tensor, Tensor]:
    """A chunk's latent and RoPE values. Without the latter, the second is only a stand-in."""
    first = as_heads(q[queries])
    second = first if q_rope is None else as_heads(q_rope[queries])
    return first[..., :LATENT_DIM], second[..., -ROPE_DIM:]


class CacheRows(NamedTuple):
    """A row's *place* is its distance from the first row, in the largest unit that divides all.

    Slot `s` of page `p` is at `s * step + p * gap`, modulo 2^32.
    """

    by_place: Tensor  # uint8 [places, row]. Its rows may overlap.
    step: int
    gap: int

    @classmethod
    def of(cls, name: str, cache: Tensor) -> "CacheRows":
        paged = as_pages(cache).view(torch.uint8)
        (pages, page_size, row), (page_stride, row_stride, _) = paged.shape, paged.stride()
        unit = math.gcd(page_stride * (pages > 1), row_stride * (page_size > 1)) or ALIGNMENT
        page_step, step = page_stride // unit, row_stride // unit
        places = (pages - 1) * page_step + (page_size - 1) * step + 1
        what = f"the span of {name} on Ascend, in its strides' common divisor of {unit} bytes,"
        require_range(what, places, 1, 2**31 - 1)
        by_place = paged.as_strided((places, row), (unit, 1))
        return cls(by_place, step % 2**32, (page_step - page_size * step) % 2**32)
