"""Takes a padded batch apart, so that XAttention sees each sequence as if it were alone."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

# Some tokens of a sequence. A slice is read where it lies, and a list of them is gathered.
Tokens = slice | Tensor


class Run(NamedTuple):
    """Neighbouring sequences that are padded alike."""

    rows: slice
    queries: Tokens
    keys: Tokens


class _NotATensorError(ValueError, AttributeError):
    """A refusal that `hasattr` understands too."""


@dataclass(frozen=True)
class Sequences:
    """Stands in for a causal mask, on its way from transformers' mask interface to a layer."""

    q_length: int
    kv_length: int
    filled: int  # A static cache has more keys than that.
    runs: list[Run] | None  # None without padding

    # `generate` makes a static cache's mask ahead, and the model then asks it for this.
    ndim = 0

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensorError(
            "enable_xattention needs a model that leaves its mask to the attention, but this one "
            f"works on it first (it asked for the mask's {name})"
        )

    @classmethod
    def of(cls, real: Tensor | None, q_length: int, kv_length: int, filled: int) -> "Sequences":
        """`real` is False at the padding of each row of keys. To read it waits for the device."""
        if real is None:
            return cls(q_length, kv_length, filled, None)
        on_host = real[:, :filled].cpu()
        if on_host.all():
            return cls(q_length, kv_length, filled, None)
        changes = on_host.diff(dim=0).any(1).nonzero().flatten() + 1
        runs = [
            Run(slice(first, end), _tokens(on_host[first, -q_length:]), _tokens(on_host[first]))
            for first, end in itertools.pairwise([0, *changes.tolist(), len(real)])
            if on_host[first, -q_length:].any()
        ]
        return cls(q_length, kv_length, filled, runs)

    def attend(
        self, attention: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """`[batch, q_length, H, Dv]`, with zeros at the padding."""
        if (q.shape[2], k.shape[2]) != (self.q_length, self.kv_length):
            raise ValueError(
                f"the model made its mask for {self.q_length} queries and {self.kv_length} keys, "
                f"but a layer has {q.shape[2]} and {k.shape[2]}"
            )
        if self.runs is None:
            out = attention(q, k[:, :, : self.filled], v[:, :, : self.filled])
            return out.transpose(1, 2).contiguous()
        out = v.new_zeros(len(q), self.q_length, q.shape[1], v.shape[3])
        for rows, queries, keys in self.runs:
            part = attention(q[rows, :, queries], k[rows, :, keys], v[rows, :, keys])
            out[rows, queries] = part.transpose(1, 2).to(out.dtype)
        return out


def _tokens(real: Tensor) -> Tokens:
    (places,) = torch.where(real)
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first + 1 == len(places) else places
