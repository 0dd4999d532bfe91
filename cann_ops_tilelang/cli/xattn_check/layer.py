"""Reads the two forms in which XAttention's users save a layer's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_number,
    require_one_of,
    require_tensors,
)
from cann_ops_tilelang.attention.xattention import contract

_FORMS = "query, key, stride and threshold, or Q and K"
_DEFAULTS = {"block_size": 128, "chunk_size": 4096, "stride": 8, "threshold": 0.9}


@dataclass(frozen=True)
class Layer:
    q: Tensor
    k: Tensor
    block_size: int
    chunk_size: int
    stride: int
    threshold: float | list[float]
    layer_id: object
    density: float | None
    mask: Tensor | None
    sums: Tensor | None


def read_layer(saved: Mapping[str, Any], chunk_size: int | None) -> Layer:
    """Raises `TypeError` or `ValueError` in the file's own words. `chunk_size` overrides its."""
    given = {key: value for key, value in saved.items() if value is not None}
    long_form = ("query" in given or "key" in given) and not ("Q" in given and "K" in given)
    required = ("query", "key", "stride", "threshold") if long_form else ("Q", "K")
    if missing := [key for key in required if key not in given]:
        raise ValueError(f"it lacks {' and '.join(missing)}; it must hold {_FORMS}")
    given = _DEFAULTS | given | ({} if chunk_size is None else {"chunk_size": chunk_size})

    sizes = {key: _plain(given[key]) for key in ("block_size", "chunk_size", "stride")}
    require_integers(**sizes)
    require_one_of("block_size", sizes["block_size"], contract.BLOCK_SIZES)
    if sizes["chunk_size"] <= 0 or sizes["chunk_size"] % sizes["block_size"]:
        raise ValueError(
            f"the chunk size must be a positive multiple of the block size ({sizes['block_size']}),"
            f" got {sizes['chunk_size']}"
        )

    threshold = _plain(given["threshold"])
    if long_form and isinstance(threshold, list) and threshold:
        threshold = threshold[0]
    density = _plain(given.get("density"))
    return Layer(
        *_states(given, *required[:2], sizes["block_size"]),
        **sizes,
        threshold=threshold,
        layer_id=_plain(given.get("layer_id")),
        density=None if density is None else require_number("density", density),
        mask=_tensor(given, "mask") if "mask" in given else None,
        sums=_tensor(given, "attn_sums") if "attn_sums" in given else None,
    )


def _states(
    given: Mapping[str, Any], q_name: str, k_name: str, block_size: int
) -> tuple[Tensor, Tensor]:
    q, k = _tensor(given, q_name), _tensor(given, k_name)
    contract.check_states(q_name, q, k_name, k)
    contract.require_last_positions(q_name, q, k, "a causal mask")
    if (k.shape[2] - q.shape[2]) % block_size:
        raise ValueError(
            f"in the three-stage form, Lk - Lq must be a multiple of block_size ({block_size}), "
            f"got {k.shape[2]} - {q.shape[2]}"
        )
    for name, states in ((q_name, q), (k_name, k)):
        if states.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {list(states.shape)}")
        # Both forms would keep every block, and agree about nothing.
        if not states.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    return q, k


def _tensor(given: Mapping[str, Any], name: str) -> Tensor:
    tensor = given[name]
    require_tensors(**{name: tensor})
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor that holds its values")
    return tensor.detach()


def _plain(value: object) -> Any:
    """A tensor or tuple as a list, and one of a single entry as that entry."""
    if isinstance(value, Tensor) and not value.is_meta:
        value = value.to_dense().flatten().tolist()
    if isinstance(value, (list, tuple)):
        entries = [_plain(entry) for entry in value]
        return entries[0] if len(entries) == 1 else entries
    return value
