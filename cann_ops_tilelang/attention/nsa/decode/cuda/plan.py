"""How a call with a cache is cut up. Shapes decide all of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import COMPRESSED, EXTRA_COLUMNS, FIELDS, Settings
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode.contract import INFO_COLUMNS

# The keys in one step of a decoding CTA.
STEP_KEYS = 32
MAX_SPLITS = 64  # of one branch

# The last axis of `split_stats`: the softmax statistics of one split.
ROW_MAX, ROW_SUM = 0, 1

_DECODING_BYTES = 256 * 2**20
_MAX_GRID = 2**16 - 1
# The CTAs that each SM should get, so that the last of them leave it idle only briefly.
_CTAS_PER_SM = 24


class Splits(NamedTuple):
    """Among how many CTAs each branch's keys are split, for one token and one KV head."""

    compressed: int
    selected: int
    sliding: int


class Scratch(NamedTuple):
    """`append.py` describes the candidates, and `attend.py` the results of the splits."""

    sequences: Tensor  # the table
    new_lengths: Tensor
    rotated_q: Tensor
    candidate_info: Tensor
    k_windows: Tensor  # the tokens of each candidate
    v_windows: Tensor
    k_mapped: Tensor  # those windows, after the compression's matmul
    v_mapped: Tensor
    # The rest is None unless the call is decoded.
    scores: Tensor  # of the compressed branch
    block_indices: Tensor
    split_stats: Tensor
    partials: Tensor


class StepPlan(NamedTuple):
    splits: Splits | None  # None for a call with too many tokens to decode them one by one
    workspace: Workspace[Scratch]


def make_step_plan(
    heads: Heads, settings: Settings, tokens: int, sequences: int, capacity: int, sms: int
) -> StepPlan:
    """`capacity` is the number of tokens that the cache has rows for, in each sequence."""
    most_keys = (
        capacity // settings.kernel_stride,
        settings.topk * settings.block_size,
        min(settings.window_size + 1, capacity),
    )
    steps = [ceil_div(count, STEP_KEYS) for count in most_keys]
    cta_steps = ceil_div(tokens * heads.kv * sum(steps), _CTAS_PER_SM * sms)
    splits = Splits(*(min(ceil_div(count, cta_steps), MAX_SPLITS) for count in steps))
    scores = (tokens, heads.query, steps[COMPRESSED] * STEP_KEYS), torch.float32
    block_indices = (tokens, heads.kv, settings.topk), torch.int32
    split_stats = (tokens, heads.query, sum(splits), 2), torch.float32
    partials = (tokens, heads.query, sum(splits), heads.dim), torch.float32
    # In decoding, each token reads its keys for itself. With more tokens to a sequence, it pays to
    # share those reads, as the kernels of `native` do.
    few = tokens <= min(64 + 2 * sequences, _MAX_GRID)
    decodes = few and bytes_of(scores, block_indices, split_stats, partials) <= _DECODING_BYTES

    dtype = getattr(torch, heads.dtype)
    candidates = tokens // settings.kernel_stride + sequences + 1
    windows = (heads.kv, candidates, settings.kernel_size * heads.dim), dtype
    mapped = (heads.kv, candidates, heads.dim), dtype
    workspace = Workspace(
        Scratch,
        sequences=((FIELDS, sequences + EXTRA_COLUMNS), torch.int32),
        new_lengths=((sequences,), torch.int32),
        rotated_q=((tokens, heads.query, heads.dim), dtype),
        candidate_info=((candidates, INFO_COLUMNS), torch.int32),
        k_windows=windows,
        v_windows=windows,
        k_mapped=mapped,
        v_mapped=mapped,
        scores=scores if decodes else None,
        block_indices=block_indices if decodes else None,
        split_stats=split_stats if decodes else None,
        partials=partials if decodes else None,
    )
    return StepPlan(splits if decodes else None, workspace)
