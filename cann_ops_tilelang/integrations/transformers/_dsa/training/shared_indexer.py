"""The loss of an indexer whose picks serve several layers.

Its target is complete only after the last of them, but its weights belong to the first: FSDP has
them only there, and checkpointing recomputes each layer by itself. So the loss is differentiated in
the forward pass, by detached operands, and the first layer holds a stand-in for it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from cann_ops_tilelang.integrations.transformers._dsa.training.targets import (
    Operands,
    SparseTarget,
    Target,
)


class SharedIndexer:
    """Sparse targets are added up. Dense ones are never formed, so their losses are averaged.

    That has the same gradient, since the gradient is linear in the target, and each layer's adds up
    to 1 whatever went to its sinks.
    """

    def __init__(self, operands: Operands, learns: bool) -> None:
        self._operands = Operands(*(x.detach().requires_grad_(learns) for x in operands))
        self._learns = learns
        self._sum: SparseTarget | None = None
        self._losses: list[Tensor] = []
        self._gradients: list[Tensor] = []

    def add(self, target: Target) -> None:
        if not isinstance(target, SparseTarget):
            self._differentiate(target)
            return
        total = target.mass.sum(-1, keepdim=True)
        target.mass.div_(total.masked_fill_(total == 0, 1))
        if self._sum is None:
            self._sum = target
        else:
            self._sum.mass.add_(target.mass.to(self._sum.mass.device))

    def result(self) -> tuple[Tensor, list[Tensor]]:
        """The loss, and its gradients by the operands if it learns."""
        if self._sum is not None:
            self._differentiate(self._sum)
        terms = len(self._losses)
        return torch.stack(self._losses).mean(), [x.div_(terms) for x in self._gradients]

    def _differentiate(self, target: Target) -> None:
        device = self._operands.q.device
        # These hooks hide those of a checkpoint, which would recompute its layer right now.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            loss = target.loss(Operands(*(x.to(target.device) for x in self._operands)))
            gradients = torch.autograd.grad(loss, self._operands) if self._learns else ()
        self._losses.append(loss.detach().to(device))
        if self._gradients:
            for total, gradient in zip(self._gradients, gradients, strict=True):
                total.add_(gradient)
        else:
            self._gradients = list(gradients)


class StandIn(torch.autograd.Function):
    """A scalar whose gradients by the operands are those that `mailbox` holds by then."""

    @staticmethod
    def forward(ctx: Any, mailbox: list[Tensor], *operands: Tensor) -> Tensor:
        ctx.mailbox = mailbox
        ctx.set_materialize_grads(False)
        return operands[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients, ctx.mailbox[:] = ctx.mailbox[:], []
        if grad is None or not gradients:
            return (None,) * (1 + len(Operands._fields))
        # With an axis, the factor stays FP32.
        return None, *(torch.mul(x, grad[None], out=torch.empty_like(x)) for x in gradients)
