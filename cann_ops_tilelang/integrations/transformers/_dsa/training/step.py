"""Collects the indexers' losses of one forward call, and routes their gradients.

A layer can return only its hidden states, so its loss goes past the later layers, straight to the
total. Two kinds of layer take gradients only through what they return: one under FSDP, whose
weights are gathered then, and one under reentrant checkpointing, which has no graph before then.
There the loss is *tied* to the layer's result, and the total leaves its gradient in the `Step`:

    layer ── _Tie ── later layers ── _Total ── hidden states
      └─ loss ─┘ <···· Step.grad ·····  └───── the sum of the losses
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from transformers.distributed.fsdp import is_fsdp_managed_module

from cann_ops_tilelang.integrations.transformers._dsa.training.shared_indexer import (
    SharedIndexer,
    StandIn,
)
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import Operands, Target

# The keyword under which the layers get it.
STEP = "dsa_step"


class Step:
    """Checkpoints keep it with a layer's arguments, so after the call it must hold no graph."""

    def __init__(self, dense: bool, sharing_layers: Collection[int], is_frozen: bool) -> None:
        """`is_frozen` says that no weight learns but the indexers'."""
        self.dense, self.is_frozen = dense, is_frozen
        self.windows_on_host: Tensor | None = None
        self.loss: Tensor | None = None  # on its way to the outermost model
        self.grad: Tensor | None = None
        self.skips_attention = False  # in the backward pass
        self.mailboxes: dict[int, list[Tensor]] = {}
        self._sharing_layers = sharing_layers
        self._learns = torch.is_grad_enabled()
        self._is_over = self._has_ties = False
        self._tokens: Tensor | None = None
        self._values: list[Tensor] = []
        self._untied: list[Tensor] = []
        self._shared: tuple[int, SharedIndexer] | None = None
        self._gradients: dict[int, list[Tensor]] = {}

    def needs_target(self, layer: Any) -> bool:
        """A shared indexer's gradients are known by the time that its layers are recomputed."""
        return not (self._is_over and layer.layer_idx in self._sharing_layers)

    @torch.compiler.disable
    def learn(
        self,
        layer: Any,
        out: Tensor,
        target: Target | None,
        operands: Callable[[], Operands],
        real_tokens: Callable[[], Tensor],
    ) -> Tensor:
        """Returns the layer's result `out`, perhaps with the loss tied to it."""
        if self._tokens is None:
            self._tokens = real_tokens()
        if layer.layer_idx in self._sharing_layers:
            loss = None if layer.indexer is None else self._share(layer.layer_idx, operands())
            if self._shared is not None and target is not None:
                self._shared[1].add(target)
        else:
            assert target is not None
            loss = target.loss(operands())
            if not self._is_over:
                self._values.append(loss.detach())

        if not self._learns:
            return out
        if self._is_over or not torch.is_grad_enabled() or is_fsdp_managed_module(layer):
            self._has_ties = True
            return _Tie.apply(self, out, loss)
        if loss is not None:
            self._untied.append(loss)
        return out

    @torch.compiler.disable
    def finish(self, hidden: Tensor, items: Tensor | int | None) -> Tensor:
        """Sets `loss`, to the sum over `items` or the mean. Returns the last hidden states."""
        self._close_shared()
        assert self._tokens is not None
        total = torch.stack([value.to(hidden.device) for value in self._values]).sum()
        anchor = hidden if self._has_ties and hidden.requires_grad else None
        anchor, total = _Total.apply(self, self._gradients, anchor, total, *self._untied)
        divisor = self._tokens.clamp(min=1) if items is None else items
        self.loss = total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)
        self._is_over, self._untied, self._gradients = True, [], {}
        return hidden if anchor is None else anchor

    def _share(self, index: int, operands: Operands) -> Tensor:
        if not self._is_over:
            self._close_shared()
            self._shared = index, SharedIndexer(operands, self._learns)
        return StandIn.apply(self.mailboxes.setdefault(index, []), *operands)

    def _close_shared(self) -> None:
        if self._shared is not None:
            (index, indexer), self._shared = self._shared, None
            value, self._gradients[index] = indexer.result()
            self._values.append(value)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, out: Tensor, loss: Tensor | None) -> Tensor:
        ctx.step, ctx.device = step, out.device
        ctx.set_materialize_grads(False)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None) -> tuple[Tensor | None, ...]:
        step = ctx.step
        grad = (
            step.grad.to(ctx.device) if step.grad is not None and ctx.needs_input_grad[2] else None
        )
        return None, None if step.skips_attention else grad_out, grad


class _Total(torch.autograd.Function):
    """The hidden states pass through it, so its backward pass comes before that of every tie.

    It also saves the shared indexers' gradients, which so live as long as any saved tensor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        step: Step,
        gradients: dict[int, list[Tensor]],
        hidden: Tensor | None,
        total: Tensor,
        *untied: Tensor,
    ) -> tuple[Tensor | None, Tensor]:
        ctx.step, ctx.devices = step, [loss.device for loss in untied]
        ctx.owners = [index for index, each in gradients.items() for _ in each]
        ctx.save_for_backward(*(x for each in gradients.values() for x in each))
        ctx.set_materialize_grads(False)
        return None if hidden is None else hidden.detach(), total.clone()

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor | None, grad: Tensor | None) -> tuple[Any, ...]:
        ctx.step.grad = grad
        # FSDP and checkpoints would make up zeros for the hidden states, and propagate those.
        ctx.step.skips_attention = grad_hidden is None and ctx.step.is_frozen
        for mailbox in ctx.step.mailboxes.values():
            mailbox.clear()
        for index, gradient in zip(ctx.owners, ctx.saved_tensors, strict=True):
            ctx.step.mailboxes[index].append(gradient)
        untied = (None if grad is None else grad.to(device) for device in ctx.devices)
        return None, None, grad_hidden, None, *untied
