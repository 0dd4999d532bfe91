"""Gives an op its gradient, or makes differentiating it an error."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cann_ops_tilelang._torch.library import LIBRARY, OPS, declare


def define_backward(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Give a first derivative to an op whose schema has no defaults and no keyword arguments.

    `save` and `backward` are the `setup_context` and `backward` of a `torch.autograd.Function`.
    `torch.library.register_autograd` does the same, but rereads the schema at every call, which
    takes longer than some of the kernels.
    """
    direct = {torch.DispatchKey.CPU: OPS[op].on_cpu, torch.DispatchKey.CUDA: OPS[op].on_gpu}

    def below_autograd(keyset: Any, *args: Any) -> Any:
        keyset &= torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            # With no mode or subclass in between, the dispatcher would only repack the arguments.
            on_device = direct.get(keyset.highestPriorityTypeId())
            return op.redispatch(keyset, *args) if on_device is None else on_device(*args)

    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, keyset: Any, *args: Any) -> Any:
            outputs = below_autograd(keyset, *args)
            save(ctx, args, outputs)
            return outputs

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if torch.is_grad_enabled():
                raise NotImplementedError(f"{op.name()} has no second derivative (create_graph)")
            return None, *backward(ctx, *grads)

    def kernel(keyset: Any, *args: Any) -> Any:
        # Left alone, forward-mode differentiation would take the op for a constant.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"{op.name()} has no forward-mode derivative")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return Differentiable.apply(keyset, *args)
        return below_autograd(keyset, *args)

    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def refuse_backward(*ops: Any) -> None:
    """Make differentiating them an error. By itself, PyTorch would only warn."""

    def save(ctx: Any, args: Sequence[Any], _outputs: Any) -> None:
        ctx.inputs = [
            (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in args
        ]

    def backward(op: Any, ctx: Any, *grads: Tensor) -> list[Tensor | None]:
        never = refusal(op.name(), *grads)
        return [like and never.expand(like[0]).to(like[1]) for like in ctx.inputs]

    for op in ops:
        define_backward(op, save, functools.partial(backward, op))


def refusal(name: str, *grads: Tensor) -> Tensor:
    """A scalar for a backward pass to build its results on. To compute it raises."""
    return _NO_BACKWARD(grads, name)


def _no_backward(grads: Sequence[Tensor], name: str) -> Tensor:
    raise NotImplementedError(f"{name} is forward only: it has no backward")


# An op, so that it raises when it runs: `torch.compile` traces a backward that may never be called.
_NO_BACKWARD = declare("_no_backward", _no_backward)
LIBRARY.impl(_NO_BACKWARD, _no_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    _NO_BACKWARD, lambda grads, _: grads[0].new_empty((), dtype=torch.float32), lib=LIBRARY
)


def refuse_if_deterministic(what: str) -> None:
    """As PyTorch's own ops do under `torch.use_deterministic_algorithms`, `warn_only` included."""
    torch._prims_common.alert_not_deterministic(what)


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
