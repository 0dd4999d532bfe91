"""Reads the queries' lists. An entry's slot in the cache is its index plus its query's offset."""

from dataclasses import dataclass

import tilelang.language as T
import torch
from torch import Tensor

from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._torch.layouts import as_aligned

_INT32_MAX = 2**31 - 1


def as_matrix(indices: Tensor) -> Tensor:
    indices = indices.contiguous()
    return indices.squeeze(1) if indices.dim() == 3 else indices


def as_words(offsets: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """The offsets as int32 words, and how many words make one. That is 0 if there are none."""
    if offsets is None:
        return stand_in.view(-1), 0
    words = as_aligned(offsets).as_strided(offsets.shape, (1,)).view(torch.int32)
    return words, offsets.itemsize // 4


def indices_parameter(tokens: Expr, prefix: str = "") -> Buffer:
    return T.Tensor((tokens, T.dynamic(f"{prefix}entries")), T.int32)


def offsets_parameter() -> Buffer:
    """The offsets as int32 words, so that one kernel takes both int32 and int64."""
    return T.Tensor((T.dynamic("offset_words", T.int64),), T.int32)


@dataclass(frozen=True)
class Slot:
    number: Expr  # meaningless unless the slot exists
    exists: Expr


@dataclass(frozen=True)
class Lists:
    indices: Buffer
    offsets: Buffer
    words_per_offset: Expr  # 1 or 2, or 0 if there are no offsets
    slot_count: Expr

    @property
    def entries(self) -> Expr:
        return self.indices.shape[1]

    def index(self, query: Expr, position: Expr) -> Expr:
        return T.if_then_else(position < self.entries, self.indices[query, position], -1)

    def slot(self, index: Expr, offset: Expr) -> Slot:
        """The sum is unsigned, so a negative one wraps around to beyond the end of any cache."""
        number = materialize(T.cast(index, T.uint32) + T.cast(offset, T.uint32))
        exists = (materialize(index) >= 0) & (number < T.cast(self.slot_count, T.uint32))
        return Slot(number, exists)


@T.macro
def offset_of(lists: Lists, query: Expr) -> Expr:
    """An offset outside int32 becomes int32's largest value, which also skips every index."""
    offset = T.alloc_var(T.int32)
    offset = 0
    if lists.words_per_offset > 0:
        first = T.cast(query, T.int64) * lists.words_per_offset
        low, high = (
            materialize(lists.offsets[first]),
            materialize(lists.offsets[first + lists.words_per_offset - 1]),
        )
        offset = T.Select((lists.words_per_offset == 1) | (high == low >> 31), low, _INT32_MAX)
    return offset
