"""Walks a list of a cache's slots or pages, so that no two copies write the same bytes.

Each core takes a stretch of the list. Of entries that name the same place, only the first writes.
"""

from typing import Protocol

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._sizes import chunks

from .dialect import LANES, Buffer, Scalar, as_type, hardware_loop, materialize, on_pipe

# Of a launch. A core holds them all in UB, and searches them once for each run or page.
MAX_ENTRIES = 8192

_LIST, _GAP = 30, 31  # the last two mutexes; the others are the writer's


def launches(entries: int) -> list[slice]:
    """The parts of a list that one launch each takes."""
    return [slice(first, first + count) for first, count in chunks(entries, MAX_ENTRIES)]


class Writer(Protocol):
    """A `turn` counts the calls of `fetch`, each of which `write` may follow."""

    def fetch(self, turn: Scalar, first: Scalar, count: Scalar) -> None:
        """Start to load the rows of `count` entries."""

    def write(self, turn: Scalar, page: Scalar, offset: Scalar, count: Scalar) -> None:
        """Write the first `count` of them to consecutive slots."""


class PageWriter(Protocol):
    def fetch(self, turn: Scalar, page: Scalar) -> None: ...

    def write(self, turn: Scalar, page: Scalar) -> None: ...


@T.macro
def _abandon_fetch() -> None:
    """No other pipe takes its buffer in between, and a mutex doesn't order one pipe's copies."""
    T.ascend_pipe_barrier("PIPE_MTE2")


class SlotList:
    """`entries` are int32 or int64, and hold anything. The cache has at most 2^31 slots."""

    def __init__(self, entries: Buffer, core: Scalar, cores: int) -> None:
        self.entries, self.is_wide = entries, entries.dtype == "int64"
        stretch = T.ceildiv(entries.shape[0], cores)
        self.first = materialize(core * stretch)
        self.end = materialize(T.min(self.first + stretch, entries.shape[0]))
        self.held = T.alloc_shared((MAX_ENTRIES,), entries.dtype)
        self.words = T.view(self.held, (MAX_ENTRIES * (1 + self.is_wide),), "uint32")
        self.gap = T.alloc_shared((8,), "int32")

    @inline
    def for_each_run(self, pages: Scalar, page_size: Scalar, most: int, writer: Writer) -> None:
        """A run is up to `most` entries that name consecutive slots of one page."""
        entry, count = T.alloc_var("int32", init=self.first), T.alloc_var("int32")
        turn = T.alloc_var("int32", init=0)
        self._hold()
        while entry < self.end:
            named = materialize(self._at(entry))
            count = 1
            if named >= 0 and named < T.cast(pages, "int64") * page_size:
                slot = T.cast(named, "int32")
                page = materialize(T.truncdiv(slot, page_size))
                offset = materialize(slot - page * page_size)
                room = materialize(T.min(T.min(most, self.end - entry), page_size - offset))
                while count < room and self._at(entry + count) == named + count:
                    count = count + 1
                writer.fetch(turn, entry, count)
                count = self._unnamed(slot, count, entry)
                if count > 0:
                    writer.write(turn, page, offset, count)
                else:
                    _abandon_fetch()
                turn = turn + 1
            entry = entry + T.max(count, 1)

    @inline
    def for_each_page(self, pages: Scalar, per_page: Scalar, writer: PageWriter) -> None:
        """Each page has `per_page` consecutive numbers: its slots, or 1 in a list of pages."""
        start = T.alloc_var("int32", init=-per_page)  # the first number of the last page found
        turn = T.alloc_var("int32", init=0)
        self._hold()
        for entry in T.serial(self.first, self.end):
            named = materialize(self._at(entry))
            is_new = named < start or named >= T.cast(start, "int64") + per_page
            if is_new and named >= 0 and named < T.cast(pages, "int64") * per_page:
                page = materialize(T.truncdiv(T.cast(named, "int32"), per_page))
                start = page * per_page
                writer.fetch(turn, page)
                unnamed = self._unnamed(start, per_page, entry)
                if unnamed == per_page:
                    writer.write(turn, page)
                else:
                    _abandon_fetch()
                turn = turn + 1

    def _at(self, entry: Scalar) -> Scalar:
        """TileLang guards the load, so it may look one past the end."""
        return T.cast(self.entries[entry], "int64")

    @inline
    def _hold(self) -> None:
        if self.first < self.end:
            with on_pipe("MTE2", _LIST):
                T.copy(self.entries[: self.end], self.held[: self.end])

    @inline
    def _unnamed(self, start: Scalar, count: Scalar, earlier: Scalar) -> Scalar:
        """Of `count` numbers from `start`, how many lead up to one that an earlier entry names."""
        # Without a sign, the distance to a smaller or a negative entry is at least 2^31 - start.
        origin, farthest = (
            materialize(T.cast(start, "uint32")),
            materialize(T.cast(count, "uint32")),
        )
        with on_pipe("V", _LIST, _GAP), T.SimdVF():
            nearest = S.alloc_var("uint32")
            origins = S.vdup(origin, "uint32")
            nearest = S.vdup(farthest, "uint32")
            for i in hardware_loop(T.ceildiv(earlier, LANES)):
                listed = S.update_mask(earlier - i * LANES)
                if self.is_wide:
                    numbers, high = S.vld2(self.words[2 * i * LANES], "DINTLV_B32")
                    counted = S.vcmps(high, T.uint32(0), listed, "eq")
                else:
                    numbers, counted = S.vld(self.words[i * LANES]), listed
                nearest = S.vmin(nearest, S.vsub(numbers, origins), counted, "MODE_MERGING")
            S.vsts(self.gap[0], as_type(S.vcmin(nearest), "int32"), dist="ONEPT_B32")
        with on_pipe("S", _GAP):
            gap = materialize(self.gap[0])
        return gap
