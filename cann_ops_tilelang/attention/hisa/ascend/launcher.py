"""Launch the stages. Only shapes decide what runs: whatever depends on a window is in a kernel."""

import itertools
import math

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Program, chip_of
from cann_ops_tilelang._ascend.dialect import LANES
from cann_ops_tilelang.attention.hisa.contract import Settings
from cann_ops_tilelang.traffic import ASCEND_950PR

from .choose_blocks import choose_blocks
from .plan import FIELDS, plan_rows
from .pool import pool_keys
from .score import score_blocks, score_tokens
from .select_tokens import VARIANTS, select_tokens, variant_for
from .tiles import TILE, cores_per_group

_MAX_CHUNK = 8192  # rows; bounds the plan and the kept blocks when the scores are narrow


def hisa_indexer(
    q: Tensor,
    k: Tensor,
    k_scale: Tensor,
    weights: Tensor,
    window_start: Tensor,
    window_end: Tensor,
    settings: Settings,
) -> Tensor:
    chip = chip_of(q.device)
    cube_cores, vector_cores = chip.cube_cores, chip.vector_cores
    (total_rows, heads, dim), keys = q.shape, k.shape[0]
    block_size, block_topk = settings.block_size, settings.block_topk
    topk_tokens = settings.topk_tokens
    window_words = window_start.itemsize // 4, window_end.itemsize // 4

    # Even those that these lengths don't need, so that no later length waits for the compiler.
    pool = chip.build(pool_keys(dim, block_size, vector_cores))
    make_plan = chip.build(plan_rows(*window_words, block_size, vector_cores))
    score_coarse = chip.build(score_blocks(heads, dim, cube_cores))
    choose = chip.build(choose_blocks(vector_cores))
    score_fine = chip.build(score_tokens(heads, dim, block_size, cube_cores))
    select = chip.build(select_tokens(block_size, variant_for(settings), vector_cores))

    blocks, slots = math.ceil(keys / block_size), min(keys, settings.candidates)
    may_drop_blocks, may_drop_keys = blocks > block_topk, slots > topk_tokens
    # Token scores take the place of block scores, which are dead by then.
    width = TILE * math.ceil(max(blocks, slots) / TILE)
    chunk = min(_chunk_rows(width, heads, dim, keys, block_topk), total_rows)
    positions = chip.empty((total_rows, topk_tokens), torch.int32)
    all_scores = chip.empty((chunk, width), torch.float32)
    all_kept_blocks = chip.empty((chunk, block_topk), torch.int32)
    all_plan = chip.empty((FIELDS * chunk,), torch.int32)

    if may_drop_blocks:
        pooled = chip.empty((blocks, dim), k.dtype), chip.empty((blocks,), torch.float32)
        pool(*pooled, k, k_scale)

    for first_row in range(0, total_rows, chunk):
        part, rows = slice(first_row, first_row + chunk), min(chunk, total_rows - first_row)
        scores, kept_blocks = all_scores[:rows], all_kept_blocks[:rows]
        plan = all_plan[: FIELDS * rows].view(FIELDS, rows)
        windows = window_start[part].view(torch.int32), window_end[part].view(torch.int32)
        queries = weights[part], q[part].view(-1, dim)
        splits = cores_per_group(rows, cube_cores)
        scoring = scores.view(rows, -1, LANES), *queries, plan, kept_blocks, splits

        make_plan(plan, *windows, keys, block_topk, topk_tokens)
        if may_drop_blocks:
            score_coarse(*scoring, *pooled)
            choose(kept_blocks, scores, plan)
        if may_drop_keys:
            score_fine(*scoring, k, k_scale)
        select(positions[part], scores, plan, kept_blocks)
    return positions


def programs(heads: int, dim: int, block_size: int, cube_cores: int) -> dict[str, Program]:
    """Every kernel that a call may launch, whatever its lengths, windows and other settings."""
    vector_cores = 2 * cube_cores
    return {
        **{
            f"plan_rows_int{32 * start}_int{32 * end}": plan_rows(
                start, end, block_size, vector_cores
            )
            for start, end in itertools.product((1, 2), repeat=2)
        },
        "pool_keys": pool_keys(dim, block_size, vector_cores),
        "score_blocks": score_blocks(heads, dim, cube_cores),
        "choose_blocks": choose_blocks(vector_cores),
        "score_tokens": score_tokens(heads, dim, block_size, cube_cores),
        **{
            f"select_tokens_{variant}": select_tokens(block_size, variant, vector_cores)
            for variant in VARIANTS
        },
    }


def _chunk_rows(width: int, heads: int, dim: int, keys: int, block_topk: int) -> int:
    """As many as leave their scores in L2 from scoring to selection.

    The scores get at most half of L2, and must fit beside all that is read in between. Keys that
    would not fit in the other half stream through it. The output bypasses L2.
    """
    l2_bytes = ASCEND_950PR.l2_bytes
    score_bytes, vector_bytes = 4 * width, dim + 4  # a key and its scale, or a head and its weight
    row_bytes = score_bytes + heads * vector_bytes + 4 * (FIELDS + block_topk)
    room = l2_bytes - min(keys * vector_bytes, l2_bytes // 2)
    rows = min(l2_bytes // 2 // score_bytes, room // row_bytes, _MAX_CHUNK)
    # A power of two: chunks then start on aligned addresses and divide evenly among the cores.
    return 1 << rows.bit_length() - 1
