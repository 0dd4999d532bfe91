"""The public function and its registration."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_number,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autocast import lower
from cann_ops_tilelang._torch.library import define, define_composite
from cann_ops_tilelang.attention.indexer_loss.autocast import lower_indexer
from cann_ops_tilelang.attention.indexer_loss.autograd import define_scaling_backward, wanted
from cann_ops_tilelang.attention.indexer_loss.dense import contract, reference


def dense_indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    teacher_q: Tensor,
    teacher_k: Tensor,
    softmax_scale: float,
    *,
    lse: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The KL divergence from a teacher's attention to the indexer's softmax, over whole windows.

    This is the loss of DSA's dense warm-up. It equals `indexer_loss` over all the keys ``s`` of
    each row's window, with a target that is never stored whole:

    ``target[t, s] = sum_j exp(softmax_scale * teacher_q[t, j] . teacher_k[s] - lse[t, j])``

    A row with an empty window, a target of zeros or a weight of 0 gives 0 and no gradient.

    Gradients go to `q`, `k` and `weights`. This call computes those that are required, so make it
    under `torch.no_grad` if only the value is wanted. Autocast lowers the queries and the keys to
    bfloat16. The CPU takes float32 and any sizes too.

    Args:
        q: ``[T, H, D]`` bfloat16 queries of the indexer. H is from 1 to 64, and D is 32, 64 or 128.
        k: ``[N, D]`` keys of the dtype of `q`, sequences packed end to end. N is at most 2**24.
        weights: ``[T, H]`` bfloat16 or float32, of either sign. They include the model's factor,
            such as ``(H * D) ** -0.5``, which changes no pick but does change the loss.
        cu_seqlen_ks: ``[T]`` int32 or int64 first key that each row sees, clamped to ``[0, N]``.
        cu_seqlen_ke: ``[T]`` int32 or int64 end (exclusive) of each window, clamped likewise.
        teacher_q: ``[T, heads, Dt]`` bfloat16 queries of the attention, with 1 to 128 heads.
        teacher_k: Its keys. Either ``[N, Dt]`` latent ones with Dt of 512 or 576, or
            ``[N, kv heads, Dt]`` with Dt of 64, 128, 192 or 256, where neighbouring heads of
            `teacher_q` share one.
        softmax_scale: The factor of the teacher's logits. It must be positive.
        lse: ``[T, heads]`` float32 natural logarithm of each head's whole denominator, with any
            sink or sliding window. None means that of the row's window alone, which takes a second
            pass over the teacher's keys.
        row_weights: ``[T]`` float32 factors of the rows' losses, which get no gradient.

    Returns:
        The sum of the rows' losses, a float32 scalar.
    """
    require_tensors(
        q=q,
        k=k,
        weights=weights,
        cu_seqlen_ks=cu_seqlen_ks,
        cu_seqlen_ke=cu_seqlen_ke,
        teacher_q=teacher_q,
        teacher_k=teacher_k,
    )
    require_optional_tensors(lse=lse, row_weights=row_weights)
    teacher = teacher_q, teacher_k, require_number("softmax_scale", softmax_scale)
    op = torch.ops.cann_ops_tilelang.dense_indexer_loss.default
    return op(q, k, weights, cu_seqlen_ks, cu_seqlen_ke, *teacher, lse, row_weights)


def _loss_alone(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    teacher_q: Tensor,
    teacher_k: Tensor,
    softmax_scale: float,
    lse: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The public op, ``torch.ops.cann_ops_tilelang.dense_indexer_loss``."""
    lse, row_weights = (None if each is None else each.detach() for each in (lse, row_weights))
    indexer = q, k, weights, cu_seqlen_ks, cu_seqlen_ke
    teacher = teacher_q.detach(), teacher_k.detach(), softmax_scale, lse
    return _WITH_GRADIENTS(*indexer, *teacher, row_weights, *wanted(q, k, weights))[0]


def _lower(*arguments: Any) -> tuple[Any, ...]:
    q, k, weights, starts, ends, teacher_q, teacher_k, *others = arguments
    teacher = lower(teacher_q, torch.bfloat16), lower(teacher_k, torch.bfloat16)
    return lower_indexer(q, k, weights, starts, ends, *teacher, *others)


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.indexer_loss.dense.cuda import launcher

    return launcher


_WITH_GRADIENTS = define(
    contract.dense_indexer_loss, cpu=reference, cuda=_cuda_launcher, private=True, autocast=_lower
)
define_scaling_backward(_WITH_GRADIENTS)
define_composite("dense_indexer_loss", _loss_alone)
