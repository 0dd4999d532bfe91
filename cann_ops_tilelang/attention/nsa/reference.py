"""What NSA's references share: one branch as masked dense attention in FP32, in plain PyTorch."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang.attention.nsa.contract import FIRST_KEY, FIRST_TOKEN, KEY_COUNT, LSE, ORIGIN

# Bounds the scores that exist at one time.
_SCORES = 2**23


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class Chunk:
    """Some queries of one sequence, and its keys."""

    tokens: slice
    positions: Tensor  # [tokens, 1]
    keys: slice
    last_tokens: Tensor  # [keys]: the position of the last token that each key stands for


@dataclass(frozen=True)
class Branch:
    """Causal attention to keys that stand for `size` tokens each, where `allows` also holds."""

    k: Tensor
    v: Tensor
    allows: Callable[[Chunk], Tensor | bool]
    size: int = 1
    stride: int = 1

    def chunks(self, q: Tensor, sequences: Tensor) -> Iterator[Chunk]:
        for column, following in itertools.pairwise(sequences.T[1:-1].tolist()):
            first, end, length = column[FIRST_TOKEN], following[FIRST_TOKEN], column[KEY_COUNT]
            first_key = column[FIRST_KEY] // self.stride
            count = max((length - self.size) // self.stride + 1, 0)
            keys = slice(first_key, first_key + count)
            last_tokens = torch.arange(count) * self.stride + self.size - 1
            for token in range(first, end, step := max(_SCORES // (q.shape[1] * (count + 1)), 1)):
                tokens = slice(token, min(token + step, end))
                positions = torch.arange(tokens.start, tokens.stop)[:, None] - end + length
                yield Chunk(tokens, positions, keys, last_tokens)

    def probabilities(self, q: Tensor, chunk: Chunk, scale: float) -> tuple[Tensor, Tensor]:
        """The probabilities as [Hkv, G, tokens, keys], and the rows' statistics."""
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
    ) -> Gradients:
        grads = Gradients(*(torch.zeros_like(x, dtype=torch.float32) for x in (q, self.k, self.v)))
        for chunk in self.chunks(q, sequences):
            probabilities, _ = self.probabilities(q, chunk, scale)
            queries, grad = self.grouped(q[chunk.tokens]), self.grouped(grad_out[chunk.tokens])
            weighted = probabilities * (grad @ self.grouped(self.v[chunk.keys]).mT)
            delta = weighted.sum(-1, keepdim=True)
            if grad_lse is not None:
                delta -= self.grouped(grad_lse[chunk.tokens, :, None])
            grad_scores = (weighted - probabilities * delta) * scale
            grads.q[chunk.tokens] = _packed(grad_scores @ self.grouped(self.k[chunk.keys]))
            grads.k[chunk.keys] += _packed((grad_scores.mT @ queries).sum(1, keepdim=True))
            grads.v[chunk.keys] += _packed((probabilities.mT @ grad).sum(1, keepdim=True))
        return grads


def _packed(grouped: Tensor) -> Tensor:
    return grouped.permute(2, 0, 1, 3).flatten(1, 2)


def list_sequences(
    table: Tensor,
    tokens: int,
    key_rows: int,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> None:
    """Fill the table of sequences, which `contract.py` describes."""
    keys = (
        (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).clamp(0, key_rows).cummax(0).values
    )
    ends = keys[1:] if key_ends is None else key_ends.clamp(keys[:-1], keys[1:])
    table.zero_()
    table[FIRST_TOKEN, 1:-1] = cu_seqlens.clamp(0, tokens).cummax(0).values
    table[FIRST_TOKEN, -1] = tokens
    table[FIRST_KEY, 1:-1] = keys
    table[KEY_COUNT, 1:-2] = ends - keys[:-1]
