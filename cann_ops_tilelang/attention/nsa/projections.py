"""Several linear maps of one input, whose gradients the GEMMs add up themselves.

Eager autograd would write each map's share of the input's gradient, and add them in further passes
over memory. `torch.compile` needs no help with that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cann_ops_tilelang._torch.hooks import has_global_hooks, own_hooks


def project(x: Tensor, maps: Sequence[nn.Module]) -> Sequence[Tensor]:
    """`[each(x) for each in maps]`. If one is wrapped, hooked or quantised, it is just that."""
    if (
        x.requires_grad
        and not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled(x.device.type)
        and not has_global_hooks()
        and all(map(_is_bare_linear, maps))
    ):
        return _Project.apply(x, *(each.weight for each in maps))
    return [each(x) for each in maps]


def _is_bare_linear(candidate: nn.Module) -> bool:
    return (
        type(candidate) is nn.Linear
        and type(candidate.weight) is nn.Parameter
        and candidate.bias is None
        and "forward" not in vars(candidate)
        and not own_hooks(candidate)
    )


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        return tuple(nn.functional.linear(x, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grad_x = x.new_empty(x.shape)
        for number, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            grad_x.addmm_(grad, weight, beta=int(number > 0))
        wanted = zip(grads, ctx.needs_input_grad[1:], strict=True)
        return grad_x, *(grad.T @ x if needed else None for grad, needed in wanted)
