"""Between the pools that the indexer picks and the tokens that the attention reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.integrations.transformers._dsa.groups import groups_of
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import (
    DenseTarget,
    SparseTarget,
)


class Pools:
    """Those of a call. A query may also see its incomplete one, the *tail*."""

    def __init__(self, config: Any, rows: Rows) -> None:
        self._rows, self._size = rows, config.index_kpool
        self._tail = self._size - 1 if config.index_kpool_always_select_tail else 0
        self.groups = groups_of(rows, self._size, overlap=False)
        self.starts, ends = rows.windows(rows.mask.shape[1] - 1)
        self.seen = (ends - self.starts).clamp(min=0)

    def to_tokens(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """From a chunk's picked pools, `starts` and `seen`, to the places of what it attends to.

        The tail comes first, so that a short list ends in -1, which `sparse_mla` skips.
        """
        places, size = self._rows.places(self._rows.mask.shape[1] - 1), self._size
        within = torch.arange(size, dtype=torch.int32, device=places.device)

        def tokens(pools: Tensor, starts: Tensor, seen: Tensor) -> Tensor:
            starts, seen = starts[..., None], seen[..., None]
            tail = seen - seen % size + within[: self._tail]
            ranks = torch.cat((tail, (pools[..., None] * size + within).flatten(2)), 2)
            is_none = (ranks < 0) | (ranks >= seen)
            return places[(ranks + starts).masked_fill_(is_none, 0)].masked_fill_(is_none, -1)

        return tokens

    def sparse_target(self, picks: Tensor, mass: Tensor) -> SparseTarget:
        """A pool has the mass of its tokens. The tail is no choice of the indexer's."""
        firsts = picks[..., self._tail :: self._size]
        pools = self._of_tokens().gather(1, firsts.clamp(min=0).flatten(1).long())
        mass = mass[..., self._tail :].unflatten(2, (-1, self._size)).sum(3)
        return SparseTarget(pools.view(firsts.shape).masked_fill(firsts < 0, -1), mass)

    def dense_target(self, of_tokens: DenseTarget) -> DenseTarget:
        """Each token of a complete pool takes that pool's key.

        This KL differs from that over the pools by a term that the indexer can't change.
        """
        return of_tokens._replace(
            ends=self.starts + self.seen - self.seen % self._size,
            places=self._of_tokens().gather(1, of_tokens.places),
        )

    def _of_tokens(self) -> Tensor:
        """The number in its row of each token's pool, if that is ever completed."""
        return self.groups.starts + (self.seen - 1).clamp(min=0) // self._size
