"""PyTorch's attention under a mask, on the keys and values that `kv_b_proj` gives each head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import build_selection_mask

from cann_ops_tilelang._sizes import ceil_div, chunks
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
    def target(self, q: Tensor) -> DenseTarget:
        with torch.no_grad():
            spans = (slice(at, at + count) for at, count in chunks(self._capacity, 4 * _KEY_TILE))
            k = torch.cat([self._expand(span)[0].transpose(1, 2) for span in spans], 1)
        return DenseTarget(self._starts, self._ends, self._places, q, k, self._layer.scaling)

    @torch.compiler.disable  # Each span of keys would be another graph.
    def _attend(self, q: Tensor, windows: Tensor, on_host: Tensor) -> tuple[Tensor, Any]:
        span = _span(on_host, self._capacity)
        ranks = torch.arange(span.start, span.stop, dtype=windows.dtype, device=q.device)
        starts, ends = windows[..., :1], windows[..., 1:]
        is_padding = ends <= starts  # Not every back end takes a row without a key.
        mask = ((ranks >= starts) & (ranks < ends)) | is_padding
        keys, values = self._expand(span)
        out = _masked(self._layer, q, keys, values, mask)
        return out.masked_fill(is_padding, 0), lambda: q.detach()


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
    out = scaled_dot_product_attention(q, keys, values, mask, scale=layer.scaling)
    return out.transpose(1, 2).flatten(2)
