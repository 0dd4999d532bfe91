"""What `native_sparse_attention` accepts, and the shapes of its results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang._cuda.workspace import new_rounded
from cann_ops_tilelang._torch.arguments import require_device, require_dtype, require_shape
from cann_ops_tilelang.attention.nsa.contract import (
    BRANCHES,
    STATISTICS,
    Settings,
    check_attention,
    check_settings,
    new_table,
)


def nsa_attention(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, the three branches, their statistics, the chosen blocks, and the table.

    With `key_ends`, a sequence's keys may stop before those of the next start, as in a cache.
    """
    check_attention(q, k, v, cu_seqlens, cu_seqlens_k, softmax_scale, schedule)
    checked = Settings(*map(int, settings))
    check_settings(checked)
    require_device("q", q, k_compressed=k_compressed, v_compressed=v_compressed, gates=gates)
    for name, entries in (("k_compressed", k_compressed), ("v_compressed", v_compressed)):
        require_dtype(name, entries, q.dtype)
        axes = "[Tk // kernel_stride, Hkv, D]"
        require_shape(name, entries, axes, k.shape[0] // checked.kernel_stride, *k.shape[1:])
    require_dtype("gates", gates, *dict.fromkeys((q.dtype, torch.float32)))
    require_shape("gates", gates, "[T, Hq, 3]", q.shape[0], q.shape[1], BRANCHES)
    if key_ends is not None:
        require_shape("key_ends", key_ends, "[sequences]", cu_seqlens.shape[0] - 1)
    return (
        q.new_empty(q.shape),
        new_rounded(q, BRANCHES, *q.shape),
        q.new_empty(BRANCHES, *q.shape[:2], STATISTICS, dtype=torch.float32),
        q.new_empty(k.shape[1], q.shape[0], checked.topk, dtype=torch.int32),
        new_table(cu_seqlens),
    )


def nsa_gate_gradient(grad_out: Tensor, branches: Tensor) -> Tensor:
    """The gates' gradient, in FP32 whatever their dtype.

    It is all that the other gradients need of `branches`, which can then be freed.
    """
    return grad_out.new_empty((*grad_out.shape[:2], BRANCHES), dtype=torch.float32)


def nsa_branch_gradients(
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
) -> list[Tensor]:
    """The gradients of `q`, `k`, `v`, `k_compressed` and `v_compressed`."""
    return [x.new_empty(x.shape) for x in (q, k, v, k_compressed, v_compressed)]
