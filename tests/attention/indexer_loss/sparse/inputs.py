"""Calls of `indexer_loss`."""

import dataclasses
from dataclasses import dataclass

import torch

from cann_ops_tilelang import indexer_loss
from tests.attention.indexer_loss.sparse import oracle
from tests.attention.mla.inputs import Random, ragged

LEAVES = "q", "k", "weights"


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    weights: torch.Tensor
    indices: torch.Tensor
    target: torch.Tensor
    offsets: torch.Tensor | None = None
    row_weights: torch.Tensor | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def tensors(self):
        return {name: x for name, x in vars(self).items() if x is not None}

    def run(self, function=indexer_loss):
        return function(**vars(self))

    def with_gradients(self, function=indexer_loss, names=LEAVES, factor=1.0):
        """The loss, and the gradients of `factor` times it by name."""
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in names}
        loss = self.but(**leaves).run(function)
        grads = torch.autograd.grad(loss * factor, list(leaves.values()))
        return loss.detach(), dict(zip(leaves, grads, strict=True))

    def check(self, function=indexer_loss, names=LEAVES, factor=1.0):
        loss, grads = self.with_gradients(function, names, factor)
        oracle.check(self, loss, grads, factor)
        return loss, grads

    def poisoned(self):
        """With NaN in every key and every target that must not be used."""
        slots, k = oracle.slots_of(self), torch.full_like(self.k, torch.nan)
        k[slots[slots >= 0]] = self.k[slots[slots >= 0]]
        return self.but(k=k, target=self.target.where((slots >= 0).to(k.device), torch.nan))


def draw(device, tokens, count, heads=64, dim=128, *, keys=500, seed=0, **options):
    """Ragged lists of `count` random keys, with scores that differ by a few units."""
    random = Random(device, seed)
    q, k = random.normal(tokens, heads, dim), random.normal(keys, dim)
    weights = 2 * random.normal(tokens, heads, dtype=torch.float32) / max(heads * dim, 1) ** 0.5
    indices = ragged(random.integers(0, max(keys, 1), tokens, count), random)
    target = (2 * random.normal(tokens, count, dtype=torch.float32)).exp()
    options = {"row_weights": random.uniform(tokens) + 0.5} | options
    return Case(q, k, weights, indices, target).but(**options).poisoned()
