"""Pools each document's tokens in groups of `ratio`, as the stock compressors and their cache do.

A call's real tokens are laid out in a buffer of whole groups, so that its shape depends on neither
padding nor documents. A row of it, with `ratio` 4 and overlap, after 6 tokens and with 5 new ones:

    A B C D | E F g h | i j k 0 | 0 0 0 0 | waste
    '---- the tail ---'
              '--- new entries --'
              '---- next tail ---'

Padding goes to the waste, and so does the incomplete group of a document that another follows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang import compress_kv
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows


class Groups(NamedTuple):
    """All that follows from the mask, which layers with the same ratio can share."""

    counts: Tensor  # the mask
    real: Tensor  # [batch, tokens]
    starts: Tensor  # [batch, tokens]: the first entry of its row that each token sees
    visible: Tensor  # [batch, tokens]: how many it sees
    positions: Tensor  # [batch, new entries]: each one's first token, counted in its document
    slots: Tensor  # [batch * tokens]: each token's place in the buffer
    cu_seqlens: Tensor  # the buffer's documents
    completed: Tensor  # [batch]: how many of the new entries are complete


class Pooled(NamedTuple):
    """The arguments of the cache's `update_compressed_states`."""

    entries: Tensor  # [batch, ceil(tokens / ratio), D], of which the last may be incomplete
    tail: Tensor
    groups: Tensor


def groups_of(rows: Rows, ratio: int, overlap: bool) -> Groups:
    """For a mask of `[batch, counts]`."""
    document, after = rows.windows(rows.mask.shape[1])
    seen = after - document  # tokens of its document, with itself
    (batch, tokens), device = seen.shape, seen.device
    new = ceil_div(tokens, ratio)
    height = overlap + new + 2

    real, place = seen > 0, (seen - 1) % ratio
    closes = (real & (place == ratio - 1)).int()
    completed = closes.cumsum(1, dtype=torch.int32)
    past = rows.mask[:, -tokens - 1, None].int() // ratio
    visible = seen // ratio
    starts = ((past + completed - visible) * real).cummax(1).values

    # A group belongs to the document of the token that completes it, or else to the row's last.
    numbers = torch.arange(new + 1, dtype=torch.int32, device=device).repeat(batch, 1)
    closers = torch.searchsorted(completed, numbers, right=True).clamp(max=tokens - 1)
    positions = (past + numbers - starts.gather(1, closers))[:, :new] * ratio
    group = (completed - closes).long()
    is_kept = real & (document.gather(1, closers).gather(1, group) == document)

    firsts = torch.arange(batch * height, dtype=torch.int32, device=device).view(batch, -1) * ratio
    slots = torch.where(is_kept, (group + overlap) * ratio + place, height * ratio - 1)
    if overlap:  # An offset of 0 is raised to the one before it.
        offsets = firsts.masked_fill(pad(positions, (1, 2)) > 0, 0).flatten()
    else:
        offsets = firsts[0, :1]
    return Groups(
        counts=rows.mask,
        real=real,
        starts=starts,
        visible=visible,
        positions=positions,
        slots=(slots + firsts[:, :1]).flatten(),
        cu_seqlens=torch.cat((offsets, firsts[-1, -1:] + ratio)),
        completed=completed[:, -1],
    )


def pooled(
    states: Tensor, bias: Tensor, groups: Groups, tail: Tensor | None, overlap: bool
) -> Pooled:
    """`states` is `[batch, tokens, 2 W]`, the values and then the gates. `bias` is `[ratio, W]`."""
    (batch, _, width), ratio, new = states.shape, len(bias), groups.positions.shape[1]
    height = overlap + new + 2
    if tail is None:
        buffer = states.new_zeros(batch * height * ratio, width)
    else:
        buffer = pad(tail.to(states.dtype), (0, 0, 0, (new + 1) * ratio)).flatten(0, 1)
    buffer.index_copy_(0, groups.slots, states.flatten(0, 1))

    values, gates = (buffer.float() if buffer.dtype == torch.float16 else buffer).chunk(2, 1)
    entries, _ = compress_kv(values, gates, groups.cu_seqlens, ratio, bias=bias, overlap=overlap)
    entries = entries.view(batch, height, -1)[:, overlap : overlap + new].to(states.dtype)
    raw = buffer.view(batch, -1, width).unfold(1, (1 + overlap) * ratio, ratio).transpose(2, 3)
    tail = raw[torch.arange(batch, device=raw.device), groups.completed]
    return Pooled(entries, tail, raw[:, :new])
