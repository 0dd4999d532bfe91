"""`dense_indexer_loss` on a GPU."""

from torch import Tensor


def dense_indexer_loss(
    loss: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_weights: Tensor,
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    teacher_q: Tensor,
    teacher_k: Tensor,
    softmax_scale: float,
    lse: Tensor | None,
    row_weights: Tensor | None,
    query_gradients: bool,
    key_gradients: bool,
) -> None:
    raise NotImplementedError("dense_indexer_loss has no CUDA kernels yet")
