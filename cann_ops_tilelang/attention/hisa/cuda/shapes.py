"""The sizes and numbers on which the plan and the kernels must agree."""

from typing import NamedTuple

from cann_ops_tilelang._cuda import is_data_centre

# The query-major scorer takes keys, or pooled keys, in tiles of this many.
TILE = 128
# Heads in one step of a scorer: one query of 64 heads, or several smaller ones.
STEP_HEADS = 64
# `choose_blocks` and `select_tokens` load scores in spans of this many, and don't look for the end.
SCORE_SPAN = 512

# Of `row_table`. A warp holds a figure of each band.
BLOCK_STAGE, TOKEN_STAGE = 0, 1
ROW_FIELDS, STAGE_FIELDS = 5, 7
TABLE_LINES = ROW_FIELDS + 2 * STAGE_FIELDS
BAND_ROWS, MAX_BANDS = 256, 32

# What a kernel follows, which says how much it may do before that has ended. After the one that
# writes the table, nothing. After another kernel, it may read the table. After those that choose
# blocks, it may also score the rows that drop none.
AFTER_PLAN, AFTER_OTHER, AFTER_BLOCKS = range(3)

# Of `work_queue`.
MAX_PIECE_ROWS = 128
# Atomics on one 32-byte sector take turns, so each of the queue's counters has its own.
COUNTER_STRIDE = 8
# The ticket counter and the piece counter, the busiest, have a cache line each.
COUNTER_HEADER = 64

# Of `score_stripes`. With a warp's repeats, they must fit where a piece does.
MAX_STRIPE_ROWS = 64

# Of `long_rows`. A warp sifts a run of 32 scores for each lane at a time.
WARP_STEP = 32 * 32
# To sift this much of a row alone takes no longer than to join its parts' lists.
UNSHARED_SLOTS = 32_768
PART_HEADER = 32
# The search may load, and ignore, this much past the end of a row.
SPARE_TILES = 6


def most_run_rows(heads: int, arch: str) -> int:
    """As many as have room in shared memory, and at most a warp of `plan_rows`."""
    return min((16 if is_data_centre(arch) else 8) * STEP_HEADS // heads, 32)


class SieveShape(NamedTuple):
    threads: int
    room: int  # entries in the list

    @classmethod
    def of(cls, count: int, alone: bool, arch: str) -> "SieveShape":
        """Two small ones share an SM, so that one reads while the other searches.

        A few rows each get a large one, and so an SM `alone`: they are launched while the scorer
        runs, and would otherwise crowd onto the first SMs that it leaves.
        """
        overflows = count > 3072  # a small list, as over twice as many pass the bar
        if is_data_centre(arch):
            return cls(512, 16_384) if alone or overflows else cls(256, 8192)
        return cls(128, 9216) if overflows else cls(256, 8192)


def part_list_words(count: int, arch: str) -> int:
    """A header, scores and slots."""
    return PART_HEADER + 2 * SieveShape.of(count, True, arch).room
