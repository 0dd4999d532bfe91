"""The indexer's kernels from the plan on, and their workspace, for keys in a buffer or in pages.

    for each batch of rows:      plan, by the launcher
        for each chunk of it:    score_blocks -> choose_blocks      if a row may drop blocks
                                 those of `candidates/`             if a row may be long
                                 score the tokens                   if a row may drop keys
                                 select_splits                      if rows are few and long
                                 select the tokens

Only shapes decide what is launched. Whatever depends on a window is decided in a kernel.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip
from cann_ops_tilelang._ascend.dialect import LANES
from cann_ops_tilelang._ascend.topk.streaming import CAPACITY
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang.attention.hisa.contract import MAX_KEYS, Settings
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

from .plan import FIELDS, BlockSize, Counts
from .tiles import TILE, spread_for

MAX_BATCH = 8192  # rows; bounds the plan, and the kept blocks when the scores are narrow

# The exact mode's scores are as wide as the longest row could be, and most rows are much shorter.
# So it takes more rows than would surely stay in L2, if that gives each core a few to select from.
_EXACT_ROWS_PER_CORE, _EXACT_SCORE_BYTES = 4, 160 << 20

_FEW_ROWS_PER_CORE = 2  # with more rows, splitting a long one across the cores gains nothing


class Sizes(NamedTuple):
    rows: int
    longest: int  # the most keys that a row may see
    keys: int  # the most that all rows together may see
    batch: int  # the most rows to plan at once


class Means(NamedTuple):
    """The blocks' means, at the indices that the plan gives."""

    keys: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, chip: Chip, count: int, dim: int) -> "Means":
        keys = chip.empty((count, dim), torch.float8_e4m3fn)
        return cls(keys, chip.empty((count,), torch.float32))


class Chunk(NamedTuple):
    """The rows that are scored together, and their part of the workspace."""

    out: Tensor
    q: Tensor  # [rows * heads, D]
    weights: Tensor
    plan: Tensor
    kept_blocks: Tensor
    scores: Tensor
    score_lines: Tensor  # `scores` as the scorers write it, in lines of 64
    spread: int  # see `spread_for`
    partials: Tensor  # see `select_splits`
    max_splits: int
    block: BlockSize


class Candidates(NamedTuple):
    """A chunk's further workspace with `candidate_topk`. The positions are its `kept_blocks`."""

    summed: Tensor
    ranks: Tensor
    slots: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, chip: Chip, rows: int, dim: int, columns: int, count: int) -> "Candidates":
        return cls(
            summed=chip.empty((rows, dim), torch.float8_e4m3fn),
            ranks=chip.empty((rows, columns), torch.int16),
            slots=chip.empty((rows, count), torch.int32),
            scales=chip.empty((rows, count), torch.float32),
        )


class Keys(Protocol):
    """A launcher's keys. It launches the kernels that may depend on how they are stored."""

    def score_candidates(self, chunk: Chunk, candidates: Candidates) -> None:
        """From the summed queries on, up to the long rows' scores."""

    def score_tokens(self, chunk: Chunk) -> None: ...

    def select_tokens(self, chunk: Chunk) -> None: ...


def widths_of(q: Tensor, weights: Tensor) -> Widths:
    """The sizes that the kernels take. Only heads are padded, as the cube takes any D as it is."""
    _, heads, dim = q.shape
    widths = Widths.of(heads, dim, torch.float32, weights.dtype)
    return widths._replace(dim=dim, q=widths.heads > heads, k=False)


class Stages:
    """One call's workspace. `kernels` must include those of `programs.for_any_storage`."""

    def __init__(
        self, chip: Chip, kernels: Kernels, settings: Settings, widths: Widths, sizes: Sizes
    ) -> None:
        self.kernels, self._cores, self._rows = kernels, chip.cube_cores, sizes.rows
        block_size, block_topk, self._topk, candidate_topk = settings
        self.block = BlockSize(block_size, block_size.bit_length() - 1)

        blocks = ceil_div(sizes.longest, block_size)
        columns = min(sizes.longest, settings.max_kept_keys)
        candidates = estimates = 0  # of a row, if any may be long
        if candidate_topk is not None and sizes.longest > settings.exact_keys:
            columns = min(columns, settings.exact_keys + block_size - 1)
            candidates, estimates = candidate_topk, TILE * ceil_div(sizes.longest, TILE)
        self.may_drop_blocks = block_topk is not None and blocks > block_topk
        self._may_drop_keys = columns > self._topk
        # Token scores take the place of block scores, which are dead by then.
        width = TILE * ceil_div(max(blocks if self.may_drop_blocks else 0, columns), TILE)
        # An estimate takes half a word, and a candidate three: its position, slot and scale.
        words = width + estimates // 2 + 3 * candidates
        chunk = _chunk_rows(chip, words, widths, sizes.keys, block_topk)
        self.counts = Counts(block_topk or MAX_KEYS, self._topk, candidates or MAX_KEYS)
        self._batch = min(sizes.batch, sizes.rows)
        self._chunk = chunk = min(chunk, self._batch)
        is_split = columns > CAPACITY and chunk <= _FEW_ROWS_PER_CORE * chip.vector_cores
        self._max_splits = CAPACITY // self._topk if is_split else 1

        self._scores = chip.empty((chunk, width), torch.float32)
        self._kept_blocks = chip.empty((chunk, block_topk or candidates or 1), torch.int32)
        self._plan = chip.empty((FIELDS * self._batch,), torch.int32)
        self._partials = chip.empty((chunk if is_split else 1, 2, CAPACITY), torch.int32)
        self._q_copy, self._weights_copy = (
            None if copy is None else chip.empty(*copy) for copy in widths.query_copies(chunk)
        )
        self._candidates = None
        if candidates:
            self._candidates = Candidates.empty(chip, chunk, widths.dim, estimates, candidates)

    def batches(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows of each batch, and the plan that the launcher must fill for them."""
        for first, rows in chunks(self._rows, self._batch):
            yield slice(first, first + rows), self._plan[: FIELDS * rows].view(FIELDS, rows)

    def run(
        self, out: Tensor, q: Tensor, weights: Tensor, plan: Tensor, keys: Keys, means: Means | None
    ) -> None:
        """Launch the kernels for one planned batch. It has `means` if it `may_drop_blocks`."""
        for chunk in self._chunks(out, q, weights, plan):
            if means is not None:
                self._choose_blocks(chunk, means)
            if self._candidates is not None:
                own = Candidates(*(each[: len(chunk.out)] for each in self._candidates))
                self.kernels.sum_queries(summed=own.summed, weights=chunk.weights, q=chunk.q)
                keys.score_candidates(chunk, own)
            if self._may_drop_keys:
                keys.score_tokens(chunk)
            if chunk.max_splits > 1:
                self.kernels.select_splits(
                    partials=chunk.partials,
                    max_splits=chunk.max_splits,
                    scores=chunk.scores,
                    plan=chunk.plan,
                    topk_tokens=self._topk,
                )
            keys.select_tokens(chunk)

    def _chunks(self, out: Tensor, q: Tensor, weights: Tensor, plan: Tensor) -> Iterator[Chunk]:
        for first, rows in chunks(len(out), self._chunk):
            own, scores = slice(first, first + rows), self._scores[:rows]
            yield Chunk(
                out=out[own],
                q=widen(q[own], self._q_copy).flatten(0, 1),
                weights=widen(weights[own], self._weights_copy),
                plan=plan[:, own],
                kept_blocks=self._kept_blocks[:rows],
                scores=scores,
                score_lines=scores.view(rows, -1, LANES),
                spread=spread_for(rows, self._cores),
                partials=self._partials,
                max_splits=self._max_splits,
                block=self.block,
            )

    def _choose_blocks(self, chunk: Chunk, means: Means) -> None:
        self.kernels.score_blocks(
            scores=chunk.score_lines,
            weights=chunk.weights,
            q=chunk.q,
            plan=chunk.plan,
            kept_blocks=chunk.kept_blocks,
            spread=chunk.spread,
            k=means.keys,
            k_scale=means.scales,
        )
        self.kernels.choose_blocks(
            kept_blocks=chunk.kept_blocks, scores=chunk.scores, plan=chunk.plan
        )


def _chunk_rows(chip: Chip, width: int, widths: Widths, keys: int, block_topk: int | None) -> int:
    """The most rows whose scores, of `width` words each, stay in L2 from scoring to selection.

    The scores get at most half of L2, and must fit beside all that is read in between. Keys that
    would not fit in the other half stream through it. The output bypasses L2.
    """
    l2_bytes, score_bytes = chip.l2_bytes, 4 * width
    vector_bytes = widths.dim + 4  # a key and its scale, or a head and its weight
    row_bytes = score_bytes + widths.heads * vector_bytes + 4 * (FIELDS + (block_topk or 0))
    free_bytes = l2_bytes - min(keys * vector_bytes, l2_bytes // 2)
    rows = min(l2_bytes // 2 // score_bytes, free_bytes // row_bytes)
    if block_topk is None:
        wanted = _EXACT_ROWS_PER_CORE * chip.vector_cores
        rows = max(rows, min(wanted, _EXACT_SCORE_BYTES // score_bytes))
    # With a power of two, a chunk is whole row groups or part of one, and divides among the cores.
    return 1 << max(rows, 1).bit_length() - 1
