"""`attention_mass` on a GPU."""

from torch import Tensor


def attention_mass(
    mass: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    q_rope: Tensor | None,
) -> None:
    raise NotImplementedError("attention_mass has no CUDA kernels yet")
