"""Autograd for an op that returns a loss together with its gradients.

The op's first arguments are `q`, `k` and `weights`, and its last two are those of `wanted`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.autograd import define_backward
from cann_ops_tilelang.attention.indexer_loss.contract import Results
from cann_ops_tilelang.attention.indexer_loss.scaling.op import scale_gradients


def wanted(q: Tensor, k: Tensor, weights: Tensor) -> tuple[bool, bool]:
    """`query_gradients` and `key_gradients`.

    Call it inside a composite op, so that an exported program decides at each call.
    """
    recording = torch.is_grad_enabled()
    return recording and (q.requires_grad or weights.requires_grad), recording and k.requires_grad


def define_scaling_backward(op: Any) -> None:
    define_backward(op, _save, _backward)


def _save(ctx: Any, inputs: Sequence[Any], results: Results) -> None:
    query_gradients, key_gradients = inputs[-2:]
    made = query_gradients, key_gradients, query_gradients
    ctx.save_for_backward(
        *(
            gradient if is_made and x.requires_grad else None
            for x, gradient, is_made in zip(inputs[:3], results[1:], made, strict=True)
        )
    )
    ctx.dtypes, ctx.others = (inputs[0].dtype, inputs[2].dtype), len(inputs) - 3
    ctx.mark_non_differentiable(*results[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_loss: Tensor | None, *_: None) -> list[Tensor | None]:
    if grad_loss is None:
        return [None] * (3 + ctx.others)
    made = ctx.saved_tensors
    scaled = zip(made, scale_gradients(grad_loss, *made, *ctx.dtypes), strict=True)
    return [None if given is None else result for given, result in scaled] + [None] * ctx.others
