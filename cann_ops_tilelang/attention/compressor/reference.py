"""`compress_kv` in plain PyTorch, which is also its CPU back end."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def compress_kv(
    entries: Tensor,
    cu_entries: Tensor,
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> None:
    groups = _Groups(cu_seqlens, len(values), ratio, overlap)
    pooled = (groups.weights(gates, bias) * groups.terms(values)).sum(1)
    entries.zero_()[: len(pooled)] = pooled
    cu_entries.copy_(groups.cu_entries)


def compress_kv_backward(
    grad_values: Tensor,
    grad_gates: Tensor,
    grad_bias: Tensor,
    grad_entries: Tensor,
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> None:
    groups = _Groups(cu_seqlens, len(values), ratio, overlap)
    weights, terms = groups.weights(gates, bias), groups.terms(values)
    grad_terms = weights * grad_entries[: len(terms), None].contiguous()
    grad_logits = groups.by_group(grad_terms * (terms - (weights * terms).sum(1, keepdim=True)))
    grad_values.zero_()[groups.tokens] = groups.by_group(grad_terms).to(values.dtype)
    grad_gates.zero_()[groups.tokens] = grad_logits.to(gates.dtype)
    if bias is not None:
        grad_bias.copy_(grad_logits.sum(0))


class _Groups:
    """The complete groups of all sequences, end to end. Each has an entry."""

    def __init__(self, cu_seqlens: Tensor, tokens: int, ratio: int, overlap: bool) -> None:
        offsets = cu_seqlens.long().clamp(0, tokens).cummax(0).values
        counts = offsets.diff() // ratio
        self.cu_entries = pad(counts.cumsum(0), (1, 0))
        sequence = torch.repeat_interleave(counts)
        number = torch.arange(len(sequence)) - self.cu_entries[sequence]
        self.tokens = (offsets[sequence] + number * ratio)[:, None] + torch.arange(ratio)
        self._is_first, self._overlap = (number == 0)[:, None, None], overlap

    def terms(self, values: Tensor) -> Tensor:
        return self._by_entry(values[self.tokens].float(), missing=0)

    def weights(self, gates: Tensor, bias: Tensor | None) -> Tensor:
        logits = gates[self.tokens].float()
        if bias is not None:
            logits += bias
        return self._by_entry(logits, missing=-math.inf).softmax(1)

    def _by_entry(self, by_group: Tensor, missing: float) -> Tensor:
        """From `[groups, ratio, W]` to `[entries, terms, columns of an entry]`."""
        if not self._overlap:
            return by_group.contiguous()
        for_next, own = by_group.chunk(2, 2)
        return torch.cat((for_next.roll(1, 0).masked_fill(self._is_first, missing), own), 1)

    def by_group(self, by_entry: Tensor) -> Tensor:
        """The other way. What no entry covers is zero."""
        if not self._overlap:
            return by_entry
        previous, own = by_entry.chunk(2, 1)
        return torch.cat((previous.masked_fill(self._is_first, 0).roll(-1, 0), own), 2)
