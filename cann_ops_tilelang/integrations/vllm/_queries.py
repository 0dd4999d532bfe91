"""The indexer's queries, from their projection to what `hisa_indexer_paged` takes."""

from torch import Tensor
from vllm import _custom_ops

from cann_ops_tilelang import quantize_fp8

# vLLM's CUDA model prepares both kinds of query in one launch, of three CTAs for each head of each
# token. That is best for a few tokens, but for a chunk of a prefill it is far from memory's speed.
MANY_TOKENS = 128


def quantize(q: Tensor, weights: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """The queries in E4M3, and the heads' weights with the queries' scales and `factor` in them."""
    q, q_scale = quantize_fp8(q, power_of_two=True)
    return q, weights * q_scale * factor


def prepare_many(
    positions: Tensor,
    q_rope: Tensor,
    cos_sin: Tensor,
    index_q: Tensor | None,
    index_cos_sin: Tensor | None,
    _q_latent: Tensor,
    _q_scale: Tensor,
    weights: Tensor | None,
    softmax_scale: float,
    head_scale: float,
    *,
    index_rope_interleave: bool,
    **_: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """vLLM's `fused_q`, for attention in BF16. It turns both queries in place."""
    _custom_ops.rotary_embedding(positions, q_rope, None, q_rope.shape[2], cos_sin, False)
    if index_q is None or weights is None:  # The layer shares an earlier one's picks.
        return None, None, q_rope
    by_halves = not index_rope_interleave
    _custom_ops.rotary_embedding(
        positions, index_q, None, index_q.shape[2], index_cos_sin, by_halves
    )
    return *quantize(index_q, weights, softmax_scale * head_scale), q_rope
