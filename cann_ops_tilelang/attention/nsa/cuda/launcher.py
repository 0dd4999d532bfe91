"""The NSA ops on a GPU, stage by stage."""

import functools
import math
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.nsa import contract
from cann_ops_tilelang.attention.nsa.contract import (
    BRANCHES,
    COMPRESSED,
    LSE,
    MAX_TOKENS,
    SELECTED,
    SLIDING,
    Compression,
    Contents,
    Settings,
    new_table,
    scale_of,
)
from cann_ops_tilelang.attention.nsa.cuda import programs, step_launcher
from cann_ops_tilelang.attention.nsa.cuda.plan import (
    BOTH,
    TERMS,
    BandArguments,
    Heads,
    Limits,
    UnroutedArguments,
    band_splits,
    near_reach,
)
from cann_ops_tilelang.attention.nsa.cuda.selected_launcher import (
    Backward,
    Finished,
    Forward,
    Terms,
    plan_branch,
)
from cann_ops_tilelang.attention.nsa.cuda.step_plan import StepPlan, make_step_plan

_FORWARD, _BACKWARD = False, True
_LIMITS = Limits()
# The parameters that a kernel ignores when it is built for a band.
_NO_BLOCKS = None, *UnroutedArguments()


class _Shares(NamedTuple):
    k: Tensor
    v: Tensor


def selected_attention(
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    schedule: str,
    cu_seqlens_k: Tensor | None,
) -> None:
    gpu, sizes = gpu_of(q), _sizes(q, k, sequences, cu_seqlens_k)
    selected = plan_branch(
        *sizes, block_size, block_indices.shape[2], schedule, _FORWARD, gpu.sms, _LIMITS
    )
    shape = selected.shape
    kernels = gpu.load(programs.selected_forward, shape.heads, shape.blocks)
    _list_sequences(kernels, sequences, shape.tokens, shape.key_rows, cu_seqlens, cu_seqlens_k)
    if selected.is_empty:
        _see_nothing(out, statistics)
        return
    listed, scale = _narrow(block_indices), scale_of(q, softmax_scale)
    inputs = Forward(as_aligned(q), as_aligned(k), as_aligned(v))
    selected.attend(kernels, inputs, listed, sequences, scale, out, statistics)


def selected_attention_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_out: Tensor,
    grad_statistics: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    out: Tensor,
    statistics: Tensor,
    sequences: Tensor,
    block_size: int,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    gpu, sizes = gpu_of(q), _sizes(q, k, sequences)
    selected = plan_branch(
        *sizes, block_size, block_indices.shape[2], schedule, _BACKWARD, gpu.sms, _LIMITS
    )
    shape = selected.shape
    kernels = gpu.load(programs.selected_backward, shape.heads, shape.blocks)
    if selected.is_empty:
        return
    inputs = Backward(as_aligned(q), as_aligned(k), as_aligned(v), as_aligned(grad_out))
    out, statistics = as_aligned(out), as_aligned(statistics)
    listed, scale = _narrow(block_indices), scale_of(q, softmax_scale)
    of_lse = (statistics, 0) if grad_statistics is None else (as_aligned(grad_statistics), 1)

    def make_terms(first_head: int, heads: int) -> Terms:
        terms = Terms(statistics.new_empty((shape.tokens, heads, TERMS)), first_head)
        kernels.row_terms(out, inputs.grad_out, statistics, *of_lse, *terms)
        return terms

    def merge(finished: Finished) -> None:
        if selected.key_major:
            kernels.merge_gradients(*finished[:2], None, scale, *finished[2:], grad_q, None)

    grads = grad_q, grad_k, grad_v
    selected.differentiate(kernels, inputs, make_terms, listed, sequences, scale, grads, merge)


def nsa_attention(
    out: Tensor,
    branches: Tensor,
    statistics: Tensor,
    block_indices: Tensor,
    sequences: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    key_ends: Tensor | None,
    values: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    settings, scale = Settings(*values), scale_of(q, softmax_scale)
    gpu, sizes = gpu_of(q), _sizes(q, k, sequences, cu_seqlens_k)
    selected = plan_branch(
        *sizes, settings.block_size, settings.topk, schedule, _FORWARD, gpu.sms, _LIMITS
    )
    shape = selected.shape
    kernels = gpu.load(programs.native_forward, shape.heads, settings)
    offsets = cu_seqlens, cu_seqlens_k, key_ends
    _list_sequences(kernels, sequences, shape.tokens, shape.key_rows, *offsets)
    if selected.is_empty:
        _see_nothing(branches, statistics)
        out.zero_()
        block_indices.fill_(-1)
        return

    tokens, gates = Forward(as_aligned(q), as_aligned(k), as_aligned(v)), as_aligned(gates.float())
    entries = Forward(tokens.q, _at_least_one(k_compressed), _at_least_one(v_compressed))
    results = list(zip(branches.unbind(), statistics.unbind(), strict=True))

    def attend_to_band(inputs: Forward, band: BandArguments, branch: int) -> None:
        mixing = int(branch == SLIDING), branches, gates, out
        kernels.band_forward(
            *inputs, sequences, *_NO_BLOCKS, *band, scale, *results[branch], *mixing
        )

    attend_to_band(entries, BandArguments.of_entries(settings), COMPRESSED)
    kernels.choose_blocks(
        entries.q, entries.k, statistics[COMPRESSED], sequences, scale, block_indices
    )
    selected.attend(kernels, tokens, block_indices, sequences, scale, *results[SELECTED])
    attend_to_band(tokens, BandArguments(window=settings.window_size), SLIDING)


def nsa_gate_gradient(grad_gates: Tensor, grad_out: Tensor, branches: Tensor) -> None:
    kernels = gpu_of(grad_out).load(programs.gating, grad_out.shape[2], dtype_name(grad_out))
    if grad_gates.numel():
        kernels.gate_gradient(as_aligned(branches), as_aligned(grad_out), grad_gates)


def nsa_branch_gradients(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_k_compressed: Tensor,
    grad_v_compressed: Tensor,
    grad_out: Tensor,
    grad_gates: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    gates: Tensor,
    statistics: Tensor,
    block_indices: Tensor,
    sequences: Tensor,
    values: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    settings, scale = Settings(*values), scale_of(q, softmax_scale)
    gpu, sizes = gpu_of(q), _sizes(q, k, sequences)
    limits = _LIMITS.in_place_of(BRANCHES * q.nbytes)
    selected = plan_branch(
        *sizes, settings.block_size, settings.topk, schedule, _BACKWARD, gpu.sms, limits
    )
    shape = selected.shape
    kernels = gpu.load(programs.native_backward, shape.heads, shape.blocks)
    if selected.is_empty:
        return
    grad_out, q, k, v, gates = map(as_aligned, (grad_out, q, k, v, gates.float()))
    grad_gates, statistics, block_indices = map(as_aligned, (grad_gates, statistics, block_indices))
    terms = gates.new_empty(BOTH + 1, *q.shape[:2], TERMS)
    near = block_indices.new_empty(block_indices.shape[:2])
    scaled = torch.empty_like(grad_out) if q.dtype == torch.float16 else grad_out
    kernels.gated_row_terms(statistics, gates, grad_gates, scale, terms, grad_out, scaled)
    tokens = Backward(q, k, v, scaled)
    entries = tokens._replace(k=_at_least_one(k_compressed), v=_at_least_one(v_compressed))
    window = BandArguments(window=settings.window_size)
    compressed = BandArguments.of_entries(settings)

    def add_bands(finished: Finished) -> None:
        bands = entries.k, entries.v, sequences, near, *compressed[:2], window.window
        kernels.bands_query_gradient(
            *tokens, terms, *bands, scale, int(selected.key_major), grad_q, *finished
        )

    selected_terms = Terms(terms[SELECTED], 0)
    selected.differentiate(
        *(kernels, tokens, lambda *_: selected_terms, block_indices, sequences, scale),
        *((grad_q, grad_k, grad_v), add_bands, near_reach(settings), near),
    )
    kernels.band_key_gradients(
        *tokens, terms, sequences, near, SLIDING, *window, scale, grad_k[None], grad_v[None]
    )

    splits = band_splits(shape, len(entries.k), gpu.sms, limits)
    part = (splits, *entries.k.shape), q.dtype
    shares = Workspace(_Shares, k=part, v=part, limit=limits.workspace_bytes).allocate(q)
    kernels.band_key_gradients(
        *entries, terms, sequences, near, COMPRESSED, *compressed, scale, *shares
    )
    for total, share in zip((grad_k_compressed, grad_v_compressed), shares, strict=True):
        torch.sum(share[:, : len(total)], 0, out=total)


def nsa_extend(
    out: Tensor,
    notes: Tensor,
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
    cache = Contents(keys, values, k_compressed, v_compressed, recent_keys, lengths)
    kernels, plan = _plan_extension(gpu_of(q), q.shape, keys.shape, dtype_name(q), *settings)
    if plan is None:
        return
    scratch = list(plan.workspace.allocate(q))
    table, new_lengths, rotated_q = scratch[:3]
    if plan.splits is None:
        new_lengths.copy_(lengths)
    _list_sequences(kernels, table, q.shape[0], q.shape[0], cu_seqlens)
    compression = Compression(k_weight, v_weight, k_position)
    step_launcher.append(
        kernels, (q, k, v), compression, cache, max_length, rope_theta, notes, scratch[:8]
    )
    if plan.splits is not None:
        scale = scale_of(q, softmax_scale)
        step_launcher.decode(
            kernels, rotated_q, gates, cache, notes, scale, plan.splits, out, scratch[8:]
        )
        return
    grown = cache._replace(lengths=new_lengths)
    tensors = grown.as_arguments(rotated_q, gates, cu_seqlens, max_length)
    arguments: Any = *tensors, settings, softmax_scale, schedule
    nsa_attention(out, *contract.nsa_attention(*arguments)[1:], *arguments)


def nsa_commit(
    out: Tensor, notes: Tensor, k: Tensor, recent_keys: Tensor, lengths: Tensor, max_length: int
) -> None:
    tokens, kv_heads, dim = k.shape
    kernels = gpu_of(k).load(programs.committing, kv_heads, dim, dtype_name(k), dtype_name(out))
    if tokens:
        kernels.commit(out, notes, as_aligned(k), recent_keys, lengths, max_length)


@functools.lru_cache(maxsize=256)
def _plan_extension(
    gpu: Gpu, q_shape: torch.Size, cache_shape: torch.Size, dtype: str, *values: int
) -> tuple[SimpleNamespace, StepPlan | None]:
    """Loads the kernels, even for a call with no tokens, which has no plan."""
    (tokens, query_heads, dim), (sequences, capacity, kv_heads, _) = q_shape, cache_shape
    heads, settings = Heads(kv_heads, query_heads // kv_heads, dim, dtype), Settings(*values)
    kernels = gpu.load(programs.extending, heads, settings)
    gpu.load(programs.native_forward, heads, settings)
    if not tokens:
        return kernels, None
    return kernels, make_step_plan(heads, settings, tokens, sequences, capacity, gpu.sms)


def nsa_unfold(windows: Tensor, x: Tensor, starts: Tensor, size: int, stride: int) -> None:
    kernels = _row_kernels(x)
    if x.numel() and windows.numel():
        kernels.unfold(as_aligned(x), starts.contiguous(), windows)
    else:
        windows.zero_()


def nsa_fold(x: Tensor, windows: Tensor, starts: Tensor, tokens: int, stride: int) -> None:
    kernels = _row_kernels(x)
    if x.numel() and windows.numel():
        # Head by head, as the matmul leaves its gradient.
        kernels.fold(as_aligned(windows.transpose(0, 1)), starts.contiguous(), stride, x)
    else:
        x.zero_()


def nsa_locate(places: Tensor, cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> None:
    kernels = gpu_of(places).load(programs.locating)
    if tokens:
        sequences = new_table(cu_seqlens)
        _list_sequences(kernels, sequences, tokens, tokens, cu_seqlens)
        kernels.locate(sequences, tokens, size, stride.bit_length() - 1, places)


def nsa_rotate(out: Tensor, x: Tensor, positions: Tensor, theta: float, backwards: bool) -> None:
    kernels = _row_kernels(x)
    if x.numel():
        direction = -1.0 if backwards else 1.0
        kernels.rotate(as_aligned(x), positions.contiguous(), math.log2(theta), direction, out)


def _sizes(
    q: Tensor, k: Tensor, sequences: Tensor, cu_seqlens_k: Tensor | None = None
) -> tuple[Hashable, ...]:
    """What `plan_branch` needs of the tensors."""
    return q.shape, k.shape, dtype_name(q), sequences.shape, cu_seqlens_k is not None


def _row_kernels(x: Tensor) -> SimpleNamespace:
    return gpu_of(x).load(programs.rows, x.shape[2], dtype_name(x))


def _list_sequences(
    kernels: SimpleNamespace,
    table: Tensor,
    tokens: int,
    key_rows: int,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> None:
    queries = cu_seqlens.contiguous()
    keys = queries if cu_seqlens_k is None else cu_seqlens_k.contiguous()
    ends = keys if key_ends is None else key_ends.contiguous()
    kernels.list_sequences(queries, keys, ends, tokens, key_rows, table)


def _see_nothing(out: Tensor, statistics: Tensor) -> None:
    out.zero_()
    statistics.zero_()[..., LSE].fill_(-math.inf)


def _narrow(block_indices: Tensor) -> Tensor:
    if block_indices.dtype == torch.int64:
        block_indices = block_indices.clamp(-1, MAX_TOKENS).int()
    return block_indices.contiguous()


def _at_least_one(entries: Tensor) -> Tensor:
    """A kernel can't be given an empty tensor. No query sees the row that stands in for one."""
    return as_aligned(entries) if len(entries) else entries.new_zeros(1, *entries.shape[1:])
