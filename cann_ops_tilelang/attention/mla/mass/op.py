"""The public function and its registration."""

from types import ModuleType
from typing import Any

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    require_number,
    require_optional_tensors,
    require_tensors,
)
from cann_ops_tilelang._torch.autograd import refuse_backward
from cann_ops_tilelang._torch.library import define, define_composite
from cann_ops_tilelang.attention.mla.mass import contract, reference
from cann_ops_tilelang.attention.mla.op import lower_operands


def attention_mass(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    *,
    q_rope: Tensor | None = None,
    rope: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """The attention that each listed key got from all heads: the target of `indexer_loss`.

    ``mass[t, j] = sum_h exp(softmax_scale * q[t, h] . kv[indices[t, j]] - lse[t, h])``, and 0 at a
    skipped index. The result is a constant to autograd, whatever the arguments require.

    All arguments but `lse` are those of `sparse_mla`, and autocast treats them alike. `kv` can't be
    a quantised cache. After a call with `extra_kv`, call this for each list, with the same `lse`.

    Args:
        q: ``[T, H, D]`` queries.
        kv: The keys.
        indices: ``[T, K]`` or ``[T, 1, K]`` rows of `kv`.
        lse: ``[T, H]`` float32 natural logarithm of each head's whole denominator. That is the one
            that `sparse_mla` returns, or ``torch.logaddexp(lse, sinks)`` in a layer with sinks.
        softmax_scale: Positive.
        q_rope: The queries' last 64 columns, if `q` has only the first 512.
        rope: The keys' last 64 columns, if `kv` has only the first 512.
        offsets: ``[T]``, added to each of a query's indices that is not negative.

    Returns:
        ``[T, K]`` float32.
    """
    require_tensors(q=q, kv=kv, indices=indices, lse=lse)
    require_optional_tensors(q_rope=q_rope, rope=rope, offsets=offsets)
    scale = require_number("softmax_scale", softmax_scale)
    return _detached(q, kv, indices, lse, scale, rope, offsets, q_rope)


def _detached(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    rope: Tensor | None = None,
    offsets: Tensor | None = None,
    q_rope: Tensor | None = None,
) -> Tensor:
    """The public op, ``torch.ops.cann_ops_tilelang.attention_mass``."""
    q, kv, lse = q.detach(), kv.detach(), lse.detach()
    rope, q_rope = (None if each is None else each.detach() for each in (rope, q_rope))
    return _MASS(q, kv, indices, lse, softmax_scale, rope, offsets, q_rope)


def _autocast(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    q_rope: Tensor | None,
) -> tuple[Any, ...]:
    q, q_rope, kv, rope = lower_operands(q, q_rope, kv, rope)
    return q, kv, indices, lse, scale, rope, offsets, q_rope


def _cuda_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.mla.mass.cuda import launcher

    return launcher


def _ascend_launcher() -> ModuleType:
    from cann_ops_tilelang.attention.mla.mass.ascend import launcher

    return launcher


_MASS = define(
    contract.attention_mass,
    cpu=reference,
    cuda=_cuda_launcher,
    private=True,
    ascend=_ascend_launcher,
    autocast=_autocast,
)
refuse_backward(_MASS)
define_composite("attention_mass", _detached)
