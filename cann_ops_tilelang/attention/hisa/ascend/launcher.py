"""Launch the stages. Only shapes decide what runs: whatever depends on a window is in a kernel."""

import torch
from torch import Tensor

from cann_ops_tilelang._arguments import dense
from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.dialect import LANES
from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.attention.hisa.widening import Widths, widen

from . import programs
from .plan import FIELDS
from .select_tokens import variant_for
from .tiles import TILE, cores_per_group

_MAX_CHUNK = 8192  # rows; bounds the plan and the kept blocks when the scores are narrow


def hisa_indexer(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    sequence_offsets: Tensor | None,
    block_size: int,
    block_topk: int | None,
    topk_tokens: int,
) -> None:
    if block_topk is None or sequence_offsets is not None:
        feature = "block_topk=None" if block_topk is None else "sequence_offsets"
        raise NotImplementedError(
            f"hisa_indexer has no Ascend kernels for {feature}: it runs on NVIDIA GPUs and the CPU"
        )
    settings = Settings(block_size, block_topk, topk_tokens)
    widths = Widths.of(q.shape[1], q.shape[2], k_scale.dtype, weights.dtype)
    all_rows, keys, heads, dim = q.shape[0], k.shape[0], widths.heads, widths.dim
    words = window_start.itemsize // 4, window_end.itemsize // 4
    chip = chip_of(q.device)
    kernels = chip.load(programs.indexer, heads, dim, block_size, variant_for(settings), words)
    if not all_rows or not keys:
        out.fill_(-1)
        return

    blocks, slots = ceil_div(keys, block_size), min(keys, settings.candidates)
    may_drop_blocks, may_drop_keys = blocks > block_topk, slots > topk_tokens
    # Token scores take the place of block scores, which are dead by then.
    width = TILE * ceil_div(max(blocks, slots), TILE)
    chunk = min(_chunk_rows(chip.l2_bytes, width, heads, dim, keys, block_topk), all_rows)
    all_scores = chip.empty((chunk, width), torch.float32)
    all_kept_blocks = chip.empty((chunk, block_topk), torch.int32)
    all_plan = chip.empty((FIELDS * chunk,), torch.int32)
    k_copy, scale_copy, q_copy, weights_copy = (
        None if copy is None else chip.empty(*copy)
        for copy in (*widths.key_copies(keys), *widths.query_copies(chunk))
    )
    k, k_scale = widen(k, k_copy), widen(k_scale.flatten(), scale_copy)
    window_start, window_end = dense(window_start), dense(window_end)

    if may_drop_blocks:
        pooled = chip.empty((blocks, dim), k.dtype), chip.empty((blocks,), torch.float32)
        kernels.pool_keys(*pooled, k, k_scale, all_plan, 0)
    for first_row, rows in chunks(all_rows, chunk):
        part = slice(first_row, first_row + rows)
        scores, kept_blocks = all_scores[:rows], all_kept_blocks[:rows]
        plan = all_plan[: FIELDS * rows].view(FIELDS, rows)
        windows = window_start[part].view(torch.int32), window_end[part].view(torch.int32)
        queries = widen(weights[part], weights_copy), widen(q[part], q_copy).view(-1, dim)
        splits = cores_per_group(rows, chip.cube_cores)
        scoring = scores.view(rows, -1, LANES), *queries, plan, kept_blocks, splits

        kernels.plan_rows(plan, *windows, keys, block_topk, topk_tokens)
        if may_drop_blocks:
            kernels.score_blocks(*scoring, *pooled)
            kernels.choose_blocks(kept_blocks, scores, plan)
        if may_drop_keys:
            kernels.score_tokens(*scoring, k, k_scale)
        kernels.select_tokens(out[part], scores, plan, kept_blocks)


def _chunk_rows(l2_bytes: int, width: int, heads: int, dim: int, keys: int, block_topk: int) -> int:
    """As many as leave their scores in L2 from scoring to selection.

    The scores get at most half of L2, and must fit beside all that is read in between. Keys that
    would not fit in the other half stream through it. The output bypasses L2.
    """
    score_bytes, vector_bytes = 4 * width, dim + 4  # a key and its scale, or a head and its weight
    row_bytes = score_bytes + heads * vector_bytes + 4 * (FIELDS + block_topk)
    room = l2_bytes - min(keys * vector_bytes, l2_bytes // 2)
    rows = min(l2_bytes // 2 // score_bytes, room // row_bytes, _MAX_CHUNK)
    # A power of two: chunks then start on aligned addresses and divide evenly among the cores.
    return 1 << rows.bit_length() - 1
