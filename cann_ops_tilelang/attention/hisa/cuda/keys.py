"""Where a scorer finds keys: in one buffer, or in pages that a table names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, tiles
from cann_ops_tilelang._cuda.primitives import NAN, Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import Index


class Storage(NamedTuple):
    """The layout of a kernel's keys. The means of pages are stored like pages of one key."""

    dim: int
    page_size: int | None = None

    def parameters(self) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Two functions, which make the annotations of a kernel's keys and of their scales."""
        size, dim = self.page_size, self.dim
        if size is None:
            count = T.dynamic("key_count")
            return (
                partial(T.Tensor, (count, dim), T.float8_e4m3fn),
                partial(T.Tensor, (count,), T.float32),
            )
        prefix = "mean" if size == 1 else "page"
        count = T.dynamic(f"{prefix}_count")
        key_stride, scale_stride = T.dynamic(f"{prefix}_bytes, {prefix}_floats", T.int64)
        return (
            partial(T.StridedTensor, (count, size, dim), (key_stride, dim, 1), T.uint8),
            partial(T.StridedTensor, (count, size), (scale_stride, 1), T.float32),
        )


@dataclass(frozen=True)
class Keys:
    """A key is named by a *base*, which is a page or another key, and its distance from there.

    Any base is safe: past the end the last key repeats, and a page that does not exist scores NaN.
    """

    values: Buffer
    scales: Buffer

    @property
    def paged(self) -> bool:
        return len(self.scales.shape) == 2

    def index(self, base: Expr, distance: Expr) -> Index:
        last = self.scales.shape[0] - 1
        if self.paged:
            return materialize(T.clamp(base, 0, last)), distance
        return (materialize(T.min(base + distance, last)),)

    def fetch(self, index: Index, staged: Buffer, target: Index, policy: Expr = None) -> Expr:
        """Start to copy 16 bytes of a key to the same columns of `staged`, which may be wider."""
        column, dim = target[-1], int(self.values.shape[-1])
        exists = column < dim if dim < int(staged.shape[-1]) else None
        copy = self.values, (*index, column % dim), staged, target
        if policy is None:
            return tiles.fetch_elements(*copy, 16, exists)
        return l2.fetch(*copy, exists, policy)

    def scale(self, base: Expr, distance: Expr) -> Expr:
        if not self.paged:
            return self.scales[self.index(base, distance)]
        exists = is_page(base, self.scales.shape[0])
        return T.if_then_else(exists, self.scales[base, distance], NAN)


def is_page(number: Expr, pages: Expr) -> Expr:
    return T.And(number >= 0, number < pages)
