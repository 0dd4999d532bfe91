"""The stages that follow the plan, and their workspace, for keys in a buffer or in pages.

Rows are planned a batch at a time, and scored a chunk at a time. Only shapes decide what is
launched: whatever depends on a window is in a kernel.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip
from cann_ops_tilelang._ascend.dialect import LANES
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang.attention.hisa.contract import MAX_KEYS, Settings
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

from .contest import CAPACITY
from .plan import FIELDS, BlockSize
from .tiles import TILE, spread_for

MAX_BATCH = 8192  # rows; bounds the plan, and the kept blocks when the scores are narrow

# The exact mode's scores are as wide as the longest row could be, and most rows are much shorter.
# So it takes more rows than would surely stay in L2, if that gives each core a few to select from.
_EXACT_ROWS_PER_CORE, _EXACT_SCORE_BYTES = 4, 160 << 20

_FEW_ROWS_PER_CORE = 2  # with more, a long row is not worth spreading over cores to select from


class Sizes(NamedTuple):
    rows: int
    longest: int  # the most keys that a row may see
    keys: int  # the most that all rows together may see
    batch: int


def widths_of(q: Tensor, weights: Tensor) -> Widths:
    """The cube takes keys of any D as they are."""
    _, heads, dim = q.shape
    widths = Widths.of(heads, dim, torch.float32, weights.dtype)
    return widths._replace(dim=dim, q=widths.heads > heads, k=False)


class Stages:
    def __init__(
        self, chip: Chip, kernels: SimpleNamespace, settings: Settings, widths: Widths, sizes: Sizes
    ) -> None:
        self._kernels, self._cores, self._rows = kernels, chip.cube_cores, sizes.rows
        block_size, block_topk, self._topk = settings
        self._block = BlockSize(block_size, block_size.bit_length() - 1)
        self.limits = *self._block, block_topk or MAX_KEYS, self._topk

        blocks, slots = ceil_div(sizes.longest, block_size), min(sizes.longest, settings.candidates)
        self.may_drop_blocks = block_topk is not None and blocks > block_topk
        self._may_drop_keys = slots > self._topk
        # Token scores take the place of block scores, which are dead by then.
        width = TILE * ceil_div(max(blocks, slots), TILE)
        chunk = _chunk_rows(chip, width, widths, sizes.keys, block_topk)
        self._batch = min(sizes.batch, sizes.rows)
        self._chunk = chunk = min(chunk, self._batch)
        is_spread = slots > CAPACITY and chunk <= _FEW_ROWS_PER_CORE * chip.vector_cores
        self._most_parts = CAPACITY // self._topk if is_spread else 1

        self._scores = chip.empty((chunk, width), torch.float32)
        self._kept_blocks = chip.empty((chunk, block_topk or 1), torch.int32)
        self._plan = chip.empty((FIELDS * self._batch,), torch.int32)
        self._shortlists = chip.empty((chunk if is_spread else 1, 2, CAPACITY), torch.int32)
        self._q_copy, self._weights_copy = (
            None if copy is None else chip.empty(*copy) for copy in widths.query_copies(chunk)
        )

    def batches(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows of each, and the plan to fill for them."""
        for first, rows in chunks(self._rows, self._batch):
            yield slice(first, first + rows), self._plan[: FIELDS * rows].view(FIELDS, rows)

    def run(
        self,
        out: Tensor,
        q: Tensor,
        weights: Tensor,
        batch_plan: Tensor,
        keys: tuple[Tensor, ...],
        means: tuple[Tensor, ...],
        to_slots: tuple[Tensor | int, ...] = (),
    ) -> None:
        """For one batch. The tuples are the last arguments of the scorers and of the selection."""
        kernels, lists = self._kernels, (self._shortlists, self._most_parts)
        for first, rows in chunks(len(out), self._chunk):
            part = slice(first, first + rows)
            scores, kept, plan = self._scores[:rows], self._kept_blocks[:rows], batch_plan[:, part]
            wide_q = widen(q[part], self._q_copy).flatten(0, 1)
            queries = widen(weights[part], self._weights_copy), wide_q
            spread = spread_for(rows, self._cores)
            scoring = scores.view(rows, -1, LANES), *queries, plan, kept, spread

            if self.may_drop_blocks:
                kernels.score_blocks(*scoring, *means)
                kernels.choose_blocks(kept, scores, plan)
            if self._may_drop_keys:
                kernels.score_tokens(*scoring, *keys)
            if self._most_parts > 1:
                kernels.shortlist_tokens(*lists, scores, plan, self._topk)
            kernels.select_tokens(out[part], *lists, scores, plan, kept, *self._block, *to_slots)


def _chunk_rows(chip: Chip, width: int, widths: Widths, keys: int, block_topk: int | None) -> int:
    """As many as leave their scores in L2 from scoring to selection.

    The scores get at most half of L2, and must fit beside all that is read in between. Keys that
    would not fit in the other half stream through it. The output bypasses L2.
    """
    l2_bytes, score_bytes = chip.l2_bytes, 4 * width
    vector_bytes = widths.dim + 4  # a key and its scale, or a head and its weight
    row_bytes = score_bytes + widths.heads * vector_bytes + 4 * (FIELDS + (block_topk or 0))
    room = l2_bytes - min(keys * vector_bytes, l2_bytes // 2)
    rows = min(l2_bytes // 2 // score_bytes, room // row_bytes)
    if block_topk is None:
        wanted = _EXACT_ROWS_PER_CORE * chip.vector_cores
        rows = max(rows, min(wanted, _EXACT_SCORE_BYTES // score_bytes))
    # A power of two: chunks then hold whole groups or part of one, and divide among the cores.
    return 1 << max(rows, 1).bit_length() - 1
