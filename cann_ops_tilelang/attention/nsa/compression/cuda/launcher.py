"""The ops behind `compress` and RoPE, on a GPU."""

import math

from torch import Tensor

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang._jit.loader import Kernels
from cann_ops_tilelang._torch.arguments import dtype_name
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.nsa.compression.cuda import programs
from cann_ops_tilelang.attention.nsa.contract import new_table
from cann_ops_tilelang.attention.nsa.cuda.launcher import list_sequences
from cann_ops_tilelang.attention.nsa.cuda.programs import sequence_table


def nsa_unfold(windows: Tensor, x: Tensor, starts: Tensor, _size: int, _stride: int) -> None:
    kernels = _row_kernels(x)
    if x.numel() and windows.numel():
        kernels.unfold(x=as_aligned(x), starts=starts.contiguous(), windows=windows)
    else:
        windows.zero_()


def nsa_fold(x: Tensor, windows: Tensor, starts: Tensor, _tokens: int, stride: int) -> None:
    kernels = _row_kernels(x)
    if x.numel() and windows.numel():
        # The kernel takes the heads first, since that is how the matmul leaves its gradient.
        by_head = as_aligned(windows.transpose(0, 1))
        kernels.fold(windows=by_head, starts=starts.contiguous(), stride=stride, x=x)
    else:
        x.zero_()


def nsa_locate(locations: Tensor, cu_seqlens: Tensor, tokens: int, size: int, stride: int) -> None:
    gpu = gpu_of(locations)
    kernels = gpu.load(programs.locating)
    if not tokens:
        gpu.load(sequence_table)  # so that no later call has to compile it
        return
    sequences = new_table(cu_seqlens)
    list_sequences(gpu, sequences, tokens, tokens, cu_seqlens)
    kernels.locate(
        sequences=sequences,
        tokens=tokens,
        size=size,
        stride_bits=stride.bit_length() - 1,
        locations=locations,
    )


def nsa_rotate(out: Tensor, x: Tensor, positions: Tensor, theta: float, backwards: bool) -> None:
    kernels = _row_kernels(x)
    if x.numel():
        kernels.rotate(
            x=as_aligned(x),
            positions=positions.contiguous(),
            log2_theta=math.log2(theta),
            direction=-1.0 if backwards else 1.0,
            out=out,
        )


def _row_kernels(x: Tensor) -> Kernels:
    return gpu_of(x).load(programs.rows, x.shape[2], dtype_name(x))
