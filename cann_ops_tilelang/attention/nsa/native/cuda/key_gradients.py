"""The gradients of a band's keys and values. A CTA has a tile of keys, and a split of the queries.

    grad_k[split, j] = scale * sum_i grad_scores[i, j] * q[i]
    grad_v[split, j] = sum_i P[i, j] * grad_out[i]

Here `i` is each query row of the split that sees key `j`. The caller adds up the splits. Every tile
of keys cuts a sequence's queries at the same places, so the CTAs that run together read the same
queries, and find them in L2. `nsa/cuda/key_gradients.py` has the main loop and its pipeline.
"""

import functools

import tilelang.language as T

from cann_ops_tilelang._cuda import tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, search
from cann_ops_tilelang._cuda.tiles import Index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, SLIDING
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.key_gradients import QueryTensors, accumulate, hold_keys
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing, locate_keys, read_sequence
from cann_ops_tilelang.attention.nsa.cuda.query_stream import ConsecutiveQueries
from cann_ops_tilelang.attention.nsa.cuda.row_constants import boost
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, TILE, WARPGROUP, Heads
from cann_ops_tilelang.attention.nsa.native.cuda.plan import BOTH
from cann_ops_tilelang.attention.nsa.selected.cuda.picks import is_near


def band_key_gradients_program(heads: Heads, arch: str) -> Program:
    """`branch` is `COMPRESSED` or `SLIDING`.

    The sliding branch also serves the picked tiles that are `near`. It adds its results to `grad_k`
    and `grad_v`, which hold those of the other picked tiles.
    """
    tokens, key_rows, columns, splits = T.dynamic("tokens, key_rows, columns, splits")

    @T.prim_func
    def nsa_band_key_gradients(
        q: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        k: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        v: T.Tensor((key_rows, heads.kv, heads.dim), heads.dtype),
        grad_out: T.Tensor((tokens, heads.query, heads.dim), heads.dtype),
        row_constants: T.Tensor((BOTH + 1, tokens, heads.query, ROW_CONSTANTS), T.float32),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        near: T.Tensor((heads.kv, tokens), T.int32),
        branch: T.int32,
        size: T.int32,
        stride_bits: T.int32,
        window: T.int32,
        scale: T.float32,
        grad_k: T.Tensor((splits, key_rows, heads.kv, heads.dim), heads.dtype),
        grad_v: T.Tensor((splits, key_rows, heads.kv, heads.dim), heads.dtype),
    ) -> None:
        band = Band(size, stride_bits, window)
        packing = Packing(sequences, tokens, band)
        max_tiles = key_rows // TILE + packing.sequences
        # CTAs go head by head. Within a head the last split comes first, as it sees the most tiles.
        with T.Kernel(max_tiles * heads.kv * splits, threads=WARPGROUP) as cta:
            kv_head = materialize(cta // max_tiles // splits)
            split = materialize(splits - 1 - cta // max_tiles % splits)
            tile = materialize(cta % max_tiles)
            s = search(
                packing.sequences,
                lambda s: (packing.first_token(s) >> stride_bits) // TILE + s,
                tile,
            )
            sequence = read_sequence(packing, s)
            # The sequence's rows include the unused ones after its keys, whose gradient is zero.
            first_row = sequence.first_token >> stride_bits
            first_key = materialize((tile - s - first_row // TILE) * TILE)
            rows = materialize(
                T.min(sequence.end_token >> stride_bits, key_rows) - first_row - first_key
            )
            if rows > 0:
                count = materialize(T.min(sequence.keys - first_key, rows))
                locate = locate_keys(materialize(first_row + first_key), count, kv_head)
                diagonal = materialize(sequence.first_token + (first_key << stride_bits))
                keys = hold_keys(k, v, locate, count, diagonal, band, heads)

                begin = diagonal + band.last_token(0)
                reach = T.min(band.last_token(TILE - 1) + window + 1, sequence.end_token - diagonal)
                end = T.Select(count > 0, diagonal + reach, begin)
                length = sequence.end_token - sequence.first_token
                split_tokens = materialize(T.ceildiv(T.ceildiv(length, splits), 16) * 16)
                start = sequence.first_token + split * split_tokens
                first = materialize(T.max(start, begin))
                stream_tokens = materialize(T.min(start + split_tokens, end) - first)
                stream = ConsecutiveQueries(
                    lambda index: first + index, stream_tokens, heads.group, kv_head
                )
                constants_at = functools.partial(_constants_at, near, branch, kv_head, diagonal)
                accumulate(
                    keys,
                    stream,
                    QueryTensors(q, grad_out, row_constants, constants_at),
                    scale,
                    arch,
                    None,
                )

                target = locate_keys(first_row + first_key, rows, kv_head, split)
                adds, factor = branch == SLIDING, 1 / boost(heads.dtype)
                tiles.store(keys.grad_k, (scale, scale), keys.k, grad_k, target, add=adds)
                tiles.store(keys.grad_v, (factor, factor), keys.v, grad_v, target, add=adds)

    return nsa_band_key_gradients


@T.macro
def _constants_at(
    near: Buffer, branch: Expr, kv_head: Expr, diagonal: Expr, token: Expr, head: Expr, exists: Expr
) -> Index:
    word = materialize(T.if_then_else((branch == SLIDING) & exists, near[kv_head, token], 0))
    return T.Select(is_near(word, token - diagonal), BOTH, branch), token, head
