"""How a CTA's threads share an entry, and how CTAs share the bias's gradient."""

import functools
from typing import NamedTuple

from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang.attention.compressor.form import Form

# A thread holds up to this many terms of this many columns. Their values, their weights and the
# bias's gradient then take 96 of the 128 registers that `RESIDENT_THREADS` leave it.
_MOST_ROWS, _VECTOR = 8, 4
RESIDENT_THREADS = 512
_THREADS = 128  # unless an entry is too narrow for so many, or has too many terms for so few
_FEWEST_LANES = 16  # they read a whole line of BF16


class Tile(NamedTuple):
    """All terms of some of an entry's columns, which one CTA holds in registers."""

    vector: int  # a thread's columns
    rows: int  # a thread's terms
    lanes: int  # threads side by side
    splits: int  # threads that have the same columns, and other terms
    per_entry: int  # such tiles

    @property
    def threads(self) -> int:
        return self.lanes * self.splits

    @property
    def columns(self) -> int:
        return self.lanes * self.vector


@functools.cache
def tile_of(form: Form) -> Tile:
    vector = _VECTOR if form.dim % _VECTOR == 0 else 1
    rows = even_share(form.terms, _MOST_ROWS)
    splits, vectors = ceil_div(form.terms, rows), form.dim // vector
    lanes = _FEWEST_LANES
    while lanes < vectors and 2 * lanes * splits <= _THREADS:
        lanes *= 2
    return Tile(vector, rows, lanes, splits, ceil_div(vectors, lanes))


def parts_for(form: Form, entries: int, sms: int) -> int:
    """The CTAs that take turns at one tile's entries in the backward pass.

    Each leaves a part of the bias's gradient, so there are only as many as can be resident.
    """
    if not form.has_bias:
        return entries
    tile = tile_of(form)
    resident = sms * (RESIDENT_THREADS // tile.threads)
    return min(entries, max(resident // tile.per_entry, 1))
