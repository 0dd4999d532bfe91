"""Which keys each query of a batch sees.

The models' mask counts each row's real tokens: its last entries are the counts before the first
query and after each. An indexer keeps the keys without the padding, so a key's place is its *rank*.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# The keyword under which the layers get the `Rows` of a call that holds only a part of each.
SHARD = "dsa_shard"


class Rows:
    """The rows of a call that has all their `length` new tokens."""

    def __init__(self, mask: Tensor, position_ids: Tensor | None, length: int) -> None:
        self.mask, self.position_ids, self.length = mask, position_ids, length

    def gather(self, x: Tensor) -> Tensor:
        """`[batch, length, ...]`, from this call's own tokens."""
        return x

    def own(self, x: Tensor) -> Tensor:
        """The part of `[batch, length]` that belongs to this call's own tokens."""
        return x

    def real(self) -> Tensor:
        """`[batch, length]`: whether a token is no padding."""
        return torch.atleast_2d(self.mask)[:, -self.length - 1 :].diff() > 0

    def real_tokens(self) -> Tensor:
        """How many of this call's own tokens are."""
        return self.own(self.real()).sum()

    def windows(self, capacity: int) -> tuple[Tensor, Tensor]:
        """The ranks that each token sees, counted through the batch. Padding sees none."""
        counts = torch.atleast_2d(self.mask)[:, -self.length - 1 :].int()
        before, after = counts[:, :-1], counts[:, 1:]
        if self.mask.dim() == 1:  # packed sequences, between which the counts skip a rank
            return ((after - 1) * (after > before + 1)).cummax(1).values, after
        starts, real = first_keys(after, capacity), after - before
        ends = starts.addcmul(after, real)
        if self.position_ids is not None and self.length > 1:
            begins = _begins_document(self.position_ids.to(after.device), before, after)
            starts = starts + (before * real * begins).cummax(1).values
        return starts, ends

    def later_documents(self) -> Tensor:
        """`[batch, length]`: whether a token begins a document, other than its row's first."""
        starts, _ = self.windows(self.mask.shape[-1] - 1)
        return starts.diff(prepend=starts[:, :1]) > 0

    def places(self, capacity: int) -> Tensor:
        """For each rank through the batch, the token of its row at which the count passes it.

        Negative counts in front stand for room in the cache, and for no token.
        """
        counts = torch.atleast_2d(self.mask)
        ranks = torch.arange(capacity, device=counts.device).expand(len(counts), -1).contiguous()
        return (torch.searchsorted(counts, ranks, right=True) + counts[:, :1] - 1).int().flatten()


def rows_of(
    hidden: Tensor, mask: Tensor, position_ids: Tensor | None, keywords: Mapping[str, Any]
) -> Rows:
    """From a layer's arguments."""
    shard = keywords.get(SHARD)
    return Rows(mask, position_ids, hidden.shape[1]) if shard is None else shard


def first_keys(queries: Tensor, capacity: int) -> Tensor:
    """int32 `[batch, tokens]`: where each query's row starts, if rows of keys lie end to end."""
    batch, tokens = queries.shape[:2]
    first = torch.arange(0, batch * capacity, capacity, dtype=torch.int32, device=queries.device)
    return first[:, None].expand(batch, tokens)


def take(x: Tensor, places: Tensor) -> Tensor:
    """For each row of `[batch, tokens, ...]`, the tokens at its `places`."""
    return x[torch.arange(len(x), device=x.device)[:, None], places]


def _begins_document(position_ids: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Whether a token's position is no higher than that of the call's last real token before it.

    Where positions have several axes, as those of images do, one that rises is enough to go on.
    """
    positions = position_ids.expand(
        len(position_ids) if position_ids.dim() == 3 else 1, *after.shape
    )
    previous = torch.searchsorted(after.contiguous(), before.contiguous()).expand_as(positions)
    return (positions <= positions.gather(2, previous)).all(0) & (before > before[:, :1])
