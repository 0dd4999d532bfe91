"""Runs a call with a cache: adds its tokens, and decodes them if they are few."""

import math
from types import SimpleNamespace

import torch
from torch import Tensor

from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.nsa.contract import Compression, Contents
from cann_ops_tilelang.attention.nsa.cuda.step_plan import Splits


def append(
    kernels: SimpleNamespace,
    tokens: tuple[Tensor, Tensor, Tensor],
    compression: Compression,
    cache: Contents,
    max_length: int,
    rope_theta: float | None,
    notes: Tensor,
    scratch: list[Tensor],
) -> None:
    table, new_lengths, rotated_q, slot_notes, k_windows, v_windows, k_mapped, v_mapped = scratch
    q, k, v = map(as_aligned, tokens)
    rope = (0, 0.0) if rope_theta is None else (1, math.log2(rope_theta))
    history = cache.recent_keys, cache.lengths, max_length, *rope
    staged = notes, new_lengths, rotated_q, slot_notes, k_windows, v_windows
    kernels.stage(
        q, k, v, as_aligned(compression.k_position), table, cache.k, cache.v, *history, *staged
    )
    torch.bmm(k_windows, compression.k_weight, out=k_mapped)
    torch.bmm(v_windows, compression.v_weight, out=v_mapped)
    kernels.write_entries(
        k_mapped, v_mapped, slot_notes, cache.k_compressed, cache.v_compressed, *rope
    )


def decode(
    kernels: SimpleNamespace,
    q: Tensor,
    gates: Tensor,
    cache: Contents,
    notes: Tensor,
    scale: float,
    splits: Splits,
    out: Tensor,
    scratch: list[Tensor],
) -> None:
    scores, picks, *results = scratch
    entries = cache.k_compressed, cache.v_compressed
    kernels.decode_entries(q, *entries, notes, scale, splits.compressed, scores, *results)
    kernels.decode_blocks(scores, results[0], notes, scale, splits.compressed, picks)
    kernels.decode_tokens(q, cache.k, cache.v, notes, scale, *splits, picks, *results)
    kernels.decode_merge(*results, as_aligned(gates), scale, *splits, out)
