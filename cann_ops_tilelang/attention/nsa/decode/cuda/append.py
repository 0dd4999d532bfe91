"""Writes a call's tokens into a cache, and gathers the windows of the entries that they complete.

    rotated_q[t]               = rope(q[t], position)
    keys[sequence, position]   = rope(k[t], position)
    values[sequence, position] = v[t]
    k_windows[candidate]       = the `kernel_size` keys of its entry, before RoPE; V likewise

It writes only past the sequences' ends, so until `commit.py` the cache holds what it held.

Only the GPU knows which entries a call completes, so the shapes allow for the most that it could.
A *candidate* is a row for one of them. A sequence has at least one for each stride of its new
tokens, begun or whole. `candidate_info` gets each one's SEQUENCE, and in POSITION the number of its
entry, or -1 if it completes none. Candidate 0 carries `k_position` through the matmul.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, pdl_wait, search
from cann_ops_tilelang._cuda.tiles import Index, set_passes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, Settings
from cann_ops_tilelang.attention.nsa.cuda import rope
from cann_ops_tilelang.attention.nsa.cuda.band import Band
from cann_ops_tilelang.attention.nsa.cuda.packing import Packing
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode.contract import (
    INFO_COLUMNS,
    POSITION,
    SEQUENCE,
    TOKENS_AFTER,
)

_THREADS = 256


@dataclass(frozen=True)
class _NewTokens:
    """A sequence's new tokens."""

    sequence: Expr  # -1 for the tokens that belong to none
    first_token: Expr
    end_token: Expr
    known: Expr  # its length before them
    fits: Expr  # whether the cache has room for all of them

    @property
    def length(self) -> Expr:
        return self.known + self.end_token - self.first_token


def append_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """The first CTAs have a token each. The others have one KV head of a candidate.

    `new_lengths` gets the lengths of the sequences that have new tokens, and is otherwise left.
    """
    tokens, candidates, columns = T.dynamic("tokens, candidates, columns")
    cache_sequences, capacity = T.dynamic("cache_sequences, capacity")
    size, band = settings.kernel_size, Band.of_entries(settings)
    dim, dtype = heads.dim, heads.dtype

    @T.prim_func
    def nsa_append_tokens(
        q: T.Tensor((tokens, heads.query, dim), dtype),
        k: T.Tensor((tokens, heads.kv, dim), dtype),
        v: T.Tensor((tokens, heads.kv, dim), dtype),
        k_position: T.Tensor((heads.kv, size, dim), dtype),
        sequences: T.Tensor((FIELDS, columns), T.int32),
        keys: T.Tensor((cache_sequences, capacity, heads.kv, dim), dtype),
        values: T.Tensor((cache_sequences, capacity, heads.kv, dim), dtype),
        recent_keys: T.Tensor((cache_sequences, size, heads.kv, dim), dtype),
        lengths: T.Tensor((cache_sequences,), T.int32),
        max_length: T.int32,
        has_rope: T.int32,
        log2_theta: T.float64,
        token_info: T.Tensor((tokens, INFO_COLUMNS), T.int32),
        new_lengths: T.Tensor((cache_sequences,), T.int32),
        rotated_q: T.Tensor((tokens, heads.query, dim), dtype),
        candidate_info: T.Tensor((candidates, INFO_COLUMNS), T.int32),
        k_windows: T.Tensor((heads.kv, candidates, size * dim), dtype),
        v_windows: T.Tensor((heads.kv, candidates, size * dim), dtype),
    ) -> None:
        packing = Packing(sequences, tokens, Band())
        with T.Kernel(tokens + candidates * heads.kv, threads=_THREADS) as cta:
            set_passes()
            pdl_wait(arch)
            thread = T.get_thread_binding()
            if cta < tokens:
                column = search(packing.sequences, packing.first_token, cta)
                own = _read_new_tokens(packing, column, lengths, max_length)
                position = materialize(own.known + cta - own.first_token)
                if thread == 0:
                    token_info[cta, SEQUENCE] = own.sequence
                    token_info[cta, POSITION] = T.Select(own.fits, position, -1)
                    token_info[cta, TOKENS_AFTER] = own.end_token - 1 - cta
                    if (own.sequence >= 0) & (cta == own.first_token):
                        new_lengths[own.sequence] = own.length
                rotation = rope.rotation_at(position * has_rope, dim, log2_theta, 1.0)
                for head in rope.own_heads(heads.query, dim, _THREADS):
                    if head < heads.query:
                        pair = rope.load_pair(q, (cta, head))
                        rope.store_rotated(pair, rotation, rotated_q, (cta, head))
                for head in rope.own_heads(heads.kv, dim, _THREADS):
                    if own.fits & (head < heads.kv):
                        cached = own.sequence, position, head
                        pair = rope.load_pair(k, (cta, head))
                        rope.store_rotated(pair, rotation, keys, cached)
                        rope.copy_pair(v, (cta, head), values, cached)
            else:
                candidate = materialize((cta - tokens) // heads.kv)
                kv_head = materialize(cta - tokens - candidate * heads.kv)
                owner = search(
                    cache_sequences + 1, lambda s: _first_candidate(packing, s, band), candidate
                )
                new = _read_new_tokens(packing, owner, lengths, max_length)
                entry = materialize(
                    band.end(new.known - 1) + candidate - _first_candidate(packing, owner, band)
                )
                completes = materialize(new.fits & (band.last_token(entry) < new.length))
                if (thread == 0) & (kv_head == 0):
                    candidate_info[candidate, SEQUENCE] = new.sequence
                    candidate_info[candidate, POSITION] = T.Select(completes, entry, -1)

                key, value = (T.alloc_local((VECTOR,), dtype) for _ in range(2))
                for first in T.unroll(0, size * dim, _THREADS * VECTOR):
                    element = first + thread * VECTOR
                    tap, within = element // dim, element % dim
                    if element < size * dim:
                        at = materialize((entry << band.stride_bits) + tap)
                        T.clear(key)
                        T.clear(value)
                        if candidate == 0:
                            _load(key, k_position, (kv_head, tap), within)
                        elif completes & (at < new.known):
                            _load(key, recent_keys, (new.sequence, at % size, kv_head), within)
                            _load(value, values, (new.sequence, at, kv_head), within)
                        elif completes:
                            token = new.first_token + at - new.known
                            _load(key, k, (token, kv_head), within)
                            _load(value, v, (token, kv_head), within)
                        for i in T.vectorized(VECTOR):
                            k_windows[kv_head, candidate, element + i] = key[i]
                        for i in T.vectorized(VECTOR):
                            v_windows[kv_head, candidate, element + i] = value[i]

    return nsa_append_tokens


@T.macro
def _read_new_tokens(
    packing: Packing, column: Expr, lengths: Buffer, max_length: Expr
) -> _NewTokens:
    sequence = materialize(T.Select(column <= lengths.shape[0], column - 1, -1))
    first, end = (materialize(packing.first_token(column + i)) for i in (0, 1))
    known = materialize(T.clamp(lengths[T.max(sequence, 0)], 0, max_length + 1))
    fits = materialize((sequence >= 0) & (known + end - first <= max_length))
    return _NewTokens(sequence, first, end, known, fits)


def _first_candidate(packing: Packing, column: Expr, band: Band) -> Expr:
    return (packing.first_token(column) >> band.stride_bits) + column


@T.macro
def _load(vector: Buffer, source: Buffer, index: Index, column: Expr) -> None:
    for i in T.vectorized(VECTOR):
        vector[i] = source[(*index, column + i)]
