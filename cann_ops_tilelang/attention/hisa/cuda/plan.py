"""Cuts a call into chunks of rows whose workspace is bounded, and sizes that workspace."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from cann_ops_tilelang._cuda import is_data_centre
from cann_ops_tilelang._cuda.workspace import Part, Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.widening import Widths

# The query-major scorer takes keys, or pooled keys, in tiles of this many.
TILE = 128
# Heads in one step of a scorer: one query of 64 heads, or several smaller ones.
STEP_HEADS = 64
# The radix selections load a row's scores in spans of this many, without looking for their end.
SCORE_SPAN = 512

# The sizes of `row_table`. A warp holds a figure of each band.
BLOCK_STAGE, TOKEN_STAGE = 0, 1
ROW_FIELDS, STAGE_FIELDS = 5, 7
TABLE_LINES = ROW_FIELDS + 2 * STAGE_FIELDS
BAND_ROWS, MAX_BANDS = 512, 32

# The sizes of `work_queue`.
MAX_PIECE_ROWS = 64
# Atomics on one 32-byte sector take turns, so each of the queue's counters has its own.
COUNTER_STRIDE = 8
# The ticket counter and the piece counter, the busiest, have a cache line each.
COUNTER_HEADER = 64

# The sizes of `long_rows`. Some CTAs on an SM read their rows while another searches.
SIFTING_CTAS_PER_SM = 3
# To sift this many lists' worth of a row alone takes no longer than to join its parts' lists.
UNSHARED_STEPS = 4
PART_HEADER = 32
_MOST_PARTS = 32

_MOST_ROWS = BAND_ROWS * MAX_BANDS
# Keeps the cost of a chunk's runs within 32 bits.
_MOST_TILES = 2**29
_WORKSPACE_BYTES = 240 * 2**20


def most_run_rows(heads: int, arch: str) -> int:
    """As many as have room in shared memory, and at most a warp of `plan_rows`."""
    return min((16 if is_data_centre(arch) else 8) * STEP_HEADS // heads, 32)


def list_room(count: int) -> int:
    """The entries in the sieve's list. One that has been cut to `count` has room to go on."""
    return 8192 if count <= 6144 else 9216


class Schedule(NamedTuple):
    """Choices that change the speed and never the result. None needs a kernel of its own."""

    # The rest of the promised 256 MiB is for the pooled keys.
    chunk_mib: int = 224
    # A group's queries, 8 MiB at most, stay in L2 while every block reads them.
    group_rows: int = 1024
    piece_rows: int = MAX_PIECE_ROWS
    # With fewer rows on the same keys, lists are too short to pay for loading their blocks.
    listed_rows: int = 256
    # Up to this many rows, the sieve is done sooner than the radix selections.
    sifted_rows: int = 256


class Sizes(NamedTuple):
    """A call's lengths. With pages, `keys` is what the table holds for one request."""

    rows: int
    keys: int
    offsets: int  # entries that cut the keys into sequences, or the rows into requests
    paged: bool


class Queue(NamedTuple):
    """The last arguments of `route` and `score_lists`."""

    group_rows: int
    piece_rows: int
    columns: int


@dataclass(frozen=True)
class Plan:
    # Each chunk's first row, its rows and its rounds. See `row_table.Rounds`.
    chunks: list[tuple[int, int, int]]
    room: int
    least_pitch: int
    run_rows: int
    drops_blocks: bool  # False if no row can
    drops_tokens: bool
    sifts: bool
    row_parts: int
    queue: Queue | None  # None if no row can be listed
    # The row table, boundaries, counters, slots, chosen blocks and scores; the pooled keys and their
    # factors; the copies of the keys and their factors; those of a chunk's queries and weights.
    workspace: Workspace


def make_plan(
    sizes: Sizes, widths: Widths, settings: Settings, schedule: Schedule, arch: str, sms: int
) -> Plan:
    budget = schedule.chunk_mib * 2**20
    budget = max(budget - bytes_of(*widths.key_copies(sizes.keys)), budget // 4)
    run_rows = most_run_rows(widths.heads, arch)
    if settings.block_topk is None:
        return _plan_exact(sizes, widths, settings, budget, run_rows, sms)

    blocks = ceil_div(sizes.keys, settings.block_size)
    kept = min(blocks, settings.block_topk)
    drops_blocks, drops_tokens = (
        blocks > kept,
        min(sizes.keys, settings.candidates) > settings.topk_tokens,
    )
    # Token scores take the place of block scores, which are dead by then.
    width = SCORE_SPAN * ceil_div(max(kept * settings.block_size, blocks), SCORE_SPAN)
    row_bytes = 4 * (width + settings.block_topk + TABLE_LINES) + bytes_of(*widths.query_copies(1))

    listed = drops_blocks and drops_tokens and sizes.rows >= schedule.listed_rows
    lists = _Lists(sizes, blocks, kept, schedule) if listed else None

    def group_bytes(rows: int) -> int:
        return rows * row_bytes + (bytes_of(*lists.parts(1, rows)) if lists else 0)

    # A warp routes 32 rows of one group, and no run crosses a multiple of 32.
    group_rows = min(schedule.group_rows, 32 * ceil_div(sizes.rows, 32))
    while group_rows > 32 and group_bytes(group_rows) > budget:
        group_rows -= 32
    fitting_groups = min(budget // group_bytes(group_rows), _MOST_ROWS // group_rows)
    groups = even_share(ceil_div(sizes.rows, group_rows), max(fitting_groups, 1))
    chunk_rows = groups * group_rows

    whole_blocks = sizes.keys // settings.block_size if drops_blocks and not sizes.paged else 0
    return Plan(
        chunks=[(*chunk, 1) for chunk in chunks(sizes.rows, chunk_rows)],
        room=chunk_rows * width // TILE,
        least_pitch=width // TILE,
        run_rows=run_rows,
        drops_blocks=drops_blocks,
        drops_tokens=drops_tokens,
        sifts=sizes.rows <= schedule.sifted_rows,
        row_parts=1,
        queue=Queue(group_rows, schedule.piece_rows, lists.columns) if lists else None,
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            _part_lists(1, settings),
            *(lists.parts(groups, group_rows) if lists else _NO_LISTS),
            ((chunk_rows, settings.block_topk), torch.int32),
            ((chunk_rows, width), torch.float32),
            ((whole_blocks, widths.dim), torch.float8_e4m3fn) if whole_blocks else None,
            ((whole_blocks,), torch.float32) if whole_blocks else None,
        ),
    )


def _plan_exact(
    sizes: Sizes, widths: Widths, settings: Settings, budget: int, run_rows: int, sms: int
) -> Plan:
    tiles, copy_bytes = ceil_div(sizes.keys, TILE), bytes_of(*widths.query_copies(1))
    most_rows = min(_MOST_ROWS, _MOST_TILES // tiles, max(budget // 8 // max(copy_bytes, 1), 1))
    chunk_rows = even_share(sizes.rows, most_rows)
    room = max((budget - chunk_rows * copy_bytes) // (4 * TILE), tiles)
    while run_rows * tiles > room:
        run_rows //= 2
    room = min(room, tiles * run_rows * ceil_div(chunk_rows, run_rows))
    steps = ceil_div(sizes.keys, list_room(settings.topk_tokens))
    parts = max(min(steps, sms // sizes.rows, _MOST_PARTS), 1) if steps > UNSHARED_STEPS else 1
    lines = sizes.rows * parts if parts > 1 else 1
    round_rows = room // (tiles * run_rows) * run_rows
    return Plan(
        chunks=[
            (*chunk, ceil_div(chunk[1], round_rows)) for chunk in chunks(sizes.rows, chunk_rows)
        ],
        room=room,
        least_pitch=1,
        run_rows=run_rows,
        drops_blocks=False,
        drops_tokens=sizes.keys > settings.topk_tokens,
        sifts=True,
        row_parts=parts,
        queue=None,
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            _part_lists(lines, settings),
            ((1, lines * COUNTER_STRIDE), torch.int32),
            None,
            ((1, 1), torch.int32),
            ((room + 1, TILE), torch.float32),  # the sieve may read one tile more
            None,
            None,
        ),
    )


def _part_lists(lines: int, settings: Settings) -> Part:
    return (lines, PART_HEADER + 2 * list_room(settings.topk_tokens)), torch.int32


# A kernel takes no empty tensor.
_NO_LISTS = ((1, 1), torch.int32), None


class _Lists(NamedTuple):
    """The room that `work_queue` needs. `route` says how lists are numbered and placed."""

    sizes: Sizes
    blocks: int
    kept: int
    schedule: Schedule

    @property
    def columns(self) -> int:
        return self.blocks + (0 if self.sizes.paged else self.sizes.offsets)

    def parts(self, groups: int, rows: int) -> tuple[Part, Part]:
        """The counters and the slots. Any row may land in every list, which may end in a short piece."""
        requests = min(self.sizes.offsets, ceil_div(rows, self.schedule.listed_rows) + 1)
        lists = self.columns * (requests if self.sizes.paged else 1)
        pieces = rows * ceil_div(self.kept, self.schedule.piece_rows) + lists
        return (
            ((groups, COUNTER_HEADER + lists * COUNTER_STRIDE), torch.int32),
            ((groups, rows * self.columns + pieces), torch.int32),
        )


def _workspace(sizes: Sizes, widths: Widths, chunk_rows: int, *parts: Part | None) -> Workspace:
    return Workspace(
        ((TABLE_LINES, BAND_ROWS * ceil_div(chunk_rows, BAND_ROWS)), torch.int32),
        ((1 if sizes.paged else max(sizes.offsets, 1),), torch.int32),
        *parts,
        *widths.key_copies(sizes.keys),
        *widths.query_copies(chunk_rows),
        limit=_WORKSPACE_BYTES,
    )
