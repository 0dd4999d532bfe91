"""The tensors of a cache, and what the two ops that extend it accept."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang._torch.arguments import (
    FLOAT_DTYPES,
    remembered,
    require_device,
    require_dtype,
    require_range,
    require_rank,
    require_shape,
)
from cann_ops_tilelang.attention.nsa.contract import check_attention

# The columns of `token_info`, which `nsa_extend` writes for each token and `nsa_commit` reads:
#   SEQUENCE       the token's sequence, or -1 if it is in none
#   POSITION       its position there, or -1 if it is in no sequence or did not fit in the cache
#   TOKENS_AFTER   how many tokens of its sequence follow it in this call
INFO_COLUMNS = 3
SEQUENCE, POSITION, TOKENS_AFTER = range(INFO_COLUMNS)


class Contents(NamedTuple):
    """A cache's tensors. The first axis of each is that of the sequences."""

    k: Tensor
    v: Tensor
    k_compressed: Tensor
    v_compressed: Tensor
    # Compression comes before RoPE, so it needs the last `kernel_size` keys without their rotation.
    # The key of position t is in row t % kernel_size.
    recent_keys: Tensor
    lengths: Tensor


def nsa_extend(
    out: Tensor,
    token_info: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    k_position: Tensor,
    keys: Tensor,
    values: Tensor,
    k_compressed: Tensor,
    v_compressed: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
    settings: Sequence[int],
    rope_theta: float | None,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    """Write the tokens past the ends of a cache's sequences, and attend. It applies RoPE itself.

    It fills `out`, and the int32 `[T, INFO_COLUMNS]` tensor `token_info`. The cache does not count
    the tokens until `nsa_commit`.
    """
    _check_extension(q, k, v, gates, cu_seqlens, softmax_scale, schedule)
    require_range("the cache's max_length", max_length, 1, keys.shape[1])


def nsa_commit(
    out: Tensor,
    token_info: Tensor,
    k: Tensor,
    recent_keys: Tensor,
    lengths: Tensor,
    max_length: int,
) -> None:
    """Make the tokens of `nsa_extend` part of the cache.

    `out` is the layer's result, and gets NaN for the tokens that did not fit. This op comes last
    and allocates nothing, so a call that raises leaves the cache as it was. As it writes `out`, a
    compiler can't move it ahead of the work that might raise.
    """
    _check_commit(out, k)


@remembered
def _check_commit(out: Tensor, k: Tensor) -> None:
    name = "the result of o_proj"
    require_dtype(name, out, *FLOAT_DTYPES)
    require_device("x", k, **{name: out})
    require_rank(name, out, "T", "hidden_size")
    require_shape(name, out, "[T, hidden_size]", k.shape[0], out.shape[1])


@remembered
def _check_extension(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    softmax_scale: float | None,
    schedule: str,
) -> None:
    check_attention(q, k, v, cu_seqlens, None, softmax_scale, schedule)
    require_dtype("gates", gates, q.dtype)
