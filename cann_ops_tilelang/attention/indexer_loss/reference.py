"""The loss of some rows and its gradients in plain PyTorch, for both losses' references."""

from typing import NamedTuple

import torch
from torch import Tensor


class RowLosses(NamedTuple):
    """In FP32, for `t` rows and `S` keys."""

    loss: Tensor  # their weighted sum, in FP64
    q: Tensor  # [t, H, D], zero in a row that does not count
    weights: Tensor  # [t, H], likewise
    keys: Tensor
    dots: Tensor  # [t, H, S]
    grad_scores: Tensor  # [t, S], which is G

    def query_gradients(self) -> tuple[Tensor, Tensor]:
        """Those of `q` and `weights`."""
        summed_keys = self._gated() @ self.keys
        return self.weights[..., None] * summed_keys, (self.q * summed_keys).sum(2)

    def key_gradients(self) -> Tensor:
        """In the shape of `keys`."""
        grad_dots = self._gated().mul_(self.weights[..., None])
        if self.keys.dim() == 2:
            return grad_dots.flatten(0, 1).T @ self.q.flatten(0, 1)
        return grad_dots.mT @ self.q

    def _gated(self) -> Tensor:
        return self.grad_scores[:, None].where(self.dots > 0, 0)


def row_losses(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    target: Tensor,
    valid: Tensor,
    row_weights: Tensor | None,
) -> RowLosses:
    """`keys` is [t, S, D], or [S, D] if the rows share them. `target` and `valid` are [t, S].

    A row counts unless its weight or all its valid targets are 0. Then nothing else of it matters.
    """
    target = target.double().where(valid, 0)
    total = target.sum(1, keepdim=True)
    factor = torch.ones_like(total) if row_weights is None else row_weights[:, None].double()
    counts = (total != 0) & (factor != 0)
    q, weights = q.float().where(counts[..., None], 0), weights.float().where(counts, 0)
    keys, valid = keys.float(), valid & counts
    dots = q @ keys.mT
    scores = (weights[:, None] @ dots.relu()).squeeze(1)
    log_predicted = scores.double().masked_fill_(~valid, -torch.inf).log_softmax(1)
    p = target / total
    terms = (factor * p * (p.log() - log_predicted)).where(valid & (p != 0), 0)
    grad_scores = (factor * (log_predicted.exp() - p)).where(valid, 0)
    return RowLosses(terms.sum(), q, weights, keys, dots, grad_scores.float())
