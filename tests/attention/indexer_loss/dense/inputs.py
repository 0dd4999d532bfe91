"""Calls of `dense_indexer_loss`."""

import dataclasses
from dataclasses import dataclass

import torch

from cann_ops_tilelang import dense_indexer_loss
from tests.attention.indexer_loss.dense import oracle
from tests.attention.indexer_loss.sparse.inputs import LEAVES
from tests.attention.mla.inputs import Random


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    weights: torch.Tensor
    cu_seqlen_ks: torch.Tensor
    cu_seqlen_ke: torch.Tensor
    teacher_q: torch.Tensor
    teacher_k: torch.Tensor
    softmax_scale: float
    lse: torch.Tensor | None = None
    row_weights: torch.Tensor | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def tensors(self):
        return {name: x for name, x in vars(self).items() if isinstance(x, torch.Tensor)}

    def run(self, function=dense_indexer_loss):
        return function(**vars(self))

    def with_gradients(self, function=dense_indexer_loss, names=LEAVES, factor=1.0):
        """The loss, and the gradients of `factor` times it by name."""
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in names}
        loss = self.but(**leaves).run(function)
        grads = torch.autograd.grad(loss * factor, list(leaves.values()))
        return loss.detach(), dict(zip(leaves, grads, strict=True))

    def check(self, function=dense_indexer_loss, names=LEAVES, factor=1.0):
        loss, grads = self.with_gradients(function, names, factor)
        oracle.check(self, loss, grads, factor)
        return loss, grads

    def with_sinks(self):
        """With the `lse` of heads whose sinks take anything from little to most of their weight."""
        own = oracle.lse_of(self)
        sinks = 4 + 2 * Random(own.device.type, 5).normal(own.shape[1], dtype=torch.float32)
        return self.but(lse=own.logaddexp(sinks.double()).float())


def documents(*lengths):
    """The causal windows of packed documents."""
    lengths = torch.tensor(lengths, dtype=torch.int64)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    return starts.int(), torch.arange(1, len(starts) + 1, dtype=torch.int32)


def draw(device, windows, indexer=(4, 128), teacher=(3, 576), *, keys=None, seed=0, **options):
    """`indexer` is H and D. `teacher` is its heads, its kv heads unless it is latent, and Dt.

    The scores and the logits differ by a few units. There are as many keys as rows, by default.
    """
    starts, ends = (torch.as_tensor(bounds, device=device) for bounds in windows)
    random, tokens = Random(device, seed), len(starts)
    keys = tokens if keys is None else keys
    heads, dim = indexer
    q, k = random.normal(tokens, heads, dim), random.normal(keys, dim)
    weights = 2 * random.normal(tokens, heads, dtype=torch.float32) / max(heads * dim, 1) ** 0.5
    teacher_q = random.normal(tokens, teacher[0], teacher[-1])
    teacher_k = random.normal(keys, *teacher[1:])
    case = Case(q, k, weights, starts, ends, teacher_q, teacher_k, 2 * teacher[-1] ** -0.5)
    return case.but(**{"row_weights": random.uniform(tokens) + 0.5} | options)
