"""Cuts a call into chunks of rows whose workspace is bounded, and sizes that workspace."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import HOPPER, is_data_centre
from cann_ops_tilelang._cuda.workspace import Part, Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.cuda import shapes
from cann_ops_tilelang.attention.hisa.cuda.shapes import (
    BAND_ROWS,
    COUNTER_HEADER,
    COUNTER_STRIDE,
    MAX_PIECE_ROWS,
    MAX_STRIPE_ROWS,
    SCORE_SPAN,
    SPARE_TILES,
    TABLE_LINES,
    TILE,
    UNSHARED_SLOTS,
    most_run_rows,
)
from cann_ops_tilelang.attention.hisa.widening import Widths

_MOST_ROWS = BAND_ROWS * shapes.MAX_BANDS
# Keeps the cost of a chunk's runs within 32 bits.
_MOST_TILES = 2**29
# More parts of a row would each sample it, and save little.
_MOST_PARTS, _FEWEST_PART_SLOTS = 20, 8192
# With more tiles of pooled keys, runs are long enough to hide their starts.
_MOST_STRIPED_TILES, _STRIPE_TEAMS_PER_SM = 16, 4
_WORKSPACE_BYTES = 240 * 2**20


class Schedule(NamedTuple):
    """Choices that change the speed and never the result. None needs a kernel of its own."""

    # The rest of the promised 256 MiB is for the pooled keys.
    chunk_mib: int = 224
    # A group's queries, 8 MiB at most, stay in L2 while every block reads them.
    group_rows: int = 1024
    piece_rows: int = MAX_PIECE_ROWS
    # With fewer rows on the same keys, lists are too short to pay for loading their blocks.
    listed_rows: int = 256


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


class Scratch(NamedTuple):
    """A plan's workspace. Parts that the call does not need are None."""

    table: Tensor
    boundaries: Tensor
    part_lists: Tensor
    counters: Tensor
    slots: Any
    chosen: Tensor
    scores: Tensor
    pooled: Any
    pooled_scale: Any
    k_copy: Any
    scale_copy: Any
    q_copy: Any
    weights_copy: Any


@dataclass(frozen=True)
class Plan:
    # Each chunk's first row, its rows and its rounds. See `row_table.Rounds`.
    chunks: list[tuple[int, int, int]]
    room: int
    least_pitch: int
    run_rows: int
    exact: bool
    drops_blocks: bool  # False if no row can
    drops_tokens: bool
    few_rows: bool  # each has an SM to itself
    decodes: bool  # the first scorer plans for itself
    stripe_rows: int  # 0 if the pooled keys are scored query-major
    row_parts: int
    queue: Queue | None  # None if no row can be listed
    workspace: Workspace[Scratch]


def make_plan(
    sizes: Sizes, widths: Widths, settings: Settings, schedule: Schedule, arch: str, sms: int
) -> Plan:
    budget = schedule.chunk_mib * 2**20
    budget = max(budget - bytes_of(*widths.key_copies(sizes.keys)), budget // 4)
    if settings.block_topk is None:
        return _plan_exact(sizes, widths, settings, budget, arch, sms)
    return _plan_blocks(sizes, widths, settings, schedule, budget, arch, sms)


def _plan_blocks(
    sizes: Sizes,
    widths: Widths,
    settings: Settings,
    schedule: Schedule,
    budget: int,
    arch: str,
    sms: int,
) -> Plan:
    """A row has at most `candidates` scores, so a chunk is one round."""
    assert settings.block_topk is not None
    blocks = ceil_div(sizes.keys, settings.block_size)
    kept = min(blocks, settings.block_topk)
    drops_blocks = blocks > kept
    drops_tokens = min(sizes.keys, settings.candidates) > settings.topk_tokens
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
        run_rows=most_run_rows(widths.heads, arch),
        exact=False,
        drops_blocks=drops_blocks,
        drops_tokens=drops_tokens,
        few_rows=sizes.rows <= sms,
        decodes=drops_blocks and not lists and _decodes(sizes, chunk_rows, arch),
        stripe_rows=_stripe_rows(min(sizes.rows, chunk_rows), whole_blocks, schedule, arch, sms),
        row_parts=1,
        queue=Queue(group_rows, schedule.piece_rows, lists.columns) if lists else None,
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            _part_lists(1, settings, arch),
            *(lists.parts(groups, group_rows) if lists else _NO_LISTS),
            # Two more rows hold the `SPARE_TILES`.
            ((chunk_rows + 2, settings.block_topk), torch.int32),
            ((chunk_rows + 2, width), torch.float32),
            ((whole_blocks, widths.dim), torch.float8_e4m3fn) if whole_blocks else None,
            ((whole_blocks,), torch.float32) if whole_blocks else None,
        ),
    )


def _plan_exact(
    sizes: Sizes, widths: Widths, settings: Settings, budget: int, arch: str, sms: int
) -> Plan:
    """Any row may see every key, so a chunk has as many rounds as that would take."""
    tiles, copy_bytes = ceil_div(sizes.keys, TILE), bytes_of(*widths.query_copies(1))
    most_rows = min(_MOST_ROWS, _MOST_TILES // tiles, max(budget // 8 // max(copy_bytes, 1), 1))
    chunk_rows = even_share(sizes.rows, most_rows)
    parts = min(sizes.keys // _FEWEST_PART_SLOTS, sms // sizes.rows, _MOST_PARTS)
    parts = max(parts, 1) if sizes.keys > UNSHARED_SLOTS else 1
    lines = sizes.rows * parts if parts > 1 else 1
    budget -= bytes_of(_part_lists(lines, settings, arch))
    room = max((budget - chunk_rows * copy_bytes) // (4 * TILE), tiles)
    run_rows = most_run_rows(widths.heads, arch)
    while run_rows * tiles > room:
        run_rows //= 2
    room = min(room, tiles * run_rows * ceil_div(chunk_rows, run_rows))
    round_rows = room // (tiles * run_rows) * run_rows
    return Plan(
        chunks=[
            (*chunk, ceil_div(chunk[1], round_rows)) for chunk in chunks(sizes.rows, chunk_rows)
        ],
        room=room,
        least_pitch=1,
        run_rows=run_rows,
        exact=True,
        drops_blocks=False,
        drops_tokens=sizes.keys > settings.topk_tokens,
        few_rows=sizes.rows <= sms,
        decodes=_decodes(sizes, chunk_rows, arch),
        stripe_rows=0,
        row_parts=parts,
        queue=None,
        workspace=_workspace(
            sizes,
            widths,
            chunk_rows,
            _part_lists(lines, settings, arch),
            ((1, lines * COUNTER_STRIDE), torch.int32),
            None,
            ((1, 1), torch.int32),
            ((room + SPARE_TILES, TILE), torch.float32),
            None,
            None,
        ),
    )


def _decodes(sizes: Sizes, chunk_rows: int, arch: str) -> bool:
    return sizes.paged and is_data_centre(arch) and sizes.rows <= min(chunk_rows, BAND_ROWS)


def _stripe_rows(rows: int, pooled_keys: int, schedule: Schedule, arch: str, sms: int) -> int:
    """So many that the tasks of a chunk go round all teams a whole number of times."""
    tiles = ceil_div(pooled_keys, TILE)
    if arch != HOPPER or rows < schedule.listed_rows or not 0 < tiles <= _MOST_STRIPED_TILES:
        return 0
    stripes = max(_STRIPE_TEAMS_PER_SM * sms // tiles, 1)
    return ceil_div(even_share(rows, stripes * MAX_STRIPE_ROWS), stripes)


def _part_lists(lines: int, settings: Settings, arch: str) -> Part:
    return (lines, shapes.part_list_words(settings.topk_tokens, arch)), torch.int32


# A kernel takes no empty tensor.
_NO_LISTS = ((1, COUNTER_STRIDE), torch.int32), None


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
        """Counters and slots. Any row may land in every list, which may end in a short piece."""
        requests = min(self.sizes.offsets, ceil_div(rows, self.schedule.listed_rows) + 1)
        lists = self.columns * (requests if self.sizes.paged else 1)
        pieces = rows * ceil_div(self.kept, self.schedule.piece_rows) + lists
        return (
            ((groups, COUNTER_HEADER + lists * COUNTER_STRIDE), torch.int32),
            ((groups, rows * self.columns + pieces), torch.int32),
        )


def _workspace(sizes: Sizes, widths: Widths, chunk_rows: int, *parts: Part | None) -> Workspace:
    every: Any = (
        ((TABLE_LINES, BAND_ROWS * ceil_div(chunk_rows, BAND_ROWS)), torch.int32),
        ((1 if sizes.paged else max(sizes.offsets, 1),), torch.int32),
        *parts,
        *widths.key_copies(sizes.keys),
        *widths.query_copies(chunk_rows),
    )
    named = dict(zip(Scratch._fields, every, strict=True))
    return Workspace(Scratch, limit=_WORKSPACE_BYTES, **named)
