"""`native_sparse_attention` in plain PyTorch. It is also the CPU back end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang.attention.nsa.contract import Settings, scale_of
from cann_ops_tilelang.attention.nsa.reference import Branch, list_sequences
from cann_ops_tilelang.attention.nsa.selected.reference import selected_branch


def nsa_attention(
    out: Tensor,
    branches: Tensor,
    statistics: Tensor,
    block_indices: Tensor,
    sequences: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    key_ends: Tensor | None,
    settings: Sequence[int],
    softmax_scale: float | None,
    _schedule: str,
) -> None:
    config, scale = Settings(*settings), scale_of(q, softmax_scale)
    list_sequences(sequences, len(q), len(k), cu_seqlens, cu_seqlens_k, key_ends)
    compressed = _compressed_branch(k_compressed, v_compressed, config)
    _choose_blocks(block_indices, q, compressed, sequences, config, scale)
    selected = selected_branch(k, v, block_indices, config.block_size)
    sliding = _sliding_branch(k, v, config)
    for i, branch in enumerate((compressed, selected, sliding)):
        branch.attend(branches[i], statistics[i], q, sequences, scale)
    out.copy_((branches * gates.float().permute(2, 0, 1)[..., None]).sum(0))


def nsa_gate_gradient(grad_gates: Tensor, grad_out: Tensor, branches: Tensor) -> None:
    grad_gates.copy_((branches * grad_out.float().contiguous()).sum(-1).permute(1, 2, 0))


def nsa_branch_gradients(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_k_compressed: Tensor,
    grad_v_compressed: Tensor,
    grad_out: Tensor,
    _grad_gates: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    _statistics: Tensor,
    block_indices: Tensor,
    sequences: Tensor,
    settings: Sequence[int],
    softmax_scale: float | None,
    _schedule: str,
) -> None:
    config, scale = Settings(*settings), scale_of(q, softmax_scale)
    three = (
        _compressed_branch(k_compressed, v_compressed, config),
        selected_branch(k, v, block_indices, config.block_size),
        _sliding_branch(k, v, config),
    )
    grad_out = grad_out.float().contiguous()
    compressed, selected, sliding = (
        branch.differentiate(q, grad_out * gates[..., i, None], sequences, scale)
        for i, branch in enumerate(three)
    )
    grad_q.copy_(selected.q + sliding.q + compressed.q)
    grad_k.copy_(selected.k + sliding.k)
    grad_v.copy_(selected.v + sliding.v)
    grad_k_compressed.copy_(compressed.k)
    grad_v_compressed.copy_(compressed.v)


def _compressed_branch(k: Tensor, v: Tensor, settings: Settings) -> Branch:
    return Branch(k, v, lambda _: True, settings.kernel_size, settings.kernel_stride)


def _sliding_branch(k: Tensor, v: Tensor, settings: Settings) -> Branch:
    return Branch(k, v, lambda chunk: chunk.last_tokens >= chunk.positions - settings.window_size)


def _choose_blocks(
    block_indices: Tensor,
    q: Tensor,
    compressed: Branch,
    sequences: Tensor,
    settings: Settings,
    scale: float,
) -> None:
    block_indices.fill_(-1)
    per_block = settings.block_size // settings.kernel_stride
    overlap = -min(settings.pooling)
    for chunk in compressed.chunks(q, sequences):
        own = chunk.positions // settings.block_size
        blocks = torch.arange(max(int(own[-1]) + 1, 0))
        probabilities = compressed.probabilities(q, chunk, scale)[0].sum(1)
        probabilities = pad(probabilities, (overlap, len(blocks) * per_block))
        scores = probabilities.new_zeros(*probabilities.shape[:2], len(blocks))
        for offset, weight in settings.pooling.items():
            scores += weight * probabilities[..., overlap + blocks * per_block + offset]
        forced = (blocks < settings.init_blocks) | (own - blocks < settings.local_blocks)
        scores = scores.nan_to_num_(0).masked_fill_(forced, math.inf).masked_fill_(blocks > own, -1)
        best = (
            scores.argsort(dim=-1, descending=True, stable=True)[..., : settings.topk].sort().values
        )
        block_indices[:, chunk.tokens, : best.shape[2]] = best.masked_fill_(best > own, -1)
