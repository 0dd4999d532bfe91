"""What `mhc_pre` and `mhc_post_pre` save, and how autograd gets their gradients.

`mhc_post_pre` saves the streams that it returns. The next call needs those anyway, for the gradient
of its `comb`, so a chain of calls keeps one copy of the streams for each.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.mhc.post import op as post_op
from cann_ops_tilelang.mhc.pre.backward import contract, reference

Gradients = Sequence[Tensor | None]

_NONE_FOR_SETTINGS = (None,) * 5


def save_pre(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*_prepare(ctx, inputs, outputs))


def save_post_pre(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    for_pre = _prepare(ctx, (outputs[0], *inputs[4:]), outputs[1:])
    ctx.save_for_backward(*post_op.to_save(*inputs[:4]), *for_pre)


def _prepare(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Gradients:
    """Returns the tensors to save, given the inputs and outputs of `mhc_pre`."""
    residual, weight, scale, bias, norm_weight, pre, *ctx.settings, _post_eps = inputs
    _x, *post_and_comb, new_pre, stats = outputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(stats, *post_and_comb[scale.shape[0] - 1 :])
    return residual, weight, scale, bias, norm_weight, pre, new_pre, stats


def pre_gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
    needed = ctx.needs_input_grad[1:7]
    return *_gradients(ctx.saved_tensors, ctx.settings, needed, None, *grads), *_NONE_FOR_SETTINGS


def post_pre_gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
    saved = ctx.saved_tensors
    needed = any(ctx.needs_input_grad[1:5]), *ctx.needs_input_grad[5:10]
    grad_streams, *of_pre = _gradients(saved[4:], ctx.settings, needed, *grads)
    of_post = [None] * 4 if grad_streams is None else post_op.gradients(grad_streams, *saved[:4])
    return *of_post, *of_pre, *_NONE_FOR_SETTINGS


def _gradients(
    saved: Gradients,
    settings: Sequence[float],
    needed: Sequence[bool],
    grad_streams: Tensor | None,
    *grads: Tensor | None,
) -> Gradients:
    """Those of the six tensors of `mhc_pre`. One that no given gradient reaches is None."""
    _, _, scale, _, _, pre, _, _ = saved
    assert scale is not None
    grad_x, grad_post, grad_comb, grad_new_pre, _ = grads
    # A compiled graph passes zeros even for the empty tensors that stand for absent gates.
    grad_post = grad_post if scale.shape[0] > 1 else None
    grad_comb = grad_comb if scale.shape[0] > 2 else None
    grad_streams = grad_streams if needed[0] else None

    of_gates = grad_post, grad_comb, grad_new_pre
    from_x = grad_x is not None
    from_gates = (from_x and pre is None) or any(each is not None for each in of_gates)
    reached = from_x or from_gates, from_gates, from_gates, from_gates, from_x, from_x
    wanted = [a and b for a, b in zip(needed, reached, strict=True)]
    if not any(wanted):
        return grad_streams, None, None, None, None, None
    found = _BACKWARD(*saved, grad_streams, grad_x, *of_gates, wanted, *settings)
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.mhc.pre.backward.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.mhc.pre.backward.ascend import launcher

    return launcher


_BACKWARD = define(
    contract.mhc_pre_backward,
    cpu=reference,
    cuda=_cuda_launcher,
    ascend=_ascend_launcher,
    private=True,
)
