"""Finds the position of each token, and the start of each compressed entry.

    token_positions[t] = t - first_token
    entry_positions[c] = (c - first_token // stride) * stride
    entry_starts[c]    = first_token + entry_positions[c]      or -1 if the entry is not whole

`first_token` is that of the token's or the entry's sequence. `locations` gets the three end to end,
in the order of the fields of `Locations`.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize, search
from cann_ops_tilelang._cuda.tiles import set_passes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing

_THREADS = 128


def locate_program() -> Program:
    columns, count = T.dynamic("columns, count")

    @T.prim_func
    def nsa_locate(
        sequences: T.Tensor((FIELDS, columns), T.int32),
        tokens: T.int32,
        size: T.int32,
        stride_bits: T.int32,
        locations: T.Tensor((count,), T.int32),
    ) -> None:
        packing = Packing(sequences, tokens, Band())
        with T.Kernel(T.ceildiv(tokens, _THREADS), threads=_THREADS) as cta:
            set_passes()
            index, entries = cta * _THREADS + T.get_thread_binding(), tokens >> stride_bits
            if index < tokens:
                owner = search(packing.sequences, packing.first_token, index)
                locations[index] = index - packing.first_token(owner)
            if index < entries:
                s = search(
                    packing.sequences, lambda s: packing.first_token(s) >> stride_bits, index
                )
                first, end = (materialize(packing.first_token(s + i)) for i in (0, 1))
                position = (index - (first >> stride_bits)) << stride_bits
                used = (s > 0) & (s < packing.sequences - 1) & (first + position + size <= end)
                locations[tokens + index] = T.Select(used, first + position, -1)
                locations[tokens + entries + index] = position

    return nsa_locate
