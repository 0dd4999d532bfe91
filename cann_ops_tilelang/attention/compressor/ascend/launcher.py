"""Launches the Ascend kernels of `compress_kv`."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import Chip, chip_of
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.compressor.form import Form

from . import programs
from .plan import tile_of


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
    chip, form = chip_of(values.device), Form.of(values, gates, ratio, bias, overlap)
    kernels = chip.load(programs.forward, form)
    offsets = _count_entries(chip, cu_entries, cu_seqlens, values.shape[0], ratio)
    if entries.shape[0]:
        kernels.forward(
            values=as_aligned(values, strided=True),
            gates=as_aligned(gates, strided=True),
            bias=_bias_or_stand_in(chip, form, bias),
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
    chip, form = chip_of(values.device), Form.of(values, gates, ratio, bias, overlap)
    kernels = chip.load(programs.backward, form)
    if not grad_entries.shape[0]:
        for gradient in (grad_values, grad_gates, grad_bias):
            gradient.zero_()
        return
    cu_entries = chip.empty(cu_seqlens.shape, torch.int32)
    offsets = _count_entries(chip, cu_entries, cu_seqlens, values.shape[0], ratio)
    parts = tile_of(form).parts(chip.vector_cores) if form.has_bias else 1
    bias_parts = chip.empty((parts, ratio, form.width), torch.float32)
    kernels.clear_unused(offsets=offsets, grad_values=grad_values, grad_gates=grad_gates)
    kernels.backward(
        values=as_aligned(values, strided=True),
        gates=as_aligned(gates, strided=True),
        bias=_bias_or_stand_in(chip, form, bias),
        grad_entries=as_aligned(grad_entries, strided=True),
        offsets=offsets,
        cu_entries=cu_entries,
        grad_values=grad_values,
        grad_gates=grad_gates,
        bias_parts=bias_parts,
    )
    if form.has_bias:
        kernels.sum_bias(bias_parts=bias_parts.view(parts, -1), grad_bias=grad_bias.view(-1))


def _bias_or_stand_in(chip: Chip, form: Form, bias: Tensor | None) -> Tensor:
    return chip.empty((form.ratio, form.width), torch.float32) if bias is None else as_aligned(bias)


def _count_entries(
    chip: Chip, cu_entries: Tensor, cu_seqlens: Tensor, tokens: int, ratio: int
) -> Tensor:
    """Fills `cu_entries`, and returns the mended offsets."""
    kernels, offsets = chip.load(programs.counting), chip.empty(cu_entries.shape, torch.int32)
    kernels.count_entries(
        cu_seqlens=as_aligned(cu_seqlens),
        tokens=tokens,
        ratio=ratio,
        offsets=offsets,
        cu_entries=cu_entries,
    )
    return offsets
