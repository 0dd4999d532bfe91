"""Attention to the picks in latent space.

`kv_b_proj` expands a latent key to a key and a value for each head. Here its first half moves to
the queries and its second to the results, so that the cache is read as it lies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cann_ops_tilelang import attention_mass, sparse_mla
from cann_ops_tilelang.attention.mla.cache import has_kernel_limits
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.integrations.transformers._dsa.projections import affine_map
from cann_ops_tilelang.integrations.transformers._dsa.rows import first_keys


class Attention(NamedTuple):
    """Two stages for a chunk, so that its projected queries are freed before it attends."""

    # From the queries' parts without RoPE and with it.
    queries: Callable[[Tensor, Tensor], Any]
    # From them and what each sees, to `o_proj`'s input and the chunk's part of a target, if any.
    attend: Callable[..., tuple[Tensor, Callable[[], Tensor] | None]]


def in_latent_space(layer: Any, latent: Tensor, rope: Tensor, with_mass: bool) -> Attention:
    widths = [layer.qk_nope_head_dim, layer.v_head_dim]
    matrix, bias = affine_map(layer.kv_b_proj, latent)
    to_keys, to_values = matrix.unflatten(1, (-1, sum(widths))).split(widths, 2)
    to_keys, to_values = to_keys.permute(1, 2, 0), to_values.transpose(0, 1)
    dtype, sinks = kernel_dtype(latent), layer.sink_logits()
    _, capacity, width = latent.shape
    to_keys = _widened(to_keys, LATENT_DIM)
    pages = _widened(latent.to(dtype), LATENT_DIM)  # a page for each sequence

    def rope_part(x: Tensor) -> Tensor | None:
        return _widened(x.to(dtype), ROPE_DIM) if x.shape[2] else None

    rope_pages = rope_part(rope)

    def queries(q_nope: Tensor, q_rope: Tensor) -> tuple[Tensor, Tensor | None]:
        return _by_head(q_nope.flatten(0, 1), to_keys).to(dtype), rope_part(q_rope.flatten(0, 1))

    def attend(q: tuple[Tensor, Tensor | None], picks: Tensor) -> tuple[Tensor, Any]:
        lists = q[0], pages, picks.flatten(0, 1)
        others: dict[str, Any] = {"q_rope": q[1], "rope": rope_pages}
        others["offsets"] = first_keys(picks, capacity).flatten()
        out, lse = sparse_mla(
            *lists, layer.scaling, **others, sinks=sinks, value_dim=pages.shape[2], return_lse=True
        )
        values = _by_head(out[..., :width].to(matrix.dtype), to_values)
        if bias is not None:  # That of the keys moves all of a query's scores alike.
            values = values + bias.unflatten(0, (-1, sum(widths)))[:, widths[0] :]

        def mass() -> Tensor:
            with torch.no_grad():
                whole = lse if sinks is None else lse.logaddexp(sinks)
                return attention_mass(*lists, whole, layer.scaling, **others).view(picks.shape)

        return values.reshape(*picks.shape[:2], -1), mass if with_mass else None

    return Attention(queries, attend)


def _widened(x: Tensor, width: int) -> Tensor:
    """With zeros, to the one width that has kernels."""
    return pad(x, (0, width - x.shape[2])) if x.shape[2] < width and has_kernel_limits(x) else x


def kernel_dtype(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype == torch.float16 else x.dtype


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """`[tokens, heads, inputs]` times `[heads, inputs, outputs]`."""
    return (x.transpose(0, 1) @ matrices).transpose(0, 1)
