"""`sparse_mla` on a token's window, and on the compressed entries that it sees."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import attention_mass, sparse_mla
from cann_ops_tilelang._sizes import chunks
from cann_ops_tilelang.attention.mla import contract as mla
from cann_ops_tilelang.integrations.transformers._dsa.groups import Groups
from cann_ops_tilelang.integrations.transformers._dsa.rows import first_keys
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import (
    DenseTarget,
    SparseTarget,
    Target,
)


class Keys(NamedTuple):
    """The window's side of the softmax, which every type of layer has."""

    recent: Tensor  # [keys of all rows, D]
    window: Tensor  # [batch, tokens, size]
    sinks: Tensor
    scale: float


class Attention(NamedTuple):
    # From a chunk's queries and its parts of `lists`, all with the batch and the tokens in one
    # axis: the result, and a function that gives the chunk's parts of the target.
    attend: Callable[..., tuple[Tensor, Callable[[], tuple[Tensor, ...]]]]
    lists: tuple[Tensor, ...]  # [batch, tokens, ...]
    target: Callable[..., Target] | None = None  # from those parts of all chunks


def to_window(keys: Keys) -> Attention:
    def attend(q: Tensor, window: Tensor) -> tuple[Tensor, Any]:
        others: dict[str, Any] = {"sinks": keys.sinks, "value_dim": q.shape[2]}
        return sparse_mla(q, keys.recent, window, keys.scale, **others), tuple

    return Attention(attend, (keys.window,))


def to_picks(keys: Keys, entries: Tensor, picks: Tensor) -> Attention:
    """`entries` is `[batch, entries, D]`, and `picks` are places in each row of it."""
    flat = entries.flatten(0, 1)

    def attend(q: Tensor, window: Tensor, picks: Tensor, offsets: Tensor) -> tuple[Tensor, Any]:
        out, lse = _to_both(keys, q, window, flat, picks, offsets, keys.sinks)

        @torch.no_grad()
        def mass() -> tuple[Tensor]:
            total = lse.logaddexp(keys.sinks)
            return (attention_mass(q, flat, picks, total, keys.scale, offsets=offsets),)

        return out, mass

    lists = keys.window, picks, first_keys(picks, entries.shape[1])
    return Attention(attend, lists, lambda mass: SparseTarget(picks, mass))


def to_all(keys: Keys, entries: Tensor, groups: Groups) -> Attention:
    """To every visible entry, as HCA does, and CSA in the dense warm-up."""
    flat, (batch, capacity, _) = entries.flatten(0, 1), entries.shape
    starts = groups.starts + first_keys(groups.starts, capacity)
    ranks = torch.arange(capacity, dtype=torch.int32, device=entries.device)

    def attend(q: Tensor, window: Tensor, starts: Tensor, visible: Tensor) -> tuple[Tensor, Any]:
        def part(ranks: Tensor, window: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
            listed = ranks.where(ranks < visible[:, None], -1)
            return _to_both(keys, q, window, flat, listed, starts, sinks)

        if capacity <= mla.MAX_INDICES:
            out, lse = part(ranks, window, keys.sinks)
            return out, lambda: (q.detach(), lse.detach().logaddexp(keys.sinks.detach()))
        parts = [
            part(ranks[at : at + count], window[:, :0] if at else window, None)
            for at, count in chunks(capacity, mla.MAX_INDICES)
        ]
        sums = [lse for _, lse in parts]
        total = torch.stack([*sums, keys.sinks.expand_as(sums[0])]).logsumexp(0)
        merged: Any = sum(out * (lse - total).exp()[..., None] for out, lse in parts)
        return merged.to(q.dtype), lambda: (q.detach(), total.detach())

    def target(q: Tensor, lse: Tensor) -> DenseTarget:
        places, teacher = ranks.expand(batch, -1), entries.detach()
        return DenseTarget(starts, starts + groups.visible, places, q, teacher, keys.scale, lse)

    return Attention(attend, (keys.window, starts, groups.visible), target)


def _to_both(
    keys: Keys,
    q: Tensor,
    window: Tensor,
    entries: Tensor,
    listed: Tensor,
    offsets: Tensor,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return sparse_mla(
        q,
        entries,
        listed,
        keys.scale,
        offsets=offsets,
        sinks=sinks,
        extra_kv=keys.recent,
        extra_indices=window,
        value_dim=q.shape[2],
        return_lse=True,
    )
