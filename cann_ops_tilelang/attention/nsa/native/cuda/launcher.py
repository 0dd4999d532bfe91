"""`native_sparse_attention` on a GPU.

forward    band_forward (compressed), choose_blocks, the selected branch,
           band_forward (sliding, with the gated sum)

backward   gate_gradient, gated_preprocess,
           the selected branch, with bands_query_gradient for each chunk,
           band_key_gradients (sliding), band_key_gradients (compressed)
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.nsa.contract import (
    BRANCHES,
    COMPRESSED,
    SELECTED,
    SLIDING,
    Settings,
    scale_of,
)
from cann_ops_tilelang.attention.nsa.cuda.launcher import list_sequences
from cann_ops_tilelang.attention.nsa.cuda.programs import sequence_table
from cann_ops_tilelang.attention.nsa.cuda.shapes import ROW_CONSTANTS, BandArguments, Heads
from cann_ops_tilelang.attention.nsa.native.cuda import programs
from cann_ops_tilelang.attention.nsa.native.cuda.plan import BOTH, band_splits, near_reach
from cann_ops_tilelang.attention.nsa.selected.cuda import programs as selected_programs
from cann_ops_tilelang.attention.nsa.selected.cuda.branch import (
    BackwardInputs,
    Finished,
    RowConstants,
    fill_without_keys,
    plan_branch,
)
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks


class _SplitGradients(NamedTuple):
    """The gradients of the compressed keys and values, from each split of the queries."""

    k: Tensor
    v: Tensor


def load_forward(gpu: Gpu, heads: Heads, settings: Settings) -> None:
    """Load all that `nsa_attention` launches, so that no later call has to compile it."""
    gpu.load(sequence_table)
    gpu.load(selected_programs.forward, heads, Blocks(settings.block_size, settings.topk))
    gpu.load(programs.forward, heads, settings)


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
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    gpu, config, scale = gpu_of(q), Settings(*settings), scale_of(q, softmax_scale)
    cached = cu_seqlens_k is not None
    selected = plan_branch(
        q, k, sequences, config.block_size, config.topk, schedule, gpu.sms, cached=cached
    )
    shape = selected.shape
    kernels = gpu.load(programs.forward, shape.heads, config)
    selected_kernels = gpu.load(selected_programs.forward, shape.heads, shape.blocks)
    list_sequences(gpu, sequences, shape.tokens, shape.key_rows, cu_seqlens, cu_seqlens_k, key_ends)
    if selected.is_empty:
        fill_without_keys(branches, statistics)
        out.zero_()
        block_indices.fill_(-1)
        return

    q, k, v, gates = as_aligned(q), as_aligned(k), as_aligned(v), as_aligned(gates.float())
    k_compressed, v_compressed = _at_least_one(k_compressed), _at_least_one(v_compressed)
    out_of, statistics_of = branches.unbind(), statistics.unbind()

    def attend_to_band(branch: int, k: Tensor, v: Tensor, band: BandArguments) -> None:
        kernels.band_forward(
            q=q,
            k=k,
            v=v,
            sequences=sequences,
            size=band.size,
            stride_bits=band.stride_bits,
            window=band.window,
            scale=scale,
            out=out_of[branch],
            statistics=statistics_of[branch],
            is_last=int(branch == SLIDING),
            branches=branches,
            gates=gates,
            gated_sum=out,
        )

    attend_to_band(COMPRESSED, k_compressed, v_compressed, BandArguments.of_entries(config))
    kernels.choose_blocks(
        q=q,
        k=k_compressed,
        statistics=statistics_of[COMPRESSED],
        sequences=sequences,
        scale=scale,
        block_indices=block_indices,
    )
    selected.attend(
        selected_kernels,
        q=q,
        k=k,
        v=v,
        block_indices=block_indices,
        sequences=sequences,
        scale=scale,
        out=out_of[SELECTED],
        statistics=statistics_of[SELECTED],
    )
    attend_to_band(SLIDING, k, v, BandArguments(window=config.window_size))


def nsa_gate_gradient(grad_gates: Tensor, grad_out: Tensor, branches: Tensor) -> None:
    kernels = gpu_of(grad_out).load(programs.gate_gradient, grad_out.shape[2], dtype_name(grad_out))
    if grad_gates.numel():
        kernels.gate_gradient(
            branches=as_aligned(branches), grad_out=as_aligned(grad_out), grad_gates=grad_gates
        )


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
    settings: Sequence[int],
    softmax_scale: float | None,
    schedule: str,
) -> None:
    gpu, config, scale = gpu_of(q), Settings(*settings), scale_of(q, softmax_scale)
    freed_bytes = BRANCHES * q.nbytes  # the branches' outputs
    selected = plan_branch(
        q,
        k,
        sequences,
        config.block_size,
        config.topk,
        schedule,
        gpu.sms,
        backward=True,
        freed_bytes=freed_bytes,
    )
    shape = selected.shape
    kernels = gpu.load(programs.backward, shape.heads, shape.blocks)
    selected_kernels = gpu.load(selected_programs.backward_beside_window, shape.heads, shape.blocks)
    if selected.is_empty:
        return
    grad_out, q, k, v, gates = map(as_aligned, (grad_out, q, k, v, gates.float()))
    grad_gates, statistics, block_indices = map(as_aligned, (grad_gates, statistics, block_indices))
    row_constants = gates.new_empty(BOTH + 1, shape.tokens, shape.heads.query, ROW_CONSTANTS)
    near = block_indices.new_empty(block_indices.shape[:2])
    scaled_grad_out = torch.empty_like(grad_out) if q.dtype == torch.float16 else grad_out
    kernels.gated_preprocess(
        statistics=statistics,
        gates=gates,
        grad_gates=grad_gates,
        scale=scale,
        row_constants=row_constants,
        grad_out=grad_out,
        scaled_grad_out=scaled_grad_out,
    )
    k_compressed, v_compressed = _at_least_one(k_compressed), _at_least_one(v_compressed)
    sliding, compressed = BandArguments(window=config.window_size), BandArguments.of_entries(config)

    def finish_queries(finished: Finished) -> None:
        kernels.bands_query_gradient(
            q=q,
            k=k,
            v=v,
            grad_out=scaled_grad_out,
            row_constants=row_constants,
            k_compressed=k_compressed,
            v_compressed=v_compressed,
            sequences=sequences,
            near=near,
            size=compressed.size,
            stride_bits=compressed.stride_bits,
            window=sliding.window,
            scale=scale,
            key_major=int(selected.key_major),
            grad_q=grad_q,
            routes=finished.routes,
            partial_grad_q=finished.partials,
            first_head=finished.first_head,
            chunk_heads=finished.heads,
            first_token=finished.first_token,
            chunk_tokens=finished.tokens,
        )

    def differentiate_band(
        branch: int, k: Tensor, v: Tensor, band: BandArguments, grad_k: Tensor, grad_v: Tensor
    ) -> None:
        kernels.band_key_gradients(
            q=q,
            k=k,
            v=v,
            grad_out=scaled_grad_out,
            row_constants=row_constants,
            sequences=sequences,
            near=near,
            branch=branch,
            size=band.size,
            stride_bits=band.stride_bits,
            window=band.window,
            scale=scale,
            grad_k=grad_k,
            grad_v=grad_v,
        )

    selected_constants = RowConstants(row_constants[SELECTED], first_head=0)
    selected.differentiate(
        selected_kernels,
        BackwardInputs(q, k, v, scaled_grad_out),
        block_indices=block_indices,
        sequences=sequences,
        scale=scale,
        grad_q=grad_q,
        grad_k=grad_k,
        grad_v=grad_v,
        constants_of=lambda *_: selected_constants,
        finish=finish_queries,
        reach=near_reach(config),
        near=near,
    )
    differentiate_band(SLIDING, k, v, sliding, grad_k[None], grad_v[None])

    splits = band_splits(shape, len(k_compressed), gpu.sms, selected.limits)
    each = (splits, *k_compressed.shape), q.dtype
    workspace = Workspace(_SplitGradients, k=each, v=each, limit=selected.limits.workspace_bytes)
    scratch = workspace.allocate(q)
    differentiate_band(COMPRESSED, k_compressed, v_compressed, compressed, scratch.k, scratch.v)
    torch.sum(scratch.k[:, : len(grad_k_compressed)], 0, out=grad_k_compressed)
    torch.sum(scratch.v[:, : len(grad_v_compressed)], 0, out=grad_v_compressed)


def _at_least_one(entries: Tensor) -> Tensor:
    """A kernel can't be given an empty tensor. No query sees the row that stands in for one."""
    return as_aligned(entries) if len(entries) else entries.new_zeros(1, *entries.shape[1:])
