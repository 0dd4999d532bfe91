"""What a layer's attention shows its indexer. Each `loss` is the sum of the queries' KL."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang import dense_indexer_loss, indexer_loss
from cann_ops_tilelang.attention.indexer_loss.dense.contract import GROUPED_DIMS
from cann_ops_tilelang.attention.mla.cache import has_kernel_limits
from cann_ops_tilelang.integrations.transformers._dsa.rows import first_keys, take


class Operands(NamedTuple):
    """The indexer's side."""

    q: Tensor  # [batch, tokens, H, D]
    k: Tensor  # [batch, keys, D], with the padding's
    weights: Tensor  # [batch, tokens, H]

    def flat(self) -> list[Tensor]:
        return [x.flatten(0, 1) for x in self]


class Target(Protocol):
    @property
    def device(self) -> torch.device: ...

    def loss(self, operands: Operands) -> Tensor: ...


class SparseTarget(NamedTuple):
    picks: Tensor  # [batch, tokens, K]
    mass: Tensor

    @property
    def device(self) -> torch.device:
        return self.picks.device

    def loss(self, operands: Operands) -> Tensor:
        q, k, weights = operands.flat()
        offsets = first_keys(self.picks, operands.k.shape[1]).flatten()
        picks, mass = self.picks.flatten(0, 1), self.mass.flatten(0, 1)
        return indexer_loss(q, k, weights, picks, mass, offsets=offsets)


class DenseTarget(NamedTuple):
    starts: Tensor  # [batch, tokens], in ranks through the batch
    ends: Tensor
    places: Tensor  # [batch, ranks]: each rank's key among the indexer's
    q: Tensor  # [batch, tokens, heads, Dt]
    k: Tensor  # [batch, ranks, heads, Dt], or without heads if it is latent
    scale: float
    lse: Tensor | None = None  # [batch, tokens, heads]

    @property
    def device(self) -> torch.device:
        return self.starts.device

    def loss(self, operands: Operands) -> Tensor:
        q, k, weights = operands._replace(k=take(operands.k, self.places)).flat()
        starts, ends = self.starts.flatten(), self.ends.flatten()
        teacher_q, teacher_k = (_widened(x.flatten(0, 1).to(q.dtype)) for x in (self.q, self.k))
        lse = None if self.lse is None else self.lse.flatten(0, 1)
        return dense_indexer_loss(
            q, k, weights, starts, ends, teacher_q, teacher_k, self.scale, lse=lse
        )


def _widened(heads: Tensor) -> Tensor:
    """With zeros, to the next size that has a kernel."""
    width = heads.shape[-1]
    wider = min((dim for dim in GROUPED_DIMS if dim >= width), default=width)
    return pad(heads, (0, wider - width)) if wider > width and has_kernel_limits(heads) else heads
