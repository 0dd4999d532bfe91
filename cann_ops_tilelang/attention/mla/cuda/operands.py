"""How the launchers pass queries and optional tensors to a kernel."""

from torch import Tensor

from cann_ops_tilelang._torch.layouts import as_aligned


def query_parts(q: Tensor, q_rope: Tensor | None) -> tuple[Tensor, Tensor]:
    """The kernels take the RoPE values from the end of the second, which may be the first again."""
    q = as_aligned(q, strided=True)
    return q, q if q_rope is None else as_aligned(q_rope, strided=True)


def optional(tensor: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """A kernel can't take None. It gets a tensor of the right rank, and whether to read it."""
    return (stand_in, 0) if tensor is None else (tensor.contiguous(), 1)
