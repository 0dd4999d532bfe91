"""The ops that extend a cache, in plain PyTorch. It is also the CPU back end."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.nsa.compression.reference import nsa_rotate
from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.decode import prefill
from cann_ops_tilelang.attention.nsa.decode.contract import (
    POSITION,
    SEQUENCE,
    TOKENS_AFTER,
    Contents,
)
from cann_ops_tilelang.attention.nsa.native import reference as native


class _Compression(NamedTuple):
    k_weight: Tensor
    v_weight: Tensor
    k_position: Tensor


def nsa_extend(
    out: Tensor,
    token_info: Tensor,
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
    compression, rotated_q = _Compression(k_weight, v_weight, k_position), torch.zeros_like(q)
    token_info.fill_(-1)
    bounds = cu_seqlens.clamp(0, len(q)).cummax(0).values.tolist()
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds)):
        new, known = slice(first, end), max(int(lengths[sequence]), 0)
        token_info[new, SEQUENCE], token_info[new, TOKENS_AFTER] = (
            sequence,
            torch.arange(end - first).flip(0),
        )
        if first < end and known + end - first <= max_length:
            token_info[new, POSITION] = torch.arange(known, known + end - first)
            rotated_q[new] = _rotated(q[new], token_info[new, POSITION], rope_theta)
            own = Contents(*(each[sequence] for each in cache))
            _append(own, known, k[new], v[new], compression, Settings(*settings), rope_theta)
        cache.lengths[sequence] = min(known + end - first, max_length + 1)

    prefill.attend(
        native.nsa_attention,
        out,
        rotated_q,
        gates,
        cu_seqlens,
        cache,
        max_length,
        settings,
        softmax_scale,
        schedule,
    )


def nsa_commit(
    out: Tensor,
    token_info: Tensor,
    k: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
) -> None:
    (sequence, position, tokens_after), size = token_info.T, recent_keys.shape[1]
    recent, last = (position >= 0) & (tokens_after < size), (sequence >= 0) & (tokens_after == 0)
    out[(sequence >= 0) & (position < 0)] = math.nan
    recent_keys[sequence[recent], position[recent] % size] = k[recent]
    lengths[sequence[last]] = position.where(position >= 0, max_length)[last] + 1


def _append(
    own: Contents,
    known: int,
    k: Tensor,
    v: Tensor,
    compression: _Compression,
    settings: Settings,
    theta: float | None,
) -> None:
    """Write the tokens of one sequence after its `known` ones, and the entries they complete."""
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
