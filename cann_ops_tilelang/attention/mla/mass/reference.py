"""`attention_mass` in plain PyTorch. This is also the CPU implementation."""

from torch import Tensor

from cann_ops_tilelang.attention.mla.reference import KeyList, listed_chunks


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
    mass.zero_()
    for chunk in listed_chunks(q, q_rope, [KeyList(kv, indices, rope, offsets)]):
        logits = (chunk.q @ chunk.keys.mT).mul_(softmax_scale)
        summed = logits.sub_(lse[chunk.rows, :, None]).exp_().sum(1)
        mass[chunk.rows, : summed.shape[1]] = summed.where(chunk.valid, 0)
