"""Walks a list of a paged cache's slots or pages, for the kernels that write to the cache.

Each core takes a contiguous share of the list. Two cores must not write the same bytes, so where
entries name the same slot or page, only the first of them writes. A core finds such duplicates by
searching all the entries before its current one, while that entry's data is being loaded.
"""

from typing import Protocol

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._sizes import chunks

from .dialect import LANES, Buffer, Scalar, as_type, hardware_loop, materialize, on_pipe

# The most in one launch. A core holds them in UB, and searches them once for each range or page.
MAX_ENTRIES = 8192

_LIST, _DISTANCE = 30, 31  # the last two mutexes; the others are the writer's


def launches(entries: int) -> list[slice]:
    """Cut a list of so many entries into the slices that one launch each takes."""
    return [slice(first, first + count) for first, count in chunks(entries, MAX_ENTRIES)]


class Writer(Protocol):
    """What `for_each_range` drives. `turn` counts the calls of `fetch`.

    A `write` follows each `fetch`, unless the first slot turns out to be a duplicate.
    """

    def fetch(self, turn: Scalar, first: Scalar, count: Scalar) -> None:
        """Start to load the rows of `count` entries, from the entry `first` on."""

    def write(self, turn: Scalar, page: Scalar, offset: Scalar, count: Scalar) -> None:
        """Write the first `count` of those rows to consecutive slots, from `offset` in `page`."""


class PageWriter(Protocol):
    """The same for `for_each_page`."""

    def fetch(self, turn: Scalar, page: Scalar) -> None: ...

    def write(self, turn: Scalar, page: Scalar) -> None: ...


@T.macro
def _abandon_fetch() -> None:
    """Wait for a fetch that no `write` follows, so that a later one can't overtake it.

    Normally the pipe that consumes the buffer stands between two fetches into it. A mutex alone
    does not order two copies on the same pipe.
    """
    T.ascend_pipe_barrier("PIPE_MTE2")


class SlotList:
    """One core's share of `entries`, which are int32 or int64.

    An entry outside the cache is skipped. The cache has at most 2^31 slots.
    """

    def __init__(self, entries: Buffer, core: Scalar, cores: int) -> None:
        self.entries, self.is_int64 = entries, entries.dtype == "int64"
        per_core = T.ceildiv(entries.shape[0], cores)
        self.first = materialize(core * per_core)
        self.end = materialize(T.min(self.first + per_core, entries.shape[0]))
        self.entries_ub = T.alloc_shared((MAX_ENTRIES,), entries.dtype)
        self.words = T.view(self.entries_ub, (MAX_ENTRIES * (1 + self.is_int64),), "uint32")
        self.distance = T.alloc_shared((8,), "int32")

    @inline
    def for_each_range(self, pages: Scalar, page_size: Scalar, most: int, writer: Writer) -> None:
        """A range is up to `most` adjacent entries that name consecutive slots of one page."""
        entry, count = T.alloc_var("int32", init=self.first), T.alloc_var("int32")
        turn = T.alloc_var("int32", init=0)
        self._load_entries()
        while entry < self.end:
            number = materialize(self._at(entry))
            count = 1
            if number >= 0 and number < T.cast(pages, "int64") * page_size:
                slot = T.cast(number, "int32")
                page = materialize(T.truncdiv(slot, page_size))
                offset = materialize(slot - page * page_size)
                capacity = materialize(T.min(T.min(most, self.end - entry), page_size - offset))
                while count < capacity and self._at(entry + count) == number + count:
                    count = count + 1
                writer.fetch(turn, entry, count)
                count = self._count_unique(slot, count, entry)
                if count > 0:
                    writer.write(turn, page, offset, count)
                else:
                    _abandon_fetch()
                turn = turn + 1
            entry = entry + T.max(count, 1)

    @inline
    def for_each_page(self, pages: Scalar, span: Scalar, writer: PageWriter) -> None:
        """Each page has `span` consecutive numbers: its slots, or 1 in a list of pages."""
        start = T.alloc_var("int32", init=-span)  # the first number of the last page found
        turn = T.alloc_var("int32", init=0)
        self._load_entries()
        for entry in T.serial(self.first, self.end):
            number = materialize(self._at(entry))
            is_new = number < start or number >= T.cast(start, "int64") + span
            if is_new and number >= 0 and number < T.cast(pages, "int64") * span:
                page = materialize(T.truncdiv(T.cast(number, "int32"), span))
                start = page * span
                writer.fetch(turn, page)
                unique = self._count_unique(start, span, entry)
                if unique == span:
                    writer.write(turn, page)
                else:
                    _abandon_fetch()
                turn = turn + 1

    def _at(self, entry: Scalar) -> Scalar:
        """TileLang guards the load, so a caller may look one entry past the end."""
        return T.cast(self.entries[entry], "int64")

    @inline
    def _load_entries(self) -> None:
        if self.first < self.end:
            with on_pipe("MTE2", _LIST):
                T.copy(self.entries[: self.end], self.entries_ub[: self.end])

    @inline
    def _count_unique(self, start: Scalar, span: Scalar, earlier: Scalar) -> Scalar:
        """How many of the `span` numbers from `start` on come before the first duplicate.

        A duplicate is a number that one of the first `earlier` entries names.
        """
        # Unsigned, the distance to a smaller or a negative entry is at least 2^31 - start.
        origin, farthest = (
            materialize(T.cast(start, "uint32")),
            materialize(T.cast(span, "uint32")),
        )
        with on_pipe("V", _LIST, _DISTANCE), T.SimdVF():
            nearest = S.alloc_var("uint32")
            origins = S.vdup(origin, "uint32")
            nearest = S.vdup(farthest, "uint32")
            for i in hardware_loop(T.ceildiv(earlier, LANES)):
                listed = S.update_mask(earlier - i * LANES)
                if self.is_int64:
                    numbers, high = S.vld2(self.words[2 * i * LANES], "DINTLV_B32")
                    counted = S.vcmps(high, T.uint32(0), listed, "eq")
                else:
                    numbers, counted = S.vld(self.words[i * LANES]), listed
                nearest = S.vsel(S.vmin(nearest, S.vsub(numbers, origins)), nearest, counted)
            S.vsts(self.distance[0], as_type(S.vcmin(nearest), "int32"), dist="ONEPT_B32")
        with on_pipe("S", _DISTANCE):
            distance = materialize(self.distance[0])
        return distance
