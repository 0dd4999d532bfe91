"""Steps of the layer and its compressors, in few launches: short calls are bound by the host."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import rms_norm
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from cann_ops_tilelang.integrations.transformers._classes import must_be_called
from cann_ops_tilelang.integrations.transformers._dsa.chunks import in_chunks, is_short


def whole_or_in_chunks(function: Callable[..., Any], *tensors: Tensor, **options: bool) -> Any:
    """A query and its result take less than half of DeepSeek-V3.2's, so a short call is not cut."""
    return function(*tensors) if is_short(tensors[0]) else in_chunks(function, *tensors, **options)


def normed(norm: Any, x: Tensor) -> Tensor:
    if type(norm) is not stock.DeepseekV4RMSNorm or must_be_called(norm):
        return norm(x)
    return rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.variance_epsilon).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
    """`x` is `[batch, tokens, heads, D]`. The rows of the batch may share their angles."""
    if len(cos) != len(x):
        cos, sin = cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)
    return norm_rope(x.flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1), **options).view(x.shape)
