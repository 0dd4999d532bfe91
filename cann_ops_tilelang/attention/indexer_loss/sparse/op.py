"""The public function and its registration."""

from types import ModuleType

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import require_optional_tensors, require_tensors
from cann_ops_tilelang._torch.library import define, define_composite
from cann_ops_tilelang.attention.indexer_loss.autocast import lower_indexer
from cann_ops_tilelang.attention.indexer_loss.autograd import define_scaling_backward, wanted
from cann_ops_tilelang.attention.indexer_loss.sparse import contract, reference


def indexer_loss(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The KL divergence from `target` to the indexer's softmax over each query's picks.

    With ``i = indices[t]``, row `t` has the scores ``sum_h weights[t, h] * relu(q[t, h] . k[i])``,
    and ``p = target[t] / sum(target[t])``. Its loss is ``sum(p * (log p - log_softmax(scores)))``.
    A row with no valid index, a target of zeros or a weight of 0 gives 0 and no gradient.

    Gradients go to `q`, `k` and `weights`. This call computes those that are required, so make it
    under `torch.no_grad` if only the value is wanted. Autocast lowers `q` and `k` to bfloat16.

    Args:
        q: ``[T, H, D]`` bfloat16 queries of the indexer. H is from 1 to 64, and D is 32, 64 or 128.
            The CPU takes float32 and any sizes too.
        k: ``[N, D]`` keys of the dtype of `q`.
        weights: ``[T, H]`` bfloat16 or float32, of either sign. They include the model's factor,
            such as ``(H * D) ** -0.5``, which changes no pick but does change the loss.
        indices: ``[T, K]`` or ``[T, 1, K]`` int32 rows of `k`, as in `sparse_mla`. K is at most
            8192. Those outside `k` are skipped, and a repeated one counts each time.
        target: ``[T, K]`` float32 and not negative, such as that of `attention_mass`. It need not
            add up to 1, is ignored at a skipped index, and gets no gradient.
        offsets: ``[T]`` int32 or int64, added to each of a query's indices that is not negative.
        row_weights: ``[T]`` float32 factors of the rows' losses, which get no gradient.

    Returns:
        The sum of the rows' losses, a float32 scalar.
    """
    require_tensors(q=q, k=k, weights=weights, indices=indices, target=target)
    require_optional_tensors(offsets=offsets, row_weights=row_weights)
    op = torch.ops.cann_ops_tilelang.indexer_loss.default
    return op(q, k, weights, indices, target, offsets, row_weights)


def _loss_alone(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    indices: Tensor,
    target: Tensor,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
) -> Tensor:
    """The public op, ``torch.ops.cann_ops_tilelang.indexer_loss``."""
    row_weights = None if row_weights is None else row_weights.detach()
    lists = indices, target.detach(), offsets, row_weights
    return _WITH_GRADIENTS(q, k, weights, *lists, *wanted(q, k, weights))[0]


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.indexer_loss.sparse.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.indexer_loss.sparse.ascend import launcher

    return launcher


_WITH_GRADIENTS = define(
    contract.indexer_loss,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
    autocast=lower_indexer,
)
define_scaling_backward(_WITH_GRADIENTS)
define_composite("indexer_loss", _loss_alone)
