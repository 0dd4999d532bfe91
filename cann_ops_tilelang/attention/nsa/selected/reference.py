"""`selected_attention` in plain PyTorch. It is also the CPU back end."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang.attention.nsa.contract import LSE, scale_of
from cann_ops_tilelang.attention.nsa.reference import Branch, Chunk, list_sequences


def selected_attention(
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    _schedule: str,
    cu_seqlens_k: Tensor | None,
) -> None:
    list_sequences(sequences, len(q), len(k), cu_seqlens, cu_seqlens_k)
    branch = selected_branch(k, v, block_indices, block_size)
    branch.attend(out, statistics, q, sequences, scale_of(q, softmax_scale))


def selected_attention_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_out: Tensor,
    grad_statistics: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    _out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    block_size: int,
    softmax_scale: float | None,
    _schedule: str,
) -> None:
    branch = selected_branch(k, v, block_indices, block_size)
    grad_lse = None
    if grad_statistics is not None:
        grad_lse = (grad_statistics[..., LSE] * LOG2_E).where(statistics[..., LSE] > -math.inf, 0)
    grads = branch.differentiate(q, grad_out, sequences, scale_of(q, softmax_scale), grad_lse)
    for target, grad in zip((grad_q, grad_k, grad_v), grads, strict=True):
        target.copy_(grad)


def selected_branch(k: Tensor, v: Tensor, block_indices: Tensor, block_size: int) -> Branch:
    def allows(chunk: Chunk) -> Tensor:
        listed = block_indices[:, None, chunk.tokens].long()
        blocks = len(chunk.last_tokens) // block_size + 1
        chosen = torch.zeros(*listed.shape[:3], blocks + 1, dtype=torch.bool)
        chosen.scatter_(3, listed.where((listed >= 0) & (listed < blocks), blocks), True)
        return chosen[..., chunk.last_tokens // block_size]

    return Branch(k, v, allows)
