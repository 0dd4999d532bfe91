"""Turns each query's indices into the places of its keys, with no holes.

    slot = index + offset, kept if index >= 0 and 0 <= slot < slot_count
    place = slot * step + slot // page_size * gap

So a kernel knows how many tiles a list has, and masks only the last. That one is filled up
with the list's last key: a row that no query lists may hold NaN, which must not reach the cube.

A key's *column* is where its index stood. Ops whose tensors follow the indices ask for those too.
"""

import functools

import tilelang.ascend.language as T
import torch
from tilelang.ascend.language import simd as S
from torch import Tensor

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    lane_sum,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang._torch.layouts import as_aligned

_INT32_MAX = 2**31 - 1
_STAGES = 2
_INDICES, _PLACES, _LENGTH = range(0, 3 * _STAGES, _STAGES)  # mutexes


def padded_width(picks: int) -> int:
    """Of the lists that the kernel writes. Every size of tile divides it."""
    return ceil_div(picks, 2 * LANES) * 2 * LANES


def as_words(offsets: Tensor | None, queries: slice, stand_in: Tensor) -> tuple[Tensor, int]:
    """Some queries' offsets as int32 words, and how many words make one. 0 means no offsets."""
    if offsets is None:
        return stand_in[0], 0
    own = as_aligned(offsets[queries])
    return own.as_strided(own.shape, (1,)).view(torch.int32), offsets.itemsize // 4


@T.macro
def _offset_of(offsets: Buffer, words: Scalar, query: Scalar) -> Scalar:
    """One that int32 can't hold becomes its largest value, which skips every index just as well."""
    offset = T.alloc_var("int32", init=0)
    if words > 0:
        low, high = (
            materialize(offsets[query * words]),
            materialize(offsets[(query + 1) * words - 1]),
        )
        offset = T.Select(T.Or(words == 1, high == low >> 31), low, _INT32_MAX)
    return offset


@T.macro
def _compact(
    indices: Buffer,
    stage: Scalar,
    picks: Scalar,
    offset: Scalar,
    limit: Scalar,
    kept: Buffer,
    as_columns: bool = False,
) -> Vector:
    """Keep the slots below `limit`, and count them. A negative sum wraps to beyond any cache."""
    count, ones = S.alloc_var("int32"), S.vdup(1, "int32")
    count = S.vdup(0, "int32")
    for i in hardware_loop(T.ceildiv(picks, LANES)):
        index = S.vld(indices[stage, i * LANES])
        slot = as_type(S.vadds(index, offset), "uint32")
        is_named = S.vcmps(index, 0, S.update_mask(picks - i * LANES), "ge")
        exists = S.vcmps(slot, limit, is_named, "lt")
        value = as_type(S.vci(i * LANES, "int32"), "uint32") if as_columns else slot
        S.vscatter(value, kept[0], as_type(S.vadd(count, S.vusqz(exists)), "uint32"), exists)
        count = S.vadd(count, lane_sum(ones, exists))
    return count


@T.macro
def _pairs(kept: Buffer, first: Scalar, last: Vector) -> list[Vector]:
    """The two members of each pair of neighbours, from the pair `first` on."""
    even = S.vshls(S.vci(first, "int32"), 1)
    return [
        S.vgather2(kept[0], as_type(S.vmin(position, last), "uint32"))
        for position in (even, S.vadds(even, 1))
    ]


@T.macro
def _store_pairs(out: Buffer, stage: Scalar, turn: Scalar, first: Vector, second: Vector) -> None:
    low, high = S.vintlv(first, second)
    S.vsts(out[stage, 2 * turn * LANES], low)
    S.vsts(out[stage, (2 * turn + 1) * LANES], high)


def _last(lengths: Buffer, stage: Scalar) -> Vector:
    return S.vmaxs(S.vadds(S.vld(lengths[stage, 0], "BRC_B32"), -1), 0)


@T.macro
def _place_of(slot: Vector, divider: tuple[Vector, Vector], step: Scalar, gap: Scalar) -> Vector:
    factor, shift = divider
    _, high = S.vmull(S.vshls(slot, 1), factor)
    return S.vadd(S.vmuls(slot, step), S.vmuls(S.vshr(high, shift), gap))


@functools.cache
def lists_program(capacity: int, cores: int) -> Program:
    """For lists of up to `capacity` indices.

    `places` has a part for the keys, and one for their RoPE values if those lie in another tensor.
    The offsets come as words, of which `words_per_offset` make one. With 0 there are none.
    """
    queries, picks, parts, width, size = T.dynamic("queries, picks, parts, width, size")
    pitch = T.dynamic("pitch")

    @T.prim_func
    def compact_lists(
        places: T.Tensor((queries, parts, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        columns: T.StridedTensor((queries, width), (pitch, 1), "uint32"),
        has_columns: T.int32,
        indices: T.Tensor((queries, picks), "int32"),
        offsets: T.Tensor((size,), "int32"),
        words_per_offset: T.int32,
        slot_count: T.uint32,
        page_factor: T.uint32,
        page_shift: T.int32,
        step: T.uint32,
        gap: T.uint32,
        rope_step: T.uint32,
        rope_gap: T.uint32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            indices_ub = T.alloc_shared((_STAGES, capacity), "int32")
            slots_ub = T.alloc_shared((capacity,), "uint32")
            columns_ub = T.alloc_shared((capacity,), "uint32")
            places_ub = T.alloc_shared((_STAGES, capacity), "uint32")
            length_ub = T.alloc_shared((_STAGES, 8), "int32")

            for turn in T.serial(share(queries, core, cores)):
                query, stage = materialize(turn * cores + core), turn % _STAGES
                with on_pipe("MTE2", _INDICES + stage):
                    T.copy(indices[query, :], indices_ub[stage, :picks])
                offset = _offset_of(offsets, words_per_offset, query)
                with on_pipe("V", _INDICES + stage, _LENGTH + stage), T.SimdVF():
                    count = _compact(indices_ub, stage, picks, offset, slot_count, slots_ub)
                    S.vsts(length_ub[stage, 0], count, dist="ONEPT_B32")
                with on_pipe("MTE3", _LENGTH + stage):
                    own = slice(query, query + 1)
                    T.copy(length_ub[stage, :1], lengths[own], l2_cache_ctrl=KEEP_IN_L2)

                for part in T.serial(parts):
                    out_stage = (turn + part) % _STAGES
                    own_step = materialize(T.Select(part == 0, step, rope_step))
                    own_gap = materialize(T.Select(part == 0, gap, rope_gap))
                    with on_pipe("V", _PLACES + out_stage), T.SimdVF():
                        last = _last(length_ub, stage)
                        divider = S.vdup(page_factor, "uint32"), S.vdup(page_shift - 31, "int32")
                        for i in hardware_loop(width // (2 * LANES)):
                            # One copy fetches two keys, unless the second lies before the first.
                            a, b = _pairs(slots_ub, i * LANES, last)
                            pair = S.vmin(a, b), S.vmax(a, b)
                            first, second = (_place_of(x, divider, own_step, own_gap) for x in pair)
                            _store_pairs(places_ub, out_stage, i, first, second)
                    with on_pipe("MTE3", _PLACES + out_stage):
                        T.copy(
                            places_ub[out_stage, :width],
                            places[query, part, :],
                            l2_cache_ctrl=KEEP_IN_L2,
                        )

                if has_columns != 0:
                    last_stage = (turn + parts) % _STAGES
                    with on_pipe("V", _INDICES + stage, _PLACES + last_stage), T.SimdVF():
                        _compact(indices_ub, stage, picks, offset, slot_count, columns_ub, True)
                        S.mem_bar("VST_VLD")
                        last = _last(length_ub, stage)
                        for i in hardware_loop(width // (2 * LANES)):
                            swapped = S.vcmp(*_pairs(slots_ub, i * LANES, last), op="gt")
                            a, b = _pairs(columns_ub, i * LANES, last)
                            pair = S.vsel(b, a, swapped), S.vsel(a, b, swapped)
                            _store_pairs(places_ub, last_stage, i, *pair)
                    with on_pipe("MTE3", _PLACES + last_stage):
                        T.copy(
                            places_ub[last_stage, :width],
                            columns[query, :],
                            l2_cache_ctrl=KEEP_IN_L2,
                        )

    return compact_lists
