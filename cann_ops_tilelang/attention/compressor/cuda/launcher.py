"""Launches the CUDA kernels of `compress_kv`."""

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu, gpu_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.compressor.cuda import programs
from cann_ops_tilelang.attention.compressor.cuda.plan import parts_for
from cann_ops_tilelang.attention.compressor.form import Form


def compress_kv(
    entries: Tensor,
    cu_entries: Tensor,
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> None:
    gpu = gpu_of(values)
    kernels = gpu.load(programs.forward, Form.of(values, gates, ratio, bias, overlap))
    offsets = _count_entries(gpu, cu_entries, cu_seqlens, values.shape[0], ratio)
    if entries.shape[0]:
        kernels.forward(
            values=as_aligned(values, strided=True),
            gates=as_aligned(gates, strided=True),
            bias=None if bias is None else as_aligned(bias),
            offsets=offsets,
            cu_entries=cu_entries,
            entries=entries,
        )


def compress_kv_backward(
    grad_values: Tensor,
    grad_gates: Tensor,
    grad_bias: Tensor,
    grad_entries: Tensor,
    values: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    ratio: int,
    bias: Tensor | None,
    overlap: bool,
) -> None:
    gpu, form = gpu_of(values), Form.of(values, gates, ratio, bias, overlap)
    kernels = gpu.load(programs.backward, form)
    parts = parts_for(form, grad_entries.shape[0], gpu.sms)
    if not parts:
        for gradient in (grad_values, grad_gates, grad_bias):
            gradient.zero_()
        return
    cu_entries = cu_seqlens.new_empty(cu_seqlens.shape)
    offsets = _count_entries(gpu, cu_entries, cu_seqlens, values.shape[0], ratio)
    bias_parts = None if bias is None else bias.new_empty(parts, *bias.shape, dtype=torch.float32)
    kernels.clear_unused(offsets=offsets, grad_values=grad_values, grad_gates=grad_gates)
    kernels.backward(
        values=as_aligned(values, strided=True),
        gates=as_aligned(gates, strided=True),
        bias=None if bias is None else as_aligned(bias),
        grad_entries=as_aligned(grad_entries, strided=True),
        offsets=offsets,
        cu_entries=cu_entries,
        parts=parts,
        grad_values=grad_values,
        grad_gates=grad_gates,
        bias_parts=bias_parts,
    )
    if bias is not None:
        kernels.sum_bias(bias_parts=bias_parts, grad_bias=grad_bias)


def _count_entries(
    gpu: Gpu, cu_entries: Tensor, cu_seqlens: Tensor, tokens: int, ratio: int
) -> Tensor:
    """Fills `cu_entries`, and returns the mended offsets."""
    kernels, offsets = gpu.load(programs.counting), torch.empty_like(cu_entries)
    kernels.count_entries(
        cu_seqlens=cu_seqlens.contiguous(),
        tokens=tokens,
        ratio=ratio,
        offsets=offsets,
        cu_entries=cu_entries,
    )
    return offsets
