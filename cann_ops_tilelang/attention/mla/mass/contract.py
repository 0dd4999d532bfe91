"""What `attention_mass` accepts on every back end, and the shape of its result."""

import torch
from torch import Tensor

from cann_ops_tilelang._torch.arguments import require_device, require_dtype, require_shape
from cann_ops_tilelang.attention.mla.cache import float_dtypes, has_kernel_limits
from cann_ops_tilelang.attention.mla.contract import check_attention, check_layouts
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, QUANTIZED_DTYPES


def attention_mass(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    q_rope: Tensor | None,
) -> Tensor:
    value_dim = LATENT_DIM if has_kernel_limits(q) else 1  # no value is read
    if kv.dtype in QUANTIZED_DTYPES:
        require_dtype("kv", kv, *float_dtypes(q))
    check_attention(q, kv, indices, softmax_scale, rope, offsets, None, q_rope, value_dim)
    check_layouts(kv, rope)
    require_device("q", q, lse=lse)
    require_dtype("lse", lse, torch.float32)
    require_shape("lse", lse, "[T, H]", *q.shape[:2])
    return lse.new_empty(q.shape[0], indices.shape[-1])
