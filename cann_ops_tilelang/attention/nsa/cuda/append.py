"""Adds a call's tokens to a cache.

    stage -> the compression's matmuls -> write_entries -> attention and o_proj -> commit

The first two kernels write only past the sequences' ends, so until `commit` the cache holds what it
held. A *slot* is room for an entry that the call may complete. A sequence has one for each stride
of its new tokens, begun or whole. Slot 0 carries the position term through the matmul.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import (
    NAN,
    Buffer,
    Expr,
    materialize,
    pdl_wait,
    search,
)
from cann_ops_tilelang._cuda.tiles import Index, set_passes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import FIELDS, LATER, NOTES, PLACE, SEQUENCE, Settings
from cann_ops_tilelang.attention.nsa.cuda import positions
from cann_ops_tilelang.attention.nsa.cuda.geometry import Band, Packing
from cann_ops_tilelang.attention.nsa.cuda.plan import Heads

_THREADS, _FEW_THREADS = 256, 64


@dataclass(frozen=True)
class _Chunk:
    """A sequence's new tokens."""

    sequence: Expr  # -1 for the tokens that belong to none
    first_token: Expr
    end_token: Expr
    known: Expr  # its length before them
    fits: Expr

    @property
    def length(self) -> Expr:
        return self.known + self.end_token - self.first_token


def stage_program(heads: Heads, settings: Settings, arch: str) -> Program:
    """The first CTAs rotate a token's queries and write its key and value. The others gather a
    slot's windows. `new_lengths` gets the lengths of the sequences that have new tokens."""
    tokens, slots, columns = T.dynamic("tokens, slots, columns")
    sequences, capacity = T.dynamic("sequences, capacity")
    size, band = settings.kernel_size, Band.of_entries(settings)
    dim, dtype = heads.dim, heads.dtype

    @T.prim_func
    def nsa_stage_tokens(
        q: T.Tensor((tokens, heads.query, dim), dtype),
        k: T.Tensor((tokens, heads.kv, dim), dtype),
        v: T.Tensor((tokens, heads.kv, dim), dtype),
        k_position: T.Tensor((heads.kv, size, dim), dtype),
        table: T.Tensor((FIELDS, columns), T.int32),
        keys: T.Tensor((sequences, capacity, heads.kv, dim), dtype),
        values: T.Tensor((sequences, capacity, heads.kv, dim), dtype),
        recent_keys: T.Tensor((sequences, size, heads.kv, dim), dtype),
        lengths: T.Tensor((sequences,), T.int32),
        max_length: T.int32,
        has_rope: T.int32,
        log2_theta: T.float64,
        notes: T.Tensor((tokens, NOTES), T.int32),
        new_lengths: T.Tensor((sequences,), T.int32),
        rotated_q: T.Tensor((tokens, heads.query, dim), dtype),
        slot_notes: T.Tensor((slots, NOTES), T.int32),
        k_windows: T.Tensor((heads.kv, slots, size * dim), dtype),
        v_windows: T.Tensor((heads.kv, slots, size * dim), dtype),
    ) -> None:
        packing = Packing(table, tokens, Band())
        with T.Kernel(tokens + slots * heads.kv, threads=_THREADS) as cta:
            set_passes()
            pdl_wait(arch)
            thread = T.get_thread_binding()
            if cta < tokens:
                column = search(packing.sequences, packing.first_token, cta)
                chunk = _read_chunk(packing, column, lengths, max_length)
                position = materialize(chunk.known + cta - chunk.first_token)
                if thread == 0:
                    notes[cta, SEQUENCE] = chunk.sequence
                    notes[cta, PLACE] = T.Select(chunk.fits, position, -1)
                    notes[cta, LATER] = chunk.end_token - 1 - cta
                    if (chunk.sequence >= 0) & (cta == chunk.first_token):
                        new_lengths[chunk.sequence] = chunk.length
                turn = positions.turn_of(position * has_rope, dim, log2_theta, 1.0)
                for head in _own_heads(heads.query, dim):
                    if head < heads.query:
                        pair = positions.load_pair(q, (cta, head))
                        positions.store_turned(pair, turn, rotated_q, (cta, head))
                for head in _own_heads(heads.kv, dim):
                    if chunk.fits & (head < heads.kv):
                        place = chunk.sequence, position, head
                        positions.store_turned(
                            positions.load_pair(k, (cta, head)), turn, keys, place
                        )
                        _copy_pair(v, (cta, head), values, place)
            else:
                slot = materialize((cta - tokens) // heads.kv)
                kv_head = materialize(cta - tokens - slot * heads.kv)
                owner = search(sequences + 1, lambda s: _first_slot(packing, s, band), slot)
                new = _read_chunk(packing, owner, lengths, max_length)
                entry = materialize(
                    band.end(new.known - 1) + slot - _first_slot(packing, owner, band)
                )
                completes = materialize(new.fits & (band.last_token(entry) < new.length))
                if (thread == 0) & (kv_head == 0):
                    slot_notes[slot, SEQUENCE] = new.sequence
                    slot_notes[slot, PLACE] = T.Select(completes, entry, -1)

                key, value = (T.alloc_local((VECTOR,), dtype) for _ in range(2))
                for first in T.unroll(0, size * dim, _THREADS * VECTOR):
                    element = first + thread * VECTOR
                    tap, within = element // dim, element % dim
                    if element < size * dim:
                        at = materialize((entry << band.stride_bits) + tap)
                        T.clear(key)
                        T.clear(value)
                        if slot == 0:
                            _load(key, k_position, (kv_head, tap), within)
                        elif completes & (at < new.known):
                            _load(key, recent_keys, (new.sequence, at % size, kv_head), within)
                            _load(value, values, (new.sequence, at, kv_head), within)
                        elif completes:
                            token = new.first_token + at - new.known
                            _load(key, k, (token, kv_head), within)
                            _load(value, v, (token, kv_head), within)
                        for i in T.vectorized(VECTOR):
                            k_windows[kv_head, slot, element + i] = key[i]
                        for i in T.vectorized(VECTOR):
                            v_windows[kv_head, slot, element + i] = value[i]

    return nsa_stage_tokens


def write_entries_program(heads: Heads, settings: Settings, arch: str) -> Program:
    slots, sequences, entries = T.dynamic("slots, sequences, entries")
    dim, dtype = heads.dim, heads.dtype

    @T.prim_func
    def nsa_write_entries(
        k_mapped: T.Tensor((heads.kv, slots, dim), dtype),
        v_mapped: T.Tensor((heads.kv, slots, dim), dtype),
        slot_notes: T.Tensor((slots, NOTES), T.int32),
        k_entries: T.Tensor((sequences, entries, heads.kv, dim), dtype),
        v_entries: T.Tensor((sequences, entries, heads.kv, dim), dtype),
        has_rope: T.int32,
        log2_theta: T.float64,
    ) -> None:
        with T.Kernel(slots, threads=_FEW_THREADS) as slot:
            set_passes()
            pdl_wait(arch)
            sequence, place = (
                materialize(slot_notes[slot, SEQUENCE]),
                materialize(slot_notes[slot, PLACE]),
            )
            if place >= 0:
                position = place * settings.kernel_stride * has_rope
                turn = positions.turn_of(position, dim, log2_theta, 1.0)
                for head in _own_heads(heads.kv, dim, _FEW_THREADS):
                    if head < heads.kv:
                        pair = positions.load_pair(k_mapped, (head, slot))
                        shift = positions.load_pair(k_mapped, (head, 0))
                        for side in (0, 1):
                            for i in T.unroll(VECTOR):  # rounded, as it is in training
                                pair[side, i] = T.cast(pair[side, i] + shift[side, i], dtype)
                        positions.store_turned(pair, turn, k_entries, (sequence, place, head))
                        _copy_pair(v_mapped, (head, slot), v_entries, (sequence, place, head))

    return nsa_write_entries


def commit_program(kv_heads: int, dim: int, dtype: str, out_dtype: str, arch: str) -> Program:
    """Writes the recent keys and the lengths, and NaN for the tokens that did not fit."""
    tokens, hidden = T.dynamic("tokens, hidden", T.int64)
    sequences, size = T.dynamic("sequences, size")

    @T.prim_func
    def nsa_commit_tokens(
        out: T.Tensor((tokens, hidden), out_dtype),
        notes: T.Tensor((tokens, NOTES), T.int32),
        k: T.Tensor((tokens, kv_heads, dim), dtype),
        recent_keys: T.Tensor((sequences, size, kv_heads, dim), dtype),
        lengths: T.Tensor((sequences,), T.int32),
        max_length: T.int32,
    ) -> None:
        with T.Kernel(T.cast(tokens, T.int32), threads=_FEW_THREADS) as token:
            set_passes()
            column = T.alloc_var(T.int64)
            pdl_wait(arch)
            sequence, place = materialize(notes[token, SEQUENCE]), materialize(notes[token, PLACE])
            later = materialize(notes[token, LATER])
            if (sequence >= 0) & (sequence < sequences):
                if (later == 0) & (T.get_thread_binding() == 0):
                    lengths[sequence] = T.Select(place < 0, max_length, place) + 1
                for head in _own_heads(kv_heads, dim, _FEW_THREADS):
                    if (place >= 0) & (later < size) & (head < kv_heads):
                        _copy_pair(k, (token, head), recent_keys, (sequence, place % size, head))
                column = T.get_thread_binding()
                while (place < 0) & (column < hidden):
                    out[token, column] = NAN
                    column += _FEW_THREADS

    return nsa_commit_tokens


@T.macro
def _read_chunk(packing: Packing, column: Expr, lengths: Buffer, max_length: Expr) -> _Chunk:
    sequence = materialize(T.Select(column <= lengths.shape[0], column - 1, -1))
    first, end = (
        materialize(packing.first_token(column)),
        materialize(packing.first_token(column + 1)),
    )
    known = materialize(T.clamp(lengths[T.max(sequence, 0)], 0, max_length + 1))
    fits = materialize((sequence >= 0) & (known + end - first <= max_length))
    return _Chunk(sequence, first, end, known, fits)


def _first_slot(packing: Packing, column: Expr, band: Band) -> Expr:
    return (packing.first_token(column) >> band.stride_bits) + column


def _own_heads(count: int, dim: int, threads: int = _THREADS) -> list[Expr]:
    """Those that this thread has a pair of vectors of. The last may lie past `count`."""
    across = positions.threads_across(dim)
    return [
        first + T.get_thread_binding() // across for first in range(0, count, threads // across)
    ]


@T.macro
def _load(vector: Buffer, source: Buffer, index: Index, column: Expr) -> None:
    for i in T.vectorized(VECTOR):
        vector[i] = source[(*index, column + i)]


@T.macro
def _copy_pair(source: Buffer, index: Index, target: Buffer, place: Index) -> None:
    for column in positions.own_columns(int(source.shape[-1])):
        for i in T.vectorized(VECTOR):
            target[(*place, column + i)] = source[(*index, column + i)]
