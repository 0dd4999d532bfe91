"""How an entry is cut into tiles that fit in UB, and how the vector cores share those."""

from typing import NamedTuple

import torch

from cann_ops_tilelang._sizes import ceil_div, even_share
from cann_ops_tilelang.attention.compressor.form import Form

# The backward pass writes its results over its inputs, so a stage is loaded, used and stored.
STAGES = 3
_LANES = 64
_UB_BYTES = 232 * 1024  # of 248 KiB; the rest is for the entries and the padding
_MOST_REGISTERS = 8  # so that a decoding step's few entries still spread over some cores


class Tile(NamedTuple):
    """All terms of some of an entry's columns."""

    columns: int  # whole registers, or a half or a quarter of one if the terms are many
    per_entry: int  # such tiles
    rows: int  # the terms, and padding for a register's load from the last of them

    def parts(self, cores: int) -> int:
        """The cores that take turns at one tile's entries. Each keeps that tile's bias in UB."""
        return max(cores // self.per_entry, 1)


def tile_of(form: Form) -> Tile:
    staged = sum(getattr(torch, each).itemsize for each in (form.values_dtype, form.gates_dtype))
    # The bias and its gradient take at most four bytes each.
    fitting = _UB_BYTES // (form.terms * (STAGES * staged + 8 * form.has_bias))
    if fitting >= _LANES:
        most = min(fitting // _LANES, _MOST_REGISTERS)
        columns = _LANES * even_share(ceil_div(form.dim, _LANES), most)
    else:
        columns = 1 << fitting.bit_length() - 1
    return Tile(columns, ceil_div(form.dim, columns), form.terms + (_LANES - 1) // columns)
