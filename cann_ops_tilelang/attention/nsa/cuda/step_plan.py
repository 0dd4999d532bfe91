"""How a call with a cache is cut up. Shapes decide all of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import Workspace, bytes_of
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.nsa.contract import EXTRA_COLUMNS, FIELDS, NOTES, Settings
from cann_ops_tilelang.attention.nsa.cuda.plan import Heads

# The keys in one step of a decoding CTA.
SPAN = 32
MAX_SPLITS = 64

# A split's softmax.
PEAK, TOTAL = 0, 1

_DECODING_BYTES = 256 * 2**20
_MAX_GRID = 2**16 - 1
# The CTAs that each SM should get, so that the last of them leave it idle only briefly.
_CTAS_PER_SM = 24


class Splits(NamedTuple):
    """The CTAs that share each branch of a token's group of heads."""

    compressed: int
    selected: int
    sliding: int


class Scratch(NamedTuple):
    table: Tensor
    new_lengths: Tensor
    rotated_q: Tensor
    slot_notes: Tensor
    k_windows: Tensor
    v_windows: Tensor
    k_mapped: Tensor
    v_mapped: Tensor
    scores: Tensor
    picks: Tensor
    states: Tensor
    partials: Tensor


class StepPlan(NamedTuple):
    splits: Splits | None  # None for a call with too many tokens to decode them one by one
    # The table, the new lengths, the rotated queries, the slots' notes; the windows and their maps,
    # for K and V. To decode, also the compressed scores, the chosen blocks, and each split's
    # softmax and values.
    workspace: Workspace


def make_step_plan(
    heads: Heads, settings: Settings, tokens: int, sequences: int, capacity: int, sms: int
) -> StepPlan:
    dtype, slots = getattr(torch, heads.dtype), tokens // settings.kernel_stride + sequences + 1
    appending = [
        ((FIELDS, sequences + EXTRA_COLUMNS), torch.int32),
        ((sequences,), torch.int32),
        ((tokens, heads.query, heads.dim), dtype),
        ((slots, NOTES), torch.int32),
        *[((heads.kv, slots, settings.kernel_size * heads.dim), dtype)] * 2,
        *[((heads.kv, slots, heads.dim), dtype)] * 2,
    ]

    keys = (
        capacity // settings.kernel_stride,
        settings.topk * settings.block_size,
        min(settings.window_size + 1, capacity),
    )
    steps = [ceil_div(count, SPAN) for count in keys]
    cta_steps = ceil_div(tokens * heads.kv * sum(steps), _CTAS_PER_SM * sms)
    splits = Splits(*(min(ceil_div(count, cta_steps), MAX_SPLITS) for count in steps))
    decoding = [
        ((tokens, heads.query, steps[0] * SPAN), torch.float32),
        ((tokens, heads.kv, settings.topk), torch.int32),
        ((tokens, heads.query, sum(splits), 2), torch.float32),
        ((tokens, heads.query, sum(splits), heads.dim), torch.float32),
    ]
    # Each token reads its own keys. With more to a sequence, it pays to share them.
    few = tokens <= min(64 + 2 * sequences, _MAX_GRID)
    if few and bytes_of(*decoding) <= _DECODING_BYTES:
        return StepPlan(splits, _workspace(*appending, *decoding))
    return StepPlan(None, _workspace(*appending, *[None] * len(decoding)))


def _workspace(*parts: Any) -> Workspace[Scratch]:
    return Workspace(Scratch, **dict(zip(Scratch._fields, parts, strict=True)))
