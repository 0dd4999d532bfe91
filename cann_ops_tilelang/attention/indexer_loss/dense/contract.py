"""What the dense loss accepts on every back end."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    INDEX_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_factor,
    require_one_of,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.attention.indexer_loss.contract import Results, check_indexer, new_results
from cann_ops_tilelang.attention.mla.cache import float_dtypes, has_kernel_limits

MAX_TEACHER_HEADS = 128
LATENT_DIMS = (512, 576)
GROUPED_DIMS = (64, 128, 192, 256)


def dense_indexer_loss(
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
) -> Results:
    _check(q, k, weights, cu_seqlen_ks, cu_seqlen_ke, teacher_q, teacher_k, lse, row_weights)
    require_factor("softmax_scale", softmax_scale)
    return new_results(q, k, weights, query_gradients, key_gradients)


@remembered
def _check(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    teacher_q: Tensor,
    teacher_k: Tensor,
    lse: Tensor | None,
    row_weights: Tensor | None,
) -> None:
    check_indexer(q, k, weights, row_weights)
    windows = {"cu_seqlen_ks": cu_seqlen_ks, "cu_seqlen_ke": cu_seqlen_ke}
    require_device("q", q, **windows, teacher_q=teacher_q, teacher_k=teacher_k, lse=lse)
    tokens = q.shape[0]
    for name, bounds in windows.items():
        require_dtype(name, bounds, *INDEX_DTYPES)
        require_shape(name, bounds, "[T]", tokens)
    _check_teacher(teacher_q, teacher_k, tokens, k.shape[0])
    if lse is not None:
        require_dtype("lse", lse, torch.float32)
        require_shape("lse", lse, "[T, heads]", tokens, teacher_q.shape[1])


def _check_teacher(teacher_q: Tensor, teacher_k: Tensor, tokens: int, keys: int) -> None:
    limited = has_kernel_limits(teacher_q)
    require_dtype("teacher_q", teacher_q, *float_dtypes(teacher_q))
    require_dtype("teacher_k", teacher_k, teacher_q.dtype)
    require_rank("teacher_q", teacher_q, "T", "heads", "Dt")
    _, heads, dim = teacher_q.shape
    require_shape("teacher_q", teacher_q, "[T, heads, Dt]", tokens, heads, dim)
    most_heads = MAX_TEACHER_HEADS if limited else 2**31
    require_range("heads, the second size of teacher_q,", heads, 1, most_heads)
    if teacher_k.dim() == 3:
        key_heads = teacher_k.shape[1]
        require_shape("teacher_k", teacher_k, "[N, kv heads, Dt]", keys, key_heads, dim)
        if key_heads == 0 or heads % key_heads != 0:
            raise ValueError(
                f"kv heads, the second size of teacher_k, must divide the {int(heads)} heads of "
                f"teacher_q, got {int(key_heads)}"
            )
    else:
        require_shape("teacher_k", teacher_k, "[N, kv heads, Dt] or [N, Dt]", keys, dim)
    if limited and teacher_k.dim() == 3:
        require_one_of("Dt, the last size of a teacher_k with heads,", dim, GROUPED_DIMS)
    elif limited:
        require_one_of("Dt, the last size of a latent teacher_k,", dim, LATENT_DIMS)
