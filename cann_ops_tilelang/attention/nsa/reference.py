"""NSA in plain PyTorch, as masked dense attention in FP32. It is also the CPU back end."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang._cuda import LOG2_E
from cann_ops_tilelang.attention.nsa import contract
from cann_ops_tilelang.attention.nsa.contract import (
    FIRST_KEY,
    FIRST_TOKEN,
    KEY_COUNT,
    LATER,
    LSE,
    ORIGIN,
    PLACE,
    SEQUENCE,
    Compression,
    Contents,
    Settings,
    new_table,
    scale_of,
)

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

    def chunks(self, q: Tensor, sequences: Tensor) -> Iterator[_Chunk]:
        for column, following in itertools.pairwise(sequences.T[1:-1].tolist()):
            first, end, length = column[FIRST_TOKEN], following[FIRST_TOKEN], column[KEY_COUNT]
            first_key = column[FIRST_KEY] // self.stride
            count = max((length - self.size) // self.stride + 1, 0)
            keys = slice(first_key, first_key + count)
            last_tokens = torch.arange(count) * self.stride + self.size - 1
            for token in range(first, end, step := max(_SCORES // (q.shape[1] * (count + 1)), 1)):
                tokens = slice(token, min(token + step, end))
                positions = torch.arange(tokens.start, tokens.stop)[:, None] - end + length
                yield _Chunk(tokens, positions, keys, last_tokens)

    def probabilities(self, q: Tensor, chunk: _Chunk, scale: float) -> tuple[Tensor, Tensor]:
        """[Hkv, G, tokens, keys], and the rows' statistics."""
        scores = self.grouped(q[chunk.tokens]) @ self.grouped(self.k[chunk.keys]).mT
        hidden = ~((chunk.last_tokens <= chunk.positions) & self.allows(chunk))
        scores.masked_fill_(hidden, -math.inf)
        origin = pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True).nan_to_num_(neginf=0)
        weights = scores.sub_(origin).mul_(scale).exp_()
        total = weights.sum(-1, keepdim=True)
        return weights.div_(total).masked_fill_(hidden, 0), torch.cat((origin, total.log2()), -1)

    def grouped(self, rows: Tensor) -> Tensor:
        """[rows, heads, D] as FP32 [Hkv, heads / Hkv, rows, D]."""
        return rows.float().contiguous().unflatten(1, (self.k.shape[1], -1)).permute(1, 2, 0, 3)

    def attend(
        self, out: Tensor, statistics: Tensor, q: Tensor, sequences: Tensor, scale: float
    ) -> None:
        out.zero_()
        statistics[..., ORIGIN], statistics[..., LSE] = 0, -math.inf
        for chunk in self.chunks(q, sequences):
            probabilities, of_rows = self.probabilities(q, chunk, scale)
            out[chunk.tokens] = _packed(probabilities @ self.grouped(self.v[chunk.keys]))
            statistics[chunk.tokens] = _packed(of_rows)

    def differentiate(
        self,
        q: Tensor,
        grad_out: Tensor,
        sequences: Tensor,
        scale: float,
        grad_lse: Tensor | None = None,
    ) -> list[Tensor]:
        grads = [torch.zeros_like(x, dtype=torch.float32) for x in (q, self.k, self.v)]
        for chunk in self.chunks(q, sequences):
            probabilities, _ = self.probabilities(q, chunk, scale)
            queries, grad = self.grouped(q[chunk.tokens]), self.grouped(grad_out[chunk.tokens])
            weighted = probabilities * (grad @ self.grouped(self.v[chunk.keys]).mT)
            delta = weighted.sum(-1, keepdim=True)
            if grad_lse is not None:
                delta -= self.grouped(grad_lse[chunk.tokens, :, None])
            grad_scores = (weighted - probabilities * delta) * scale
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
    picks: Tensor,
    q: Tensor,
    compressed: _Branch,
    sequences: Tensor,
    settings: Settings,
    scale: float,
) -> None:
    picks.fill_(-1)
    per_block = settings.block_size // settings.kernel_stride
    overlap = -min(settings.pooling)
    for chunk in compressed.chunks(q, sequences):
        own = chunk.positions // settings.block_size
        blocks = torch.arange(max(int(own[-1]) + 1, 0))
        shares = compressed.probabilities(q, chunk, scale)[0].sum(1)
        shares = pad(shares, (overlap, len(blocks) * per_block))
        scores = shares.new_zeros(*shares.shape[:2], len(blocks))
        for offset, weight in settings.pooling.items():
            scores += weight * shares[..., overlap + blocks * per_block + offset]
        forced = (blocks < settings.init_blocks) | (own - blocks < settings.local_blocks)
        scores = scores.nan_to_num_(0).masked_fill_(forced, math.inf).masked_fill_(blocks > own, -1)
        best = (
            scores.argsort(dim=-1, descending=True, stable=True)[..., : settings.topk].sort().values
        )
        picks[:, chunk.tokens, : best.shape[2]] = best.masked_fill_(best > own, -1)


def _list_sequences(
    table: Tensor,
    tokens: int,
    key_rows: int,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> None:
    keys = (
        (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).clamp(0, key_rows).cummax(0).values
    )
    ends = keys[1:] if key_ends is None else key_ends.clamp(keys[:-1], keys[1:])
    table.zero_()
    table[FIRST_TOKEN, 1:-1] = cu_seqlens.clamp(0, tokens).cummax(0).values
    table[FIRST_TOKEN, -1] = tokens
    table[FIRST_KEY, 1:-1] = keys
    table[KEY_COUNT, 1:-2] = ends - keys[:-1]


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
    schedule: str,
    cu_seqlens_k: Tensor | None,
) -> None:
    _list_sequences(sequences, len(q), len(k), cu_seqlens, cu_seqlens_k)
    branch = _selected(k, v, block_indices, block_size)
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
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    block_size: int,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    branch = _selected(k, v, block_indices, block_size)
    grad_lse = None
    if grad_statistics is not None:
        grad_lse = (grad_statistics[..., LSE] * LOG2_E).where(statistics[..., LSE] > -math.inf, 0)
    grads = branch.differentiate(q, grad_out, sequences, scale_of(q, softmax_scale), grad_lse)
    for target, grad in zip((grad_q, grad_k, grad_v), grads, strict=True):
        target.copy_(grad)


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
    values: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    settings, scale = Settings(*values), scale_of(q, softmax_scale)
    _list_sequences(sequences, len(q), len(k), cu_seqlens, cu_seqlens_k, key_ends)
    compressed = _compressed(k_compressed, v_compressed, settings)
    _choose_blocks(block_indices, q, compressed, sequences, settings, scale)
    selected, sliding = (
        _selected(k, v, block_indices, settings.block_size),
        _sliding(k, v, settings),
    )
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
    grad_gates: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    statistics: Tensor,
    block_indices: Tensor,
    sequences: Tensor,
    values: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    settings, scale = Settings(*values), scale_of(q, softmax_scale)
    three = (
        _compressed(k_compressed, v_compressed, settings),
        _selected(k, v, block_indices, settings.block_size),
        _sliding(k, v, settings),
    )
    grad_out = grad_out.float().contiguous()
    compressed, selected, sliding = (
        branch.differentiate(q, grad_out * gates[..., i, None], sequences, scale)
        for i, branch in enumerate(three)
    )
    grad_q.copy_(selected[0] + sliding[0] + compressed[0])
    grad_k.copy_(selected[1] + sliding[1])
    grad_v.copy_(selected[2] + sliding[2])
    grad_k_compressed.copy_(compressed[1])
    grad_v_compressed.copy_(compressed[2])


def nsa_extend(
    out: Tensor,
    notes: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    k_position: Tensor,
    keys: Tensor,
    values: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
    settings: Sequence[int],
    rope_theta: float | None,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    cache = Contents(keys, values, k_compressed, v_compressed, recent_keys, lengths.clone())
    compression, rotated_q = Compression(k_weight, v_weight, k_position), torch.zeros_like(q)
    notes.fill_(-1)
    bounds = cu_seqlens.clamp(0, len(q)).cummax(0).values.tolist()
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds)):
        new, known = slice(first, end), max(int(lengths[sequence]), 0)
        notes[new, SEQUENCE], notes[new, LATER] = sequence, torch.arange(end - first).flip(0)
        if first < end and known + end - first <= max_length:
            notes[new, PLACE] = torch.arange(known, known + end - first)
            rotated_q[new] = _rotated(q[new], notes[new, PLACE], rope_theta)
            own = Contents(*(each[sequence] for each in cache))
            _append(own, known, k[new], v[new], compression, Settings(*settings), rope_theta)
        cache.lengths[sequence] = min(known + end - first, max_length + 1)

    tensors = cache.as_arguments(rotated_q, gates, cu_seqlens, max_length)
    arguments: Any = *tensors, settings, softmax_scale, schedule
    nsa_attention(out, *contract.nsa_attention(*arguments)[1:], *arguments)


def nsa_commit(
    out: Tensor, notes: Tensor, k: Tensor, recent_keys: Tensor, lengths: Tensor, max_length: int
) -> None:
    (sequence, place, later), size = notes.T, recent_keys.shape[1]
    recent, last = (place >= 0) & (later < size), (sequence >= 0) & (later == 0)
    out[(sequence >= 0) & (place < 0)] = math.nan
    recent_keys[sequence[recent], place[recent] % size] = k[recent]
    lengths[sequence[last]] = place.where(place >= 0, max_length)[last] + 1


def _append(
    own: Contents,
    known: int,
    k: Tensor,
    v: Tensor,
    compression: Compression,
    settings: Settings,
    theta: float | None,
) -> None:
    """To one sequence."""
    size, stride, length = settings.kernel_size, settings.kernel_stride, known + len(k)
    positions = torch.arange(known, length)
    own.k[positions], own.v[positions] = _rotated(k, positions, theta), v
    history = torch.cat((own.recent_keys.roll(-known, 0), k))  # from position `known - size` on

    entries = torch.arange(*(max((each - size) // stride + 1, 0) for each in (known, length)))
    taps = stride * entries[:, None] + torch.arange(size)

    def mapped(windows: Tensor, weight: Tensor) -> Tensor:
        return (windows.permute(2, 0, 1, 3).flatten(2) @ weight).transpose(0, 1)

    shift = mapped(compression.k_position.transpose(0, 1)[None], compression.k_weight)
    new_keys = mapped(history[taps - known + size], compression.k_weight) + shift
    own.k_compressed[entries] = _rotated(new_keys, stride * entries, theta)
    own.v_compressed[entries] = mapped(own.v[taps], compression.v_weight)


def _rotated(x: Tensor, positions: Tensor, theta: float | None) -> Tensor:
    out = x.clone()
    if theta is not None:
        nsa_rotate(out, x, positions, theta, False)
    return out


def nsa_unfold(windows: Tensor, x: Tensor, starts: Tensor, size: int, stride: int) -> None:
    used, tokens = _window_tokens(starts, size, len(x))
    windows.zero_()[used] = x[tokens].transpose(1, 2)


def nsa_fold(x: Tensor, windows: Tensor, starts: Tensor, tokens: int, stride: int) -> None:
    used, sources = _window_tokens(starts, windows.shape[2], tokens)
    rows = windows[used].transpose(1, 2).flatten(0, 1).float()
    x.copy_(rows.new_zeros(x.shape).index_add_(0, sources.flatten(), rows))


def _window_tokens(starts: Tensor, size: int, tokens: int) -> tuple[Tensor, Tensor]:
    used = (starts >= 0) & (starts <= tokens - size)
    return used, starts[used, None] + torch.arange(size)


def nsa_locate(places: Tensor, cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> None:
    sequences = new_table(cu_seqlens)
    _list_sequences(sequences, tokens, tokens, cu_seqlens)
    places.zero_()
    token_positions, starts, entry_positions = places.split([tokens, *[tokens // stride] * 2])
    starts.fill_(-1)
    for first, end in itertools.pairwise(sequences[FIRST_TOKEN, 1:-1].tolist()):
        positions = torch.arange(end - first)
        token_positions[first:end] = positions
        entries = positions[: max(end - first - size + 1, 0) : stride]
        rows = slice(first // stride, first // stride + len(entries))
        starts[rows], entry_positions[rows] = first + entries, entries


def nsa_rotate(out: Tensor, x: Tensor, positions: Tensor, theta: float, backwards: bool) -> None:
    half = x.shape[2] // 2
    angles = positions[:, None, None] * theta ** -(torch.arange(half, dtype=torch.float64) / half)
    cos, sin = angles.cos().float(), angles.sin().float() * (-1 if backwards else 1)
    low, high = x.split(half, 2)
    out.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), 2))
