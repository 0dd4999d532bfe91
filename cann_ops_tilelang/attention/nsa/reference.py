"""NSA in plain PyTorch, as masked dense attention in FP32. It is also the CPU back end.

Log-sum-exps are in base 2, as the kernels keep them.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang.attention.nsa.contract import MAX_TOKENS, Bounds, Settings

# Bounds the scores that exist at one time.
_SCORES = 2**23


@dataclass(frozen=True)
class _Chunk:
    """Some queries of one sequence, and its keys."""

    tokens: slice
    positions: Tensor  # [tokens, 1]
    keys: slice
    last_tokens: Tensor  # [keys]: the position of the last token that each key stands for


@dataclass(frozen=True)
class _Branch:
    """Causal attention to keys that stand for `size` tokens each, where `allows` also holds."""

    k: Tensor
    v: Tensor
    allows: Callable[[_Chunk], Tensor | bool]
    size: int = 1
    stride: int = 1

    def chunks(self, q: Tensor, bounds: Bounds) -> Iterator[_Chunk]:
        spans = itertools.pairwise(bounds.cu_seqlens.clamp(0, len(q)).tolist())
        starts = bounds.cu_seqlens_k[:-1].clamp(min=0).tolist()
        ends = bounds.key_ends[len(bounds.key_ends) - len(starts) :].tolist()
        for (first, end), key_start, key_end in zip(spans, starts, ends, strict=True):
            length, first_key = max(key_end - key_start, 0), key_start // self.stride
            count = max(min((length - self.size) // self.stride + 1, len(self.k) - first_key), 0)
            keys = slice(first_key, first_key + count)
            last_tokens = torch.arange(count) * self.stride + self.size - 1
            for token in range(first, end, step := max(_SCORES // (q.shape[1] * (count + 1)), 1)):
                tokens = slice(token, min(token + step, end))
                positions = torch.arange(tokens.start, tokens.stop)[:, None] - end + length
                yield _Chunk(tokens, positions, keys, last_tokens)

    def probabilities(self, q: Tensor, chunk: _Chunk, scale: float) -> tuple[Tensor, Tensor]:
        """[Hkv, G, tokens, keys], and the log-sum-exps."""
        scores = self.grouped(q[chunk.tokens]) @ self.grouped(self.k[chunk.keys]).mT * scale
        hidden = ~((chunk.last_tokens <= chunk.positions) & self.allows(chunk))
        lse = scores.masked_fill_(hidden, -math.inf).logsumexp(-1, keepdim=True)
        return (scores - lse).exp_().masked_fill_(hidden, 0), lse / math.log(2)

    def grouped(self, rows: Tensor) -> Tensor:
        """[rows, heads, D] as FP32 [Hkv, heads / Hkv, rows, D]."""
        return rows.float().unflatten(1, (self.k.shape[1], -1)).permute(1, 2, 0, 3)

    def attend(self, q: Tensor, bounds: Bounds, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
        for chunk in self.chunks(q, bounds):
            probabilities, chunk_lse = self.probabilities(q, chunk, scale)
            out[chunk.tokens] = _packed(probabilities @ self.grouped(self.v[chunk.keys]))
            lse[chunk.tokens] = _packed(chunk_lse)[..., 0]
        return out, lse

    def differentiate(
        self, q: Tensor, grad_out: Tensor, cu_seqlens: Tensor, scale: float
    ) -> list[Tensor]:
        grads = [torch.zeros_like(x, dtype=torch.float32) for x in (q, self.k, self.v)]
        for chunk in self.chunks(q, Bounds.of(cu_seqlens)):
            probabilities, _ = self.probabilities(q, chunk, scale)
            queries, grad = self.grouped(q[chunk.tokens]), self.grouped(grad_out[chunk.tokens])
            weighted = probabilities * (grad @ self.grouped(self.v[chunk.keys]).mT)
            grad_scores = (weighted - probabilities * weighted.sum(-1, keepdim=True)) * scale
            grads[0][chunk.tokens] = _packed(grad_scores @ self.grouped(self.k[chunk.keys]))
            grads[1][chunk.keys] += _packed((grad_scores.mT @ queries).sum(1, keepdim=True))
            grads[2][chunk.keys] += _packed((probabilities.mT @ grad).sum(1, keepdim=True))
        return grads


def _packed(grouped: Tensor) -> Tensor:
    return grouped.permute(2, 0, 1, 3).flatten(1, 2)


def _selected(k: Tensor, v: Tensor, block_indices: Tensor, block_size: int) -> _Branch:
    def allows(chunk: _Chunk) -> Tensor:
        listed = block_indices[:, None, chunk.tokens].long()
        blocks = len(chunk.last_tokens) // block_size + 1
        chosen = torch.zeros(*listed.shape[:3], blocks + 1, dtype=torch.bool)
        chosen.scatter_(3, listed.where((listed >= 0) & (listed < blocks), blocks), True)
        return chosen[..., chunk.last_tokens // block_size]

    return _Branch(k, v, allows)


def _compressed(k: Tensor, v: Tensor, settings: Settings) -> _Branch:
    return _Branch(k, v, lambda _: True, settings.kernel_size, settings.kernel_stride)


def _sliding(k: Tensor, v: Tensor, settings: Settings) -> _Branch:
    return _Branch(k, v, lambda chunk: chunk.last_tokens >= chunk.positions - settings.window_size)


def _choose_blocks(
    q: Tensor, compressed: _Branch, bounds: Bounds, settings: Settings, scale: float
) -> Tensor:
    picks = q.new_full((compressed.k.shape[1], len(q), settings.topk), -1, dtype=torch.int32)
    per_block = settings.block_size // settings.kernel_stride
    overlap = -min(settings.pooling)
    for chunk in compressed.chunks(q, bounds):
        own = chunk.positions // settings.block_size
        blocks = torch.arange(max(min(int(own[-1]) + 1, MAX_TOKENS // settings.block_size), 0))
        shares = compressed.probabilities(q, chunk, scale)[0].sum(1)
        shares = torch.nn.functional.pad(shares, (overlap, len(blocks) * per_block))
        scores = shares.new_zeros(*shares.shape[:2], len(blocks))
        for offset, weight in settings.pooling.items():
            scores += weight * shares[..., overlap + blocks * per_block + offset]
        forced = (blocks < settings.init_blocks) | (own - blocks < settings.local_blocks)
        scores = scores.nan_to_num_(0).masked_fill_(forced, math.inf).masked_fill_(blocks > own, -1)
        best = (
            scores.argsort(dim=-1, descending=True, stable=True)[..., : settings.topk].sort().values
        )
        picks[:, chunk.tokens, : best.shape[2]] = best.masked_fill_(best > own, -1)
    return picks


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    bounds: Bounds,
    block_size: int,
    scale: float,
    schedule: str,
) -> tuple[Tensor, Tensor]:
    return _selected(k, v, block_indices, block_size).attend(q, bounds, scale)


def _selected_attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
    lse: Tensor,
    block_size: int,
    scale: float,
    schedule: str,
) -> tuple[Tensor, ...]:
    grads = _selected(k, v, block_indices, block_size).differentiate(q, grad_out, cu_seqlens, scale)
    return tuple(grad.to(q.dtype) for grad in grads)


def _native_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    bounds: Bounds,
    settings: Settings,
    scale: float,
    schedule: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    compressed = _compressed(k_compressed, v_compressed, settings)
    block_indices = _choose_blocks(q, compressed, bounds, settings, scale)
    three = (
        compressed,
        _selected(k, v, block_indices, settings.block_size),
        _sliding(k, v, settings),
    )
    results = [branch.attend(q, bounds, scale) for branch in three]
    branches, lse = (torch.stack(parts) for parts in zip(*results, strict=True))
    out = (branches * gates.permute(2, 0, 1)[..., None]).sum(0).to(q.dtype).contiguous()
    return out, branches, lse, block_indices


def _native_sparse_attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    branches: Tensor,
    lse: Tensor,
    block_indices: Tensor,
    settings: Settings,
    scale: float,
    schedule: str,
) -> tuple[Tensor, ...]:
    three = (
        _compressed(k_compressed, v_compressed, settings),
        _selected(k, v, block_indices, settings.block_size),
        _sliding(k, v, settings),
    )
    (grad_q, *grad_entries), selected, sliding = (
        branch.differentiate(q, grad_out * gates[..., i, None], cu_seqlens, scale)
        for i, branch in enumerate(three)
    )
    grads = [a + b for a, b in zip(selected, sliding, strict=True)] + grad_entries
    grads[0] += grad_q
    grad_gates = (branches.float() * grad_out).sum(-1).permute(1, 2, 0).contiguous()
    return *(grad.to(q.dtype) for grad in grads), grad_gates


def _nsa_unfold(x: Tensor, starts: Tensor, size: int, stride: int) -> Tensor:
    used, tokens = _window_tokens(starts, size, len(x))
    windows = x.new_zeros(len(starts), x.shape[1], size, x.shape[2])
    windows[used] = x[tokens].transpose(1, 2)
    return windows


def _nsa_fold(windows: Tensor, starts: Tensor, tokens: int, stride: int) -> Tensor:
    used, sources = _window_tokens(starts, windows.shape[2], tokens)
    x = windows.new_zeros(tokens, windows.shape[1], windows.shape[3], dtype=torch.float32)
    x.index_add_(0, sources.flatten(), windows[used].transpose(1, 2).flatten(0, 1).float())
    return x.to(windows.dtype)


def _window_tokens(starts: Tensor, size: int, tokens: int) -> tuple[Tensor, Tensor]:
    used = (starts >= 0) & (starts <= tokens - size)
    return used, starts[used, None] + torch.arange(size)


def _nsa_locate(cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> Tensor:
    places = cu_seqlens.new_zeros(tokens + 2 * (tokens // stride))
    token_positions, starts, entry_positions = places.split([tokens, *[tokens // stride] * 2])
    starts.fill_(-1)
    for first, end in itertools.pairwise(cu_seqlens.clamp(0, tokens).tolist()):
        positions = torch.arange(max(end - first, 0))
        token_positions[first:end] = positions
        entries = positions[: max(end - first - size + 1, 0) : stride]
        rows = slice(first // stride, first // stride + len(entries))
        starts[rows], entry_positions[rows] = first + entries, entries
    return places


def _nsa_rotate(x: Tensor, positions: Tensor, theta: float, backwards: bool) -> Tensor:
    half = x.shape[2] // 2
    angles = positions[:, None, None] * theta ** -(torch.arange(half, dtype=torch.float64) / half)
    cos, sin = angles.cos().float(), angles.sin().float() * (-1 if backwards else 1)
    low, high = x.split(half, 2)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), 2).to(x.dtype)
