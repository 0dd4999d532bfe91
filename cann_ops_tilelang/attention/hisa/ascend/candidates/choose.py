"""Chooses the candidates of each long row, and notes what it takes to score them.

    positions[row] = those of the window's best candidate_topk ranks, in ascending order
    slots[row]     = where their keys lie
    scales[row]    = their k_scale

Each row is one multi-pass radix select on one vector core. To copy a candidate's scale by itself
would cost as much as its key. So all the window's scales stream past beside the last pass, whose
time is the vector unit's:

    ranks    GM -MTE2-> UB -V: filter-> offsets -+
    k_scale  GM -MTE2-> UB ----------------------+-V: gather-> UB -MTE3-> GM
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import (
    KEEP_IN_L2,
    LANES,
    Buffer,
    Scalar,
    Vector,
    as_type,
    hardware_loop,
    materialize,
    on_pipe,
    schedule_by_hand,
    share,
)
from cann_ops_tilelang._ascend.topk.multipass import (
    FIRST_FREE_MUTEX,
    OFFSETS,
    SEGMENT,
    STAGES,
    MultipassTopK,
    Row,
)
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.hisa.ascend.loaders import ScaleLoader
from cann_ops_tilelang.attention.hisa.ascend.plan import (
    COLUMNS_TO_ESTIMATE,
    FIRST_ESTIMATE,
    ORIGIN,
    plan_type,
)
from cann_ops_tilelang.attention.hisa.ascend.tiles import Contiguous, Storage

from .estimate import ranks_type

_LISTS, _SCALES = FIRST_FREE_MUTEX, FIRST_FREE_MUTEX + 1  # mutexes; the scales have one a stage


class Lists(NamedTuple):
    """Each has an entry for each candidate."""

    positions: Buffer
    slots: Buffer
    scales: Buffer


class SlotFinder(Protocol):
    """Says where the keys of a segment lie. It begins at the column `first` from `origin`."""

    def fetch(self, stage: Scalar, origin: Scalar, first: Scalar, count: Scalar) -> None:
        """Called on MTE2, under the mutex of the segment's scales."""

    def find(self, stage: Scalar, start: Scalar, offsets: Vector, listed: Vector) -> Vector:
        """Called in `T.SimdVF`, for the lanes in `listed`. `start` is `origin + first`."""


class _BufferSlots:
    """In a buffer, a key's slot is its index."""

    def fetch(self, stage: Scalar, origin: Scalar, first: Scalar, count: Scalar) -> None:
        pass

    def find(self, stage: Scalar, start: Scalar, offsets: Vector, listed: Vector) -> Vector:
        return S.vadds(offsets, start)


class _Chooser(ScaleLoader):
    def __init__(self, lists: Lists, storage: Storage, finder: SlotFinder) -> None:
        self.lists, self.storage, self.finder = lists, storage, finder
        super().__init__(STAGES, SEGMENT, _SCALES)
        self.topk = MultipassTopK(lists.positions.shape[1])
        self.lists_ub = Lists(*(T.alloc_shared((SEGMENT,), each.dtype) for each in lists))

    @inline
    def choose(self, row: Row, origin: Scalar) -> None:
        written = T.alloc_var("int32")
        written = 0
        self.topk.find_threshold(row)
        self._fetch(row, origin, 0)
        for segment in T.serial(row.segments):
            self.topk.filter(row, segment)
            if segment + 1 < row.segments:
                self._fetch(row, origin, segment + 1)
            count = self.topk.count()
            self._fill_lists(row, origin, segment, count)
            if count > 0:
                own = row.number, slice(written, written + count)
                with on_pipe("MTE3", _LISTS):
                    for i in (0, 1, 2):
                        T.copy(
                            self.lists_ub[i][:count], self.lists[i][own], l2_cache_ctrl=KEEP_IN_L2
                        )
            written = written + count

    @inline
    def _fetch(self, row: Row, origin: Scalar, segment: Scalar) -> None:
        stage, keys = (
            segment % STAGES,
            (origin, row.first + segment * SEGMENT, row.size_of(segment)),
        )
        self.topk.fetch(row, segment)
        with on_pipe("MTE2", _SCALES + stage):
            self.finder.fetch(stage, *keys)
            self.storage.read_span(self, segment, *keys)

    @inline
    def _fill_lists(self, row: Row, origin: Scalar, segment: Scalar, count: Scalar) -> None:
        stage, first = segment % STAGES, materialize(segment * SEGMENT)
        start, (positions, slots, scales) = materialize(origin + row.first + first), self.lists_ub
        with on_pipe("V", OFFSETS, _SCALES + stage, _LISTS), T.SimdVF():
            for i in hardware_loop(T.ceildiv(count, LANES)):
                offsets, listed = self.topk.offsets_at(i), S.update_mask(count - i * LANES)
                scale = S.vgather2(self.scale_ub[stage, 0], as_type(offsets, "uint32"), listed)
                S.vsts(positions[i * LANES], S.vadds(offsets, first))
                S.vsts(slots[i * LANES], self.finder.find(stage, start, offsets, listed))
                S.vsts(scales[i * LANES], scale)


@T.macro
def choose(
    lists: Lists,
    ranks: Buffer,
    plan: Buffer,
    storage: Storage,
    make_finder: Callable[[], SlotFinder],
    cores: int,
) -> None:
    """The whole body of a choosing kernel. The lists of short rows are left as they were."""
    schedule_by_hand()
    with T.Kernel(cores) as core:
        chooser = _Chooser(lists, storage, make_finder())
        for turn in T.serial(share(plan.shape[1], core, cores)):
            row = turn * cores + core
            end = materialize(plan[COLUMNS_TO_ESTIMATE, row])
            if end > 0:
                first = materialize(plan[FIRST_ESTIMATE, row])
                window = Row(ranks, row, first, materialize(end - first))
                chooser.choose(window, materialize(plan[ORIGIN, row]))


@functools.cache
def choose_candidates(dim: int, cores: int) -> Program:
    rows, keys, candidate_topk = T.dynamic("rows, keys, candidate_topk")

    @T.prim_func
    def hisa_choose_candidates(
        positions: T.Tensor((rows, candidate_topk), "int32"),
        slots: T.Tensor((rows, candidate_topk), "int32"),
        scales: T.Tensor((rows, candidate_topk), "float32"),
        ranks: ranks_type(rows),
        plan: plan_type(rows),
        k: T.Tensor((keys, dim), "float8_e4m3fn"),
        k_scale: T.Tensor((keys,), "float32"),
    ) -> None:
        lists = Lists(positions, slots, scales)
        choose(lists, ranks, plan, Contiguous(k, k_scale), _BufferSlots, cores)

    return hisa_choose_candidates
