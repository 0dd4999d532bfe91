"""The launch with which NSA's ops start: it turns their offsets into the table of sequences."""

from torch import Tensor

from cann_ops_tilelang._cuda.gpu import Gpu
from cann_ops_tilelang.attention.nsa.cuda import programs


def list_sequences(
    gpu: Gpu,
    sequences: Tensor,
    tokens: int,
    key_rows: int,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> None:
    kernels = gpu.load(programs.sequence_table)
    cu_seqlens = cu_seqlens.contiguous()
    cu_seqlens_k = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k.contiguous()
    kernels.list_sequences(
        cu_seqlens=cu_seqlens,
        cu_seqlens_k=cu_seqlens_k,
        key_ends=cu_seqlens_k if key_ends is None else key_ends.contiguous(),
        tokens=tokens,
        key_rows=key_rows,
        sequences=sequences,
    )
