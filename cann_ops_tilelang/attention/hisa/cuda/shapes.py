"""The sizes and numbers on which the plan and the kernels must agree."""

from cann_ops_tilelang._cuda import has_large_sms
from cann_ops_tilelang._cuda.topk.shapes import SPARE_COLUMNS

# The query-major scorer takes keys, or the means of blocks, in tiles of this many.
TILE = 128
# Heads in one step of a scorer: one query of 64 heads, or several smaller ones.
STEP_HEADS = 64
# `choose_blocks` and `select_tokens` load scores in spans of this many, and don't look for the end.
SCORE_SPAN = 512
# The streaming top-k may read this far past the last row of scores.
SPARE_TILES = SPARE_COLUMNS // TILE

# The shape of the table in `row_table`. A warp holds one value for each segment, so there are 32.
BLOCK_STAGE, TOKEN_STAGE = 0, 1
LONG_STAGE = BLOCK_STAGE  # where there are no blocks to score
ROW_FIELDS, STAGE_FIELDS = 5, 7
TABLE_LINES = ROW_FIELDS + 2 * STAGE_FIELDS
SEGMENT_ROWS, MAX_SEGMENTS = 256, 32

# With dependent launch, a kernel starts before the previous one has ended. Its parameter `after`
# says which kernel that is, and so what it may do before it calls `pdl_wait`.
AFTER_PLAN = 0  # the one that writes the row table: it may do nothing
AFTER_OTHER = 1  # any later one: it may read the table
AFTER_BLOCKS = 2  # one for the rows that drop blocks: it may also score the rows that drop none

# The most rows in a work item of `score.work_queue`.
MAX_ITEM_ROWS = 128
# Atomics on one 32-byte sector take turns, so each counter has a sector of its own.
COUNTER_STRIDE = 8
# The first counters are those of `long_rounds`. With `candidate_topk`, one for each row follows.
TICKET_COUNTERS = 2
# A queue's two busiest counters, of tickets and of work items, have a cache line each.
COUNTER_HEADER = 64

# The most rows in a stripe of `score.stripes`. With 32 rows of padding they must fit a work item.
MAX_STRIPE_ROWS = 64


def max_group_rows(heads: int, arch: str, halved: bool = False) -> int:
    """The queries of a row group must fit in shared memory, and one warp must plan all its rows.

    A scorer that stores estimates needs room for the summed queries, so its groups are `halved`.
    """
    steps = 16 if has_large_sms(arch) and not halved else 8
    return min(steps * STEP_HEADS // heads, 32)
