"""Takes a padded or packed batch apart, so that XAttention sees each sequence alone."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

# Some tokens of a sequence. A slice is read where it lies, and a list of them is gathered.
Tokens = slice | Tensor


class SequenceGroup(NamedTuple):
    """Neighbouring sequences that are padded alike, or one document of a packed row."""

    rows: slice
    queries: Tokens
    keys: Tokens


class _NotATensorError(ValueError, AttributeError):
    """A refusal that `hasattr` understands too."""


@dataclass(frozen=True)
class Sequences:
    """Stands in for a causal mask, on its way from transformers' mask interface to a layer."""

    mask_arguments: dict[str, Any]  # from which a layer that stays exact makes the mask
    filled: int  # A static cache has more keys than that.
    groups: list[SequenceGroup] | None = None  # None if each row is one whole sequence
    is_padded: bool = False

    # `generate` makes a static cache's mask ahead, and the model then asks it for this.
    ndim = 0

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensorError(
            "enable_xattention needs a model that leaves its mask to the attention, but this one "
            f"works on it first (it asked for the mask's {name})"
        )

    @classmethod
    def of(cls, mask_arguments: dict[str, Any], real: Tensor | None, filled: int) -> "Sequences":
        """`real` is False at the padding of each row of keys. To read it waits for the device."""
        if real is None:
            return cls(mask_arguments, filled)
        on_host, q_length = real[:, :filled].cpu(), mask_arguments["q_length"]
        if on_host.all():
            return cls(mask_arguments, filled)
        changes = on_host.diff(dim=0).any(1).nonzero().flatten() + 1
        groups = [
            SequenceGroup(
                slice(first, end), _tokens(on_host[first, -q_length:]), _tokens(on_host[first])
            )
            for first, end in itertools.pairwise([0, *changes.tolist(), len(real)])
            if on_host[first, -q_length:].any()
        ]
        return cls(mask_arguments, filled, groups, is_padded=True)

    def packed(self, documents: Tensor) -> "Sequences":
        """Cut wherever the tokens' numbers change. To read them waits for the device."""
        groups = []
        for row, numbers in enumerate(documents.cpu()):
            changes = numbers.diff().nonzero().flatten() + 1
            for first, end in itertools.pairwise([0, *changes.tolist(), len(numbers)]):
                groups.append(
                    SequenceGroup(slice(row, row + 1), slice(first, end), slice(first, end))
                )
        return replace(self, groups=groups)

    def attend(
        self, attention: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """`[batch, q_length, H, Dv]`, with zeros at the padding."""
        q_length, kv_length = self.mask_arguments["q_length"], self.mask_arguments["kv_length"]
        # If the mask hides no earlier key, it need not know how many a pruned cache has kept.
        sees_all = self.groups is None and self.filled == kv_length
        if q.shape[2] != q_length or not (sees_all or k.shape[2] == kv_length):
            raise ValueError(
                f"the model made its mask for {q_length} queries and {kv_length} keys, but a layer "
                f"has {q.shape[2]} and {k.shape[2]}: layers may hold different numbers of keys "
                "only in a dynamic cache without padding"
            )
        if self.groups is None:
            end = None if sees_all else self.filled
            return attention(q, k[:, :, :end], v[:, :, :end]).transpose(1, 2)
        out = v.new_zeros(len(q), q_length, q.shape[1], v.shape[3])
        for rows, queries, keys in self.groups:
            part = attention(q[rows, :, queries], k[rows, :, keys], v[rows, :, keys])
            out[rows, queries] = part.transpose(1, 2).to(out.dtype)
        return out


def _tokens(real: Tensor) -> Tokens:
    (places,) = torch.where(real)
    first, last = int(places[0]), int(places[-1])
    return slice(first, last + 1) if last - first + 1 == len(places) else places
