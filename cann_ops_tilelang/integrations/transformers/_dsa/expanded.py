"""PyTorch's attention under a mask, on the keys and values that `kv_b_proj` gives each head."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.masking_utils import build_selection_mask

from cann_ops_tilelang._sizes import ceil_div, chunks
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks
from cann_ops_tilelang.integrations.transformers._dsa.latent import Attention
from cann_ops_tilelang.integrations.transformers._dsa.projections import obstacle
from cann_ops_tilelang.integrations.transformers._dsa.rows import Rows, first_keys, take
from cann_ops_tilelang.integrations.transformers._dsa.training.step import Step
from cann_ops_tilelang.integrations.transformers._dsa.training.targets import DenseTarget

# A chunk's keys start and end at multiples of this, as cuDNN plans anew for each number of them.
_KEY_TILE = 1024


def under_picks(layer: Any, latent: Tensor, rope: Tensor) -> Attention:
    """As the stock code does."""
    keys, values = layer.expand_kv(latent[:, None], rope[:, None])

    def attend(q: Tensor, picks: Tensor) -> tuple[Tensor, None]:
        return _masked(layer, q, keys, values, build_selection_mask(picks, keys.shape[2])), None

    return Attention(_joined, attend)


class Dense:
    """The warm-up's attention to every visible key. A chunk expands only the keys that it sees."""

    def __init__(self, layer: Any, latent: Tensor, rope: Tensor, rows: Rows, step: Step) -> None:
        self._layer, self._capacity = layer, rows.mask.shape[-1] - 1
        self._starts, self._ends = map(rows.own, rows.windows(self._capacity))
        # A rank that no token has gets any token's key, which no query sees.
        places = rows.places(self._capacity).view(len(latent), -1)
        self._places = places.clamp(0, rows.length - 1).long()
        self._expand = _expansion(layer, take(latent, self._places), take(rope, self._places))

        first = first_keys(self._starts, self._capacity)
        windows = torch.stack((self._starts - first, self._ends - first), 2)
        if step.windows_on_host is None:
            step.windows_on_host = windows.cpu()
        self.windows = windows, step.windows_on_host

    def attention(self) -> Attention:
        return Attention(_joined, self._attend)

    @torch.compiler.disable
    def target(self, q: Tensor, with_lse: bool) -> DenseTarget:
        """It needs an `lse` if a head's softmax has other terms than the keys of the loss."""
        with torch.no_grad():
            spans = (slice(at, at + count) for at, count in chunks(self._capacity, 4 * _KEY_TILE))
            k = torch.cat([self._expand(span)[0].transpose(1, 2) for span in spans], 1)
            lse = in_chunks(functools.partial(self._lse, k), q, *self.windows) if with_lse else None
        return DenseTarget(self._starts, self._ends, self._places, q, k, self._layer.scaling, lse)

    @torch.compiler.disable  # Each span of keys would be another graph.
    def _attend(self, q: Tensor, windows: Tensor, on_host: Tensor) -> tuple[Tensor, Any]:
        span = _span(on_host, self._capacity)
        # Not every back end takes a row without a key.
        is_padding = windows[..., 1:] <= windows[..., :1]
        keys, values = self._expand(span)
        out = _masked(self._layer, q, keys, values, _visible(windows, span) | is_padding)
        return out.masked_fill(is_padding, 0), lambda: q.detach()

    def _lse(self, k: Tensor, q: Tensor, windows: Tensor, on_host: Tensor) -> Tensor:
        """With the sinks. PyTorch's attention does not return its own."""
        span, sinks = _span(on_host, self._capacity), self._layer.sink_logits()
        lse = q.new_full((), -torch.inf, dtype=torch.float32) if sinks is None else sinks
        q = q * self._layer.scaling
        for first in range(span.start, span.stop, _KEY_TILE):
            tile = slice(first, min(first + _KEY_TILE, span.stop))
            scores = torch.einsum("bthd,bshd->bths", q, k[:, tile]).float()
            scores.masked_fill_(~_visible(windows, tile)[:, :, None], -torch.inf)
            lse = scores.logsumexp(3).logaddexp(lse)
        return lse


def _visible(windows: Tensor, span: slice) -> Tensor:
    ranks = torch.arange(span.start, span.stop, dtype=windows.dtype, device=windows.device)
    return (ranks >= windows[..., :1]) & (ranks < windows[..., 1:])


def _expansion(layer: Any, latent: Tensor, rope: Tensor) -> Callable[[slice], Any]:
    if obstacle(layer.kv_b_proj) is None:
        return lambda span: layer.expand_kv(latent[:, None, span], rope[:, None, span])
    keys, values = layer.expand_kv(latent[:, None], rope[:, None])
    return lambda span: (keys[:, :, span], values[:, :, span])


def _span(windows: Tensor, capacity: int) -> slice:
    """It is never empty, so that every rank of `context_parallel` has the same graph."""
    seen = windows[windows[..., 1] > windows[..., 0]]
    start, end = (int(seen.min()), int(seen.max())) if len(seen) else (0, 1)
    return slice(start - start % _KEY_TILE, min(ceil_div(end, _KEY_TILE) * _KEY_TILE, capacity))


def _joined(q_nope: Tensor, q_rope: Tensor) -> Tensor:
    return torch.cat((q_nope, q_rope.to(q_nope.dtype)), 3)


def _masked(layer: Any, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    q, mask = q.transpose(1, 2), mask[:, None]
    if (sinks := layer.sink_logits()) is not None:
        q, keys, values, mask = _with_sinks(sinks / layer.scaling, q, keys, values, mask)
    out = scaled_dot_product_attention(q, keys, values, mask, scale=layer.scaling)
    return out.transpose(1, 2).flatten(2)


def _with_sinks(
    products: Tensor, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One more key, whose value is 0, and more columns, which give it each head's dot product.

    That is the sum of two 16-bit numbers, as one would round it. The kernels take 8 at a time.
    """
    high = products.to(q.dtype)
    columns = pad(torch.stack((high, (products - high).to(q.dtype)), 1), (0, 6))
    q = torch.cat((q, columns[:, None].expand(*q.shape[:3], -1)), 3)
    keys = pad(keys, (0, 8, 0, 1))
    keys[:, :, -1, -8:] = 1
    return q, keys, pad(values, (0, 0, 0, 1)), pad(mask, (0, 1), value=True)
